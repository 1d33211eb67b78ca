import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from flawline.core.boxes import box_iou
from flawline.core.nms import nms, run_opencv_nms


def test_nms_keeps_disjoint_boxes():
    boxes = np.array([[500, 500, 520, 520], [530, 500, 550, 520]], np.float32)
    assert box_iou(boxes, boxes)[0, 1] == 0
    assert nms(boxes, np.array([0.9, 0.8]), np.zeros(2, int), 0.5).tolist() == [0, 1]


def test_nms_is_per_class_and_ties_go_to_lower_index():
    boxes = np.array([[0, 0, 10, 10]] * 3, np.float32)
    assert nms(boxes, np.array([0.5, 0.5, 0.5]), np.array([0, 1, 0]), 0.5).tolist() == [0, 1]


def test_nms_keeps_distant_empty_boxes():
    boxes = np.array([[5, 5, 5, 5], [90, 90, 90, 90]], np.float32)
    assert len(nms(boxes, np.array([0.9, 0.8]), np.zeros(2, int), 0.5)) == 2


@pytest.mark.workstation
@settings(derandomize=True, max_examples=30, deadline=None)
@given(st.integers(0, 10_000), st.integers(0, 200), st.sampled_from([0.3, 0.5, 0.7]))
def test_nms_matches_torchvision(seed, count, max_iou):
    torch, ops = pytest.importorskip("torch"), pytest.importorskip("torchvision.ops")
    rng = np.random.default_rng(seed)
    corners = rng.uniform(-10, 60, (count, 2))
    boxes = np.hstack([corners, corners + rng.uniform(5, 50, (count, 2))])
    scores, class_ids = rng.uniform(0.01, 1, count), rng.integers(0, 3, count)
    expected = ops.batched_nms(torch.tensor(boxes + 10), torch.tensor(scores), torch.tensor(class_ids), max_iou)
    assert nms(boxes, scores, class_ids, max_iou).tolist() == expected.tolist()


@settings(derandomize=True, max_examples=40, deadline=None)
@given(st.integers(0, 10_000), st.sampled_from([0.1, 0.5, 0.7, 1.0]), st.sampled_from([60, 640, 5000]), st.booleans())
def test_nms_of_many_boxes_matches_opencv(seed, max_iou, extent, is_rounded):
    rng = np.random.default_rng(seed)
    corners, sides = rng.uniform(-10, extent, (150, 2)), np.exp(rng.uniform(1, rng.uniform(2, 6), (150, 2)))
    boxes = np.hstack([corners, corners + sides]).repeat(4, axis=0)
    boxes += rng.uniform(-0.2, 0.2, boxes.shape) * np.tile(sides, 2).repeat(4, axis=0)
    scores, class_ids = rng.uniform(0.06, 1, 600), rng.integers(0, rng.integers(1, 4), 600)
    if is_rounded:  # gives equal scores, and IoUs exactly at the threshold
        boxes, scores = boxes.round(), scores.round(1)
    arguments = boxes.astype(np.float32), scores.astype(np.float32), class_ids, max_iou
    assert nms(*arguments).tolist() == run_opencv_nms(*arguments).tolist()


def test_nms_resolves_long_chain_of_overlaps():
    lefts = np.arange(500, dtype=np.float32)
    boxes = np.stack([lefts, 0 * lefts, lefts + 10, 0 * lefts + 10], axis=1)
    assert nms(boxes, 1 - lefts / 1000, np.zeros(500, int), 0.7).tolist() == list(range(0, 500, 2))
