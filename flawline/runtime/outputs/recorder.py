"""Saving a stream's results to a directory. A disk failure raises an alarm, and never stops the verdicts."""

from __future__ import annotations

import logging
import math
import time
from collections import deque
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any, Callable, Collection, Container, Iterator, Protocol

import cv2

from flawline.core.arguments import PathLike, validate_choice, validate_number
from flawline.core.errors import FlawlineError
from flawline.core.files import make_printable
from flawline.runtime.outputs.annotation import AnnotatedImageWriter, AnnotatedVideoWriter
from flawline.runtime.outputs.archive import Archive, has_passed, needs_review
from flawline.runtime.outputs.logs import CsvLog, JsonLinesLog, escape_control_characters
from flawline.runtime.result import StreamResult

logger = logging.getLogger(__name__)

OUTPUT_NAMES = ("jsonl", "csv", "images", "video", "archive", "passed", "labels")
_MAX_QUEUED_FRAMES = 8
_ALARM_INTERVAL_S = 600  # after which the same alarm is logged again


class FrameWriter(Protocol):
    def select_path(self, result: StreamResult, reserved_paths: Container[Path]) -> Path | None:
        """Return the file that `result` will be saved to, or None if this output does not save it."""

    def write(self, path: Path, result: StreamResult) -> None: ...

    def close(self) -> None: ...


class Recorder:
    """Writes the outputs that `save` names, of `OUTPUT_NAMES`, into `folder`. Open the stream with `options`.

    With `live`, frames are saved by a thread. Otherwise a slow write would make the next camera frames late, and
    archiving those errors would delay further ones. `archive_mb` caps the archive, and `passed_mb` the passed frames.
    A log is rotated above `log_mb`. "labels" needs the `image_directory` that the images' names are relative to.
    """

    def __init__(
        self,
        folder: PathLike,
        save: Collection[str] = ("jsonl", "csv", "archive"),
        archive_mb: float = 1000,
        bit_depth: int = 8,
        live: bool = False,
        *,
        passed_mb: float | None = None,
        log_mb: float = math.inf,
        image_directory: PathLike | None = None,
    ) -> None:
        self._output_directory = directory = Path(folder)
        names = {validate_choice("save", name, OUTPUT_NAMES) for name in ([save] if isinstance(save, str) else save)}
        archive_bytes = validate_number("archive_mb", archive_mb, 0, math.inf) * 1e6
        passed_bytes = (
            archive_bytes if passed_mb is None else validate_number("passed_mb", passed_mb, 0, math.inf) * 1e6
        )
        log_bytes = validate_number("log_mb", log_mb, 0, math.inf) * 1e6
        if directory.is_file():
            raise FlawlineError("is a file", "Give a directory for the outputs.", directory)
        logs = {
            "jsonl": JsonLinesLog(directory / "results.jsonl", log_bytes),
            "csv": CsvLog(directory / "results.csv", log_bytes),
        }
        writers: dict[str, FrameWriter] = {
            "images": AnnotatedImageWriter(directory / "annotated", bit_depth),
            "video": AnnotatedVideoWriter(directory, bit_depth),
            "archive": Archive(directory / "archive", archive_bytes, needs_review),
            "passed": Archive(directory / "passed", passed_bytes, has_passed),
        }
        if "labels" in names:
            if image_directory is None:
                raise FlawlineError('The output "labels" needs image files', "Give a directory of images.")
            from flawline.runtime.outputs.prelabels import PrelabelWriter

            writers["labels"] = PrelabelWriter(directory, Path(image_directory))
        self._logs = {name: log for name, log in logs.items() if name in names}
        self._writers = {name: writer for name, writer in writers.items() if name in names}
        self._executor = ThreadPoolExecutor(1, "flawline recorder") if live else None
        self._queued_writes: deque[Future[None]] = deque()
        self._reserved_paths: set[Path] = set()  # selected, and not yet written
        self._alarms: deque[str] = deque(maxlen=1)  # the latest that `write` has not returned
        self._next_log_times: dict[str, float] = {}
        self.complete = True  # whether everything so far was saved
        self.options = {"keep_frames": bool(self._writers), "near_misses": "archive" in names}

    def write(self, result: StreamResult, on_record: Callable[[dict[str, Any]], None] | None = None) -> str | None:
        """Return an alarm if something was not saved since the last call. Every output is retried on each call.

        `on_record` gets the log record, with the names of the files to be saved, before anything is written. It may
        add keys.
        """
        paths, record = self._select_paths(result), result.as_dict()
        if paths:
            record["saved"] = {
                name: make_printable(path.relative_to(self._output_directory).as_posix())
                for name, path in paths.items()
            }
        if on_record:
            on_record(record)
        for name, log in self._logs.items():
            with self._report_failure(name):
                log.append(record)
        if paths and self._executor:
            frame = None if result.frame is None else result.frame.copy()  # the caller may draw on its own
            self._queued_writes.append(self._executor.submit(self._write_frame, paths, replace(result, frame=frame)))
        elif paths:
            self._write_frame(paths, result)
        return self._alarms.pop() if self._alarms else None

    def _select_paths(self, result: StreamResult) -> dict[str, Path]:
        paths = {}
        for name, writer in self._writers.items():
            with self._report_failure(name):
                if path := writer.select_path(result, self._reserved_paths):
                    paths[name] = path
        while self._queued_writes and self._queued_writes[0].done():
            self._queued_writes.popleft().result()
        if paths and len(self._queued_writes) >= _MAX_QUEUED_FRAMES:
            self._raise_alarm(f"Frames arrive faster than {self._output_directory} takes them, so some are left out.")
            return {}
        self._reserved_paths.update(paths.values())
        return paths

    def _write_frame(self, paths: dict[str, Path], result: StreamResult) -> None:
        for name, path in paths.items():
            with self._report_failure(name):
                self._writers[name].write(path, result)
            self._reserved_paths.discard(path)

    @contextmanager
    def _report_failure(self, output_name: str) -> Iterator[None]:
        """Turn a write error inside into an alarm."""
        try:
            yield
        except (OSError, cv2.error) as error:
            cause = getattr(error, "strerror", None) or str(error).strip()
            self._raise_alarm(f"The {output_name} output in {self._output_directory} cannot be written: {cause}.")

    def _raise_alarm(self, alarm: str) -> None:
        self.complete = False
        self._alarms.append(alarm)
        if time.monotonic() >= self._next_log_times.get(alarm, 0):
            self._next_log_times[alarm] = time.monotonic() + _ALARM_INTERVAL_S
            with suppress(OSError):  # stderr may go to the same full disk
                logger.error("ALARM: %s Verdicts continue, but are not all saved.", escape_control_characters(alarm))

    def close(self) -> None:
        """Wait for the queued frames, and finish the outputs."""
        if self._executor is not None:
            self._executor.shutdown()
        for name, writer in self._writers.items():
            with self._report_failure(name):
                writer.close()
        while self._queued_writes:
            self._queued_writes.popleft().result()

    def __enter__(self) -> Recorder:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
