"""An infinite sequence of training batches, in which sample n depends only on n and the seed.

A run can therefore resume in the middle of an epoch, and distributed processes need no shared sampler.
"""

from __future__ import annotations

import dataclasses
import itertools
import os
from typing import Any, Callable, Iterator, Mapping, NamedTuple, Sequence

import cv2
import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader, Dataset

from flawline.core.detections import Labels
from flawline.core.input_spec import InputSpec
from flawline.data.dataset import Sample
from flawline.train.augment import AugmentationConfig, Patch, render_patches, sample_patches
from flawline.train.config import ResolvedConfig
from flawline.train.device_augment import DeviceImageCache, RenderPlan, plan_rendering, upload_tensor
from flawline.train.image_cache import CachedImageDataset

_RARE_CLASS_FRACTION = 0.25  # rare classes occur in fewer images than this fraction of the most frequent
_MAX_REPEAT_FACTOR = 4
_MAX_FINAL_PHASE_SIDE = 1280  # exceeds the receptive field; larger crops only cost memory

# From an image's index, pixels and labels to those to train on. It must not write to its arguments.
SourceEditor = Callable[[int, np.ndarray, Labels, np.random.Generator], "tuple[np.ndarray, Labels]"]


class Batch(NamedTuple):
    """A batch of images and the concatenation of their N boxes."""

    images: Tensor  # (B, H, W, 3) uint8 BGR
    batch_indices: Tensor  # (N,) the image index of each box
    boxes: Tensor  # (N, 4) xyxy pixels
    class_ids: Tensor  # (N,); -1 marks padding, which the loss ignores

    def to(self, device: torch.device) -> Batch:
        return Batch(*(upload_tensor(tensor, device) for tensor in self))

    def pad_targets(self, box_count: int) -> Batch:
        """Return the batch with `box_count` boxes, which must be at least as many as it has."""
        pad_count = box_count - len(self.boxes)
        targets = zip(self[1:], (0, 0, -1))
        return Batch(self.images, *(torch.cat([x, x.new_full((pad_count, *x.shape[1:]), pad)]) for x, pad in targets))

    def get_labels(self, image_index: int) -> Labels:
        return Labels(
            self.boxes[self.batch_indices == image_index].numpy(),
            self.class_ids[self.batch_indices == image_index].numpy(),
        )


def compute_repeat_factors(samples: Sequence[Sample]) -> np.ndarray:
    """Return each image's samples per epoch: 1, or the square root of its rarest class's inverse frequency."""
    class_ids_by_image = [np.unique(sample.class_ids) for sample in samples]
    image_counts = np.bincount(np.concatenate(class_ids_by_image), minlength=1)
    inverse_frequencies = _RARE_CLASS_FRACTION * image_counts.max() / np.maximum(image_counts, 1)
    repeat_factors = np.ceil(np.sqrt(inverse_frequencies)).clip(1, _MAX_REPEAT_FACTOR).astype(int)
    return np.array([repeat_factors[class_ids].max(initial=1) for class_ids in class_ids_by_image])


def get_phase_parameters(
    config: ResolvedConfig, spec: InputSpec, is_final_phase: bool
) -> tuple[AugmentationConfig, int]:
    """Return the augmentation and the batch size of a phase.

    The final phase uses whole images, like the runtime, and about the same pixel count per step as the crops before it.
    """
    size_hw, batch_size = spec.size_hw, config.batch
    if config.crop and is_final_phase:
        size_hw = (min(size_hw[0], _MAX_FINAL_PHASE_SIDE), min(size_hw[1], _MAX_FINAL_PHASE_SIDE))
        batch_size = max(min(2, batch_size), round(batch_size * min(1, config.crop**2 / (size_hw[0] * size_hw[1]))))
    elif config.crop:
        size_hw = (config.crop, config.crop)
    mosaic, random_crop = 0 if is_final_phase else config.mosaic, size_hw != spec.size_hw or spec.framing.tiled
    augmentation = AugmentationConfig(
        size_hw, spec.pad_value, random_crop, mosaic, config.zoom, config.shift, config.flip, config.light
    )
    return dataclasses.replace(augmentation, mosaic_after=config.mosaic_after or 0), batch_size


class BatchDataset(Dataset[Batch]):
    """Item n is the batch of samples n to n + batch_size - 1. Each epoch is a permutation of `image_indices`."""

    def __init__(
        self,
        image_dataset: CachedImageDataset,
        image_indices: np.ndarray,
        augmentation: AugmentationConfig,
        batch_size: int,
        seed: int,
        edit_source: SourceEditor | None = None,
        focus_boxes: Mapping[int, np.ndarray] | None = None,
    ) -> None:
        """`focus_boxes` maps an image's index to (N, 4) boxes around which it is cropped, instead of its labels."""
        self.focus_boxes = focus_boxes or {}
        self.image_dataset, self.image_indices, self.edit_source = image_dataset, image_indices, edit_source
        self.augmentation, self.batch_size, self.seed = augmentation, batch_size, seed
        self._epoch_index, self._order = -1, image_indices

    def __getitem__(self, start_index: int) -> Batch:
        samples, targets = self.sample_batch(start_index)
        images = np.stack([render_patches(patches, self.augmentation) for patches, _ in samples])
        return Batch(*map(torch.from_numpy, (images, *targets)))

    def sample_batch(self, start_index: int) -> tuple[list[tuple[list[Patch], list[int]]], list[np.ndarray]]:
        """Return each image's patches with their sources' indices, and the fields of the Batch other than `images`."""
        samples, labels = [], []
        for sample_index in range(start_index, start_index + self.batch_size):
            epoch_index, offset = divmod(sample_index, len(self.image_indices))
            if epoch_index != self._epoch_index:
                self._epoch_index = epoch_index
                self._order = np.random.default_rng([self.seed, 0, epoch_index]).permutation(self.image_indices)
            rng = np.random.default_rng([self.seed, 1, sample_index])
            mosaic = self.augmentation.mosaic if epoch_index >= self.augmentation.mosaic_after else 0
            mosaic_indices = rng.choice(self.image_indices, 3 if rng.random() < mosaic else 0)
            source_indices = [int(index) for index in (self._order[offset], *mosaic_indices)]
            sources = [self.image_dataset[index] for index in source_indices]
            if self.edit_source:
                sources = [self.edit_source(index, *source, rng) for index, source in zip(source_indices, sources)]
            focus_boxes = [self.focus_boxes.get(index) for index in source_indices]
            patches, ground_truth = sample_patches(sources, self.augmentation, rng, focus_boxes)
            samples.append((patches, source_indices))
            labels.append(ground_truth)
        return samples, [
            np.repeat(np.arange(self.batch_size), [len(image_labels) for image_labels in labels]),
            np.concatenate([image_labels.boxes for image_labels in labels]),
            np.concatenate([image_labels.class_ids for image_labels in labels]).astype(np.int64),
        ]

    def iterate_batches(
        self, start_index: int, step: int, worker_count: int, device_cache: DeviceImageCache | None = None
    ) -> Iterator[Batch]:
        """Yield the batches at `start_index`, `start_index + step` and so on, from `worker_count` processes.

        With `device_cache`, the images are rendered on its device and stay there.
        """
        dataset: Dataset[Any] = _RenderPlanDataset(self, device_cache.offsets) if device_cache else self
        loader = DataLoader(
            dataset,
            batch_size=None,
            sampler=itertools.count(start_index, step),
            num_workers=worker_count,
            collate_fn=tuple,  # the default would convert each array to a tensor
            worker_init_fn=_initialize_worker,
        )
        for fields in loader:
            if device_cache:
                plan, targets = fields
                fields = device_cache.render_images(plan, self.augmentation.pad_value), *map(torch.from_numpy, targets)
            yield Batch(*fields)


class _RenderPlanDataset(Dataset["tuple[RenderPlan, list[np.ndarray]]"]):
    """The items of `batches`, with a RenderPlan for their images. It holds no device memory, so workers can use it."""

    def __init__(self, batches: BatchDataset, offsets: dict[int, int]) -> None:
        self._batches, self._offsets = batches, offsets

    def __getitem__(self, start_index: int) -> tuple[RenderPlan, list[np.ndarray]]:
        samples, targets = self._batches.sample_batch(start_index)
        located_samples = [(patches, list(map(self._get_offset, patches, indices))) for patches, indices in samples]
        return plan_rendering(located_samples, self._batches.augmentation), targets

    def _get_offset(self, patch: Patch, source_index: int) -> int | None:
        is_unedited = patch.image is self._batches.image_dataset.cached_images.get(source_index)
        return self._offsets.get(source_index) if is_unedited else None


def _initialize_worker(_: int) -> None:
    os.setpgrp()  # SIGINT and SIGTERM to the process group must reach only the main process
    cv2.setNumThreads(0)
