"""The layers of backbone, neck and head. Each defines its convolutions in execution order, which export relies on."""

from __future__ import annotations

from typing import Callable

import torch
from torch import Tensor, nn

ACTIVATIONS = {"silu": nn.SiLU, "relu": nn.ReLU, "none": nn.Identity}

BlockFactory = Callable[[int], nn.Module]  # from a channel count to a block that preserves it


class Conv(nn.Module):
    """Convolution, BatchNorm, activation."""

    def __init__(
        self, in_channels: int, out_channels: int, kernel_size: int, activation: str, stride: int = 1, groups: int = 1
    ) -> None:
        super().__init__()
        padding = (kernel_size - 1) // 2
        self.conv = nn.Conv2d(in_channels, out_channels, kernel_size, stride, padding, groups=groups, bias=False)
        self.bn = nn.BatchNorm2d(out_channels, eps=1e-3, momentum=0.03)
        self.activation = ACTIVATIONS[activation](inplace=True)

    def forward(self, x: Tensor) -> Tensor:
        return self.activation(self.bn(self.conv(x)))


class GhostConv(nn.Module):
    """Half of the channels come from a dense convolution, and half from a depthwise one over those (GhostNet)."""

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: int,
        activation: str,
        stride: int = 1,
        depthwise_kernel_size: int = 5,
    ) -> None:
        super().__init__()
        half_channels = out_channels // 2
        self.primary = Conv(in_channels, half_channels, kernel_size, activation, stride)
        self.cheap = Conv(half_channels, half_channels, depthwise_kernel_size, activation, groups=half_channels)

    def forward(self, x: Tensor) -> Tensor:
        primary = self.primary(x)
        return torch.cat([primary, self.cheap(primary)], 1)


def make_separable_conv(in_channels: int, out_channels: int, activation: str) -> nn.Sequential:
    """Return a depthwise 3x3 and a pointwise convolution."""
    depthwise = Conv(in_channels, in_channels, 3, activation, groups=in_channels)
    return nn.Sequential(depthwise, Conv(in_channels, out_channels, 1, activation))


class Bottleneck(nn.Module):
    """Two layers, with a residual connection if `shortcut`."""

    def __init__(self, first: nn.Module, second: nn.Module, shortcut: bool) -> None:
        super().__init__()
        self.first, self.second, self.shortcut = first, second, shortcut

    def forward(self, x: Tensor) -> Tensor:
        y = self.second(self.first(x))
        return x + y if self.shortcut else y


class C2f(nn.Module):
    """A CSP block that concatenates its bypass, the input of its chain of blocks, and every block's output.

    `bypass` and `enter` equal one convolution and a Split, and leave no Split in the exported graph.
    """

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        hidden_channels: int,
        activation: str,
        make_block: BlockFactory,
        repeat_count: int,
    ) -> None:
        super().__init__()
        self.bypass = Conv(in_channels, hidden_channels, 1, activation)
        self.enter = Conv(in_channels, hidden_channels, 1, activation)
        self.chain = nn.ModuleList(make_block(hidden_channels) for _ in range(repeat_count))
        self.merge = Conv((2 + repeat_count) * hidden_channels, out_channels, 1, activation)

    def forward(self, x: Tensor) -> Tensor:
        branches = [self.bypass(x), self.enter(x)]
        for block in self.chain:
            branches.append(block(branches[-1]))
        return self.merge(torch.cat(branches, 1))


class C3(nn.Module):
    """A CSP block that concatenates its bypass and the last output of its chain of blocks."""

    def __init__(
        self, in_channels: int, out_channels: int, activation: str, make_block: BlockFactory, repeat_count: int
    ) -> None:
        super().__init__()
        hidden_channels = out_channels // 2
        self.bypass = Conv(in_channels, hidden_channels, 1, activation)
        self.enter = Conv(in_channels, hidden_channels, 1, activation)
        self.chain = nn.Sequential(*(make_block(hidden_channels) for _ in range(repeat_count)))
        self.merge = Conv(2 * hidden_channels, out_channels, 1, activation)

    def forward(self, x: Tensor) -> Tensor:
        return self.merge(torch.cat([self.bypass(x), self.chain(self.enter(x))], 1))


class SPPF(nn.Module):
    """Spatial pyramid pooling: three chained max-pools enlarge the receptive field."""

    def __init__(self, channels: int, activation: str, linear: bool, shortcut: bool = False) -> None:
        super().__init__()
        self.enter = Conv(channels, channels // 2, 1, "none" if linear else activation)
        self.pool = nn.MaxPool2d(5, 1, 2)
        self.merge = Conv(channels * 2, channels, 1, activation)
        self.shortcut = shortcut

    def forward(self, x: Tensor) -> Tensor:
        branches = [self.enter(x)]
        for _ in range(3):
            branches.append(self.pool(branches[-1]))
        y = self.merge(torch.cat(branches, 1))
        return x + y if self.shortcut else y
