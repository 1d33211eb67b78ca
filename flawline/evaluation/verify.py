"""`verify_bundle`. Parity and accuracy are separate results: an exact copy of an inaccurate model passes the gate."""

from __future__ import annotations

import logging
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from msgspec.structs import replace

from flawline.bundle.bundle import Bundle
from flawline.bundle.gate_schema import GateResult
from flawline.bundle.manifest import Manifest
from flawline.bundle.metrics_schema import Evaluation
from flawline.bundle.names import PRECISIONS, Precision
from flawline.bundle.precision_policy import get_blocking_failures, get_eligible_precisions, get_rejection_reason
from flawline.core.arguments import PathLike, parse_fraction, validate_choice
from flawline.core.errors import FlawlineError, GateError
from flawline.data.loader import load_dataset, validate_bit_depth
from flawline.data.validation import UnlabelledPolicy
from flawline.evaluation.validation_set import ValidationSet
from flawline.runtime.backend_selection import find_backend
from flawline.runtime.input_sizes import verify_camera_size
from flawline.runtime.verification import verify_backend

logger = logging.getLogger(__name__)

ParityStatus = Literal["pass", "fail", "unverified"]
AccuracyStatus = Literal["pass", "fail", "not gated", "not measured"]  # the first two only with `min_recall`
_PARITY_BY_SEVERITY: tuple[ParityStatus, ...] = ("fail", "unverified", "pass")


@dataclass(frozen=True)
class RecallResult:
    """The fields are `--json` keys."""

    precision: str
    recall: float  # of all defect boxes
    classes: dict[str, float | None]  # None for a class with no box
    faults: list[str]  # one for each class below `min_recall`


@dataclass(frozen=True)
class VerificationResult:
    """The fields are `--json` keys."""

    passed: bool
    parity: ParityStatus
    accuracy: AccuracyStatus
    classes: list[str] = field(repr=False)
    gate: list[GateResult] = field(repr=False)
    recall: list[RecallResult] = field(repr=False)


def verify_bundle(
    bundle: PathLike,
    *,
    precision: str | None = None,
    backend: str | None = None,
    data: PathLike | None = None,
    unlabelled: UnlabelledPolicy = None,
    min_recall: float | str | None = None,
) -> VerificationResult:
    """Run the parity gate on this machine, for `precision` or for every one that a Detector may select here.

    With `data`, also measure recall on its validation split; each defect class must reach `min_recall`. Gate results
    go to this machine's cache, not into the bundle. Raises GateError, with the VerificationResult as its `result`,
    unless everything passes. A bundle that a Detector refuses, as unverified or for a failed export, does not pass.
    """
    min_recall = None if min_recall is None else parse_fraction("min_recall", min_recall)
    if min_recall is not None and data is None:
        raise FlawlineError("--min-recall needs labelled images", "Add --data DATA.")
    precisions = [] if precision is None else [validate_choice("precision", str(precision).lower(), PRECISIONS)]
    opened, backend_class = Bundle.open(bundle), find_backend(backend)
    manifest = opened.manifest
    validation = None if data is None else _load_validation_set(Path(data), unlabelled, manifest)
    precisions = precisions or _select_precisions(manifest, backend_class.name)
    gate = [verify_backend(opened, backend_class, name) for name in precisions]
    recalls = []
    for name, result in zip(precisions, gate):
        if result.status == "pass":
            verify_camera_size(opened, backend_class, name)
        if validation and result.classes:  # empty if the model gave no valid output
            evaluator = validation.create_evaluator(opened, backend_class, name, with_good_parts=False)
            evaluation = evaluator.compute_evaluation(opened, validation.description)
            recalls.append(_check_recall(name, evaluation, manifest.thresholds.benign, min_recall))

    gate += _get_export_failures(manifest)
    statuses = {*(result.status for result in gate), "pass" if manifest.verified else "unverified"}
    parity = next(status for status in _PARITY_BY_SEVERITY if status in statuses)
    accuracy: AccuracyStatus = "not gated" if recalls else "not measured"
    if min_recall is not None:
        has_recall = len(recalls) == len(precisions) and not any(recall.faults for recall in recalls)
        accuracy = "pass" if has_recall else "fail"
    passed = parity == "pass" and accuracy != "fail"
    verification = VerificationResult(passed, parity, accuracy, manifest.classes, gate, recalls)
    if not passed:
        raise _make_gate_error(opened, verification)
    return verification


def _load_validation_set(data: Path, unlabelled: UnlabelledPolicy, manifest: Manifest) -> ValidationSet:
    dataset = load_dataset(data, manifest.classes, unlabelled=unlabelled)
    if not dataset.val:
        raise FlawlineError("has no validation images", "Give a dataset with a val split.", data)
    validate_bit_depth(dataset, data, manifest.input)
    return ValidationSet(dataset)


def _select_precisions(manifest: Manifest, backend: str) -> list[Precision]:
    precisions = get_eligible_precisions(manifest)[::-1]
    reason = get_rejection_reason(manifest, "int8", backend)
    if manifest.int8 is None or ("int8" in precisions and reason is None):
        return precisions
    reason = reason or manifest.int8.reason
    logger.warning("int8 is not used on %s, and is verified only with --precision int8. %s", backend, reason)
    return [name for name in precisions if name != "int8"]


def _get_export_failures(manifest: Manifest) -> list[GateResult]:
    """Return the stored gate results for which a Detector refuses the bundle, whatever passes on this machine."""
    return [
        replace(result, faults=[f"the export failed, so a Detector refuses the bundle: {result.faults[0]}"])
        for result in get_blocking_failures(manifest)
    ]


def _check_recall(precision: str, evaluation: Evaluation, benign: list[int], min_recall: float | None) -> RecallResult:
    """Each class must reach `min_recall`, since the total is dominated by the common classes."""
    defect_classes = [row for class_id, row in enumerate(evaluation.classes) if class_id not in benign and row.boxes]
    failures = [
        f"recall of {row.name} is {row.recall:.3f} on {row.boxes} boxes, below {min_recall:g}"
        for row in defect_classes
        if min_recall is not None and (row.recall or 0) < min_recall
    ]
    if min_recall is not None and not defect_classes:
        failures.append("the validation split has no labelled defect, so recall cannot be measured")
    return RecallResult(precision, evaluation.recall, {row.name: row.recall for row in evaluation.classes}, failures)


def _make_gate_error(bundle: Bundle, verification: VerificationResult) -> GateError:
    results: list[GateResult | RecallResult] = [*verification.gate, *verification.recall]
    if failures := [f"{result.precision}: {result.faults[0]}" for result in results if result.faults]:
        remedy = "Export it again." if get_blocking_failures(bundle.manifest) else "Use a precision that passes."
        error = GateError(f"failed verification: {'; '.join(failures)}", remedy, bundle.directory)
    else:
        remedy = "Export it with --data, from a model that detects defects in that data."
        error = GateError("is unverified: its golden outputs have no defect detection", remedy, bundle.directory)
    error.result = verification
    return error
