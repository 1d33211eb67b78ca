"""A stream's throughput against that of its slowest stage alone, and its memory over a long run.

python -m benchmarks.stream speed BUNDLE DIRECTORY
python -m benchmarks.stream memory BUNDLE DIRECTORY
"""

from __future__ import annotations

import statistics
import time
from itertools import cycle, islice
from pathlib import Path
from typing import Callable, Iterable, Iterator

import click
import numpy as np

from flawline import Detector
from flawline.core.image_io import decode_image, list_images

PATH = click.Path(exists=True, path_type=Path)


def measure_rate(items: Iterable[object]) -> float:
    start_time = time.perf_counter()
    return sum(1 for _ in items) / (time.perf_counter() - start_time)


def inspect_frames(detector: Detector, source: Iterable[object]) -> Iterator[object]:
    for result in detector.stream(source):
        if result.error:
            raise click.ClickException(result.error)
        yield result


@click.group(help=__doc__)
def main() -> None: ...


@main.command("speed")
@click.argument("bundle", type=PATH)
@click.argument("directory", type=PATH)
@click.option("--frames", default=200, show_default=True)
@click.option("--rounds", default=3, show_default=True)
def measure_speed(bundle: Path, directory: Path, frames: int, rounds: int) -> None:
    """The camera is a fake that waits as long for each frame as the network takes, the worst case for overlap."""
    paths = list(islice(cycle(list_images(directory)), frames))
    arrays = [decode_image(path) for path in paths]
    with Detector(bundle) as detector:
        backend = detector._backend

        def run_network() -> Iterator[object]:
            return (backend.run() for _ in range(-(-frames // len(backend.images))))

        def read_camera() -> Iterator[np.ndarray]:
            for array in arrays:
                time.sleep(period_s)
                yield array

        detector(arrays[0])
        period_s = 1 / measure_rate(run_network()) / len(backend.images)
        sources: dict[str, tuple[Callable[[], Iterable[object]], Callable[[], Iterable[object]]]] = {
            "arrays": (lambda: arrays, lambda: map(np.copy, arrays)),
            "files": (lambda: paths, lambda: map(decode_image, paths)),
            "camera": (read_camera, read_camera),
        }
        click.echo(f"{detector.precision} on {detector.backend}; frames a second\n")
        click.echo("| source | reading alone | network alone | stream | ratio |\n|---|---|---|---|---|")
        for name, (open_source, read_only) in sources.items():
            rows = [
                (
                    measure_rate(read_only()),
                    measure_rate(run_network()) * len(backend.images),
                    measure_rate(inspect_frames(detector, open_source())),
                )
                for _ in range(rounds)
            ]
            read_fps, network_fps, stream_fps = map(statistics.median, zip(*rows))
            ratio = stream_fps / min(read_fps, network_fps)
            click.echo(f"| {name} | {read_fps:.0f} | {network_fps:.0f} | {stream_fps:.0f} | {ratio:.0%} |")


@main.command("memory")
@click.argument("bundle", type=PATH)
@click.argument("directory", type=PATH)
@click.option("--frames", default=20_000, show_default=True)
def measure_memory(bundle: Path, directory: Path, frames: int) -> None:
    """Resident memory, from the 500th frame to the last."""
    arrays, resident_mb = [decode_image(path) for path in list_images(directory)[:100]], []
    with Detector(bundle) as detector:
        for number, _ in enumerate(inspect_frames(detector, islice(cycle(arrays), frames + 500)), 1):
            if number % 500 == 0:
                status = Path("/proc/self/status").read_text()
                resident_mb.append(int(status.partition("VmRSS:")[2].split()[0]) / 1000)
    click.echo(
        f"{frames} frames: from {resident_mb[0]:.1f} MB to {resident_mb[-1]:.1f} MB; at most {max(resident_mb):.1f} MB"
    )


if __name__ == "__main__":
    main()
