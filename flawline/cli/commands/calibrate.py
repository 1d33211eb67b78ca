"""`flawline calibrate`: post-training quantization of a bundle."""

from __future__ import annotations

from typing import Any

import click

from flawline.cli.bundle_output import print_bundle_and_exit, replace_option
from flawline.cli.options import budget_option, images_option, unlabelled_option
from flawline.cli.output import PATH, json_option


@click.command("calibrate")
@click.argument("bundle", type=PATH)
@click.argument("data", type=PATH)
@unlabelled_option
@images_option
@budget_option
@replace_option
@json_option
def command(**options: Any) -> None:
    """Recompute a bundle's INT8 model from a dataset or a directory of images."""
    from flawline.calib.pipeline import calibrate_bundle

    print_bundle_and_exit(lambda: calibrate_bundle(**options))
