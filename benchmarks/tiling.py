"""Large frames made of validation images, in one pass and in tiles: recall, duplicates and time.

python -m benchmarks.tiling accuracy BUNDLE DATA
python -m benchmarks.tiling speed BUNDLE DATA [WEIGHTS]
python -m benchmarks.tiling merge
"""

from __future__ import annotations

import json
import statistics
import tempfile
import time
from contextlib import contextmanager
from itertools import islice
from pathlib import Path
from typing import Callable, Iterator, NamedTuple
from unittest import mock

import click
import cv2
import numpy as np

from benchmarks.peer import Peer, peer_option
from benchmarks.tables import print_markdown
from flawline import Detections, Detector
from flawline.core.boxes import box_area, box_intersection, box_iou, match_overlaps
from flawline.core.detections import Labels
from flawline.core.input_spec import PAD_GRAY, Framing, InputSpec
from flawline.core.tiling import OVERLAP, compute_strip_grid, compute_tile_grid
from flawline.data.loader import load_dataset

PATH = click.Path(exists=True, path_type=Path)
SIZES_HW = {"2448 x 2048": (2048, 2448), "5472 x 3648": (3648, 5472)}
_MIN_GAP = 16  # pixels between the pasted images

SAHI = """
import json, os, sys, time
import cv2, torch
from sahi import AutoDetectionModel
from sahi.predict import get_sliced_prediction

weights, side, overlap, output_path, *paths = sys.argv[1:]
side, overlap = int(side), float(overlap)
model = AutoDetectionModel.from_pretrained(
    "ultralytics", model_path=weights, confidence_threshold=0.25, image_size=side, device="cpu"
)
def detect_frame(frame):
    return get_sliced_prediction(
        frame, model, slice_height=side, slice_width=side, overlap_height_ratio=overlap,
        overlap_width_ratio=overlap, perform_standard_pred=False, verbose=0,
    )
detect_frame(cv2.imread(paths[0])[:side, :side].copy())
torch.set_num_threads(os.cpu_count())  # by default it leaves one core idle
seconds = []
for path in paths:
    frame = cv2.imread(path)[..., ::-1].copy()
    start = time.perf_counter()
    detect_frame(frame)
    seconds.append(time.perf_counter() - start)
open(output_path, "w").write(json.dumps(seconds))
"""


class LabelledImage(NamedTuple):
    image: np.ndarray
    labels: Labels


def read_validation_images(data: Path, classes: list[str]) -> Iterator[LabelledImage]:
    for sample in load_dataset(data, classes).val:
        image = cv2.imread(str(sample.path))
        yield LabelledImage(image, sample.get_pixel_labels(image.shape))


def generate_large_frames(images: Iterator[LabelledImage], size_hw: tuple[int, int]) -> Iterator[LabelledImage]:
    """Paste each image at a random offset in its cell of a white frame, so that tile borders cross it anywhere."""
    rng = np.random.default_rng(0)
    for first in images:
        image_hw = np.array(first.image.shape[:2])
        grid_shape = np.array(size_hw) // (image_hw + _MIN_GAP)
        cell_hw = size_hw // grid_shape
        frame, boxes, class_ids = np.full((*size_hw, 3), 255, np.uint8), [], []
        for cell, (image, labels) in zip(np.ndindex(*grid_shape), [first, *islice(images, grid_shape.prod() - 1)]):
            top, left = cell * cell_hw + rng.integers(cell_hw - image_hw + 1)
            frame[top : top + image_hw[0], left : left + image_hw[1]] = image
            boxes.append(labels.boxes + np.array([left, top] * 2))
            class_ids.append(labels.class_ids)
        yield LabelledImage(frame, Labels(np.concatenate(boxes), np.concatenate(class_ids)))


def count_matches(detections: Detections, labels: Labels) -> np.ndarray:
    """Count labels, matches at IoU 0.5, detections, and unmatched ones that lie mostly on a matched label."""
    is_same_class = detections.class_ids[:, None] == labels.class_ids
    matches = match_overlaps(box_iou(detections.boxes, labels.boxes) * is_same_class, 0.5)
    is_covered = (
        box_intersection(detections.boxes, labels.boxes) * is_same_class > box_area(detections.boxes)[:, None] / 2
    )
    is_duplicate = is_covered[:, matches[matches >= 0]].any(axis=1) & (matches < 0)
    return np.array([len(labels), (matches >= 0).sum(), len(detections), is_duplicate.sum()])


@contextmanager
def open_detectors(bundle: Path, precision: str | None) -> Iterator[tuple[Detector, Detector]]:
    """Yield a Detector that uses one pass where it can, and one that always uses tiles."""
    with Detector(bundle, tile=True, precision=precision) as one_pass, Detector(
        bundle, tile=True, precision=precision
    ) as tiled:
        click.echo(f"{one_pass.precision} on {one_pass.backend}\n")
        with mock.patch.object(tiled._runner_pool, "add_input_size", return_value=False):
            yield one_pass, tiled


def time_call(function: Callable[..., object], *arguments: object) -> float:
    start_time = time.perf_counter()
    function(*arguments)
    return 1000 * (time.perf_counter() - start_time)


@click.group(help=__doc__)
def main() -> None: ...


@main.command("accuracy")
@click.argument("bundle", type=PATH)
@click.argument("data", type=PATH)
@click.option("--precision")
@click.option("--images", "max_image_count", type=int, help="Use only the first of the validation images.")
def measure_accuracy(bundle: Path, data: Path, precision: str | None, max_image_count: int | None) -> None:
    rows = []
    with open_detectors(bundle, precision) as (one_pass, tiled):
        cases = [("single images", None, "", tiled)]
        for name, size_hw in SIZES_HW.items():
            cases += [(name, size_hw, "tiles", tiled), (name, size_hw, "one pass or strips", one_pass)]
        for name, size_hw, mode, detector in cases:
            images = islice(read_validation_images(data, detector.classes), max_image_count)
            frames = generate_large_frames(images, size_hw) if size_hw else images
            counts = sum(count_matches(detector(frame), labels) for frame, labels in frames)
            label_count, match_count, detection_count, duplicate_count = counts
            recall, duplicates = match_count / label_count, duplicate_count / detection_count
            rows.append([name, mode, label_count, f"{recall:.1%}", detection_count, f"{duplicates:.1%}"])
    print_markdown(["frames", "mode", "labels", "recall", "detections", "duplicates"], rows)


@main.command("speed")
@click.argument("bundle", type=PATH)
@click.argument("data", type=PATH)
@click.argument("weights", type=PATH, required=False)
@click.option("--precision")
@click.option("--frames", "frame_count", default=3, show_default=True, help="Of each size.")
@peer_option
def measure_speed(
    bundle: Path, data: Path, weights: Path | None, precision: str | None, frame_count: int, peer: str | None
) -> None:
    """With WEIGHTS, the Ultralytics checkpoint of the bundle or a directory exported from it, SAHI is timed too."""
    rows = []
    with open_detectors(bundle, precision) as (one_pass, tiled), tempfile.TemporaryDirectory() as scratch:
        single_image = next(read_validation_images(data, tiled.classes)).image
        for name, size_hw in SIZES_HW.items():
            large_frames = generate_large_frames(read_validation_images(data, tiled.classes), size_hw)
            frames = [frame for frame, _ in islice(large_frames, frame_count)]
            one_pass(frames[0])  # compiles and gates the size
            timings = [
                (
                    statistics.median(time_call(tiled, single_image) for _ in range(9)),
                    time_call(one_pass, frame),
                    time_call(tiled, frame),
                )
                for frame in frames
            ]
            single_ms, one_pass_ms, tiled_ms = np.median(timings, axis=0)
            row = [name]
            for compute_grid, milliseconds in ((compute_strip_grid, one_pass_ms), (compute_tile_grid, tiled_ms)):
                pass_count = len(compute_grid(size_hw, tiled.input).windows)
                row.append(f"{pass_count}: {milliseconds:.0f} ms, {milliseconds / single_ms:.1f} frames")
            if weights:
                row.append(
                    f"{time_sahi(Peer(peer, Path(scratch)), weights, frames, tiled.input, Path(scratch)):.0f} ms"
                )
            rows.append(row)
    print_markdown(["frames", "passes", "tiles", *["SAHI"] * bool(weights)], rows)


def time_sahi(peer: Peer, weights: Path, frames: list[np.ndarray], spec: InputSpec, scratch: Path) -> float:
    paths, output_path = [scratch / f"{index}.bmp" for index in range(len(frames))], scratch / "seconds.json"
    for path, frame in zip(paths, frames):
        cv2.imwrite(str(path), frame)
    peer.run(SAHI, weights.resolve(), spec.size_hw[0], OVERLAP, output_path, *paths)
    return 1000 * statistics.median(json.loads(output_path.read_text()))


@main.command("merge")
def measure_merge() -> None:
    """Time the merging of ten random detections in each tile."""
    rng, rows = np.random.default_rng(0), []
    for megapixels in (10, 100):
        grid = compute_tile_grid(
            (round(1000 * megapixels**0.5),) * 2, InputSpec((640, 640), PAD_GRAY, 8, Framing(True))
        )
        corners = rng.uniform(0, 610, (len(grid.windows), 10, 2)).astype(np.float32)
        tiles = [Detections(np.hstack([tile, tile + 30]), rng.random(10), np.zeros(10, int)) for tile in corners]
        milliseconds = min(time_call(grid.merge_detections, tiles) for _ in range(5))
        rows.append([megapixels, len(tiles), f"{milliseconds:.1f}", f"{milliseconds / len(tiles):.2f}"])
    print_markdown(["megapixels", "tiles", "ms", "ms a tile"], rows)


if __name__ == "__main__":
    main()
