import numpy as np
import pytest

from flawline.core.postprocess import Thresholds
from flawline.quality.average_precision import compute_map
from flawline.quality.model_comparison import compare_models
from tests.quality.synthetic_detections import make_detections, make_labels, make_random_images

THRESHOLDS = Thresholds([0.4] * 6, 0.7, [])


def replace_scores(detections, compute_scores):
    return [make_detections(item.boxes, compute_scores(item), item.class_ids) for item in detections]


@pytest.mark.parametrize("seed", range(3))
def test_score_noise_keeps_class_recall(seed):
    detections, targets = make_random_images(seed, 150, 6)
    rng = np.random.RandomState(seed)
    noisy = replace_scores(detections, lambda item: item.scores * rng.normal(0.97, 0.07, len(item)))
    result = compare_models(detections, noisy, targets, THRESHOLDS)
    assert any(item.after < item.before for item in result.classes)
    assert [item.status for item in result.classes] == ["kept"] * 6


def test_attenuated_class_loses_recall_with_unchanged_map():
    detections, targets = make_random_images(0, 150, 6)
    attenuated = replace_scores(detections, lambda item: item.scores * np.where(item.class_ids == 2, 0.65, 1))
    result = compare_models(detections, attenuated, targets, THRESHOLDS)
    assert [item.status for item in result.classes] == ["kept", "kept", "lost", "kept", "kept", "kept"]
    assert result.loss.high == pytest.approx(0)


def test_shifted_boxes_lose_map_with_deterministic_interval():
    detections, targets = make_random_images(0, 60, 6)
    shifted = [make_detections(item.boxes + 2, item.scores, item.class_ids) for item in detections]
    result = compare_models(detections, shifted, targets, THRESHOLDS)
    assert result.map50_95 == (compute_map(detections, targets, 6).map50_95, compute_map(shifted, targets, 6).map50_95)
    assert 0 < result.loss.low < result.loss.value < result.loss.high
    assert result == compare_models(detections, shifted, targets, THRESHOLDS)


@pytest.mark.parametrize(("boxes", "status"), [(1, "unproven"), (3, "unproven"), (8, "lost")])
def test_undetected_rare_class_status_depends_on_box_count(boxes, status):
    detected, missed = make_detections([0, 0, 9, 9], [0.9], [0]), make_detections([], [], [])
    result = compare_models([detected] * boxes, [missed] * boxes, [make_labels([0, 0, 9, 9], [0])] * boxes, THRESHOLDS)
    assert [item.status for item in result.classes] == [status] + ["unproven"] * 5
