"""From the network's outputs to detections: thresholding, class selection and NMS, for every backend and stage."""

from __future__ import annotations

import math
from functools import lru_cache
from typing import List, NamedTuple, Optional, Sequence

import numpy as np

from flawline.core.acceptance_rules import NO_RULES, AcceptanceRules
from flawline.core.detections import Detections, make_empty_detections
from flawline.core.errors import InspectionError
from flawline.core.nms import nms
from flawline.core.schema import Record

DEFAULT_CONF = 0.25
DEFAULT_IOU = 0.7
SCORING_CONF = 0.001  # low enough for a complete precision-recall curve
_MAX_CAPPED_CANDIDATES, _PIXELS_PER_CAP = 3000, 640 * 640  # mAP counts an image's 100 best detections of each class
_SIGMOID_TOLERANCE = 1e-3  # approximated sigmoids overshoot 0 and 1 slightly
_ONE_BITS = int(np.float32(1).view(np.uint32))


def describe_invalid_outputs(boxes: np.ndarray, scores: np.ndarray) -> str | None:
    """Describe outputs that a working network cannot produce and that could read as a good part. None if valid."""
    min_score, max_score = float(scores.min()), float(scores.max())
    if math.isnan(max_score):
        return "NaN scores"
    if min_score < -_SIGMOID_TOLERANCE or max_score > 1 + _SIGMOID_TOLERANCE or (min_score < 0 and max_score <= 0):
        return f"scores from {min_score:g} to {max_score:g}, outside 0 to 1"
    if max_score == 0:
        return "all-zero scores"
    return None if np.isfinite(boxes).all() else "NaN or infinite boxes"


def _validate_outputs(boxes: np.ndarray, scores: np.ndarray) -> None:
    if failure := describe_invalid_outputs(boxes, scores):
        raise InspectionError(
            f"The network produced {failure}", "Run `flawline verify BUNDLE` and select a precision that passes."
        )


class Candidates(NamedTuple):
    """Copies of the network's outputs at the anchors where some score is at least `min_score`."""

    anchors: np.ndarray  # (N,) ascending indices
    boxes: np.ndarray  # (N, 4) float32 xyxy in network pixels
    scores: np.ndarray  # (N, classes) float32
    min_score: float


def extract_candidates(boxes: np.ndarray, scores: np.ndarray, min_score: float) -> Candidates:
    """Threshold (A, 4) boxes and (A, classes) scores. Raises InspectionError for an invalid score or candidate box."""
    # Compare scores as uint32: non-negative float32 values keep their order, and NaN and negative values compare above
    # 1.0, so one pass finds both candidates and invalid scores.
    scores = scores.astype(np.float32, copy=False)
    anchors = (scores.view(np.uint32) >= _get_bits(min_score)).ravel().nonzero()[0] // scores.shape[1]
    if 1 in (is_repeat := anchors[1:] == anchors[:-1]).tobytes():
        anchors = np.concatenate([anchors[:1], anchors[1:][~is_repeat]])
    candidate_boxes, candidate_scores = boxes.take(anchors, 0).astype(np.float32, copy=False), scores.take(anchors, 0)
    if len(anchors) and not _are_candidates_valid(candidate_boxes, candidate_scores.view(np.uint32)):
        _validate_outputs(boxes, scores)
        mask = candidate_scores.max(axis=1) >= np.float32(min_score)  # drops the slightly negative scores
        return Candidates(anchors[mask], candidate_boxes[mask], candidate_scores[mask], min_score)
    return Candidates(anchors, candidate_boxes, candidate_scores, min_score)


def _are_candidates_valid(boxes: np.ndarray, score_bits: np.ndarray) -> bool:
    """`argmax` and `argmin` select a NaN too, and have a fraction of the call overhead of a reduction."""
    box_range = boxes.item(boxes.argmax()) - boxes.item(boxes.argmin())
    return score_bits.item(score_bits.argmax()) <= _ONE_BITS and math.isfinite(box_range)


@lru_cache(maxsize=16)
def _get_bits(score: float) -> np.ndarray:
    return np.array(score, np.float32).view(np.uint32)


def extract_validated_candidates(boxes: np.ndarray, scores: np.ndarray, min_score: float) -> Candidates:
    """As `extract_candidates`, but an empty result, which passes a part, requires all outputs to be valid."""
    candidates = extract_candidates(boxes, scores, min_score)
    # The extraction has shown that every score is in [0, min_score), so one positive score validates them all.
    if not len(candidates.anchors) and not (scores[0, 0] > 0 and math.isfinite(boxes.sum(dtype=np.float32))):
        _validate_outputs(boxes, scores)
    return candidates


class Selector:
    """Thresholds the network's outputs, assigns each candidate its best class and applies NMS.

    `conf` is one positive threshold, or one for each class. A class in `benign` never takes an anchor from a defect
    class that reaches its threshold there, so a part fails exactly when some defect score reaches its threshold.
    Likewise a class in `tolerated`, which has a size or count rule, never takes an anchor from a class without one.

    `is_capped` is for metrics at `SCORING_CONF`, never for a verdict: every anchor of an undertrained network reaches
    that threshold, and NMS is quadratic. Only the best candidates then enter NMS, which omits the detections with the
    lowest scores and changes no other.
    """

    def __init__(
        self,
        conf: float | Sequence[float],
        iou: float = DEFAULT_IOU,
        benign: Sequence[int] = (),
        tolerated: Sequence[int] = (),
        is_capped: bool = False,
    ) -> None:
        self.conf = np.asarray(conf, np.float32)
        self.iou, self._is_capped = iou, is_capped
        self.min_score = float(self.conf.min())
        self._benign, self._tolerated = list(benign), list(tolerated)
        self._ranks_by_class = bool(benign) or bool(tolerated) or self.min_score < self.conf.max()

    @classmethod
    def from_thresholds(cls, thresholds: Thresholds) -> Selector:
        tolerated = (thresholds.rules or NO_RULES).tolerated_class_ids
        return cls(thresholds.conf, thresholds.iou, thresholds.benign, tolerated)

    def select_candidates(self, candidates: Candidates, input_pixel_count: int = 0) -> tuple[np.ndarray, Detections]:
        """Return each detection's anchor, and the detections in network pixels. A larger input raises the cap."""
        anchors, boxes, scores, min_score = candidates
        if self.min_score < min_score and self.min_score < np.float32(min_score):
            raise ValueError(f"the threshold {self.min_score:g} is below the candidates' min_score {min_score:g}")
        if not len(anchors):
            return anchors, make_empty_detections()
        ranks = scores
        if self._ranks_by_class or self.min_score > min_score:
            ranks = np.where(scores >= self.conf, scores, -np.inf)
            ranks[:, self._tolerated] -= 2
            ranks[:, self._benign] -= 4
            mask = ranks.max(axis=1) > -np.inf
            anchors, boxes, scores, ranks = anchors[mask], boxes[mask], scores[mask], ranks[mask]
        class_ids = ranks.argmax(axis=1)
        class_scores = scores.take(np.arange(0, scores.size, scores.shape[1]) + class_ids)
        if self._is_capped:
            max_count = int(_MAX_CAPPED_CANDIDATES * max(1, input_pixel_count / _PIXELS_PER_CAP))
            indices = np.sort(np.argsort(-class_scores, kind="stable")[:max_count])
            keep_indices = indices[nms(boxes[indices], class_scores[indices], class_ids[indices], self.iou)]
        else:
            keep_indices = nms(boxes, class_scores, class_ids, self.iou)
        return anchors.take(keep_indices), Detections(
            boxes.take(keep_indices, 0), class_scores.take(keep_indices), class_ids.take(keep_indices)
        )

    def select_with_anchors(self, boxes: np.ndarray, scores: np.ndarray) -> tuple[np.ndarray, Detections]:
        """`select_candidates` for (A, 4) boxes and (A, classes) scores, which may be all zero."""
        return self.select_candidates(extract_candidates(boxes, scores, self.min_score))

    def __call__(self, boxes: np.ndarray, scores: np.ndarray) -> Detections:
        """Return new float32 detections in network pixels. Raises InspectionError for invalid outputs."""
        return self.select_candidates(extract_validated_candidates(boxes, scores, self.min_score))[1]


class Thresholds(Record, frozen=True):
    conf: List[float]  # one for each class
    iou: float  # for NMS
    benign: List[int]  # ids of the classes that are not defects, and so never fail a part
    rules: Optional[AcceptanceRules] = None  # None: any detection of a defect class fails the part

    def __post_init__(self) -> None:
        if not all(0 < value <= 1 for value in [*self.conf, self.iou]):
            raise ValueError("thresholds must be above 0 and at most 1")
        if not set(self.benign) <= set(range(len(self.conf))):
            raise ValueError("benign must list class ids")
        if self.rules and not all(0 <= rule.class_id < len(self.conf) for rule in self.rules.classes):
            raise ValueError("rules must name class ids")
