"""A station's soak test and added latency, with a simulated PLC and two simulated cameras on loopback.

python -m benchmarks.station soak BUNDLE IMAGES
python -m benchmarks.station latency BUNDLE IMAGES

IMAGES needs some that BUNDLE passes and some that it fails; `flawline demo` makes both. The station is a real
`flawline serve` process, whose cameras are `open_top` and `open_side` below.
"""

from __future__ import annotations

import json
import os
import resource
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from collections import Counter
from contextlib import contextmanager
from pathlib import Path
from typing import Iterator, NamedTuple
from urllib.request import ProxyHandler, build_opener

import click
import numpy as np
import yaml

from flawline import Detector
from flawline.core.image_io import decode_image, list_images
from tests.fakes.plc import FAIL, PASS, FakePlc, find_free_port, wait_until

PATH = click.Path(exists=True, path_type=Path)
MODEL = {"backend": "onnxruntime", "precision": "fp32"}
CAMERA_NAMES = ("top", "side")
WARMUP_COUNT = 50
CAMERA_LOST = 255  # instead of a frame index


def read_camera(name: str) -> Iterator[np.ndarray]:
    """A software-triggered camera. The PLC's process sets the index of the frame in view, in a shared file."""
    directory = Path(os.environ["STATION_BENCHMARK_DIRECTORY"])
    frames, indices = np.load(directory / "frames.npy"), np.memmap(directory / "indices", np.uint8, "r")
    while (index := indices[CAMERA_NAMES.index(name)]) != CAMERA_LOST:
        yield frames[index]
    raise ConnectionError("the camera is unplugged")


def open_top() -> Iterator[np.ndarray]:
    return read_camera("top")


def open_side() -> Iterator[np.ndarray]:
    return read_camera("side")


class SimulatedLine(NamedTuple):
    directory: Path
    process: subprocess.Popen
    plc: FakePlc
    indices: np.ndarray
    metrics_port: int

    def inspect_part(self, serial: str, frame_indices: list[int]) -> int:
        """Return the verdict register, or 0 if the PLC times out after 1.1 s."""
        self.indices[: len(frame_indices)] = frame_indices
        self.plc.send_trigger(serial)
        deadline = time.monotonic() + 1.1
        while time.monotonic() < deadline:
            time.sleep(0.003)
            if (outputs := self.plc.read_outputs()).trigger == self.plc.trigger_number:
                return outputs.verdict
        return 0

    def read_metric(self, series: str) -> float:
        page = build_opener(ProxyHandler({})).open(f"http://127.0.0.1:{self.metrics_port}/metrics").read().decode()
        return float(page.partition(f"\n{series} ")[2].split()[0])

    def read_records(self, name: str) -> list[dict]:
        return [json.loads(line) for line in (self.directory / name).read_text().splitlines()]


def select_frames(bundle: Path, images: Path) -> tuple[np.ndarray, int]:
    """Return passing frames followed by failing ones, and the number of passing ones."""
    frames = [decode_image(path) for path in list_images(images)[:200]]
    with Detector(bundle, **MODEL) as detector:
        verdicts = [result.verdict for result in detector(frames)]
    good, defective = (
        [frame for frame, verdict in zip(frames, verdicts) if verdict == name][:8] for name in ("pass", "fail")
    )
    if min(len(good), len(defective)) < 2:
        raise click.ClickException(f"{images} needs two images that pass and two that fail.")
    return np.stack(good + defective), len(good)


@contextmanager
def run_line(bundle: Path, frames: np.ndarray, camera_count: int) -> Iterator[SimulatedLine]:
    with tempfile.TemporaryDirectory() as name:
        directory, modbus_port, metrics_port = Path(name), find_free_port(), find_free_port()
        np.save(directory / "frames.npy", frames)
        indices = np.memmap(directory / "indices", np.uint8, "w+", shape=len(CAMERA_NAMES))
        (directory / "current").symlink_to(bundle.resolve())
        cameras = {
            name: {"source": f"benchmarks.station:open_{name}", "software_trigger": True, "allow_repeats": True}
            for name in CAMERA_NAMES[:camera_count]
        }
        config = {"bundle": "current", "cameras": cameras, "output_directory": "out", "archive_mb": 5, **MODEL}
        config.update(modbus={"port": modbus_port}, metrics={"port": metrics_port})
        (directory / "station.yaml").write_text(yaml.safe_dump(config, sort_keys=False))
        command = [sys.executable, "-m", "flawline", "serve", str(directory / "station.yaml"), "--json"]
        environment = {**os.environ, "STATION_BENCHMARK_DIRECTORY": name}
        # Through pipes, which the simulated full disk does not affect.
        with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, env=environment) as process:
            with (directory / "parts.jsonl").open("wb") as log:
                copier = subprocess.Popen(["cat"], stdin=process.stdout, stdout=log)
            try:
                for line in process.stderr:
                    if line.startswith(b"Ready"):
                        break
                    sys.stderr.buffer.write(line)
                subprocess.Popen(["cat"], stdin=process.stderr, stdout=sys.stderr)
                yield SimulatedLine(directory, process, FakePlc(modbus_port), indices, metrics_port)
            finally:
                process.terminate()
                copier.wait()


@click.group(help=__doc__)
def main() -> None: ...


@main.command("soak")
@click.argument("bundle", type=PATH)
@click.argument("images", type=PATH)
@click.option("--triggers", "trigger_count", default=50_000, show_default=True)
def run_soak(bundle: Path, images: Path, trigger_count: int) -> None:
    """A camera is lost at 10-12% of the run, writes fail at 30-40%, and the bundle is swapped at 50, 60 and 70%."""
    frames, good_count = select_frames(bundle, images)
    rng, responses, expected_passes, resident_mb = np.random.default_rng(0), [], [], []
    with run_line(bundle, frames, 2) as line:
        swaps = {50: "v2", 60: "broken", 70: "v3"}
        for name in swaps.values():
            shutil.copytree(bundle, line.directory / name)
        (line.directory / "broken/fp32.onnx").write_bytes(b"")
        for number in range(trigger_count):
            percent, is_new_percent = 100 * number // trigger_count, number % (trigger_count // 100) == 0
            if is_new_percent and percent in (30, 40):  # a file size limit of 0 makes every write fail
                limit = 0 if percent == 30 else resource.RLIM_INFINITY
                resource.prlimit(line.process.pid, resource.RLIMIT_FSIZE, (limit, resource.RLIM_INFINITY))
            if is_new_percent and percent in swaps:
                (line.directory / "current").unlink()
                (line.directory / "current").symlink_to(swaps[percent])
                line.process.send_signal(signal.SIGHUP)
            if is_new_percent and percent >= 2:
                resident_mb.append(line.read_metric("process_resident_memory_bytes") / 1e6)
            indices = [int(rng.integers(len(frames) if rng.random() < 0.1 else good_count)) for _ in CAMERA_NAMES]
            if 10 <= percent < 12:
                indices[1] = CAMERA_LOST
            expected_passes.append(max(indices) < good_count)
            responses.append(line.inspect_part(f"SN{number}", indices))
        swap_counts = [line.read_metric(f'flawline_swaps_total{{result="{result}"}}') for result in ("ok", "failed")]
        resident_mb.append(line.read_metric("process_resident_memory_bytes") / 1e6)
        line.process.terminate()
        line.process.wait()
        wait_until(lambda: (line.directory / "parts.jsonl").read_bytes().endswith(b"\n"))
        serial_counts = Counter(record["serial"] for record in line.read_records("parts.jsonl"))
        unsaved_count = trigger_count - len(line.read_records("out/parts.jsonl"))
    counts = Counter(responses)
    wrong_passes = sum(response == PASS and not expected for response, expected in zip(responses, expected_passes))
    false_rejects = sum(response != PASS and expected for response, expected in zip(responses, expected_passes))
    once_count = sum(count == 1 for count in serial_counts.values())
    click.echo(f"{trigger_count} triggers: {counts[PASS]} pass, {counts[FAIL]} fail, {counts[3]} error")
    click.echo(f"{counts[0]} PLC timeouts; {once_count} decided exactly once; {unsaved_count} not saved to disk")
    click.echo(f"{wrong_passes} wrong passes, {false_rejects} good parts rejected; swaps ok, failed: {swap_counts}")
    click.echo(f"memory: {resident_mb[0]:.1f} MB to {resident_mb[-1]:.1f} MB; at most {max(resident_mb):.1f} MB")
    click.echo("memory by tenth of the run: " + " ".join(f"{value:.1f}" for value in resident_mb[::10]))
    sys.exit(wrong_passes > 0 or once_count != trigger_count)


@main.command("latency")
@click.argument("bundle", type=PATH)
@click.argument("images", type=PATH)
@click.option("--triggers", "trigger_count", default=2000, show_default=True)
def measure_latency(bundle: Path, images: Path, trigger_count: int) -> None:
    """Time from the trigger to the response during which no view of the part is in `Detector.stream`.

    The cameras' own time, a copy of the frame, is not subtracted. One part in ten fails and is archived.
    """
    frames, good_count = select_frames(bundle, images)
    click.echo("| cameras | trigger to response | added by the station | beyond the slowest view | one Modbus write |")
    click.echo("|---|---|---|---|---|")
    for camera_count in (1, 2):
        with run_line(bundle, frames, camera_count) as line:
            for number in range(trigger_count + WARMUP_COUNT):
                line.inspect_part(f"SN{number}", [good_count if number % 10 == 0 else number % good_count, 0])
                time.sleep(0.005)
            write_ms = []
            for number in range(1000):
                start_time = time.perf_counter()
                line.plc.client.write_registers(1, [number] * 16)
                write_ms.append((time.perf_counter() - start_time) * 1000)
            line.process.terminate()
            line.process.wait()
            parts = line.read_records("out/parts.jsonl")[WARMUP_COUNT:]
        part_ms = np.array([part["latency_ms"] for part in parts])
        start_ms, view_ms = (
            np.array([[view[key] for view in part["views"].values()] for part in parts])
            for key in ("arrival_ms", "latency_ms")
        )
        busy_ms = np.minimum(view_ms.sum(axis=1), (start_ms + view_ms).max(axis=1) - start_ms.min(axis=1))
        columns = part_ms, part_ms - busy_ms, part_ms - view_ms.max(axis=1), write_ms
        cells = ["{:.2f} / {:.2f}".format(*np.percentile(column, [50, 99])) for column in columns]
        click.echo(f"| {camera_count} | {' | '.join(cells)} |")
    click.echo("\nMedian / p99, in ms.")


if __name__ == "__main__":
    main()
