"""What a bundle records of its anomaly head."""

from __future__ import annotations

from typing import List, Optional, Tuple

from flawline.core.anomaly import AnomalyScorer
from flawline.core.schema import Record

FALSE_ALARM_RATE = 0.01
MIN_GOOD_PARTS = 99  # a new part exceeds the highest score of this many with probability FALSE_ALARM_RATE
MAX_INT8_FACTOR = 2  # above it, INT8 would miss too many of the anomalies that FP32 finds, and fails the gate


class GoodInput(Record, frozen=True):
    """A stored network input of one of the highest-scoring good parts."""

    name: str  # of its source file
    cells: Tuple[int, int, int, int]  # the xyxy range that is scored


class AnomalyCalibration(Record, frozen=True):
    """How the threshold was set: just above the `rank`-th highest score of the held-out good parts."""

    fit_images: int
    good_images: int
    good_parts: int
    rank: int
    inputs: List[GoodInput]  # by descending FP32 score; INT8's threshold is set on these
    int8_factors: Tuple[float, ...] = (1.0,)  # INT8's threshold over FP32's, for each branch
    outlier_count: int = 0  # good parts above those of `inputs`, which are probably not good

    @property
    def int8_factor(self) -> float:
        return max(self.int8_factors)

    @property
    def false_alarm_rate(self) -> float:
        """The probability that a new good part exceeds the threshold, at most."""
        return (self.rank + self.outlier_count) / (self.good_parts + 1)


class AnomalyHead(Record, frozen=True):
    """Its output is `feature_count` channel means, and then, if it has a `scorer`, the anomaly map row by row."""

    feature_count: int
    scorer: Optional[AnomalyScorer] = None
    calibration: Optional[AnomalyCalibration] = None  # set if `scorer` is
    note: str = ""  # without a `scorer`: why, and what is needed

    def get_output_size(self, input_hw: tuple[int, int]) -> int:
        stride = self.scorer and self.scorer.stride
        return self.feature_count + ((input_hw[0] // stride) * (input_hw[1] // stride) if stride else 0)


def describe_anomaly_head(head: AnomalyHead | None) -> str:
    """Return whether defects of no trained class are covered, and on what evidence, or else what is needed."""
    if head is None or head.calibration is None:
        note = head.note if head else f"Export with --data that has at least {MIN_GOOD_PARTS} good parts."
        return f"Unknown defects are not covered: a defect of no trained class can pass. {note}"
    calibration = head.calibration
    int8_note = f" INT8's is up to {calibration.int8_factor - 1:.0%} higher." * (calibration.int8_factor >= 1.01)
    return (
        f"A region unlike the normal ones of {calibration.fit_images} training images fails a part. The threshold is "
        f"set for {calibration.false_alarm_rate:.1%} false alarms, on {calibration.good_images} other images of "
        f"{calibration.good_parts} good parts, by {calibration.inputs[calibration.rank - 1].name}.{int8_note} Faint or "
        "small unknown defects can still pass."
    )
