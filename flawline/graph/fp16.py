"""FP16 for the body of a graph. Decoding stays in FP32: above 512 px, FP16 coordinates step by half a pixel."""

from __future__ import annotations

import numpy as np
import onnx
from onnx import TensorProto, helper

from flawline.bundle.names import DECODE_PREFIX
from flawline.graph.onnx_utils import (
    OPSET,
    build_model,
    get_body_nodes,
    get_initializers,
    get_output_convolutions,
    replace_inputs,
)

_QDQ_OPSET = 19  # the first in which Q/DQ take FP16


def convert_to_fp16(model: onnx.ModelProto) -> onnx.ModelProto:
    """Return the FP16 version of an FP32 graph, with or without Q/DQ. Its inputs and outputs keep their types."""
    initializers = get_initializers(model.graph)
    body_outputs = {node.output[0] for node in get_body_nodes(model.graph)}
    fp32_names = {node.output[0]: f"{node.output[0]}/fp32" for node in get_output_convolutions(model.graph)}

    def cast_to_fp16(name: str) -> str:
        if name not in initializers or initializers[name].dtype != np.float32:
            return name
        initializers[f"{name}/fp16"] = initializers[name].astype(np.float16)
        return f"{name}/fp16"

    nodes = []
    for node in model.graph.node:
        output = node.output[0]
        if output not in body_outputs:
            nodes.append(replace_inputs(node, (fp32_names.get(name, name) for name in node.input)))
        elif node.op_type == "Cast":
            nodes.append(helper.make_node("Cast", node.input, node.output, node.name, to=TensorProto.FLOAT16))
        elif node.op_type == "Resize":  # its scale factors are FP32 for any input type
            nodes.append(node)
        else:
            nodes.append(replace_inputs(node, map(cast_to_fp16, node.input)))
        if output in fp32_names:
            name = f"{DECODE_PREFIX}{fp32_names[output]}"
            nodes.append(helper.make_node("Cast", [output], [fp32_names[output]], name, to=TensorProto.FLOAT))
    quantized = any(node.op_type == "DequantizeLinear" for node in nodes)
    return build_model(model, nodes, initializers, _QDQ_OPSET if quantized else OPSET)
