"""CudaDevice implemented with cuda-python, which is preferred for its CUDA graphs, or with pycuda."""

from __future__ import annotations

import threading
from contextlib import ExitStack, contextmanager
from functools import lru_cache
from importlib import import_module
from types import ModuleType
from typing import Any, Callable, ContextManager, Iterator

import numpy as np

from flawline.core.errors import FlawlineError, InspectionError
from flawline.runtime.tensorrt.cuda_device import CudaDevice


class NoDeviceError(FlawlineError):
    def __init__(self, detail: str, has_binding: bool) -> None:
        super().__init__(f"There is no usable CUDA device ({detail})", "Run `flawline doctor` to see what is missing.")
        self.detail = detail
        self.has_binding = has_binding  # a binding works, and reports no visible device


class _NoVisibleDeviceError(RuntimeError):
    pass


def _make_cuda_error(detail: object) -> InspectionError:
    return InspectionError(f"CUDA failed: {detail}", "Restart the program; if it happens again, run `flawline doctor`.")


class CudaPython(CudaDevice):
    """cuda-python's runtime API, whose calls return the error code as their first value instead of raising."""

    binding = "cuda-python"

    def __init__(self, api: Any) -> None:
        super().__init__()
        self._api = api
        self._capture_lock = threading.Lock()  # synchronizing the device is an error while any stream is capturing
        error, _ = api.cudaGetDeviceCount()
        if error != api.cudaError_t.cudaSuccess:
            raise (_NoVisibleDeviceError if error == api.cudaError_t.cudaErrorNoDevice else RuntimeError)(error.name)
        properties = self._call_api("cudaGetDeviceProperties", 0)
        self.name = properties.name.split(b"\0")[0].decode()
        self.capability = properties.major, properties.minor
        self.multiprocessor_count, self.memory_bytes = properties.multiProcessorCount, properties.totalGlobalMem

    def _call_api(self, function: str, *arguments: object) -> Any:
        try:
            error, *values = getattr(self._api, function)(*arguments)
        except RuntimeError as symbol_error:  # the binding is newer than the driver
            raise _make_cuda_error(symbol_error) from symbol_error
        if error != self._api.cudaError_t.cudaSuccess:
            self._api.cudaGetLastError()  # clears the error, which another library would otherwise report
            raise _make_cuda_error(f"{function} returned {error.name}")
        return values[0] if values else None

    def activate_context(self) -> ContextManager[None]:
        return self._select_device(0)

    @contextmanager
    def _select_device(self, index: int) -> Iterator[None]:
        previous_device = self._call_api("cudaGetDevice")
        self._call_api("cudaSetDevice", index)
        try:
            yield
        finally:
            if previous_device != index:
                self._call_api("cudaSetDevice", previous_device)

    def create_stream(self, exit_stack: ExitStack) -> Any:
        stream = self._call_api("cudaStreamCreateWithFlags", self._api.cudaStreamNonBlocking)
        exit_stack.callback(self._call_api, "cudaStreamDestroy", stream)
        return stream

    def get_stream_handle(self, stream: Any) -> int:
        return int(stream)

    def allocate_device(self, size: int, exit_stack: ExitStack) -> int:
        address = int(self._call_api("cudaMalloc", size))
        exit_stack.callback(self._call_api, "cudaFree", address)
        return address

    def _allocate_host(self, size: int, exit_stack: ExitStack) -> int:
        address = int(self._call_api("cudaHostAlloc", size, self._api.cudaHostAllocMapped))
        exit_stack.callback(self._call_api, "cudaFreeHost", address)
        return address

    def memcpy_htod_async(self, address: int, host: np.ndarray, stream: Any) -> None:
        kind = self._api.cudaMemcpyKind.cudaMemcpyHostToDevice
        self._call_api("cudaMemcpyAsync", address, host.ctypes.data, host.nbytes, kind, stream)

    def memcpy_dtoh_async(self, host: np.ndarray, address: int, stream: Any) -> None:
        kind = self._api.cudaMemcpyKind.cudaMemcpyDeviceToHost
        self._call_api("cudaMemcpyAsync", host.ctypes.data, address, host.nbytes, kind, stream)

    def memcpy_dtoh(self, host: np.ndarray, address: int) -> None:
        kind = self._api.cudaMemcpyKind.cudaMemcpyDeviceToHost
        self._call_api("cudaMemcpy", host.ctypes.data, address, host.nbytes, kind)

    def memcpy_dtod_async(self, destination: int, source: int, size: int, stream: Any) -> None:
        kind = self._api.cudaMemcpyKind.cudaMemcpyDefault  # `source` may be on another GPU, or managed memory
        self._call_api("cudaMemcpyAsync", destination, source, size, kind, stream)

    def memset_async(self, address: int, value: int, size: int, stream: Any) -> None:
        self._call_api("cudaMemsetAsync", address, value, size, stream)

    def synchronize_external_stream(self, address: int, handle: int | None) -> None:
        index = self._call_api("cudaPointerGetAttributes", address).device  # negative for unregistered host memory
        with self._select_device(max(index, 0)):
            if handle is None:
                with self._capture_lock:
                    self._call_api("cudaDeviceSynchronize")
            else:
                self._call_api("cudaStreamSynchronize", self._api.cudaStream_t(handle))

    def synchronize_stream(self, stream: Any) -> None:
        self._call_api("cudaStreamSynchronize", stream)

    def capture_graph(self, enqueue: Callable[[], None], stream: Any, exit_stack: ExitStack) -> Callable[[], None]:
        with self._capture_lock:
            executable = self._instantiate_graph(enqueue, stream)
        exit_stack.callback(self._call_api, "cudaGraphExecDestroy", executable)
        return lambda: self._call_api("cudaGraphLaunch", executable, stream)

    def _instantiate_graph(self, enqueue: Callable[[], None], stream: Any) -> Any:
        # Thread-local, so that other threads can use CUDA during the capture.
        self._call_api(
            "cudaStreamBeginCapture", stream, self._api.cudaStreamCaptureMode.cudaStreamCaptureModeThreadLocal
        )
        with ExitStack() as graph_cleanup:
            try:
                enqueue()
            finally:  # a stream left in capture mode executes nothing
                graph = self._call_api("cudaStreamEndCapture", stream)
                graph_cleanup.callback(self._call_api, "cudaGraphDestroy", graph)
            return self._call_api("cudaGraphInstantiateWithFlags", graph, 0)  # the same in CUDA 11, 12 and 13


class PyCuda(CudaDevice):
    """pycuda's driver API. Its `autoinit` would create a private context, current in one thread only."""

    binding = "pycuda"

    def __init__(self, api: Any) -> None:
        super().__init__()
        self._api = api
        try:
            api.init()
            device = api.Device(0)
            self.name, self.capability = device.name(), device.compute_capability()
            self.multiprocessor_count = device.get_attribute(api.device_attribute.MULTIPROCESSOR_COUNT)
            self.memory_bytes = device.total_memory()
            self._context = device.retain_primary_context()
        except api.Error as error:  # pycuda's exceptions have no error code
            raise (_NoVisibleDeviceError if "no CUDA-capable device" in str(error) else RuntimeError)(error) from error

    def _call_api(self, function: Callable[..., Any], *arguments: object) -> Any:
        try:
            return function(*arguments)
        except self._api.Error as error:
            raise _make_cuda_error(error) from error

    @contextmanager
    def activate_context(self) -> Iterator[None]:
        self._call_api(self._context.push)
        try:
            yield
        finally:  # a context left pushed aborts the process at exit
            self._call_api(self._context.pop)

    def create_stream(self, exit_stack: ExitStack) -> Any:
        non_blocking = 1  # CU_STREAM_NON_BLOCKING, which pycuda does not name
        references = [self._call_api(self._api.Stream, non_blocking)]
        exit_stack.callback(references.clear)  # pycuda destroys a stream only with its last reference
        return references

    def get_stream_handle(self, stream: Any) -> int:
        return int(stream[0].handle)

    def allocate_device(self, size: int, exit_stack: ExitStack) -> int:
        allocation = self._call_api(self._api.mem_alloc, size)
        exit_stack.callback(self._call_api, allocation.free)
        return int(allocation)

    def _allocate_host(self, size: int, exit_stack: ExitStack) -> int:
        array = self._call_api(self._api.pagelocked_empty, size, np.uint8, "C", self._api.host_alloc_flags.DEVICEMAP)
        exit_stack.callback(self._call_api, array.base.free)
        return int(array.ctypes.data)

    def memcpy_htod_async(self, address: int, host: np.ndarray, stream: Any) -> None:
        self._call_api(self._api.memcpy_htod_async, address, host, stream[0])

    def memcpy_dtoh_async(self, host: np.ndarray, address: int, stream: Any) -> None:
        self._call_api(self._api.memcpy_dtoh_async, host, address, stream[0])

    def memcpy_dtoh(self, host: np.ndarray, address: int) -> None:
        self._call_api(self._api.memcpy_dtoh, host, address)

    def memcpy_dtod_async(self, destination: int, source: int, size: int, stream: Any) -> None:
        self._call_api(self._api.memcpy_dtod_async, destination, source, size, stream[0])

    def memset_async(self, address: int, value: int, size: int, stream: Any) -> None:
        self._call_api(self._api.memset_d8_async, address, value, size, stream[0])

    def synchronize_external_stream(self, address: int, handle: int | None) -> None:
        if self._call_api(self._api.Device.count) > 1:
            raise InspectionError(
                "pycuda cannot tell which GPU holds the frame, so it may not be completely written",
                "Install cuda-python, or make one GPU visible with CUDA_VISIBLE_DEVICES.",
            )
        self._call_api(self._context.synchronize)  # pycuda cannot wrap a stream handle

    def synchronize_stream(self, stream: Any) -> None:
        self._call_api(stream[0].synchronize)


# cuda-python moved its runtime module in 11.8.4 and 12.6.1, and dropped the old path in 13.
BINDINGS = {"cuda.bindings.runtime": CudaPython, "cuda.cudart": CudaPython, "pycuda.driver": PyCuda}


@lru_cache(maxsize=None)
def _open_device(name: str, module: ModuleType) -> CudaDevice:
    return BINDINGS[name](module)


def find_device() -> CudaDevice:
    """Return the first visible GPU, through the first binding that works. Each binding is opened once per process."""
    errors: dict[str, Exception] = {}
    for name, adapter in BINDINGS.items():
        if adapter.binding in errors:
            continue
        try:
            return _open_device(name, import_module(name))
        except ModuleNotFoundError:
            continue
        except (ImportError, OSError, RuntimeError, InspectionError) as error:  # the driver is loaded on first use
            errors[adapter.binding] = error
    detail = "; ".join(f"{binding}: {error}" for binding, error in errors.items())
    has_binding = any(isinstance(error, _NoVisibleDeviceError) for error in errors.values())
    raise NoDeviceError(detail or "neither cuda-python nor pycuda is installed", has_binding)
