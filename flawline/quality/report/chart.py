"""The geometry of the report's chart of single-defect escapes against false rejects."""

from __future__ import annotations

from typing import NamedTuple

from flawline.bundle.metrics_schema import Evaluation

_AXIS_SPANS = (0.1, 0.2, 0.4, 1.0)  # each divides into four round ticks
_LABELLED_THRESHOLDS = (0.01, 0.1, 0.3, 0.5, 0.7, 0.8, 0.9)


class ChartPoint(NamedTuple):
    """A position in fractions of the plot area, from its lower left corner."""

    x: float
    y: float
    threshold: float | None = None


class Chart(NamedTuple):
    """The y axis is the escape rate. The x axis is the false-reject rate, or the threshold without good parts."""

    has_false_rejects: bool
    x_span: float
    y_span: float
    curve: list[ChartPoint]  # for one threshold shared by all classes
    operating_point: ChartPoint  # at the bundle's own thresholds
    labelled_points: list[ChartPoint]


def build_trade_off_chart(evaluation: Evaluation, min_threshold: float) -> Chart | None:
    """The axes are scaled to the neighborhood of the operating point. None without sampled defects."""
    escape, false_reject = evaluation.single_defect_escape, evaluation.false_reject.rate
    if escape is None or escape.rate is None:
        return None
    x_span = 1.0 if false_reject is None else _select_axis_span(false_reject)
    y_span = _select_axis_span(max(escape.rate, (false_reject or 0) / 4))

    def to_chart_point(threshold: float, false_reject_rate: float | None, escape_rate: float | None) -> ChartPoint:
        x_value = threshold if false_reject_rate is None else false_reject_rate
        return ChartPoint(x_value / x_span, (escape_rate or 0) / y_span, threshold)

    curve = [to_chart_point(item.threshold, item.false_reject, item.single_defect_escape) for item in evaluation.curve]
    labelled = [to_chart_point(min_threshold, false_reject, escape.rate)]
    for point in curve if false_reject is not None else []:
        has_clearance = all(not -0.14 < point.x - other.x < 0.4 or abs(point.y - other.y) > 0.12 for other in labelled)
        if point.threshold in _LABELLED_THRESHOLDS and has_clearance and max(point.x, point.y) < 0.94:
            labelled.append(point)
    return Chart(false_reject is not None, x_span, y_span, curve, labelled[0], labelled[1:])


def _select_axis_span(rate: float) -> float:
    return next((span for span in _AXIS_SPANS if span >= 2.5 * rate), 1.0)
