"""Options that several commands share."""

from __future__ import annotations

import math
from typing import Any

import click

from flawline.core.arguments import parse_fraction
from flawline.core.errors import FlawlineError


class FractionType(click.ParamType):
    """A fraction, written as 0.9 or as 90%."""

    name = "fraction"

    def convert(self, value: str | float, param: click.Parameter | None, ctx: click.Context | None) -> float:
        try:
            return parse_fraction("The value", value)
        except FlawlineError as error:
            self.fail(str(error), param, ctx)


class NumberType(click.FloatRange):
    """A FloatRange that also rejects NaN."""

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> float:
        number = super().convert(value, param, ctx)
        if math.isnan(number):
            self.fail(f"{value!r} is not a number.", param, ctx)
        return number


backend_option = click.option(
    "--backend", type=click.Choice(["tensorrt", "openvino", "onnxruntime"]), help="Default: the fastest available."
)
precision_option = click.option(
    "--precision", type=click.Choice(["fp32", "fp16", "int8"], case_sensitive=False), help="Use this precision only."
)
force_option = click.option(
    "--force",
    is_flag=True,
    help="Allow an unverified bundle, or a --precision that failed the gate or the accuracy guard.",
)
tile_option = click.option(
    "--tile/--no-tile",
    default=None,
    help="Frames of another size than the data's have its pixel scale (--tile), or show its view (--no-tile).",
)
images_option = click.option(
    "--images", type=click.IntRange(1), default=128, show_default=True, help="Number of INT8 calibration images."
)
budget_option = click.option(
    "--budget",
    type=NumberType(0, 100),
    default=0.5,
    show_default=True,
    help="Points of mAP50-95 that INT8 may lose and still be the default.",
)
unlabelled_option = click.option(
    "--unlabelled",
    type=click.Choice(["good"], case_sensitive=False),
    help="Count images without labels as good parts. Default: exclude them.",
)
