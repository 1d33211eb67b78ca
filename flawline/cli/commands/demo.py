"""`flawline demo`: generate a dataset for trying the other commands."""

from __future__ import annotations

import logging
from pathlib import Path

import click

from flawline.cli.output import PATH, is_json_requested, json_option, print_json

logger = logging.getLogger(__name__)


@click.command("demo")
@click.option("--out", type=PATH, required=True, help="A new or empty directory.")
@json_option
def command(out: Path) -> None:
    """Generate a small labelled defect dataset."""
    from flawline.data.demo import CLASSES, generate_demo_dataset

    logger.info("Generating the demo dataset")
    generate_demo_dataset(out)
    if is_json_requested():
        print_json({"folder": out, "classes": CLASSES})
    else:
        click.echo(f"Wrote a dataset with the classes {', '.join(CLASSES)} to {out}")
