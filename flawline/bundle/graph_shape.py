"""A bundle's graphs with their anomaly head, at any input height and width.

In a fully convolutional network only the input and output declarations, and the decoding's reshapes and anchor
constants, depend on the size. Rewriting them gives every backend a static graph, and the bundle stores no second copy.
"""

from __future__ import annotations

from typing import Sequence

import numpy as np

from flawline.bundle.bundle import Bundle
from flawline.bundle.names import ANOMALY_TENSOR, DECODE_PREFIX, FP32_GRAPH, get_head_name
from flawline.core.errors import FlawlineError
from flawline.core.protobuf_wire import Field, Value, encode_fields, get_field_values, parse_fields

# Field numbers of onnx.proto.
_MODEL_GRAPH = 7
_GRAPH_NODE, _GRAPH_INITIALIZER, _GRAPH_INPUT, _GRAPH_OUTPUT, _GRAPH_VALUE_INFO = 1, 5, 11, 12, 13
_NODE_INPUT, _NODE_NAME, _NODE_OP_TYPE = 1, 3, 4
_TENSOR_DIMS, _TENSOR_NAME, _TENSOR_RAW_DATA = 1, 8, 9
_SHAPE_PATH = (2, 1, 2)  # ValueInfoProto.type, TypeProto.tensor_type, TypeProto.Tensor.shape
_SHAPE_DIM = _DIM_VALUE = _VALUE_NAME = _ELEMENT_TYPE = _FLOAT_TYPE = 1


def is_fully_convolutional(bundle: Bundle) -> bool:
    """False for a network with attention, whose outputs depend on the input size and whose cost is quadratic in it."""
    (graph,) = get_field_values(bundle.read_file(FP32_GRAPH), _MODEL_GRAPH)
    return all(_get_bytes(node, _NODE_OP_TYPE) != b"MatMul" for node in get_field_values(graph, _GRAPH_NODE))


def read_graph(bundle: Bundle, name: str, input_hw: tuple[int, int] | None = None) -> bytes:
    """Return the ONNX graph `name` with its anomaly head, for inputs of `input_hw` (multiples of 32) if given."""
    manifest, model = bundle.manifest, _read_resized_graph(bundle, name, input_hw)
    if manifest.anomaly is None:
        return model
    # Protobuf merges concatenated messages, so this appends the head's nodes and its output to the graph.
    output = _encode_output(manifest.batch, manifest.anomaly.get_output_size(input_hw or manifest.input.size_hw))
    return model + bundle.read_file(get_head_name(name)) + output


def _encode_output(*shape: int) -> bytes:
    """Return a ModelProto that has only the declaration of the head's output."""
    type_field, tensor_field, shape_field = _SHAPE_PATH
    dims = encode_fields((_SHAPE_DIM, encode_fields([(_DIM_VALUE, size)])) for size in shape)
    value_type = encode_fields([(tensor_field, encode_fields([(_ELEMENT_TYPE, _FLOAT_TYPE), (shape_field, dims)]))])
    value = encode_fields([(_VALUE_NAME, ANOMALY_TENSOR.encode()), (type_field, value_type)])
    return encode_fields([(_MODEL_GRAPH, encode_fields([(_GRAPH_OUTPUT, value)]))])


def _read_resized_graph(bundle: Bundle, name: str, input_hw: tuple[int, int] | None) -> bytes:
    model = bundle.read_file(name)
    if input_hw is None:
        return model
    try:
        return encode_fields(
            (number, _resize_graph(value, bundle.manifest.input.size_hw, input_hw) if number == _MODEL_GRAPH else value)
            for number, value in parse_fields(model)
        )
    except (ValueError, LookupError) as error:
        cause = f"cannot be resized to {input_hw[1]}x{input_hw[0]} ({error})"
        raise FlawlineError(cause, "Export the bundle again.", bundle.get_path(name)) from error


def _resize_graph(graph: Value, stored_hw: tuple[int, int], input_hw: tuple[int, int]) -> bytes:
    consumers = {  # the operator of the decoding node that reads each tensor
        _to_bytes(tensor_name): _get_bytes(node, _NODE_OP_TYPE)
        for node in get_field_values(graph, _GRAPH_NODE)
        if _get_bytes(node, _NODE_NAME).startswith(DECODE_PREFIX.encode())
        for tensor_name in get_field_values(node, _NODE_INPUT)
    }
    tensors = {_get_bytes(tensor, _TENSOR_NAME): tensor for tensor in get_field_values(graph, _GRAPH_INITIALIZER)}
    # Boxes are `distances * signed_strides + centers`, and both constants are (anchors, 4).
    anchor_tensor_names = {
        consumers[name]: name
        for name, tensor in tensors.items()
        if consumers.get(name) in (b"Mul", b"Add") and get_field_values(tensor, _TENSOR_DIMS)[1:] == [4]
    }
    if len(anchor_tensor_names) != 2:
        raise ValueError("its decoding has no anchor constants")
    stored_strides = np.frombuffer(_get_bytes(tensors[anchor_tensor_names[b"Mul"]], _TENSOR_RAW_DATA), "<f4")
    strides = np.unique(np.abs(stored_strides)).astype(int).tolist()
    signed_strides, centers = _compute_anchors(input_hw, strides)
    arrays = {anchor_tensor_names[b"Mul"]: signed_strides, anchor_tensor_names[b"Add"]: centers}
    cell_counts = {_count_cells(stored_hw, stride): _count_cells(input_hw, stride) for stride in strides}
    for name in (name for name in tensors if consumers.get(name) == b"Reshape"):
        shape = np.frombuffer(_get_bytes(tensors[name], _TENSOR_RAW_DATA), "<i8").copy()
        if shape[1] > 0:
            shape[1] = {**cell_counts, len(stored_strides) // 4: len(centers)}[shape[1]]
            arrays[name] = shape

    fields: list[Field] = []
    for number, value in parse_fields(graph):
        if number == _GRAPH_INITIALIZER and (array := arrays.get(_get_bytes(value, _TENSOR_NAME))) is not None:
            value = _replace_tensor_data(value, array)
        elif number in (_GRAPH_INPUT, _GRAPH_OUTPUT):
            value = _replace_dims(value, _SHAPE_PATH, input_hw if number == _GRAPH_INPUT else [len(centers)])
        if number != _GRAPH_VALUE_INFO:
            fields.append((number, value))
    return encode_fields(fields)


def _count_cells(size_hw: tuple[int, int], stride: int) -> int:
    return (size_hw[0] // stride) * (size_hw[1] // stride)


def _compute_anchors(size_hw: tuple[int, int], strides: Sequence[int]) -> tuple[np.ndarray, np.ndarray]:
    """Return the (A, 4) constants of `model.decoder.decode_boxes`: the finest level first, and each row by row."""
    levels = [
        (np.indices((size_hw[0] // stride, size_hw[1] // stride)).reshape(2, -1).T[:, [1, 0, 1, 0]] + 0.5) * stride
        for stride in strides
    ]
    signed_strides = np.repeat(strides, [len(level) for level in levels])[:, None] * (-1, -1, 1, 1)
    return signed_strides.astype("<f4"), np.concatenate(levels).astype("<f4")


def _replace_tensor_data(tensor: Value, array: np.ndarray) -> bytes:
    other_fields = [field for field in parse_fields(tensor) if field[0] not in (_TENSOR_DIMS, _TENSOR_RAW_DATA)]
    dims = [(_TENSOR_DIMS, size) for size in array.shape]
    return encode_fields([*dims, *other_fields, (_TENSOR_RAW_DATA, array.tobytes())])


def _replace_dims(message: Value, path: Sequence[int], sizes: Sequence[int]) -> bytes:
    """Replace the dimensions after the batch in the shape that the field numbers in `path` lead to."""
    if not path:
        dims = get_field_values(message, _SHAPE_DIM)
        dims[1 : 1 + len(sizes)] = [encode_fields([(_DIM_VALUE, size)]) for size in sizes]
        return encode_fields((_SHAPE_DIM, dim) for dim in dims)
    return encode_fields(
        (number, _replace_dims(value, path[1:], sizes) if number == path[0] else value)
        for number, value in parse_fields(message)
    )


def _get_bytes(message: Value, number: int) -> bytes:
    return b"".join(map(_to_bytes, get_field_values(message, number)))


def _to_bytes(value: Value) -> bytes:
    if isinstance(value, int):
        raise ValueError("a varint is not a string")
    return bytes(value)
