"""`flawline shrink`: a faster model of the same accuracy."""

from __future__ import annotations

import time
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from flawline.cli.bundle_output import call_gated, exit_on_failure
from flawline.cli.options import NumberType, unlabelled_option
from flawline.cli.output import PATH, is_json_requested, json_option, print_json, print_table
from flawline.workflows.shrink import DEFAULT_BUDGET, DEFAULT_MINUTES, LATENCY_BACKENDS

if TYPE_CHECKING:
    from flawline.workflows.shrink.result import ShrinkResult


@click.command("shrink")
@click.argument("weights", type=PATH)
@click.argument("data", type=PATH, nargs=-1, required=True)
@click.option("--out", type=PATH, required=True, help="A new or empty directory for the run.")
@click.option(
    "--minutes",
    type=NumberType(0, 100_000, min_open=True),
    default=DEFAULT_MINUTES,
    show_default=True,
    help="A wall-clock limit on the whole command.",
)
@click.option(
    "--budget",
    type=NumberType(0, 100),
    default=DEFAULT_BUDGET,
    show_default=True,
    help="Points of mAP50 and mAP50-95 that may be lost.",
)
@click.option("--set", "pairs", metavar="KEY=VALUE", multiple=True, help="A training setting, such as flip=none.")
@click.option("--unused", multiple=True, metavar="CLASS", help="A class that DATA lacks and need not be detected.")
@click.option(
    "--backend", type=click.Choice(LATENCY_BACKENDS), help="Where latency is measured. Default: a GPU if any."
)
@unlabelled_option
@json_option
def command(
    weights: Path,
    data: tuple[Path, ...],
    out: Path,
    minutes: float,
    budget: float,
    pairs: tuple[str, ...],
    unused: tuple[str, ...],
    backend: str | None,
    unlabelled: str | None,
) -> None:
    """Find the fastest smaller model that keeps a checkpoint's accuracy, and write it as best.pt."""
    start_time = time.monotonic()  # --minutes includes importing torch
    from flawline.train.config import parse_setting_pairs
    from flawline.workflows.shrink.search import shrink_model

    settings: dict[str, Any] = {"unlabelled": unlabelled, **parse_setting_pairs(pairs)}
    if "minutes" in settings:
        raise click.UsageError("Use --minutes instead of --set minutes.")
    settings.update(minutes=minutes, budget=budget, unused=unused, backend=backend, start_time=start_time)
    result, failure = call_gated(lambda: shrink_model(weights, data, out, **settings))
    if is_json_requested():
        print_json(result)
    else:
        _print_attempts(result)
        click.echo(f"\n{failure}" if failure else "")
        _print_selected_attempt(result)
    exit_on_failure(failure)


def _print_attempts(result: ShrinkResult) -> None:
    rows = [[result.original, f"{result.original_parameters:,}", f"{result.original_ms:.1f} ms", "the original", ""]]
    for attempt in result.attempts:
        deltas = [str(attempt.search), str(attempt.holdout or "")]
        rows.append([attempt.architecture, f"{attempt.parameters:,}", f"{attempt.speedup:.1f}x", *deltas])
    print_table(["architecture", "parameters", f"INT8 on {result.backend}", "search split", "holdout split"], rows)


def _print_selected_attempt(result: ShrinkResult) -> None:
    if result.selected is None or result.selected.holdout is None:
        return
    comparison = result.selected.holdout.comparison
    rows = [
        [name, recall.boxes, f"{recall.before:.0%}", f"{recall.after:.0%}"]
        for name, recall in zip(result.classes, comparison.classes)
    ]
    print_table(["class", "boxes", "recall before", "after"], rows)
    map50, map50_95 = (
        f"{100 * pair[0]:.1f} to {100 * pair[1]:.1f}" for pair in (comparison.map50, comparison.map50_95)
    )
    click.echo(
        f"\nWrote {result.best_checkpoint}: {result.selected.speedup:.1f}x as fast. On {comparison.images} holdout "
        f"images, mAP50 goes from {map50}, and mAP50-95 from {map50_95} (95% interval of that change: "
        f"{-100 * comparison.loss.high:+.1f} to {-100 * comparison.loss.low:+.1f})."
    )
    if counts := result.false_rejects:
        click.echo(
            f"Of {counts.images} good images, {counts.before} had a detection before and {counts.after} have one now. "
            "The budget does not cover that; select thresholds with `flawline eval`."
        )
