"""How often the bounds of an escape claim hold, in a simulation where the true rates are known exactly.

    python -m benchmarks.claim_simulation

A defect's score is sigmoid(class mean + z), where z is standard normal and is correlated within a part. Each precision
adds noise of its own. Good parts score each class independently.
"""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np

from flawline.quality.confidence_bounds import compute_max_events
from flawline.quality.defects import SampleIndices
from flawline.quality.threshold_selection import ThresholdSelector

DEFECT_MEANS = np.array([2.0, 1.0, 2.5])  # logits, by class
GOOD_MEANS = np.array([-1.5, -2.0, -0.5])
PRECISION_NOISE = 0.1
GOOD_PART_COUNT = 100
_compute_normal_cdf = np.vectorize(lambda value: (1 + math.erf(value / math.sqrt(2))) / 2)


class BoundCoverage(NamedTuple):
    """Fractions of the simulated samples in which a bound held."""

    overall: float
    worst_class: float
    false_reject: float
    all_boxes: float  # for comparison: a bound that treats every defect as independent


def simulate_claims(part_count, defects_per_part, correlation, max_escape, precision_count, round_count):
    rng, class_count = np.random.RandomState(0), len(DEFECT_MEANS)
    part_indices = np.repeat(np.arange(part_count), defects_per_part)
    defect_count, deviation = len(part_indices), math.hypot(1, PRECISION_NOISE)
    allowed_boxes = compute_max_events(defect_count, max_escape)
    coverage_rows = []
    for _ in range(round_count):
        class_ids = rng.randint(class_count, size=defect_count)
        logits = DEFECT_MEANS[class_ids] + math.sqrt(correlation) * rng.randn(part_count)[part_indices]
        logits = logits + math.sqrt(1 - correlation) * rng.randn(defect_count)
        logits = logits + PRECISION_NOISE * rng.randn(precision_count, defect_count)
        scores = (_compute_sigmoid(logits)[..., None] * np.eye(class_count)[class_ids]).astype(np.float32)
        good_scores = _compute_sigmoid(GOOD_MEANS + rng.randn(GOOD_PART_COUNT, class_count)).astype(np.float32)
        sample = SampleIndices.from_random_keys(part_indices, class_ids, rng.rand(defect_count))
        # The false-reject limit decides which selection is saved, so a bound counts as held only if it holds in all.
        overall_covered, false_reject_covered, class_covered = True, True, np.ones(class_count, bool)
        for selection in ThresholdSelector(scores, sample, good_scores, {}).generate_selections(max_escape):
            conf = np.array(selection.conf)
            escape_rates = _compute_normal_cdf((np.log(conf / (1 - conf)) - DEFECT_MEANS) / deviation)
            false_reject_rate = 1 - _compute_normal_cdf(np.log(conf / (1 - conf)) - GOOD_MEANS).prod()
            rejected_count = int((good_scores >= conf).any(axis=1).sum())
            overall_covered &= escape_rates.mean() <= selection.overall.bound
            false_reject_covered &= false_reject_rate <= selection.compute_false_reject_bound(
                rejected_count, GOOD_PART_COUNT
            )
            for class_id, item in selection.classes.items():
                class_covered[class_id] &= escape_rates[class_id] <= item.bound
        box_logit = np.sort(logits[0])[allowed_boxes]
        all_boxes_covered = _compute_normal_cdf((box_logit - DEFECT_MEANS) / deviation).mean() <= max_escape
        coverage_rows.append([overall_covered, false_reject_covered, all_boxes_covered, *class_covered])
    overall, false_reject, all_boxes, *classes = np.mean(coverage_rows, axis=0).tolist()
    return BoundCoverage(overall, min(classes), false_reject, all_boxes)


def _compute_sigmoid(logits):
    return 1 / (1 + np.exp(-logits))


def main():
    print("parts, defects per part, correlation, target, precisions")
    for scenario in [(125, 6, 0.8, 0.1, 1), (125, 6, 0.8, 0.1, 3), (60, 6, 1.0, 0.05, 1), (300, 1, 0.0, 0.05, 1)]:
        print(scenario, simulate_claims(*scenario, round_count=1000), flush=True)


if __name__ == "__main__":
    main()
