"""A frame in GPU memory, from any object that has `__cuda_array_interface__`."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from flawline.core.errors import InspectionError
from flawline.runtime.tensorrt.cuda_bindings import find_device


class CudaFrame:
    """A contiguous uint8 (H, W) or (H, W, 3) frame. `np.asarray` downloads it, once."""

    dtype = np.dtype(np.uint8)

    def __init__(self, owner: object, address: int, shape: tuple[int, ...]) -> None:
        self._owner, self.address, self.shape = owner, address, shape  # `owner` keeps the memory allocated
        self.ndim, self.size = len(shape), math.prod(shape)
        self._host_copy: np.ndarray | None = None

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        if self._host_copy is None:
            self._host_copy = _download_bytes(self.address, self.size).reshape(self.shape)
        return self._host_copy.astype(dtype or np.uint8, copy=bool(copy))

    def __getitem__(self, key: Any) -> Any:
        """Whole rows, as `frame[top:bottom, 0:width]`, stay on the GPU."""
        if isinstance(key, tuple) and len(key) == 2 and all(isinstance(item, slice) for item in key):
            rows, columns = (range(*item.indices(side)) for item, side in zip(key, self.shape))
            if rows.step == 1 and columns == range(self.shape[1]):
                if len(rows) == self.shape[0]:
                    return self
                row_bytes = self.size // self.shape[0]
                return CudaFrame(self._owner, self.address + rows.start * row_bytes, (len(rows), *self.shape[1:]))
        return np.asarray(self)[key]


def load_cuda_array(array: Any) -> CudaFrame | np.ndarray:
    """Wait until `array` is written. Any layout that a CudaFrame cannot describe is downloaded."""
    try:
        interface = array.__cuda_array_interface__
        shape, dtype, address = tuple(interface["shape"]), np.dtype(interface["typestr"]), int(interface["data"][0])
    except (KeyError, TypeError, ValueError, RuntimeError) as error:
        cause = f"The frame's __cuda_array_interface__ is invalid ({error!r})"
        raise InspectionError(cause, "Pass a uint8 array of shape (height, width) or (height, width, 3).") from error
    if 0 in shape:
        return np.empty(shape, dtype)
    device = find_device()
    with device.activate_context():
        device.synchronize_external_stream(address, interface.get("stream"))  # PyTorch names none, and may use any
    contiguous_strides = tuple(dtype.itemsize * math.prod(shape[axis + 1 :]) for axis in range(len(shape)))
    strides = tuple(interface.get("strides") or contiguous_strides)
    if dtype == np.uint8 and strides == contiguous_strides and len(shape) > 1 and shape[2:] in ((), (1,), (3,)):
        return CudaFrame(array, address, shape[:2] if shape[2:] == (1,) else shape)
    extents = [(side - 1) * stride for side, stride in zip(shape, strides)]
    offset = -sum(extent for extent in extents if extent < 0)
    content = _download_bytes(address - offset, sum(map(abs, extents)) + dtype.itemsize)
    return np.ndarray(shape, dtype, content.data, offset, strides)


def _download_bytes(address: int, size: int) -> np.ndarray:
    device, content = find_device(), np.empty(size, np.uint8)
    with device.activate_context():
        device.memcpy_dtoh(content, address)
    return content
