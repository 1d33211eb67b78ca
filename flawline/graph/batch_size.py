"""Changing the batch size of an exported graph."""

from __future__ import annotations

import numpy as np
import onnx

from flawline.graph.onnx_utils import build_model, get_dims, get_initializers


def set_batch_size(model: onnx.ModelProto, batch_size: int) -> onnx.ModelProto:
    """Return the graph, of any precision, for `batch_size` images. Only its Reshape nodes contain the batch size."""
    if get_dims(model.graph.input[0])[0] == batch_size:
        return model
    initializers = get_initializers(model.graph)
    for node in model.graph.node:
        if node.op_type == "Reshape" and initializers[node.input[1]][0] > 0:  # 0 copies the input's dimension
            initializers[node.input[1]] = np.array([batch_size, *initializers[node.input[1]][1:]], np.int64)
    result = build_model(model, model.graph.node, initializers, model.opset_import[0].version)
    for value in (*result.graph.input, *result.graph.output):
        value.type.tensor_type.shape.dim[0].dim_value = batch_size
    return result
