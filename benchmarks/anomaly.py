"""The anomaly head and the drift monitor on real data.

python -m benchmarks.anomaly objects BUNDLE GOOD PHOTOS   # false alarms, foreign objects and latency
python -m benchmarks.anomaly left-out DATA WORK --anomalib PYTHON   # beside Anomalib's PatchCore
python -m benchmarks.anomaly drift BUNDLE DATA
"""

from __future__ import annotations

import json
import os
import subprocess
import time
from pathlib import Path

import click
import cv2
import numpy as np
from msgspec.structs import replace

from benchmarks.left_out_classes import train_models
from benchmarks.tables import print_markdown
from flawline import Detector
from flawline.bundle.bundle import Bundle
from flawline.core.drift import DriftMonitor, Observation
from flawline.core.image_io import list_images, read_image
from flawline.data.dataset import Sample
from flawline.data.loader import load_dataset
from flawline.runtime.backends.openvino import OpenVINOBackend

PATH = click.Path(path_type=Path)
OBJECT_COUNT, MAX_UNKNOWN_COUNT, MAX_PATCHCORE_FIT_COUNT = 40, 100, 120
FALSE_ALARM_RATES = (0.01, 0.05)


@click.group()
def main():
    pass


def paste_object(board, kind, side, photos, rng):
    """Return a copy of `board` with one object, and the object's center."""
    board, (left, top) = board.copy(), rng.integers(0, len(board) - side, 2)
    view, mask = board[top : top + side, left : left + side], np.zeros((side, side), np.float32)
    cv2.circle(mask, (side // 2, side // 2), side // 2, 1, -1)
    if kind.endswith("photo"):
        photo = photos[rng.integers(len(photos))]
        crop_side = min(photo.shape[:2]) // 3
        y, x = (rng.integers(0, length - crop_side) for length in photo.shape[:2])
        pixels = cv2.resize(photo[y : y + crop_side, x : x + crop_side], (side, side), interpolation=cv2.INTER_AREA)
        pixels = pixels.mean(axis=2, keepdims=True) if kind == "gray photo" else pixels
    elif kind == "stain":
        pixels, mask = rng.integers(60, 200, 3), 0.6 * cv2.GaussianBlur(mask, (0, 0), side / 12)
    elif kind == "hair":
        pixels, mask = 90, np.zeros_like(mask)
        cv2.polylines(mask, [np.int32(np.c_[np.linspace(0, side, 5), rng.uniform(0.3, 0.7, 5) * side])], False, 1)
    else:
        pixels = 0  # the color of copper
    view[...] = view + mask[..., None] * (pixels - view.astype(np.float32))
    return board, np.array([left, top]) + side / 2


def measure_added_ms(bundle, precision):
    """Return the network's median milliseconds without the head, and the median difference with it."""
    plain = Bundle(bundle.directory, replace(bundle.manifest, anomaly=None))
    image, durations = cv2.imread(str(bundle.directory / "golden" / "000.png")), []
    with OpenVINOBackend(plain, precision) as without_head, OpenVINOBackend(bundle, precision) as with_head:
        for backend in (without_head, with_head) * 40:
            backend.images[0], start_time = image, time.perf_counter()
            backend.find_candidates(0.25)
            durations.append(1000 * (time.perf_counter() - start_time))
    return np.median(durations[::2]), np.median(np.subtract(durations[1::2], durations[::2]))


@main.command()
@click.argument("bundle", type=PATH)
@click.argument("good_directory", type=PATH)
@click.argument("photo_directory", type=PATH)
@click.option("--precision", default="int8")
def objects(bundle, good_directory, photo_directory, precision):
    """The good boards should be ones that the bundle's export did not see, or else the count is optimistic."""
    photos = [cv2.imread(str(path)) for path in list_images(photo_directory)]
    rng, rows = np.random.default_rng(0), []
    with Detector(bundle, precision=precision) as detector:
        boards = [cv2.imread(str(path)) for path in list_images(good_directory)]
        results = detector(boards)
        scores = np.array([result.anomaly_score for result in results])
        added_count = sum(result.verdict == "fail" and not len(result) for result in results)
        print(f"Of {len(boards)} good boards, {(scores >= 1).sum()} have an anomaly; {added_count} fail for no other")
        boards = [board for board, score in zip(boards, scores) if score < 1]
        kinds = [
            ("color photo", 32),
            ("gray photo", 32),
            ("color photo", 64),
            ("stain", 32),
            ("hair", 64),
            ("disc", 32),
        ]
        for kind, side in kinds:
            head_count = any_count = 0
            for _ in range(OBJECT_COUNT):
                board, center = paste_object(boards[rng.integers(len(boards))], kind, side, photos, rng)
                result = detector(board)
                by_head, by_detector = (
                    ((boxes[:, :2] < center + side / 2) & (boxes[:, 2:] > center - side / 2)).all(axis=1).any()
                    for boxes in (result.anomaly_boxes, result.boxes)
                )
                head_count, any_count = head_count + by_head, any_count + (by_head or by_detector)
            rows.append([kind, side, f"{head_count} of {OBJECT_COUNT}", any_count])
    print_markdown(["object", "px", "found by the head", "by it or the detector"], rows)
    network_ms, added_ms = measure_added_ms(Bundle.open(bundle), precision)
    print(f"The head adds {added_ms:.2f} ms to the network's {network_ms:.1f} ms: {added_ms / network_ms:.1%}")


def score_with_flawline(directory, images):
    """Return each image's anomaly score, in FP32."""
    from flawline.calib.anomaly_fit import Gains
    from flawline.calib.anomaly_head import fit_to_samples
    from flawline.core.anomaly import get_scored_cells
    from flawline.core.tiling import compute_tile_grid, render_tile
    from flawline.export.onnx_export import export_onnx
    from flawline.graph.anomaly_head import STRIDE
    from flawline.model.checkpoint import load_checkpoint

    checkpoint = load_checkpoint(directory / "run" / "best.pt")
    spec, samples, peaks = checkpoint.spec, load_dataset(directory / "data").train, {}
    names = {sample.path.name for sample in samples}
    samples += [Sample.from_good_image(Path(path)) for path in images["fit"] if Path(path).name not in names]
    extractor, parameters, has_padding, _ = fit_to_samples(export_onnx(checkpoint), spec, samples)
    for path in (*images["good"], *images["unknown"]):
        frame = read_image(Path(path), 8)
        grid = compute_tile_grid(frame.shape[:2], spec)
        cells = get_scored_cells(grid, grid.windows[0], None, STRIDE, has_padding)
        peaks[path] = extractor.compute_peaks(render_tile(frame, spec, grid, grid.windows[0]), cells, parameters)
    gains = Gains.from_good_peaks(np.array([peaks[path] for path in images["good"]]))
    return {path: gains.get_score(values) for path, values in peaks.items()}


def score_with_patchcore(python, work_directory, images_by_class, size):
    task_path, result_path = (work_directory / f"patchcore-{size}-{name}.json" for name in ("task", "result"))
    if not result_path.exists():
        fit_paths = next(iter(images_by_class.values()))["fit"]
        test_paths = {path for images in images_by_class.values() for path in (*images["good"], *images["unknown"])}
        fit_paths = fit_paths[:: -(-len(fit_paths) // MAX_PATCHCORE_FIT_COUNT)]
        task_path.write_text(json.dumps({"size": size, "fit": fit_paths, "test": sorted(test_paths)}))
        worker = Path(__file__).with_name("patchcore_worker.py")
        environment = {**os.environ, "HF_HUB_DISABLE_TELEMETRY": "1", "DO_NOT_TRACK": "1"}
        subprocess.run([python, "-I", worker, task_path, result_path], env=environment, check=True)
    return json.loads(result_path.read_text())


def compute_catch_rates(good, unknown):
    """Return the percentage caught at each of FALSE_ALARM_RATES, and the AUROC."""
    thresholds = [np.sort(good)[-1 - int(rate * len(good))] for rate in FALSE_ALARM_RATES]
    auroc = np.mean(unknown[:, None] > good) + np.mean(unknown[:, None] == good) / 2
    return [100 * value for value in (*(np.mean(unknown > threshold) for threshold in thresholds), auroc)]


@main.command("left-out")
@click.argument("data", type=PATH)
@click.argument("work_directory", type=PATH)
@click.option("--anomalib", required=True, metavar="PYTHON", help="A Python that has Anomalib.")
@click.option("--size", default=256, help="PatchCore's input size.")
def compare_left_out(data, work_directory, anomalib, size):
    directories = train_models(data, work_directory)
    images_by_class = {name: json.loads((path / "images.json").read_text()) for name, path in directories.items()}
    for images in images_by_class.values():
        images["unknown"] = images["unknown"][:: 3 if len(images["unknown"]) > MAX_UNKNOWN_COUNT else 1]
    patchcore, rates = score_with_patchcore(anomalib, work_directory, images_by_class, size), {}
    for name, images in images_by_class.items():
        rates[f"{name} ({len(images['unknown'])})"] = [
            compute_catch_rates(*(np.array([scores[path] for path in images[kind]]) for kind in ("good", "unknown")))
            for scores in (score_with_flawline(directories[name], images), patchcore["scores"])
        ]
    rates["mean"] = np.mean(list(rates.values()), axis=0)
    rows = [[name, *(" / ".join(f"{x:.0f}" for x in column) for column in row)] for name, row in rates.items()]
    print_markdown(["left-out class (images)", "head", "PatchCore"], rows)
    print(f"PatchCore takes {patchcore['ms']:.0f} ms a frame, and {patchcore['fit_seconds']:.0f} s to fit")


def find_first_alarm(reference, frames):
    """Return the number of the first frame with an alarm, or infinity."""
    monitor = DriftMonitor(reference)
    for number, (observation, is_rejected) in enumerate(frames, 1):
        monitor.add_observation(observation)
        monitor.add_verdict(is_rejected)
        if monitor.describe_alarm():
            return number
    return np.inf


@main.command()
@click.argument("bundle", type=PATH)
@click.argument("data", type=PATH)
def drift(bundle, data):
    """The network runs once on each frame, and the monitor then replays the observations in many orders."""
    manifest, rng, rows = Bundle.open(bundle).manifest, np.random.default_rng(0), []
    frames = [read_image(path, 8) for path in sorted(load_dataset(data).paths)]
    changes = {
        "half the light": lambda frame: frame // 2,
        "70% of the light": lambda frame: np.uint8(0.7 * frame),
        "a blur of 1.5 px": lambda frame: cv2.GaussianBlur(frame, (0, 0), 1.5),
        "a blur of 0.8 px": lambda frame: cv2.GaussianBlur(frame, (0, 0), 0.8),
    }
    with Detector(bundle) as detector:

        def observe_frame(frame):
            request = detector._frame_processor.preprocess_frame(frame, False)
            (output,) = detector._runner_pool.run([request])
            return Observation.from_output(output, manifest.anomaly.feature_count), len(
                output.candidates[0].anchors
            ) > 0

        unchanged = list(map(observe_frame, frames))
        for name, change in changes.items():
            changed = [observe_frame(change(frame)) for frame in frames[:: len(frames) // 200]]
            delays = [find_first_alarm(manifest.drift, (changed[i] for i in rng.permutation(200))) for _ in range(200)]
            rows.append([name, np.median(delays), max(delays), f"{np.mean(np.less_equal(delays, 50)):.1%}"])
    print_markdown(["change", "median frames to the alarm", "most", "within 50"], rows)
    shuffled = [
        find_first_alarm(manifest.drift, map(unchanged.__getitem__, rng.integers(0, len(frames), 20_000)))
        for _ in range(10)
    ]
    print(f"Runs of 20,000 shuffled frames with an alarm: {np.isfinite(shuffled).sum()} of {len(shuffled)}")
    print(f"First alarm in file order: {find_first_alarm(manifest.drift, unchanged)}")
    outlier_count = sum(bool(DriftMonitor(manifest.drift).add_observation(item)) for item, _ in unchanged)
    print(f"Frames far outside the data: {outlier_count} of {len(frames)}")


if __name__ == "__main__":
    main()
