"""The differences among TensorRT 8.5, 8.6, 10, 11 and TensorRT-RTX, detected by feature where that is possible."""

from __future__ import annotations

import logging
from collections import deque
from functools import lru_cache
from importlib import import_module
from types import ModuleType
from typing import Any, Sequence

from flawline.core.errors import FlawlineError

logger = logging.getLogger(__name__)

RTX = "tensorrt_rtx"
DOCTOR_REMEDY = "Run `flawline doctor` for the install command."
EXTERNAL_TACTIC_SOURCES = ("CUBLAS", "CUBLAS_LT", "CUDNN")


class TensorRTApi:
    """One TensorRT module, as `api`, with the single logger that it requires for the lifetime of the process."""

    def __init__(self, api: Any) -> None:
        self.api = api
        is_rtx = api.__name__ == RTX
        self.name = f"{'TensorRT-RTX' if is_rtx else 'TensorRT'} {api.__version__}"
        if not hasattr(api.DataType, "UINT8"):
            raise FlawlineError(f"{self.name} is too old", "Install 8.5 or later; on a Jetson, JetPack 5.1 or later.")
        # A weakly typed builder selects precisions within its flags; a strongly typed one follows the graph's types.
        self.is_weakly_typed = not is_rtx and hasattr(api.BuilderFlag, "FP16")
        self.uses_timing_cache = not is_rtx  # TensorRT-RTX selects its kernels when it loads a plan
        self.has_progress_monitor = hasattr(api, "IProgressMonitor")
        # In TensorRT 8's bindings the ONNX parser and the network form a reference cycle that Python cannot collect.
        self.leaks_parser = not is_rtx and api.__version__.startswith("8.")
        # TensorRT-RTX's build targets, by names such as "sm86". TensorRT itself builds only for the current GPU.
        capabilities = api.ComputeCapability.__members__ if is_rtx else {}
        self.targets = {name.lower(): value for name, value in capabilities.items() if name.startswith("SM")}
        self._error_log: deque[str] = deque(maxlen=3)
        self.logger = _create_logger(api, self._error_log)

    def validate_capability(self, capability: tuple[int, int]) -> None:
        """TensorRT-RTX builds on any machine, but loads plans only on its targets and on newer GPUs."""
        target_versions, version = [int(name[2:]) for name in self.targets], 10 * capability[0] + capability[1]
        if target_versions and version not in target_versions and version < max(target_versions):
            raise FlawlineError(
                f"{self.name} does not run on a GPU of compute capability {version / 10}, which needs TensorRT itself",
                DOCTOR_REMEDY,
            )

    def create_builder(self) -> Any:
        return self._create_object(self.api.Builder)

    def create_runtime(self) -> Any:
        return self._create_object(self.api.Runtime)

    def _create_object(self, object_type: Any) -> Any:
        try:
            return object_type(self.logger)
        except TypeError as error:  # what the bindings raise when the C++ factory returns null
            raise FlawlineError(f"{self.name} does not start: {self.pop_error_log()}", DOCTOR_REMEDY) from error

    def get_graph_name(self, precision: str) -> str:
        if self.is_weakly_typed:
            return "int8.onnx" if precision == "int8" else "fp32.onnx"
        return "int8-fp16.onnx" if precision == "int8" else f"{precision}.onnx"

    def get_network_flags(self) -> int:
        flags = self.api.NetworkDefinitionCreationFlag
        return 1 << int(flags.EXPLICIT_BATCH if self.is_weakly_typed else flags.STRONGLY_TYPED)

    def get_precision_flags(self, precision: str) -> list[Any]:
        """With any of these flags the builder may also run box decoding in FP16, so it needs precision constraints."""
        if precision == "fp32" or not self.is_weakly_typed:
            return []
        flag = self.api.BuilderFlag
        return [flag.FP16, flag.OBEY_PRECISION_CONSTRAINTS, *([flag.INT8] if precision == "int8" else [])]

    def disable_external_tactics(self, config: Any) -> None:
        """Turn off the cuDNN and cuBLAS tactic sources. TensorRT 8 enables them, and they take hundreds of MB."""
        sources = self.api.TacticSource.__members__
        mask = sum(1 << int(sources[name]) for name in EXTERNAL_TACTIC_SOURCES if name in sources)
        if config.get_tactic_sources() & mask:
            config.set_tactic_sources(config.get_tactic_sources() & ~mask)

    def add_cast(self, network: Any, tensor: Any, dtype: Any) -> Any:
        """Return `tensor` converted to `dtype`. TensorRT 8.5 has no cast layer."""
        if hasattr(network, "add_cast"):
            return network.add_cast(tensor, dtype).get_output(0)
        layer = network.add_identity(tensor)
        layer.set_output_type(0, dtype)
        return layer.get_output(0)

    def mark_output(self, network: Any, tensor: Any, name: str, dtype: Any) -> None:
        tensor.name = name
        network.mark_output(tensor)
        if self.is_weakly_typed:  # which otherwise makes every non-INT32 output FP32
            tensor.dtype = dtype

    def can_capture(self, context: Any, stream_handle: int) -> bool:
        """Whether an execution context can be captured in a CUDA graph. Only TensorRT-RTX reports it in advance."""
        return not hasattr(context, "is_stream_capturable") or bool(context.is_stream_capturable(stream_handle))

    def pop_error_log(self) -> str:
        """Return and clear the logged errors. TensorRT fails by returning None or False, and logs the cause."""
        errors = " ".join(self._error_log.copy())
        self._error_log.clear()
        return errors.rstrip(". ") or "it logged no error"


def _create_logger(api: Any, error_log: deque[str]) -> Any:
    logged_warnings: set[str] = set()  # some warnings are repeated for each layer

    class Logger(api.ILogger):
        def log(self, severity: Any, message: str) -> None:
            if int(severity) <= int(api.ILogger.Severity.ERROR):
                error_log.append(message.strip())
            elif severity == api.ILogger.Severity.WARNING and message not in logged_warnings:
                logged_warnings.add(message)
                logger.info("TensorRT: %s", message.strip())

    return Logger()


@lru_cache(maxsize=None)
def _wrap_module(module: ModuleType) -> TensorRTApi:
    return TensorRTApi(module)


def load_tensorrt(module_names: Sequence[str] = ("tensorrt", RTX)) -> TensorRTApi:
    """Return the first of `module_names` that imports."""
    import_errors = []
    for name in module_names:
        try:
            return _wrap_module(import_module(name))
        except (ImportError, OSError) as error:
            import_errors.append(str(error))
    raise FlawlineError(
        f"TensorRT is not installed, or does not load ({'; '.join(import_errors)})",
        DOCTOR_REMEDY if "tensorrt" in module_names else "Run: pip install tensorrt-rtx",
    )
