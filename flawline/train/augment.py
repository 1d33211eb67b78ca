"""Augmentation: flips, scale jitter, brightness and contrast, random crops around defects, and 2x2 mosaics.

`sample_patches` draws the parameters and transforms the labels. The pixels come from `render_patches` on the host, or
from `device_augment` on a GPU.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple, Sequence

import cv2
import numpy as np

from flawline.core.boxes import box_area
from flawline.core.detections import Labels
from flawline.train.config import FlipMode
from flawline.train.lighting import sample_tone_curve

_DEFECT_CROP_PROBABILITY = 0.7  # the other crops are uniformly placed, so that background is sampled too
_MIN_BILINEAR_SCALE = 0.6  # below it, bilinear sampling without a low-pass filter nearly skips some source pixels
_MIN_VISIBLE_FRACTION = 0.2  # of the box area that would fit the output; a box with less loses its label


@dataclass(frozen=True)
class AugmentationConfig:
    """The augmentation parameters of one training phase."""

    size_hw: tuple[int, int]
    pad_value: int
    random_crop: bool  # crop each image instead of using all of it
    mosaic: float
    zoom: float
    shift: float
    flip: FlipMode
    light: float
    darken: float = 0.0
    mosaic_after: int = 0  # passes over the images without mosaics


class Patch(NamedTuple):
    """One source image's part of a training image."""

    image: np.ndarray
    region: tuple[int, int, int, int]  # xyxy, in the training image
    matrix: np.ndarray  # (2, 3), from `image` to the region; it maps each axis to one axis
    tone_curve: np.ndarray  # (256,) uint8

    @property
    def needs_low_pass(self) -> bool:
        return np.abs(self.matrix[:, :2]).max() < _MIN_BILINEAR_SCALE


def sample_patches(
    sources: Sequence[tuple[np.ndarray, Labels]],
    augmentation: AugmentationConfig,
    rng: np.random.Generator,
    focus_boxes: Sequence[np.ndarray | None] = (None,) * 4,
) -> tuple[list[Patch], Labels]:
    """Return the patches of a training image and its labels, from one source or a mosaic of four.

    Most crops of a source contain one of its labels' boxes, or if it has none, one of its `focus_boxes`.
    """
    height, width = augmentation.size_hw
    regions = [(0, 0, width, height)]
    if len(sources) == 4:
        x, y = (int(side * rng.uniform(0.3, 0.7)) for side in (width, height))
        regions = [(0, 0, x, y), (x, 0, width, y), (0, y, x, height), (x, y, width, height)]
    patches, boxes, class_ids = [], [], []
    for (image, labels), region, focus in zip(sources, regions, focus_boxes):
        size = np.subtract(region[2:], region[:2])
        focus = labels.boxes if focus is None or len(labels) else focus
        matrix = _sample_transform(image, focus, size, augmentation, augmentation.random_crop or len(sources) > 1, rng)
        tone_curve = sample_tone_curve(image, augmentation.light, augmentation.darken, rng)
        patches.append(Patch(image, region, matrix, tone_curve))
        patch_labels = _transform_labels(labels, matrix, size)
        boxes.append(patch_labels.boxes + np.array(region[:2] * 2))
        class_ids.append(patch_labels.class_ids)
    return patches, Labels(np.concatenate(boxes).astype(np.float32), np.concatenate(class_ids))


def render_patches(patches: Sequence[Patch], augmentation: AugmentationConfig) -> np.ndarray:
    """Return the (H, W, 3) training image."""
    canvas = np.empty((*augmentation.size_hw, 3), np.uint8)
    for patch in patches:
        left, top, right, bottom = patch.region
        matrix = patch.matrix.copy()  # box coordinates refer to pixel corners, and OpenCV's to pixel centers
        matrix[:, 2] += (matrix[:, :2].sum(axis=1) - 1) / 2
        image = cv2.GaussianBlur(patch.image, (3, 3), 0) if patch.needs_low_pass else patch.image
        image = cv2.warpAffine(image, matrix, (right - left, bottom - top), borderValue=(augmentation.pad_value,) * 3)
        image = cv2.LUT(image, patch.tone_curve)
        canvas[top:bottom, left:right] = cv2.cvtColor(image, cv2.COLOR_GRAY2BGR) if image.ndim == 2 else image
    return canvas


def _sample_transform(
    image: np.ndarray,
    focus_boxes: np.ndarray,
    size: np.ndarray,
    augmentation: AugmentationConfig,
    random_crop: bool,
    rng: np.random.Generator,
) -> np.ndarray:
    """Return a random (2, 3) affine matrix from `image` pixels to those of a region of `size` (width, height)."""
    flip_signs = np.where(
        rng.random(2) < [0.5 * (augmentation.flip != "none"), 0.5 * (augmentation.flip in ("both", "all"))], -1, 1
    )
    linear = np.diag(flip_signs * (1 + augmentation.zoom) ** rng.uniform(-1, 1))
    if augmentation.flip == "all" and rng.random() < 0.5:
        linear = linear[::-1]
    center = np.array(image.shape[1::-1]) / 2
    if random_crop:
        max_offset = np.maximum(np.abs(linear) @ center - size / 2, 0) + augmentation.shift * size
        offset = rng.uniform(-1, 1, 2) * max_offset
        if len(focus_boxes) and rng.random() < _DEFECT_CROP_PROBABILITY:
            box = focus_boxes[rng.integers(len(focus_boxes))]
            offset_range = np.abs(size - np.abs(linear) @ (box[2:] - box[:2])) / 2
            offset = (rng.uniform(-1, 1, 2) * offset_range - linear @ ((box[:2] + box[2:]) / 2 - center)).clip(
                -max_offset, max_offset
            )
    else:
        offset = rng.uniform(-1, 1, 2) * augmentation.shift * size
    return np.column_stack([linear, np.round(size / 2 + offset - linear @ center)])


def _transform_labels(labels: Labels, matrix: np.ndarray, size: np.ndarray) -> Labels:
    corners = labels.boxes.reshape(-1, 2, 2) @ matrix[:, :2].T + matrix[:, 2]
    boxes_before_clipping = np.hstack([corners.min(axis=1), corners.max(axis=1)])
    clipped_boxes = boxes_before_clipping.clip(0, np.tile(size, 2))
    keep_mask = box_area(clipped_boxes) > _MIN_VISIBLE_FRACTION * np.minimum(
        boxes_before_clipping[:, 2:] - boxes_before_clipping[:, :2], size
    ).prod(axis=1)
    return Labels(clipped_boxes[keep_mask], labels.class_ids[keep_mask])
