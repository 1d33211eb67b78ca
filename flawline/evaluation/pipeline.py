"""`evaluate_bundle`: measure a bundle on labelled images and good parts, and optionally save thresholds and rules."""

from __future__ import annotations

import logging
from contextlib import ExitStack
from pathlib import Path
from typing import Iterable, get_args

from msgspec.structs import asdict, replace

from flawline.bundle.bundle import Bundle
from flawline.bundle.metrics_schema import Claim, Evaluation
from flawline.bundle.writer import open_for_update
from flawline.core.acceptance_rules import NO_RULES
from flawline.core.arguments import PathLike, parse_fraction, validate_choice
from flawline.core.errors import FlawlineError, GateError
from flawline.core.files import make_printable, write_atomic
from flawline.core.image_io import list_images
from flawline.core.postprocess import Thresholds
from flawline.core.rules_file import apply_rules_file, parse_conf
from flawline.data.dataset import Dataset
from flawline.data.loader import load_dataset, validate_bit_depth
from flawline.data.part_groups import DEFAULT_GROUP
from flawline.data.validation import UnlabelledPolicy
from flawline.evaluation.evaluation_set import EvaluationSplit, describe_split, load_parts
from flawline.evaluation.evaluator import PrecisionEvaluator
from flawline.evaluation.regression import Regression, find_regressions
from flawline.evaluation.threshold_tuning import ClaimTargets, save_thresholds
from flawline.quality.formatting import describe_claim, format_percent
from flawline.quality.mistakes import Mistake
from flawline.quality.report.mistake_crops import make_mistake_crops
from flawline.quality.report.render import render_report
from flawline.quality.report.status_cards import build_headline
from flawline.quality.threshold_selection import parse_no_defect_classes
from flawline.quality.usability import DEFAULT_MAX_FALSE_REJECT, assess_usability, describe_small_validation
from flawline.runtime.backend_selection import load_backend
from flawline.runtime.backends.base import Backend

logger = logging.getLogger(__name__)


class EvaluationResult(Evaluation, frozen=True, kw_only=True):
    """The fields are the keys of `flawline eval --json`."""

    precision: str
    thresholds: Thresholds
    headline: str  # whether the model is usable, and for which classes
    escaped: list[Path]  # one image of each part with a wrong verdict
    rejected: list[Path]
    missed_defects: list[Mistake]
    false_rejects: list[Mistake]
    label_errors: list[Mistake]
    claim: Claim | None
    claim_applies: bool
    statement: str  # the claim in words
    saved: bool
    against: Regression | None

    def __repr__(self) -> str:
        return (
            f"EvaluationResult(precision={self.precision!r}, images={self.images}, map50={self.map50:.4f}, "
            f"map50_95={self.map50_95:.4f}, escapes={self.escape.count}/{self.escape.parts}, "
            f"false_rejects={self.false_reject.count}/{self.false_reject.parts}, saved={self.saved})"
        )


def evaluate_bundle(
    bundle: PathLike,
    data: PathLike,
    *,
    split: EvaluationSplit = "val",
    good: PathLike | None = None,
    group: str | bool | None = None,
    skip_seen: bool = False,
    unlabelled: UnlabelledPolicy | None = None,
    max_escape: float | str | None = None,
    max_false_reject: float | str | None = None,
    rules: PathLike | None = None,
    no_defect: str | Iterable[str] = (),
    against: PathLike | None = None,
    fail_on_regression: bool = False,
    report: PathLike | None = None,
    conf: float | str | None = None,
    precision: str | None = None,
    backend: str | None = None,
    force: bool = False,
) -> EvaluationResult:
    """Evaluate `bundle` on `data` as the line would run it. The keywords are the options of `flawline eval`.

    Only `max_escape`, `rules` and `no_defect` change the bundle. Raises GateError, whose `result` is the evaluation,
    if a target cannot be met, the data contradicts the stored claim, or `fail_on_regression` finds one.
    """
    split = validate_choice("split", split, get_args(EvaluationSplit))
    group = DEFAULT_GROUP if group is True else group or None
    no_defect = [no_defect] if isinstance(no_defect, str) else list(no_defect)
    false_reject_limit = None if max_false_reject is None else _parse_false_reject_limit(max_false_reject)
    targets = None
    if max_escape is not None:
        limit = DEFAULT_MAX_FALSE_REJECT if false_reject_limit is None else false_reject_limit
        targets = ClaimTargets(_parse_max_escape(max_escape), limit, group)
    is_update = bool(targets or no_defect or rules is not None)
    if conf is not None and is_update:
        raise FlawlineError(
            "conf only tries a threshold, while max_escape, rules and no_defect save", "Use them apart."
        )
    if fail_on_regression and against is None:
        raise FlawlineError("fail_on_regression has no bundle to compare with", "Add against (--against OLD).")
    if report is not None and Path(report).suffix.lower() not in (".html", ".htm"):
        raise FlawlineError("is not the name of an HTML file", "Give report a path such as report.html.", report)
    if report is not None and Path(bundle).resolve() in Path(report).resolve().parents:
        raise FlawlineError(
            "is inside the bundle, whose own report describes its saved settings",
            "Give report a path outside the bundle.",
            report,
        )

    with ExitStack() as exit_stack:
        opened = exit_stack.enter_context(open_for_update(bundle)) if is_update else Bundle.open(bundle)
        reference_bundle = None if against is None else Bundle.open(against)
        thresholds, classes = _resolve_thresholds(opened, conf, no_defect, rules), opened.manifest.classes
        if (claim := opened.manifest.claim) and claim.group and not group:
            logger.warning(
                "The stored claim grouped images into parts by %r, and this run does not. If this data has several "
                "images of a part, its bounds and the test of the claim are invalid without group (--group).",
                claim.group,
            )
        good_paths = None if good is None else _list_good_images(Path(good))
        dataset = load_dataset(data, classes, unlabelled=unlabelled)
        validate_bit_depth(dataset, Path(data), opened.manifest.input)
        parts, description = (
            load_parts(opened, dataset, split, good_paths, group, skip_seen),
            describe_split(dataset, split),
        )
        if false_reject_limit is not None and false_reject_limit < 1 and parts.get_defective_mask(thresholds).all():
            raise FlawlineError("max_false_reject cannot be checked without good parts", "Add good (--good DIR).")
        loaded_backend, precision = load_backend(opened, backend, precision, force, allow_unverified=not is_update)
        with loaded_backend:
            evaluator = PrecisionEvaluator.from_backend(opened, loaded_backend, precision, parts, min(thresholds.conf))
        failure, saved = None, False
        try:
            if false_reject_limit is not None and not targets:
                _validate_false_rejects(evaluator, thresholds, false_reject_limit)
            if is_update:
                opened = save_thresholds(opened, type(loaded_backend), evaluator, thresholds, targets, description)
                thresholds, saved = opened.manifest.thresholds, True
        except GateError as error:
            failure = GateError(error.cause, f"{error.remedy} {bundle} is unchanged." if is_update else error.remedy)

    evaluation = (
        opened.manifest.accuracy[precision] if saved else evaluator.compute_evaluation(opened, description, thresholds)
    )
    regression = (
        find_regressions(reference_bundle, opened, evaluator, thresholds, backend) if reference_bundle else None
    )
    result = _build_result(opened, evaluator, evaluation, thresholds, saved, regression, report)
    failure = failure or _find_failure(result, fail_on_regression)
    if failure:
        failure.result = result
        raise failure
    return result


def evaluate_backend(bundle: Bundle, backend: Backend, dataset: Dataset, precision: str) -> Evaluation:
    """Evaluate a loaded backend on the validation split and the dataset's good parts, at the bundle's thresholds."""
    evaluator = PrecisionEvaluator.from_backend(bundle, backend, precision, load_parts(bundle, dataset))
    return evaluator.compute_evaluation(bundle, describe_split(dataset))


def _parse_max_escape(value: float | str) -> float:
    """A number of 0.5 or more without a percent sign is probably a percentage that lost it."""
    rate = parse_fraction("max_escape", value)
    if not 1e-6 <= rate < (1 if "%" in str(value) else 0.5):
        raise FlawlineError(
            f"max_escape {value!r} is not a clear rate", "Write one from 0.0001% to under 100%, as 1% or 0.5%."
        )
    return rate


def _parse_false_reject_limit(value: float | str) -> float:
    if str(value).strip() == "1":
        raise FlawlineError("max_false_reject 1 is ambiguous", "Write 1% or 100%.")
    return 0.0 if str(value).strip().rstrip("%") in ("0", "0.0") else parse_fraction("max_false_reject", value)


def _list_good_images(directory: Path) -> list[Path]:
    if not (paths := list_images(directory)):
        raise FlawlineError("is not a directory with images", "Set good (--good) to images of good parts.", directory)
    return paths


def _resolve_thresholds(
    bundle: Bundle, conf: float | str | None, no_defect: list[str], rules: PathLike | None
) -> Thresholds:
    classes, thresholds = bundle.manifest.classes, bundle.manifest.thresholds
    if conf is not None:
        thresholds = replace(thresholds, conf=[parse_conf("conf", conf)] * len(classes))
    if no_defect:
        thresholds = replace(thresholds, benign=parse_no_defect_classes(no_defect, classes))
    return thresholds if rules is None else apply_rules_file(rules, classes, thresholds)


def _validate_false_rejects(evaluator: PrecisionEvaluator, thresholds: Thresholds, limit: float) -> None:
    is_rejected = evaluator.get_verdicts(thresholds).is_rejected[~evaluator.parts.get_defective_mask(thresholds)]
    if is_rejected.any() and is_rejected.mean() > limit:
        raise GateError(
            f"{is_rejected.sum()} of {len(is_rejected)} good parts are rejected, and max_false_reject is "
            f"{format_percent(limit)}",
            "Select thresholds with --max-escape, or train again with good parts like them.",
        )


def _build_result(
    bundle: Bundle,
    evaluator: PrecisionEvaluator,
    evaluation: Evaluation,
    thresholds: Thresholds,
    saved: bool,
    regression: Regression | None,
    report: PathLike | None,
) -> EvaluationResult:
    """Also writes the report of this run to `report`."""
    manifest, parts, precision = bundle.manifest, evaluator.parts, evaluator.precision
    is_defective, is_rejected = parts.get_defective_mask(thresholds), evaluator.get_verdicts(thresholds).is_rejected
    mistakes = evaluator.find_mistakes(manifest.classes, thresholds)
    claim = evaluator.get_applicable_claim(manifest, thresholds)
    claim_applies = claim is not None
    if warning := describe_small_validation(evaluation):
        logger.warning("%s", warning)
    for class_id in (thresholds.rules or NO_RULES).tolerated_class_ids:
        item = evaluation.classes[class_id]
        if item.boxes and item.single_defect_escape and not item.single_defect_escape.parts:
            logger.warning("The rule for %s tolerates all %d of its labels. Check its limits.", item.name, item.boxes)
    if report is not None:
        view = Bundle(bundle.directory, replace(manifest, thresholds=thresholds, accuracy={precision: evaluation}))
        write_atomic(Path(report), render_report(view, make_mistake_crops(mistakes, parts, manifest.input.bit_depth)))
    escaped, rejected = (
        [Path(make_printable(str(path))) for path in parts.get_paths(mask)]
        for mask in (is_defective & ~is_rejected, ~is_defective & is_rejected)
    )
    return EvaluationResult(
        **asdict(evaluation),
        **asdict(mistakes),
        precision=precision,
        thresholds=thresholds,
        headline=build_headline(manifest, evaluation, assess_usability(evaluation, claim), claim).headline,
        escaped=escaped,
        rejected=rejected,
        claim=manifest.claim and replace(manifest.claim, sample=""),
        claim_applies=claim_applies,
        statement="This data contradicts the stored claim."
        if evaluation.contradictions
        else describe_claim(manifest, thresholds, claim_applies),
        saved=saved,
        against=regression,
    )


def _find_failure(result: EvaluationResult, fail_on_regression: bool) -> GateError | None:
    if result.contradictions:
        return GateError(
            f"The stored claim is contradicted by this data: {'; '.join(result.contradictions)}",
            "Do not rely on the claim for such parts. Train on them, or make a new claim with --max-escape.",
        )
    if fail_on_regression and result.against and (increases := result.against.describe_increases()):
        return GateError(f"Against the old bundle, {', '.join(increases)}", "Keep the old bundle, or fix the new one.")
    return None
