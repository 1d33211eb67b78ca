"""`flawline verify`: the parity gate on this machine."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import click

from flawline.cli.bundle_output import call_gated, exit_on_failure, print_gate_results
from flawline.cli.options import FractionType, backend_option, precision_option, unlabelled_option
from flawline.cli.output import PATH, is_json_requested, json_option, print_json, print_table

if TYPE_CHECKING:
    from flawline.evaluation.verify import VerificationResult


@click.command("verify")
@click.argument("bundle", type=PATH)
@precision_option
@backend_option
@click.option("--data", type=PATH, help="Also measure recall on this dataset's validation split.")
@unlabelled_option
@click.option("--min-recall", type=FractionType(), help="Fail if any defect class's recall is lower, as 0.9 or 90%.")
@json_option
def command(**options: Any) -> None:
    """Check that each precision reproduces PyTorch's outputs on this machine."""
    from flawline.evaluation.verify import verify_bundle

    verification, failure = call_gated(lambda: verify_bundle(**options))
    if is_json_requested():
        print_json(verification)
    else:
        print_gate_results(verification.gate, verification.classes)
        if verification.recall:
            _print_recall(verification)
        click.echo(f"\nParity: {verification.parity}. Accuracy: {verification.accuracy}.")
    exit_on_failure(failure)


def _print_recall(verification: VerificationResult) -> None:
    from flawline.quality.formatting import format_points

    results = verification.recall
    rows = [[name, *(format_points(result.classes.get(name)) for result in results)] for name in verification.classes]
    rows.append(["all defects", *(format_points(result.recall) for result in results)])
    click.echo()
    print_table(["recall", *(result.precision for result in results)], rows)
    for result in results:
        for failure in result.faults:
            click.echo(f"{result.precision}: {failure}")
