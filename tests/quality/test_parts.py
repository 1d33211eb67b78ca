from pathlib import Path

import numpy as np
import pytest

from flawline.core.errors import FlawlineError
from flawline.core.postprocess import Thresholds
from flawline.quality.confusion_matrix import compute_confusion_matrix, get_detected_mask
from flawline.quality.parts import EvaluationImage, Parts
from tests.quality.synthetic_detections import make_detections, make_labels, make_random_images

BOX = [0, 0, 10, 10]
THRESHOLDS = Thresholds([0.25, 0.25], 0.7, [1])


def make_evaluation_image(name, class_ids=(), image_hashes=None, labelled=True):
    return EvaluationImage(
        Path(name), make_labels([BOX] * len(class_ids), class_ids), set(image_hashes or [name]), labelled
    )


def test_part_aggregates_labels_and_scores_of_its_images():
    images = [
        make_evaluation_image("a_top.png", [0]),
        make_evaluation_image("b_top.png", [1]),
        make_evaluation_image("a_side.png"),
        make_evaluation_image("b_side.png"),
    ]
    parts = Parts.from_images(images, group="^(.+)_")
    assert parts.get_paths(parts.get_defective_mask(THRESHOLDS)) == [Path("a_top.png")]
    scores = parts.reduce_max(np.array([0.25, 0, 0.5, 0.125]))
    assert scores[parts.part_indices].tolist() == [0.5, 0.125, 0.5, 0.125]


def test_duplicate_images_merge_parts():
    images = [
        make_evaluation_image("a_1.png"),
        make_evaluation_image("b_1.png", image_hashes="xy"),
        make_evaluation_image("c_1.png"),
        make_evaluation_image("a_2.png", image_hashes="yz"),
    ]
    assert len(Parts.from_images(images)) == 3
    parts = Parts.from_images(images, group="^.")
    assert parts.get_hash_mask({"x"})[parts.part_indices].tolist() == [True, True, False, True]


def test_group_never_merges_good_directory_with_labelled_images():
    parts = Parts.from_images(
        [make_evaluation_image("7_test.png", [0]), make_evaluation_image("7_temp.png", labelled=False)],
        group=r"^\d+",
    )
    assert sorted(parts.get_defective_mask(THRESHOLDS)) == [False, True]


def test_part_key_never_merges_good_image_with_defective_image():
    images = [make_evaluation_image(*item) for item in [("a.png", [0]), ("b.png", [0]), ("c.png",), ("d.png",)]]
    parts = Parts.from_images([image._replace(part_key="series") for image in images])
    assert sorted(parts.get_defective_mask(THRESHOLDS)) == [False, True]


def test_group_with_slash_matches_directory():
    images = [
        make_evaluation_image("a/top.png"),
        make_evaluation_image("a/side.png"),
        make_evaluation_image("b/top.png"),
    ]
    assert len(Parts.from_images(images, group="(.*)/")) == 2


@pytest.mark.parametrize(("group", "message"), [("(", "not a regular expression"), ("_", "a.png"), (r"\d*", "a.png")])
def test_group_must_match_every_file(group, message):
    with pytest.raises(FlawlineError, match=message):
        Parts.from_images([make_evaluation_image("a.png")], group)


def test_confusion_matrix_separates_error_types():
    boxes = [[left, 0, left + 10, 10] for left in (0, 20, 40, 60)]
    ground_truth = make_labels(boxes[:3], [0, 0, 1])
    detections = make_detections([boxes[0], boxes[0], boxes[1], boxes[3]], [0.9, 0.8, 0.7, 0.6], [1, 0, 1, 0])
    assert compute_confusion_matrix([detections], [ground_truth], 2).tolist() == [[1, 1, 0], [0, 0, 1], [1, 1, 0]]


def test_confusion_matrix_counts_every_box_once():
    detections, targets = make_random_images(0, 30, 3)
    counts = compute_confusion_matrix(detections, targets, 3)
    assert counts[:-1].sum() == sum(map(len, targets))
    assert counts[:, :-1].sum() == sum(map(len, detections))
    assert counts.trace() == sum(get_detected_mask(*pair).sum() for pair in zip(detections, targets))
