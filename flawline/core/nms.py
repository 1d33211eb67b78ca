"""Greedy per-class non-maximum suppression (NMS): OpenCV's, and a sweep with the same results for many boxes."""

from __future__ import annotations

import cv2
import numpy as np

_CLASS_OFFSET = 1e6  # pixels; added to x for each class id, so that boxes of different classes never overlap
_MIN_BOX_SIZE = 1e-3
_XYXY_TO_XYWH = np.array([[1, 0, 0, 0], [0, 1, 0, 0], [-1, 0, 1, 0], [0, -1, 0, 1]], np.float64)
_MIN_SWEEP_BOX_COUNT = 400  # below it, OpenCV's comparison of each box with every kept box is faster
# Beyond these, the boxes form dense clusters, of which few are kept, so OpenCV is fast again.
_MAX_BAND_FRACTION = 0.3
_MAX_BAND_SIZE = 1 << 23
_MAX_PAIRS_PER_BOX = 40
_MAX_ITERATIONS = 40
_MEAN_SIDE_STEPS = 32  # quantization steps per mean box side


def nms(boxes: np.ndarray, scores: np.ndarray, class_ids: np.ndarray, max_iou: float) -> np.ndarray:
    """Return the indices of the (N, 4) xyxy `boxes` that are kept, by descending score.

    A box is suppressed when its IoU with a kept box of its class and of a higher score exceeds `max_iou`. Of equal
    scores, the lower index ranks first. Scores must be positive. There is no limit on the box count and no timeout.
    """
    if len(boxes) <= 1:
        return np.arange(len(boxes))
    keep_indices = _run_sweep_nms(boxes, scores, class_ids, max_iou) if len(boxes) >= _MIN_SWEEP_BOX_COUNT else None
    return run_opencv_nms(boxes, scores, class_ids, max_iou) if keep_indices is None else keep_indices


def run_opencv_nms(boxes: np.ndarray, scores: np.ndarray, class_ids: np.ndarray, max_iou: float) -> np.ndarray:
    columns = _XYXY_TO_XYWH.dot(boxes.T)
    columns[0] += class_ids * _CLASS_OFFSET
    if np.count_nonzero(sides := columns[2:]) < sides.size:  # OpenCV treats any two empty boxes as identical
        sides[sides == 0] = _MIN_BOX_SIZE
    xywh = list(zip(*columns.tolist()))  # OpenCV parses tuples twice as fast as the rows of an array
    return np.asarray(cv2.dnn.NMSBoxes(xywh, scores.tolist(), 0.0, max_iou), np.intp).reshape(-1)


def _run_sweep_nms(boxes: np.ndarray, scores: np.ndarray, class_ids: np.ndarray, max_iou: float) -> np.ndarray | None:
    """Compute the IoU only of boxes whose edges are close. Returns None where OpenCV is the better choice."""
    sort_keys = boxes[:, 0] + class_ids * _CLASS_OFFSET
    x_order = sort_keys.argsort()
    edges = boxes.take(x_order, 0).T.astype(np.float64, order="C")
    sides = edges[2:] - edges[:2]
    if not sides.min() > 0 or (pairs := _find_close_pairs(sort_keys.take(x_order), edges, sides, max_iou)) is None:
        return None
    first, second = (edges.take(indices, 1) for indices in pairs)
    overlap = np.maximum(np.minimum(first[2:], second[2:]) - np.maximum(first[:2], second[:2]), 0)
    intersections, areas = overlap[0] * overlap[1], sides[0] * sides[1]
    distances = 1 - intersections / (areas.take(pairs[0]) + areas.take(pairs[1]) - intersections)
    overlapping = (1 - distances.astype(np.float32) > np.float32(max_iou)).nonzero()[0]  # rounded as OpenCV does

    # Positive float32 values keep their order as integers, so one integer sort ranks by score and then by index.
    score_keys = -scores.astype(np.float32).view(np.int32).astype(np.int64) << 32 | np.arange(len(scores))
    first_indices, second_indices = (x_order.take(indices.take(overlapping)) for indices in pairs)
    has_first_priority = score_keys.take(first_indices) < score_keys.take(second_indices)
    suppressor_indices = np.where(has_first_priority, first_indices, second_indices)
    suppressed_indices = first_indices + second_indices - suppressor_indices
    # Greedy NMS is the only fixed point of "a box is kept unless a kept box suppresses it".
    is_kept = np.ones(len(boxes), bool)
    for _ in range(_MAX_ITERATIONS):
        previous, is_kept = is_kept, np.ones(len(boxes), bool)
        is_kept[suppressed_indices.compress(previous.take(suppressor_indices))] = False
        if is_kept.tobytes() == previous.tobytes():
            return (np.sort(score_keys.compress(is_kept)) & 0xFFFFFFFF).astype(np.intp)
    return None


def _find_close_pairs(
    sort_keys: np.ndarray, edges: np.ndarray, sides: np.ndarray, max_iou: float
) -> tuple[np.ndarray, np.ndarray] | None:
    """Return index pairs that include all with an IoU above `max_iou`, for (4, N) edges sorted by `sort_keys`.

    In such a pair, the later left edge is within (1 - max_iou) of the earlier box's width, and every other edge is
    within (1 / max_iou - 1) of its side.
    """
    box_count = len(sort_keys)
    window_ends = sort_keys.searchsorted(sort_keys + (1.001 - max_iou) * sides[0], "right")
    window_sizes = window_ends - np.arange(1, box_count + 1)
    band_width = int(window_sizes.max())
    if band_width > min(box_count * _MAX_BAND_FRACTION, _MAX_BAND_SIZE / box_count):
        return None
    # The top, right and bottom edges are compared as bytes. They wrap around, which adds pairs but loses none.
    scale = _MEAN_SIDE_STEPS * sides.size / sides.sum()
    quantized = np.zeros((3, box_count + band_width), np.uint8)
    quantized[:, :box_count] = ((edges[1:] - edges.min()) * scale).astype(np.int64)
    tolerances = (sides * (scale * (1.001 / max_iou - 1))).astype(np.int64) + 1
    offsets, ranges = tolerances.astype(np.uint8), np.minimum(2 * tolerances, 255).astype(np.uint8)
    # Element (k, i) of a band compares box i with box i + k + 1.
    is_close = np.arange(band_width, dtype=np.uint16)[:, None] < window_sizes.astype(np.uint16)
    differences = np.empty_like(is_close, np.uint8)
    for values, axis in zip(quantized, (1, 0, 1)):
        band: np.ndarray = np.ndarray(is_close.shape, np.uint8, values, offset=min(1, band_width), strides=(1, 1))
        np.subtract(band, values[:box_count] - offsets[axis], out=differences)
        is_close &= differences <= ranges[axis]
    positions = is_close.reshape(-1).nonzero()[0]
    if len(positions) > _MAX_PAIRS_PER_BOX * box_count:
        return None
    band_rows = positions // box_count
    indices = positions - band_rows * box_count
    return indices, indices + band_rows + 1
