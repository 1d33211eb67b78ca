"""Layer-wise reconstruction after pruning: each layer is refitted by least squares to the source network's output.

The fit of each layer compensates for removed input channels and layers, for a changed activation function, and for the
error of the layers before it.
"""

from __future__ import annotations

import math
from contextlib import ExitStack
from functools import partial
from typing import cast

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from flawline.model.blocks import Conv
from flawline.model.network import Network, normalize_images
from flawline.train.dataloader import BatchDataset, get_phase_parameters
from flawline.train.pruning import match_output_channels
from flawline.train.setup import TrainingSetup

_SAMPLE_PIXELS = 1 << 21
_MAX_ROW_COUNT = 16_384  # output positions per layer
_RIDGE = 1.0  # relative to the mean input variance, with as many rows as unknowns


def sample_images(setup: TrainingSetup) -> Tensor:
    """Return about _SAMPLE_PIXELS of augmented training images, as (B, H, W, 3) uint8."""
    augmentation, _ = get_phase_parameters(setup.config, setup.checkpoint.spec, is_final_phase=False)
    image_count = math.ceil(_SAMPLE_PIXELS / math.prod(augmentation.size_hw))
    return BatchDataset(setup.train, np.arange(len(setup.train)), augmentation, image_count, seed=0)[0].images


@torch.no_grad()
def refit_pruned_weights(source: Network, target: Network, images: Tensor) -> None:
    """Refit the layers of `target` that have a counterpart in `source`, in execution order, on `images`."""
    channel_indices, expected_outputs = match_output_channels(source, target), {}

    def record_output(name: str, _layer: nn.Module, _inputs: object, output: Tensor) -> None:
        expected_outputs[name] = _sample_positions(output)[:, channel_indices[name]]

    def refit_layer(name: str, layer: nn.Module, inputs: tuple[Tensor]) -> None:
        _refit_layer(layer, inputs[0], expected_outputs.pop(name))

    with ExitStack() as exit_stack:
        for name in channel_indices:
            layer = source.get_submodule(name)
            linear_layer = layer.bn if isinstance(layer, Conv) else layer
            exit_stack.enter_context(linear_layer.register_forward_hook(partial(record_output, name)))
            exit_stack.enter_context(target.get_submodule(name).register_forward_pre_hook(partial(refit_layer, name)))
        for network in (source, target):
            network.eval().compute_logits(normalize_images(images))


def _sample_positions(tensor: Tensor) -> Tensor:
    """Return a (B, C, H, W, ...) tensor's values as one row for each of at most _MAX_ROW_COUNT fixed positions."""
    shape = len(tensor), *tensor.shape[2:4]
    positions = np.random.default_rng(0).permutation(math.prod(shape))[:_MAX_ROW_COUNT]
    image_indices, rows, columns = map(torch.from_numpy, np.unravel_index(positions, shape))
    return tensor[image_indices, :, rows, columns].flatten(1)


def _refit_layer(layer: nn.Module, inputs: Tensor, expected: Tensor) -> None:
    """Set the weights with which `layer` maps `inputs` closest to the rows `expected`, before its activation."""
    convolution = cast(nn.Conv2d, layer.conv if isinstance(layer, Conv) else layer)
    kernel_size, stride, padding = convolution.kernel_size[0], convolution.stride[0], int(convolution.padding[0])
    windows = functional.pad(inputs, [padding] * 4).unfold(2, kernel_size, stride).unfold(3, kernel_size, stride)
    patches, pruned_weight = _sample_positions(windows), convolution.weight.flatten(1)
    patch_mean, expected_mean = patches.mean(0), expected.mean(0)
    patches -= patch_mean
    if isinstance(layer, Conv):
        bn = layer.bn
        gain = bn.weight / (cast(Tensor, bn.running_var) + bn.eps).sqrt()
        weight = _solve_ridge_regression(patches, expected, pruned_weight * gain[:, None])
        # The filter norms are kept, since before a BatchNorm they set only the effective learning rate.
        scale = pruned_weight.norm(dim=1).clamp(min=1e-3) / weight.norm(dim=1).clamp(min=1e-6)
        weight *= scale[:, None]
        bn.running_mean, bn.running_var = weight @ patch_mean, (patches @ weight.T).square().mean(0)
        bn.weight.copy_((bn.running_var + bn.eps).sqrt() / scale)
        bn.bias.copy_(expected_mean)
    else:
        weight = _solve_ridge_regression(patches, expected, pruned_weight)
        cast(Tensor, convolution.bias).copy_(expected_mean - weight @ patch_mean)
    convolution.weight.copy_(weight.view_as(convolution.weight))


def _solve_ridge_regression(patches: Tensor, expected: Tensor, prior: Tensor) -> Tensor:
    """Return the (outputs, inputs) weight for centered `patches`. Where they do not determine it, it stays `prior`."""
    gram = (patches.T @ patches).double()
    gram.diagonal().add_(_RIDGE * gram.diagonal().mean() * len(gram) / len(patches) + 1e-6)
    residuals = expected - expected.mean(0) - patches @ prior.T
    return prior + torch.linalg.solve(gram, (patches.T @ residuals).double()).T.float()
