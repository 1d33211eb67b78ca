"""The feature pyramid: a top-down path, then for PAN a bottom-up path."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, nn

from flawline.model.architecture import Architecture
from flawline.model.blocks import Conv
from flawline.model.stages import make_downsampling_layer, make_neck_block


class FusionBlock(nn.Module):
    """Resizes the feature map of a neighboring level, and fuses it with this level's lateral feature map."""

    def __init__(
        self, architecture: Architecture, neighbor_channels: int, lateral_channels: int, level: int, bottom_up: bool
    ) -> None:
        super().__init__()
        activation = architecture.activation
        self.add = architecture.fusion == "add"
        self.reduce: nn.Module = nn.Identity()  # applied by the Neck, which also keeps its output
        if architecture.family == "yolov5u" and not bottom_up:
            self.reduce = Conv(neighbor_channels, lateral_channels, 1, activation)
            neighbor_channels = lateral_channels
        self.resize: nn.Module = (
            make_downsampling_layer(architecture, neighbor_channels, neighbor_channels)
            if bottom_up
            else nn.Upsample(scale_factor=2, mode=architecture.upsample)
        )
        if self.add and neighbor_channels != lateral_channels:  # aligned at the lower resolution, where it is cheaper
            align = Conv(neighbor_channels, lateral_channels, 1, activation)
            self.resize = nn.Sequential(self.resize, align) if bottom_up else nn.Sequential(align, self.resize)
        self.block = make_neck_block(architecture, lateral_channels + (0 if self.add else neighbor_channels), level)

    def forward(self, neighbor: Tensor, lateral: Tensor) -> Tensor:
        neighbor = self.resize(neighbor)
        return self.block(neighbor + lateral if self.add else torch.cat([neighbor, lateral], 1))


class Neck(nn.Module):
    def __init__(self, architecture: Architecture) -> None:
        super().__init__()
        finest, coarsest = architecture.levels
        get_channel_count = architecture.get_channel_count
        channels = get_channel_count(coarsest)
        self.project: nn.Module = nn.Identity()
        if architecture.project and finest < coarsest:
            self.project = make_neck_block(architecture, channels, coarsest - 1)
            channels = get_channel_count(coarsest - 1)
        self.top_down = nn.ModuleDict()
        for level in range(coarsest - 1, finest - 1, -1):
            lateral_channels = architecture.get_backbone_channel_count(level)
            self.top_down[f"p{level}"] = FusionBlock(architecture, channels, lateral_channels, level, bottom_up=False)
            channels = get_channel_count(level)
        self.bottom_up = nn.ModuleDict()
        self.has_reduced_laterals = architecture.family == "yolov5u" and architecture.path == "pan"
        if architecture.path == "pan":
            for level in range(finest + 1, coarsest + 1):
                channels = get_channel_count(level - 1)
                lateral_channels = channels if self.has_reduced_laterals else get_channel_count(level)
                self.bottom_up[f"p{level}"] = FusionBlock(architecture, channels, lateral_channels, level, True)

    def forward(self, feature_maps: list[Tensor]) -> list[Tensor]:
        """Return one fused feature map for each of `feature_maps`, finest first."""
        feature_maps = list(feature_maps)
        coarser_map = self.project(feature_maps[-1])
        fusion_block: Any
        for index, fusion_block in zip(range(len(feature_maps) - 2, -1, -1), self.top_down.values()):
            coarser_map = fusion_block.reduce(coarser_map)
            if self.has_reduced_laterals:
                feature_maps[index + 1] = coarser_map
            coarser_map = feature_maps[index] = fusion_block(coarser_map, feature_maps[index])
        for index, fusion_block in enumerate(self.bottom_up.values(), start=1):
            feature_maps[index] = fusion_block(feature_maps[index - 1], feature_maps[index])
        return feature_maps
