"""Differentiable elementwise IoU and CIoU of two broadcastable (..., 4) xyxy tensors."""

from __future__ import annotations

import math

import torch
from torch import Tensor

_EPS = 1e-7


def compute_paired_iou(first: Tensor, second: Tensor) -> Tensor:
    first, second = _move_coordinates_first(first), _move_coordinates_first(second)
    sizes = torch.minimum(first[2:], second[2:]) - torch.maximum(first[:2], second[:2])
    intersection = _compute_area(sizes.clamp(min=0))
    return intersection / (
        _compute_area(_compute_sizes(first)) + _compute_area(_compute_sizes(second)) - intersection + _EPS
    )


def compute_paired_ciou(first: Tensor, second: Tensor) -> Tensor:
    """Return the complete IoU: IoU minus penalties for center distance and aspect ratio."""
    iou = compute_paired_iou(first, second)
    first, second = _move_coordinates_first(first), _move_coordinates_first(second)
    enclosing = torch.maximum(first[2:], second[2:]) - torch.minimum(first[:2], second[:2])
    center_offsets = (first[:2] + first[2:] - second[:2] - second[2:]) / 2
    aspect_penalty = 4 / math.pi**2 * (_compute_diagonal_angle(first) - _compute_diagonal_angle(second)) ** 2
    aspect_weight = (aspect_penalty / (1 - iou + aspect_penalty + _EPS)).detach()
    return iou - center_offsets.square().sum(0) / (enclosing.square().sum(0) + _EPS) - aspect_weight * aspect_penalty


def _move_coordinates_first(boxes: Tensor) -> Tensor:
    """CPU kernels are vectorized along the innermost axis, so it must be a long one."""
    return boxes.movedim(-1, 0).contiguous()


def _compute_sizes(boxes: Tensor) -> Tensor:
    return boxes[2:] - boxes[:2]


def _compute_area(sizes: Tensor) -> Tensor:
    return sizes[0] * sizes[1]


def _compute_diagonal_angle(boxes: Tensor) -> Tensor:
    width, height = _compute_sizes(boxes)
    return torch.atan2(width, height + _EPS)
