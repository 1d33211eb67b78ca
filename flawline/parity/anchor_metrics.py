"""Scores and boxes at the same anchors, before NMS. Their means separate a systematic error from rounding noise."""

from __future__ import annotations

import math
from collections import Counter
from typing import NamedTuple

import numpy as np

from flawline.bundle.gate_schema import ChangeKind, ClassParity
from flawline.parity.detection_diff import RawOutputs
from flawline.parity.tolerances import Check, Tolerances

CANDIDATE_SCORE = 0.1  # anchors are compared where either score reaches this, or the class's threshold if lower
_LARGE_BOX_SIZE = 200  # pixels; above it, the tolerances on boxes grow in proportion


class AnchorSamples(NamedTuple):
    """N (anchor, class) pairs from any number of images."""

    image_indices: np.ndarray
    class_ids: np.ndarray
    reference_scores: np.ndarray  # PyTorch's
    actual_scores: np.ndarray
    shifts: np.ndarray  # (N, 4) pixels; NaN where the reference score is low, since training ignores those boxes
    box_sizes: np.ndarray  # mean of the reference box's width and height

    @classmethod
    def from_outputs(
        cls, image_index: int, reference: RawOutputs, actual: RawOutputs, min_scores: np.ndarray
    ) -> AnchorSamples:
        """`min_scores` has one value for each class."""
        (reference_boxes, reference_scores), (actual_boxes, actual_scores) = reference, actual
        anchors, class_ids = np.nonzero(np.maximum(reference_scores, actual_scores) >= min_scores)
        boxes, scores = reference_boxes[anchors], reference_scores[anchors, class_ids]
        return cls(
            image_indices=np.full(len(anchors), image_index),
            class_ids=class_ids,
            reference_scores=scores,
            actual_scores=actual_scores[anchors, class_ids],
            shifts=np.where((scores >= min_scores[class_ids])[:, None], actual_boxes[anchors] - boxes, np.nan),
            box_sizes=(boxes[:, 2:] - boxes[:, :2]).mean(axis=1),
        )


def compute_class_parity(samples: AnchorSamples, detection_count: int, changes: Counter[ChangeKind]) -> ClassParity:
    reference, actual = samples.reference_scores.astype(float), samples.actual_scores.astype(float)
    shifts = samples.shifts[~np.isnan(samples.shifts[:, 0])].astype(float)
    return ClassParity(
        detections=detection_count,
        lost=changes["lost"],
        gained=changes["gained"],
        class_changed=changes["class changed"],
        candidates=len(reference),
        score_ratio=float(actual.sum() / max(reference.sum(), 1e-3)) if len(reference) else 1.0,
        score_drift=float(np.abs(actual - reference).mean()) if len(reference) else 0.0,
        box_shift=float(max(shifts.mean(axis=0), key=abs)) if len(shifts) else 0.0,
        box_error=float(np.abs(shifts).mean()) if len(shifts) else 0.0,
    )


def check_anchors(
    parity: ClassParity, samples: AnchorSamples, tolerances: Tolerances, max_shift_scale: float = math.inf
) -> list[Check]:
    """Rounding noise averages out over images and a systematic error does not, so few images get wider tolerances."""
    tolerance_scale = 1 + 4 / max(len(set(samples.image_indices.tolist())), 1)
    sample_count = max(len(samples.box_sizes), 1)
    box_size_scale = max(1.0, float(samples.box_sizes.sum()) / sample_count / _LARGE_BOX_SIZE)
    # A ratio of low scores means little, so it counts only where the mean signed difference is large too.
    score_bias = abs(float((samples.actual_scores - samples.reference_scores).sum())) / sample_count
    ratio_error = abs(parity.score_ratio - 1) / (tolerances.score_ratio * tolerance_scale)
    allowed_changes = math.ceil(tolerances.changed * max(parity.detections, 1))
    return [
        Check(
            "changed",
            (parity.lost + parity.gained + parity.class_changed) / (allowed_changes + 0.5),
            f"of PyTorch's {parity.detections} detections, {parity.lost} lost and {parity.class_changed} given "
            f"another class; {parity.gained} gained",
        ),
        Check(
            "score_ratio",
            min(ratio_error, score_bias / tolerances.score_drift),
            f"scores are {parity.score_ratio:.3f} times PyTorch's",
        ),
        Check(
            "score_drift",
            parity.score_drift / (tolerances.score_drift * tolerance_scale),
            f"scores drift by {parity.score_drift:.3f} on average",
        ),
        Check(
            "box_shift",
            abs(parity.box_shift) / (tolerances.box_shift * min(tolerance_scale, max_shift_scale) * box_size_scale),
            f"boxes are shifted by {parity.box_shift:+.2f} px",
        ),
        Check(
            "box_error",
            parity.box_error / (tolerances.box_error * tolerance_scale * box_size_scale),
            f"box sides are off by {parity.box_error:.2f} px on average",
        ),
    ]
