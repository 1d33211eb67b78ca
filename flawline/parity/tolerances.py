"""How far a correct backend's outputs may differ from PyTorch's. docs/gate.md has the measurements."""

from __future__ import annotations

from typing import NamedTuple


class Tolerances(NamedTuple):
    margin: float  # a score may move this far across the threshold
    changed: float  # fraction of a class's detections that may change beyond `margin`; the count is rounded up
    score_ratio: float  # distance from 1
    score_drift: float
    box_shift: float  # pixels
    box_error: float  # pixels
    probe_box: float  # fraction of the box's size
    probe_score: float  # natural logarithm
    feature_error: float  # of the drift features, relative to their norm; the median over the images
    anomaly_drift: float  # median relative difference of the high anomaly scores
    anomaly_error: float  # RMS over an anomaly map, relative to the threshold or to a higher score


class Check(NamedTuple):
    """One measured difference from PyTorch. It fails when `tolerance_used` exceeds 1."""

    metric: str  # a field of Tolerances, or "anomaly_threshold"
    tolerance_used: float  # measured value / tolerance
    description: str


TOLERANCES = {
    "fp32": Tolerances(
        margin=0.001,
        changed=0.0,
        score_ratio=0.001,
        score_drift=0.001,
        box_shift=0.1,
        box_error=0.1,
        probe_box=0.0005,
        probe_score=0.03,
        feature_error=0.001,
        anomaly_drift=0.002,
        anomaly_error=0.003,
    ),
    "fp16": Tolerances(
        margin=0.05,
        changed=0.0,
        score_ratio=0.02,
        score_drift=0.01,
        box_shift=0.25,
        box_error=0.5,
        probe_box=0.005,
        probe_score=0.05,
        feature_error=0.05,  # rounding MobileNetV4's high-gain first layers alone gives 0.014
        anomaly_drift=0.04,
        anomaly_error=0.04,
    ),
    "int8": Tolerances(
        margin=0.15,
        changed=0.1,
        score_ratio=0.05,
        score_drift=0.035,
        box_shift=0.6,
        box_error=0.9,
        probe_box=0.05,
        probe_score=0.3,
        feature_error=0.15,
        anomaly_drift=0.12,
        anomaly_error=0.2,
    ),
}
