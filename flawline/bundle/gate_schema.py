"""What a bundle and the gate cache record of the parity gate."""

from __future__ import annotations

from typing import Dict, List, Literal, Tuple

from flawline.core.schema import Record

ChangeKind = Literal["lost", "gained", "class changed"]
GateStatus = Literal["pass", "fail", "unverified"]


class Change(Record, frozen=True):
    """One detection that differs from PyTorch's on a golden image."""

    kind: ChangeKind
    image: int  # index in golden/
    box: Tuple[float, float, float, float]  # network pixels
    class_id: int  # PyTorch's class; for a gained detection, the backend's
    reference_score: float  # PyTorch's score for that class at that box
    score: float  # the backend's
    excused: bool  # within tolerance: a score at the threshold, or an NMS tie


class ClassParity(Record, frozen=True):
    """One class on the golden images, against PyTorch."""

    detections: int  # PyTorch's count
    lost: int  # these three counts exclude changes that are within tolerance
    gained: int
    class_changed: int
    candidates: int  # number of anchors at which the metrics below were computed
    score_ratio: float
    score_drift: float  # mean absolute difference
    box_shift: float  # the largest mean signed shift of a side, in pixels
    box_error: float  # mean absolute shift of a side, in pixels


class GateResult(Record, frozen=True):
    """The parity gate's result for one precision on one backend."""

    precision: str
    backend: str
    status: GateStatus  # "unverified" when PyTorch detects no defect on the golden images
    faults: List[str]  # each failed check, with its remedy
    classes: List[ClassParity]
    changes: List[Change]
    ms: float  # median inference time over the golden images
    tolerance_used: Dict[str, float] = {}  # noqa: RUF012 (msgspec copies it) by metric: worst value / tolerance
