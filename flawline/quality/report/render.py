"""`report.html`: one file with no scripts and no links, rendered from the bundle alone."""

from __future__ import annotations

from typing import NamedTuple

import jinja2
import numpy as np

from flawline.bundle.bundle import Bundle
from flawline.bundle.manifest import Manifest
from flawline.bundle.metrics_schema import Evaluation
from flawline.bundle.names import PRECISIONS, REPORT
from flawline.bundle.precision_policy import (
    get_default_precision,
    get_eligible_precisions,
    get_fallback_order,
    get_rejection_reason,
)
from flawline.core.acceptance_rules import describe_rule
from flawline.core.files import write_atomic
from flawline.parity.golden import GoldenSet
from flawline.quality.formatting import format_bound, format_count, format_percent, format_points
from flawline.quality.report import status_cards
from flawline.quality.report.chart import build_trade_off_chart
from flawline.quality.report.mistake_crops import MistakeCrops, read_mistake_crops
from flawline.quality.report.thumbnails import THUMBNAIL_SIDE, make_change_thumbnails
from flawline.quality.usability import DEFAULT_MAX_ESCAPE, assess_usability, describe_small_validation

MAX_CHANGE_CROPS = 48  # for each gate result; a faulty network can differ in thousands of detections
MAX_MATRIX_CLASSES = 20  # with more, the confusion matrix is a list, whose size is linear in the class count
_MAX_CONFUSIONS = 3  # listed for each class


class ClassConfusion(NamedTuple):
    name: str
    correct_count: int
    missed_count: int
    false_positive_count: int
    confusions: list[tuple[str, int]]  # the most frequent other detected classes, with their counts


def write_report(bundle: Bundle) -> None:
    write_atomic(bundle.directory / REPORT, render_report(bundle))


def render_report(bundle: Bundle, mistake_crops: MistakeCrops | None = None) -> str:
    """`mistake_crops` replaces the stored crops, for an evaluation that is not saved."""
    manifest, thresholds = bundle.manifest, bundle.manifest.thresholds
    default = get_default_precision(manifest)
    measured = next((name for name in (default, *PRECISIONS) if name in manifest.accuracy), None)
    evaluation = manifest.accuracy[measured] if measured else None
    backend, large_frames = (evaluation.backend, evaluation.large_frames) if evaluation else ("tensorrt", None)
    claim_applies = manifest.claim_applies(measured or default or "fp32", thresholds, backend, large_frames)
    claim = manifest.claim if claim_applies else None
    usability = assess_usability(evaluation, claim) if evaluation else None
    max_escape, max_false_reject = (
        (usability.max_escape, usability.max_false_reject) if usability else (DEFAULT_MAX_ESCAPE, 0)
    )
    min_threshold = min(conf for class_id, conf in enumerate(thresholds.conf) if class_id not in thresholds.benign)
    golden = GoldenSet.load(bundle) if any(result.changes for result in manifest.gate) else None
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("flawline.quality.report"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters.update(points=format_points, percent=format_percent, counted=format_count, bound=format_bound)
    return environment.get_template("report.html").render(
        manifest=manifest,
        bundle_id=bundle.id,
        default=default,
        measured=measured,
        evaluation=evaluation,
        usability=usability,
        headline=status_cards.build_headline(manifest, evaluation, usability, claim),
        validation_warning=evaluation and describe_small_validation(evaluation),
        cards={
            "Parts with one defect that would pass": status_cards.build_rate_card(
                evaluation.single_defect_escape if evaluation else None, "defective", max_escape
            ),
            "Good parts that are rejected": status_cards.build_rate_card(
                evaluation.false_reject if evaluation else None, "good", max_false_reject
            ),
            "Escape claim": status_cards.build_claim_card(manifest, claim is not None, evaluation),
            "Unknown defects": status_cards.build_anomaly_card(manifest, evaluation),
            "Matches the trained model": status_cards.build_parity_card(manifest),
        },
        rules=[describe_rule(class_id, thresholds.rules) for class_id in range(len(manifest.classes))],
        chart=evaluation and build_trade_off_chart(evaluation, min_threshold),
        mistakes=mistake_crops or (read_mistake_crops(bundle, measured) if measured else None),
        accuracy_summary=evaluation and status_cards.describe_accuracy(evaluation),
        confusions=_list_confusions(evaluation) if evaluation and len(manifest.classes) > MAX_MATRIX_CLASSES else None,
        precision_uses={name: _describe_precision_use(manifest, name) for name in manifest.precisions},
        sizes={name: bundle.get_path(name).stat().st_size for name in manifest.files if name.endswith(".onnx")},
        thumbnail_side=THUMBNAIL_SIDE,
        change_thumbnails=[
            make_change_thumbnails(golden, result.changes, thresholds, MAX_CHANGE_CROPS) if golden else []
            for result in manifest.gate
        ],
    )


def _describe_precision_use(manifest: Manifest, precision: str) -> str:
    if precision == get_default_precision(manifest):
        return "default"
    if precision == get_default_precision(manifest, "tensorrt"):
        return "default on TensorRT"
    if precision not in get_eligible_precisions(manifest):
        return "not eligible"
    if precision not in get_fallback_order(manifest, "tensorrt"):
        return "outside the claim"
    backends = {result.backend for result in manifest.gate}
    return "refused" if any(get_rejection_reason(manifest, precision, name) for name in backends) else "fallback"


def _list_confusions(evaluation: Evaluation) -> list[ClassConfusion]:
    matrix, names, rows = np.array(evaluation.confusion), [item.name for item in evaluation.classes], []
    for class_id, name in enumerate(names):
        counts = matrix[class_id, :-1]
        others = [index for index in np.flatnonzero(counts) if index != class_id]
        confusions = [(names[index], counts[index]) for index in sorted(others, key=lambda index: -counts[index])]
        rows.append(
            ClassConfusion(
                name, counts[class_id], matrix[class_id, -1], matrix[-1, class_id], confusions[:_MAX_CONFUSIONS]
            )
        )
    return rows
