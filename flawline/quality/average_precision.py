"""Average precision by COCO's method: ten IoU thresholds, 101 recall levels, 100 detections per image and class."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal, NamedTuple, Sequence

import numpy as np

from flawline.core.boxes import box_area, box_iou, match_overlaps
from flawline.core.detections import Detections, Labels

BoxSize = Literal["small", "medium", "large"]
IOUS = np.linspace(0.5, 0.95, 10)
SIZES: dict[BoxSize, tuple[float, float]] = {  # area ranges in pixels
    "small": (0.0, 32.0**2),
    "medium": (32.0**2, 96.0**2),
    "large": (96.0**2, np.inf),
}
_RECALL_LEVELS = np.linspace(0, 1, 101)
_MAX_DETECTIONS = 100


@dataclass(frozen=True, eq=False)
class Accuracy:
    """Fractions, not points. A class with no label has NaN, and is excluded from the means."""

    ap: np.ndarray  # (classes, 10), at each of IOUS

    @property
    def map50(self) -> float:
        return _compute_mean(self.ap[:, 0])

    @property
    def map50_95(self) -> float:
        return _compute_mean(self.ap)


class ClassRanking(NamedTuple):
    """One class's detections in all images by descending score, up to the last true positive."""

    image_indices: np.ndarray  # (D,)
    hits: np.ndarray  # (10, D) bool: true positives at each of IOUS
    counted: np.ndarray | None  # (10, D) bool: False where a detection is ignored for its size; None if none is
    label_counts: np.ndarray  # (images,)

    def compute_average_precision(self, weights: np.ndarray) -> np.ndarray:
        """(R, 10) for (R, images) integer `weights` that repeat each image. NaN in a row with no label."""
        detection_weights, totals = weights.take(self.image_indices, axis=1), weights @ self.label_counts
        row_indices = np.arange(len(weights))[:, None]
        offsets = row_indices * (int(totals.max()) + 1)  # so that one sorted search serves all rows
        required_hits = _count_required_hits(totals) + offsets
        detection_counts = np.cumsum(detection_weights, axis=1, dtype=np.int32)
        ap = np.empty((len(weights), len(IOUS)))
        for iou_index, hits in enumerate(self.hits):
            if self.counted is not None:
                detection_counts = np.cumsum(detection_weights * self.counted[iou_index], axis=1, dtype=np.int32)
            hit_indices = np.flatnonzero(hits)  # interpolated precision changes only at a true positive
            hit_counts = np.cumsum(detection_weights.take(hit_indices, axis=1), axis=1, dtype=np.int32)
            precision = np.zeros((len(weights), len(hit_indices) + 1))  # the last column is for an unreached recall
            np.divide(hit_counts, np.maximum(detection_counts.take(hit_indices, axis=1), 1), out=precision[:, :-1])
            np.maximum.accumulate(precision[:, ::-1], axis=1, out=precision[:, ::-1])
            positions = np.searchsorted((hit_counts + offsets).ravel(), required_hits) + row_indices
            ap[:, iou_index] = precision.take(positions).mean(axis=1)
        return np.where(totals[:, None] > 0, ap, np.nan)


class _ImageMatches(NamedTuple):
    detections: Detections  # by descending score
    ground_truth: Labels
    overlaps: np.ndarray  # (detections, labels)
    label_indices: np.ndarray  # (10, detections), -1 where unmatched


class MatchedDetections:
    """Each image's low-threshold detections, matched to its labels once for all classes and box sizes."""

    def __init__(self, detections: Sequence[Detections], targets: Sequence[Labels], class_count: int) -> None:
        if len(detections) != len(targets):
            raise ValueError(f"detections for {len(detections)} images, but labels for {len(targets)}")
        self._class_count = class_count
        self._matches = [_match_image(*pair) for pair in zip(detections, targets)]
        selected = [matches.detections for matches in self._matches]
        self._image_indices = np.repeat(np.arange(len(selected)), [len(item) for item in selected])
        scores = np.concatenate([np.empty(0), *(item.scores for item in selected)])
        class_ids = np.concatenate([np.empty(0), *(item.class_ids for item in selected)])
        order = np.lexsort((-scores, class_ids))
        self._class_indices = np.split(order, np.searchsorted(class_ids[order], np.arange(1, class_count)))

    def compute_accuracy(self, size: BoxSize | None = None) -> Accuracy:
        """AP on all labels, or on those of one of SIZES."""
        weights = np.ones((1, len(self._matches)), np.int32)
        return Accuracy(np.concatenate([item.compute_average_precision(weights) for item in self.rank_classes(size)]))

    def rank_classes(self, size: BoxSize | None = None) -> list[ClassRanking]:
        label_counts = np.zeros((self._class_count, len(self._matches)), np.int32)
        hit_blocks, counted_blocks = [np.empty((len(IOUS), 0), bool)], [np.empty((len(IOUS), 0), bool)]
        for image_index, matches in enumerate(self._matches):
            class_ids = matches.ground_truth.class_ids.astype(np.intp)
            if size:
                size_mask = _get_size_mask(matches.ground_truth.boxes, size)
                label_indices = _match_preferring_size(matches, size_mask)
                hit_blocks.append(np.append(size_mask, False)[label_indices])
                is_false_positive = (label_indices < 0) & _get_size_mask(matches.detections.boxes, size)
                counted_blocks.append(hit_blocks[-1] | is_false_positive)
                class_ids = class_ids[size_mask]
            else:
                hit_blocks.append(matches.label_indices >= 0)
            label_counts[:, image_index] = np.bincount(class_ids, minlength=self._class_count)
        hits, counted = np.hstack(hit_blocks), np.hstack(counted_blocks)
        is_hit, rankings = hits.max(axis=0), []
        for indices, counts in zip(self._class_indices, label_counts):
            indices = indices[: np.flatnonzero(is_hit[indices]).max(initial=-1) + 1]
            rankings.append(
                ClassRanking(
                    self._image_indices[indices], hits[:, indices], counted[:, indices] if size else None, counts
                )
            )
        return rankings


def compute_map(detections: Sequence[Detections], targets: Sequence[Labels], class_count: int) -> Accuracy:
    """Accuracy of each image's low-threshold detections."""
    return MatchedDetections(detections, targets, class_count).compute_accuracy()


def compute_same_class_overlaps(detections: Detections, ground_truth: Labels) -> np.ndarray:
    """(detections, labels) IoU, with 0 where the classes differ."""
    return box_iou(detections.boxes, ground_truth.boxes) * (detections.class_ids[:, None] == ground_truth.class_ids)


def _match_image(detections: Detections, ground_truth: Labels) -> _ImageMatches:
    order = np.argsort(-detections.scores, kind="stable")
    if len(order) > _MAX_DETECTIONS:
        class_ids, keep_mask = detections.class_ids[order], np.ones(len(order), bool)
        for class_id in np.flatnonzero(np.bincount(class_ids) > _MAX_DETECTIONS):
            keep_mask[np.flatnonzero(class_ids == class_id)[_MAX_DETECTIONS:]] = False
        order = order[keep_mask]
    detections = detections.take(order)
    overlaps = compute_same_class_overlaps(detections, ground_truth)
    return _ImageMatches(detections, ground_truth, overlaps, match_overlaps(overlaps, IOUS))


def _match_preferring_size(matches: _ImageMatches, size_mask: np.ndarray) -> np.ndarray:
    """COCO prefers a label of the evaluated size. That changes the matching only if a detection overlaps both kinds."""
    overlaps = matches.overlaps
    is_candidate = overlaps >= IOUS[0]
    if not (is_candidate[:, size_mask].any(axis=1) & is_candidate[:, ~size_mask].any(axis=1)).any():
        return matches.label_indices
    return np.stack([match_overlaps(np.where(overlaps >= iou, overlaps + size_mask, 0), iou) for iou in IOUS])


def _count_required_hits(totals: np.ndarray) -> np.ndarray:
    """(R, 101): the fewest true positives whose recall, in floating point as COCO compares it, reaches each level."""
    totals = np.maximum(totals, 1)[:, None]
    counts = np.rint(_RECALL_LEVELS * totals).astype(np.int64)
    return counts + (counts / totals < _RECALL_LEVELS)


def _get_size_mask(boxes: np.ndarray, size: BoxSize) -> np.ndarray:
    min_area, max_area = SIZES[size]
    areas = box_area(boxes)
    return (areas >= min_area) & (areas <= max_area)


def _compute_mean(values: np.ndarray) -> float:
    return 0.0 if np.isnan(values).all() else float(np.nanmean(values))
