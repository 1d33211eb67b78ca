"""Calibration images as network inputs, and the sampling of feature map positions around their defects."""

from __future__ import annotations

from collections import Counter
from pathlib import Path
from typing import Collection, Iterator, NamedTuple, Sequence

import numpy as np

from flawline.core.inference import InferenceRunner
from flawline.core.input_spec import InputSpec
from flawline.core.postprocess import Selector
from flawline.core.progress import track_progress
from flawline.runtime.backends.base import Backend
from flawline.runtime.batch_inference import read_request

_DEFECT_FRACTION = 0.8  # of the sampled positions; the rest are uniform
_LOW_CONF_SELECTOR = Selector(conf=0.1, iou=0.5)


class CalibrationSample(NamedTuple):
    image: np.ndarray  # (H, W, 3) uint8: the same tensor that the runtime makes
    boxes: np.ndarray  # (N, 4) xyxy: the FP32 model's detections, including low-confidence ones

    @classmethod
    def from_outputs(cls, image: np.ndarray, boxes: np.ndarray, scores: np.ndarray) -> CalibrationSample:
        """`boxes` (A, 4) and `scores` (A, classes) are the FP32 model's raw outputs for `image`."""
        return cls(image, _LOW_CONF_SELECTOR(boxes, scores).boxes)


class SampledPositions(NamedTuple):
    """Distinct positions in a feature map, and how many times each was sampled."""

    rows: np.ndarray
    columns: np.ndarray
    repeats: np.ndarray


def read_network_inputs(
    fp32: Backend, spec: InputSpec, paths: Collection[Path], description: str
) -> Iterator[np.ndarray]:
    """Yield one input for each path. A tiled frame gives its tile with the most detections, then the next."""
    runner, visit_counts = InferenceRunner(fp32, spec), Counter[Path]()
    boxes_by_path: dict[Path, np.ndarray] = {}
    for path in track_progress(paths, description):
        request = read_request(path, spec, _LOW_CONF_SELECTOR)
        windows = list(request.grid.windows)
        if len(windows) > 1:
            if path not in boxes_by_path:
                boxes_by_path[path] = runner.run([request])[0].select(_LOW_CONF_SELECTOR).boxes
            windows = request.grid.sort_by_box_count(boxes_by_path[path])
        yield request.render_tile(windows[visit_counts[path] % len(windows)])[0]
        visit_counts[path] += 1


def sample_positions(
    sample: CalibrationSample, size_hw: Sequence[int], count: int, rng: np.random.Generator
) -> SampledPositions:
    """Draw `count` positions from a feature map of `size_hw`, mostly inside the sample's boxes.

    Defects cover a few percent of a part, so uniform sampling would measure little but the background.
    """
    height, width = size_hw
    weights = np.zeros((height, width))
    cells = np.maximum(sample.boxes * (width / sample.image.shape[1]), 0)
    for left, top, right, bottom in np.hstack([np.floor(cells[:, :2]), np.ceil(cells[:, 2:])]).astype(int):
        region = weights[top:bottom, left:right]
        region += 1 / max(region.size, 1)
    weights += max(weights.sum(), 1) * (1 - _DEFECT_FRACTION) / _DEFECT_FRACTION / weights.size
    cumulative = weights.cumsum()
    quantiles = (np.arange(count) + rng.random(count)) / count  # stratified, for fewer repeats
    indices, repeats = np.unique(np.searchsorted(cumulative[:-1], quantiles * cumulative[-1]), return_counts=True)
    return SampledPositions(indices // width, indices % width, repeats.astype(np.float32))


def crop_sample(sample: CalibrationSample, max_size_hw: Sequence[int], rng: np.random.Generator) -> CalibrationSample:
    """Return a crop of at most `max_size_hw` that contains one of the sample's boxes, if it has any."""
    size = np.array(sample.image.shape[1::-1])
    crop_size = np.minimum(size, max_size_hw[::-1])
    box = sample.boxes[rng.integers(len(sample.boxes))] if len(sample.boxes) else np.tile(rng.uniform(0, size), 2)
    corner = (box[:2] + box[2:]) / 2 - crop_size * rng.uniform(0.25, 0.75, 2)
    left, top = np.clip(corner, 0, size - crop_size).astype(int)
    image = sample.image[top : top + crop_size[1], left : left + crop_size[0]].copy()
    return CalibrationSample(image, sample.boxes - (left, top, left, top))
