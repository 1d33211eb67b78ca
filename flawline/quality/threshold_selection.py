"""Selecting per-class thresholds on a sample, with escape bounds that stay exact after the selection.

Each bound is a fixed-sequence test. A family of threshold vectors with one free threshold is fixed without looking at
the defects, and the allowed escape count k depends on the sample size n alone. The fraction of all defects that
escape at the (k + 1)th lowest score of the sample is then stochastically at most Beta(k + 1, n - k), whatever the
model (Wilks, 1941). That score is the family's limit. Lowering any threshold never lets another defect escape, so the
element-wise minimum of the overall limit and the classes' limits satisfies every one of the bounds.
"""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Iterable, Iterator, Mapping, NamedTuple, Sequence

import numpy as np

from flawline.core.arguments import parse_class_ids
from flawline.core.errors import FlawlineError, GateError
from flawline.core.postprocess import DEFAULT_CONF, SCORING_CONF
from flawline.quality.confidence_bounds import (
    SIGNIFICANCE_LEVEL,
    compute_binomial_cdf,
    compute_max_events,
    compute_min_trials,
    compute_upper_bound,
)
from flawline.quality.defects import SampleIndices
from flawline.quality.formatting import format_percent

MIN_CLASS_PARTS = 10  # with fewer, a class gets no bound and its threshold never exceeds DEFAULT_CONF
_GOOD_SCORE_MARGIN = 0.05  # a raised threshold is this far above the good parts' scores, if the limits allow
_SMALL_CLASS_SIGNIFICANCE = 0.04  # of the test for a class with too few parts to show max_escape
_STEPS = 1000  # thresholds have three decimals


class EscapeBound(NamedTuple):
    allowed_escapes: int  # in the sample
    bound: float


class _ClassTest(NamedTuple):
    """The test of one class at its target, and a wider bound for a threshold at which it misses the target."""

    critical_scores: np.ndarray  # ascending
    allowed_escapes: int
    bound: float

    @classmethod
    def from_scores(cls, critical_scores: np.ndarray, max_escape: float) -> _ClassTest:
        allowed_escapes = compute_max_events(len(critical_scores), max_escape)
        if allowed_escapes >= 0:
            return cls(critical_scores, allowed_escapes, max_escape)
        return cls(critical_scores, 0, compute_upper_bound(0, len(critical_scores), _SMALL_CLASS_SIGNIFICANCE))

    def compute_bound(self, conf: float) -> EscapeBound:
        part_count, escape_count = len(self.critical_scores), int((self.critical_scores < np.float32(conf)).sum())
        if escape_count <= self.allowed_escapes:
            return EscapeBound(self.allowed_escapes, self.bound)
        # The test leaves part of the significance level unused. Divided among all counts, it covers any threshold.
        unused = SIGNIFICANCE_LEVEL - compute_binomial_cdf(self.allowed_escapes, part_count, self.bound)[-1]
        return EscapeBound(escape_count, compute_upper_bound(escape_count, part_count, unused / part_count))


class ThresholdSelection(NamedTuple):
    conf: list[float]
    overall: EscapeBound
    classes: dict[int, EscapeBound]  # by the id of each class with MIN_CLASS_PARTS or more
    fitted_count: int  # thresholds that a good part's score determined

    def compute_false_reject_bound(self, rejected_count: int, good_count: int) -> float:
        """Each good part that determined a threshold counts as rejected, and at least one does."""
        return compute_upper_bound(rejected_count + max(self.fitted_count, 1), good_count)


@dataclass(frozen=True, eq=False)
class ThresholdSelector:
    """Scores are the highest threshold of a class at which that class still fails the defect or the part."""

    defect_scores: np.ndarray  # (precisions, defects, classes) float32; a defect escapes if any precision misses it
    sample: SampleIndices
    good_scores: np.ndarray  # (good parts, classes) float32, the maximum over the precisions
    fixed_conf: Mapping[int, float]  # by class id: thresholds that must not change
    current_conf: Sequence[float] | float = DEFAULT_CONF  # one below DEFAULT_CONF rises only to pass good parts

    def generate_selections(self, max_escape: float) -> Iterator[ThresholdSelection]:
        """Yield selections that bound the overall escape rate at `max_escape`, by decreasing false rejects.

        The first also holds every class that it can to `max_escape`. Each further one returns the lowered threshold
        that causes the most false rejects to DEFAULT_CONF, which widens that class's bound.

        Raises GateError if no thresholds support the overall bound.
        """
        is_tunable = ~np.isin(np.arange(self.good_scores.shape[1]), list(self.fixed_conf))
        # Higher thresholds would pass no further good part. They depend on good parts alone, so the tests may use them.
        max_conf = _fit_thresholds(self.good_scores, DEFAULT_CONF)
        max_conf[~is_tunable] = [conf for _, conf in sorted(self.fixed_conf.items())]
        part_count = len(self.sample.overall)
        allowed_escapes = compute_allowed_escapes(part_count, max_escape)
        critical_scores = self._compute_critical_scores(self.sample.overall, max_conf, is_tunable)
        overall_limit = _round_down(critical_scores[allowed_escapes])
        if overall_limit < SCORING_CONF:
            raise GateError(
                f"{np.count_nonzero(critical_scores < SCORING_CONF)} of {part_count} sampled defects escape at any "
                f"threshold, and max_escape {format_percent(max_escape)} allows {allowed_escapes}",
                "Train on more defects like them, or relax the rules." if self.fixed_conf else "Train on more of them.",
            )
        # `relaxed_limits` lower no threshold below DEFAULT_CONF for a class's bound. Neither array raises a threshold
        # above DEFAULT_CONF beyond the class's own limit, so no class is traded for the others.
        relaxed_limits = np.minimum(max_conf, min(overall_limit, DEFAULT_CONF))
        limits, class_tests = relaxed_limits.copy(), {}
        for class_id, indices in self.sample.by_class.items():
            if len(indices) >= MIN_CLASS_PARTS:
                is_free = is_tunable & (np.arange(len(is_tunable)) == class_id)
                test = _ClassTest.from_scores(self._compute_critical_scores(indices, max_conf, is_free), max_escape)
                class_tests[class_id], limit = test, _round_down(test.critical_scores[test.allowed_escapes])
                relaxed_limits[class_id] = limits[class_id] = min(
                    max_conf[class_id], overall_limit, max(limit, DEFAULT_CONF)
                )
                if test.bound <= max_escape and limit >= SCORING_CONF:
                    limits[class_id] = min(limits[class_id], limit)
        limits[~is_tunable] = relaxed_limits[~is_tunable] = max_conf[~is_tunable]

        base_conf = np.minimum(self.current_conf, DEFAULT_CONF)
        while True:
            is_rejected = self.good_scores >= limits.astype(np.float32)
            # A threshold is raised only as far as it passes good parts: more would lose defects and gain nothing.
            conf = np.minimum(limits, _fit_thresholds(self.good_scores * ~is_rejected, base_conf))
            conf[~is_tunable] = limits[~is_tunable]
            yield ThresholdSelection(
                conf.tolist(),
                EscapeBound(allowed_escapes, compute_upper_bound(allowed_escapes, part_count)),
                {class_id: test.compute_bound(conf[class_id]) for class_id, test in class_tests.items()},
                int(np.count_nonzero(is_tunable & (conf > base_conf) & (conf < overall_limit))),
            )
            is_avoidable = is_rejected & (self.good_scores < relaxed_limits.astype(np.float32))
            is_avoidable &= (is_avoidable == is_rejected).all(axis=1, keepdims=True)
            if not is_avoidable.any():
                return
            class_id = int((is_avoidable / np.maximum(is_avoidable.sum(axis=1, keepdims=True), 1)).sum(axis=0).argmax())
            limits[class_id] = relaxed_limits[class_id]

    def _compute_critical_scores(self, indices: np.ndarray, max_conf: np.ndarray, is_free: np.ndarray) -> np.ndarray:
        """In ascending order, the highest free threshold at which every precision catches each of these defects.

        The classes in `is_free` share that threshold, capped at `max_conf`. The others stay at `max_conf`.
        """
        scores = self.defect_scores[:, indices]
        critical_scores = np.where(scores >= max_conf.astype(np.float32), 1, scores * is_free)
        return np.sort(critical_scores.max(axis=2).min(axis=0))


def compute_allowed_escapes(part_count: int, max_escape: float) -> int:
    """How many sampled defects may escape. Raises GateError if `part_count` is too small to support the claim."""
    allowed_escapes = compute_max_events(part_count, max_escape)
    if allowed_escapes < 0:
        raise GateError(
            f"To bound the escape rate at {format_percent(max_escape)}, {compute_min_trials(max_escape)} defective "
            f"parts are needed. The sample has {part_count}, which can show "
            f"{format_percent(compute_upper_bound(0, part_count), round_up=True)} at best",
            "Label more parts, or raise max_escape (--max-escape).",
        )
    return allowed_escapes


def parse_no_defect_classes(names: str | Iterable[str], classes: Sequence[str]) -> list[int]:
    """The ids of the classes that `--no-defect` names."""
    class_ids = parse_class_ids("no_defect", names, classes)
    if len(class_ids) == len(classes):
        raise FlawlineError("no_defect names every class, so no part could ever fail", "Omit at least one class.")
    return class_ids


def _fit_thresholds(good_scores: np.ndarray, base_conf: np.ndarray | float) -> np.ndarray:
    """(classes,) `base_conf`, or the threshold that passes all these good parts with a margin if that does not."""
    max_scores = good_scores.max(axis=0, initial=0)
    raised = np.ceil((max_scores.astype(np.float64) + _GOOD_SCORE_MARGIN) * _STEPS).clip(max=_STEPS - 1) / _STEPS
    return np.where(max_scores >= np.asarray(base_conf, np.float32), raised, base_conf)


def _round_down(score: float) -> float:
    return math.floor(float(score) * _STEPS) / _STEPS
