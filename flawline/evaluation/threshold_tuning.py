"""Giving a bundle new thresholds or rules: select them, gate them, evaluate them, and only then save them."""

from __future__ import annotations

import logging
from dataclasses import dataclass
from typing import Sequence

import numpy as np
from msgspec.structs import replace

from flawline.bundle.bundle import Bundle
from flawline.bundle.gate_schema import GateResult
from flawline.bundle.metrics_schema import Claim, ClassBound
from flawline.bundle.names import INT8_CPU_GRAPH, get_measured_graph
from flawline.bundle.precision_policy import get_eligible_precisions, get_rejection_reason
from flawline.bundle.writer import stage_copy
from flawline.core.acceptance_rules import NO_RULES
from flawline.core.errors import FlawlineError, GateError
from flawline.core.postprocess import Thresholds
from flawline.evaluation.evaluator import PrecisionEvaluator
from flawline.quality.confidence_bounds import compute_min_trials
from flawline.quality.error_rates import RateEstimator
from flawline.quality.formatting import format_names, format_percent
from flawline.quality.parts import Parts
from flawline.quality.report.render import write_report
from flawline.quality.threshold_selection import ThresholdSelection, ThresholdSelector, compute_allowed_escapes
from flawline.runtime.backends.base import Backend
from flawline.runtime.verification import load_verified_backend, verify_backend

logger = logging.getLogger(__name__)

_ALTERNATIVE_TARGETS = (0.001, 0.002, 0.005, 0.01, 0.02, 0.05, 0.1, 0.15, 0.2, 0.25, 0.3, 0.4, 0.5)


@dataclass(frozen=True)
class ClaimTargets:
    max_escape: float
    max_false_reject: float
    group: str | None


def validate_claim_sample(bundle: Bundle, parts: Parts, thresholds: Thresholds, max_escape: float) -> None:
    """Raise GateError if the defective parts are too few for `max_escape`, or are not independent of the model."""
    defective = np.flatnonzero(parts.get_defective_mask(thresholds))
    estimator = RateEstimator(parts, bundle.manifest, bundle.read_training_hashes(), thresholds)
    if reason := estimator.describe_training_overlap(defective):
        raise GateError(f"No bound is given, since {reason}", "Use new parts, or exclude these with --skip-seen.")
    compute_allowed_escapes(len(defective), max_escape)


def save_thresholds(
    bundle: Bundle,
    backend_class: type[Backend],
    deployed: PrecisionEvaluator,
    thresholds: Thresholds,
    targets: ClaimTargets | None,
    description: str,
) -> Bundle:
    """Save `thresholds`, or with `targets` the thresholds selected for them and their claim. Return the new bundle.

    Raises GateError, with the bundle unchanged, if the targets cannot be met or the parity gate fails.
    """
    if targets:
        validate_claim_sample(bundle, deployed.parts, thresholds, targets.max_escape)
        # No further precision can reduce the errors of this one, so an infeasible request is refused before they run.
        ClaimSearch(bundle, [deployed], thresholds, targets).select_thresholds()
    evaluators = [deployed, *_evaluate_fallback_precisions(bundle, backend_class, deployed, thresholds)]
    claim, gated = bundle.manifest.claim, [(backend_class, item.precision) for item in evaluators]
    simulator_class = _find_int8_simulator(bundle, evaluators)
    if simulator_class:
        gated.append((simulator_class, "int8"))
    if targets:
        covered = list(evaluators)
        if simulator_class:
            with simulator_class(bundle, "int8") as backend:
                min_score = min(thresholds.conf)
                covered.append(PrecisionEvaluator.from_backend(bundle, backend, "int8", deployed.parts, min_score))
        search = ClaimSearch(bundle, covered, thresholds, targets)
        selection = search.select_thresholds()
        thresholds, claim = replace(thresholds, conf=selection.conf), search.build_claim(selection)
    with stage_copy(bundle) as writer:
        writer.update_manifest(thresholds=thresholds, claim=claim)
        writer.update_manifest(gate=_run_gate(writer, gated))
        accuracy = {item.precision: item.record_evaluation(writer, description) for item in evaluators}
        writer.update_manifest(accuracy=accuracy)  # drops the evaluations at the previous thresholds
        writer.save_manifest()
        write_report(writer)
    return Bundle.open(bundle.directory)


class ClaimSearch:
    """A defect escapes, and a good part is rejected, if that happens with any of the evaluators."""

    def __init__(
        self, bundle: Bundle, evaluators: Sequence[PrecisionEvaluator], thresholds: Thresholds, targets: ClaimTargets
    ) -> None:
        self._bundle, self._evaluators, self._thresholds, self._targets = bundle, evaluators, thresholds, targets
        self._parts, self._defects = evaluators[0].parts, evaluators[0].find_defects(thresholds)
        self._good = np.flatnonzero(~self._parts.get_defective_mask(thresholds))
        defect_scores, part_scores = zip(
            *(item.compute_tuning_scores(self._defects, thresholds) for item in evaluators)
        )
        rules = (thresholds.rules or NO_RULES).classes
        fixed_ids = [*thresholds.benign, *(rule.class_id for rule in rules if rule.replaced_conf is not None)]
        self._selector = ThresholdSelector(
            np.stack(defect_scores),
            self._defects.sample,
            np.max(part_scores, axis=0)[self._good],
            {class_id: thresholds.conf[class_id] for class_id in fixed_ids},
            thresholds.conf,
        )

    def select_thresholds(self) -> ThresholdSelection:
        """The first selection that meets both targets. Raises GateError if there is none."""
        max_escape, max_false_reject = self._targets.max_escape, self._targets.max_false_reject
        try:
            selection, rate = self._search_thresholds(max_escape)
        except GateError as error:
            raise GateError(error.cause, f"{error.remedy} {self._describe_feasible_target()}") from error
        if rate <= max_false_reject:
            return selection
        raise GateError(
            f"Thresholds that bound escapes at {format_percent(max_escape)} reject {format_percent(rate)} of the "
            f"{len(self._good)} good parts, and max_false_reject is {format_percent(max_false_reject)}",
            f"{self._describe_feasible_target()} To accept these false rejects, pass --max-false-reject "
            f"{format_percent(rate, round_up=True)}. {self._describe_false_reject_cause(selection)}",
        )

    def build_claim(self, selection: ThresholdSelection) -> Claim:
        manifest, sample, targets = self._bundle.manifest, self._defects.sample, self._targets
        thresholds = replace(self._thresholds, conf=selection.conf)
        # NMS and tile merging can give a box another size at the final thresholds, so the counts are confirmed there.
        is_missed = np.any([item.get_missed_mask(self._defects, thresholds) for item in self._evaluators], axis=0)
        if (escape_count := is_missed[sample.overall].sum()) > selection.overall.allowed_escapes:
            raise GateError(
                f"{escape_count} sampled defects escape at the selected thresholds, and max_escape allows "
                f"{selection.overall.allowed_escapes}",
                "Lower the rules' minimum sizes, or raise max_escape (--max-escape).",
            )
        class_bounds = {
            manifest.classes[class_id]: ClassBound(item.bound, len(sample.by_class[class_id]))
            for class_id, item in selection.classes.items()
            if is_missed[sample.by_class[class_id]].sum() <= item.allowed_escapes
        }
        if not len(self._good):
            logger.warning("Without good parts, the false rejects of these thresholds are unknown. Add --good DIR.")
        estimator = RateEstimator(self._parts, manifest, self._bundle.read_training_hashes(), thresholds)
        false_reject_bound = None
        if len(self._good) and not estimator.describe_training_overlap(self._good):
            false_reject_bound = selection.compute_false_reject_bound(self._count_rejected(selection), len(self._good))
        large_frames = {
            get_measured_graph(item.precision, item.backend_name): item.large_frames for item in self._evaluators
        }
        return Claim(
            max_escape=targets.max_escape,
            bound=selection.overall.bound,
            parts=len(sample.overall),
            keys={
                item.precision: manifest.compute_settings_key(item.precision, thresholds) for item in self._evaluators
            },
            threshold=min(conf for class_id, conf in enumerate(selection.conf) if class_id not in thresholds.benign),
            false_reject_bound=false_reject_bound,
            backend=self._evaluators[0].backend_name,
            group=targets.group,
            sample=" ".join(sorted({image_hash for image in self._parts.images for image_hash in image.image_hashes})),
            single_defect=True,
            classes=class_bounds,
            conf=selection.conf,
            max_false_reject=targets.max_false_reject,
            covers_cpu_int8=INT8_CPU_GRAPH in large_frames,
            large_frames=large_frames,
        )

    def _search_thresholds(self, max_escape: float) -> tuple[ThresholdSelection, float]:
        """The first selection within max_false_reject, or else the last, with its false-reject rate."""
        for selection in self._selector.generate_selections(max_escape):
            rate = self._count_rejected(selection) / max(len(self._good), 1)
            if rate <= self._targets.max_false_reject:
                break
        return selection, rate

    def _count_rejected(self, selection: ThresholdSelection) -> int:
        thresholds = replace(self._thresholds, conf=selection.conf)
        is_rejected = np.any([item.get_verdicts(thresholds).is_rejected for item in self._evaluators], axis=0)
        return int(is_rejected[self._good].sum())

    def _describe_feasible_target(self) -> str:
        for max_escape in _ALTERNATIVE_TARGETS:
            if max_escape <= self._targets.max_escape:
                continue
            try:
                _, rate = self._search_thresholds(max_escape)
            except GateError:
                continue
            if rate <= self._targets.max_false_reject:
                cost = f", with {format_percent(rate)} false rejects" if len(self._good) else ""
                return f"This sample supports --max-escape {format_percent(max_escape)}{cost}."
        return f"No escape target up to {format_percent(_ALTERNATIVE_TARGETS[-1])} can be met on this sample."

    def _describe_false_reject_cause(self, selection: ThresholdSelection) -> str:
        evaluator, classes = self._evaluators[0], self._bundle.manifest.classes
        verdicts = evaluator.get_verdicts(replace(self._thresholds, conf=selection.conf))
        counts = np.count_nonzero(verdicts.violation_scores[self._good], axis=0)
        refused_count = int(self._parts.reduce_max(evaluator.refused_mask)[self._good].sum())
        if refused_count > counts.max():
            return f"{refused_count} good parts are refused before inference: see `false_rejects` in --json."
        if (anomaly_count := int(verdicts.is_anomalous[self._good].sum())) > counts.max():
            return (
                f"{anomaly_count} good parts have an anomaly: export again with parts like them, or with --no-anomaly."
            )
        causes = [f"{classes[index]} ({counts[index]})" for index in np.argsort(-counts)[:3] if counts[index]]
        remedy = (
            f"Good parts fail mostly for {format_names(causes)}. To improve both rates, train again with good parts "
            "like them and more defects of these classes, or set a minimum size with --rules."
        )
        if len(self._defects.sample.overall) < 4 * compute_min_trials(self._targets.max_escape):
            remedy += " More labelled defective parts would also allow higher thresholds."
        return remedy


def _evaluate_fallback_precisions(
    bundle: Bundle, backend_class: type[Backend], deployed: PrecisionEvaluator, thresholds: Thresholds
) -> list[PrecisionEvaluator]:
    """The other precisions that a Detector may select on this backend."""
    evaluators, parts = [], deployed.parts
    for precision in get_eligible_precisions(bundle.manifest):
        if precision == deployed.precision or get_rejection_reason(bundle.manifest, precision, backend_class.name):
            continue
        try:
            with load_verified_backend(bundle, backend_class, precision) as backend:
                evaluators.append(
                    PrecisionEvaluator.from_backend(bundle, backend, precision, parts, min(thresholds.conf))
                )
        except FlawlineError as error:
            logger.warning("%s is not evaluated, and no claim covers it. %s", precision, error)
    return evaluators


def _find_int8_simulator(bundle: Bundle, evaluators: Sequence[PrecisionEvaluator]) -> type[Backend] | None:
    """On a CPU, the backend for the INT8 graph that TensorRT runs, if the line may use that graph."""
    manifest = bundle.manifest
    is_int8_used = "int8" in (*get_eligible_precisions(manifest), *(item.precision for item in evaluators))
    if not is_int8_used or evaluators[0].backend_name == "tensorrt" or INT8_CPU_GRAPH not in manifest.files:
        return None
    from flawline.runtime.backends.onnxruntime import SimulatedInt8Backend

    return SimulatedInt8Backend


def _run_gate(bundle: Bundle, gated: Sequence[tuple[type[Backend], str]]) -> list[GateResult]:
    """Results at the new thresholds replace these precisions' previous results, except failures on other backends."""
    results = [verify_backend(bundle, backend_class, precision) for backend_class, precision in gated]
    for result in results:
        if result.status != "pass":
            failures = "; ".join(result.faults) or "no defect detection remains in the golden images"
            raise GateError(
                f"At the new thresholds, {result.precision} does not pass the gate on {result.backend}: {failures}",
                "Use other targets or rules, or export again with these settings.",
            )
    keys, precisions = {(item.precision, item.backend) for item in results}, {item.precision for item in results}
    return results + [
        previous
        for previous in bundle.manifest.gate
        if previous.precision not in precisions
        or (previous.status == "fail" and (previous.precision, previous.backend) not in keys)
    ]
