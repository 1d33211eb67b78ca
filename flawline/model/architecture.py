"""The record from which every network is built, and the named models."""

from __future__ import annotations

import math
from typing import Any, Literal, NamedTuple

from flawline.core.schema import Record

Family = Literal["yolov8", "yolo11", "yolo26", "yolov5u", "yolov8-ghost"]
Activation = Literal["silu", "relu"]


class Scale(NamedTuple):
    depth: float
    width: float
    max_channels: int
    nested_blocks: bool = False


_YOLOV8_SCALES = {
    "n": Scale(0.33, 0.25, 1024),
    "s": Scale(0.33, 0.50, 1024),
    "m": Scale(0.67, 0.75, 768),
    "l": Scale(1.00, 1.00, 512),
    "x": Scale(1.00, 1.25, 512),
}
_YOLO11_SCALES = {
    "n": Scale(0.5, 0.25, 1024),
    "s": Scale(0.5, 0.50, 1024),
    "m": Scale(0.5, 1.00, 512, True),
    "l": Scale(1.0, 1.00, 512, True),
    "x": Scale(1.0, 1.50, 512, True),
}
_YOLOV5_SCALES = {
    "n": Scale(0.33, 0.25, 1024),
    "s": Scale(0.33, 0.50, 1024),
    "m": Scale(0.67, 0.75, 1024),
    "l": Scale(1.00, 1.00, 1024),
    "x": Scale(1.33, 1.25, 1024),
}


class FamilySpec(NamedTuple):
    name_pattern: str  # formatted with the scale's letter
    scales: dict[str, Scale]
    backbone_repeats: tuple[int, int, int, int]  # P2 to P5, before the depth multiplier
    neck_repeats: int
    reg_max: int = 16


FAMILIES: dict[Family, FamilySpec] = {
    "yolov8": FamilySpec("yolov8{}", _YOLOV8_SCALES, (3, 6, 6, 3), 3),
    "yolo11": FamilySpec("yolo11{}", _YOLO11_SCALES, (2, 2, 2, 2), 2),
    "yolo26": FamilySpec("yolo26{}", _YOLO11_SCALES, (2, 2, 2, 2), 2, reg_max=1),
    "yolov5u": FamilySpec("yolov5{}u", _YOLOV5_SCALES, (3, 6, 9, 3), 3),
    "yolov8-ghost": FamilySpec("yolov8{}-ghost", _YOLOV8_SCALES, (3, 6, 6, 3), 3),
}
_NAMED_MODELS = {
    spec.name_pattern.format(letter): {**scale._asdict(), "family": family, "reg_max": spec.reg_max}
    for family, spec in FAMILIES.items()
    for letter, scale in spec.scales.items()
}
MODEL_NAMES = (*_YOLOV8_SCALES, *_NAMED_MODELS)


def get_model_fields(name: str, family: Family = "yolov8") -> dict[str, Any]:
    """Return the Architecture fields that one of MODEL_NAMES sets. A bare letter is that scale of `family`."""
    return dict(_NAMED_MODELS.get(name) or FAMILIES[family].scales[name]._asdict())


class Architecture(Record, frozen=True):
    """The defaults are the reference network, YOLOv8n."""

    class_count: int
    depth: float = 0.33
    width: float = 0.25
    max_channels: int = 1024  # before the width multiplier
    levels: tuple[int, int] = (3, 5)  # the finest and the coarsest; level P has stride 2**P
    fusion: Literal["concat", "add"] = "concat"
    path: Literal["pan", "fpn"] = "pan"
    project: bool = False  # reduce the coarsest level's channels before upsampling it
    upsample: Literal["nearest", "bilinear"] = "nearest"
    block: Literal["c2f", "ghost", "depthwise"] = "c2f"  # the 3x3 layers of the neck's bottlenecks
    head: Literal["decoupled", "stem", "coupled"] = "decoupled"
    reg_max: int = 16  # DFL bins per side; 1 regresses the distance directly
    activation: Activation = "silu"
    linear_sppf: bool = False  # no activation before SPPF's pooling, as in some imported checkpoints
    backbone: Literal["csp", "mobilenetv4", "resnet18"] = "csp"  # training loads ImageNet weights for the last two
    head_width: int = 4096  # the maximum channel count of the head's towers
    family: Family = "yolov8"  # selects the blocks of backbone, neck and head
    nested_blocks: bool = False  # YOLO11 and YOLO26 from scale m: every C2f has C3 blocks as its bottlenecks

    def __post_init__(self) -> None:
        limits = {"class_count": 10_000, "depth": 4, "width": 4, "max_channels": 4096, "reg_max": 256}
        limits["head_width"] = limits["max_channels"]
        for name, limit in limits.items():
            if not 0 < getattr(self, name) <= limit:
                raise ValueError(f"{name} must be above 0 and at most {limit}")
        if not 2 <= self.levels[0] <= self.levels[1] <= 5:
            raise ValueError("levels must be a range within 2 to 5, the finest first")

    @property
    def level_range(self) -> range:
        return range(self.levels[0], self.levels[1] + 1)

    @property
    def strides(self) -> list[int]:
        return [2**level for level in self.level_range]

    @property
    def is_yolo11_style(self) -> bool:
        """Whether it has YOLO11's narrow bottlenecks, attention at P5 and depthwise class towers."""
        return self.family in ("yolo11", "yolo26")

    @property
    def has_attention(self) -> bool:
        """Attention is global, so with it the network is not fully convolutional."""
        in_backbone = self.is_yolo11_style and self.backbone == "csp"
        in_neck = self.family == "yolo26" and self.path == "pan" and self.levels[0] < 5
        return self.levels[1] == 5 and (in_backbone or in_neck)

    @property
    def has_signed_distances(self) -> bool:
        """Whether a regressed distance may be negative, which puts the anchor outside its box."""
        return self.family == "yolo26" and self.reg_max == 1

    def get_channel_count(self, level: int) -> int:
        """Return the channel count of the neck's feature map at `level`; level 1 is the stem."""
        return math.ceil(min(32 * 2**level, self.max_channels) * self.width / 8) * 8

    def get_backbone_channel_count(self, level: int) -> int:
        """YOLO11's P2 and P3 stages expand to the next level's channel count."""
        expands = self.is_yolo11_style and self.backbone == "csp" and 2 <= level < min(4, self.levels[1])
        return self.get_channel_count(level + expands)

    def get_repeat_count(self, base_count: int) -> int:
        return max(1, round(base_count * self.depth))
