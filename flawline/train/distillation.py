"""Label-space distillation, which works between any two networks and needs one inference pass over the images."""

from __future__ import annotations

import dataclasses

import numpy as np

from flawline.core.boxes import match_overlaps
from flawline.core.detections import Detections
from flawline.data.dataset import Sample
from flawline.quality.average_precision import compute_same_class_overlaps

_MATCH_IOU = 0.6


def blend_teacher_boxes(
    sample: Sample, detections: Detections, size_hw: tuple[int, ...], teacher_weight: float
) -> Sample:
    """Return `sample` with each box interpolated by `teacher_weight` toward the teacher's matching detection.

    The teacher's boxes are more consistent than manual labels, so the blend is easier to fit. The teacher's false
    negatives and false positives remove and add no labels.
    """
    ground_truth = sample.get_pixel_labels(size_hw)
    matches = match_overlaps(compute_same_class_overlaps(detections, ground_truth), _MATCH_IOU)
    boxes = sample.boxes.copy()
    teacher_boxes = detections.boxes[matches >= 0] / np.array(size_hw[1::-1] * 2, np.float32)
    boxes[matches[matches >= 0]] += teacher_weight * (teacher_boxes - boxes[matches[matches >= 0]])
    return dataclasses.replace(sample, boxes=boxes)
