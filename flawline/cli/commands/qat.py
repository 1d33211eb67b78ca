"""`flawline qat`: fine-tuning a bundle's INT8 model."""

from __future__ import annotations

from typing import Any

import click

from flawline.cli.bundle_output import print_bundle_and_exit, replace_option
from flawline.cli.options import NumberType, unlabelled_option
from flawline.cli.output import PATH, json_option


@click.command("qat")
@click.argument("bundle", type=PATH)
@click.argument("data", type=PATH)
@unlabelled_option
@click.option("--steps", type=click.IntRange(1), default=300, show_default=True, help="Batches to train on.")
@click.option("--budget", type=NumberType(0, 100), help="Points of mAP50-95. Default: the bundle's budget.")
@replace_option
@json_option
def command(**options: Any) -> None:
    """Fine-tune a bundle's INT8 model against its FP32 model, when calibration is not enough."""
    from flawline.calib.qat.finetune import run_qat

    print_bundle_and_exit(lambda: run_qat(**options))
