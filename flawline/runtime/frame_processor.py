"""The steps before and after the network: from an image to a request, and from its output to a verdict."""

from __future__ import annotations

import os
import threading
from contextlib import contextmanager
from functools import lru_cache, partial
from pathlib import Path
from time import perf_counter
from typing import Any, Callable, Iterator, Mapping, Sequence, cast

import numpy as np
from msgspec.structs import replace

from flawline.bundle.bundle import Bundle
from flawline.core.acceptance_rules import describe_violation, find_violations
from flawline.core.anomaly import build_anomaly_map
from flawline.core.arguments import PathLike
from flawline.core.boxes import clip_boxes
from flawline.core.detections import Detections, make_empty_detections
from flawline.core.drift import DriftReference
from flawline.core.errors import InspectionError
from flawline.core.image_io import convert_to_frame, decode_image
from flawline.core.inference import InferenceOutput, InferenceRequest
from flawline.core.input_contract import validate_frame_size
from flawline.core.input_spec import InputSpec
from flawline.core.postprocess import Selector, Thresholds
from flawline.core.quality_probe import QualityProbe, build_quality_probes, check_source_lines
from flawline.core.tiling import TileGrid, Window, compute_strip_grid, compute_tile_grid
from flawline.runtime.golden_limits import derive_limits, get_initial_limits
from flawline.runtime.result import Result, StageTimings, Verdict
from flawline.runtime.runner import RunnerPool

NEAR_MISS_FACTOR = 0.5  # of a class's threshold
_MAX_CACHED_REASONS = 1024
_MAX_CACHED_PLANS = 64  # frame sizes


def load_pixels(image: object) -> np.ndarray:
    """Return an array unchanged, decode a file at its own bit depth, or wrap a CUDA array as a CudaFrame."""
    if isinstance(image, np.ndarray):
        return image
    if isinstance(image, (str, os.PathLike)):
        return decode_image(Path(image))
    if hasattr(image, "__cuda_array_interface__"):
        from flawline.runtime.tensorrt.cuda_frame import load_cuda_array

        return cast(np.ndarray, load_cuda_array(image))
    description = "None, as from a failed camera read" if image is None else f"a {type(image).__name__}"
    raise InspectionError(f"The frame is {description}", "Pass a numpy array or the path of an image.")


@contextmanager
def attach_path_to_errors(path: PathLike) -> Iterator[None]:
    """Give an InspectionError that names no file this `path`."""
    try:
        yield
    except InspectionError as error:
        if error.path is not None:
            raise
        raise InspectionError(error.cause, error.remedy, path) from None


class FramePreprocessor:
    """Builds requests, and refuses frames outside the input contract or the image-quality limits. Thread-safe."""

    def __init__(self, bundle: Bundle, spec: InputSpec, runner_pool: RunnerPool, roi: Window | None = None) -> None:
        self.spec, self.roi, self.manifest = spec, roi, bundle.manifest
        self._bundle, self._runner_pool = bundle, runner_pool
        self._limits, self._has_derived_limits = get_initial_limits(bundle), False
        self._plans: dict[tuple[int, int], tuple[TileGrid, Sequence[QualityProbe]]] = {}
        self._lock = threading.Lock()
        self.on_new_grid: Callable[[TileGrid], None] = lambda grid: None  # called before a frame size is first run

    def build_request(self, image: object, min_score: float, rgb: bool = False) -> InferenceRequest:
        """`rgb` applies to arrays only: files are decoded as BGR."""
        start_time, pixels = perf_counter(), load_pixels(image)
        frame = convert_to_frame(pixels, self.spec.bit_depth)
        frame_hw = frame.shape[:2]
        grid, probes = self._plans.get(frame_hw) or self.plan_frame_size(frame_hw)
        if self.spec.bit_depth > 8 and pixels.dtype == np.uint16:
            self._limits.validate_alignment(pixels, self.spec.bit_depth)
        rgb = rgb and not isinstance(image, (str, os.PathLike))
        return InferenceRequest(frame, self.spec, grid, min_score, rgb, probes, perf_counter() - start_time)

    def plan_frame_size(self, frame_hw: tuple[int, int]) -> tuple[TileGrid, Sequence[QualityProbe]]:
        """Return the grid and the probes for frames of this size. Raises InspectionError outside the contract."""
        validate_frame_size(frame_hw, self.spec)
        grid = compute_tile_grid(frame_hw, self.spec, self.roi)
        # Data of many sizes keeps its tiles, which need no compilation for each size.
        framing = self.spec.framing
        is_camera_size, is_declared = frame_hw == framing.camera_hw, framing.tile is not None or framing.stretch
        strips = compute_strip_grid(frame_hw, self.spec, self.roi) if is_camera_size or is_declared else None
        if strips and self._runner_pool.add_input_size(strips.input_hw, is_camera_size):
            grid = strips
        self.on_new_grid(grid)
        with self._lock:
            if len(self._plans) >= _MAX_CACHED_PLANS:
                self._plans.clear()
            plan = self._plans[frame_hw] = grid, build_quality_probes(self._limits, frame_hw, grid, self.roi)
        return plan

    def validate_quality(self, request: InferenceRequest, output: InferenceOutput) -> None:
        """Raise InspectionError if the frame fails the image-quality check."""
        metrics_passed, lines_passed = output.quick_check
        lines_passed = lines_passed and check_source_lines(self._limits, request.frame, request.grid, self.roi)
        if metrics_passed and lines_passed:
            return
        with self._lock:
            if not self._has_derived_limits:
                self._limits, self._has_derived_limits = derive_limits(self._bundle, request.grid, self.roi), True
                self._plans.clear()
        if not metrics_passed:
            self._limits.validate_metrics(np.asarray(request.frame), self.spec, self.roi, request.rgb)
        if not lines_passed:
            self._limits.validate_lines(np.asarray(request.frame), self.spec, self.roi)


class FrameProcessor:
    """Adds thresholds, acceptance rules and required classes to a preprocessor. Thread-safe."""

    def __init__(
        self,
        preprocessor: FramePreprocessor,
        classes: Sequence[str],
        thresholds: Thresholds,
        required_class_ids: Sequence[int],
        rgb: bool,
        overrides: Mapping[str, Any],
    ) -> None:
        self.classes, self.spec, self.rgb = classes, preprocessor.spec, rgb
        self._preprocessor, self._required_class_ids, self._overrides = preprocessor, required_class_ids, overrides
        self._roi = None if preprocessor.roi is None else np.array(preprocessor.roi, np.float32)
        self._thresholds, self._benign = thresholds, set(thresholds.benign)
        near_miss_conf = [
            conf if class_id in self._benign else conf * NEAR_MISS_FACTOR
            for class_id, conf in enumerate(thresholds.conf)
        ]
        self.anomaly_head = preprocessor.manifest.anomaly
        self._scorer = self.anomaly_head.scorer if self.anomaly_head else None
        if self._scorer:  # every good part has the required classes, so their regions are scored
            self._scorer = replace(self._scorer, normal_class_ids=(*self._scorer.normal_class_ids, *required_class_ids))
        self._list_count_reasons = lru_cache(_MAX_CACHED_REASONS)(partial(_list_count_reasons, classes, self._benign))
        self._selector = Selector.from_thresholds(thresholds)
        self._near_miss_selector = Selector.from_thresholds(replace(thresholds, conf=near_miss_conf))

    def preprocess_frame(self, image: object, rgb: bool, near_misses: bool = False) -> InferenceRequest:
        """`image` is an array or a path. `near_misses` allows `find_near_misses` on the output."""
        selector = self._near_miss_selector if near_misses else self._selector
        return self._preprocessor.build_request(image, selector.min_score, rgb)

    def build_result(self, request: InferenceRequest, output: InferenceOutput) -> Result:
        """Raises InspectionError if the frame fails the image-quality check."""
        start_time = perf_counter()
        self._preprocessor.validate_quality(request, output)
        detections = self._filter_by_roi(output.select(self._selector))
        class_ids = detections.class_ids.tolist()
        # Sizes are measured before clipping to the region of interest, which could shrink a defect below its limit.
        reasons = self._list_reasons(output, detections, class_ids)
        anomaly_map = None
        if self._scorer:
            roi = self._preprocessor.roi
            anomaly_map = build_anomaly_map(
                output.anomaly_outputs, output.grid, self._scorer, detections, self._thresholds, roi
            )
            if anomaly_map.score >= 1:
                reasons.append(
                    f"anomaly: a region unlike the normal data, at {anomaly_map.score:.2f} times the threshold"
                )
        missing: tuple[str, ...] = ()
        if self._required_class_ids:
            missing = tuple(
                self.classes[class_id] for class_id in self._required_class_ids if class_id not in class_ids
            )
            reasons += [f"{name}: required, and not found" for name in missing]
        boxes = detections.boxes if self._roi is None else clip_boxes(detections.boxes, self._roi)
        select_seconds = output.select_seconds + perf_counter() - start_time
        timings = StageTimings(1e3 * output.prepare_seconds, 1e3 * output.network_seconds, 1e3 * select_seconds)
        verdict: Verdict = "fail" if reasons else "pass"
        return Result(
            boxes,
            detections.scores,
            detections.class_ids,
            verdict,
            self.classes,
            missing,
            timings,
            reasons,
            self._overrides,
            anomaly_map,
        )

    def get_drift_reference(self, frame_hw: tuple[int, ...]) -> DriftReference | None:
        """Return None if the inspected pixels show another view than the data's, whose statistics would differ."""
        framing, sides = self.spec.framing, (max(frame_hw), min(frame_hw))
        has_data_size = all(
            low <= side <= high for low, side, high in zip(framing.smallest or sides, sides, framing.largest or sides)
        )
        is_other_view = self._preprocessor.roi is not None or (framing.tile and not has_data_size)
        return None if is_other_view else self._preprocessor.manifest.drift

    def _list_reasons(self, output: InferenceOutput, detections: Detections, class_ids: list[int]) -> list[str]:
        """Without acceptance rules, a class's reason depends only on its count, so it is computed once for each."""
        if self._thresholds.rules:
            violations = output.find_violations(detections.boxes, detections.class_ids, self._thresholds)
            return [describe_violation(violation, self.classes, self._thresholds.rules) for violation in violations]
        reasons = []
        for class_id in sorted(set(class_ids)):
            reasons += self._list_count_reasons(class_id, class_ids.count(class_id))
        return reasons

    def build_error_result(self) -> Result:
        """Return the result of a frame that could not be inspected."""
        empty = make_empty_detections()
        return Result(
            empty.boxes,
            empty.scores,
            empty.class_ids,
            "error",
            self.classes,
            (),
            StageTimings(),
            [],
            self._overrides,
            None,
        )

    def find_near_misses(self, output: InferenceOutput) -> Detections | None:
        """Return the detections at `NEAR_MISS_FACTOR` times the thresholds, or None if none of them is a defect."""
        detections = self._filter_by_roi(output.select(self._near_miss_selector))
        if self._benign.issuperset(detections.class_ids.tolist()):
            return None
        boxes = detections.boxes if self._roi is None else clip_boxes(detections.boxes, self._roi)
        return Detections(boxes, detections.scores, detections.class_ids)

    def _filter_by_roi(self, detections: Detections) -> Detections:
        """Keep the detections that intersect the region of interest."""
        if self._roi is None:
            return detections
        boxes = clip_boxes(detections.boxes, self._roi)
        return detections.take(np.flatnonzero((boxes[:, 2:] > boxes[:, :2]).all(axis=1)))


def _list_count_reasons(classes: Sequence[str], benign: set[int], class_id: int, count: int) -> list[str]:
    violations = find_violations(np.zeros((count, 4)), np.full(count, class_id), benign, None)
    return [describe_violation(violation, classes, None) for violation in violations]
