"""The task-aligned assigner (TOOD): the positive anchors of each box, and their target scores.

Each box is compared with a fixed window of anchors on each level, so on a GPU no shape depends on a tensor's values.
Memory depends on neither the largest box count of an image nor the class count.
"""

from __future__ import annotations

import math
from typing import NamedTuple

import torch
from torch import Tensor

from flawline.model.decoder import HeadOutput, decode_boxes
from flawline.train.box_iou import compute_paired_iou
from flawline.train.dataloader import Batch

TOP_K = 10
_PAIRS_PER_CHUNK = 1 << 22


class Assignment(NamedTuple):
    """The K best anchors of each of a batch's N boxes. Those that are not positives have a target score of 0."""

    anchor_ids: Tensor  # (N, K) image index * anchor count + anchor index
    target_scores: Tensor  # (N, K)


def compute_max_box_side(reg_max: int, stride: float) -> float:
    """Return the longest side that a level can regress at any position: an anchor is up to stride / 2 off center."""
    return (2 * reg_max - 3) * stride if reg_max > 1 else float("inf")


def gather_class_logits(head_output: HeadOutput, anchor_ids: Tensor, class_ids: Tensor) -> Tensor:
    """Return the float32 logit of `class_ids` (N,) at each of `anchor_ids` (N, K). Padding reads class 0."""
    logits = head_output.class_logits
    indices = anchor_ids * logits.shape[-1] + class_ids.clamp(min=0)[:, None]
    return logits.flatten().index_select(0, indices.flatten()).view_as(indices).float()


@torch.no_grad()
def assign_targets(head_output: HeadOutput, batch: Batch, alpha: float, beta: float) -> Assignment:
    predicted_boxes = decode_boxes(head_output).flatten(0, 1)
    chunk_size = max(1, _PAIRS_PER_CHUNK // len(head_output.points))
    chunks = [
        _select_top_anchors(head_output, predicted_boxes, Batch(batch.images, *targets), alpha, beta)
        for targets in zip(*(tensor.split(chunk_size) for tensor in batch[1:]))
    ]
    anchor_ids, alignment, iou = map(torch.cat, zip(*chunks))

    def is_anchor_maximum(values: Tensor) -> Tensor:
        maxima = values.new_zeros(len(predicted_boxes)).scatter_reduce_(
            0, anchor_ids.flatten(), values.flatten(), "amax"
        )
        return (values == maxima[anchor_ids]) & (values > 0)

    # An anchor that several boxes select goes to the one with the highest IoU, and then to the first.
    box_priorities = torch.arange(len(iou), 0, -1, dtype=iou.dtype, device=iou.device)[:, None]
    is_positive = is_anchor_maximum(is_anchor_maximum(iou) * box_priorities)
    alignment, iou = alignment.where(is_positive, -torch.inf), iou * is_positive
    target_scores = (alignment - alignment.amax(1, keepdim=True)).exp() * iou.amax(1, keepdim=True)
    return Assignment(anchor_ids, target_scores.where(is_positive, 0))


def _select_top_anchors(
    head_output: HeadOutput, predicted_boxes: Tensor, batch: Batch, alpha: float, beta: float
) -> tuple[Tensor, Tensor, Tensor]:
    """Return the ids, alignments and IoUs of each box's best anchors. The IoU is 0 where it has too few candidates."""
    anchor_indices, is_candidate = _find_candidates(head_output, batch.boxes)
    is_candidate &= batch.class_ids[:, None] >= 0
    anchor_ids = anchor_indices + batch.batch_indices[:, None] * len(head_output.points)
    window_boxes = predicted_boxes.index_select(0, anchor_ids.flatten()).view(*anchor_ids.shape, 4)
    iou = compute_paired_iou(window_boxes, batch.boxes[:, None]).clamp(min=1e-6)
    logits = gather_class_logits(head_output, anchor_ids, batch.class_ids)
    alignment = alpha * torch.nn.functional.logsigmoid(logits) + beta * iou.log()  # in log space, to avoid underflow
    alignment, columns = alignment.where(is_candidate, -torch.inf).topk(min(TOP_K, alignment.shape[1]))
    return anchor_ids.gather(1, columns), alignment, iou.gather(1, columns) * is_candidate.gather(1, columns)


def _find_candidates(head_output: HeadOutput, boxes: Tensor) -> tuple[Tensor, Tensor]:
    """Return the anchor indices of each box's windows, and which are inside it and can regress its sides.

    Every box gets at least one: a thin box is widened to one cell of the finest level that can regress its length.
    """
    reg_max, coarsest_stride = head_output.box_logits.shape[-1], head_output.grids[-1].stride
    centers, half_sizes = (boxes[:, :2] + boxes[:, 2:]) / 2, (boxes[:, 2:] - boxes[:, :2]) / 2
    lengths = 2 * half_sizes.amax(1, keepdim=True)
    cell_sizes = torch.full_like(lengths, coarsest_stride)
    for grid in reversed(head_output.grids[:-1]):
        cell_sizes.masked_fill_(lengths <= compute_max_box_side(reg_max, grid.stride), grid.stride)
    region_half_sizes = torch.maximum(half_sizes, cell_sizes / 2)

    indices, masks, first_index = [], [], 0
    for height, width, stride in head_output.grids:
        max_offsets, window_side = region_half_sizes, max(height, width)
        if reg_max > 1:
            max_offsets = torch.minimum(region_half_sizes, (reg_max - 1) * stride - half_sizes)
            if stride < coarsest_stride:
                window_side = reg_max // 2 * 2 + 1  # max_offsets is at most half of the regression range
            else:  # boxes that exceed the range of every level go to this one
                max_offsets = max_offsets.where(lengths <= compute_max_box_side(reg_max, stride), region_half_sizes)
        (columns, column_mask), (rows, row_mask) = (
            _find_window_cells(centers[:, axis, None], max_offsets[:, axis, None], stride, window_side, cell_count)
            for axis, cell_count in enumerate((width, height))
        )
        indices.append(((first_index + rows * width)[:, :, None] + columns[:, None]).flatten(1))
        masks.append((row_mask[:, :, None] & column_mask[:, None]).flatten(1))
        first_index += height * width
    return torch.cat(indices, 1), torch.cat(masks, 1)


def _find_window_cells(
    centers: Tensor, max_offsets: Tensor, stride: int, window_side: int, cell_count: int
) -> tuple[Tensor, Tensor]:
    """Along one axis, return the cells of a window around each of `centers` (N, 1), and which are within its offset."""
    window_side = _shrink_window(min(window_side, cell_count), max_offsets, stride)
    first_cells = ((centers / stride).long() - window_side // 2).clamp(0, cell_count - window_side)
    cells = first_cells + torch.arange(window_side, device=centers.device)
    return cells, ((cells + 0.5) * stride - centers).abs() <= max_offsets


def _shrink_window(window_side: int, max_offsets: Tensor, stride: int) -> int:
    """On a CPU, where reading a value is no synchronization, omit the cells that are no box's candidates."""
    if not max_offsets.is_cpu or not len(max_offsets):
        return window_side
    return min(window_side, 2 * math.ceil(max(0, float(max_offsets.max())) / stride) + 1)
