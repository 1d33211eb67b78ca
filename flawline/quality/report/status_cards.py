"""The report's headline and status cards. Parity and accuracy are separate: an exact copy of a poor model is poor."""

from __future__ import annotations

from typing import Literal, NamedTuple

from flawline.bundle.anomaly_schema import describe_anomaly_head
from flawline.bundle.manifest import Manifest
from flawline.bundle.metrics_schema import Claim, Evaluation, Rate
from flawline.bundle.precision_policy import get_blocking_failures, get_default_precision
from flawline.quality.formatting import describe_claim, describe_rate, format_percent, format_points
from flawline.quality.usability import MAX_USABLE_RATE, Usability

Tone = Literal["good", "bad", "warning", "neutral"]


class StatusCard(NamedTuple):
    tone: Tone
    headline: str
    detail: str


def build_headline(
    manifest: Manifest, evaluation: Evaluation | None, usability: Usability | None, claim: Claim | None
) -> StatusCard:
    """`claim` is the bundle's if it applies. Only a claim about single defects can make the headline green."""
    parity = build_parity_card(manifest)
    if parity.tone == "bad":
        return StatusCard("bad", "Unusable: the exported model does not match the trained model.", "Do not release it.")
    if parity.tone != "good":
        sentence = "Unusable until it is verified: nothing shows that it finds what the trained model finds."
        return StatusCard("bad", sentence, parity.detail)
    if evaluation is None or usability is None:
        sentence = "Not proven usable: its accuracy has not been measured."
        return StatusCard("warning", sentence, "It matches the trained model, but was not run on labelled images.")
    detail = (
        f"Usable means that at most {format_percent(usability.max_escape)} of parts with one defect pass, with 95% "
        f"confidence, and that at most {format_percent(usability.max_false_reject)} of the tested good parts are "
        f"rejected. Measured on {evaluation.data}."
    )
    tone: Tone = "bad" if usability.status == "unusable" else "warning"
    if usability.status == "usable":
        tone = "good" if claim and claim.single_defect else "neutral"
    return StatusCard(tone, usability.sentence, detail)


def build_rate_card(rate: Rate | None, kind: str, limit: float) -> StatusCard:
    """`kind` is "defective" or "good"."""
    if rate is None:
        return StatusCard("warning", "Not measured", "Run flawline eval with --max-escape on labelled images.")
    if rate.rate is None:
        return StatusCard("warning", "Not measured", f"The sample has no {kind} parts.")
    max_bound = limit if kind == "defective" else MAX_USABLE_RATE
    tone: Tone = "bad" if rate.rate > limit else "good" if (rate.bound or 1) <= max_bound else "warning"
    return StatusCard(tone, format_percent(rate.rate), f"{describe_rate(rate, kind)}.")


def build_claim_card(manifest: Manifest, claim_applies: bool, evaluation: Evaluation | None) -> StatusCard:
    claim, detail = manifest.claim, describe_claim(manifest, manifest.thresholds, claim_applies)
    if claim is None or not claim_applies:
        return StatusCard("warning", "Does not apply" if claim else "None made", detail)
    if evaluation and evaluation.contradictions:
        return StatusCard("bad", "Contradicted", f"{'; '.join(evaluation.contradictions)}.")
    if not claim.single_defect:
        return StatusCard("warning", "Outdated", detail)
    return StatusCard("neutral", f"At most {format_percent(claim.bound, round_up=True)} escapes", detail)


def build_anomaly_card(manifest: Manifest, evaluation: Evaluation | None) -> StatusCard:
    detail = describe_anomaly_head(manifest.anomaly)
    if not (manifest.anomaly and manifest.anomaly.scorer):
        return StatusCard("warning", "Not covered", detail)
    if evaluation and evaluation.false_reject.parts:
        detail += (
            f" It rejects {evaluation.anomaly_false_rejects} of the {evaluation.false_reject.parts} good parts "
            "here, which is no test if they set the threshold."
        )
    return StatusCard("neutral", "Checked for anomalies", detail)


def build_parity_card(manifest: Manifest) -> StatusCard:
    precision = get_default_precision(manifest)
    failed = [result for result in manifest.gate if result.status == "fail"]
    passed = [result for result in manifest.gate if result.precision == precision and result.status == "pass"]
    failures = ", ".join(f"{result.precision.upper()} on {result.backend}" for result in failed)
    if precision is None or get_blocking_failures(manifest):
        return StatusCard("bad", "No", f"Its outputs differ from the trained model's: {failures}.")
    if not (passed and manifest.verified):
        reason = "The check has not run." if manifest.verified else "The model found no defect in the check's images."
        return StatusCard("warning", "Unverified", f"{reason} Export again with --data and images of defects.")
    detection_count = sum(item.detections for item in passed[0].classes)
    detail = f"What runs on the line was compared with the trained model on {detection_count} detections."
    return StatusCard("good", "Yes", detail + (f" Variants that failed are not used: {failures}." if failed else ""))


def describe_accuracy(evaluation: Evaluation) -> str:
    return (
        f"On {evaluation.images} images of {evaluation.data}: defect recall {format_points(evaluation.recall)}%, "
        f"mAP50 {format_points(evaluation.map50)}, mAP50-95 {format_points(evaluation.map50_95)}."
    )
