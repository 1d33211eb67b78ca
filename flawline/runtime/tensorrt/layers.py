"""Building small FP32 engines from TensorRT's own layers, with numpy-like calls. It needs neither ONNX nor a plugin."""

from __future__ import annotations

from typing import Any, Sequence

import numpy as np

from flawline.core.errors import FlawlineError
from flawline.runtime.tensorrt.builder import MAX_WORKSPACE_BYTES, create_builder_config
from flawline.runtime.tensorrt.compat import TensorRTApi


class NetworkBuilder:
    """Each `add_` method takes and returns ITensors with static shapes. Types and operations go by their enum names."""

    def __init__(self, library: TensorRTApi) -> None:
        self._library, self._api = library, library.api
        self._builder = library.create_builder()
        self._network = self._builder.create_network(library.get_network_flags())
        self._weights: list[np.ndarray] = []  # TensorRT does not copy them until the build

    def add_input(self, name: str, shape: Sequence[int], dtype: str = "FLOAT") -> Any:
        return self._network.add_input(name, getattr(self._api.DataType, dtype), tuple(shape))

    def mark_output(self, tensor: Any, name: str, dtype: str = "FLOAT") -> None:
        self._library.mark_output(self._network, tensor, name, getattr(self._api.DataType, dtype))

    def add_constant(self, values: np.ndarray) -> Any:
        self._weights.append(np.ascontiguousarray(values))
        return self._network.add_constant(values.shape, self._api.Weights(self._weights[-1])).get_output(0)

    def add_cast(self, tensor: Any, dtype: str) -> Any:
        return self._library.add_cast(self._network, tensor, getattr(self._api.DataType, dtype))

    def add_reshape(self, tensor: Any, shape: Sequence[int]) -> Any:
        layer = self._network.add_shuffle(tensor)
        layer.reshape_dims = tuple(shape)
        return layer.get_output(0)

    def add_transpose(self, tensor: Any, axes: Sequence[int]) -> Any:
        layer = self._network.add_shuffle(tensor)
        layer.first_transpose = tuple(axes)
        return layer.get_output(0)

    def add_slice(self, tensor: Any, *slices: slice) -> Any:
        """Return `tensor[slices]`, for positive steps."""
        slices += (slice(None),) * (len(tensor.shape) - len(slices))
        ranges = [range(*axis_slice.indices(size)) for axis_slice, size in zip(slices, tuple(tensor.shape))]
        start, shape, stride = zip(*((indices.start, len(indices), indices.step) for indices in ranges))
        return self._network.add_slice(tensor, start, shape, stride).get_output(0)

    def add_concatenation(self, tensors: Sequence[Any], axis: int) -> Any:
        layer = self._network.add_concatenation(list(tensors))
        layer.axis = axis
        return layer.get_output(0)

    def add_gather(self, tensor: Any, indices: Any, axis: int) -> Any:
        return self._network.add_gather(tensor, indices, axis).get_output(0)

    def add_elementwise(self, operation: str, first: Any, second: Any) -> Any:
        """`second` is a tensor of the same rank as `first`, or a number."""
        if isinstance(second, (int, float)):
            second = self.add_constant(np.full((1,) * len(first.shape), second, np.float32))
        layer = self._network.add_elementwise(first, second, getattr(self._api.ElementWiseOperation, operation))
        return layer.get_output(0)

    def add_unary(self, operation: str, tensor: Any) -> Any:
        return self._network.add_unary(tensor, getattr(self._api.UnaryOperation, operation)).get_output(0)

    def add_reduce(self, operation: str, tensor: Any, axes: Sequence[int], keep_dims: bool = False) -> Any:
        mask = sum(1 << axis for axis in axes)
        layer = self._network.add_reduce(tensor, getattr(self._api.ReduceOperation, operation), mask, keep_dims)
        return layer.get_output(0)

    def add_top_k(self, tensor: Any, count: int, axis: int) -> tuple[Any, Any]:
        """Return the `count` largest values along `axis` in descending order, and their INT32 indices."""
        layer = self._network.add_topk(tensor, self._api.TopKOperation.MAX, count, 1 << axis)
        return layer.get_output(0), layer.get_output(1)

    def add_zero_padding(self, tensor: Any, pre_padding: tuple[int, int], post_padding: tuple[int, int]) -> Any:
        """Pad the last two axes of a 4-D tensor."""
        return self._network.add_padding_nd(tensor, pre_padding, post_padding).get_output(0)

    def add_average_pool(self, tensor: Any, window_hw: tuple[int, int]) -> Any:
        """Return the means of the non-overlapping windows of an NCHW tensor."""
        layer = self._network.add_pooling_nd(tensor, self._api.PoolingType.AVERAGE, window_hw)
        layer.stride_nd = window_hw
        return layer.get_output(0)

    def add_bilinear_resize(self, tensor: Any, size_hw: tuple[int, int]) -> Any:
        """Resize an NCHW tensor with half-pixel centers, as OpenCV's INTER_LINEAR does."""
        layer = self._network.add_resize(tensor)
        layer.shape = (*tuple(tensor.shape)[:2], *size_hw)
        layer.resize_mode = self._api.InterpolationMode.LINEAR
        layer.coordinate_transformation = self._api.ResizeCoordinateTransformation.HALF_PIXEL
        return layer.get_output(0)

    def build_plan(self, description: str, target: str | None = None) -> bytes:
        library = self._library
        config = create_builder_config(library, self._builder, MAX_WORKSPACE_BYTES // 2, target)
        plan = self._builder.build_serialized_network(self._network, config)
        if plan is None:
            raise FlawlineError(f"{library.name} could not build the {description} engine: {library.pop_error_log()}")
        return bytes(plan)
