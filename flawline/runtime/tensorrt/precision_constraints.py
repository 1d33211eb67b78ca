"""Constraining box decoding to FP32 on weakly typed builders. From 512 up, FP16's resolution is half a pixel."""

from __future__ import annotations

from typing import Any

from flawline.bundle.names import DECODE_PREFIX


def _get_input_names(layer: Any) -> set[str]:
    tensors = (layer.get_input(index) for index in range(layer.num_inputs))
    return {tensor.name for tensor in tensors if tensor is not None}  # optional inputs are None


def _get_outputs(layer: Any) -> list[Any]:
    return [layer.get_output(index) for index in range(layer.num_outputs)]


def find_decode_layers(network: Any, float32: Any) -> list[Any]:
    """Return the float layers of a parsed network's decoding, with the constants that they read.

    The parser adds unnamed layers, so names only identify where decoding starts. Layers are in topological order.
    """
    layers = [network.get_layer(index) for index in range(network.num_layers)]
    input_dependent = {network.get_input(0).name}
    decode_tensors: set[str] = set()
    for layer in layers:
        inputs, outputs = _get_input_names(layer), {tensor.name for tensor in _get_outputs(layer)}
        if inputs & input_dependent:
            input_dependent |= outputs
            if layer.name.startswith(DECODE_PREFIX) or inputs & decode_tensors:
                decode_tensors |= outputs
    decode_layers = []
    for layer in reversed(layers):
        tensors = _get_outputs(layer)
        is_float = all(tensor.dtype == float32 for tensor in tensors)  # constraining an integer layer fails the build
        if is_float and any(tensor.name in decode_tensors for tensor in tensors):
            decode_layers.append(layer)
            decode_tensors |= _get_input_names(layer) - input_dependent
    return decode_layers[::-1]


def constrain_decode_precision(network: Any, float32: Any) -> bool:
    """Return False if the network has no decoding layers."""
    layers = find_decode_layers(network, float32)
    for layer in layers:
        layer.precision = float32
        for index in range(layer.num_outputs):
            layer.set_output_type(index, float32)
    return bool(layers)
