"""Comparing a bundle with an older one on the same parts."""

from __future__ import annotations

from pathlib import Path

import numpy as np

from flawline.bundle.bundle import Bundle
from flawline.bundle.metrics_schema import Rate
from flawline.core.detections import Detections
from flawline.core.files import make_printable
from flawline.core.postprocess import Thresholds
from flawline.core.schema import Record
from flawline.evaluation.evaluator import PrecisionEvaluator
from flawline.quality.confusion_matrix import get_detected_mask
from flawline.quality.error_rates import RateEstimator, collect_trials
from flawline.quality.mistakes import round_box
from flawline.runtime.backend_selection import load_backend


class MissedDefect(Record, frozen=True):
    source: Path
    name: str  # of the class
    box: list[float]  # the label, in frame pixels
    part_passes: bool  # with the new bundle


class BundleRates(Record, frozen=True):
    escape: Rate
    single_defect_escape: Rate
    false_reject: Rate
    missed_defects: int  # of all defects, not only the sampled ones


class Regression(Record, frozen=True):
    precision: str  # of the old bundle
    missed: list[MissedDefect]  # labels that only the old bundle detects
    gained: int  # labels that only the new bundle detects
    old: BundleRates
    new: BundleRates

    def describe_increases(self) -> list[str]:
        """Each error count that is higher with the new bundle."""
        counts = {
            "escapes": (self.old.escape.count, self.new.escape.count),
            "missed defects": (self.old.missed_defects, self.new.missed_defects),
            "false rejects": (self.old.false_reject.count, self.new.false_reject.count),
        }
        return [f"{name} rise from {old} to {new}" for name, (old, new) in counts.items() if new > old]


def find_regressions(
    reference_bundle: Bundle,
    candidate_bundle: Bundle,
    candidate: PrecisionEvaluator,
    thresholds: Thresholds,
    backend_name: str | None,
) -> Regression:
    """The reference runs as a Detector would. The candidate's `thresholds` define a defect for both bundles."""
    names, parts, reference_thresholds = (
        candidate_bundle.manifest.classes,
        candidate.parts,
        reference_bundle.manifest.thresholds,
    )
    backend, reference_precision = load_backend(reference_bundle, backend_name, allow_unverified=True)
    with backend:
        reference = PrecisionEvaluator.from_backend(reference_bundle, backend, reference_precision, parts)
    defects, is_defective = candidate.find_defects(thresholds), parts.get_defective_mask(thresholds)

    def compute_rates(bundle: Bundle, evaluator: PrecisionEvaluator, settings: Thresholds) -> BundleRates:
        manifest, is_missed = bundle.manifest, evaluator.get_missed_mask(defects, settings)
        claim = evaluator.get_applicable_claim(manifest, settings)
        trials = collect_trials(
            [], claim, defects, is_missed, is_defective, evaluator.get_verdicts(settings).is_rejected
        )
        estimate_rate = RateEstimator(parts, manifest, bundle.read_training_hashes(), settings).estimate_rate
        rates = map(estimate_rate, (trials.escape, trials.single_defect_escape, trials.false_reject))
        escape, single_defect_escape, false_reject = rates
        return BundleRates(escape, single_defect_escape, false_reject, int(is_missed.sum()))

    candidate_class_ids = np.array(
        [names.index(name) if name in names else -1 for name in reference_bundle.manifest.classes]
    )
    reference_verdicts, candidate_verdicts = (
        reference.get_verdicts(reference_thresholds),
        candidate.get_verdicts(thresholds),
    )
    missed, gained_count = [], 0
    for index, image in enumerate(parts.images):
        labels, reference_detections = image.ground_truth, reference_verdicts.detections[index]
        is_defect = np.zeros(len(labels), bool)
        for violation in image.find_violations(labels, thresholds):
            is_defect[violation.indices] = True
        renamed = Detections(
            reference_detections.boxes, reference_detections.scores, candidate_class_ids[reference_detections.class_ids]
        )
        reference_mask, candidate_mask = (
            get_detected_mask(renamed, labels),
            get_detected_mask(candidate_verdicts.detections[index], labels),
        )
        gained_count += int((is_defect & candidate_mask & ~reference_mask).sum())
        part_passes = not candidate_verdicts.is_rejected[parts.part_indices[index]]
        missed += [
            MissedDefect(
                Path(make_printable(str(image.path))),
                names[labels.class_ids[i]],
                round_box(labels.boxes[i]),
                part_passes,
            )
            for i in np.flatnonzero(is_defect & reference_mask & ~candidate_mask)
        ]
    reference_rates, candidate_rates = (
        compute_rates(reference_bundle, reference, reference_thresholds),
        compute_rates(candidate_bundle, candidate, thresholds),
    )
    return Regression(reference_precision, missed, gained_count, reference_rates, candidate_rates)
