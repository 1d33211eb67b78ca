"""Copy-paste augmentation: a labelled defect is pasted onto a defect-free image where its surroundings match.

A defect is copied with a margin. The position is where that margin best matches the target, so a broken trace lands on
a trace. If the seam would not be much fainter than the defect, nothing is pasted.
"""

from __future__ import annotations

import cv2
import numpy as np

from flawline.core.boxes import box_intersection
from flawline.core.detections import Labels
from flawline.core.image_statistics import is_binary_image
from flawline.train.image_cache import CachedImageDataset

_ATTEMPT_COUNT = 3
_MARGIN = 5  # pixels
_SEARCH_RANGE = 128  # the side of the square of positions that one attempt compares, in pixels
_MAX_EXPOSURE_OFFSET = 24  # gray levels; a larger difference means another material
_MAX_SEAM_RMS, _MAX_SEAM_PEAK = 0.3, 0.6  # of the difference from the target in the margin, relative to the box


class DefectPaster:
    """A SourceEditor that tries to paste one defect onto a fraction `probability` of the images without labels."""

    def __init__(self, image_dataset: CachedImageDataset, probability: float) -> None:
        self._image_dataset, self._probability = image_dataset, probability
        self._source_indices = [index for index, sample in enumerate(image_dataset.samples) if len(sample.boxes)]

    def __call__(
        self, index: int, image: np.ndarray, labels: Labels, rng: np.random.Generator
    ) -> tuple[np.ndarray, Labels]:
        if len(labels) or rng.random() >= self._probability:
            return image, labels
        for _ in range(_ATTEMPT_COUNT):
            source, source_labels = self._image_dataset[self._source_indices[rng.integers(len(self._source_indices))]]
            if pasted := paste_defect(source, source_labels, int(rng.integers(len(source_labels))), image, rng):
                return pasted
        return image, labels


def paste_defect(
    source: np.ndarray, labels: Labels, box_index: int, target: np.ndarray, rng: np.random.Generator
) -> tuple[np.ndarray, Labels] | None:
    """Return a copy of `target` with the defect `box_index` of `source`, and its label; or None if it does not fit."""
    box = labels.boxes[box_index]
    region = np.concatenate([np.floor(box[:2]) - _MARGIN, np.ceil(box[2:]) + _MARGIN]).astype(int)
    size = region[2:] - region[:2]
    max_offset = np.array(target.shape[1::-1]) - size
    is_inside = (region[:2] >= 0).all() and (region[2:] <= source.shape[1::-1]).all() and (max_offset >= 0).all()
    overlap_count = np.count_nonzero(box_intersection(labels.boxes, region[None]))
    if not is_inside or overlap_count > 1 or source.ndim != target.ndim:
        return None
    patch = source[_get_slices(region[:2], size)]
    rows, columns = (np.minimum(np.arange(side), np.arange(side)[::-1]) for side in patch.shape[:2])
    border_distances = np.minimum.outer(rows, columns)
    is_margin = border_distances < _MARGIN

    origin = rng.integers(np.maximum(max_offset - _SEARCH_RANGE, 0), endpoint=True)
    window = target[_get_slices(origin, size + _SEARCH_RANGE)]
    errors = cv2.matchTemplate(window, patch, cv2.TM_SQDIFF, mask=is_margin.astype(np.uint8))
    offset = origin + cv2.minMaxLoc(errors)[2]
    background = target[_get_slices(offset, size)]
    difference = patch.astype(np.float32) - background
    exposure_offset = np.median(difference[is_margin], axis=0).clip(-_MAX_EXPOSURE_OFFSET, _MAX_EXPOSURE_OFFSET)
    difference = (patch - exposure_offset).clip(0, 255) - background
    energy = cv2.GaussianBlur(difference, (5, 5), 0) ** 2  # the blur discounts noise, which leaves no seam
    seam, defect = energy[is_margin], energy[~is_margin]
    if seam.mean() >= _MAX_SEAM_RMS**2 * defect.mean() or seam.max() >= _MAX_SEAM_PEAK**2 * defect.max():
        return None

    weights = np.minimum((border_distances + 1) / (_MARGIN + 1), 1)
    if is_binary_image(background) and is_binary_image(patch):  # a blend would add gray values that real images lack
        weights = weights.round()
    image = target.copy()
    image[_get_slices(offset, size)] = (background + (difference.T * weights.T).T).round().clip(0, 255)
    boxes = (box + np.tile(offset - region[:2], 2)).astype(np.float32)[None]
    return image, Labels(boxes, labels.class_ids[[box_index]])


def _get_slices(origin: np.ndarray, size: np.ndarray) -> tuple[slice, slice]:
    """Return the row and column slices of a rectangle, given as (x, y) and (width, height)."""
    return slice(origin[1], origin[1] + size[1]), slice(origin[0], origin[0] + size[0])
