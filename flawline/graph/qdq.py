"""Explicit Q/DQ graphs: building them from an FP32 graph and its quantization parameters, and reading those back."""

from __future__ import annotations

from typing import Any, Collection, Iterable, Mapping

import numpy as np
import onnx
from onnx import helper

from flawline.bundle.names import INT8_CPU_GRAPH, INT8_FP16_GRAPH, INT8_GRAPH
from flawline.graph.dfl import replace_dfl_softmax
from flawline.graph.fp16 import convert_to_fp16
from flawline.graph.onnx_utils import build_model, get_convolutions, get_initializers, replace_inputs
from flawline.graph.qdq_placement import QdqPlacement, is_data_movement, plan_qdq_placement
from flawline.graph.quantization import (
    CPU_SCHEME,
    ActivationQuantizer,
    ConvParameters,
    Int8Model,
    QuantizationParams,
    QuantizationScheme,
)

_UINT8_OFFSET = 128


def build_int8_graphs(model: onnx.ModelProto, int8_model: Int8Model) -> dict[str, onnx.ModelProto]:
    """Return the three INT8 graphs of a bundle, by file name."""
    tensorrt_graph = build_qdq_graph(model, int8_model.tensorrt)
    return {
        INT8_GRAPH: tensorrt_graph,
        INT8_FP16_GRAPH: convert_to_fp16(tensorrt_graph),
        INT8_CPU_GRAPH: build_qdq_graph(model, int8_model.cpu),
    }


def build_qdq_graph(model: onnx.ModelProto, params: QuantizationParams) -> onnx.ModelProto:
    """TensorRT requires int8 activations, and float weights behind a complete Q/DQ pair. The CPU graph has uint8
    activations, since OpenVINO computes wrong outputs for int8 ones, and stores its weights as int8.
    """
    is_cpu = params.scheme == CPU_SCHEME
    initializers = get_initializers(model.graph)
    nodes: list[onnx.NodeProto] = []
    for node in insert_activation_qdq(model.graph.node, params.placement, params.quantizers, initializers, is_cpu):
        if is_cpu and node.input[0] == model.graph.input[0].name:  # the Cast: pixels are quantized values already
            nodes += _make_qdq_nodes(node.input[0], np.float32(1), np.uint8(0), initializers, is_integer=True)
            node = helper.make_node("Identity", nodes[-1].output, node.output, node.name)
        elif node.op_type == "Conv":
            source, weight_name, bias_name = node.input
            layer = params.layers[node.name]
            initializers.update({weight_name: layer.weight, bias_name: layer.bias})
            if layer.scales is not None:
                if is_cpu:
                    initializers[weight_name] = np.rint(layer.weight / layer.scales).astype(np.int8)
                scales, zero_points = layer.scales.reshape(-1), np.zeros(len(layer.weight), np.int8)
                nodes += _make_qdq_nodes(weight_name, scales, zero_points, initializers, is_integer=is_cpu, axis=0)
                node = replace_inputs(node, [source, nodes[-1].output[0], bias_name])
        nodes.append(node)
    qdq_model = build_model(model, nodes, initializers)
    return replace_dfl_softmax(qdq_model) if is_cpu else qdq_model


def insert_activation_qdq(
    nodes: Iterable[onnx.NodeProto],
    placement: QdqPlacement,
    quantizers: Mapping[str, ActivationQuantizer],
    initializers: dict[str, np.ndarray],
    is_cpu: bool = False,
) -> list[onnx.NodeProto]:
    """Return `nodes` with a Q/DQ pair on each edge of `placement`, and add the pairs' constants to `initializers`."""
    result: list[onnx.NodeProto] = []
    dequantized: dict[str, str] = {}
    for node in nodes:
        quantized_inputs = [name for name in node.input if (node.name, name) in placement.edges]
        for name in quantized_inputs:
            if name not in dequantized:
                scale, zero_point = quantizers[placement.groups[name]]
                typed_zero_point = np.uint8(zero_point + _UINT8_OFFSET) if is_cpu else np.int8(zero_point)
                result += _make_qdq_nodes(name, np.float32(scale), typed_zero_point, initializers)
                dequantized[name] = result[-1].output[0]
        result.append(replace_inputs(node, (dequantized[x] if x in quantized_inputs else x for x in node.input)))
        if is_cpu and is_data_movement(node):
            # Its output is quantized already. TensorRT requires the pair regardless; OpenVINO would requantize.
            dequantized[node.output[0]] = node.output[0]
    return result


def _make_qdq_nodes(
    name: str,
    scale: np.ndarray | np.generic,
    zero_point: np.ndarray | np.generic,
    initializers: dict[str, np.ndarray],
    is_integer: bool = False,
    **attributes: Any,
) -> list[onnx.NodeProto]:
    """Return QuantizeLinear and DequantizeLinear for tensor `name`, or only the latter if the tensor `is_integer`."""
    constants = {f"{name}/scale": np.asarray(scale), f"{name}/zero": np.asarray(zero_point)}
    initializers.update(constants)
    quantized, dequantized = name if is_integer else f"{name}/q", f"{name}/dq"
    quantize = helper.make_node("QuantizeLinear", [name, *constants], [quantized], quantized, **attributes)
    dequantize = helper.make_node("DequantizeLinear", [quantized, *constants], [dequantized], dequantized, **attributes)
    return [dequantize] if is_integer else [quantize, dequantize]


def read_quantization_params(
    model: onnx.ModelProto, qdq_model: onnx.ModelProto, scheme: QuantizationScheme, float_layers: Collection[str] = ()
) -> QuantizationParams:
    """Return the parameters from which `build_qdq_graph` made `qdq_model` out of the FP32 `model`."""
    placement, initializers = plan_qdq_placement(model.graph, float_layers), get_initializers(qdq_model.graph)
    layers = {}
    for node in get_convolutions(model.graph):
        weight, bias, scales = initializers[node.input[1]], initializers[node.input[2]], None
        if scheme.get_weight_max(placement, node.name):
            scales = initializers[f"{node.input[1]}/scale"].reshape(-1, 1, 1, 1)
        layers[node.name] = ConvParameters(weight * scales if weight.dtype == np.int8 else weight, bias, scales)
    offset = _UINT8_OFFSET if scheme == CPU_SCHEME else 0
    quantizers = {
        group: ActivationQuantizer(float(initializers[f"{name}/scale"]), int(initializers[f"{name}/zero"]) - offset)
        for name, group in placement.groups.items()
        if f"{name}/scale" in initializers
    }
    return QuantizationParams(scheme, placement, quantizers, layers)
