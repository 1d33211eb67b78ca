"""The MobileNetV4-Conv-Small backbone (Qin et al., 2024), for which ImageNet weights exist."""

from __future__ import annotations

from collections import OrderedDict

from torch import Tensor, nn

from flawline.model.architecture import Architecture
from flawline.model.blocks import Conv
from flawline.model.imagenet_backbone import ImageNetBackbone

# Level: the channel counts of its 3x3 and its 1x1 convolution.
_DENSE_STAGES = {2: (32, 32), 3: (96, 64)}
# Level: its channel count, and each block's first kernel size, expansion ratio and second kernel size.
_INVERTED_STAGES = {
    4: (96, [(5, 3, 5), (0, 2, 3), (0, 2, 3), (0, 2, 3), (0, 2, 3), (3, 4, 0)]),
    5: (128, [(3, 6, 3), (5, 4, 5), (0, 4, 5), (0, 3, 5), (0, 4, 3), (0, 4, 3)]),
}


class InvertedBottleneck(nn.Sequential):
    """A pointwise expansion and projection, each after a depthwise convolution unless its kernel size is 0.

    The layers have timm's names.
    """

    def __init__(self, in_channels: int, out_channels: int, shape: tuple[int, int, int], stride: int) -> None:
        first_kernel_size, expansion, second_kernel_size = shape
        channels = in_channels * expansion
        layers: OrderedDict[str, nn.Module] = OrderedDict()
        if first_kernel_size:
            layers["dw_start"] = Conv(in_channels, in_channels, first_kernel_size, "none", groups=in_channels)
        layers["pw_exp"] = Conv(in_channels, channels, 1, "relu")
        if second_kernel_size:
            layers["dw_mid"] = Conv(channels, channels, second_kernel_size, "relu", stride, groups=channels)
        layers["pw_proj"] = Conv(channels, out_channels, 1, "none")
        super().__init__(layers)
        self.shortcut = stride == 1

    def forward(self, x: Tensor) -> Tensor:
        return x + super().forward(x) if self.shortcut else super().forward(x)


class MobileNet(ImageNetBackbone):
    repository = "timm/mobilenetv4_conv_small.e2400_r224_in1k"
    revision = "331fb803779522b685cf942e15f914fb6741c1eb"

    def __init__(self, architecture: Architecture) -> None:
        super().__init__()
        channels = 32
        self["stem"] = Conv(3, channels, 3, "relu", stride=2)
        for level in range(2, architecture.levels[1] + 1):
            in_channels = channels
            if level in _DENSE_STAGES:
                hidden_channels, channels = _DENSE_STAGES[level]
                blocks: list[nn.Module] = [
                    Conv(in_channels, hidden_channels, 3, "relu", stride=2),
                    Conv(hidden_channels, channels, 1, "relu"),
                ]
            else:
                channels, shapes = _INVERTED_STAGES[level]
                blocks = [InvertedBottleneck(in_channels, channels, shapes[0], stride=2)]
                blocks += [InvertedBottleneck(channels, channels, shape, stride=1) for shape in shapes[1:]]
            self.add_stage(architecture, level, blocks, channels)

    def get_timm_names(self, layer_name: str) -> tuple[str, str]:
        if layer_name == "stem":
            return "conv_stem", "bn1"
        stage, *names = layer_name.split(".")
        prefix = ".".join(["blocks", str(int(stage[1]) - 2), *names])
        return f"{prefix}.conv", f"{prefix}.bn" if names[1:] else f"{prefix}.bn1"
