"""The blocks that each family uses for downsampling, for a backbone stage and for a neck stage."""

from __future__ import annotations

from dataclasses import dataclass

from torch import nn

from flawline.model.architecture import FAMILIES, Architecture
from flawline.model.attention import PSABlock
from flawline.model.blocks import C3, Bottleneck, C2f, Conv, GhostConv, make_separable_conv

_NESTED_REPEAT_COUNT = 2  # bottlenecks in a C3 that is itself a block of a C2f


@dataclass(frozen=True)
class _BottleneckFactory:
    """Each method is a BlockFactory."""

    activation: str
    shortcut: bool
    layer_kind: str = "c2f"  # as Architecture.block

    def make_plain(self, channels: int) -> Bottleneck:
        return Bottleneck(self._make_layer(channels, channels), self._make_layer(channels, channels), self.shortcut)

    def make_narrow(self, channels: int) -> Bottleneck:
        hidden = channels // 2
        return Bottleneck(self._make_layer(channels, hidden), self._make_layer(hidden, channels), self.shortcut)

    def make_pointwise(self, channels: int) -> Bottleneck:
        pointwise = Conv(channels, channels, 1, self.activation)
        return Bottleneck(pointwise, self._make_layer(channels, channels), self.shortcut)

    def make_ghost(self, channels: int) -> Bottleneck:
        hidden = channels // 2
        return Bottleneck(GhostConv(channels, hidden, 1, self.activation), GhostConv(hidden, channels, 1, "none"), True)

    def make_nested(self, channels: int) -> C3:
        return C3(channels, channels, self.activation, self.make_plain, _NESTED_REPEAT_COUNT)

    def make_with_attention(self, channels: int) -> nn.Sequential:
        return nn.Sequential(self.make_narrow(channels), PSABlock(channels, self.activation))

    def _make_layer(self, in_channels: int, out_channels: int) -> nn.Module:
        if self.layer_kind == "ghost":
            return GhostConv(in_channels, out_channels, 3, self.activation, depthwise_kernel_size=3)
        if self.layer_kind == "depthwise":
            return make_separable_conv(in_channels, out_channels, self.activation)
        return Conv(in_channels, out_channels, 3, self.activation)


def make_downsampling_layer(architecture: Architecture, in_channels: int, out_channels: int) -> nn.Module:
    layer_type = GhostConv if architecture.family == "yolov8-ghost" else Conv
    return layer_type(in_channels, out_channels, 3, architecture.activation, stride=2)


def make_backbone_block(architecture: Architecture, level: int) -> nn.Module:
    in_channels, out_channels = architecture.get_channel_count(level), architecture.get_backbone_channel_count(level)
    factory = _BottleneckFactory(architecture.activation, shortcut=True)
    repeat_count = architecture.get_repeat_count(FAMILIES[architecture.family].backbone_repeats[level - 2])
    if not architecture.is_yolo11_style:
        return _make_csp_block(architecture, in_channels, out_channels, factory, repeat_count)
    hidden_channels = max(4, architecture.get_channel_count(level + 1) // 4) if level < 4 else out_channels // 2
    make_block = factory.make_nested if architecture.nested_blocks or level >= 4 else factory.make_narrow
    return C2f(in_channels, out_channels, hidden_channels, architecture.activation, make_block, repeat_count)


def make_neck_block(architecture: Architecture, in_channels: int, level: int) -> nn.Module:
    out_channels = architecture.get_channel_count(level)
    factory = _BottleneckFactory(architecture.activation, architecture.is_yolo11_style, architecture.block)
    repeat_count = architecture.get_repeat_count(FAMILIES[architecture.family].neck_repeats)
    if not architecture.is_yolo11_style:
        return _make_csp_block(architecture, in_channels, out_channels, factory, repeat_count)
    is_yolo26 = architecture.family == "yolo26"
    if is_yolo26 and level == 5:
        return C2f(in_channels, out_channels, out_channels // 2, factory.activation, factory.make_with_attention, 1)
    make_block = factory.make_nested if architecture.nested_blocks or is_yolo26 or level == 5 else factory.make_narrow
    return C2f(in_channels, out_channels, out_channels // 2, factory.activation, make_block, repeat_count)


def _make_csp_block(
    architecture: Architecture, in_channels: int, out_channels: int, factory: _BottleneckFactory, repeat_count: int
) -> nn.Module:
    """The families before YOLO11 use one kind of block in every stage."""
    if architecture.family == "yolov8":
        return C2f(in_channels, out_channels, out_channels // 2, factory.activation, factory.make_plain, repeat_count)
    make_block = factory.make_pointwise if architecture.family == "yolov5u" else factory.make_ghost
    return C3(in_channels, out_channels, factory.activation, make_block, repeat_count)
