"""Transfer learning: copying a checkpoint's classes and weights into a network whose architecture may differ."""

from __future__ import annotations

from collections import Counter
from typing import Sequence

import torch
from torch import Tensor, nn

from flawline.model.blocks import Conv
from flawline.model.network import Network


def merge_classes(checkpoint_classes: Sequence[str], dataset_classes: Sequence[str]) -> list[str]:
    """Append new names to `checkpoint_classes`, which keep their ids; with no common name, return `dataset_classes`."""
    return (
        [*checkpoint_classes, *(name for name in dataset_classes if name not in checkpoint_classes)]
        if set(checkpoint_classes) & set(dataset_classes)
        else list(dataset_classes)
    )


@torch.no_grad()
def transfer_weights(source: Network, target: Network, same_classes: bool) -> dict[str, float]:
    """Copy each layer that has the same name and shape. Return the copied fraction of backbone, neck and head.

    With `same_classes`, the source's classes are the target's first ones, and keep their scores if the head is wider.
    """
    source_layers = dict(source.named_modules())
    copied_counts: Counter[str] = Counter()
    for name, layer in target.named_modules():
        is_output = isinstance(layer, nn.Conv2d) and layer.bias is not None
        if not (isinstance(layer, Conv) or is_output) or name not in source_layers:
            continue
        source_state, target_state = source_layers[name].state_dict(), layer.state_dict()
        is_class_branch = name.startswith("head.") and ".box." not in name
        if source_state.keys() != target_state.keys() or (is_output and is_class_branch and not same_classes):
            continue
        may_grow = same_classes and name.startswith("head.") and _has_same_head_type(source, target)
        if all(
            source_state[key].shape == target_state[key].shape
            or (may_grow and _fits_within(source_state[key], target_state[key]))
            for key in target_state
        ):
            for key in target_state:
                _copy_leading_channels(source_state[key], target_state[key])
            copied_counts[name.partition(".")[0]] += sum(weight.numel() for weight in source_layers[name].parameters())
    parameter_counts = {
        name: sum(weight.numel() for weight in part.parameters()) for name, part in target.named_children()
    }
    return {name: copied_counts[name] / size for name, size in parameter_counts.items() if size}


def _has_same_head_type(source: Network, target: Network) -> bool:
    return all(getattr(source.architecture, key) == getattr(target.architecture, key) for key in ("head", "reg_max"))


def _fits_within(source: Tensor, target: Tensor) -> bool:
    return source.shape[2:] == target.shape[2:] and all(
        source_size <= target_size for source_size, target_size in zip(source.shape, target.shape)
    )


def _copy_leading_channels(source: Tensor, target: Tensor) -> None:
    """Copied filters get zero weights for added input channels, so their outputs are unchanged."""
    if source.ndim == 4:
        target[: len(source)] = 0
    target[tuple(slice(size) for size in source.shape)] = source
