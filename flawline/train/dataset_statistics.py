"""Statistics of the training images and their boxes."""

from __future__ import annotations

import copy
import math
from collections import defaultdict
from typing import Sequence

import numpy as np

from flawline.core.boxes import box_iou
from flawline.core.image_io import read_image
from flawline.core.image_statistics import is_binary_image
from flawline.data.dataset import Sample

_SAMPLED_IMAGE_COUNT = 64  # decoded to find the typical size and whether the images are binary
_MAX_OVERLAP_BOX_COUNT = 200  # of one image, since the comparison is quadratic
_MIN_ELONGATION = 1.5  # the aspect ratio from which a box counts as horizontal or vertical
_MIN_ORIENTATION_BIAS = 0.2  # |horizontal - vertical| / all boxes of a class


class DatasetStatistics:
    """Image and box sizes of the training split, as the network would receive them whole or `tiled`."""

    def __init__(self, samples: Sequence[Sample], bit_depth: int) -> None:
        self.image_count = len(samples)
        self.good_image_count = sum(not len(sample.boxes) for sample in samples)
        self._tiled = False
        shapes, self.is_binary = [], True
        for sample in samples[:: math.ceil(len(samples) / _SAMPLED_IMAGE_COUNT)]:
            frame = read_image(sample.path, bit_depth)
            shapes.append(frame.shape[:2])
            self.is_binary = self.is_binary and is_binary_image(frame)
        self.size_hw: np.ndarray = np.median(shapes, axis=0)
        boxes = np.concatenate([sample.boxes for sample in samples])
        self._relative_box_sizes = boxes[:, 2:] - boxes[:, :2]
        self._class_ids = np.concatenate([sample.class_ids for sample in samples])
        self._labelled_samples = [sample for sample in samples if len(sample.boxes)]

    @property
    def tiled(self) -> bool:
        """Whether images keep their native resolution at any input size."""
        return self._tiled

    def with_tiling(self, tiled: bool) -> DatasetStatistics:
        statistics = copy.copy(self)
        statistics._tiled = tiled
        return statistics

    def has_oriented_class(self) -> bool:
        """Whether a class is mostly horizontal or mostly vertical, so that a 90-degree rotation may change it."""
        width, height = (self._relative_box_sizes * self.size_hw[::-1]).T
        orientations = (width > _MIN_ELONGATION * height).astype(int) - (height > _MIN_ELONGATION * width)
        biases = abs(np.bincount(self._class_ids, orientations))
        return bool((biases > _MIN_ORIENTATION_BIAS * np.bincount(self._class_ids)).any())

    def compute_label_overlap(self, quantile: float) -> float:
        """Return the largest per-class `quantile` of a box's highest IoU with another box of its class."""
        overlaps: dict[int, list[float]] = defaultdict(list)
        for sample in self._labelled_samples:
            boxes, class_ids = sample.boxes[:_MAX_OVERLAP_BOX_COUNT], sample.class_ids[:_MAX_OVERLAP_BOX_COUNT]
            iou = box_iou(boxes, sample.boxes) * (class_ids[:, None] == sample.class_ids)
            np.fill_diagonal(iou, 0)
            for class_id, overlap in zip(class_ids.tolist(), iou.max(axis=1).tolist()):
                overlaps[class_id].append(overlap)
        return float(max(np.quantile(values, quantile) for values in overlaps.values()))

    def get_box_sizes(self, input_hw: Sequence[float]) -> np.ndarray:
        """Return the (N, 2) box widths and heights in the pixels of a network input of `input_hw`."""
        scale = 1 if self.tiled else min(np.divide(input_hw, self.size_hw))
        return self._relative_box_sizes * self.size_hw[::-1] * scale

    def get_small_defect_size(self, input_hw: Sequence[float]) -> float:
        """Return the lower quartile of sqrt(box area), in input pixels."""
        return float(np.quantile(np.sqrt(self.get_box_sizes(input_hw).prod(axis=1)), 0.25))

    def get_max_defect_side(self, input_hw: Sequence[int]) -> float:
        """Return an upper bound on box sides in input pixels, which holds for images of any aspect ratio."""
        return float((self._relative_box_sizes * (self.size_hw if self.tiled else input_hw)[::-1]).max())
