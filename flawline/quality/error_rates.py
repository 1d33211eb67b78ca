"""Escape and false-reject rates, each with a bound only where one is valid, and the test of a stored claim."""

from __future__ import annotations

from typing import AbstractSet, NamedTuple, Sequence

import numpy as np

from flawline.bundle.manifest import Manifest
from flawline.bundle.metrics_schema import Claim, CurvePoint, Rate
from flawline.core.files import make_printable
from flawline.core.postprocess import Thresholds
from flawline.quality.confidence_bounds import SIGNIFICANCE_LEVEL, compute_binomial_cdf, compute_upper_bound
from flawline.quality.defects import DefectSet
from flawline.quality.formatting import format_percent
from flawline.quality.parts import Parts

_CURVE_THRESHOLDS = (0.001, 0.002, 0.005, 0.01, *(step / 50 for step in range(1, 50)))


class Trials(NamedTuple):
    """Independent trials, at most one for each part."""

    part_indices: np.ndarray
    is_error: np.ndarray
    description: str  # what an error is, as "good parts are rejected"
    claimed_bound: float | None  # that the applicable claim gives for their error rate


class TrialSets(NamedTuple):
    escape: Trials
    false_reject: Trials
    single_defect_escape: Trials
    classes: list[Trials]  # single-defect escapes by class id


def collect_trials(
    classes: Sequence[str],
    claim: Claim | None,
    defects: DefectSet,
    is_missed: np.ndarray,
    is_defective: np.ndarray,
    is_rejected: np.ndarray,
) -> TrialSets:
    """`is_missed` has an entry for each defect, and the other masks for each part. `claim` must apply to them."""

    def collect_defect_trials(indices: np.ndarray, name: str, bound: float | None) -> Trials:
        return Trials(defects.part_indices[indices], is_missed[indices], f"parts with one {name} would pass", bound)

    defective, good, no_indices = np.flatnonzero(is_defective), np.flatnonzero(~is_defective), np.empty(0, np.intp)
    class_bounds = {name: item.bound for name, item in claim.classes.items()} if claim else {}
    return TrialSets(
        # A part escapes only if its sampled defect does, so a single-defect bound holds for whole parts too.
        Trials(defective, ~is_rejected[defective], "defective parts pass", claim.bound if claim else None),
        Trials(good, is_rejected[good], "good parts are rejected", claim.false_reject_bound if claim else None),
        collect_defect_trials(defects.sample.overall, "defect", claim.bound if claim and claim.single_defect else None),
        [
            collect_defect_trials(defects.sample.by_class.get(class_id, no_indices), name, class_bounds.get(name))
            for class_id, name in enumerate(classes)
        ],
    )


class RateEstimator:
    """Accounts for the parts that trained the model or selected its thresholds, whose rates are biased low."""

    def __init__(
        self, parts: Parts, manifest: Manifest, training_hashes: AbstractSet[str], thresholds: Thresholds
    ) -> None:
        claim, is_tuned = manifest.claim, False
        if claim:
            claim_conf = claim.conf or [claim.threshold] * len(thresholds.conf)
            is_tuned = any(np.equal(claim_conf, thresholds.conf))
        self._parts = parts
        self._training_mask = parts.get_hash_mask(training_hashes)
        self._tuning_mask = parts.get_hash_mask(set(claim.sample.split()) if claim and is_tuned else set())

    def describe_training_overlap(self, part_indices: np.ndarray) -> str:
        """Why these parts cannot give a bound, or "" if they can."""
        overlap = part_indices[self._training_mask[part_indices]]
        if not len(overlap):
            return ""
        example = self._parts.get_paths(overlap[:1])[0]
        return f"{len(overlap)} of these parts trained or calibrated the model, such as {make_printable(example.name)}"

    def estimate_rate(self, trials: Trials) -> Rate:
        count, total = int(trials.is_error.sum()), len(trials.is_error)
        if total == 0:
            return Rate(0, 0, None, None, "the sample has no such parts")
        if reason := self.describe_training_overlap(trials.part_indices):
            return Rate(count, total, count / total, None, reason)
        bound = compute_upper_bound(count, total)
        if not self._tuning_mask[trials.part_indices].any():
            return Rate(count, total, count / total, bound, "")
        if trials.claimed_bound is None:  # only the claim's own bounds allow for the selection
            return Rate(count, total, count / total, None, "these parts selected the thresholds")
        note = "allowing that these parts selected the thresholds"
        return Rate(count, total, count / total, max(bound, trials.claimed_bound), note)

    def find_contradictions(self, trial_sets: TrialSets) -> list[str]:
        """Describe each claimed bound that an exact one-sided binomial test rejects.

        The overall escape bound gets half of SIGNIFICANCE_LEVEL, and the other bounds share the rest. Parts with a
        biased rate could dilute the new ones, so the new ones are tested alone, unless there are none.
        """
        overall = trial_sets.single_defect_escape
        overall = trial_sets.escape if overall.claimed_bound is None else overall
        others = [
            trials for trials in (trial_sets.false_reject, *trial_sets.classes) if trials.claimed_bound is not None
        ]
        contradictions = []
        for trials, divisor in [(overall, 2), *((trials, 2 * len(others)) for trials in others)]:
            is_new = ~(self._training_mask | self._tuning_mask)[trials.part_indices]
            is_error, bound = trials.is_error[is_new] if is_new.any() else trials.is_error, trials.claimed_bound
            count, total = int(is_error.sum()), len(is_error)
            if bound is None or count <= bound * total:
                continue
            if 1 - compute_binomial_cdf(count - 1, total, bound)[-1] <= SIGNIFICANCE_LEVEL / divisor:
                contradictions.append(
                    f"{count} of {total} {trials.description} ({format_percent(count / total)}), where the claim is "
                    f"at most {format_percent(bound, round_up=True)}"
                )
        return contradictions


def compute_curve(
    defective_scores: np.ndarray, good_scores: np.ndarray, defect_scores: np.ndarray, thresholds: Thresholds
) -> list[CurvePoint]:
    """The rates over a range of shared thresholds, from the highest violation score of each part or sampled defect."""

    def compute_fraction(is_error: np.ndarray) -> float | None:
        return round(float(is_error.mean()), 5) if len(is_error) else None

    return [
        CurvePoint(
            threshold,
            escape=compute_fraction(defective_scores < np.float32(threshold)),
            false_reject=compute_fraction(good_scores >= np.float32(threshold)),
            single_defect_escape=compute_fraction(defect_scores < np.float32(threshold)),
        )
        for threshold in sorted({*_CURVE_THRESHOLDS, *thresholds.conf})
    ]
