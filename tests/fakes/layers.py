"""A fake for the INetworkDefinition calls that build an engine without ONNX. Each layer is a numpy function.

The semantics follow TensorRT's operator reference. Shapes and types are inferred by evaluating the layer on zeros.
"""

import enum
from types import SimpleNamespace

import numpy as np

DataType = enum.Enum("DataType", "FLOAT HALF INT8 INT32 BOOL UINT8", start=0)
NUMPY_TYPES = {DataType.FLOAT: np.float32, DataType.INT32: np.int32, DataType.UINT8: np.uint8}
ENUMS = {
    name: enum.Enum(name, members, start=0)
    for name, members in {
        "ElementWiseOperation": "SUM PROD MAX MIN SUB DIV",
        "ReduceOperation": "SUM PROD MAX MIN AVG",
        "TopKOperation": "MAX MIN",
        "InterpolationMode": "NEAREST LINEAR",
        "PoolingType": "MAX AVERAGE",
        "ResizeCoordinateTransformation": "ALIGN_CORNERS ASYMMETRIC HALF_PIXEL",
    }.items()
}
ENUMS["UnaryOperation"] = enum.Enum("UnaryOperation", {"FLOOR": 18})
_ELEMENTWISE = {"SUM": np.add, "PROD": np.multiply, "SUB": np.subtract}
# A GPU's maximum and minimum ignore NaN.
_REDUCTIONS = {"SUM": np.add.reduce, "MAX": np.fmax.reduce, "MIN": np.fmin.reduce}
_MAX_TOP_K = 3840


class Weights:
    def __init__(self, array):
        self.array = array


class Tensor:
    def __init__(self, function, inputs):
        self.function, self.inputs, self.name, self.dtype = function, inputs, None, None
        self._example = None

    def compute_value(self, values):
        """`values` maps tensors to arrays. It must hold the network's inputs, and receives the intermediate results."""
        if self not in values:
            values[self] = self.function(*(tensor.compute_value(values) for tensor in self.inputs))
        return values[self]

    @property
    def example(self):
        if self._example is None:
            self._example = self.function(*(tensor.example for tensor in self.inputs))
        return self._example

    @property
    def shape(self):
        return self.example.shape


class ApiLayer(SimpleNamespace):
    def __init__(self, inputs, *functions, **attributes):
        super().__init__(**attributes)
        self._outputs = [Tensor(lambda *arrays, call=call: call(self, *arrays), inputs) for call in functions]

    def get_output(self, index):
        return self._outputs[index]

    def set_output_type(self, index, dtype):
        self.output_type = dtype


def _get_axes(mask):
    return tuple(axis for axis in range(8) if mask >> axis & 1)


def _resize_linear(layer, array):
    assert layer.resize_mode.name == "LINEAR"
    offset = {"ASYMMETRIC": 0.0, "HALF_PIXEL": 0.5}[layer.coordinate_transformation.name]
    for axis, (source_size, size) in enumerate(zip(array.shape, layer.shape)):
        if size != source_size:
            positions = np.clip((np.arange(size) + offset) * source_size / size - offset, 0, source_size - 1)
            lower = positions.astype(int)
            weights = np.float32(positions - lower).reshape(-1, *[1] * (array.ndim - axis - 1))
            array = array.take(lower, axis) * (1 - weights) + array.take(lower + 1, axis, mode="clip") * weights
    return array


class ApiNetwork:
    """The base of the fake network. It needs `gpu`, `inputs` and `outputs`."""

    def _add_layer(self, inputs, *functions, **attributes):
        is_cast = "output_type" in attributes
        has_uint8 = any(tensor.example.dtype == np.uint8 for tensor in inputs)
        self.gpu.check_rule(is_cast or not has_uint8, "only a cast may read a UINT8 tensor")
        return ApiLayer(inputs, *functions, **attributes)

    def add_input(self, name, dtype, shape):
        self.inputs.append(Tensor(lambda: np.zeros(shape, NUMPY_TYPES[dtype]), []))
        self.inputs[-1].name = name
        return self.inputs[-1]

    def mark_output(self, tensor):
        self.outputs.append(tensor)

    def add_constant(self, shape, weights):
        self.gpu.check_rule(weights.array.dtype in (np.float32, np.int32), f"a constant of {weights.array.dtype}")
        return self._add_layer([], lambda layer: weights.array.reshape(shape))

    def add_identity(self, tensor):
        return self._add_layer([tensor], lambda layer, x: x.astype(NUMPY_TYPES[layer.output_type]), output_type=None)

    def add_shuffle(self, tensor):
        def shuffle_array(layer, array):
            array = array.transpose(layer.first_transpose) if layer.first_transpose else array
            return array.reshape(layer.reshape_dims or array.shape)

        return self._add_layer([tensor], shuffle_array, first_transpose=None, reshape_dims=None)

    def add_slice(self, tensor, start, shape, stride):
        indices = np.ix_(*(first + step * np.arange(size) for first, size, step in zip(start, shape, stride)))
        return self._add_layer([tensor], lambda layer, array: array[indices])

    def add_concatenation(self, tensors):
        self.gpu.check_rule(len({tensor.example.dtype for tensor in tensors}) == 1, "a concatenation of mixed types")
        return self._add_layer(tensors, lambda layer, *arrays: np.concatenate(arrays, layer.axis))

    def add_gather(self, tensor, indices, axis):
        self.gpu.check_rule(indices.example.dtype == np.int32, "gather indices that are not INT32")
        return self._add_layer([tensor, indices], lambda layer, array, selected: array.take(selected, axis))

    def add_elementwise(self, first, second, operation):
        layouts = {(tensor.example.ndim, tensor.example.dtype) for tensor in (first, second)}
        self.gpu.check_rule(len(layouts) == 1, "elementwise inputs of different ranks or types")
        return self._add_layer([first, second], lambda layer, *arrays: _ELEMENTWISE[operation.name](*arrays))

    def add_unary(self, tensor, operation):
        return self._add_layer([tensor], lambda layer, array: {"FLOOR": np.floor}[operation.name](array))

    def add_reduce(self, tensor, operation, axes, keep_dims):
        reduce = _REDUCTIONS[operation.name]
        return self._add_layer([tensor], lambda layer, array: reduce(array, _get_axes(axes), keepdims=keep_dims))

    def add_topk(self, tensor, operation, count, axes):
        (axis,) = _get_axes(axes)
        self.gpu.check_rule(operation.name == "MAX" and count <= min(_MAX_TOP_K, tensor.shape[axis]), "an invalid TopK")

        def select_indices(layer, array):  # ties go to the last index, since TensorRT does not define their order
            order = np.flip(np.argsort(np.where(np.isnan(array), -np.inf, array), axis, kind="stable"), axis)
            return order.take(range(count), axis).astype(np.int32)

        def select_values(layer, array):
            return np.take_along_axis(array, select_indices(layer, array), axis)

        return self._add_layer([tensor], select_values, select_indices)

    def add_padding_nd(self, tensor, pre_padding, post_padding):
        self.gpu.check_rule(len(tensor.shape) >= 4, "padding of a tensor with fewer than four axes")
        return self._add_layer(
            [tensor], lambda layer, array: np.pad(array, [(0, 0), (0, 0), *zip(pre_padding, post_padding)])
        )

    def add_pooling_nd(self, tensor, pooling_type, window):
        def pool_array(layer, array):
            assert pooling_type.name == "AVERAGE" and tuple(layer.stride_nd) == tuple(window)
            batch, channels, height, width = array.shape
            shape = batch, channels, height // window[0], window[0], width // window[1], window[1]
            return array[..., : shape[2] * window[0], : shape[4] * window[1]].reshape(shape).mean(axis=(3, 5))

        return self._add_layer([tensor], pool_array, stride_nd=(1, 1))

    def add_resize(self, tensor):
        asymmetric = ENUMS["ResizeCoordinateTransformation"].ASYMMETRIC
        return self._add_layer([tensor], _resize_linear, coordinate_transformation=asymmetric)
