"""An exported graph as a trainable PyTorch module. It interprets the graph, so its Q/DQ placement is the graph's."""

from __future__ import annotations

from dataclasses import replace
from typing import Any, Callable, Sequence

import onnx
import torch
from torch import Tensor, nn
from torch.nn import functional

from flawline.bundle.names import INPUT_TENSOR
from flawline.graph.onnx_utils import get_attributes, get_body_nodes, get_initializers, get_output_convolutions
from flawline.graph.quantization import (
    INT8_MAX,
    INT8_MIN,
    ConvParameters,
    QuantizationParams,
    compute_weight_scales,
    read_conv_parameters,
    round_scale,
)
from flawline.model.decoder import HeadOutput, decode_head_output

Attributes = dict[str, Any]

# Each takes a node's attributes and inputs. The graph's batch size is 1, and a Reshape's first dimension is the batch.
_OPERATORS: dict[str, Callable[..., Tensor | Sequence[Tensor]]] = {
    "Cast": lambda attributes, x: x.float(),
    "Transpose": lambda attributes, x: x.permute(attributes["perm"]),
    "Sigmoid": lambda attributes, x: x.sigmoid(),
    "Relu": lambda attributes, x: x.relu(),
    "Softmax": lambda attributes, x: x.softmax(attributes.get("axis", -1)),
    "Mul": lambda attributes, x, y: x * y,
    "Add": lambda attributes, x, y: x + y,
    "MatMul": lambda attributes, x, y: x @ y,
    "Concat": lambda attributes, *inputs: torch.cat(inputs, attributes["axis"]),
    "Split": lambda attributes, x, sizes: x.split(sizes.tolist(), attributes["axis"]),
    "Reshape": lambda attributes, x, shape: x.reshape(
        [size if size and axis else x.shape[axis] for axis, size in enumerate(shape.tolist())]
    ),
    "MaxPool": lambda attributes, x: functional.max_pool2d(
        x, attributes["kernel_shape"], attributes["strides"], attributes["pads"][:2]
    ),
    "Resize": lambda attributes, x, *constants: functional.interpolate(
        x, scale_factor=2, mode="nearest" if attributes["mode"] == b"nearest" else "bilinear"
    ),
}


def _round_straight_through(values: Tensor, minimum: int, maximum: int) -> Tensor:
    """Clamp and round to integers. The gradient passes through the rounding unchanged."""
    values = values.clamp(minimum, maximum)
    return values + (values.round() - values).detach()


class _Convolution(nn.Module):
    """Weights are learned in units of their quantization step, so that one learning rate suits every layer."""

    weight_scales: Tensor

    def __init__(self, layer: ConvParameters, weight_max: int | None) -> None:
        super().__init__()
        self._scales, self._weight_max = layer.scales, weight_max
        scales = compute_weight_scales(layer.weight, INT8_MAX) if layer.scales is None else layer.scales
        self.register_buffer("weight_scales", torch.tensor(scales))
        self.scaled_weight = nn.Parameter(torch.tensor(layer.weight) / self.weight_scales)
        self.bias = nn.Parameter(torch.tensor(layer.bias))

    def compute_weight(self) -> Tensor:
        if self._weight_max is None:
            return self.scaled_weight * self.weight_scales
        return _round_straight_through(self.scaled_weight, -self._weight_max, self._weight_max) * self.weight_scales

    def forward(self, attributes: Attributes, x: Tensor) -> Tensor:
        stride, padding = attributes["strides"], attributes["pads"][:2]
        return functional.conv2d(x, self.compute_weight(), self.bias, stride, padding, groups=attributes["group"])

    def export_parameters(self) -> ConvParameters:
        weight, bias = (tensor.detach().cpu().numpy().copy() for tensor in (self.compute_weight(), self.bias))
        return ConvParameters(weight, bias, self._scales)


class FakeQuantModel(nn.Module):
    """The FP32 graph, or with `params` its fake-quantized version. It takes images of `get_crop_size(model)`."""

    def __init__(self, model: onnx.ModelProto, params: QuantizationParams | None = None) -> None:
        super().__init__()
        self._params = params
        self._nodes = [(node, get_attributes(node)) for node in get_body_nodes(model.graph)]
        self._output_names = [node.output[0] for node in get_output_convolutions(model.graph)]  # box, classes by level
        self._has_signed_distances = not any(node.op_type == "Abs" for node in model.graph.node)  # unused with DFL
        operands = {name for node, _ in self._nodes if node.op_type != "Conv" for name in node.input}
        self._constants = {
            name: torch.tensor(x) for name, x in get_initializers(model.graph).items() if name in operands
        }
        self.convolutions = {
            name: _Convolution(layer, params.scheme.get_weight_max(params.placement, name) if params else None)
            for name, layer in (params.layers if params else read_conv_parameters(model)).items()
        }
        self._registered_modules = nn.ModuleList(self.convolutions.values())  # a ModuleDict key cannot contain "."
        quantizers = params.quantizers if params else {}
        self._group_indices = {group: index for index, group in enumerate(quantizers)}
        self.log_scales = nn.Parameter(torch.tensor([quantizer.scale for quantizer in quantizers.values()]).log())

    def forward(self, images: Tensor) -> tuple[Tensor, Tensor]:
        """Return boxes and scores for (B, H, W, 3) uint8 images."""
        tensors = {INPUT_TENSOR: images, **{name: x.to(images.device) for name, x in self._constants.items()}}
        quantized_tensors = {}

        def read_input(node: onnx.NodeProto, name: str) -> Tensor:
            if self._params is None or (node.name, name) not in self._params.placement.edges:
                return tensors[name]
            if name not in quantized_tensors:
                group = self._params.placement.groups[name]
                scale = self.log_scales[self._group_indices[group]].exp()
                zero_point = self._params.quantizers[group].zero_point
                rounded = _round_straight_through(tensors[name] / scale, INT8_MIN - zero_point, INT8_MAX - zero_point)
                quantized_tensors[name] = rounded * scale
            return quantized_tensors[name]

        for node, attributes in self._nodes:
            operator = self.convolutions[node.name] if node.op_type == "Conv" else _OPERATORS[node.op_type]
            outputs = operator(attributes, *(read_input(node, name) for name in node.input if name in tensors))
            tensors.update(zip(node.output, [outputs] if isinstance(outputs, Tensor) else outputs))
        logits = [tensors[name] for name in self._output_names]
        levels = list(zip(logits[::2], logits[1::2]))
        strides = [images.shape[1] // box_logits.shape[2] for box_logits, _ in levels]
        return decode_head_output(HeadOutput.from_levels(levels, strides, self._has_signed_distances))

    def export_params(self) -> QuantizationParams:
        """Return the current weights and scales."""
        assert self._params is not None
        scales = round_scale(self.log_scales.detach().exp().cpu().numpy()).tolist()
        quantizers = {
            group: quantizer._replace(scale=scale)
            for (group, quantizer), scale in zip(self._params.quantizers.items(), scales)
        }
        layers = {name: layer.export_parameters() for name, layer in self.convolutions.items()}
        return replace(self._params, quantizers=quantizers, layers=layers)
