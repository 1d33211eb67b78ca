"""`flawline serve`: the long-running line service."""

from __future__ import annotations

from pathlib import Path

import click

from flawline.cli.native_stdout import redirect_native_stdout
from flawline.cli.output import PATH, is_json_requested, json_option, print_json


@click.command("serve")
@click.argument("station", type=PATH)
@json_option
def command(station: Path) -> None:
    """Run the station that a YAML file describes: cameras, a PLC over Modbus TCP, and metrics.

    SIGHUP swaps the bundle without a stop. With --json, each part is one line on stdout.
    """
    from flawline.station.service import serve_station

    redirect_native_stdout()
    serve_station(station, on_part=print_json if is_json_requested() else None)
