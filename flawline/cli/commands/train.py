"""`flawline train`: a detector from labelled images."""

from __future__ import annotations

import logging
import os
import time
from pathlib import Path
from typing import Any

import click

from flawline.cli.options import unlabelled_option
from flawline.cli.output import PATH, is_json_requested, json_option, print_json


@click.command("train")
@click.argument("data", type=PATH, nargs=-1, required=True)
@click.option("--out", type=PATH, help="A new or empty directory for the run. Optional with --smoke.")
@click.option(
    "--model",
    metavar="NAME",
    help="n, s, m, l or x, or a name such as yolo11n or yolo26s, trained from scratch. "
    "Default: an ImageNet backbone for up to 5,000 images, otherwise n.",
)
@click.option("--imgsz", metavar="N|WxH", help="The input size. Default: derived from the data.")
@click.option("--epochs", metavar="N", help="Passes over the training images.")
@click.option("--minutes", metavar="M", help="A wall-clock limit on the whole command; the schedule is fitted to it.")
@click.option("--init", metavar="WEIGHTS", help="Fine-tune a flawline or Ultralytics checkpoint.")
@click.option("--good", metavar="DIR", help="Defect-free images to train on as negatives.")
@click.option("--seed", metavar="N", help="The same seed and --epochs give the same weights. Default: 0.")
@click.option("--set", "pairs", metavar="KEY=VALUE", multiple=True, help="Any setting, such as fusion=add.")
@click.option("--config", type=PATH, help="A YAML file of settings, such as an earlier run's settings.yaml.")
@click.option("--tracker", type=click.Choice(["mlflow", "tensorboard"]), help="Log settings and metrics there too.")
@click.option("--resume", is_flag=True, help="Continue the run in --out.")
@click.option("--smoke", is_flag=True, help="Run one short epoch, validation and export, to test the settings.")
@unlabelled_option
@json_option
def command(
    data: tuple[Path, ...],
    out: Path | None,
    pairs: tuple[str, ...],
    config: Path | None,
    tracker: str | None,
    resume: bool,
    smoke: bool,
    **flags: str | None,
) -> None:
    """Train a detector, and write best.pt, last.pt, metrics and plots."""
    start_time = time.monotonic()  # --minutes includes importing torch
    if smoke and (resume or tracker):
        raise click.UsageError("--smoke cannot be combined with --resume or --tracker.")
    if out is None and not smoke:
        raise click.UsageError("Missing option '--out'.")
    if not _is_main_process():
        logging.getLogger("flawline").setLevel(logging.ERROR)
    from flawline.quality.formatting import format_points
    from flawline.train.config import TrainingConfig, parse_setting_pairs, validate_settings
    from flawline.train.pipeline import TrainingInterrupted, train_model

    settings: dict[str, Any] = parse_setting_pairs(pairs)
    settings.update((key, value) for key, value in flags.items() if value is not None)
    if out is None or smoke:
        from flawline.workflows.smoke_test import run_smoke_test

        smoke_result = run_smoke_test(data, out, TrainingConfig.from_settings(validate_settings(settings, config)))
        _print_result(
            smoke_result,
            f"The smoke test passed: {smoke_result.parameters:,} parameters were trained, validated and exported. "
            f"ONNX and PyTorch differ by {smoke_result.box_error:.1g} px and {smoke_result.score_error:.1g} in score.",
        )
        return
    try:
        result = train_model(
            data, out, config=config, resume=resume, tracker=tracker, start_time=start_time, **settings
        )
    except TrainingInterrupted as interrupt:
        result = interrupt.result
    if result.stop_reason == "interrupted":
        _print_result(result, f"Interrupted. {result.last_checkpoint} is usable; add --resume to continue.")
        click.get_current_context().exit(1)
    map50, map50_95 = format_points(result.map50), format_points(result.map50_95)
    _print_result(result, f"Wrote {result.best_checkpoint}: mAP50 {map50}, mAP50-95 {map50_95}")


def _is_main_process() -> bool:
    """Under torchrun, only rank 0 prints."""
    return os.environ.get("RANK", "0") == "0"


def _print_result(result: object, text: str) -> None:
    if not _is_main_process():
        return
    if is_json_requested():
        print_json(result)
    else:
        click.echo(text)
