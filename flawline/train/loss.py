"""The detection loss: BCE on the scores, CIoU on the boxes, and DFL on the bins of each side."""

from __future__ import annotations

import torch
from torch import Tensor
from torch.nn import functional

from flawline.model.decoder import HeadOutput, decode_boxes
from flawline.train.assigner import assign_targets, gather_class_logits
from flawline.train.box_iou import compute_paired_ciou
from flawline.train.config import DEFAULT_CLASS_WEIGHT, TrainingConfig
from flawline.train.dataloader import Batch


def compute_detection_loss(head_output: HeadOutput, batch: Batch, config: TrainingConfig) -> Tensor:
    """Return the weighted box, class and DFL terms as a (3,) tensor.

    With signed distances, the third term is an L1 loss relative to the box size.
    Every output gets a gradient even if `batch` has no boxes, and padding changes neither the terms nor the gradients.
    """
    anchor_ids, target_scores = assign_targets(head_output, batch, config.alpha, config.beta)
    ground_truth = batch.boxes[:, None].expand(*anchor_ids.shape, 4).flatten(0, 1)
    target_logits = gather_class_logits(head_output, anchor_ids, batch.class_ids).flatten()
    anchor_ids, target_scores = anchor_ids.flatten(), target_scores.flatten()

    # The BCE of a logit x with a target t is softplus(x) - t * x, and t is 0 except at the positives.
    class_loss = functional.softplus(head_output.class_logits.float()).sum() - target_logits @ target_scores

    positives = _gather_anchors(head_output, anchor_ids)
    box_loss = (1 - compute_paired_ciou(decode_boxes(positives)[0], ground_truth)) @ target_scores
    offsets = torch.cat([positives.points - ground_truth[:, :2], ground_truth[:, 2:] - positives.points], 1)
    distances, box_logits = offsets / positives.strides, positives.box_logits[0].float()
    if head_output.has_signed_distances:  # CIoU alone has almost no gradient for an inverted box
        sizes = (distances[:, :2] + distances[:, 2:]).repeat(1, 2).clamp(min=1)
        side_losses = (box_logits[..., 0] - distances).abs() / sizes
    else:
        side_losses = compute_distribution_focal_loss(box_logits, distances)
    dfl_loss = side_losses.mean(1) @ target_scores

    class_weight = DEFAULT_CLASS_WEIGHT if config.class_weight is None else config.class_weight
    terms = [box_loss * config.box_weight, class_loss * class_weight, dfl_loss * config.dfl_weight]
    return torch.stack(terms) / target_scores.sum().clamp(min=1)


def _gather_anchors(head_output: HeadOutput, anchor_ids: Tensor) -> HeadOutput:
    """Return the box logits at `anchor_ids` as a HeadOutput of batch size 1, without class logits."""
    anchor_indices = anchor_ids % len(head_output.points)
    return head_output._replace(
        box_logits=head_output.box_logits.flatten(0, 1).index_select(0, anchor_ids)[None],
        class_logits=head_output.class_logits[:0],
        points=head_output.points[anchor_indices],
        strides=head_output.strides[anchor_indices],
    )


def compute_distribution_focal_loss(logits: Tensor, distances: Tensor) -> Tensor:
    """Return the cross-entropy of `logits` (..., bins) with the two bins around each of `distances` (...).

    With one bin it is 0, and only the CIoU term trains the regression.
    """
    bins = torch.arange(logits.shape[-1], device=logits.device)
    bin_weights = (1 - (distances.clamp(0, len(bins) - 1)[..., None] - bins).abs()).clamp(min=0)
    return -(bin_weights * logits.log_softmax(-1)).sum(-1)
