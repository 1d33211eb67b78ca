"""OpenVINO on the CPU: the default without a GPU."""

from __future__ import annotations

import io
import os
from functools import lru_cache
from typing import Any, Literal, Sequence

import numpy as np

from flawline.bundle.bundle import Bundle
from flawline.bundle.graph_shape import read_graph
from flawline.bundle.names import get_cpu_graph_name
from flawline.bundle.precision_policy import requires_int8_emulation
from flawline.core.cpu_info import get_cpu_name
from flawline.core.errors import FlawlineError, InspectionError
from flawline.core.lazy_imports import import_openvino
from flawline.runtime.backends.base import Backend
from flawline.runtime.backends.sparse_box_head import sparsify_box_head

Arithmetic = Literal["float", "int8", "emulated int8"]  # the last rounds like INT8, but computes in FP32
_MIN_SCORE_MARGIN = 0.98  # the model may compare scores with `min_score` in bf16


@lru_cache(maxsize=None)
def _create_core() -> tuple[Any, int]:
    return import_openvino().Core(), os.getpid()


def _get_core() -> Any:
    """Raises in a forked child, which would wait forever for the parent's thread pool."""
    core, process_id = _create_core()
    if process_id != os.getpid():
        raise FlawlineError(
            "OpenVINO cannot run in a process that was forked after it had been used",
            'Start worker processes with multiprocessing.get_context("spawn"), or before the first Detector.',
        )
    return core


def _get_compile_config(arithmetic: Arithmetic) -> dict[str, object]:
    # An INT8 graph's few float layers take a quarter of its time in FP32, and bf16 is still more precise than INT8.
    use_bf16 = arithmetic == "int8" and "BF16" in _get_core().get_property("CPU", "OPTIMIZATION_CAPABILITIES")
    return {
        "PERFORMANCE_HINT": "LATENCY",
        "ENABLE_CPU_PINNING": False,  # by default, the threads of every process are pinned to the same cores
        "INFERENCE_PRECISION_HINT": "bf16" if use_bf16 else "f32",  # the default is bf16 wherever the CPU has it
        **({"LP_TRANSFORMS_MODE": False} if arithmetic == "emulated int8" else {}),
    }


class OpenVINOGraph(Backend):
    """Runs any ONNX graph with a bundle's input and outputs, or with `is_compiled` what `serialize` returned."""

    name = "openvino"

    def __init__(self, graph: bytes, arithmetic: Arithmetic = "float", is_compiled: bool = False) -> None:
        self._graph, self._is_compiled, self._arithmetic = graph, is_compiled, arithmetic
        self._allocate_buffers()

    def _allocate_buffers(self) -> None:
        """A clone gets its own model: one model runs its requests sequentially, and two use each other's idle cores."""
        self._model = self._compile_model()
        self._request = self._model.create_infer_request()
        self.images, *extra_inputs = (tensor.data for tensor in self._request.input_tensors)
        self._min_score = extra_inputs[0] if extra_inputs else np.empty(())  # only a sparse box head reads it
        # The outputs have static shapes, so their buffers are allocated once.
        self._boxes, self._scores, *extra_outputs = (tensor.data for tensor in self._request.output_tensors)
        self.anomaly_outputs = extra_outputs[0] if extra_outputs else None

    def _compile_model(self) -> Any:
        core, config = _get_core(), _get_compile_config(self._arithmetic)
        if self._is_compiled:
            return core.import_model(io.BytesIO(self._graph), "CPU", config)
        model = core.read_model(self._graph)
        if self._arithmetic == "int8":  # the float precisions, which are its fallback, run unmodified
            sparsify_box_head(model)
        return core.compile_model(model, "CPU", config)

    @classmethod
    def describe_environment(cls) -> str:
        if _create_core.cache_info().currsize:
            _get_core()  # so that a forked child selects another backend
        try:
            return f"OpenVINO {import_openvino().get_version().split('-')[0]} on {get_cpu_name()}"
        except ImportError as error:
            raise FlawlineError(f"OpenVINO cannot be imported ({error})", "Run: pip install openvino") from error

    def run(self) -> tuple[np.ndarray, np.ndarray]:
        self._run_request(0)
        return self._boxes, self._scores

    def find_candidates(self, min_score: float) -> Sequence[tuple[np.ndarray, np.ndarray]]:
        """The boxes of anchors with no score of `min_score` may be arbitrary."""
        self._run_request(min_score)
        return list(zip(self._boxes, self._scores))

    def _run_request(self, min_score: float) -> None:
        self._min_score[()] = min_score * _MIN_SCORE_MARGIN
        try:
            self._request.infer(share_outputs=True)
        except RuntimeError as error:
            raise InspectionError(f"OpenVINO could not run the network: {error}") from error

    def serialize(self) -> bytes:
        return self._graph if self._is_compiled else self._model.export_model().getvalue()

    def close(self) -> None:
        self._request = self._model = None


class OpenVINOBackend(OpenVINOGraph):
    def __init__(
        self, bundle: Bundle, precision: str, compiled: bytes | None = None, input_hw: tuple[int, int] | None = None
    ) -> None:
        graph_name = get_cpu_graph_name(precision)
        arithmetic: Arithmetic = "float"
        if precision == "int8":
            arithmetic = "emulated int8" if requires_int8_emulation(bundle.manifest) else "int8"
        try:
            super().__init__(
                compiled or read_graph(bundle, graph_name, input_hw), arithmetic, is_compiled=bool(compiled)
            )
        except RuntimeError as error:
            cause = f"cannot be loaded by OpenVINO: {error}"
            raise FlawlineError(cause, "Export the bundle again.", bundle.get_path(graph_name)) from error
