"""Detections that were lost, gained or given another class, against a reference."""

from __future__ import annotations

from typing import Tuple

import numpy as np

from flawline.bundle.gate_schema import Change, ChangeKind
from flawline.core.boxes import box_iou, match_overlaps
from flawline.core.detections import Detections
from flawline.core.postprocess import Selector

_MATCH_IOU = 0.5
RawOutputs = Tuple[np.ndarray, np.ndarray]  # boxes (A, 4) and scores (A, classes), as a backend returns them


def match_detections(reference: Detections, actual: Detections) -> tuple[np.ndarray, np.ndarray]:
    """For each reference detection, the index of its match in `actual` or -1: within its class, and in another."""
    overlaps = box_iou(reference.boxes, actual.boxes)
    same_class = match_overlaps(overlaps * (reference.class_ids[:, None] == actual.class_ids), _MATCH_IOU)
    overlaps[same_class >= 0] = 0
    overlaps[:, same_class[same_class >= 0]] = 0
    return same_class, match_overlaps(overlaps, _MATCH_IOU)


def count_changed(reference: Detections, actual: Detections) -> int:
    """Detections lost plus detections gained. A change of class counts as one of each."""
    same_class, _ = match_detections(reference, actual)
    return len(reference) + len(actual) - 2 * int((same_class >= 0).sum())


def find_changes(
    image_index: int, reference: RawOutputs, actual: RawOutputs, selector: Selector, margin: float
) -> list[Change]:
    """The detections that differ after `selector` is applied to both outputs.

    A change is within tolerance if its anchor kept its box, and its score moved by at most `margin`: the threshold or
    an NMS tie then decided it.
    """
    (reference_boxes, reference_scores), (actual_boxes, actual_scores) = reference, actual
    reference_anchors, expected = selector.select_with_anchors(*reference)
    actual_anchors, detections = selector.select_with_anchors(*actual)

    def make_change(kind: ChangeKind, anchor: int, class_id: int, box: np.ndarray) -> Change:
        reference_score, score = float(reference_scores[anchor, class_id]), float(actual_scores[anchor, class_id])
        same_box = box_iou(reference_boxes[[anchor]], actual_boxes[[anchor]]).item() >= _MATCH_IOU
        within_tolerance = same_box and abs(score - reference_score) <= margin
        return Change(kind, image_index, tuple(box.tolist()), int(class_id), reference_score, score, within_tolerance)

    same_class, other_class = match_detections(expected, detections)
    changes = []
    for index in np.flatnonzero(same_class < 0):
        kind: ChangeKind = "lost" if other_class[index] < 0 else "class changed"
        changes.append(make_change(kind, reference_anchors[index], expected.class_ids[index], expected.boxes[index]))
    for index in np.setdiff1d(np.arange(len(detections)), np.concatenate([same_class, other_class])):
        changes.append(
            make_change("gained", actual_anchors[index], detections.class_ids[index], detections.boxes[index])
        )
    return changes
