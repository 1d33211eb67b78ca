"""A fake for a CUDA device, stricter than a real one: undefined behavior raises ApiMisuseError.

A stream's work executes only when the stream is synchronized, so a missing synchronization leaves stale output.
"""

import ctypes
import threading
from collections import Counter

import numpy as np


class ApiMisuseError(AssertionError):
    """The caller broke a rule of CUDA or TensorRT."""


class CudaError(Exception):
    """An error that CUDA reports, by name. Each binding reports it differently."""


class Stream:
    def __init__(self):
        self.pending = []
        self.captured = None  # a list, while capturing
        self.invalidated = False


class FakeGpu:
    def __init__(self, name="Fake GPU", capability=(8, 7), multiprocessor_count=8, memory_bytes=4 << 30):
        self.name, self.capability = name, capability
        self.multiprocessor_count, self.memory_bytes = multiprocessor_count, memory_bytes
        self.present = True
        self.misuses = []  # recorded as well as raised, since destructors discard exceptions
        self.calls = Counter()
        self.copied_bytes = Counter()  # by direction
        self.failing_calls = {}  # call -> the name of the error that it returns
        self.live = {}  # address or handle -> (kind, object)
        self.peer_work = {}  # an address that belongs to a second GPU -> the pending work that writes it
        self.pushed_count = 0  # pycuda contexts, over all threads
        self._thread = threading.local()
        self._handle_count = 2  # 1 and 2 are the default streams

    def check_rule(self, condition, rule):
        if not condition:
            self.misuses.append(rule)
            raise ApiMisuseError(rule)

    @property
    def contexts(self):
        """This thread's stack of current devices."""
        return vars(self._thread).setdefault("contexts", [])

    def record_call(self, call, unsafe_in_capture=False):
        self.calls[call] += 1
        self.check_rule(self.contexts[-1:] == [0], f"{call} without a current context in this thread")
        if call in self.failing_calls:
            raise CudaError(self.failing_calls[call])
        for stream in self._list_resources("stream") if unsafe_in_capture else ():
            if stream.captured is not None:
                stream.invalidated = True
                raise CudaError("cudaErrorStreamCaptureUnsupported")

    def _list_resources(self, kind):
        return [resource for resource_kind, resource in list(self.live.values()) if resource_kind == kind]

    def get_resource(self, kind, handle):
        self.check_rule(self.live.get(int(handle), [None])[0] == kind, f"{int(handle)} is not a live {kind}")
        return self.live[int(handle)][1]

    def create_resource(self, kind, resource):
        self.record_call(f"create {kind}")
        self._handle_count += 1
        self.live[self._handle_count] = kind, resource
        return self._handle_count

    def allocate_memory(self, kind, size):
        """`kind` is "device" or "pinned". Device addresses are not mapped, so the host cannot read them."""
        self.record_call(f"create {kind}", unsafe_in_capture=True)
        padded = np.full(size + 256, 0x3C, np.uint8)  # reads as plausible scores of 0.011
        block = padded[-padded.ctypes.data % 256 :][:size]
        self._handle_count += 1
        address = block.ctypes.data if kind == "pinned" else (1 << 56) + (self._handle_count << 32)
        self.live[address] = kind, block
        return address

    def release_resource(self, kind, handle):
        self.record_call(f"free {kind}")
        self.get_resource(kind, handle)
        self.check_rule(
            kind == "graph" or not self.has_pending_work(), f"a {kind} was freed before a stream was synchronized"
        )
        del self.live[int(handle)]

    def has_pending_work(self):
        return any(stream.pending for stream in self._list_resources("stream"))

    def get_view(self, kinds, address, size):
        for start, (resource_kind, block) in list(self.live.items()):
            if resource_kind in kinds and start <= address and address + size <= start + block.size:
                return block[address - start : address - start + size]
        self.check_rule(False, f"{size} bytes at {address:#x} are not {' or '.join(kinds)} memory")

    def submit_work(self, call, handle, work):
        self.record_call(call)
        self.check_rule(int(handle) != 0, f"{call} on the default stream")
        stream = self.get_resource("stream", handle)
        (stream.pending if stream.captured is None else stream.captured).append(work)

    def enqueue_copy(self, destination, source, size, direction, stream):
        """`direction` is "htod", "dtoh" or "dtod". Host memory must be page-locked, or the copy would block."""
        kinds = {"h": ["pinned"], "d": ["device"]}

        def get_views():
            destination_view = self.get_view(kinds[direction[-1]], destination, size)
            return destination_view, self.get_view(kinds[direction[0]], source, size)

        def copy_bytes():
            np.copyto(*get_views())
            self.copied_bytes[direction] += size

        get_views()
        self.submit_work("copy", stream, copy_bytes)

    def copy_to_host(self, destination, source, size):
        self.record_call("blocking copy")
        ctypes.memmove(destination, self.get_view(["device"], source, size).ctypes.data, size)
        self.copied_bytes["dtoh"] += size

    def enqueue_memset(self, address, value, size, stream):
        self.submit_work("memset", stream, lambda: self.get_view(["device"], address, size).fill(value))

    def synchronize_stream(self, handle):
        stream = self.get_resource("stream", handle)
        if "synchronize" in self.failing_calls:
            stream.pending = []
        self.record_call("synchronize", unsafe_in_capture=True)
        pending, stream.pending = stream.pending, []
        for work in pending:
            work()

    def synchronize_device(self):
        if self.contexts[-1:] == [1]:
            for work in self.peer_work.values():
                work()
            return
        for handle, (kind, _) in list(self.live.items()):
            if kind == "stream":
                self.synchronize_stream(handle)

    def begin_capture(self, handle):
        self.record_call("begin capture")
        stream = self.get_resource("stream", handle)
        stream.captured, stream.invalidated = [], False

    def end_capture(self, handle):
        stream = self.get_resource("stream", handle)
        work, stream.captured = stream.captured, None
        self.record_call("end capture")
        if work is None or stream.invalidated:
            raise CudaError("cudaErrorStreamCaptureInvalidated")
        return self.create_resource("graph", work)

    def launch_graph(self, executable, stream):
        self.submit_work("launch", stream, lambda: [work() for work in self.get_resource("executable", executable)])

    def list_leaks(self):
        return sorted(kind for kind, _ in self.live.values()) + ["pushed context"] * self.pushed_count
