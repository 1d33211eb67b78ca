"""Latency measurement of candidate architectures before they are trained."""

from __future__ import annotations

import logging
import time
from contextlib import ExitStack, contextmanager
from typing import Callable, Iterator

import numpy as np
import onnx
from msgspec.structs import replace

from flawline.bundle.names import INT8_FP16_GRAPH
from flawline.core.errors import FlawlineError
from flawline.core.input_spec import InputSpec
from flawline.core.letterbox import Letterbox
from flawline.core.postprocess import DEFAULT_CONF
from flawline.core.tiling import compute_tile_grid, crop_tile
from flawline.export.onnx_export import export_onnx
from flawline.graph.fp16 import convert_to_fp16
from flawline.graph.qdq import build_qdq_graph
from flawline.graph.qdq_placement import plan_qdq_placement
from flawline.graph.quantization import CPU_SCHEME, TENSORRT_SCHEME, QuantizationParams, QuantizationScheme
from flawline.model.checkpoint import Checkpoint
from flawline.model.network import Network
from flawline.runtime.backend_selection import find_backend
from flawline.runtime.backends.openvino import OpenVINOGraph
from flawline.runtime.backends.tensorrt import build_device_plan
from flawline.runtime.tensorrt.builder import BuildTask
from flawline.runtime.tensorrt.compat import load_tensorrt
from flawline.runtime.tensorrt.cuda_bindings import find_device
from flawline.runtime.tensorrt.engine import Engine
from flawline.runtime.tensorrt.session import InferenceSession
from flawline.workflows.shrink.search_space import CandidateArchitecture

logger = logging.getLogger(__name__)

_ROUND_COUNT = 5
_RUNS_PER_ROUND = {"openvino": 4, "tensorrt": 50}  # a GPU needs many runs to leave its idle clock rate
_PLACEHOLDER_SCALE = 0.05  # latency does not depend on weights or activation scales

Inference = Callable[[], object]


class LatencyProfiler:
    """Times each candidate's INT8 graph, with uncalibrated weights, on TensorRT or on OpenVINO.

    Runs of a candidate are interleaved with the original's, so that clock drift affects both equally. Without a
    `backend`, it uses TensorRT if that can build and run the original.
    """

    def __init__(
        self, original: CandidateArchitecture, spec: InputSpec, frame: np.ndarray, backend: str | None = None
    ) -> None:
        self._spec, self._frame = spec, crop_tile(frame, compute_tile_grid(frame.shape[:2], spec).windows[0])
        self._original, self._speedups = original, {original: 1.0}
        self.backend = backend or ("tensorrt" if find_backend().name == "tensorrt" else "openvino")
        try:
            self.original_ms = self._measure_original_ms()
        except FlawlineError as error:
            if backend or self.backend != "tensorrt":
                raise
            logger.warning("Latency is measured on the CPU, since TensorRT failed. %s", error)
            self.backend = "openvino"
            self.original_ms = self._measure_original_ms()

    def measure_speedup(self, candidate: CandidateArchitecture) -> float:
        """Return the original's latency divided by that of `candidate`."""
        if candidate not in self._speedups:
            compiled = self._compile_candidate(candidate)
            original_model = self._load_model(self._original, self._compiled_original)
            with original_model as run_original, self._load_model(candidate, compiled) as run_candidate:
                ratios = [self._time_ms(run_original) / self._time_ms(run_candidate) for _ in range(_ROUND_COUNT)]
            self._speedups[candidate] = float(np.median(ratios))
            logger.info("%.1fx as fast: %s", self._speedups[candidate], candidate)
        return self._speedups[candidate]

    def _measure_original_ms(self) -> float:
        self._compiled_original = self._compile_candidate(self._original)
        with self._load_model(self._original, self._compiled_original) as run_original:
            return min(self._time_ms(run_original) for _ in range(_ROUND_COUNT))

    def _compile_candidate(self, candidate: CandidateArchitecture) -> bytes:
        """Return a TensorRT plan, or an ONNX graph for OpenVINO."""
        spec = replace(self._spec, size_hw=candidate.size_hw)
        model = export_onnx(Checkpoint(Network(candidate.architecture), [], spec))
        if self.backend == "openvino":
            return _quantize_uncalibrated(model, CPU_SCHEME).SerializeToString()
        model = _quantize_uncalibrated(model, TENSORRT_SCHEME)
        if load_tensorrt().get_graph_name("int8") == INT8_FP16_GRAPH:
            model = convert_to_fp16(model)
        return build_device_plan(BuildTask(model.SerializeToString(), f"The candidate {candidate}", "int8"))

    @contextmanager
    def _load_model(self, candidate: CandidateArchitecture, compiled: bytes) -> Iterator[Inference]:
        """Yield a function that runs one frame. On the CPU that includes resizing, which a GPU does in the engine."""
        if self.backend == "openvino":
            with OpenVINOGraph(compiled, "int8") as backend:
                letterbox = Letterbox(replace(self._spec, size_hw=candidate.size_hw), backend.images[0])
                yield lambda: (letterbox.draw_frame(self._frame), backend.find_candidates(DEFAULT_CONF))
            return
        device, input_shape = find_device(), (1, *candidate.size_hw, 3)
        with device.activate_context(), ExitStack() as exit_stack:
            engine = Engine(load_tensorrt(), device, compiled, exit_stack)
            yield InferenceSession(engine, input_shape, candidate.architecture.class_count, exit_stack).run

    def _time_ms(self, run_inference: Inference) -> float:
        durations = []
        for _ in range(_RUNS_PER_ROUND[self.backend]):
            start_time = time.perf_counter()
            run_inference()
            durations.append(time.perf_counter() - start_time)
        return 1000 * min(durations)


def _quantize_uncalibrated(model: onnx.ModelProto, scheme: QuantizationScheme) -> onnx.ModelProto:
    params = QuantizationParams.from_constant_scale(model, scheme, plan_qdq_placement(model.graph), _PLACEHOLDER_SCALE)
    return build_qdq_graph(model, params)
