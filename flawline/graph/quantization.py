"""The INT8 arithmetic of TensorRT and of the CPU backends, and the parameters of a quantized model."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal, NamedTuple

import numpy as np
import onnx

from flawline.graph.onnx_utils import get_convolutions, get_initializers
from flawline.graph.qdq_placement import QdqPlacement

INT8_MIN, INT8_MAX = -128, 127
_MIN_SCALE = 2.0**-20  # TensorRT requires scales above 0, also for a channel of zeros


class QuantizationScheme(NamedTuple):
    """The integer ranges that one kind of hardware computes without saturation."""

    name: Literal["tensorrt", "cpu"]
    weight_max: int  # weights are symmetric, with one scale for each output channel
    symmetric_activations: bool
    quantizes_stem: bool  # the first convolution reads uint8 pixels, so only its weights need rounding

    def get_weight_max(self, placement: QdqPlacement, layer_name: str) -> int | None:
        """Return the largest quantized weight of a convolution, or None if its weights stay in float."""
        is_quantized = layer_name in placement.layers or (self.quantizes_stem and layer_name == placement.stem)
        return self.weight_max if is_quantized else None


TENSORRT_SCHEME = QuantizationScheme("tensorrt", INT8_MAX, symmetric_activations=True, quantizes_stem=False)
# x86 without VNNI adds pairs of uint8 x int8 products in int16 (VPMADDUBSW), and 2 * 255 * 64 still fits. A zero point
# gives ReLU and SiLU outputs twice the resolution, which outweighs the lost weight bit.
CPU_SCHEME = QuantizationScheme("cpu", 64, symmetric_activations=False, quantizes_stem=True)


def round_scale(scale: np.ndarray | float) -> np.ndarray:
    """Round a scale to a positive FP16 value, so that the FP16 and FP32 graphs hold the same number."""
    return np.maximum(scale, _MIN_SCALE).astype(np.float16).astype(np.float32)


def compute_weight_scales(weight: np.ndarray, weight_max: int) -> np.ndarray:
    """Return one scale for each output channel, shaped to broadcast over `weight`."""
    return round_scale(np.abs(weight).max(axis=tuple(range(1, weight.ndim)), keepdims=True) / weight_max)


def fake_quantize_weight(weight: np.ndarray, scales: np.ndarray, weight_max: int) -> np.ndarray:
    """Round `weight` to the nearest multiple of `scales` within +-`weight_max`."""
    return np.clip(np.rint(weight / scales), -weight_max, weight_max) * scales


class ActivationQuantizer(NamedTuple):
    """A tensor is stored as clip(round(value / scale) + zero_point, -128, 127)."""

    scale: float
    zero_point: int = 0

    def fake_quantize(self, values: np.ndarray) -> np.ndarray:
        low, high = INT8_MIN - self.zero_point, INT8_MAX - self.zero_point
        return np.clip(np.rint(values / self.scale), low, high) * self.scale


@dataclass(frozen=True)
class ConvParameters:
    """The parameters of a convolution. With `scales`, each weight is an integer multiple of its channel's scale."""

    weight: np.ndarray
    bias: np.ndarray
    scales: np.ndarray | None = None

    def round_to_nearest(self, weight_max: int | None) -> ConvParameters:
        """Quantize each weight independently. With None, the weights stay in float."""
        if weight_max is None:
            return self
        scales = compute_weight_scales(self.weight, weight_max)
        return ConvParameters(fake_quantize_weight(self.weight, scales, weight_max), self.bias, scales)


@dataclass(frozen=True)
class QuantizationParams:
    """Everything that turns an FP32 graph into the INT8 graph of one scheme."""

    scheme: QuantizationScheme
    placement: QdqPlacement
    quantizers: dict[str, ActivationQuantizer]  # by scale group
    layers: dict[str, ConvParameters]  # every convolution, by name

    @classmethod
    def from_constant_scale(
        cls, model: onnx.ModelProto, scheme: QuantizationScheme, placement: QdqPlacement, scale: float
    ) -> QuantizationParams:
        """Return uncalibrated parameters, for timing a graph: nearest rounding and one activation scale."""
        layers = {
            name: layer.round_to_nearest(scheme.get_weight_max(placement, name))
            for name, layer in read_conv_parameters(model).items()
        }
        return cls(scheme, placement, dict.fromkeys(placement.groups.values(), ActivationQuantizer(scale)), layers)


class Int8Model(NamedTuple):
    """One FP32 model, quantized once for each scheme."""

    tensorrt: QuantizationParams
    cpu: QuantizationParams


def read_conv_parameters(model: onnx.ModelProto) -> dict[str, ConvParameters]:
    """Return the weight and bias of each convolution of a float graph, by name."""
    initializers = get_initializers(model.graph)
    return {
        node.name: ConvParameters(initializers[node.input[1]], initializers[node.input[2]])
        for node in get_convolutions(model.graph)
    }
