"""The sentences and numbers that `eval` and the report share, so that the two cannot disagree."""

from __future__ import annotations

from decimal import ROUND_CEILING, ROUND_HALF_UP, Context, Decimal
from typing import Sequence

from flawline.bundle.manifest import Manifest
from flawline.bundle.metrics_schema import Rate
from flawline.core.postprocess import Thresholds

_MAX_LISTED_NAMES = 8


def format_points(fraction: float | None) -> str:
    return "-" if fraction is None else f"{fraction * 100:.1f}"


def format_percent(fraction: float, round_up: bool = False) -> str:
    """A rate with three significant digits, as `1.66%`. Set `round_up` for a bound, so that it is never understated."""
    context = Context(prec=3, rounding=ROUND_CEILING if round_up else ROUND_HALF_UP)
    return f"{Decimal(f'{fraction * 100:.9f}').normalize(context):f}%"


def format_names(names: Sequence[str]) -> str:
    """As `a, b and c`. A long list ends in the number of omitted names."""
    if len(names) > _MAX_LISTED_NAMES:
        names = [*names[: _MAX_LISTED_NAMES - 1], f"{len(names) - _MAX_LISTED_NAMES + 1} more"]
    return " and ".join(filter(None, [", ".join(names[:-1]), *names[-1:]]))


def format_count(rate: Rate | None) -> str:
    """As `2 of 250 (0.8%)`."""
    return "-" if rate is None or rate.rate is None else f"{rate.count} of {rate.parts} ({format_percent(rate.rate)})"


def format_bound(rate: Rate | None) -> str:
    return "-" if rate is None or rate.bound is None else format_percent(rate.bound, round_up=True)


def describe_rate(rate: Rate, kind: str) -> str:
    """As `2 of 250 defective parts (0.8%); at most 2.5% with 95% confidence`."""
    if rate.rate is None:
        return f"Not measured, as the sample has no {kind} parts"
    counts = f"{rate.count} of {rate.parts} {kind} parts ({format_percent(rate.rate)})"
    if rate.bound is None:
        return f"{counts}; no bound is given, since {rate.note}"
    return f"{counts}; at most {format_bound(rate)} with 95% confidence{rate.note and ', '}{rate.note}"


def describe_claim(manifest: Manifest, thresholds: Thresholds, claim_applies: bool) -> str:
    """What the bundle's claim says for a run with these settings."""
    claim = manifest.claim
    if claim is None:
        return "No escape claim has been made. Make one with flawline eval --max-escape."
    precision_names = {
        name: "INT8 on TensorRT" if name == "int8" and not claim.covers_cpu_int8 else name.upper()
        for name in claim.keys
    }
    if not claim_applies:
        return (
            f"The bundle's {format_percent(claim.max_escape)} escape claim does not apply: it was made for "
            f"{format_names(list(precision_names.values()))}, and the precision, thresholds, rules, model "
            "or the choice between one pass and tiles differ here."
        )
    bound = format_percent(claim.bound, round_up=True)
    if not claim.single_defect:
        return (
            f"The stored claim is in an earlier format. Its bound of {bound}, from {claim.parts} defective parts, "
            "holds only for parts with as many defects as those had, and not for a part with one defect. Renew it with "
            "flawline eval --max-escape."
        )
    precisions = [precision_names[name] for name in claim.keys if manifest.claim_applies(name, thresholds)]
    class_bounds = {name: item.bound for name, item in claim.classes.items()}
    defect_classes = [name for class_id, name in enumerate(manifest.classes) if class_id not in thresholds.benign]
    uncovered = [name for name in defect_classes if class_bounds.get(name, 1) > claim.max_escape]
    return (
        f"At most {bound} of parts with one defect pass, with 95% confidence (target "
        f"{format_percent(claim.max_escape)}), for the mix of classes in the sample of {claim.parts} defective parts. "
        + (
            f"The target is not shown to hold for {format_names(uncovered)} alone. "
            if uncovered
            else "The target also holds for each class alone. "
        )
        + f"The claim covers {format_names(precisions)}."
        + (" The line must fail a part when any of its images fails." if claim.group else "")
    )
