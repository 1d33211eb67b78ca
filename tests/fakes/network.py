"""A fake for TensorRT's ONNX parser and the network that it fills."""

from types import SimpleNamespace

import numpy as np
import onnx
from onnx import TensorProto, numpy_helper

from tests.fakes.layers import ApiNetwork, DataType

ONNX_TYPES = {
    TensorProto.FLOAT: DataType.FLOAT,
    TensorProto.FLOAT16: DataType.HALF,
    TensorProto.INT8: DataType.INT8,
    TensorProto.INT32: DataType.INT32,
    TensorProto.INT64: DataType.INT32,
    TensorProto.BOOL: DataType.BOOL,
    TensorProto.UINT8: DataType.UINT8,
}


class ParsedLayer:
    """A layer of a strongly typed API, on which no precision can be set."""

    __slots__ = ("inputs", "is_decode", "name", "num_inputs", "num_outputs", "outputs")

    def __init__(self, name, inputs, outputs, is_decode):
        self.name, self.inputs, self.outputs, self.is_decode = name, inputs, outputs, is_decode
        self.num_inputs, self.num_outputs = len(inputs), len(outputs)

    def get_input(self, index):
        return self.inputs[index]

    def get_output(self, index):
        return self.outputs[index]


class WeaklyTypedLayer(ParsedLayer):
    __slots__ = ("output_types", "precision")

    def __init__(self, *arguments):
        super().__init__(*arguments)
        self.precision, self.output_types = None, [None] * self.num_outputs

    def set_output_type(self, index, dtype):
        self.output_types[index] = dtype


class FakeNetwork(ApiNetwork):
    def __init__(self, gpu, flags):
        self.gpu = gpu
        self.flags, self.layers, self.inputs, self.outputs = flags, [], [], []
        self.model = self.parser = None

    @property
    def num_layers(self):
        return len(self.layers)

    def get_layer(self, index):
        return self.layers[index]

    def get_input(self, index):
        return self.inputs[index]

    def add_onnx_layers(self, model, layer_class):
        """Like the real parser, it adds unnamed layers: for constants, to broadcast them, and after a softmax."""
        self.model, graph = model, onnx.shape_inference.infer_shapes(model).graph
        types = {
            value.name: value.type.tensor_type.elem_type for value in [*graph.input, *graph.value_info, *graph.output]
        }
        constants = {constant.name: constant.data_type for constant in graph.initializer}
        types.update(constants)

        def create_tensor(name, type_source):
            return SimpleNamespace(name=name, dtype=ONNX_TYPES[types[type_source]])

        def add_unnamed_layer(kind, inputs, type_source, is_decode, output=None):
            name = f"(Unnamed Layer* {len(self.layers)}) [{kind}]"
            self.layers.append(
                layer_class(name, inputs, [create_tensor(output or f"{name}_output", type_source)], is_decode)
            )
            return self.layers[-1].outputs[0]

        self.inputs = [create_tensor(value.name, value.name) for value in graph.input]
        self.outputs = [create_tensor(value.name, value.name) for value in graph.output]
        for node in graph.node:
            is_decode = node.name.startswith("decode/")
            inputs = [
                add_unnamed_layer("Shuffle", [add_unnamed_layer("Constant", [], name, is_decode)], name, is_decode)
                if name in constants
                else name and create_tensor(name, name)
                for name in node.input
            ]
            inputs = [tensor or None for tensor in inputs]
            if node.op_type == "Softmax":
                flat = create_tensor(f"{node.name}_flat", node.output[0])
                self.layers.append(layer_class(node.name, inputs, [flat], is_decode))
                add_unnamed_layer("Shuffle", [flat], node.output[0], is_decode, node.output[0])
            else:
                self.layers.append(
                    layer_class(node.name, inputs, [create_tensor(name, name) for name in node.output], is_decode)
                )


class CastingNetwork(FakeNetwork):
    """The network of TensorRT 8.6 and later."""

    def add_cast(self, tensor, dtype):
        layer = self.add_identity(tensor)
        layer.set_output_type(0, dtype)
        return layer


def find_parser_errors(model, max_opset):
    """Yield the reasons for which TensorRT's parser would reject this graph."""
    opset = max(entry.version for entry in model.opset_import if entry.domain in ("", "ai.onnx"))
    if opset > max_opset:
        yield f"opset {opset} is newer than {max_opset}"
    constants = {constant.name: constant for constant in model.graph.initializer}
    uint8_inputs = {value.name for value in model.graph.input if value.type.tensor_type.elem_type == TensorProto.UINT8}
    for node in model.graph.node:
        if uint8_inputs & set(node.input) and node.op_type != "Cast":
            yield f"{node.name}: uint8 must be cast first"
        if node.op_type in ("QuantizeLinear", "DequantizeLinear"):
            scale, zero = (numpy_helper.to_array(constants[name]) if name else None for name in [*node.input, ""][1:3])
            if zero is None or zero.dtype != np.int8 or zero.any() or zero.size != scale.size:
                yield f"{node.name}: the zero point must be int8 zeros, one for each scale"
            if not (scale > 0).all():
                yield f"{node.name}: scales must be positive"
