"""Shapes, parameter counts and MACs for each layer of a network."""

from __future__ import annotations

from dataclasses import dataclass

import torch
from torch import Tensor, nn

from flawline.model.architecture import Architecture
from flawline.model.attention import Attention
from flawline.model.blocks import C3, SPPF, C2f, Conv, GhostConv
from flawline.model.mobilenet import InvertedBottleneck
from flawline.model.network import Network
from flawline.model.resnet import Residual

_LISTED_TYPES = (Conv, GhostConv, C2f, C3, SPPF, Attention, Residual, InvertedBottleneck, nn.Upsample, nn.Conv2d)

_Shapes = dict[nn.Module, tuple[tuple[int, ...], tuple[int, ...]]]  # each module's input and output shape


@dataclass(frozen=True)
class LayerSummary:
    name: str
    kind: str
    input: tuple[int, ...]  # channels, height, width
    output: tuple[int, ...]
    parameters: int
    multiply_adds: int


def list_layers(architecture: Architecture, size_hw: tuple[int, int]) -> list[LayerSummary]:
    """List the blocks in execution order. It runs on the meta device, so `size_hw` does not affect its cost."""
    shapes: _Shapes = {}

    def record_shapes(module: nn.Module, inputs: tuple[Tensor, ...], output: Tensor) -> None:
        shapes[module] = (tuple(inputs[0].shape[1:]), tuple(output.shape[1:]))

    with torch.device("meta"):
        network = Network(architecture).eval()
        listed_modules = {name: module for name, module in network.named_modules() if isinstance(module, _LISTED_TYPES)}
        for module in listed_modules.values():
            module.register_forward_hook(record_shapes)
        network(torch.empty(1, 3, *size_hw))

    layers: list[LayerSummary] = []
    for name, module in listed_modules.items():
        if layers and name.startswith(f"{layers[-1].name}."):  # a submodule of the previous block
            continue
        mac_count = sum(_count_macs(submodule, shapes) for submodule in module.modules())
        parameters = sum(weight.numel() for weight in module.parameters())
        layers.append(LayerSummary(name, type(module).__name__, *shapes[module], parameters, mac_count))
    return layers


def _count_macs(module: nn.Module, shapes: _Shapes) -> int:
    """Count the MACs of `module` itself, without its submodules."""
    if not isinstance(module, (nn.Conv2d, Attention)):
        return 0
    _, (_, height, width) = shapes[module]
    position_count = height * width
    return (
        module.count_matmul_macs(position_count)
        if isinstance(module, Attention)
        else module.weight.numel() * position_count
    )
