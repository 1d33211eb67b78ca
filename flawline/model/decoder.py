"""Decoding of head logits into boxes and scores, shared by the loss, validation and export."""

from __future__ import annotations

from typing import NamedTuple, Sequence

import torch
from torch import Tensor


class Grid(NamedTuple):
    """The anchors of one level."""

    height: int
    width: int
    stride: int


class HeadOutput(NamedTuple):
    """The head's output over all A anchors, the finest level first and each level row by row."""

    box_logits: Tensor  # (B, A, 4, reg_max): left, top, right, bottom
    class_logits: Tensor  # (B, A, classes)
    points: Tensor  # (A, 2) xy pixels, at the cells' centers
    strides: Tensor  # (A, 1)
    has_signed_distances: bool = False  # as in Architecture
    grids: tuple[Grid, ...] = ()

    @classmethod
    def from_levels(
        cls, levels: Sequence[tuple[Tensor, Tensor]], strides: Sequence[int], has_signed_distances: bool = False
    ) -> HeadOutput:
        box_logits, class_logits, points, anchor_strides, grids = [], [], [], [], []
        for (box, logits), stride in zip(levels, strides):
            batch, _, height, width = map(int, box.shape)
            grids.append(Grid(height, width, stride))
            box_logits.append(box.permute(0, 2, 3, 1).reshape(batch, height * width, 4, -1))
            class_logits.append(logits.permute(0, 2, 3, 1).reshape(batch, height * width, -1))
            columns, rows = (torch.arange(side, device=box.device).float() + 0.5 for side in (width, height))
            points.append(torch.stack(torch.meshgrid(columns, rows, indexing="xy"), -1).reshape(-1, 2) * stride)
            anchor_strides.append(torch.full((height * width, 1), float(stride), device=box.device))
        tensors = torch.cat(box_logits, 1), torch.cat(class_logits, 1), torch.cat(points), torch.cat(anchor_strides)
        return cls(*tensors, has_signed_distances, tuple(grids))


def decode_boxes(head_output: HeadOutput) -> Tensor:
    """Return (B, A, 4) float32 xyxy pixels. Each distance is the DFL expectation, or regressed if reg_max is 1."""
    logits = head_output.box_logits.float()
    bin_count = logits.shape[-1]
    if bin_count == 1:
        distances = logits[..., 0] if head_output.has_signed_distances else logits[..., 0].abs()
    else:
        distances = (logits.softmax(-1) * torch.arange(bin_count, dtype=torch.float32, device=logits.device)).sum(-1)
    # The signs -1, -1, 1, 1 are computed, since a CUDA graph cannot capture a copy from a Python list.
    signed_strides = (torch.arange(4, dtype=torch.float32, device=logits.device) - 1.5).sign() * head_output.strides
    return distances * signed_strides + torch.cat([head_output.points, head_output.points], 1)


def decode_head_output(head_output: HeadOutput) -> tuple[Tensor, Tensor]:
    """Return boxes (B, A, 4) and scores (B, A, classes), in float32."""
    return decode_boxes(head_output), head_output.class_logits.float().sigmoid()
