"""The result of the commands that write a bundle: `export`, `calibrate` and `qat`."""

from __future__ import annotations

import logging
import os
from dataclasses import dataclass
from pathlib import Path

from flawline.bundle.anomaly_schema import AnomalyHead
from flawline.bundle.bundle import Bundle
from flawline.bundle.gate_schema import GateResult
from flawline.bundle.int8_schema import Int8Record
from flawline.bundle.manifest import Manifest
from flawline.bundle.metrics_schema import Evaluation
from flawline.bundle.names import Precision
from flawline.bundle.precision_policy import (
    get_blocking_failures,
    get_default_precision,
    get_eligible_precisions,
    get_fallback_order,
    get_rejection_reason,
    has_passed_gate,
)
from flawline.core.errors import GateError

logger = logging.getLogger(__name__)


@dataclass(frozen=True, repr=False)
class BundleSummary:
    """The fields are the commands' `--json` keys. It is path-like, so `Detector(summary)` opens the bundle."""

    bundle: Path
    id: str
    passed: bool  # verified, and no blocking gate failure
    verified: bool
    default_precision: Precision | None
    classes: list[str]
    gate: list[GateResult]
    accuracy: dict[str, Evaluation]  # by precision
    int8: Int8Record | None
    anomaly: AnomalyHead | None

    @classmethod
    def from_bundle(cls, bundle: Bundle) -> BundleSummary:
        manifest = bundle.manifest
        return cls(
            bundle=bundle.directory,
            id=bundle.id,
            passed=has_passed_gate(manifest),
            verified=manifest.verified,
            default_precision=get_default_precision(manifest),
            classes=manifest.classes,
            gate=manifest.gate,
            accuracy=manifest.accuracy,
            int8=manifest.int8,
            anomaly=manifest.anomaly,
        )

    def __fspath__(self) -> str:
        return os.fspath(self.bundle)

    def __repr__(self) -> str:
        return (
            f"BundleSummary(bundle={str(self.bundle)!r}, id={self.id!r}, passed={self.passed}, "
            f"default_precision={self.default_precision!r})"
        )


def summarize_bundle(bundle: Bundle, require_verified: bool = False) -> BundleSummary:
    """Raise GateError, with the summary as its `result`, if the gate failed or a required verification is missing."""
    summary = BundleSummary.from_bundle(bundle)
    if get_fallback_order(bundle.manifest, "tensorrt") != get_eligible_precisions(bundle.manifest):
        logger.warning(
            "The escape-rate claim does not cover this INT8 model, so it is not the default. "
            "Run `flawline eval --max-escape` again."
        )
    if (
        summary.verified
        and summary.int8
        and summary.int8.accepted
        and "int8" not in get_eligible_precisions(bundle.manifest)
    ):
        logger.warning("INT8 is not used. %s", get_rejection_reason(bundle.manifest, "int8", "tensorrt"))
    if get_blocking_failures(bundle.manifest) or (require_verified and not summary.verified):
        error = GateError(
            f"did not pass the gate: {describe_gate_failure(bundle.manifest)}",
            "See report.html in the bundle." if summary.verified else "Train longer, or give images with defects.",
            bundle.directory,
        )
        error.result = summary
        raise error
    return summary


def describe_gate_failure(manifest: Manifest) -> str:
    """Return why `has_passed_gate(manifest)` is false."""
    failures = [f"{result.precision}: {result.faults[0]}" for result in get_blocking_failures(manifest)]
    return "; ".join(failures) or "the model detects no defect in the golden images, so the gate has nothing to compare"
