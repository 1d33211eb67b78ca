"""The anchor-free head: raw box and class logits for one level."""

from __future__ import annotations

import math

import torch
from torch import Tensor, nn

from flawline.model.architecture import Architecture
from flawline.model.blocks import Conv, make_separable_conv

_STEM_WIDTH = 128
_PRIOR_SCORE = 0.002  # the initial class score; low, so that the background does not dominate the first steps
_BIN_DECAY = 0.4  # initial distances are about 2 strides; uniform bins would give 7.5, more than most defects


class Head(nn.Module):
    def __init__(self, architecture: Architecture, level: int) -> None:
        super().__init__()
        activation, in_channels = architecture.activation, architecture.get_channel_count(level)
        finest_channels = architecture.get_channel_count(architecture.levels[0])
        box_width = min(architecture.head_width, max(16, finest_channels // 4, 4 * architecture.reg_max))
        class_width = min(architecture.head_width, max(finest_channels, min(architecture.class_count, 100)))

        def make_tower(in_channels: int, width: int, separable: bool = False) -> list[nn.Module]:
            if separable:
                return [make_separable_conv(channels, width, activation) for channels in (in_channels, width)]
            return [Conv(channels, width, 3, activation) for channels in (in_channels, width)]

        shared: list[nn.Module] = []
        if architecture.head == "coupled":
            box_width = class_width = max(box_width, class_width)
            shared, box, classes = make_tower(in_channels, box_width), [], []
        else:
            if architecture.head == "stem":
                box_width = class_width = min(architecture.head_width, _STEM_WIDTH)
                shared, in_channels = [Conv(in_channels, box_width, 1, activation)], box_width
            box = make_tower(in_channels, box_width)
            classes = make_tower(in_channels, class_width, separable=architecture.is_yolo11_style)

        box_output = nn.Conv2d(box_width, 4 * architecture.reg_max, 1)
        class_output = nn.Conv2d(class_width, architecture.class_count, 1)
        assert box_output.bias is not None and class_output.bias is not None
        with torch.no_grad():
            box_output.bias.copy_(1 - _BIN_DECAY * torch.arange(architecture.reg_max).repeat(4))
        nn.init.constant_(class_output.bias, math.log(_PRIOR_SCORE / (1 - _PRIOR_SCORE)))
        self.shared = nn.Sequential(*shared)
        self.box = nn.Sequential(*box, box_output)
        self.classes = nn.Sequential(*classes, class_output)

    def forward(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """Return box logits (B, 4 * reg_max, H, W) and class logits (B, classes, H, W)."""
        x = self.shared(x)
        return self.box(x), self.classes(x)
