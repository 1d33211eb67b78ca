"""Whether a measured model is usable, and for which classes, in one sentence."""

from __future__ import annotations

from typing import Literal, NamedTuple

from flawline.bundle.metrics_schema import Claim, Evaluation, Rate
from flawline.quality.formatting import format_names, format_percent
from flawline.quality.threshold_selection import MIN_CLASS_PARTS

Status = Literal["usable", "unusable", "unproven"]
DEFAULT_MAX_FALSE_REJECT = 0.1
DEFAULT_MAX_ESCAPE = 0.1  # the reference for a bundle with no claim
MAX_USABLE_RATE = 0.25  # no target, however lenient, makes a higher escape or false-reject rate usable
MIN_VALIDATION_BOXES = 50


class Usability(NamedTuple):
    status: Literal[Status, "partly usable"]
    sentence: str
    max_escape: float
    max_false_reject: float
    classes: dict[str, Status]  # by name, for the defect classes; from their escapes alone


def assess_usability(evaluation: Evaluation, claim: Claim | None) -> Usability:
    """The targets are those of `claim`, which must apply to the evaluated settings, or else the defaults."""
    claim = claim if claim and claim.single_defect else None
    max_escape = min(claim.max_escape if claim else DEFAULT_MAX_ESCAPE, MAX_USABLE_RATE)
    max_false_reject = min(claim.max_false_reject or 0 if claim else DEFAULT_MAX_FALSE_REJECT, MAX_USABLE_RATE)
    max_false_reject = max(max_false_reject, DEFAULT_MAX_FALSE_REJECT)
    classes = {
        item.name: _assess_escapes(item.single_defect_escape, max_escape)
        for item in evaluation.classes
        if item.single_defect_escape
    }
    usable, unusable, unproven = (
        format_names([name for name in classes if classes[name] == status])
        for status in ("usable", "unusable", "unproven")
    )
    escape, false_reject = evaluation.single_defect_escape, evaluation.false_reject
    overall = _assess_escapes(escape, max_escape) if escape else "unproven"
    exceptions = (f", but not for {unusable}" if unusable else "") + (f"; unproven for {unproven}" if unproven else "")

    status: Literal[Status, "partly usable"] = "unproven"
    if evaluation.contradictions:
        status, sentence = "unusable", "Unusable as claimed: this data contradicts the stored claim."
    elif (false_reject.rate or 0) > max_false_reject:
        status = "unusable"
        sentence = f"Unusable for any class: it rejects {format_percent(false_reject.rate or 0)} of good parts."
    elif escape and overall == "unusable" and not usable:
        status = "unusable"
        sentence = f"Unusable: {format_percent(escape.rate or 0)} of parts with one defect would pass."
    elif not escape or not escape.parts:
        sentence = "Not proven usable: parts with one defect have not been measured."
    elif not usable and overall == "unproven":
        reason = f"{escape.parts} defective parts are too few to tell"
        if escape.bound is None:
            reason = f"escapes have no bound, since {escape.note}"
        sentence = f"Not proven usable: {reason}."
    elif false_reject.bound is None or false_reject.bound > MAX_USABLE_RATE:
        reason = "too few independent good parts were tested" if false_reject.parts else "no good part was tested"
        sentence = f"Not proven usable, as {reason}; escapes are low for {usable or 'the tested mix'}{exceptions}."
    elif exceptions:
        status, sentence = "partly usable", f"Usable for {usable or 'the tested mix of defects'}{exceptions}."
    else:
        status, sentence = "usable", f"Usable for {usable}."
    return Usability(status, sentence, max_escape, max_false_reject, classes)


def describe_small_validation(evaluation: Evaluation) -> str | None:
    """A warning if too few validation boxes selected the checkpoint."""
    box_count = evaluation.validation_boxes
    if box_count is None or box_count >= MIN_VALIDATION_BOXES:
        return None
    return (
        f"Only {box_count} validation boxes selected this model, so that choice was largely chance and figures on "
        f"those images are optimistic. Label at least {MIN_VALIDATION_BOXES}, and measure on new parts."
    )


def _assess_escapes(rate: Rate, max_escape: float) -> Status:
    if rate.bound is not None and rate.bound <= max_escape:
        return "usable"
    return "unusable" if rate.parts >= MIN_CLASS_PARTS and (rate.rate or 0) > max_escape else "unproven"
