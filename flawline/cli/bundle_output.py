"""The output and the exit code of the commands that write or gate a bundle."""

from __future__ import annotations

from typing import TYPE_CHECKING, Callable, Sequence, TypeVar, cast

import click

from flawline.cli.output import is_json_requested, print_json, print_table
from flawline.core.errors import GateError

if TYPE_CHECKING:
    from flawline.bundle.gate_schema import GateResult
    from flawline.bundle.summary import BundleSummary

T = TypeVar("T")
_MAX_PRINTED_FAILURES = 12
_GATE_COLUMNS = ("precision", "backend", "parity", "detections", "lost", "gained", "class changed")

replace_option = click.option("--force", is_flag=True, help="Save the result even if the existing bundle is better.")


def call_gated(function: Callable[[], T]) -> tuple[T, GateError | None]:
    """Return an API function's result, with its GateError if it raises one that has a result."""
    try:
        return function(), None
    except GateError as error:
        if error.result is None:
            raise
        return cast(T, error.result), error


def exit_on_failure(failure: GateError | None, print_error: bool = False) -> None:
    if failure:
        if print_error:
            click.echo(f"error: {failure}", err=True)
        click.get_current_context().exit(failure.exit_code)


def print_bundle_and_exit(write_bundle: Callable[[], BundleSummary]) -> None:
    summary, failure = call_gated(write_bundle)
    if is_json_requested():
        print_json(summary)
    else:
        print_gate_results(summary.gate, summary.classes)
        _print_accuracy(summary)
        status = "FAILED" if failure else "verified" if summary.verified else "UNVERIFIED"
        default, report_path = summary.default_precision or "none", summary.bundle / "report.html"
        click.echo(f"\n{summary.bundle}: {status}. Default: {default}. Report: {report_path}")
    exit_on_failure(failure)


def _print_accuracy(summary: BundleSummary) -> None:
    from flawline.bundle.anomaly_schema import describe_anomaly_head
    from flawline.quality.formatting import format_points

    if summary.accuracy:
        rows = [
            [precision, metrics.images, *map(format_points, (metrics.map50, metrics.map50_95, metrics.recall))]
            for precision, metrics in summary.accuracy.items()
        ]
        click.echo()
        print_table(["precision", "validation images", "mAP50", "mAP50-95", "recall"], rows)
    if record := summary.int8:
        reasons = "\n".join(dict.fromkeys(result.reason for result in (record, record.cpu) if result))
        click.echo(
            f"\n{reasons}\nINT8 was calibrated with {record.coverage.images} images. TensorRT runs "
            f"{record.int8_mac_fraction:.1%} of the MACs in INT8."
        )
    click.echo(f"\n{describe_anomaly_head(summary.anomaly)}")


def print_gate_results(results: Sequence[GateResult], classes: Sequence[str]) -> None:
    """Counts are sums over the classes; score drift and box shift are the maximum over them."""
    rows = []
    for result in results:
        row: list[object] = [result.precision, result.backend, result.status.upper()]
        if result.classes:
            count_fields = ("detections", "lost", "gained", "class_changed")
            row += [sum(getattr(parity, name) for parity in result.classes) for name in count_fields]
            row.append(f"{max(parity.score_drift for parity in result.classes):.4f}")
            row.append(f"{max(abs(parity.box_shift) for parity in result.classes):.2f} px")
        rows.append(row)
    print_table([*_GATE_COLUMNS, "score drift", "box shift"], rows)
    for result in results:
        for failure in result.faults[:_MAX_PRINTED_FAILURES]:
            click.echo(f"{result.precision} on {result.backend}: {failure}")
        if len(result.faults) > _MAX_PRINTED_FAILURES:
            click.echo(f"and {len(result.faults) - _MAX_PRINTED_FAILURES} more, which --json lists")
    if any(result.status == "unverified" for result in results):
        click.echo(
            "Unverified: the golden outputs have no defect detection. Export with --data, which can be any directory "
            "of images in which the model detects defects."
        )
    parities = next((result.classes for result in results if result.status == "pass"), [])
    if undetected := [name for name, parity in zip(classes, parities) if not parity.detections]:
        click.echo(f"PyTorch detects none of these in the golden images, so they are unproven: {', '.join(undetected)}")
