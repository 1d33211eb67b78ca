"""`flawline build`: TensorRT engines for this device."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import click

from flawline.cli.bundle_output import call_gated, exit_on_failure, print_gate_results
from flawline.cli.options import precision_option
from flawline.cli.output import PATH, is_json_requested, json_option, print_json, print_table


@click.command("build")
@click.argument("bundle", type=PATH)
@precision_option
@click.option("--rebuild", is_flag=True, help="Ignore cached engines. A new one replaces them only if it passes.")
@click.option("--target", help="Write unverified plans for a GPU such as sm86, with TensorRT-RTX. Needs no GPU.")
@click.option("--out", type=PATH, help="The output directory for the plans of --target.")
@json_option
def command(bundle: Path, **options: Any) -> None:
    """Build, verify and cache TensorRT engines for this device."""
    from flawline.bundle.bundle import read_manifest
    from flawline.runtime.build import CrossBuildResult, build_engines

    result, failure = call_gated(lambda: build_engines(bundle, **options))
    if is_json_requested():
        print_json(result)
    elif isinstance(result, CrossBuildResult):
        rows = [[plan.precision, plan.path, plan.size_bytes] for plan in result.plans]
        print_table(["precision", "plan", "bytes"], rows)
    else:
        click.echo(result.environment)
        print_gate_results(result.gate, read_manifest(bundle).classes)
    exit_on_failure(failure, print_error=True)
