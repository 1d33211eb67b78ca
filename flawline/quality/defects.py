"""Single defects: sampling one from each part, and scoring it by the detections on it alone."""

from __future__ import annotations

import random
from dataclasses import dataclass
from itertools import groupby
from typing import NamedTuple, Sequence

import numpy as np

from flawline.core.boxes import box_area, box_iou
from flawline.core.detections import Detections, Labels
from flawline.core.postprocess import Thresholds
from flawline.quality.confusion_matrix import MATCH_IOU
from flawline.quality.parts import EvaluationImage, Parts

_MIN_IOU = 0.1  # a detection that overlaps a label less than this, and is mostly outside it, is not on it
_MIN_INSIDE_FRACTION = 0.5


class Defect(NamedTuple):
    """A minimal set of labels that fails a part: one label, or `max_count + 1` labels of a class with a count rule."""

    image_index: int
    class_id: int
    label_indices: list[int]


class SampleIndices(NamedTuple):
    """Indices of defects, at most one from each part, so that the defects of one array are independent."""

    overall: np.ndarray  # one of any class from each defective part
    by_class: dict[int, np.ndarray]  # one from each part that has a defect of the class

    @classmethod
    def from_random_keys(cls, part_indices: np.ndarray, class_ids: np.ndarray, keys: np.ndarray) -> SampleIndices:
        """Select the defect with the lowest key. The arguments have one entry for each defect."""

        def select_first_per_part(indices: np.ndarray) -> np.ndarray:
            return indices[np.unique(part_indices[indices], return_index=True)[1]]

        order = np.argsort(keys, kind="stable")
        by_class = {
            class_id: select_first_per_part(order[class_ids[order] == class_id])
            for class_id in np.unique(class_ids).tolist()
        }
        return cls(select_first_per_part(order), by_class)


@dataclass(frozen=True, eq=False)
class DefectSet:
    """All defects in the inspected images of `parts`."""

    parts: Parts
    defects: list[Defect]
    part_indices: np.ndarray  # (defects,)
    sample: SampleIndices

    @classmethod
    def from_parts(cls, parts: Parts, thresholds: Thresholds, refused_mask: np.ndarray) -> DefectSet:
        """The sample is seeded by each image's hash, so it depends on neither the model nor the order of the files.

        Images in the (images,) `refused_mask` are excluded: a refusal is no evidence that the model detects a defect.
        """
        defects, keys = [], []
        for image_index in np.flatnonzero(~refused_mask).tolist():
            image = parts.images[image_index]
            rng = random.Random(min(image.image_hashes))
            for rule, indices, _ in image.find_violations(image.ground_truth, thresholds):
                if rule.max_count:
                    label_sets = [sorted(indices, key=lambda _: rng.random())[: rule.max_count + 1]]
                else:
                    label_sets = [[index] for index in indices]
                defects += [Defect(image_index, rule.class_id, label_indices) for label_indices in label_sets]
                keys += [rng.random() for _ in label_sets]
        part_indices = parts.part_indices[np.array([defect.image_index for defect in defects], np.intp)]
        class_ids = np.array([defect.class_id for defect in defects], np.intp)
        return cls(
            parts, defects, part_indices, SampleIndices.from_random_keys(part_indices, class_ids, np.array(keys))
        )

    def compute_scores(self, detections: Sequence[Detections], thresholds: Thresholds) -> np.ndarray:
        """(defects, classes) `compute_violation_scores` of the detections on each defect, given each image's."""
        rows = [np.zeros((0, len(thresholds.conf)), np.float32)]
        for image_index, defects in groupby(self.defects, lambda defect: defect.image_index):
            image, image_detections = self.parts.images[image_index], detections[image_index]
            is_on_label = assign_detections(image_detections, image.ground_truth)
            for defect in defects:
                on_defect = image_detections.take(is_on_label[:, defect.label_indices].any(axis=1))
                rows.append(compute_violation_scores(image, on_defect, thresholds)[None])
        return np.concatenate(rows)


def assign_detections(detections: Detections, ground_truth: Labels) -> np.ndarray:
    """(detections, labels) whether a detection is on a label, whatever their classes.

    It is on the label that it overlaps most, so a detection of a neighboring defect does not count for this one.
    """
    overlaps = box_iou(detections.boxes, ground_truth.boxes)
    areas = box_area(detections.boxes)[:, None]
    intersections = overlaps * (areas + box_area(ground_truth.boxes)) / (1 + overlaps)
    is_close = (overlaps >= _MIN_IOU) | (intersections > _MIN_INSIDE_FRACTION * areas)
    return (overlaps >= MATCH_IOU) | (is_close & (overlaps == overlaps.max(axis=1, keepdims=True, initial=0)))


def compute_violation_scores(image: EvaluationImage, detections: Detections, thresholds: Thresholds) -> np.ndarray:
    """(classes,) the highest threshold at which `detections` still break each class's rule, or 0 if they do not."""
    scores = np.zeros(len(thresholds.conf), np.float32)
    for rule, indices, _ in image.find_violations(detections, thresholds):
        scores[rule.class_id] = np.sort(detections.scores[indices])[-1 - rule.max_count]
    return scores
