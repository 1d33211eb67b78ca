"""The base class of the backbones whose layers match a timm classifier, so that its ImageNet weights can be loaded."""

from __future__ import annotations

from typing import Mapping, Sequence

import torch
from torch import Tensor, nn

from flawline.model.architecture import Architecture
from flawline.model.blocks import SPPF, Conv

_TIMM_EPS = 1e-5
_MIN_MAGNITUDE = 1e-12  # the weights of dead channels lead to subnormal numbers, which are slow on many CPUs
_MEAN, _STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)  # of ImageNet's red, green and blue


class ImageNetBackbone(nn.ModuleDict):
    """The classifier's channel counts are fixed, so a 1x1 `outlet` projects each output level to the neck's."""

    repository: str  # on the Hugging Face hub
    revision: str  # a commit of `repository`, so that a seed repeats a run

    def get_timm_names(self, layer_name: str) -> tuple[str, str]:
        """Return timm's names for the convolution and the BatchNorm of the `Conv` called `layer_name`."""
        raise NotImplementedError

    def add_stage(self, architecture: Architecture, level: int, blocks: Sequence[nn.Module], channels: int) -> None:
        """Append `blocks`, whose output has `channels`, and an outlet if the neck reads `level`."""
        self[f"p{level}"] = nn.Sequential(*blocks)
        if level in architecture.level_range:
            outlet_channels = architecture.get_channel_count(level)
            outlet = nn.Sequential(Conv(channels, outlet_channels, 1, architecture.activation))
            if level == architecture.levels[1]:
                outlet.append(SPPF(outlet_channels, architecture.activation, architecture.linear_sppf))
            self[f"outlet{level}"] = outlet

    def forward(self, x: Tensor) -> list[Tensor]:
        """Return the feature maps of the architecture's levels, finest first."""
        feature_maps = []
        for name, stage in self.items():
            if name.startswith("outlet"):
                feature_maps.append(stage(x))
            else:
                x = stage(x)
        return feature_maps

    def get_pretrained_layers(self) -> dict[str, Conv]:
        """Return the layers that the classifier has too, by name."""
        layers = self.named_modules()
        return {name: layer for name, layer in layers if isinstance(layer, Conv) and not name.startswith("outlet")}

    @torch.no_grad()
    def load_timm_weights(self, weights: Mapping[str, Tensor], scale: float = 1.0) -> None:
        """Load a timm state dict, and fold the ImageNet input normalization into the stem.

        BatchNorm cancels the factor `scale` on the convolutions' weights, and the optimizers' step size does not depend
        on it. It therefore divides their learning rate.
        """
        layers = self.get_pretrained_layers()
        weights = {name: tensor * (tensor.abs() > _MIN_MAGNITUDE) for name, tensor in weights.items()}
        for name, layer in layers.items():
            convolution_name, batch_norm_name = self.get_timm_names(name)
            layer.conv.load_state_dict({"weight": weights[f"{convolution_name}.weight"]})
            layer.bn.load_state_dict({key: weights[f"{batch_norm_name}.{key}"] for key in layer.bn.state_dict()})
            mean, variance = layer.bn.running_mean, layer.bn.running_var
            assert mean is not None and variance is not None
            layer.conv.weight.mul_(scale)
            mean.mul_(scale)
            variance.mul_(scale**2)
            layer.bn.weight.mul_(((variance + layer.bn.eps) / (variance + _TIMM_EPS * scale**2)).sqrt())
        stem = layers["stem"]
        assert stem.bn.running_mean is not None
        stem.conv.weight /= torch.tensor(_STD)[:, None, None]
        stem.bn.running_mean += stem.conv.weight.sum((2, 3)) @ torch.tensor(_MEAN)
