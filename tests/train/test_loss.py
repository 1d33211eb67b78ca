import math

import pytest
import torch
from torchvision.ops import box_iou, complete_box_iou_loss

from flawline.model.decoder import HeadOutput, decode_boxes
from flawline.train import assigner
from flawline.train.assigner import assign_targets, compute_max_box_side
from flawline.train.box_iou import compute_paired_ciou
from flawline.train.config import TrainingConfig
from flawline.train.loss import compute_detection_loss, compute_distribution_focal_loss
from tests.train.helpers import make_batch, make_head_output


def make_random_boxes(count, seed, min_side=1):
    corner, sides = torch.rand(2, count, 2, generator=torch.Generator().manual_seed(seed)) * 50
    return torch.cat([corner, corner + sides + min_side], 1)


def get_positives(head_output, batch, alpha=0.5, beta=6):
    """Return the box indices, anchor indices and target scores of the positives of one image."""
    anchor_ids, target_scores = assign_targets(head_output, batch, alpha, beta)
    return target_scores.nonzero()[:, 0], anchor_ids[target_scores > 0], target_scores[target_scores > 0]


def test_ciou_and_gradient_match_torchvision():
    detections, ground_truth = make_random_boxes(200, 0).requires_grad_(), make_random_boxes(200, 1)
    actual, expected = (
        1 - compute_paired_ciou(detections, ground_truth),
        complete_box_iou_loss(detections, ground_truth),
    )
    torch.testing.assert_close(actual, expected)
    torch.testing.assert_close(*(torch.autograd.grad(loss.sum(), detections)[0] for loss in (actual, expected)))


def test_dfl_interpolates_two_nearest_bins():
    logits = torch.tensor([0.1, 0.2, 0.3, 0.4]).log().expand(3, 4)
    expected = [-0.75 * math.log(0.2) - 0.25 * math.log(0.3), -math.log(0.1), -math.log(0.4)]
    assert compute_distribution_focal_loss(logits, torch.tensor([1.25, 0, 3])).tolist() == pytest.approx(expected)


def test_loss_terms_match_worked_example():
    # One anchor at (4, 4), stride 8. Uniform bins 0 to 2 decode to (-4, -4, 12, 12): IoU 1/4 with the target.
    head_output = HeadOutput.from_levels([(torch.zeros(1, 12, 1, 1), torch.zeros(1, 2, 1, 1))], [8])
    terms = compute_detection_loss(head_output, make_batch((0, 0, 8, 8)), TrainingConfig(box_weight=10))
    assert terms.tolist() == pytest.approx([10 * 0.75 / 4, 0.5 * 2 * math.log(2), 1.5 * math.log(3) / 4])


@pytest.mark.parametrize(("seed", "alpha", "beta"), [(0, 1.0, 6.0), (1, 0.5, 6.0), (2, 2.0, 1.0)])
def test_assigner_matches_reference_loop(seed, alpha, beta):
    head_output, boxes, class_ids = (
        make_head_output(128, seed=seed),
        make_random_boxes(5, seed, min_side=9),
        [0, 1, 1, 0, 1],
    )
    overlaps = box_iou(boxes, decode_boxes(head_output)[0].detach())
    metric = head_output.class_logits[0].detach().sigmoid().T[class_ids] ** alpha * overlaps**beta
    box_by_anchor = {}
    for box_index, box in enumerate(boxes):
        inside = ((head_output.points > box[:2]) & (head_output.points < box[2:])).all(1).nonzero()[:, 0].tolist()
        for anchor in sorted(inside, key=lambda anchor: -metric[box_index, anchor])[:10]:
            if anchor not in box_by_anchor or overlaps[box_index, anchor] > overlaps[box_by_anchor[anchor], anchor]:
                box_by_anchor[anchor] = box_index
    expected = {}
    for anchor, box_index in box_by_anchor.items():
        box_anchors = [other for other in box_by_anchor if box_by_anchor[other] == box_index]
        expected[box_index, anchor] = float(
            metric[box_index, anchor] / metric[box_index, box_anchors].max() * overlaps[box_index, box_anchors].max()
        )

    box_indices, anchors, targets = get_positives(
        head_output, make_batch(*boxes.tolist(), class_ids=class_ids), alpha, beta
    )
    assert dict(zip(zip(box_indices.tolist(), anchors.tolist()), targets.tolist())) == pytest.approx(expected, rel=1e-3)


@pytest.mark.parametrize("reg_max", [1, 16])
@pytest.mark.parametrize("box", [(29, 29, 35, 35), (31.5, 31.5, 32.5, 32.5), (0, 0, 1, 1), (63, 10, 64, 50)])
def test_box_without_interior_anchor_is_assigned(box, reg_max):
    head_output, batch = make_head_output(64, reg_max), make_batch(box)
    assert assign_targets(head_output, batch, 0.5, 6).target_scores.max() > 0
    compute_detection_loss(head_output, batch, TrainingConfig())[0].backward()
    assert head_output.box_logits.grad.abs().sum() > 0


@pytest.mark.parametrize("left", [0, 7, 16, 40])
@pytest.mark.parametrize("length", [1200, compute_max_box_side(21, 32), 400])
def test_long_box_is_assigned_only_within_regression_range(left, length):
    head_output = make_head_output(1312, reg_max=21)
    anchors = get_positives(head_output, make_batch((left, 637, left + length, 643)))[1]
    x, strides = head_output.points[anchors, 0], head_output.strides[anchors, 0]
    assert len(anchors) > 0
    assert (torch.maximum(x - left, left + length - x) <= 20 * strides).all()


def test_box_beyond_regression_range_is_assigned_to_coarsest_level():
    head_output = make_head_output(256, reg_max=2)
    anchors = get_positives(head_output, make_batch((0, 0, 250, 250)))[1]
    assert set(head_output.strides[anchors, 0].tolist()) == {32}


@pytest.mark.parametrize("reg_max", [2, 7, 16])
def test_windows_hold_every_anchor_within_box_and_regression_range(reg_max):
    head_output = make_head_output(320, reg_max, strides=(4, 8, 16, 32))
    boxes = (make_random_boxes(300, 0) * torch.linspace(0.1, 6, 300)[:, None]).clamp(max=320)
    distances = torch.cat([head_output.points - boxes[:, None, :2], boxes[:, None, 2:] - head_output.points], 2)
    expected = ((distances >= 0) & (distances <= (reg_max - 1) * head_output.strides)).all(2)
    indices, is_candidate = assigner._find_candidates(head_output, boxes)
    actual = torch.zeros_like(expected).scatter(1, indices, is_candidate)
    assert expected.any(0).sum() > 20 and not (expected & ~actual).any()


def test_duplicate_boxes_do_not_share_anchors():
    box_indices, anchors, _ = get_positives(make_head_output(64), make_batch((8, 8, 56, 56), (8, 8, 56, 56)))
    assert box_indices.tolist() == [0] * 10 and len(anchors.unique()) == 10


@pytest.mark.parametrize(("reg_max", "is_signed"), [(16, False), (1, False), (1, True)])
@pytest.mark.parametrize("box_count", [0, 9])
def test_padding_and_chunking_change_neither_loss_nor_gradients(monkeypatch, reg_max, is_signed, box_count):
    head_output = make_head_output(128, reg_max)._replace(has_signed_distances=is_signed)
    batch = make_batch(*make_random_boxes(box_count, 0).tolist())

    def compute_loss_and_gradients(batch):
        terms = compute_detection_loss(head_output, batch, TrainingConfig())
        return terms, torch.autograd.grad(terms.sum(), head_output[:2])

    expected = compute_loss_and_gradients(batch)
    monkeypatch.setattr(assigner, "_PAIRS_PER_CHUNK", 4 * len(head_output.points))
    torch.testing.assert_close(compute_loss_and_gradients(batch.pad_targets(16)), expected)
