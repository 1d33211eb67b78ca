"""Where Q/DQ pairs go, and which tensors share a scale. Calibration, QAT and the INT8 graphs all follow this."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Collection

import onnx

from flawline.graph.onnx_utils import get_attributes, get_body_nodes, get_convolutions, get_output_convolutions


@dataclass(frozen=True)
class QdqPlacement:
    stem: str  # the first convolution
    layers: list[str]  # the convolutions whose input and weights are quantized, in graph order
    edges: set[tuple[str, str]]  # (node, tensor): this node reads that tensor through a Q/DQ pair
    groups: dict[str, str]  # the scale group of each quantized tensor


def is_data_movement(node: onnx.NodeProto) -> bool:
    """Whether the node runs in INT8 with no reformat, provided that its inputs and output share a scale."""
    if node.op_type == "Resize":
        return get_attributes(node).get("mode", b"nearest") == b"nearest"
    return node.op_type in ("Concat", "MaxPool")


def _get_data_inputs(node: onnx.NodeProto) -> list[str]:
    return list(node.input) if node.op_type == "Concat" else [node.input[0]]


def plan_qdq_placement(graph: onnx.GraphProto, float_layers: Collection[str] = ()) -> QdqPlacement:
    """Quantize each convolution's input and nothing inside an activation. The head's last layers stay in float.

    A tensor's scale group does not depend on `float_layers`, so one set of scales serves any choice of them.
    """
    nodes = get_body_nodes(graph)
    stem = get_convolutions(graph)[0].name
    excluded = {stem, *(node.name for node in get_output_convolutions(graph)), *float_layers}
    layers = [node.name for node in get_convolutions(graph) if node.name not in excluded]

    edges: set[tuple[str, str]] = set()
    quantized: set[str] = set()
    for node in reversed(nodes):
        if node.name in layers or (is_data_movement(node) and node.output[0] in quantized):
            edges.update((node.name, name) for name in _get_data_inputs(node))
            quantized.update(_get_data_inputs(node))
    for node in nodes:
        if node.op_type == "Add" and node.output[0] in quantized:
            # Only the skip input, which exists in INT8 anyway: the other one stays fused with its convolution.
            edges.update((node.name, name) for name in node.input if name in quantized)

    roots = {name: name for node in nodes for name in node.output}
    for node in filter(is_data_movement, nodes):
        merged_roots = {roots[name] for name in _get_data_inputs(node)}
        roots = {name: node.output[0] if root in merged_roots else root for name, root in roots.items()}
    return QdqPlacement(stem, layers, edges, {name: root for name, root in roots.items() if name in quantized})
