"""DFL's expectation in the form that CPU libraries run fastest."""

from __future__ import annotations

import numpy as np
import onnx
from onnx import helper

from flawline.bundle.names import DECODE_PREFIX
from flawline.graph.onnx_utils import build_model, get_initializers

_MAX_LOGIT = 75  # keeps the sums finite in FP32; trained logits stay under a third of this


def replace_dfl_softmax(model: onnx.ModelProto) -> onnx.ModelProto:
    """Compute the expectation as sum(bin * exp) / sum(exp), which is two small matrix products.

    Softmax, Mul and ReduceSum over a few bins vectorize badly, and take a twentieth of an INT8 frame's latency.
    """
    nodes, initializers = list(model.graph.node), get_initializers(model.graph)
    decode_nodes = (node for node in nodes if node.name.startswith(DECODE_PREFIX))  # attention has a Softmax too
    softmax = next((node for node in decode_nodes if node.op_type == "Softmax"), None)
    if softmax is None:  # distances are regressed directly
        return model
    multiply = next(node for node in nodes if softmax.output[0] in node.input)
    reduce_sum = next(node for node in nodes if multiply.output[0] in node.input)
    bins = initializers[multiply.input[1]].reshape(-1, 1)
    identity = np.eye(4, dtype=np.float32)
    initializers.update(
        dfl_shape=np.array([0, 0, -1]),
        dfl_low=np.array(-_MAX_LOGIT, np.float32),
        dfl_high=np.array(_MAX_LOGIT, np.float32),
        dfl_bins=np.kron(identity, bins),
        dfl_ones=np.kron(identity, np.ones_like(bins)),
    )
    operations = [
        ("Reshape", [softmax.input[0], "dfl_shape"], "dfl_logits"),
        ("Clip", ["dfl_logits", "dfl_low", "dfl_high"], "dfl_clipped"),
        ("Exp", ["dfl_clipped"], "dfl_weights"),
        ("MatMul", ["dfl_weights", "dfl_bins"], "dfl_moment"),
        ("MatMul", ["dfl_weights", "dfl_ones"], "dfl_mass"),
        ("Div", ["dfl_moment", "dfl_mass"], reduce_sum.output[0]),
    ]
    index = nodes.index(reduce_sum)
    nodes[index : index + 1] = [
        helper.make_node(op, inputs, [output], DECODE_PREFIX + output) for op, inputs, output in operations
    ]
    return build_model(model, [node for node in nodes if node not in (softmax, multiply)], initializers)
