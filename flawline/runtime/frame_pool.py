"""Reusable buffers for a stream's copies of the caller's frames."""

from __future__ import annotations

import ctypes
import weakref
from typing import Callable

import numpy as np


class FramePool:
    """Copies uint8 frames of the camera's size into buffers from `allocate_frame`, and any other frame with numpy.

    On TensorRT those buffers are page-locked, so this is the frame's only copy on the host. A buffer is reused once no
    view of it is left, so their count is that of the frames in flight.
    """

    def __init__(
        self, allocate_frame: Callable[[tuple[int, ...]], np.ndarray], frame_hw: tuple[int, int] | None
    ) -> None:
        self._allocate_frame = allocate_frame
        shapes = [frame_hw, (*frame_hw, 1), (*frame_hw, 3)] if frame_hw else []
        self._free_buffers: dict[tuple[int, ...], list[np.ndarray]] = {shape: [] for shape in shapes}

    def copy_frame(self, frame: np.ndarray) -> np.ndarray:
        """Only one thread may call it. Any thread may drop the result."""
        free_buffers = self._free_buffers.get(frame.shape)
        if free_buffers is None or frame.dtype != np.uint8:
            return frame.copy()
        buffer = free_buffers.pop() if free_buffers else self._allocate_frame(frame.shape)
        buffer[...] = frame
        lease = (ctypes.c_uint8 * buffer.size).from_buffer(buffer.data)  # every view of the result references it
        weakref.finalize(lease, free_buffers.append, buffer)
        return np.frombuffer(memoryview(lease), np.uint8).reshape(frame.shape)
