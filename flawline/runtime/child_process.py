"""Calling a function in a new Python process, so that its memory is measured or freed and a crash is contained."""

from __future__ import annotations

import logging
import os
import signal
import subprocess
import sys
import tempfile
from contextlib import contextmanager
from importlib import import_module
from pathlib import Path
from typing import Any, Callable, Iterator, List, Optional, Tuple, TypeVar, get_type_hints

import msgspec

from flawline.core import errors
from flawline.core.errors import FlawlineError, InspectionError
from flawline.core.schema import Record

Task = TypeVar("Task")
Result = TypeVar("Result")

# The child gets exactly the parent's `sys.path`. With `-m`, a file in the working directory could shadow a module.
_CHILD_CODE = (
    "import os, sys; sys.path[:] = os.environ['PYTHONPATH'].split(os.pathsep); "
    f"from {__name__} import serve_request; serve_request(*sys.argv[1:])"
)


class _Response(Record, frozen=True):
    result: msgspec.Raw
    error: Optional[Tuple[str, str, str, Optional[str]]]  # the class name, cause, remedy and path of a FlawlineError
    log_records: List[Tuple[str, int, str]]  # logger name, level and message


def run_in_child_process(function: Callable[[Task], Result], task: Task) -> Result:
    """Return `function(task)`. The function is module-level, and msgspec can encode its annotated `task` and result.

    Its FlawlineError and its log records are passed on. Raises InspectionError if the process crashes.
    """
    with tempfile.TemporaryDirectory() as directory:
        response_path = Path(directory, "response")
        process = subprocess.run(
            [sys.executable, "-c", _CHILD_CODE, function.__module__, function.__name__, str(response_path)],
            input=msgspec.msgpack.encode(task),
            stdout=subprocess.DEVNULL,
            stderr=subprocess.PIPE,
            env={**os.environ, "PYTHONPATH": os.pathsep.join(map(str, sys.path))},
            check=False,
        )
        if not response_path.exists():
            code = process.returncode
            status = f"was killed ({signal.strsignal(-code)})" if code < 0 else f"exited with code {code}"
            last_lines = " ".join(process.stderr.decode(errors="replace").strip().splitlines()[-3:])
            raise InspectionError(
                f"The process running {function.__name__} {status}. {last_lines}".strip(),
                "Close other programs if memory is short, and run `flawline doctor`.",
            )
        response = msgspec.msgpack.decode(response_path.read_bytes(), type=_Response)
    for name, level, message in response.log_records:
        logging.getLogger(name).log(level, "%s", message)
    if response.error is not None:
        class_name, cause, remedy, path = response.error
        raise getattr(errors, class_name, FlawlineError)(cause, remedy, path)
    return msgspec.msgpack.decode(response.result, type=get_type_hints(function)["return"])


class _LogCollector(logging.Handler):
    def __init__(self) -> None:
        super().__init__(logging.WARNING)
        self.records: list[tuple[str, int, str]] = []

    def emit(self, record: logging.LogRecord) -> None:
        self.records.append((record.name, record.levelno, record.getMessage()))


@contextmanager
def collect_warnings() -> Iterator[list[tuple[str, int, str]]]:
    """Yield a list that receives the logger name, level and message of each of flawline's warnings."""
    collector = _LogCollector()
    logging.getLogger("flawline").addHandler(collector)
    try:
        yield collector.records
    finally:
        logging.getLogger("flawline").removeHandler(collector)


def serve_request(module_name: str, function_name: str, response_path: str) -> None:
    function = getattr(import_module(module_name), function_name)
    task = msgspec.msgpack.decode(sys.stdin.buffer.read(), type=get_type_hints(function)["task"])
    result: Any = None
    failure = None
    try:
        with collect_warnings() as log_records:
            result = function(task)
    except FlawlineError as error:
        failure = type(error).__name__, error.cause, error.remedy, None if error.path is None else str(error.path)
    response = _Response(msgspec.Raw(msgspec.msgpack.encode(result)), failure, log_records)
    temporary_path = Path(f"{response_path}.part")
    temporary_path.write_bytes(msgspec.msgpack.encode(response))
    temporary_path.replace(response_path)
