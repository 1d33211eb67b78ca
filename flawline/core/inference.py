"""The one frame-to-detections pipeline: the runtime, evaluation, calibration and training's validation all use it."""

from __future__ import annotations

from itertools import repeat
from time import perf_counter
from typing import Any, Callable, NamedTuple, Optional, Protocol, Sequence

import numpy as np

from flawline.core.acceptance_rules import RuleViolation, find_violations
from flawline.core.detections import Detections
from flawline.core.input_spec import InputSpec
from flawline.core.letterbox import Letterbox, LetterboxTransform
from flawline.core.postprocess import Candidates, Selector, Thresholds, extract_validated_candidates
from flawline.core.quality_probe import QualityProbe, QuickCheckResult
from flawline.core.tiling import TileGrid, Window, compute_tile_grid, crop_tile, render_tile


class InferenceBackend(Protocol):
    """What the pipeline needs from PyTorch, ONNX Runtime, OpenVINO or TensorRT."""

    images: np.ndarray  # the (B, H, W, 3) uint8 input buffer, which the pipeline writes into
    # An optional attribute `anomaly_outputs` holds the anomaly head's (B, N) output of the last run, or None.

    def find_candidates(self, min_score: float) -> Sequence[tuple[np.ndarray, np.ndarray]]:
        """Run the network, and return each image's boxes and scores. Anchors below `min_score` may be omitted."""


class FrameOutputs(NamedTuple):
    """What a backend that preprocesses on its own device returns for a window. The arrays are its buffers."""

    boxes: np.ndarray
    scores: np.ndarray
    samples: np.ndarray  # of the network's input, for the quality probe
    copy_seconds: float  # spent copying the window on the host


# A backend's optional `run_frame(window, rgb, transform, sample_indices, min_score)`. None leaves a window to the host.
RunFrame = Callable[[Any, bool, LetterboxTransform, np.ndarray, float], Optional[FrameOutputs]]
_NO_SAMPLES = np.zeros(0, np.intp)


class InferenceRequest(NamedTuple):
    frame: np.ndarray  # uint8, (H, W) or (H, W, 3); or a CudaFrame, which `np.asarray` downloads
    spec: InputSpec
    grid: TileGrid
    min_score: float  # the lowest threshold that the output will be selected with
    rgb: bool = False
    probes: Sequence[QualityProbe] = ()  # for the quick image-quality check: one for each window, or none
    prepare_seconds: float = 0.0  # already spent on decoding and conversion

    def render_tile(self, window: Window) -> tuple[np.ndarray, LetterboxTransform]:
        """Return a new network input for one of the grid's windows, and its transform."""
        return render_tile(self.frame, self.spec, self.grid, window), self.grid.transform


def make_request(frame: np.ndarray, spec: InputSpec, min_score: float) -> InferenceRequest:
    """Return the request for a BGR or gray frame, in tiles of the model's input size and with no quality check."""
    return InferenceRequest(frame, spec, compute_tile_grid(frame.shape[:2], spec), min_score)


class InferenceOutput(NamedTuple):
    """One frame's candidates. It holds no pixels and no backend buffer, so it can be kept."""

    grid: TileGrid
    candidates: list[Candidates]  # one for each window
    quick_check: QuickCheckResult
    prepare_seconds: float
    network_seconds: float
    select_seconds: float
    anomaly_outputs: Sequence[np.ndarray] = ()  # of the anomaly head, for each window; empty without a head
    taps: Sequence[bytes] = ()  # the quality probe's pixels of each window, for the drift monitor

    def select(self, selector: Selector) -> Detections:
        """Return the detections in frame pixels. `selector.min_score` must be at least the request's."""
        to_source, (height, width) = self.grid.transform.to_source, self.grid.input_hw
        return self.grid.merge_detections(
            [to_source(selector.select_candidates(tile, height * width)[1]) for tile in self.candidates]
        )

    def find_violations(self, boxes: np.ndarray, class_ids: np.ndarray, thresholds: Thresholds) -> list[RuleViolation]:
        """Apply the acceptance rules, whose sizes are in the data's pixels, to boxes in this frame's pixels."""
        if thresholds.rules and self.grid.data_scale_xy != (1, 1):
            boxes = boxes * np.array(self.grid.data_scale_xy * 2)
        return find_violations(boxes, class_ids, thresholds.benign, thresholds.rules)


class InferenceRunner:
    """Runs requests through one backend's buffers. One thread at a time may use it."""

    def __init__(self, backend: InferenceBackend, spec: InputSpec) -> None:
        self.backend = backend
        self._letterboxes = [Letterbox(spec, buffer) for buffer in backend.images]
        self._run_frame: RunFrame | None = getattr(backend, "run_frame", None) if len(backend.images) == 1 else None

    def run(self, requests: Sequence[InferenceRequest]) -> list[InferenceOutput]:
        """Windows of different frames share batches. The unused rows of a partial batch are not read."""
        states = list(map(_RequestState, requests))
        batch: list[_RequestState] = []
        for state in states:
            request = state.request
            for window, probe in zip(request.grid.windows, request.probes or repeat(None)):
                start_time, tile = perf_counter(), crop_tile(request.frame, window)
                if self._run_frame and self._run_on_device(self._run_frame, tile, probe, state, start_time):
                    continue
                letterbox = self._letterboxes[len(batch)]
                letterbox.draw_frame(np.asarray(tile), request.rgb, request.grid.transform)
                if probe:
                    state.check_samples(probe, letterbox.buffer.take(probe.indices))
                state.prepare_seconds += perf_counter() - start_time
                batch.append(state)
                if len(batch) == len(self._letterboxes):
                    self._run_batch(batch)
                    batch.clear()
        if batch:
            self._run_batch(batch)
        return list(map(_RequestState.build_output, states))

    def _run_batch(self, batch: Sequence[_RequestState]) -> None:
        """Run the backend's input buffer, whose row i holds a window of the request of `batch[i]`."""
        start_time = perf_counter()
        outputs = self.backend.find_candidates(min([state.request.min_score for state in batch]))
        network_seconds = perf_counter() - start_time
        for state in set(batch):
            state.network_seconds += network_seconds
        for row, state in enumerate(batch):
            self._collect_outputs(state, row, *outputs[row])

    def _run_on_device(
        self, run_frame: RunFrame, tile: Any, probe: QualityProbe | None, state: _RequestState, start_time: float
    ) -> bool:
        """Run one window with preprocessing on the backend's device. Return False if it is left to the host."""
        request, sample_indices = state.request, probe.indices if probe else _NO_SAMPLES
        outputs = run_frame(tile, request.rgb, request.grid.transform, sample_indices, request.min_score)
        if outputs is None:
            return False
        network_seconds = perf_counter() - start_time - outputs.copy_seconds
        if probe:
            state.check_samples(probe, outputs.samples)
        state.prepare_seconds += perf_counter() - start_time - network_seconds
        state.network_seconds += network_seconds
        self._collect_outputs(state, 0, outputs.boxes, outputs.scores)
        return True

    def _collect_outputs(self, state: _RequestState, row: int, boxes: np.ndarray, scores: np.ndarray) -> None:
        start_time = perf_counter()
        state.candidates.append(extract_validated_candidates(boxes, scores, state.request.min_score))
        if (anomaly_outputs := getattr(self.backend, "anomaly_outputs", None)) is not None:
            state.anomaly_outputs.append(anomaly_outputs[row].copy())
        state.select_seconds += perf_counter() - start_time


class _RequestState:
    """Accumulates one request's output over its batches."""

    def __init__(self, request: InferenceRequest) -> None:
        self.request = request
        self.candidates: list[Candidates] = []
        self.anomaly_outputs: list[np.ndarray] = []
        self.taps: list[bytes] = []
        self.quick_check: QuickCheckResult | None = None
        self.prepare_seconds, self.network_seconds, self.select_seconds = request.prepare_seconds, 0.0, 0.0

    def check_samples(self, probe: QualityProbe, samples: np.ndarray) -> None:
        result = probe.check_samples(samples)
        self.taps.append(probe.copy_taps(samples))
        self.quick_check = self.quick_check.merge_result(result) if self.quick_check else result

    def build_output(self) -> InferenceOutput:
        seconds = self.prepare_seconds, self.network_seconds, self.select_seconds
        quick_check = self.quick_check or QuickCheckResult(False, False)
        return InferenceOutput(
            self.request.grid, self.candidates, quick_check, *seconds, self.anomaly_outputs, self.taps
        )
