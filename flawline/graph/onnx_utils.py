"""Queries and constructors for exported graphs, which consist of a convolutional body and the decoding after it."""

from __future__ import annotations

from typing import Collection, Iterable

import numpy as np
import onnx
from onnx import numpy_helper

OPSET = 17  # the highest that every JetPack parses
IR_VERSION = 8


def get_ancestors(graph: onnx.GraphProto, tensor_names: Iterable[str]) -> list[onnx.NodeProto]:
    """Return the nodes that these tensors depend on, in graph order."""
    required, ancestors = set(tensor_names), []
    for node in reversed(graph.node):
        if required.intersection(node.output):
            required.update(node.input)
            ancestors.append(node)
    return ancestors[::-1]


def get_descendants(graph: onnx.GraphProto, node_names: Collection[str]) -> list[onnx.NodeProto]:
    """Return these nodes and all that depend on them, in graph order."""
    affected: set[str] = set()
    descendants = []
    for node in graph.node:
        if node.name in node_names or affected.intersection(node.input):
            affected.update(node.output)
            descendants.append(node)
    return descendants


def get_convolutions(graph: onnx.GraphProto) -> list[onnx.NodeProto]:
    return [node for node in graph.node if node.op_type == "Conv"]


def get_body_nodes(graph: onnx.GraphProto) -> list[onnx.NodeProto]:
    """Return every node up to and including the last convolutions. The remaining nodes are the decoding."""
    return get_ancestors(graph, (node.output[0] for node in get_convolutions(graph)))


def get_output_convolutions(graph: onnx.GraphProto) -> list[onnx.NodeProto]:
    """Return the head's last layers, whose logits are the decoding's inputs."""
    consumed = {name for node in get_body_nodes(graph) for name in node.input}
    return [node for node in get_convolutions(graph) if node.output[0] not in consumed]


def get_initializers(graph: onnx.GraphProto) -> dict[str, np.ndarray]:
    return {tensor.name: numpy_helper.to_array(tensor) for tensor in graph.initializer}


def get_attributes(node: onnx.NodeProto) -> dict[str, object]:
    return {attribute.name: onnx.helper.get_attribute_value(attribute) for attribute in node.attribute}


def get_dims(value: onnx.ValueInfoProto) -> list[int]:
    return [dim.dim_value for dim in value.type.tensor_type.shape.dim]


def infer_shapes(model: onnx.ModelProto) -> dict[str, tuple[int, ...]]:
    """Return the shape of every graph input and node output."""
    graph = onnx.shape_inference.infer_shapes(model).graph
    return {value.name: tuple(get_dims(value)) for value in [*graph.input, *graph.value_info, *graph.output]}


def count_macs(model: onnx.ModelProto) -> dict[str, int]:
    """Return the multiply-accumulate count of each Conv and each attention MatMul of a float graph, by name."""
    shapes = infer_shapes(model)
    weight_counts = {tensor.name: int(np.prod(tensor.dims)) for tensor in model.graph.initializer}
    mac_counts = {}
    for node in get_body_nodes(model.graph):
        if node.op_type == "Conv":
            mac_counts[node.name] = weight_counts[node.input[1]] * int(np.prod(shapes[node.output[0]][2:]))
        elif node.op_type == "MatMul":
            mac_counts[node.name] = shapes[node.input[0]][-1] * int(np.prod(shapes[node.output[0]][1:]))
    return mac_counts


def build_model(
    model: onnx.ModelProto, nodes: Iterable[onnx.NodeProto], initializers: dict[str, np.ndarray], opset: int = OPSET
) -> onnx.ModelProto:
    """Return a new model with `model`'s inputs and outputs, these nodes, and the `initializers` that they consume."""
    nodes = list(nodes)
    consumed = {name for node in nodes for name in node.input}
    tensors = [numpy_helper.from_array(value, name) for name, value in initializers.items() if name in consumed]
    graph = onnx.helper.make_graph(nodes, "flawline", model.graph.input, model.graph.output, tensors)
    return onnx.helper.make_model(
        graph,
        opset_imports=[onnx.helper.make_opsetid("", opset)],
        ir_version=IR_VERSION if opset == OPSET else IR_VERSION + 1,
        producer_name="flawline",
    )


def replace_inputs(node: onnx.NodeProto, inputs: Iterable[str]) -> onnx.NodeProto:
    """Return a copy of `node` with other input tensors."""
    copy = onnx.NodeProto()
    copy.CopyFrom(node)
    copy.input[:] = inputs
    return copy
