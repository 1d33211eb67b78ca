"""Backbone, neck and heads as one module."""

from __future__ import annotations

import numpy as np
import torch
from torch import Tensor, nn

from flawline.model.architecture import Architecture
from flawline.model.backbone import Backbone
from flawline.model.decoder import HeadOutput, decode_head_output
from flawline.model.head import Head
from flawline.model.mobilenet import MobileNet
from flawline.model.neck import Neck
from flawline.model.resnet import ResNet

BACKBONES: dict[str, type[Backbone | MobileNet | ResNet]] = {
    "csp": Backbone,
    "mobilenetv4": MobileNet,
    "resnet18": ResNet,
}


def normalize_images(images: Tensor) -> Tensor:
    """Convert (B, H, W, 3) uint8 BGR to (B, 3, H, W) float RGB from 0 to 1, in channels-last memory format."""
    return images.flip(-1).permute(0, 3, 1, 2).float().div_(255)


class Network(nn.Module):
    def __init__(self, architecture: Architecture) -> None:
        super().__init__()
        self.architecture = architecture
        self.backbone = BACKBONES[architecture.backbone](architecture)
        self.neck = Neck(architecture)
        self.head = nn.ModuleDict({f"p{level}": Head(architecture, level) for level in architecture.level_range})

    @property
    def parameter_count(self) -> int:
        return sum(weight.numel() for weight in self.parameters())

    def freeze_backbone(self, max_level: int) -> None:
        """Exclude the backbone's stages up to `max_level` from training. The stem is level 1."""
        for name in ["stem", "p2", "p3", "p4", "p5"][: min(max_level, self.architecture.levels[1])]:
            self.backbone[name].requires_grad_(False)

    def forward(self, x: Tensor) -> HeadOutput:
        """`x` is the result of `normalize_images`; its sides are multiples of the coarsest stride."""
        architecture = self.architecture
        return HeadOutput.from_levels(self.compute_logits(x), architecture.strides, architecture.has_signed_distances)

    def compute_logits(self, x: Tensor) -> list[tuple[Tensor, Tensor]]:
        """Return the box and class logits of each level, finest first."""
        return [head(x) for head, x in zip(self.head.values(), self.neck(self.backbone(x)))]

    @torch.inference_mode()
    def predict_raw(self, images: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return boxes (B, A, 4) and scores (B, A, classes) for (B, H, W, 3) uint8 `images`. Call `eval` first."""
        device = next(self.parameters()).device
        boxes, scores = decode_head_output(self(normalize_images(torch.from_numpy(images).to(device))))
        return boxes.cpu().numpy(), scores.cpu().numpy()
