"""`flawline doctor`: the components of this machine, and how to install missing ones."""

from __future__ import annotations

import click

from flawline.cli.output import is_json_requested, json_option, print_json, print_table


@click.command("doctor")
@json_option
def command() -> None:
    """List this machine's components, with an install command for each missing one."""
    from flawline.runtime.diagnostics import run_diagnostics

    results = run_diagnostics()
    if is_json_requested():
        print_json({"ready": all(result.status != "missing" for result in results), "findings": results})
        return
    print_table(["component", "status", "detail"], [(result.name, result.status, result.detail) for result in results])
    for result in results:
        if result.fix:  # outside the table, which would wrap a command
            click.echo(f"\n{result.name}{' (optional)' if result.status == 'absent' else ''}:\n  {result.fix}")
