"""`flawline export`: from a checkpoint to a verified bundle."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import click

from flawline.cli.bundle_output import print_bundle_and_exit, replace_option
from flawline.cli.options import FractionType, budget_option, images_option, tile_option, unlabelled_option
from flawline.cli.output import PATH, json_option


@click.command("export")
@click.argument("weights", type=PATH)
@click.option(
    "--data",
    type=PATH,
    multiple=True,
    help="A dataset, or any directory of images. Repeatable. Without it the bundle is unverified.",
)
@unlabelled_option
@click.option("--out", type=PATH, default="bundle", show_default=True, help="The bundle's directory.")
@click.option("--imgsz", metavar="N|WxH", help="The input size. Default: the size that the model was trained at.")
@click.option("--conf", type=FractionType(), help="The confidence threshold. Default: 0.25, or the previous claim's.")
@click.option("--iou", type=FractionType(), help="The IoU above which NMS suppresses a box. Default: the checkpoint's.")
@click.option("--no-defect", multiple=True, metavar="CLASS", help="A class that never fails a part. Repeatable.")
@click.option("--rules", type=PATH, help="A YAML file of acceptance rules: threshold, size and count by class.")
@click.option("--int8/--no-int8", default=True, help="Whether to calibrate INT8.")
@click.option("--anomaly/--no-anomaly", default=True, help="Whether a region unlike the normal data fails a part.")
@images_option
@budget_option
@tile_option
@click.option("--stretch", is_flag=True, help="Frames show the data's view, and are resized to its aspect ratio.")
@click.option("--frame-size", metavar="WxH", help="The camera's frame size, for which `build` prepares engines.")
@click.option("--batch", type=click.IntRange(1, 64), default=1, show_default=True, help="Images or tiles per batch.")
@click.option("--for", "server", type=click.Choice(["deepstream", "triton"]), help="Also write this server's files.")
@replace_option
@json_option
def command(data: tuple[Path, ...], **options: Any) -> None:
    """Create a verified bundle from a flawline or Ultralytics YOLOv8 checkpoint."""
    from flawline.export.pipeline import export_model

    print_bundle_and_exit(lambda: export_model(data=data or None, **options))
