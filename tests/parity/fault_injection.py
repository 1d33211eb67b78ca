"""Faults injected into a bundle's graphs, with the hashes updated so that only the gate can detect them."""

import numpy as np
import onnx
from onnx import helper, numpy_helper

from tests.fakes.tiny_bundle import open_writer


def inject_fault(directory, precision, fault):
    bundle = open_writer(directory)
    for name in [name for name, _ in bundle.manifest.get_file_hashes(precision) if name.endswith(".onnx")]:
        model = onnx.load(bundle.get_path(name))
        fault(model.graph)
        bundle.add_file(name, model.SerializeToString())
    bundle.save_manifest()


def _edit_initializers(graph, matches_name, transform):
    tensors = [tensor for tensor in graph.initializer if matches_name(tensor.name.removesuffix("/fp16"))]
    assert tensors
    for tensor in tensors:
        values = numpy_helper.to_array(tensor)
        tensor.CopyFrom(numpy_helper.from_array(np.asarray(transform(values), values.dtype), tensor.name))


def _append_node(output, operator, operand, **attributes):
    def apply_fault(graph):
        next(node for node in graph.node if node.output[0] == output).output[0] = "original"
        graph.initializer.append(numpy_helper.from_array(operand, "operand"))
        graph.node.append(helper.make_node(operator, ["original", "operand"], [output], "decode/fault", **attributes))

    return apply_fault


def swap_channels(graph):
    _edit_initializers(graph, lambda name: name == "backbone.stem.weight", lambda weight: weight[:, ::-1])


def double_stride(stride):
    def apply_fault(graph):
        strides = [node for node in graph.node if node.op_type == "Mul"][-1].input[1]
        _edit_initializers(
            graph, lambda name: name == strides, lambda row: np.where(np.abs(row) == stride, row * 2, row)
        )

    return apply_fault


def shuffle_weights(layer):
    def shuffle_array(weight):
        return np.random.default_rng(0).permutation(weight.reshape(-1)).reshape(weight.shape)

    return lambda graph: _edit_initializers(graph, lambda name: name == f"{layer}.weight", shuffle_array)


def multiply_activation_scales(factor):
    return lambda graph: _edit_initializers(graph, lambda name: name.endswith(":0/scale"), lambda scale: scale * factor)


def shift_boxes(pixels):
    return _append_node("boxes", "Add", np.array([pixels, 0, pixels, 0], np.float32))


def reorder_classes(order):
    return _append_node("scores", "Gather", np.array(order), axis=2)


def scale_scores(factors):
    return _append_node("scores", "Mul", np.array(factors, np.float32))
