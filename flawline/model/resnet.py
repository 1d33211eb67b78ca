"""The ResNet-18 backbone (He et al., 2015), for which ImageNet weights exist."""

from __future__ import annotations

from torch import Tensor, nn

from flawline.model.architecture import Architecture
from flawline.model.blocks import Conv
from flawline.model.imagenet_backbone import ImageNetBackbone

_TIMM_MODULE_NAMES = {"first": ("conv1", "bn1"), "second": ("conv2", "bn2"), "skip": ("downsample.0", "downsample.1")}


class Residual(nn.Module):
    def __init__(self, in_channels: int, out_channels: int) -> None:
        super().__init__()
        stride = out_channels // in_channels
        self.first = Conv(in_channels, out_channels, 3, "relu", stride)
        self.second = Conv(out_channels, out_channels, 3, "none")
        self.skip = Conv(in_channels, out_channels, 1, "none", stride) if stride > 1 else nn.Identity()

    def forward(self, x: Tensor) -> Tensor:
        return (self.second(self.first(x)) + self.skip(x)).relu()


class ResNet(ImageNetBackbone):
    repository = "timm/resnet18.a1_in1k"
    revision = "491b427b45c94c7fb0e78b5474cc919aff584bbf"

    def __init__(self, architecture: Architecture) -> None:
        super().__init__()
        self["stem"] = Conv(3, 64, 7, "relu", stride=2)
        self["pool"] = nn.MaxPool2d(3, 2, 1)
        for level in range(2, architecture.levels[1] + 1):
            channels = 16 * 2**level
            blocks = [Residual(max(64, channels // 2), channels), Residual(channels, channels)]
            self.add_stage(architecture, level, blocks, channels)

    def get_timm_names(self, layer_name: str) -> tuple[str, str]:
        if layer_name == "stem":
            return "conv1", "bn1"
        stage, index, module_name = layer_name.split(".")
        prefix, (convolution_name, batch_norm_name) = (
            f"layer{int(stage[1]) - 1}.{index}",
            _TIMM_MODULE_NAMES[module_name],
        )
        return f"{prefix}.{convolution_name}", f"{prefix}.{batch_norm_name}"
