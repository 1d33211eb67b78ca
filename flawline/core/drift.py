"""The drift monitor: CUSUM tests of a stream's brightness, sharpness, features and reject rate against the data's."""

from __future__ import annotations

import math
import statistics
from collections import deque
from typing import Dict, List, NamedTuple, Sequence

import numpy as np

from flawline.core.inference import InferenceOutput
from flawline.core.quality_probe import measure_taps
from flawline.core.schema import Record

STATISTICS = ("brightness", "sharpness", "features", "reject_rate")
MIN_REFERENCE_FRAMES = 30
BASELINE_FRAMES = 200  # the first of a stream: the reference where the data gives none, and for the reject rate

# A frame scores one point for each limit that it is beyond, minus the allowance. The scores are summed, never below 0.
_ALLOWANCE = 0.6  # above 0.5, so a batch of which half is beyond the first limit does not accumulate
_ALARM_SUM, _MAX_SUM = 7.0, 9.0
_QUANTILE_MARGIN = 1.2  # standard errors by which a limit lies further out, since it is estimated from a sample
_WEIGHT_SLOPE = 2  # a frame counts fully from this many times less than the usual squared distance between two
_MIN_WEIGHT = 0.25  # of a frame whose features equal the previous frame's
# The minimum steps from the median to the first limit and on to the second, relative to the median.
_MIN_SHIFTS = {"brightness": 0.08, "sharpness": 0.04}
_MIN_FEATURE_DEVIATION = 0.12  # of the features' RMS: INT8's rounding of a flat background shifts them by up to 0.1
_MIN_DISTANCE_LIMIT, _MIN_DISTANCE_STEP = 0.75, 0.25
_COMPONENT_COUNT, _FOLD_COUNT = 16, 3
# One frame is an error beyond this multiple of the data's highest distance, if it also differs by this fraction.
# The multiple is larger for few frames, whose highest distance says less.
_OUTLIER_FACTOR, _OUTLIER_FRAMES, _MIN_OUTLIER_SHIFT = 2, 250, 0.25
_MAX_LINE_REJECT_RATE = 0.1  # a stream that starts with more is no baseline for a production line
_RECENT_FRAMES = 50  # whose values an alarm reports


class _Tail(NamedTuple):
    fractions: tuple[float, float]  # of the data that is beyond each limit, at most
    batch_length: int  # the limits are also beyond the median of any this many consecutive frames of the data


_TAIL = _Tail((0.05, 0.01), 5)
_DARK_TAIL = _Tail((0.2, 0.05), 15)  # lamps fade and optics get dirty, so a loss of light has the closer limits


class Observation(NamedTuple):
    """What the monitor reads of one frame. Brightness and sharpness are NaN where they cannot be measured."""

    brightness: float
    sharpness: float
    features: np.ndarray  # the backbone's channel means

    @classmethod
    def from_output(cls, output: InferenceOutput, feature_count: int) -> Observation:
        rows = [row[:feature_count] for row in output.anomaly_outputs]
        return cls(*measure_taps(output.taps), rows[0] if len(rows) == 1 else np.mean(rows, axis=0))


class StatisticLimits(Record, frozen=True):
    median: float
    low: List[float]
    high: List[float]


class DriftReference(Record, frozen=True):
    frame_count: int
    limits: Dict[str, StatisticLimits]  # by statistic
    feature_model: bytes  # little-endian float32 rows: the mean, the scale, and then the scaled principal components
    pair_distance: float  # the median squared distance between the standardized features of two frames
    max_distance: float  # of one frame's features
    reject_rate: float = 1.0  # 1 if it is unknown

    @classmethod
    def from_observations(cls, observations: Sequence[Observation], reject_rate: float = 1.0) -> DriftReference:
        """`observations` should be in the order of capture, so that the limits allow for their batches."""
        brightness, sharpness, features = (np.array(column, np.float64) for column in zip(*observations))
        distances, folds = np.zeros(len(features)), np.arange(len(features)) // 4 % _FOLD_COUNT
        for fold in range(_FOLD_COUNT):  # frames that fitted the model would be too close to it
            model = _fit_feature_model(features[folds != fold])
            distances[folds == fold] = _compute_distances(model, (features[folds == fold] - model[0]) * model[1])
        model = _fit_feature_model(features)
        columns = {"brightness": brightness, "sharpness": sharpness, "features": distances}
        differences = (features - features[np.random.RandomState(0).permutation(len(features))]) * model[1]
        return cls(
            len(features),
            {name: _compute_limits(name, x) for name, x in columns.items() if np.isfinite(x).mean() > 0.5},
            model.astype("<f4").tobytes(),
            max(float(np.median(np.square(differences).sum(axis=1))), 1e-6),
            (_OUTLIER_FACTOR + _OUTLIER_FRAMES / len(features)) * float(distances.max()),
            reject_rate,
        )


def _fit_feature_model(features: np.ndarray) -> np.ndarray:
    """Probabilistic PCA of the standardized features, in which variation outside the components counts fully."""
    mean, min_variance = features.mean(axis=0), _MIN_FEATURE_DEVIATION**2 * np.square(features).mean()
    scale = 1 / np.sqrt(features.var(axis=0) + min_variance + 1e-12)
    _, singular_values, components = np.linalg.svd((features - mean) * scale, full_matrices=False)
    variances = np.square(singular_values[:_COMPONENT_COUNT]) / len(features)
    # With unit variance added on each axis, the inverse covariance is I - V diag(v / (1 + v)) V'.
    return np.vstack([mean, scale, components[:_COMPONENT_COUNT] * np.sqrt(variances / (1 + variances))[:, None]])


def _compute_distances(model: np.ndarray, standardized: np.ndarray) -> np.ndarray:
    """Return the Mahalanobis distance of each row, or of a vector, over the square root of the feature count."""
    squares = np.square(standardized).sum(axis=-1) - np.square(standardized @ model[2:].T).sum(axis=-1)
    return np.sqrt(np.abs(squares) / standardized.shape[-1])


def _compute_limits(name: str, values: np.ndarray) -> StatisticLimits:
    values = values[np.isfinite(values)]
    median = float(np.median(values))
    if name == "features":
        return StatisticLimits(
            median, [], (-_compute_low_limits(-values, -_MIN_DISTANCE_LIMIT, _MIN_DISTANCE_STEP, _TAIL)).tolist()
        )
    shift = _MIN_SHIFTS[name] * median
    low = _compute_low_limits(values, median - shift, shift, _DARK_TAIL if name == "brightness" else _TAIL)
    high = -_compute_low_limits(-values, -median - shift, shift, _TAIL)
    return StatisticLimits(median, low.tolist(), high.tolist())


def _compute_low_limits(values: np.ndarray, max_limit: float, min_step: float, tail: _Tail) -> np.ndarray:
    batches = values[np.arange(len(values) - tail.batch_length + 1)[:, None] + np.arange(tail.batch_length)]

    def compute_quantile(fraction: float) -> float:
        standard_error = math.sqrt(fraction * (1 - fraction) / len(values))
        return float(np.quantile(values, max(fraction - _QUANTILE_MARGIN * standard_error, 0)))

    quantile = compute_quantile(tail.fractions[0])
    first = min(quantile, max_limit, np.median(batches, axis=1).min())
    unused_fraction = float(np.mean((first <= values) & (values < quantile)))  # half of it goes to the second limit
    return np.array([first, min(compute_quantile(tail.fractions[1] + unused_fraction / 2), first - min_step)])


class _Cusum:
    """One direction of one statistic. Its alarm starts at `_ALARM_SUM`, and lasts until the sum is 0 again."""

    def __init__(self, name: str) -> None:
        self.name, self.total, self.is_alarm = name, 0.0, False
        self.recent_values: deque[float] = deque(maxlen=_RECENT_FRAMES)  # since the sum was 0

    def add_score(self, score: float, value: float) -> None:
        self.total = min(max(self.total + score, 0.0), _MAX_SUM)
        self.is_alarm = self.total > 0 if self.is_alarm else self.total >= _ALARM_SUM
        if self.total:
            self.recent_values.append(value)
        else:
            self.recent_values.clear()


class DriftMonitor:
    """Takes one stream's frames in order, on one thread. Without a `reference`, the stream's first frames are one."""

    def __init__(self, reference: DriftReference | None) -> None:
        self._baseline: list[Observation] = []
        self._tests = {name: (_Cusum(name), _Cusum(name)) for name in STATISTICS}  # downward, upward
        self._previous: np.ndarray | None = None
        self._weight, self._verdict_count, self._reject_count = 1.0, 0, 0
        self._reject_rate, self._reject_origin = reference.reject_rate if reference else 1.0, "the data"
        self._origin = "the data" if reference else f"the first {BASELINE_FRAMES} frames"
        self._reference = reference
        self._model: np.ndarray = np.empty(0)  # decoded at the first frame

    def add_observation(self, observation: Observation, is_refused: bool = False) -> str | None:
        """Return a description if this one frame is far outside the reference."""
        if (reference := self._reference) is None:
            if not is_refused:  # a few black frames would leave limits that nothing exceeds
                self._baseline.append(observation._replace(features=observation.features.copy()))
            if len(self._baseline) == BASELINE_FRAMES:
                self._reference, self._baseline = DriftReference.from_observations(self._baseline), []
            return None
        if not len(self._model):
            self._model = np.frombuffer(reference.feature_model, "<f4").reshape(-1, len(observation.features))
        standardized = (observation.features - self._model[0]) * self._model[1]
        distance = float(_compute_distances(self._model, standardized))
        if self._previous is not None:  # parts of one batch are alike, so each is less than one frame of evidence
            step = standardized - self._previous
            self._weight = min(1.0, max(_MIN_WEIGHT, _WEIGHT_SLOPE * float(step.dot(step)) / reference.pair_distance))
        self._previous = standardized
        for name, value in zip(STATISTICS, (observation.brightness, observation.sharpness, distance)):
            if (limits := reference.limits.get(name)) and not math.isnan(value):
                counts = sum(value < limit for limit in limits.low), sum(value > limit for limit in limits.high)
                for test, count in zip(self._tests[name], counts):
                    test.add_score(self._weight * (count - _ALLOWANCE), value)
        if distance <= reference.max_distance:
            return None
        if np.linalg.norm(observation.features - self._model[0]) < _MIN_OUTLIER_SHIFT * np.linalg.norm(self._model[0]):
            return None  # data that hardly varies makes a small change a long distance
        return (
            f"The frame is far outside {self._origin}: the distance of its features is {distance:.1f}, and the "
            f"limit is {reference.max_distance:.1f}. Check the part, the lighting and the camera."
        )

    def add_verdict(self, is_rejected: bool) -> None:
        """Datasets are mostly defective parts, so the stream's first frames set the expected rate if it is lower."""
        self._verdict_count, self._reject_count = self._verdict_count + 1, self._reject_count + is_rejected
        max_rate = min(self._reject_rate, _MAX_LINE_REJECT_RATE)
        if self._verdict_count == BASELINE_FRAMES and self._reject_count / BASELINE_FRAMES < max_rate:
            self._reject_rate = self._reject_count / BASELINE_FRAMES
            self._reject_origin = f"the first {BASELINE_FRAMES} frames"
        allowance = 2 * self._reject_rate + 0.1
        self._tests["reject_rate"][1].add_score(self._weight * (is_rejected - allowance), is_rejected)

    def get_levels(self) -> dict[str, float]:
        """Return each statistic's CUSUM, scaled so that its alarm starts at 1."""
        return {name: max(down.total, up.total) / _ALARM_SUM for name, (down, up) in self._tests.items()}

    def describe_alarm(self) -> str | None:
        alarms = [self._describe_test(test) for tests in self._tests.values() for test in tests if test.is_alarm]
        return "; ".join(alarms) or None

    def _describe_test(self, test: _Cusum) -> str:
        if test.name == "reject_rate":
            rate = sum(test.recent_values) / len(test.recent_values)
            return f"reject rate: {rate:.0%}, against {self._reject_rate:.0%} in {self._reject_origin}"
        assert self._reference is not None
        value, expected = statistics.median(test.recent_values), self._reference.limits[test.name].median
        label = "features: distance " if test.name == "features" else f"{test.name}: "
        return f"{label}{value:.3g}, against {expected:.3g} in {self._origin} ({value / max(expected, 1e-6) - 1:+.0%})"
