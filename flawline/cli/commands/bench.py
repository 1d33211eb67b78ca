"""`flawline bench`: latency by stage, throughput, start-up time and memory on this machine."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING

import click

from flawline.cli.options import NumberType, backend_option, precision_option, tile_option
from flawline.cli.output import PATH, is_json_requested, json_option, print_json, print_table

if TYPE_CHECKING:
    from flawline.runtime.benchmark.pipeline import BenchmarkReport


@click.command("bench")
@click.argument("bundle", type=PATH)
@click.option("--size", metavar="WxH", help="The camera's frame size. Default: the bundle's.")
@click.option("--source", type=PATH, help="An image or a directory to time on, instead of the bundle's golden images.")
@tile_option
@click.option("--frames", type=click.IntRange(1, 10**6), default=200, show_default=True, help="How many to time.")
@click.option(
    "--max-ms", type=NumberType(0, min_open=True), help="Exit 1 if the p99 of a whole frame is above this cycle time."
)
@precision_option
@backend_option
@json_option
def command(
    bundle: Path,
    size: str | None,
    source: Path | None,
    tile: bool | None,
    frames: int,
    max_ms: float | None,
    precision: str | None,
    backend: str | None,
) -> None:
    """Time each backend and precision here: by stage, as a stream, and from a cold start."""
    from flawline.runtime.benchmark.pipeline import run_benchmark

    report = run_benchmark(
        bundle,
        size=size,
        source=source,
        tile=tile,
        frame_count=frames,
        max_ms=max_ms,
        precision=precision,
        backend=backend,
    )
    if is_json_requested():
        print_json(report)
    else:
        _print_report(report, frames)
    click.get_current_context().exit(0 if report.passed else 1)


def _print_report(report: BenchmarkReport, frame_count: int) -> None:
    for component in report.machine:
        click.echo(f"{component.name}: {component.detail}")
    height, width = report.frame_hw
    click.echo(f"cores: {report.cores}\n")
    click.echo(f"{frame_count} frames of {width}x{height}; p50 / p99 in ms; * is the default\n")
    rows, notes = [], []
    for result in report.results:
        name, timing = f"{result.backend} {result.precision}", result.timing
        if timing is None:
            notes.append(f"{name}: {result.error}")
            continue
        stages = timing.prepare, timing.network, timing.select, timing.frame
        totals = f"{timing.stream_fps:.1f}", f"{timing.startup_ms / 1000:.2f} s", f"{timing.memory_mb:.0f} MB"
        rows.append(
            [name + " *" * result.default, *(f"{stage.p50:.2f} / {stage.p99:.2f}" for stage in stages), *totals]
        )
        if result.default and report.max_ms:
            relation = "within" if report.passed else "over"
            notes.append(
                f"{name}: a frame's p99 is {timing.frame.p99:.2f} ms, {relation} the {report.max_ms:g} allowed."
            )
    print_table(["backend", "prepare", "network", "select", "whole frame", "stream fps", "start-up", "memory"], rows)
    for note in notes:
        click.echo(f"\n{note}")
