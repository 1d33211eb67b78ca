import numpy as np
import pytest

from flawline.core.errors import InspectionError
from flawline.core.postprocess import Selector, extract_candidates

BOX = np.array([[10, 10, 30, 30]], np.float32)


def test_half_precision_outputs_are_converted_to_float32():
    boxes = np.array([[100, 100, 400, 400], [102, 102, 402, 402]], np.float16)
    scores = np.zeros((2, 21), np.float16)
    scores[:, 20] = 0.9, 0.8
    detections = Selector(0.25)(boxes, scores)
    assert detections.boxes.tolist() == [[100, 100, 400, 400]]
    assert detections.boxes.dtype == detections.scores.dtype == np.float32
    assert detections.class_ids.tolist() == [20]


def test_detection_count_has_no_limit():
    corners = np.stack(np.meshgrid(np.arange(100), np.arange(84)), -1).reshape(-1, 2) * 6.0
    selector = Selector(0.25)
    assert len(selector(np.hstack([corners, corners + 5]), np.full((8400, 1), 0.9))) == 8400
    assert len(selector(BOX, np.array([[0.9]]))) == 1


@pytest.mark.parametrize("benign", [(), [0]])
def test_cap_omits_only_lowest_scoring_detections(benign):
    rng = np.random.default_rng(0)
    corners = rng.uniform(0, 300, (5000, 2))
    candidates = extract_candidates(np.hstack([corners, corners + 30]), rng.uniform(0.01, 1, (5000, 2)).round(2), 0.001)
    expected, _ = Selector(0.001, benign=benign).select_candidates(candidates)
    selector = Selector(0.001, benign=benign, is_capped=True)
    actual, _ = selector.select_candidates(candidates)
    assert 500 < len(actual) < len(expected) and np.array_equal(actual, expected[: len(actual)])
    assert np.array_equal(selector.select_candidates(candidates, 2 * 640**2)[0], expected)


def test_each_class_has_its_own_threshold():
    selector = Selector([0.8, 0.2])
    assert selector(BOX, np.array([[0.7, 0.3]])).class_ids.tolist() == [1]
    assert len(selector(BOX, np.array([[0.7, 0.1]]))) == 0


def test_benign_class_never_hides_defect_class():
    selector = Selector([0.25, 0.25], benign=[0])
    assert selector(BOX, np.array([[0.9, 0.3]])).class_ids.tolist() == [1]
    assert selector(BOX, np.array([[0.9, 0.1]])).class_ids.tolist() == [0]


@pytest.mark.parametrize(
    ("box", "score", "expected_message"),
    [(1, np.nan, "NaN scores"), (1, -0.5, "outside"), (1, 7, "outside"), (1, 0, "all-zero"), (np.inf, 0.01, "boxes")],
)
def test_invalid_outputs_raise(box, score, expected_message):
    with pytest.raises(InspectionError, match=expected_message):
        Selector(0.25)(BOX * box, np.full((1, 2), score, np.float32))


@pytest.mark.parametrize("score", [np.nan, -0.5, 7])
def test_invalid_score_raises_beside_valid_detection(score):
    with pytest.raises(InspectionError, match="scores"):
        Selector(0.25)(np.vstack([BOX, BOX + 50]), np.array([[0.9, 0.1], [0.01, score]]))


def test_slight_sigmoid_overshoot_neither_raises_nor_detects():
    detections = Selector(0.25)(np.vstack([BOX, BOX + 50]), np.array([[1.0001, 0.1], [0.01, -1e-6]]))
    assert detections.boxes.tolist() == BOX.tolist()


@pytest.mark.parametrize("selector", [Selector(0.5), Selector([0.3, 0.9, 0.6], benign=[0])])
def test_selecting_from_stored_candidates_equals_selecting_from_outputs(selector):
    rng = np.random.default_rng(0)
    corners = rng.uniform(0, 100, (200, 2))
    boxes, scores = np.hstack([corners, corners + 30]), rng.uniform(0, 1, (200, 3)) ** 4
    _, actual = selector.select_candidates(extract_candidates(boxes, scores, 0.01))
    expected = selector(boxes, scores)
    assert len(expected) > 10 and np.array_equal(actual.boxes, expected.boxes)
    assert np.array_equal(actual.class_ids, expected.class_ids)
    with pytest.raises(ValueError, match="min_score"):
        selector.select_candidates(extract_candidates(boxes, scores, 0.95))
