"""The detections and the ground-truth labels of one image."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Sequence

import numpy as np


@dataclass(frozen=True, eq=False)
class Detections:
    """Parallel arrays, by descending score. Empty means that the image was inspected and has no detection."""

    boxes: np.ndarray  # (N, 4) float32 xyxy pixels
    scores: np.ndarray  # (N,) float32
    class_ids: np.ndarray  # (N,) integers

    def __post_init__(self) -> None:
        count = len(self.scores)
        if self.boxes.shape != (count, 4) or self.class_ids.shape != (count,):
            raise ValueError(f"boxes {self.boxes.shape} and class_ids {self.class_ids.shape} for {count} scores")

    def __len__(self) -> int:
        return len(self.scores)

    def take(self, indices: np.ndarray | slice) -> Detections:
        """Return the detections at `indices`, which may be a boolean mask."""
        return Detections(self.boxes[indices], self.scores[indices], self.class_ids[indices])

    def filter_by_score(self, conf: float | Sequence[float]) -> Detections:
        """Return the detections whose score is at least `conf`: one threshold, or one for each class."""
        thresholds = np.asarray(conf, np.float32)
        return self.take(self.scores >= (thresholds[self.class_ids] if thresholds.ndim else thresholds))


def make_empty_detections() -> Detections:
    return Detections(np.empty((0, 4), np.float32), np.empty(0, np.float32), np.empty(0, np.intp))


@dataclass(frozen=True, eq=False)
class Labels:
    """The ground-truth boxes of one image. Empty means a good part."""

    boxes: np.ndarray  # (N, 4) float32 xyxy pixels
    class_ids: np.ndarray  # (N,) integers

    def __len__(self) -> int:
        return len(self.class_ids)
