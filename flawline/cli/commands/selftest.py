"""`flawline selftest`: one report on a bundle on this GPU."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import click

from flawline.cli.bundle_output import call_gated, exit_on_failure
from flawline.cli.options import precision_option, tile_option
from flawline.cli.output import PATH, is_json_requested, json_option, print_json


@click.command("selftest")
@click.argument("bundle", type=PATH)
@click.option("--data", type=PATH, help="A labelled dataset, for each engine's accuracy on its validation split.")
@click.option("--out", type=PATH, default="selftest", show_default=True, help="The output directory for the report.")
@precision_option
@click.option("--size", metavar="WxH", multiple=True, help="A frame size to time besides the camera's. Repeatable.")
@tile_option
@click.option("--frames", type=click.IntRange(1, 10**6), default=200, show_default=True, help="How many to time.")
@click.option("--onnx", type=PATH, help="Another tool's ONNX graph with static shapes, to profile for comparison.")
@json_option
def command(bundle: Path, **options: Any) -> None:
    """Build, verify, score and time every precision with TensorRT, and write one report."""
    from flawline.evaluation.selftest.pipeline import run_selftest
    from flawline.evaluation.selftest.report import format_report

    report, failure = call_gated(lambda: run_selftest(bundle, **options))
    if is_json_requested():
        print_json(report)
    else:
        click.echo(format_report(report), nl=False)
    exit_on_failure(failure)
