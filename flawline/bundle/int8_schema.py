"""What a bundle records of its INT8 calibration and the accuracy guard."""

from __future__ import annotations

from typing import Dict, List, Literal, Optional, Tuple

import msgspec

from flawline.bundle.metrics_schema import Comparison
from flawline.core.schema import Record

QuantizationMethod = Literal["calibration", "qat"]


class Coverage(Record, frozen=True):
    """What the calibration images contain. Each group maps to (images selected, images available)."""

    images: int
    available: int
    labelled: bool  # False: the groups come from the FP32 model's own detections
    classes: Dict[str, Tuple[int, int]]
    sizes: Dict[str, Tuple[int, int]]
    brightness: Dict[str, Tuple[int, int]]
    good: Tuple[int, int]


class GuardResult(Record, frozen=True):
    """The accuracy guard's result for one INT8 graph."""

    changed: float  # fraction of FP32's detections that are lost or gained on the holdout images
    comparison: Optional[Comparison]  # None without labelled validation images
    is_conclusive: bool = msgspec.field(name="judged")  # False when the holdout has too few detections for a result
    accepted: bool
    reason: str


class Int8Record(GuardResult, frozen=True):
    """How the INT8 graphs were made. The inherited fields are the guard's result for TensorRT's arithmetic."""

    key: str  # hash of the weights, images and settings that were used
    method: QuantizationMethod
    coverage: Coverage
    float_layers: List[str]  # the FP16 fallback layers of the TensorRT graphs
    int8_mac_fraction: float = msgspec.field(name="int8_share")  # of the TensorRT graphs
    budget: float  # of mAP50-95
    # The result for the CPU graph. None in format 1, whose CPU graph has TensorRT's scales and 8-bit weights.
    cpu: Optional[GuardResult] = None
