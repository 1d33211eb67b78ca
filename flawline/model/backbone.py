"""The CSP backbone."""

from __future__ import annotations

from collections import OrderedDict

from torch import Tensor, nn

from flawline.model.architecture import Architecture
from flawline.model.attention import C2PSA
from flawline.model.blocks import SPPF, Conv
from flawline.model.stages import make_backbone_block, make_downsampling_layer

_ATTENTION_REPEATS = 2  # before the depth multiplier


class Backbone(nn.ModuleDict):
    """A stem, then stages `p2` to the coarsest level, each with stride 2. The last stage has SPPF."""

    def __init__(self, architecture: Architecture) -> None:
        super().__init__()
        activation, is_yolo26 = architecture.activation, architecture.family == "yolo26"
        stem_kernel_size = 6 if architecture.family == "yolov5u" else 3
        self["stem"] = Conv(3, architecture.get_channel_count(1), stem_kernel_size, activation, stride=2)
        for level in range(2, architecture.levels[1] + 1):
            channels = architecture.get_channel_count(level)
            stage: OrderedDict[str, nn.Module] = OrderedDict(
                down=make_downsampling_layer(
                    architecture, architecture.get_backbone_channel_count(level - 1), channels
                ),
                block=make_backbone_block(architecture, level),
            )
            if level == architecture.levels[1]:
                stage["sppf"] = SPPF(channels, activation, architecture.linear_sppf or is_yolo26, shortcut=is_yolo26)
            if level == 5 and architecture.is_yolo11_style:  # on a finer level, its quadratic cost would dominate
                stage["attention"] = C2PSA(channels, activation, architecture.get_repeat_count(_ATTENTION_REPEATS))
            self[f"p{level}"] = nn.Sequential(stage)
        self.finest_level = architecture.levels[0]

    def forward(self, x: Tensor) -> list[Tensor]:
        """Return the feature maps of the architecture's levels, finest first."""
        feature_maps = []
        for stage in self.values():
            x = stage(x)
            feature_maps.append(x)
        return feature_maps[self.finest_level - 1 :]
