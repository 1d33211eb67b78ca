"""A station's logs and saved images, written on a thread so that no response waits for the disk."""

from __future__ import annotations

import math
import queue
import threading
import time
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, Callable

from flawline.core.files import make_printable
from flawline.runtime.outputs.logs import JsonLinesLog
from flawline.runtime.outputs.recorder import Recorder
from flawline.runtime.result import StreamResult
from flawline.station.config import StationConfig
from flawline.station.parts import Part

ALARM_DURATION_S = 60.0  # after the last failed write
_MAX_QUEUED_FRAMES = 16
_MAX_QUEUED_RECORDS = 4096


class OutputWriter:
    """With `can_wait`, a slow disk blocks the caller. Otherwise images are left out first, and then log records."""

    def __init__(
        self, config: StationConfig, can_wait: bool, on_part: Callable[[dict[str, Any]], None] | None = None
    ) -> None:
        self._config, self._can_wait, self._on_part = config, can_wait, on_part
        self._directory = Path(config.output_directory) if config.output_directory else None
        self._part_log = self._directory and JsonLinesLog(self._directory / "parts.jsonl", config.log_mb * 1e6)
        self._recorders: dict[str, Recorder] = {}
        self._tasks: queue.Queue[Callable[[], None] | None] = queue.Queue(
            _MAX_QUEUED_FRAMES if can_wait else _MAX_QUEUED_RECORDS
        )
        self._alarm, self._alarm_time = "", -math.inf
        self._thread = threading.Thread(target=self._run_tasks, name="flawline outputs", daemon=True)
        self._thread.start()

    def get_alarm(self) -> str | None:
        return self._alarm if time.monotonic() - self._alarm_time < ALARM_DURATION_S else None

    def write_view(self, camera_name: str, part: Part | None, result: StreamResult) -> None:
        if self._directory is None:
            return
        if not self._can_wait and self._tasks.qsize() >= _MAX_QUEUED_FRAMES:
            self._set_alarm(f"{self._directory} is too slow, so images are left out.")
            result = replace(result, frame=None)
        keys: dict[str, Any] = {"camera": camera_name}
        if part is not None:
            keys.update(serial=make_printable(part.serial), trigger=part.trigger, frame=part.frame_ids[camera_name])
        # The id is replaced by its text, since it refers to the part and to all of its frames.
        self._enqueue_task(partial(self._write_view, camera_name, keys, replace(result, id=result.source)))

    def write_part(self, record: dict[str, Any]) -> None:
        if self._part_log:
            self._enqueue_task(partial(self._part_log.append, record))
        if self._on_part:
            self._enqueue_task(partial(self._on_part, record))

    def close(self) -> None:
        self._tasks.put(None)
        self._thread.join()
        for recorder in self._recorders.values():
            recorder.close()

    def _enqueue_task(self, task: Callable[[], None]) -> None:
        try:
            self._tasks.put(task, block=self._can_wait)
        except queue.Full:
            self._set_alarm("The outputs are blocked, so log records are left out.")

    def _run_tasks(self) -> None:
        while task := self._tasks.get():
            try:
                task()
            except Exception as error:  # the thread must outlive any one record
                self._set_alarm(f"A log record cannot be written: {getattr(error, 'strerror', None) or error}.")

    def _write_view(self, camera_name: str, keys: dict[str, Any], result: StreamResult) -> None:
        if camera_name not in self._recorders:
            assert self._directory is not None
            config = self._config
            caps_mb = {"archive": config.archive_mb, "passed": config.passed_mb}
            self._recorders[camera_name] = Recorder(
                self._directory / camera_name,
                ["jsonl", "csv", *(name for name, cap_mb in caps_mb.items() if cap_mb)],
                config.archive_mb,
                live=not self._can_wait,
                passed_mb=config.passed_mb,
                log_mb=config.log_mb,
            )
        if alarm := self._recorders[camera_name].write(result, on_record=lambda record: record.update(keys)):
            self._set_alarm(alarm)

    def _set_alarm(self, alarm: str) -> None:
        self._alarm, self._alarm_time = alarm, time.monotonic()
