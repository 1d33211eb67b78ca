"""Rendering of augmented images on the training device, from a copy of the image cache in its memory.

`augment.render_patches` is the reference. It also renders each sample with a source that is not in the device's cache.
"""

from __future__ import annotations

import itertools
from typing import NamedTuple, Sequence

import numpy as np
import torch
from torch import Tensor

from flawline.train.augment import AugmentationConfig, Patch, render_patches
from flawline.train.image_cache import CachedImageDataset

_MAX_MEMORY_FRACTION = 0.2  # of the GPU's free memory; the rest is for the step


class RenderPlan(NamedTuple):
    """The parameters of B images of H x W pixels, of which the device renders P patches.

    The last axis of each array but `tone_curves` holds the values of the H rows and then those of the W columns. The
    arrays are numpy's, which a worker process sends faster than small tensors.
    """

    host_images: Tensor  # (at most B, H, W, 3) uint8, already rendered
    layer_indices: np.ndarray  # (B, H + W); row value + column value indexes `host_images` followed by the patches
    tap_offsets: np.ndarray  # (2, P, H + W); row value + column value indexes DeviceImageCache.pixels
    tap_weights: np.ndarray  # (2, P, H + W) bilinear weights, 0 outside the source image
    tone_curves: np.ndarray  # (P, 256)


def upload_tensor(tensor: Tensor, device: torch.device) -> Tensor:
    """Copy `tensor` to `device` without waiting for the work queued there, which needs page-locked memory."""
    return (tensor.pin_memory() if device.type == "cuda" and tensor.is_cpu else tensor).to(device, non_blocking=True)


class DeviceImageCache:
    """The cached images of `image_dataset`, up to `max_bytes`, as one (pixel count, channels) tensor on `device`."""

    def __init__(self, image_dataset: CachedImageDataset, device: torch.device, max_bytes: float) -> None:
        images = image_dataset.cached_images
        channel_count = 3 if any(image.ndim == 3 for image in images.values()) else 1
        self.offsets: dict[int, int] = {}  # from an image's index to that of its first pixel
        pixel_count = 0
        for index, image in images.items():
            if (pixel_count + image.shape[0] * image.shape[1]) * channel_count <= max_bytes:
                self.offsets[index] = pixel_count
                pixel_count += image.shape[0] * image.shape[1]
        self.pixels = torch.empty((pixel_count, channel_count), dtype=torch.uint8, device=device)
        for index, offset in self.offsets.items():
            image_pixels = torch.from_numpy(np.atleast_3d(images[index])).flatten(0, 1)
            self.pixels[offset : offset + len(image_pixels)] = image_pixels.to(device)

    def render_images(self, plan: RenderPlan, pad_value: int) -> Tensor:
        """Return the (B, H, W, 3) uint8 images of `plan` on the device, without a host synchronization."""
        device, size_hw = self.pixels.device, list(plan.host_images.shape[1:3])
        layer_indices, offsets, weights, tone_curves = (upload_tensor(torch.from_numpy(a), device) for a in plan[1:])

        def split_axes(values: Tensor) -> tuple[Tensor, Tensor]:
            rows, columns = values.split(size_hw, -1)
            return rows[..., :, None], columns[..., None, :]

        (row_offsets, column_offsets), (row_weights, column_weights) = split_axes(offsets), split_axes(weights)
        pad_weights = 1 - row_weights.sum(0) * column_weights.sum(0)
        values = (pad_weights * pad_value)[..., None].repeat(1, 1, 1, self.pixels.shape[1])
        for row_tap, column_tap in itertools.product((0, 1), repeat=2):
            tap_values = self.pixels[row_offsets[row_tap] + column_offsets[column_tap]]
            values += tap_values * (row_weights[row_tap] * column_weights[column_tap])[..., None]
        patches = tone_curves.gather(1, values.round_().long().flatten(1)).view_as(values)
        layers = torch.cat([upload_tensor(plan.host_images, device), patches.expand(-1, -1, -1, 3)])
        return layers.gather(0, torch.add(*split_axes(layer_indices))[..., None].expand(-1, -1, -1, 3))


def create_device_cache(image_dataset: CachedImageDataset, device: torch.device) -> DeviceImageCache | None:
    """Return None for a CPU, on which OpenCV renders faster."""
    if device.type != "cuda":
        return None
    return DeviceImageCache(image_dataset, device, _MAX_MEMORY_FRACTION * torch.cuda.mem_get_info(device)[0])


def plan_rendering(
    samples: Sequence[tuple[Sequence[Patch], Sequence[int | None]]], augmentation: AugmentationConfig
) -> RenderPlan:
    """`samples` has each image's patches, and their sources' offsets in the device's cache; None for an absent one."""
    height, width = augmentation.size_hw
    is_on_host = [None in offsets or any(patch.needs_low_pass for patch in patches) for patches, offsets in samples]
    host_images = np.empty((sum(is_on_host), height, width, 3), np.uint8)
    layer_indices = np.zeros((len(samples), height + width), np.int64)
    host_indices = itertools.count()
    taps: list[np.ndarray] = []
    tone_curves: list[np.ndarray] = []
    for (patches, offsets), on_host, indices in zip(samples, is_on_host, layer_indices):
        if on_host:
            indices[:height] = next(host_indices)
            host_images[indices[0]] = render_patches(patches, augmentation)
            continue
        _, _, right, bottom = patches[0].region  # a mosaic's other patches are right of it, below it, and both
        indices[:height] = len(host_images) + len(taps) + 2 * (np.arange(height) >= bottom)
        indices[height:] = np.arange(width) >= right
        taps += [_compute_taps(patch, offset or 0, augmentation.size_hw) for patch, offset in zip(patches, offsets)]
        tone_curves += [patch.tone_curve for patch in patches]
    tap_offsets, tap_weights = np.reshape(taps, (-1, 2, 2, height + width)).transpose(1, 2, 0, 3)
    return RenderPlan(
        torch.from_numpy(host_images),
        layer_indices,
        np.ascontiguousarray(tap_offsets, np.int64),
        np.ascontiguousarray(tap_weights, np.float32),
        np.array(tone_curves, np.uint8).reshape(-1, 256),
    )


def _compute_taps(patch: Patch, image_offset: int, size_hw: tuple[int, int]) -> np.ndarray:
    """Return the offsets and the weights of `patch`, as (2, 2, H + W). Each output axis follows one source axis."""
    source_size = patch.image.shape[1::-1]
    taps = []
    for axis, length, first_offset in ((1, size_hw[0], image_offset), (0, size_hw[1], 0)):
        source_axis = int(patch.matrix[axis, 1] != 0)
        centers = np.arange(length) + 0.5 - patch.region[axis]
        positions = (centers - patch.matrix[axis, 2]) / patch.matrix[axis, source_axis] - 0.5
        neighbors = np.floor(positions) + np.arange(2)[:, None]
        clipped = neighbors.clip(0, source_size[source_axis] - 1)
        stride = source_size[0] if source_axis else 1
        taps.append([first_offset + clipped * stride, (1 - np.abs(positions - neighbors)) * (clipped == neighbors)])
    return np.concatenate(taps, -1)
