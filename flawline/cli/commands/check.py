"""`flawline check`: what a dataset holds, and what is wrong with it."""

from __future__ import annotations

import logging
from collections import Counter
from dataclasses import astuple
from pathlib import Path
from typing import TYPE_CHECKING

import click

from flawline.cli.output import PATH, is_json_requested, json_option, print_json, print_table

if TYPE_CHECKING:
    from flawline.data.statistics import DatasetSummary

logger = logging.getLogger(__name__)

SHOWN_OF_A_KIND = 10


@click.command("check")
@click.argument("data", type=PATH)
@click.option("--imgsz", metavar="N|WxH", help="The input size for defect sizes. Default: the images', up to 640.")
@click.option(
    "--out", type=PATH, help="Draw the labels on a contact sheet: an image file, or a directory for labels.jpg."
)
@json_option
def command(data: Path, imgsz: str | None, out: Path | None) -> None:
    """Count a dataset's images and boxes, and list its problems.

    DATA is a directory or its data.yaml, with YOLO, COCO, Pascal VOC, LabelMe or mask labels.
    """
    from flawline.core.input_spec import parse_size
    from flawline.data.contact_sheet import write_contact_sheet
    from flawline.data.statistics import summarize_dataset
    from flawline.data.validation import validate_dataset

    size_hw = parse_size(imgsz) if imgsz else None
    found = validate_dataset(data, thorough=True)
    summary = summarize_dataset(found, size_hw)
    if out:
        logger.info("Drew the labels on %s", write_contact_sheet(found, out))
    if is_json_requested():
        print_json(summary)
    else:
        _print_counts(summary)
        _print_problems(summary)
    if error := found.problems.error(data):
        click.echo(
            f"error: {error}"
            if is_json_requested()
            else f"error: {data} cannot be used until its errors are corrected.",
            err=True,
        )
        click.get_current_context().exit(error.exit_code)


def _print_counts(summary: DatasetSummary) -> None:
    notes = [
        f"{summary.images} images",
        f"{summary.boxes} boxes",
        f"{summary.format} labels",
        f"{summary.bit_depth} bits",
    ]
    if summary.good_folder:
        notes.append(f"{summary.good_folder} further good parts")
    if summary.made_split:
        notes.append("validation split made by flawline")
    click.echo(", ".join(notes) + "\n")
    print_table(
        ["split", "images", "boxes", "labelled", "good", "no label file", "images used", "boxes used"],
        [(name, *astuple(counts)) for name, counts in summary.splits.items()],
    )
    height, width = summary.input_hw
    click.echo(f"\nBoxes by class, and their shorter sides in pixels at an input of {width}x{height}:\n")
    strides = summary.by_class[0].below_stride if summary.by_class else {}
    print_table(
        ["id", "class", *summary.splits, "median", *(f"< {stride}" for stride in strides)],
        [
            (class_id, _plain(row.name), *row.boxes.values(), row.median_side or "", *row.below_stride.values())
            for class_id, row in enumerate(summary.by_class)
        ],
    )


def _print_problems(summary: DatasetSummary) -> None:
    click.echo("" if summary.problems else "\nNo problems.")
    seen: Counter[str] = Counter()
    for problem in summary.problems:
        seen[problem.kind] += 1
        if seen[problem.kind] <= SHOWN_OF_A_KIND:
            where = f"{problem.file}:{problem.line}" if problem.line else problem.file
            click.echo(_plain(f"{problem.severity}: {where} {problem.cause}. {problem.remedy}"))
    for kind, count in seen.items():
        if count > SHOWN_OF_A_KIND:
            click.echo(f'{count - SHOWN_OF_A_KIND} more of the kind "{kind}": --json lists them all.')


def _plain(text: str) -> str:
    """With control characters spelled out, so that a name cannot steer the terminal."""
    return "".join(char if char.isprintable() else repr(char)[1:-1] for char in text)
