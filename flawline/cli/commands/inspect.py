"""`flawline inspect`: the layers and metadata of a checkpoint or a bundle."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import click

from flawline.cli.output import PATH, is_json_requested, json_option, print_json, print_table


@click.command("inspect")
@click.argument("model", type=PATH, metavar="WEIGHTS-or-BUNDLE")
@click.option("--imgsz", metavar="N|WxH", help="Show a checkpoint at this input size. Default: its own.")
@click.option("--image", type=PATH, help="Draw a checkpoint's feature maps for this image.")
@click.option("--out", type=PATH, default="features", show_default=True, help="The directory for the feature maps.")
@json_option
def command(model: Path, imgsz: str | None, image: Path | None, out: Path) -> None:
    """Show each layer's shapes, parameters and MACs, and the neck's feature maps."""
    if model.is_dir() and (imgsz or image):
        raise click.UsageError("--imgsz and --image need a checkpoint, such as RUN/best.pt, and not a directory.")
    from flawline.core.input_spec import parse_size
    from flawline.workflows.model_summary import summarize_bundle, summarize_checkpoint

    summary = (
        summarize_bundle(model)
        if model.is_dir()
        else summarize_checkpoint(model, parse_size(imgsz) if imgsz else None, image, out)
    )
    summary.update(
        {total: sum(layer[total] for layer in summary["layers"]) for total in ("parameters", "multiply_adds")}
    )
    if is_json_requested():
        print_json(summary)
    else:
        _print_summary(summary)


def _print_summary(summary: dict[str, Any]) -> None:
    from flawline.quality.formatting import format_points

    def format_cell(value: object) -> object:
        return (
            "x".join(map(str, value)) if isinstance(value, tuple) else f"{value:,}" if isinstance(value, int) else value
        )

    rows = [[format_cell(value) for value in layer.values()] for layer in summary["layers"]]
    rows.append(["total", "", "", "", format_cell(summary["parameters"]), format_cell(summary["multiply_adds"])])
    print_table(["layer", "kind", "input", "output", "parameters", "MACs"], rows)
    click.echo(f"\nInput: {format_cell(summary['input'].size_hw[::-1])}, {summary['input'].bit_depth}-bit")
    click.echo(f"Classes: {', '.join(summary['classes'])}")
    if "architecture" in summary:
        click.echo("Architecture: " + ", ".join(f"{key}={value}" for key, value in summary["architecture"].items()))
        for level in summary["levels"]:
            state = "is inactive (dark) for this image" if level.is_inactive else f"scores up to {level.top_score:.2f}"
            click.echo(f"{level.name} {state}: {level.image_path}")
        return
    click.echo("Outputs: " + ", ".join(f"{name} {format_cell(shape)}" for name, shape in summary["outputs"].items()))
    click.echo(f"Thresholds: {', '.join(f'{conf:g}' for conf in summary['thresholds'].conf)}")
    for precision in summary["precisions"]:
        notes = [
            f"{result['status']} on {result['backend']}"
            for result in summary["gate"]
            if result["precision"] == precision
        ]
        if accuracy := summary["accuracy"].get(precision):
            notes.append(f"mAP50 {format_points(accuracy.map50)}, mAP50-95 {format_points(accuracy.map50_95)}")
        click.echo(f"{precision}: {'; '.join(notes) or 'not gated'}")
