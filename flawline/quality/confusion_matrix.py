"""The confusion matrix at a bundle's thresholds."""

from __future__ import annotations

from typing import Sequence

import numpy as np

from flawline.core.boxes import box_iou, match_overlaps
from flawline.core.detections import Detections, Labels
from flawline.quality.average_precision import compute_same_class_overlaps

MATCH_IOU = 0.5


def get_detected_mask(detections: Detections, ground_truth: Labels) -> np.ndarray:
    """(labels,) whether each label is matched by a detection of its own class."""
    return np.isin(
        np.arange(len(ground_truth)), match_overlaps(compute_same_class_overlaps(detections, ground_truth), MATCH_IOU)
    )


def compute_confusion_matrix(
    detections: Sequence[Detections], targets: Sequence[Labels], class_count: int
) -> np.ndarray:
    """Counts by [labelled class, detected class]. The last row holds false positives, and the last column missed boxes.

    Detections of the right class are matched first, so the diagonal agrees with `get_detected_mask`.
    """
    counts = np.zeros((class_count + 1, class_count + 1), np.int64)
    for image_detections, ground_truth in zip(detections, targets):
        label_indices = match_overlaps(compute_same_class_overlaps(image_detections, ground_truth), MATCH_IOU)
        unmatched, available = label_indices < 0, ~np.isin(np.arange(len(ground_truth)), label_indices)
        label_indices[unmatched] = match_overlaps(
            box_iou(image_detections.boxes[unmatched], ground_truth.boxes) * available, MATCH_IOU
        )
        label_class_ids = np.append(ground_truth.class_ids, class_count)
        np.add.at(counts, (label_class_ids[label_indices], image_detections.class_ids), 1)
        np.add.at(counts[:, -1], np.delete(ground_truth.class_ids, label_indices[label_indices >= 0]), 1)
    return counts
