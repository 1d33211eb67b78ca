"""The individual mistakes of an evaluation: missed defects, false rejects and likely label errors."""

from __future__ import annotations

from typing import List, Literal, Optional, Sequence

import numpy as np

from flawline.core.boxes import box_iou
from flawline.core.detections import Detections, Labels
from flawline.core.files import make_printable
from flawline.core.nms import nms
from flawline.core.postprocess import DEFAULT_CONF
from flawline.core.schema import Record
from flawline.quality.confusion_matrix import MATCH_IOU
from flawline.quality.defects import assign_detections
from flawline.quality.parts import EvaluationImage

MistakeKind = Literal["escape", "missed defect", "false reject", "refused", "missing label", "wrong class", "wrong box"]


class Mistake(Record, frozen=True):
    kind: MistakeKind
    source: str  # the image's path
    box: Optional[List[float]] = None  # xyxy in frame pixels: the label of a missed defect, otherwise the detection
    label: Optional[str] = None  # the labelled class
    detected: Optional[str] = None  # the detected class
    score: Optional[float] = None
    error: Optional[str] = None  # why the image was refused


class Mistakes(Record, frozen=True):
    missed_defects: List[Mistake]  # those whose part passes first
    false_rejects: List[Mistake]  # one for each part, by descending score
    label_errors: List[Mistake]  # most likely first


def round_box(box: np.ndarray) -> list[float]:
    return [round(side, 1) for side in box.tolist()]


def find_label_errors(
    images: Sequence[EvaluationImage], detections: Sequence[Detections], classes: Sequence[str]
) -> list[Mistake]:
    """Confident detections that disagree with the labels, given each image's low-threshold detections."""
    ranked_errors = []
    for image, image_detections in zip(images, detections):
        if image.labelled:
            ranked_errors += _find_image_label_errors(
                make_printable(str(image.path)), image_detections, image.ground_truth, classes
            )
    return [mistake for _, mistake in sorted(ranked_errors, key=lambda item: -item[0])]


def _find_image_label_errors(
    source: str, detections: Detections, labels: Labels, classes: Sequence[str]
) -> list[tuple[float, Mistake]]:
    """Each error with its rank: the detection's score, less the score of the best detection that fits the label."""
    overlaps, is_on_label = box_iou(detections.boxes, labels.boxes), assign_detections(detections, labels)
    is_match = (overlaps >= MATCH_IOU) & (detections.class_ids[:, None] == labels.class_ids)
    label_support = (is_match * detections.scores[:, None]).max(axis=0, initial=0)
    confident = np.flatnonzero(detections.scores >= DEFAULT_CONF)
    distinct = nms(detections.boxes[confident], detections.scores[confident], np.zeros_like(confident), MATCH_IOU)
    errors = []
    for index in confident[distinct]:
        if is_match[index].any():
            continue
        class_id, score = detections.class_ids[index], float(detections.scores[index])
        kind: MistakeKind = "missing label"
        label, rank = None, score
        if is_on_label[index].any():
            label_index = overlaps[index].argmax()
            iou = overlaps[index, label_index]
            if labels.class_ids[label_index] == class_id:
                kind, label, rank = "wrong box", classes[class_id], (score - label_support[label_index]) * (1 - iou)
            elif iou >= MATCH_IOU or label_support[label_index] < DEFAULT_CONF:
                kind, label = "wrong class", classes[labels.class_ids[label_index]]
                rank = score - label_support[label_index]
        if rank >= DEFAULT_CONF:
            box = round_box(detections.boxes[index])
            errors.append((rank, Mistake(kind, source, box, label, classes[class_id], round(score, 4))))
    return errors
