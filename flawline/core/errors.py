"""The errors that flawline raises. Each has a cause, a remedy and, where one is at fault, the path of a file."""

from __future__ import annotations

import os


class FlawlineError(Exception):
    """Bad usage or input. The message is built from `path`, `cause` and `remedy`; code reads those attributes.

    A `cause` that starts in lower case continues the path ("a.png is truncated"). Any other follows it after a colon.
    """

    exit_code = 2

    def __init__(self, cause: str, remedy: str = "", path: str | os.PathLike[str] | None = None) -> None:
        super().__init__(cause, remedy, path)
        self.cause, self.remedy, self.path = cause, remedy, path

    def __str__(self) -> str:
        prefix = "" if self.path is None else f"{self.path} " if self.cause[:1].islower() else f"{self.path}: "
        period = "" if self.cause.endswith((".", "?")) else "."
        return f"{prefix}{self.cause}{period} {self.remedy}".rstrip()


class InspectionError(FlawlineError):
    """A frame could not be inspected, so it has no verdict."""

    exit_code = 1


class GateError(FlawlineError):
    """A model failed the parity gate, the accuracy guard or a requested bound."""

    exit_code = 1
    result: object = None  # what the API function would have returned, if it got that far
