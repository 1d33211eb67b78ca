"""Position-sensitive self-attention (PSA), as described for YOLOv10 (Wang et al., 2024)."""

from __future__ import annotations

import torch
from torch import Tensor, nn

from flawline.model.blocks import C3, Bottleneck, Conv

_HEAD_CHANNELS = 64


class Attention(nn.Module):
    """Multi-head self-attention over all positions, plus a depthwise convolution of the values as position encoding.

    Queries, keys and values have separate convolutions, so each gets its own INT8 scales and no Split is exported.
    """

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.head_count = max(n for n in range(1, max(1, channels // _HEAD_CHANNELS) + 1) if channels % n == 0)
        self.key_channels = max(1, channels // self.head_count // 2)  # per head
        self.query = Conv(channels, self.head_count * self.key_channels, 1, "none")
        self.key = Conv(channels, self.head_count * self.key_channels, 1, "none")
        self.value = Conv(channels, channels, 1, "none")
        self.position = Conv(channels, channels, 3, "none", groups=channels)
        self.project = Conv(channels, channels, 1, "none")

    def forward(self, x: Tensor) -> Tensor:
        batch_size, _, height, width = x.shape
        head_shape = (batch_size, self.head_count, -1, height * width)
        # Scaling the queries instead of the logits keeps the product within FP16's range.
        queries = (self.query(x) * self.key_channels**-0.5).reshape(head_shape).transpose(2, 3)
        weights = torch.matmul(queries, self.key(x).reshape(head_shape)).softmax(3)
        values = self.value(x)
        attended = torch.matmul(weights, values.reshape(head_shape).transpose(2, 3))
        return self.project(attended.transpose(2, 3).reshape(values.shape) + self.position(values))

    def count_matmul_macs(self, position_count: int) -> int:
        return position_count**2 * (self.query.conv.out_channels + self.value.conv.out_channels)


class PSABlock(nn.Module):
    """Attention and a feed-forward network, each with a residual connection."""

    def __init__(self, channels: int, activation: str) -> None:
        super().__init__()
        self.attention = Attention(channels)
        expand, contract = Conv(channels, 2 * channels, 1, activation), Conv(2 * channels, channels, 1, "none")
        self.feed_forward = Bottleneck(expand, contract, shortcut=True)

    def forward(self, x: Tensor) -> Tensor:
        return self.feed_forward(x + self.attention(x))


class C2PSA(C3):
    """A CSP block whose chain is made of PSA blocks."""

    def __init__(self, channels: int, activation: str, repeat_count: int) -> None:
        super().__init__(channels, channels, activation, lambda hidden: PSABlock(hidden, activation), repeat_count)
