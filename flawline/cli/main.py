"""The `flawline` command: loads subcommands lazily, and converts errors into a message and an exit code."""

from __future__ import annotations

import io
import logging
import platform
import shlex
import sys
from importlib import import_module
from typing import Any

import click

from flawline import __version__
from flawline.cli.output import is_json_requested, print_json
from flawline.core.errors import FlawlineError

# Each is `flawline/cli/commands/<name>.py`, which defines `command`. They are listed in the order of use.
COMMANDS = (
    "doctor",
    "demo",
    "check",
    "train",
    "inspect",
    "shrink",
    "export",
    "calibrate",
    "qat",
    "build",
    "verify",
    "eval",
    "predict",
    "serve",
    "bench",
    "selftest",
)
_WORKSTATION_COMMANDS = frozenset({"train", "shrink", "export", "calibrate", "qat"})
TRAIN_EXTRA = frozenset({"torch", "onnxsim", "matplotlib", "safetensors"})
_OTHER_EXTRAS = {"mlflow": "[mlflow]", "tensorboard": "[tensorboard]"}


def _get_install_remedy(module: str | None) -> str:
    """This Python's pip finds flawline already installed, from any source, and adds only the missing packages."""
    from flawline.runtime.jetson import find_jetson

    if find_jetson():  # where pip must not install anything that depends on numpy
        return "Run it on the workstation, and copy the bundle here."
    extra = (
        "[train]"
        if module in TRAIN_EXTRA
        else _OTHER_EXTRAS.get(module or "", "[cpu]" if platform.machine() == "aarch64" else "")
    )
    return f'Run: {shlex.quote(sys.executable)} -m pip install "flawline{extra}"'


class _StderrHandler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        prefix = "warning: " if record.levelno == logging.WARNING else ""
        print(prefix + record.getMessage(), file=sys.stderr)


class _LazyGroup(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        return import_module(f"flawline.cli.commands.{cmd_name}").command if cmd_name in COMMANDS else None

    def invoke(self, ctx: click.Context) -> Any:
        if isinstance(sys.stdout, io.TextIOWrapper):
            sys.stdout.reconfigure(errors="backslashreplace")
        if sys.version_info < (3, 10) and _WORKSTATION_COMMANDS.intersection(sys.argv[1:2]):
            ctx.fail(f"{sys.argv[1]} needs Python 3.10 or later. Run it on the workstation, and copy the bundle here.")
        logger, handler = logging.getLogger("flawline"), _StderrHandler()
        logger.setLevel(logging.INFO)
        logger.addHandler(handler)
        try:
            return super().invoke(ctx)
        except click.UsageError as error:
            if is_json_requested():
                print_json({"error": error.format_message()})
            raise
        except FlawlineError as error:
            message, exit_code = str(error), error.exit_code
        except ModuleNotFoundError as error:
            message, exit_code = f"This command needs {error.name}. {_get_install_remedy(error.name)}", 2
        except BrokenPipeError:
            raise
        except OSError as error:
            prefix = f"{error.filename}: " if error.filename else ""
            message, exit_code = (
                f"{prefix}{error.strerror or error}. Check the path, its permissions and free space.",
                2,
            )
        finally:
            logger.removeHandler(handler)
        click.echo(f"error: {message}", err=True)
        if is_json_requested():
            print_json({"error": message})
        ctx.exit(exit_code)


@click.group(cls=_LazyGroup, context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 120})
@click.version_option(__version__, prog_name="flawline")
def main() -> None:
    """From labelled defect images to a verified detector.

    Exit codes: 0 success; 1 a gate failed or an input could not be inspected; 2 bad usage or input.
    """
