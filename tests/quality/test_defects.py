from pathlib import Path

import numpy as np
import pytest

from flawline.core.acceptance_rules import AcceptanceRules, ClassRule
from flawline.core.postprocess import Thresholds
from flawline.quality.defects import DefectSet
from flawline.quality.mistakes import find_label_errors
from flawline.quality.parts import EvaluationImage, Parts
from tests.quality.synthetic_detections import make_detections, make_labels

BOXES = [[left, 0, left + 20, 20] for left in (0, 15, 100, 200)]


def make_images(boxes, class_ids, count=1):
    labels = make_labels(boxes, class_ids)
    return [EvaluationImage(Path(f"{index}.png"), labels, {f"hash{index}"}, True) for index in range(count)]


def make_defect_set(images, rules=()):
    thresholds = Thresholds([0.25] * 2, 0.7, [], AcceptanceRules(list(rules)))
    return DefectSet.from_parts(Parts.from_images(images), thresholds, np.zeros(len(images), bool)), thresholds


@pytest.mark.parametrize(
    ("box", "expected_scores"),
    [
        (BOXES[0], [0.5, 0, 0]),  # it also overlaps the second label
        ([105, 5, 109, 9], [0, 0, 0.5]),
        ([0, 0, 300, 300], [0, 0, 0]),
        (BOXES[3], [0, 0, 0]),
    ],
)
def test_defect_is_caught_only_by_detection_on_it(box, expected_scores):
    defects, thresholds = make_defect_set(make_images(BOXES[:3], [0, 0, 0]))
    assert defects.compute_scores([make_detections(box, [0.5], [1])], thresholds)[:, 1].tolist() == expected_scores


def test_detection_below_min_size_does_not_catch_defect():
    defects, thresholds = make_defect_set(make_images([BOXES[0], [50, 0, 60, 10]], [0, 0]), [ClassRule(0, 18)])
    detections = make_detections([[2, 2, 18, 18], BOXES[0]], [0.9, 0.5], [0, 0])
    assert defects.compute_scores([detections], thresholds).tolist() == [[0.5, 0]]


def test_count_rule_defect_needs_all_its_labels_detected():
    defects, thresholds = make_defect_set(make_images(BOXES[1:], [0, 0, 0]), [ClassRule(0, max_count=2)])
    detections = make_detections(BOXES[1:], [0.9, 0.75, 0.5], [0, 0, 0])
    assert defects.compute_scores([detections], thresholds).tolist() == [[0.5, 0]]
    assert not defects.compute_scores([detections.take(slice(2))], thresholds).any()


def test_sample_has_one_uniform_defect_per_part_in_any_file_order():
    def get_sampled_labels(images):
        defects, _ = make_defect_set(images)
        sampled = [defects.defects[index] for index in defects.sample.overall]
        return sorted((images[defect.image_index].path, defect.label_indices[0]) for defect in sampled)

    images = make_images(BOXES, [0, 0, 0, 1], 400)
    sampled_labels = get_sampled_labels(images)
    assert sampled_labels == get_sampled_labels(images[::-1])
    assert len(dict(sampled_labels)) == len(sampled_labels) == 400
    assert np.bincount([label_index for _, label_index in sampled_labels]).min() > 70


def test_label_errors_are_ranked_by_confidence():
    images = make_images([BOXES[0], BOXES[2], [300, 0, 360, 20]], [0, 0, 0])
    detections = make_detections(
        [BOXES[0], BOXES[0], BOXES[2], BOXES[3], [300, 0, 320, 20], [400, 0, 420, 20]],
        [0.99, 0.5, 0.8, 0.9, 0.9, 0.1],
        [0, 1, 1, 1, 0, 0],
    )
    errors = find_label_errors(images, [detections], ["crack", "seam"])
    assert [(error.kind, error.label, error.detected, error.box[0]) for error in errors] == [
        ("missing label", None, "seam", 200),
        ("wrong class", "crack", "seam", 100),
        ("wrong box", "crack", "crack", 300),
    ]
