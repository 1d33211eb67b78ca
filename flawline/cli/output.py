"""Output helpers for every command: `--json`, path arguments and tables."""

from __future__ import annotations

import os
from pathlib import Path
from typing import Iterable, Sequence

import click

PATH = click.Path(path_type=Path)


def _store_json_flag(ctx: click.Context, _: click.Parameter, value: bool) -> None:
    ctx.meta["flawline.json"] = value


json_option = click.option(
    "--json",
    is_flag=True,
    is_eager=True,
    expose_value=False,
    callback=_store_json_flag,
    help="Print the result as JSON on stdout.",
)


def is_json_requested() -> bool:
    return bool(click.get_current_context().meta.get("flawline.json"))


def print_json(document: object) -> None:
    """One line of JSON, from records, dataclasses, paths and plain data."""
    import msgspec

    click.echo(msgspec.json.encode(document, enc_hook=os.fspath))


def print_table(columns: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Print a table on stdout. Markup is not parsed, so users' text stays text."""
    from rich import box
    from rich.console import Console
    from rich.table import Table

    table = Table(*columns, box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
    for row in rows:
        table.add_row(*map(str, row))
    console = Console(markup=False, emoji=False, highlight=False)
    if not console.is_terminal:
        console.width = 200
    console.print(table)
