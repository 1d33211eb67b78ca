"""The gate for another input size: does a mosaic of the golden images give PyTorch's detections of each?

In a mosaic, an image has neighbors where PyTorch had zero padding, so scores cannot be compared anchor by anchor. This
gate compares detections instead. It also fails a model whose detections depend on that context, which then keeps tiles.
"""

from __future__ import annotations

import time
from itertools import cycle, product
from typing import Callable, Iterator

import numpy as np

from flawline.bundle.bundle import Bundle
from flawline.bundle.gate_schema import GateResult
from flawline.core.boxes import box_iou, is_contained
from flawline.core.detections import Detections
from flawline.core.input_spec import SIZE_STEP
from flawline.core.postprocess import Selector, describe_invalid_outputs
from flawline.core.tiling import Window, crop_tile
from flawline.parity.anomaly_parity import MosaicMapComparison, describe_invalid_output
from flawline.parity.golden import GoldenSet

_SCORE_MARGIN = 0.15  # a detection this far above its threshold must stay above it
_MIN_IOU = 0.5
_BORDER_MARGIN = 8  # pixels; a new detection this close to an image's border may come from the mosaic's own edges
_MIN_DETECTION_COUNT = 30  # further mosaics are run until this many are compared, or every golden image is
_MAX_LOST_FRACTION, _MAX_NEW_FRACTION = 0.05, 0.15
_MAX_MEDIAN_SHIFT = 1.0  # pixels
_MIN_MEDIAN_SCORE_RATIO = 0.93


def run_shape_gate(
    bundle: Bundle,
    infer: Callable[[np.ndarray], tuple[np.ndarray, np.ndarray]],
    input_hw: tuple[int, int],
    precision: str,
    backend: str,
    get_anomaly_output: Callable[[], np.ndarray | None] | None = None,
) -> GateResult:
    """`infer` takes one (H, W, 3) image of `input_hw`, and its errors propagate."""
    manifest, golden = bundle.manifest, GoldenSet.load(bundle)
    selector = Selector.from_thresholds(manifest.thresholds)
    comparison, durations, image_count = _Comparison(selector), [], 0
    mosaic_maps = MosaicMapComparison(manifest, golden.anomaly_outputs, precision)
    windows = list(_generate_windows(input_hw, manifest.input.size_hw))
    golden_indices = cycle(range(len(golden)))
    while image_count < len(golden) and comparison.confident_count < _MIN_DETECTION_COUNT:
        mosaic = np.full((*input_hw, 3), manifest.input.pad_value, np.uint8)
        placements = list(zip(windows, golden_indices))
        images = {index: golden.read_image(index) for index in {index for _, index in placements}}
        for window, index in placements:
            crop_tile(mosaic, window)[...] = images[index][: input_hw[0], : input_hw[1]]
        start_time = time.perf_counter()
        outputs = infer(mosaic)
        durations.append(time.perf_counter() - start_time)
        if failure := describe_invalid_outputs(*outputs):
            return GateResult(precision, backend, "fail", [failure], [], [], 0.0)
        if manifest.anomaly and get_anomaly_output:
            anomaly_output = get_anomaly_output()
            if failure := describe_invalid_output(manifest.anomaly.get_output_size(input_hw), anomaly_output):
                return GateResult(precision, backend, "fail", [failure], [], [], 0.0)
            mosaic_maps.add_mosaic(np.asarray(anomaly_output), input_hw, placements)
        actual = selector(*outputs)
        for window, index in placements:
            comparison.add_image(selector.select_with_anchors(*golden.get_outputs(index))[1], actual, window)
        image_count += len(placements)
    failures = [
        f"at {input_hw[1]}x{input_hw[0]}, {failure}"
        for failure in (*comparison.list_failures(), *mosaic_maps.list_failures())
    ]
    median_ms = 1000 * float(np.median(durations or 0))
    return GateResult(precision, backend, "fail" if failures else "pass", failures, [], [], median_ms)


def _generate_windows(input_hw: tuple[int, int], image_hw: tuple[int, int]) -> Iterator[Window]:
    """Yield disjoint windows on the coarsest stride's grid, which reach the input's far corner where several fit."""
    axes = []
    for input_side, image_side in zip(input_hw, image_hw):
        side = min(input_side, image_side)
        offsets = np.linspace(0, (input_side - side) // SIZE_STEP, input_side // side).astype(int) * SIZE_STEP
        axes.append([(offset, offset + side) for offset in offsets.tolist()])
    return ((left, top, right, bottom) for (top, bottom), (left, right) in product(*axes))


class _Comparison:
    def __init__(self, selector: Selector) -> None:
        self._confident_conf = np.minimum(selector.conf + _SCORE_MARGIN, (1 + selector.conf) / 2).tolist()
        self.confident_count = self._new_count = 0
        self._shifts: list[np.ndarray] = []
        self._score_ratios: list[float] = []

    def add_image(self, expected: Detections, actual: Detections, window: Window) -> None:
        """`expected` is in the pixels of the golden image at `window`, and `actual` in the mosaic's."""
        region = np.array(window)
        expected = Detections(expected.boxes + region[[0, 1, 0, 1]], expected.scores, expected.class_ids)
        confident = expected.filter_by_score(self._confident_conf)
        confident = confident.take(is_contained(confident.boxes, region + _BORDER_MARGIN * np.array([-1, -1, 1, 1])))
        self.confident_count += len(confident)
        for index, overlaps in enumerate(_compute_class_overlaps(confident, actual)):
            if overlaps.max(initial=0) >= _MIN_IOU:
                self._shifts.append(actual.boxes[overlaps.argmax()] - confident.boxes[index])
                self._score_ratios.append(actual.scores[overlaps.argmax()] / confident.scores[index])
        interior = actual.take(is_contained(actual.boxes, region + _BORDER_MARGIN * np.array([1, 1, -1, -1])))
        overlaps = _compute_class_overlaps(interior.filter_by_score(self._confident_conf), expected)
        self._new_count += int((overlaps.max(axis=1, initial=0) < _MIN_IOU).sum())

    def list_failures(self) -> list[str]:
        count, lost_count = self.confident_count, self.confident_count - len(self._shifts)
        if not self._shifts:
            return [f"none of the {count} confident golden detections is reproduced"]
        shift, score_ratio = np.abs(np.median(self._shifts, axis=0)).max(), np.median(self._score_ratios)
        checks = {
            f"{lost_count} of {count} confident golden detections are lost": lost_count > _MAX_LOST_FRACTION * count,
            f"{self._new_count} confident detections are new": self._new_count > _MAX_NEW_FRACTION * count,
            f"boxes are shifted by {shift:.1f} px": shift > _MAX_MEDIAN_SHIFT,
            f"scores fall to {score_ratio:.0%} of PyTorch's": score_ratio < _MIN_MEDIAN_SCORE_RATIO,
        }
        return [failure for failure, has_failed in checks.items() if has_failed]


def _compute_class_overlaps(first: Detections, second: Detections) -> np.ndarray:
    return box_iou(first.boxes, second.boxes) * (first.class_ids[:, None] == second.class_ids)
