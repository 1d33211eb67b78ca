"""Weights and an input that depend only on names and shapes, so that two environments can build the same model.

It is imported in Ultralytics' environment too, so it needs only numpy and torch.
"""

from __future__ import annotations

import zlib

import numpy as np
import torch

_CONVOLUTION_GAIN = 1.3  # keeps activations from vanishing or exploding through the deepest model
_ATTENTION_GAIN = 10  # without it the attention weights are nearly uniform, and an error in them changes no output


def generate_input(channel_count: int = 3) -> torch.Tensor:
    """Return (1, channel_count, 64, 96) values from 0 to 1, with structure at coarse and fine scales."""
    rng = np.random.RandomState(0)
    blocks = np.kron(rng.rand(1, channel_count, 4, 6), np.ones((16, 16)))
    return torch.from_numpy(0.7 * blocks + 0.3 * rng.rand(*blocks.shape)).float()


@torch.no_grad()
def fill_seeded_weights(model: torch.nn.Module) -> None:
    for name, tensor in model.state_dict().items():
        if not tensor.is_floating_point() or ".dfl." in name:
            continue
        rng = np.random.RandomState(zlib.crc32(name.encode()))
        values = rng.uniform(-1, 1, tuple(tensor.shape))
        if tensor.ndim == 4:
            values *= (_ATTENTION_GAIN if ".qkv." in name else _CONVOLUTION_GAIN) * np.sqrt(3 / tensor[0].numel())
        else:
            values = 0.3 * values + name.endswith(("weight", "running_var"))
        tensor.copy_(torch.from_numpy(values))
