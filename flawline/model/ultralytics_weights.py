"""Copying the weights of pickled Ultralytics modules into flawline's. Types and geometry are checked."""

from __future__ import annotations

import math
from typing import Any, Sequence

import torch
from torch import Tensor, nn

from flawline.model.attention import C2PSA, Attention, PSABlock
from flawline.model.blocks import C3, SPPF, Bottleneck, C2f, Conv, GhostConv
from flawline.model.network import Network
from flawline.model.safe_unpickler import PickleStub

_LUMA_WEIGHTS = (0.299, 0.587, 0.114)  # of red, green and blue
# The Ultralytics classes that compute the same function as each flawline module. None is a Concat, which has no module.
_SOURCE_KINDS: dict[type, tuple[str, ...]] = {
    type(None): ("Concat",),
    nn.Conv2d: ("Conv2d",),
    nn.Sequential: ("Sequential",),
    nn.Upsample: ("Upsample",),
    Attention: ("Attention",),
    Bottleneck: ("Bottleneck", "GhostBottleneck"),
    C2f: ("C2f", "C3k2"),
    C2PSA: ("C2PSA",),
    C3: ("C3", "C3k", "C3Ghost"),
    Conv: ("Conv", "DWConv"),
    GhostConv: ("GhostConv",),
    PSABlock: ("PSABlock",),
    SPPF: ("SPPF",),
}


class UnsupportedModelError(Exception):
    """The checkpoint is intact, but its network is not one that an Architecture describes."""


def get_parameter(module: PickleStub, name: str) -> Tensor:
    """Return a parameter or a buffer, in float32."""
    return {**module.fields["_buffers"], **module.fields["_parameters"]}[name].float()


def copy_head(network: Network, source: PickleStub) -> None:
    """Copy the one-to-many head, which Ultralytics uses by default, or the one-to-one head if only that was saved."""
    prefix = "" if source.find_child("cv2") is not None else "one2one_"
    architecture = network.architecture
    _require_supported(architecture.reg_max > 1 or architecture.has_signed_distances, "it has no DFL")
    for index, head in enumerate(network.head.values()):
        copy_module(head.get_submodule("box"), source.get_child(f"{prefix}cv2", str(index)))
        copy_module(head.get_submodule("classes"), source.get_child(f"{prefix}cv3", str(index)))


def copy_module(destination: Any, source: PickleStub) -> None:
    """Copy `source` and its submodules. Raises UnsupportedModelError if it computes another function."""
    _require_kind(destination, source)
    if isinstance(destination, Conv):
        _copy_conv(destination, source)
    elif isinstance(destination, nn.Conv2d):
        _require_shape(destination.weight, get_parameter(source, "weight"))
        destination.load_state_dict({name: get_parameter(source, name) for name in ("weight", "bias")})
    elif isinstance(destination, nn.Sequential):
        _copy_sequence(destination, source.children)
    elif isinstance(destination, (C2f, C3)):
        _copy_csp_block(destination, source)
    elif isinstance(destination, Bottleneck):
        _copy_bottleneck(destination, source)
    elif isinstance(destination, GhostConv):
        _copy_children(destination, source, primary="cv1", cheap="cv2")
    elif isinstance(destination, SPPF):
        pooling = (source.get_child("m").fields["kernel_size"], source.fields.get("n", 3))
        _require_supported(
            pooling == (5, 3) and bool(source.fields.get("add")) == destination.shortcut, "its pooling differs"
        )
        _copy_children(destination, source, enter="cv1", merge="cv2")
    elif isinstance(destination, PSABlock):
        _require_supported(source.fields["add"], "it has no shortcut")
        copy_module(destination.attention, source.get_child("attn"))
        _copy_sequence(list(destination.feed_forward.children()), source.get_child("ffn").children)
    elif isinstance(destination, Attention):
        _copy_attention(destination, source)
    elif isinstance(destination, nn.Upsample):
        is_same = all(source.fields[name] == getattr(destination, name) for name in ("mode", "scale_factor"))
        _require_supported(is_same and not source.fields["align_corners"], "its interpolation differs")


def _copy_children(destination: nn.Module, source: PickleStub, **source_names: str) -> None:
    for name, source_name in source_names.items():
        copy_module(destination.get_submodule(name), source.get_child(source_name))


def _copy_sequence(destinations: Any, sources: Sequence[PickleStub]) -> None:
    _require_supported(
        len(sources) == len(destinations), f"it has {len(sources)} blocks instead of {len(destinations)}"
    )
    for destination, source in zip(destinations, sources):
        copy_module(destination, source)


def _copy_csp_block(destination: C2f | C3, source: PickleStub) -> None:
    _copy_sequence(destination.chain, source.get_child("m").children)
    hidden_channels = destination.bypass.conv.out_channels
    if isinstance(destination, (C2f, C2PSA)):  # one convolution gives both branches
        _copy_conv(destination.bypass, source.get_child("cv1"), slice(hidden_channels))
        _copy_conv(destination.enter, source.get_child("cv1"), slice(hidden_channels, None))
        _copy_children(destination, source, merge="cv2")
    else:
        _copy_children(destination, source, enter="cv1", bypass="cv2", merge="cv3")
        weight = destination.merge.conv.weight
        weight.copy_(weight.roll(hidden_channels, 1))  # the source concatenates the bypass last


def _copy_bottleneck(destination: Bottleneck, source: PickleStub) -> None:
    if source.kind == "GhostBottleneck":
        _require_supported(
            destination.shortcut and source.get_child("shortcut").kind == "Identity", "its shortcut differs"
        )
        layers = [layer for layer in source.get_child("conv").children if layer.kind != "Identity"]
        _copy_sequence(list(destination.children()), layers)
    else:
        _require_supported(bool(source.fields["add"]) == destination.shortcut, "its shortcut differs")
        _copy_children(destination, source, first="cv1", second="cv2")


def _copy_attention(destination: Attention, source: PickleStub) -> None:
    """The channels of the source's `qkv` are grouped by head, and each head has its queries, keys and values."""
    head_count, key_channels, qkv = destination.head_count, destination.key_channels, source.get_child("qkv")
    has_same_heads = (source.fields["num_heads"], source.fields["key_dim"]) == (head_count, key_channels)
    _require_supported(
        has_same_heads and math.isclose(source.fields["scale"], key_channels**-0.5), "its attention heads differ"
    )
    indices = torch.arange(len(get_parameter(qkv.get_child("conv"), "weight"))).view(head_count, -1)
    convolutions = (destination.query, destination.key, destination.value)
    for convolution, channel_indices in zip(convolutions, indices.tensor_split([key_channels, 2 * key_channels], 1)):
        _copy_conv(convolution, qkv, channel_indices.flatten())
    _copy_children(destination, source, position="pe", project="proj")


def _copy_conv(destination: Conv, source: PickleStub, channels: slice | Tensor = slice(None)) -> None:
    """Copy the output `channels` of `source`."""
    _require_kind(destination, source)
    convolution, batch_norm = source.get_child("conv"), source.find_child("bn")
    actual, expected = source.get_child("act").kind, type(destination.activation).__name__
    _require_supported(actual == expected, f"it has the activation {actual} instead of {expected}")
    for name in ("stride", "padding", "dilation"):
        _require_supported(
            tuple(convolution.fields[name]) == getattr(destination.conv, name), f"a convolution's {name} differs"
        )
    weight = get_parameter(convolution, "weight")[channels]
    if weight.shape[1] == 1 and destination.conv.weight.shape[1] == 3:  # a stem for grayscale input
        weight = weight * torch.tensor(_LUMA_WEIGHTS).view(1, 3, 1, 1)
    _require_shape(destination.conv.weight, weight)
    destination.conv.weight.copy_(weight)
    state = destination.bn.state_dict()
    if batch_norm is None:  # saved with BatchNorm folded into the convolution
        state["bias"] = get_parameter(convolution, "bias")[channels]
        state["running_var"] = state["running_var"] - destination.bn.eps
    else:
        state.update({name: get_parameter(batch_norm, name)[channels] for name in state if state[name].ndim})
        state["running_var"] = state["running_var"] + (batch_norm.fields["eps"] - destination.bn.eps)
    destination.bn.load_state_dict(state)


def _require_kind(destination: nn.Module | None, source: PickleStub) -> None:
    kinds = _SOURCE_KINDS[type(destination)]
    _require_supported(source.kind in kinds, f"it has a {source.kind} instead of a {' or '.join(kinds)}")


def _require_shape(expected: Tensor, actual: Tensor) -> None:
    _require_supported(
        actual.shape == expected.shape, f"a weight has shape {list(actual.shape)}, not {list(expected.shape)}"
    )


def _require_supported(condition: bool, reason: str) -> None:
    if not condition:
        raise UnsupportedModelError(reason)
