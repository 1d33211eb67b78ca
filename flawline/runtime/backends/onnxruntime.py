"""ONNX Runtime on the CPU, and the simulation of TensorRT's INT8 arithmetic on it."""

from __future__ import annotations

from typing import Any

import numpy as np

from flawline.bundle.bundle import Bundle
from flawline.bundle.graph_shape import read_graph
from flawline.bundle.names import (
    INPUT_TENSOR,
    INT8_GRAPH,
    SIMULATED_BACKEND,
    get_cpu_graph_name,
)
from flawline.bundle.precision_policy import requires_int8_emulation
from flawline.core.cpu_info import get_core_count, get_cpu_name
from flawline.core.errors import FlawlineError, InspectionError
from flawline.core.lazy_imports import import_onnxruntime
from flawline.runtime.backends.base import Backend


def open_session(
    graph: bytes,
    *,
    integer_kernels: bool = True,
    thread_count: int | None = None,
    arena: bool = True,
    spinning: bool = True,
) -> Any:
    """Return an inference session on `thread_count` threads (default: one for each core).

    Without `integer_kernels`, Q/DQ nodes round and everything else runs in FP32, so no CPU saturates. A memory `arena`
    is faster, but stays allocated while any output is referenced. `spinning` speeds up one caller and slows down two.
    """
    runtime = import_onnxruntime()
    options = runtime.SessionOptions()
    options.intra_op_num_threads = thread_count or get_core_count()
    options.enable_cpu_mem_arena = arena
    options.log_severity_level = 3  # errors only
    options.add_session_config_entry("session.force_spinning_stop", "1")  # release the cores between frames
    options.add_session_config_entry("session.intra_op.allow_spinning", "1" if spinning else "0")
    options.add_session_config_entry("session.disable_quant_qdq", "0" if integer_kernels else "1")
    return runtime.InferenceSession(graph, options, providers=["CPUExecutionProvider"])


class OnnxRuntimeBackend(Backend):
    name = "onnxruntime"

    def __init__(
        self, bundle: Bundle, precision: str, compiled: bytes | None = None, input_hw: tuple[int, int] | None = None
    ) -> None:
        self._load_graph(
            bundle,
            get_cpu_graph_name(precision),
            input_hw,
            integer_kernels=not requires_int8_emulation(bundle.manifest),
        )

    def _load_graph(self, bundle: Bundle, graph_name: str, input_hw: tuple[int, int] | None, **options: Any) -> None:
        graph = read_graph(bundle, graph_name, input_hw)
        try:
            self._session = open_session(graph, **options)
        except Exception as error:  # ONNX Runtime's exceptions share no base class
            cause = f"cannot be loaded by ONNX Runtime: {error}"
            raise FlawlineError(cause, "Export the bundle again.", bundle.get_path(graph_name)) from error
        self.images = np.zeros(self._session.get_inputs()[0].shape, np.uint8)

    @classmethod
    def describe_environment(cls) -> str:
        try:
            return f"ONNX Runtime {import_onnxruntime().__version__} on {get_cpu_name()}"
        except ImportError as error:
            raise FlawlineError(f"ONNX Runtime cannot be imported ({error})", "Run: pip install onnxruntime") from error

    def run(self) -> tuple[np.ndarray, np.ndarray]:
        try:
            boxes, scores, *extra_outputs = self._session.run(None, {INPUT_TENSOR: self.images})
        except Exception as error:
            raise InspectionError(f"ONNX Runtime could not run the network: {error}") from error
        self.anomaly_outputs = extra_outputs[0] if extra_outputs else None
        return boxes, scores

    def close(self) -> None:
        self._session = None


class SimulatedInt8Backend(OnnxRuntimeBackend):
    """Runs the graph that TensorRT builds, fake-quantized in FP32. It measures accuracy, and is slower than FP32."""

    name = SIMULATED_BACKEND

    def __init__(
        self,
        bundle: Bundle,
        precision: str = "int8",
        compiled: bytes | None = None,
        input_hw: tuple[int, int] | None = None,
    ) -> None:
        self._load_graph(bundle, INT8_GRAPH, input_hw, integer_kernels=False, spinning=False)
