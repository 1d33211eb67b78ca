"""A deserialized TensorRT engine, its execution contexts, and the memory blocks that hold their outputs."""

from __future__ import annotations

import logging
import math
import threading
from contextlib import ExitStack
from itertools import accumulate
from typing import Any, Callable, Mapping, NamedTuple

import numpy as np

from flawline.core.errors import FlawlineError, InspectionError
from flawline.runtime.tensorrt.compat import TensorRTApi
from flawline.runtime.tensorrt.cuda_device import CudaDevice

logger = logging.getLogger(__name__)

ADDRESS_ALIGNMENT = 256  # bytes, of every address given to TensorRT
REBUILD_REMEDY = "Build it again on this device with `flawline build BUNDLE --rebuild`."
# By `DataType` name. TensorRT's own `nptype` fails on 8.5 with numpy 1.24.
_DTYPES = {"FLOAT": "float32", "HALF": "float16", "INT32": "int32", "UINT8": "uint8"}


class TensorSpec(NamedTuple):
    shape: tuple[int, ...]
    dtype: str

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * np.dtype(self.dtype).itemsize


class Engine:
    """One ICudaEngine, whose weights all of its execution contexts share.

    It is freed when `exit_stack` and the stacks of all its contexts have closed. Use it with the CUDA context active.
    """

    def __init__(self, library: TensorRTApi, device: CudaDevice, plan: bytes, exit_stack: ExitStack) -> None:
        self.library, self.device = library, device
        self._reference_count, self._lock = 0, threading.Lock()
        self._runtime: Any = None
        self._engine: Any = None
        self._add_reference(exit_stack)
        self._runtime = library.create_runtime()
        self._engine = self._runtime.deserialize_cuda_engine(plan)
        if self._engine is None:
            cause = f"{library.name} on {device.name} cannot load the engine: {library.pop_error_log()}"
            raise FlawlineError(cause, REBUILD_REMEDY)
        names = [self._engine.get_tensor_name(index) for index in range(self._engine.num_io_tensors)]
        self.tensors = {name: self._get_tensor_spec(name) for name in names}

    def _get_tensor_spec(self, name: str) -> TensorSpec:
        dtype = self._engine.get_tensor_dtype(name).name
        return TensorSpec(tuple(self._engine.get_tensor_shape(name)), _DTYPES.get(dtype, dtype))

    def _add_reference(self, exit_stack: ExitStack) -> None:
        with self._lock:
            self._reference_count += 1
        exit_stack.callback(self._remove_reference)

    def _remove_reference(self) -> None:
        with self._lock:
            self._reference_count -= 1
            if not self._reference_count:
                self._engine = None  # before the runtime that created it
                self._runtime = None

    def create_context(self, addresses: Mapping[str, int], stream: Any, exit_stack: ExitStack) -> ExecutionContext:
        self._add_reference(exit_stack)
        context = ExecutionContext(self.library, self._engine, self.device.get_stream_handle(stream))
        exit_stack.callback(context.close)
        for name, address in addresses.items():
            context.set_address(name, address)
        return context

    def serialize_plan(self) -> bytes:
        plan = self._engine.serialize()
        if plan is None:
            raise FlawlineError(f"TensorRT cannot serialize the engine: {self.library.pop_error_log()}", "Free memory.")
        return bytes(plan)

    def get_layer_information(self) -> str:
        """Return the engine inspector's JSON."""
        inspector = self._engine.create_engine_inspector()
        return str(inspector.get_engine_information(self.library.api.LayerInformationFormat.JSON))


class ExecutionContext:
    """An IExecutionContext that always enqueues on the same stream."""

    def __init__(self, library: TensorRTApi, engine: Any, stream_handle: int) -> None:
        self._library, self._stream_handle = library, stream_handle
        self._context = engine.create_execution_context()
        if self._context is None:
            cause = f"{library.name} cannot create an execution context: {library.pop_error_log()}"
            raise FlawlineError(cause, "Free some GPU memory.")
        self._context.nvtx_verbosity = library.api.ProfilingVerbosity.NONE  # the engine's DETAILED slows each enqueue

    def set_address(self, name: str, address: int) -> None:
        if not self._context.set_tensor_address(name, address):
            cause = f'TensorRT rejected the buffer for "{name}": {self._library.pop_error_log()}'
            raise InspectionError(cause, REBUILD_REMEDY)

    def enqueue(self) -> None:
        if not self._context.execute_async_v3(self._stream_handle):
            cause = f"TensorRT did not run the engine: {self._library.pop_error_log()}"
            raise InspectionError(cause, "Restart the program.")

    def can_capture(self) -> bool:
        return self._library.can_capture(self._context, self._stream_handle)

    def close(self) -> None:
        self._context = None


class OutputBlock:
    """Output tensors laid out in one device allocation, with a page-locked host mirror that one copy fills.

    The first tensor is FP32. Its first element is set to a NaN sentinel on the device before each execution, and on the
    host before each copy, so that a skipped step cannot return the previous frame's values.
    """

    def __init__(
        self, device: CudaDevice, tensors: Mapping[str, TensorSpec], stream: Any, exit_stack: ExitStack
    ) -> None:
        self._device, self._stream = device, stream
        sizes = [math.ceil(tensor.nbytes / ADDRESS_ALIGNMENT) * ADDRESS_ALIGNMENT for tensor in tensors.values()]
        offsets = dict(zip(tensors, accumulate([0, *sizes])))
        self._host = device.allocate_pinned(sum(sizes))
        self._address = device.allocate_device(sum(sizes), exit_stack)
        self._sentinel, self._sentinel_name = self._host[:4].view(np.float32), next(iter(tensors))
        self.addresses = {name: self._address + offset for name, offset in offsets.items()}
        self.arrays = {name: np.ndarray(*tensors[name], self._host.data, offset) for name, offset in offsets.items()}

    def enqueue_sentinel(self) -> None:
        self._device.memset_async(self._address, 0xFF, 4, self._stream)

    def enqueue_download(self) -> None:
        self._device.memcpy_dtoh_async(self._host, self._address, self._stream)

    def reset_sentinel(self) -> None:
        self._sentinel[0] = math.nan

    def validate_sentinel(self) -> None:
        if math.isnan(self._sentinel[0]):
            raise InspectionError(
                f'TensorRT output "{self._sentinel_name}" still holds the NaN sentinel after execution: the engine did '
                "not run or produced NaN",
                "Run `flawline verify BUNDLE` and select a precision that passes.",
            )


class Launcher:
    """Executes `enqueue`, which ends by downloading `blocks`: as one CUDA graph if a captured graph works."""

    def __init__(
        self,
        device: CudaDevice,
        stream: Any,
        enqueue: Callable[[], None],
        blocks: list[OutputBlock],
        contexts: list[ExecutionContext],
        exit_stack: ExitStack,
    ) -> None:
        self._device, self._stream, self._blocks, self._launch = device, stream, blocks, enqueue
        self._launch_and_wait()  # TensorRT completes its initialization in the first run, which cannot be captured
        if not all(context.can_capture() for context in contexts):
            return
        try:
            self.execute()
        except InspectionError:  # the engine gives NaN, so a graph cannot be checked; the gate reports it
            return
        try:
            self._launch = device.capture_graph(enqueue, stream, exit_stack) or enqueue
            self.execute()
        except InspectionError as error:
            self._launch = enqueue
            logger.warning("The engine cannot be captured as a CUDA graph, so it runs without one, slightly slower.")
            logger.debug("%s", error)

    def _launch_and_wait(self) -> None:
        try:
            self._launch()
        finally:  # after a failed enqueue too, since earlier copies are in flight
            self._device.synchronize_stream(self._stream)

    def execute(self) -> None:
        for block in self._blocks:
            block.reset_sentinel()
        self._launch_and_wait()
        for block in self._blocks:
            block.validate_sentinel()
