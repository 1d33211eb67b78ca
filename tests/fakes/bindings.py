"""Fakes for cuda-python's runtime module and pycuda's driver module, over one fake GPU."""

import ctypes
import enum
import sys
import threading
from types import ModuleType, SimpleNamespace

import numpy as np

from tests.fakes.gpu import CudaError, Stream

ERRORS = "NoDevice MemoryAllocation IllegalAddress StreamCaptureUnsupported StreamCaptureInvalidated"
Error = enum.IntEnum("cudaError_t", ["cudaSuccess", *(f"cudaError{name}" for name in ERRORS.split())], start=0)
Kind = enum.Enum(
    "cudaMemcpyKind", {"cudaMemcpyHostToDevice": "htod", "cudaMemcpyDeviceToHost": "dtoh", "cudaMemcpyDefault": "dtod"}
)
Mode = enum.Enum("cudaStreamCaptureMode", "cudaStreamCaptureModeGlobal cudaStreamCaptureModeThreadLocal")


class Handle:
    """As cuda-python's streams and graphs: not an int, but convertible to one."""

    def __init__(self, value):
        self._value = value

    def __int__(self):
        return self._value


def create_module(name, **members):
    created = ModuleType(name)
    vars(created).update(members)
    return created


def create_cuda_python(gpu, name):
    """Calls return (error, *values) and never raise a CUDA error."""

    def wrap_call(function, value_count):
        def call(*arguments):
            try:
                return (Error.cudaSuccess, function(*arguments))[: 1 + value_count]
            except CudaError as error:
                return (Error[str(error)], None)[: 1 + value_count]

        return call

    def get_device_count():
        if not gpu.present:
            raise CudaError("cudaErrorNoDevice")
        return 2

    def get_properties(device):
        major, minor = gpu.capability
        return SimpleNamespace(
            name=gpu.name.encode(),
            major=major,
            minor=minor,
            totalGlobalMem=gpu.memory_bytes,
            multiProcessorCount=gpu.multiprocessor_count,
        )

    def set_device(device):
        gpu.contexts[:] = [device]

    def copy_async(destination, source, size, kind, stream):
        gpu.enqueue_copy(destination, source, size, Kind(kind).value, stream)

    def begin_capture(stream, mode):
        gpu.check_rule(
            mode is Mode.cudaStreamCaptureModeThreadLocal, "a global capture breaks other threads' CUDA calls"
        )
        gpu.begin_capture(stream)

    with_value = {
        "cudaGetDeviceCount": get_device_count,
        "cudaGetDeviceProperties": get_properties,
        "cudaGetDevice": lambda: gpu.contexts[-1] if gpu.contexts else 0,
        "cudaPointerGetAttributes": lambda address: SimpleNamespace(device=int(address in gpu.peer_work)),
        "cudaMalloc": lambda size: gpu.allocate_memory("device", size),
        "cudaHostAlloc": lambda size, flags: gpu.allocate_memory("pinned", size),
        "cudaStreamCreateWithFlags": lambda flags: Handle(gpu.create_resource("stream", Stream())),
        "cudaStreamEndCapture": lambda stream: Handle(gpu.end_capture(stream)),
        "cudaGraphInstantiateWithFlags": lambda graph, flags: Handle(
            gpu.create_resource("executable", gpu.get_resource("graph", graph))
        ),
    }
    without_value = {
        "cudaSetDevice": set_device,
        "cudaGetLastError": lambda: None,
        "cudaFree": lambda address: gpu.release_resource("device", address),
        "cudaFreeHost": lambda address: gpu.release_resource("pinned", address),
        "cudaStreamDestroy": lambda stream: gpu.release_resource("stream", stream),
        "cudaGraphDestroy": lambda graph: gpu.release_resource("graph", graph),
        "cudaGraphExecDestroy": lambda executable: gpu.release_resource("executable", executable),
        "cudaMemcpyAsync": copy_async,
        "cudaMemcpy": lambda destination, source, size, kind: gpu.copy_to_host(destination, source, size),
        "cudaMemsetAsync": gpu.enqueue_memset,
        "cudaStreamSynchronize": gpu.synchronize_stream,
        "cudaDeviceSynchronize": gpu.synchronize_device,
        "cudaStreamBeginCapture": begin_capture,
        "cudaGraphLaunch": gpu.launch_graph,
    }
    return create_module(
        name,
        cudaError_t=Error,
        cudaMemcpyKind=Kind,
        cudaStreamCaptureMode=Mode,
        cudaStreamNonBlocking=1,
        cudaHostAllocMapped=2,
        cudaStream_t=Handle,
        **{call: wrap_call(function, 1) for call, function in with_value.items()},
        **{call: wrap_call(function, 0) for call, function in without_value.items()},
    )


def create_pycuda(gpu):
    """Errors are raised, objects free themselves, and there are no graphs."""

    context_threads = set()  # threads that have retained the context

    class Context:
        def push(self):
            gpu.contexts.append(0)
            gpu.pushed_count += 1

        @staticmethod
        def pop():
            gpu.check_rule(gpu.contexts, "pop without push")
            gpu.contexts.pop()
            gpu.pushed_count -= 1

        @staticmethod
        def synchronize():
            gpu.synchronize_device()

    class Device:
        def __init__(self, index):
            gpu.check_rule(gpu.calls["init"], "Device before init")

        @staticmethod
        def count():
            return 1 + bool(gpu.peer_work)

        def name(self):
            return gpu.name

        def compute_capability(self):
            return gpu.capability

        def total_memory(self):
            return gpu.memory_bytes

        def get_attribute(self, attribute):
            return {16: gpu.multiprocessor_count}[attribute]

        def retain_primary_context(self):
            context_threads.add(threading.get_ident())
            return Context()

    class Resource:
        """On collection, pycuda activates the context itself, but only in the thread that retained it."""

        handle = None

        def __init__(self, kind, handle):
            self._kind, self.handle = kind, handle

        def __int__(self):
            return self.handle

        def free(self):
            gpu.check_rule(self.handle is not None, "freed twice")
            handle, self.handle = self.handle, None
            gpu.release_resource(self._kind, handle)

        def __del__(self):
            if self.handle is not None and not sys.is_finalizing():
                is_context_thread = threading.get_ident() in context_threads
                gpu.contexts.extend([0] * is_context_thread)
                self.free()
                del gpu.contexts[len(gpu.contexts) - is_context_thread :]

    class Pinned(Resource):
        @property
        def __array_interface__(self):
            return gpu.get_resource("pinned", self.handle).__array_interface__

    class PyStream(Resource):
        def __init__(self, flags=0):
            super().__init__("stream", gpu.create_resource("stream", Stream()))

        def synchronize(self):
            gpu.synchronize_stream(self.handle)

    def init():
        gpu.calls["init"] += 1
        if not gpu.present:
            raise CudaError("cuInit failed: no CUDA-capable device is detected")

    def pagelocked_empty(size, dtype, order, mem_flags):
        gpu.check_rule(np.dtype(dtype).itemsize == 1, "this fake allocates bytes only")
        return np.asarray(Pinned("pinned", gpu.allocate_memory("pinned", size)))

    def get_address(buffer):
        return ctypes.addressof(ctypes.c_char.from_buffer(buffer))  # contiguous buffers only, as in pycuda

    def copy_htod(destination, host, stream):
        gpu.enqueue_copy(int(destination), get_address(host), host.nbytes, "htod", stream.handle)

    def copy_dtoh(host, source, stream):
        gpu.enqueue_copy(get_address(host), int(source), host.nbytes, "dtoh", stream.handle)

    return create_module(
        "pycuda.driver",
        Error=CudaError,
        Device=Device,
        Stream=PyStream,
        init=init,
        device_attribute=SimpleNamespace(MULTIPROCESSOR_COUNT=16),
        host_alloc_flags=SimpleNamespace(DEVICEMAP=2),
        memcpy_dtod_async=lambda *arguments: gpu.enqueue_copy(*arguments[:3], "dtod", arguments[3].handle),
        mem_alloc=lambda size: Resource("device", gpu.allocate_memory("device", size)),
        pagelocked_empty=pagelocked_empty,
        memcpy_htod_async=copy_htod,
        memcpy_dtoh=lambda host, source: gpu.copy_to_host(get_address(host), source, host.nbytes),
        memcpy_dtoh_async=copy_dtoh,
        memset_d8_async=lambda destination, byte, size, stream: gpu.enqueue_memset(
            int(destination), byte, size, stream.handle
        ),
    )
