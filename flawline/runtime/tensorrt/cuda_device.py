"""The subset of CUDA that flawline uses.

Every call uses the first visible device's primary context, which TensorRT, PyTorch and OpenCV share. A failed call
raises InspectionError. Each created resource registers its release on the caller's ExitStack.
"""

from __future__ import annotations

import ctypes
import weakref
from abc import ABC, abstractmethod
from contextlib import ExitStack, suppress
from typing import Any, Callable, ContextManager

import numpy as np

from flawline.core.errors import InspectionError


class CudaDevice(ABC):
    """Every other method must be called inside `activate_context()`."""

    binding: str
    name: str
    capability: tuple[int, int]
    multiprocessor_count: int
    memory_bytes: int

    def __init__(self) -> None:
        self._pinned_ranges: dict[int, int] = {}  # the end of each page-locked allocation, by its address

    @abstractmethod
    def activate_context(self) -> ContextManager[None]:
        """Make the device current in this thread, and restore the previous one on exit."""

    @abstractmethod
    def create_stream(self, exit_stack: ExitStack) -> Any:
        """Return a stream that does not synchronize with the default stream."""

    @abstractmethod
    def get_stream_handle(self, stream: Any) -> int: ...

    @abstractmethod
    def allocate_device(self, size: int, exit_stack: ExitStack) -> int:
        """Return the address of `size` bytes of device memory, aligned to 256 bytes."""

    @abstractmethod
    def _allocate_host(self, size: int, exit_stack: ExitStack) -> int:
        """Return the address of page-locked, mapped memory. With unified addressing it is valid in kernels too."""

    @abstractmethod
    def memcpy_htod_async(self, address: int, host: np.ndarray, stream: Any) -> None: ...

    @abstractmethod
    def memcpy_dtoh_async(self, host: np.ndarray, address: int, stream: Any) -> None: ...

    @abstractmethod
    def memcpy_dtoh(self, host: np.ndarray, address: int) -> None:
        """A blocking copy into any contiguous array. It does not wait for flawline's streams."""

    @abstractmethod
    def memcpy_dtod_async(self, destination: int, source: int, size: int, stream: Any) -> None: ...

    @abstractmethod
    def memset_async(self, address: int, value: int, size: int, stream: Any) -> None: ...

    @abstractmethod
    def synchronize_stream(self, stream: Any) -> None: ...

    @abstractmethod
    def synchronize_external_stream(self, address: int, handle: int | None) -> None:
        """Wait for another library's stream on the GPU that holds `address`, or for all if `handle` is None."""

    def capture_graph(
        self, enqueue: Callable[[], None], stream: Any, exit_stack: ExitStack
    ) -> Callable[[], None] | None:
        """Return a function that launches `enqueue`'s work as one CUDA graph, or None if the binding has no graphs."""
        return None

    def allocate_pinned(self, size: int) -> np.ndarray:
        """Return page-locked bytes. They are freed with their last view, so no array can point at freed memory."""
        exit_stack = ExitStack()
        address = self._allocate_host(size, exit_stack)
        memory, self._pinned_ranges[address] = (ctypes.c_uint8 * size).from_address(address), address + size
        finalizer = weakref.finalize(memory, self._free_pinned, address, exit_stack)
        finalizer.atexit = False  # at exit, a daemon thread may still be writing to it
        return np.ctypeslib.as_array(memory)

    def is_pinned(self, array: np.ndarray) -> bool:
        """Whether `array` is a contiguous part of a result of `allocate_pinned`. It needs no active context."""
        if array.base is None or not array.flags.c_contiguous:
            return False
        address = array.ctypes.data
        ranges = self._pinned_ranges
        return address in ranges or any(start <= address < end for start, end in ranges.copy().items())

    def _free_pinned(self, address: int, exit_stack: ExitStack) -> None:
        del self._pinned_ranges[address]
        with suppress(InspectionError), self.activate_context():  # after a device failure there is nothing to free
            exit_stack.close()
