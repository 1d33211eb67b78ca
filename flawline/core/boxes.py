"""Box geometry and matching. Boxes are (N, 4) xyxy arrays; N may be 0, and no function modifies its inputs."""

from __future__ import annotations

import numpy as np


def box_area(boxes: np.ndarray) -> np.ndarray:
    """Return (N,) areas, in float64 so that half-precision boxes cannot overflow."""
    sides = np.maximum(boxes[:, 2:].astype(np.float64) - boxes[:, :2], 0)
    return sides[:, 0] * sides[:, 1]


def box_intersection(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Return the (N, M) float64 areas that each box in `first` shares with each box in `second`."""
    top_left = np.maximum(first[:, None, :2], second[None, :, :2]).astype(np.float64)
    sides = np.maximum(np.minimum(first[:, None, 2:], second[None, :, 2:]) - top_left, 0)
    return sides[..., 0] * sides[..., 1]


def box_iou(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Return the (N, M) intersection over union of each box in `first` with each box in `second`."""
    intersection = box_intersection(first, second)
    return intersection / np.maximum(box_area(first)[:, None] + box_area(second)[None] - intersection, 1e-12)


def is_contained(boxes: np.ndarray, regions: np.ndarray) -> np.ndarray:
    """Return whether each (..., 4) box lies within its (..., 4) region, with broadcasting."""
    return np.asarray(((boxes[..., :2] >= regions[..., :2]) & (boxes[..., 2:] <= regions[..., 2:])).all(axis=-1))


def clip_boxes(boxes: np.ndarray, region: np.ndarray) -> np.ndarray:
    """Return `boxes` clipped to the (4,) xyxy `region`."""
    return np.minimum(np.maximum(boxes, region[[0, 1, 0, 1]]), region[[2, 3, 2, 3]])


def match_overlaps(overlaps: np.ndarray, min_iou: float | np.ndarray) -> np.ndarray:
    """Match rows to columns one to one, as COCO does: each row in turn gets the unmatched column of the highest IoU.

    `overlaps` is (N, M), with rows in order of priority and forbidden pairs set to 0. Returns each row's column, or -1:
    (N,) for one threshold, (T, N) for an array of T thresholds.
    """
    thresholds = np.atleast_1d(min_iou)
    columns = np.full((len(thresholds), len(overlaps)), -1, np.intp)
    unmatched = np.ones((len(thresholds), overlaps.shape[1]), bool)
    threshold_indices = np.arange(len(thresholds))
    for row in np.flatnonzero((overlaps >= thresholds.min()).any(axis=1)):
        eligible_overlaps = np.where(unmatched, overlaps[row], -1.0)
        best_columns = eligible_overlaps.argmax(axis=1)
        is_match = eligible_overlaps[threshold_indices, best_columns] >= thresholds
        columns[is_match, row] = best_columns[is_match]
        unmatched[threshold_indices[is_match], best_columns[is_match]] = False
    return columns if np.ndim(min_iou) else columns[0]
