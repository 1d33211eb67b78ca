"""A directory that a camera writes files into. It is polled, since inotify misses writes to a network share."""

from __future__ import annotations

import math
import os
import threading
import time
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Iterator

from flawline.core.errors import InspectionError
from flawline.core.files import walk_files
from flawline.core.image_io import decode_image
from flawline.runtime.sources import SourceFrame, is_media_file, is_video_file, read_file

SETTLE_S = 0.05  # a file that has not changed for this long is read
INCOMPLETE_TIMEOUT_S = 5.0  # after which an unchanged file that does not decode is an error, and a video is read
_POLL_INTERVAL_S = 0.01
_TEMPORARY_SUFFIXES = (".crdownload", ".filepart", ".part", ".partial", ".tmp", "~")


@dataclass
class _PendingFile:
    signature: tuple[int, int, int]
    first_seen_time: float
    change_time: float
    has_failed_decoding: bool = False


class WatchedDirectory:
    def __init__(self, directory: str, skip_existing: bool) -> None:
        self._directory = directory
        self._finished = self._scan_files() if skip_existing else {}  # the signature of each file that was read
        self._pending: dict[str, _PendingFile] = {}
        self._lock = threading.Lock()  # guards both dictionaries

    def register_existing_files(self) -> None:
        """Give the files that appeared since the last poll an arrival time before any trigger. Thread-safe."""
        with self._lock, suppress(OSError):  # `read_frames` reports the error
            self._update_pending_files(first_seen_time=-math.inf)

    def read_frames(self, stop: threading.Event) -> Iterator[tuple[SourceFrame, float]]:
        """Yield each new or rewritten file once it is complete, with the monotonic time when it first appeared."""
        while Path(self._directory).is_dir():
            scan_time = time.monotonic()
            with self._lock:
                self._update_pending_files()
                pending_files = list(self._pending.items())
            scan_s = time.monotonic() - scan_time
            for path, pending in pending_files:
                for frame in self._read_if_complete(path, pending, scan_time - pending.change_time):
                    yield frame, pending.first_seen_time
            if stop.wait(max(_POLL_INTERVAL_S, 2 * scan_s)):  # a large directory takes at most a third of a core
                return

    def _scan_files(self) -> dict[str, tuple[int, int, int]]:
        signatures = {}
        for path in walk_files(self._directory):
            if signature := _read_signature(path):
                signatures[path] = signature
        return signatures

    def _update_pending_files(self, first_seen_time: float | None = None) -> None:
        signatures, scan_time = self._scan_files(), time.monotonic()
        self._finished = {path: signature for path, signature in self._finished.items() if path in signatures}
        self._pending = {path: pending for path, pending in self._pending.items() if path in signatures}
        for path, signature in signatures.items():
            if self._finished.get(path) == signature:
                continue
            if path.lower().endswith(_TEMPORARY_SUFFIXES) or not is_media_file(path):
                self._finished[path] = signature
            elif (pending := self._pending.get(path)) is None or pending.signature != signature:
                arrival_time = pending.first_seen_time if pending else first_seen_time or scan_time
                self._pending[path] = _PendingFile(signature, arrival_time, scan_time)

    def _read_if_complete(self, path: str, pending: _PendingFile, unchanged_s: float) -> Iterator[SourceFrame]:
        is_final = unchanged_s >= INCOMPLETE_TIMEOUT_S
        if not is_final and (unchanged_s < SETTLE_S or pending.has_failed_decoding or is_video_file(path)):
            return
        try:
            frames = read_file(path) if is_video_file(path) else iter([SourceFrame(path, decode_image(Path(path)))])
        except InspectionError as error:
            pending.has_failed_decoding = True
            if not is_final:
                return
            frames = iter([SourceFrame(path, None, str(error))])
        if _read_signature(path) in (pending.signature, None):  # otherwise it changed while it was read
            with self._lock:
                self._finished[path] = pending.signature
                self._pending.pop(path, None)
            yield from frames


def _read_signature(path: str) -> tuple[int, int, int] | None:
    with suppress(OSError):
        status = os.stat(path)  # noqa: PTH116
        return status.st_ino, status.st_size, status.st_mtime_ns
    return None
