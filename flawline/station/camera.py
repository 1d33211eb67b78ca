"""A station's camera: a thread that keeps its source open, and assigns its frames to parts."""

from __future__ import annotations

import math
import os
import queue
import re
import sys
import threading
import time
from contextlib import closing, suppress
from functools import partial
from importlib import import_module
from pathlib import Path
from typing import Callable, Generator, Iterable, Iterator, Literal, Tuple

from flawline.core.errors import FlawlineError
from flawline.runtime import cameras
from flawline.runtime.sources import FrozenFrameCheck, ReadOptions, SourceFrame, resolve_source
from flawline.runtime.stream import READ_TIMEOUT_S
from flawline.station.config import CameraConfig
from flawline.station.parts import Part
from flawline.station.watched_directory import WatchedDirectory

RESTART_TIMEOUT_S = 60.0
# The default delays cover the frames that were exposed before a trigger, and are still in a driver or an encoder.
_LOCAL_DELAY_MS, _NETWORK_DELAY_MS = 200, 500
_FUNCTION_SOURCE = re.compile(r"([A-Za-z_][\w.]*):([A-Za-z_]\w*)")

CameraKind = Literal["free_running", "function", "directory", "file"]
_TimedFrames = Generator[Tuple[SourceFrame, float], None, None]  # with the monotonic time of arrival


class Camera:
    """With a PLC, `trigger` opens a part, and only a frame that arrives after it is submitted for that part.

    Without one, every frame is submitted with no part. `base_directory` is that of station.yaml.
    """

    def __init__(self, name: str, config: CameraConfig, base_directory: Path, has_plc: bool) -> None:
        self.name, self._config, self._has_plc = name, config, has_plc
        self.alarm: str | None = None  # why it currently gives no frames
        path = os.path.join(base_directory, os.path.expanduser(config.source))  # noqa: PTH111, PTH118
        self.directory = path if os.path.isdir(path) else None  # noqa: PTH112
        self.kind: CameraKind
        if self.directory:
            self.kind, self._watched_directory = "directory", WatchedDirectory(path, skip_existing=has_plc)
        elif not os.path.isfile(path) and (match := _FUNCTION_SOURCE.fullmatch(config.source)):  # noqa: PTH113
            self.kind, self._function = "function", _import_function(match[1], match[2], base_directory)
        else:
            self._source = resolve_source(path if os.path.isfile(path) else config.source)  # noqa: PTH113
            self.kind = "free_running" if self._source.kind in ("camera", "burst") else "file"
        if self.kind != "function" and (config.software_trigger or config.order != "bgr"):
            cause = f"cameras.{name}: software_trigger and order apply only to a module:function source"
            raise FlawlineError(cause, "Remove them.")
        default_delay_ms = 0
        if self.kind == "free_running" and has_plc:
            default_delay_ms = _NETWORK_DELAY_MS if re.search(r"(?<!csi)://", config.source) else _LOCAL_DELAY_MS
        self.delay_s = (default_delay_ms if config.delay_ms is None else config.delay_ms) / 1000
        self._is_on_demand = has_plc and (config.software_trigger or self.kind == "file")
        may_repeat = config.allow_repeats or self.kind == "file" or (self.kind == "directory" and not has_plc)
        self._check_frozen = None if may_repeat else FrozenFrameCheck()
        self._triggered_parts: queue.SimpleQueue[Part | None] = queue.SimpleQueue()  # if on demand; None ends it
        self._lock = threading.Lock()  # guards the next three
        self._part: Part | None = None  # that still needs a frame
        self._late_frame_count = 0  # of earlier parts that got no frame, so that it may still arrive
        self._ambiguous_part: Part | None = None  # whose frame was discarded because it may have been a late one
        self._last_read_time = self._last_valid_time = time.monotonic()
        self._request_time = math.inf  # of the on-demand read in progress

    def start(
        self,
        size_hw: tuple[int, int] | None,
        stop: threading.Event,
        submit: Callable[[Camera, Part | None, SourceFrame], None],
    ) -> None:
        self.size_hw, self._options, self._submit = size_hw, ReadOptions(size_hw, stop=stop), submit
        self._last_read_time = self._last_valid_time = time.monotonic()
        target = self._read_on_demand if self._is_on_demand else self._read_continuously
        self._thread = threading.Thread(target=target, name=f"flawline camera {self.name}", daemon=True)
        self._thread.start()

    def join(self) -> None:
        """Call after setting `stop`. A blocked read is abandoned."""
        self._triggered_parts.put(None)
        self._thread.join(1)

    def trigger(self, part: Part) -> None:
        if self._is_on_demand:
            self._triggered_parts.put(part)
            return
        if self.kind == "directory":
            self._watched_directory.register_existing_files()
        with self._lock:
            if self._ambiguous_part is not None and self._ambiguous_part.is_late:
                self._late_frame_count = 0  # the frames that have not arrived within its timeout are lost
            elif self._part is not None and self.kind != "free_running":
                self._late_frame_count += 1
            self._part, self._ambiguous_part = part, None

    def get_serial(self, frame: SourceFrame) -> str:
        """A file's path below the watched directory without its suffix, a video frame's number, or the SDK's id."""
        frame_id = str(frame.id)
        if self.kind == "file":
            return frame_id.rpartition("#")[2] if self._source.kind == "video" else Path(frame_id).stem
        if self.directory and frame_id.startswith(self.directory):
            return re.sub(r"\.\w+(?=(#\d+)?$)", "", os.path.relpath(frame_id, self.directory))
        return frame_id

    def get_alarm(self) -> str | None:
        is_blocked = self.kind == "free_running" and time.monotonic() - self._last_read_time > READ_TIMEOUT_S
        return f"A read has blocked for over {READ_TIMEOUT_S:g} s. Restart the camera." if is_blocked else self.alarm

    def needs_restart(self) -> bool:
        """Whether reconnecting cannot help: a read is blocked indefinitely, or nvargus-daemon may be hung."""
        since_time = self._request_time
        if self.kind == "free_running":
            since_time = self._last_valid_time if self._config.source.startswith("csi://") else self._last_read_time
        return time.monotonic() - since_time > RESTART_TIMEOUT_S

    def _read_continuously(self) -> None:
        stop = self._options.stop
        while True:
            with closing(self._open_frames()) as frames:
                for frame, arrival_time in frames:
                    if stop.is_set():
                        return
                    if not self._has_plc:
                        self._submit(self, None, frame)
                    elif part := self._claim_part(arrival_time):
                        self._submit(self, part, frame)
            if self.kind == "file" or stop.wait(cameras.RECONNECT_INTERVAL_S):
                return

    def _claim_part(self, arrival_time: float) -> Part | None:
        """Return the part that a frame belongs to, or None to discard the frame.

        Each earlier part that got no frame may still get one late. While any is outstanding, the open part gets no
        frame either, and its timeout drains the camera.
        """
        with self._lock:
            part = self._part
            if part is None or arrival_time < part.start_time + self.delay_s:
                self._late_frame_count = max(0, self._late_frame_count - 1)
                return None
            self._part = None
            if part.is_closed:
                return None
            if self._late_frame_count:  # unchanged: one frame has arrived, and this part's is now outstanding
                self._ambiguous_part = part
                return None
            return part

    def _read_on_demand(self) -> None:
        frames = self._open_frames()
        while part := self._triggered_parts.get():
            if delay_s := max(0, part.start_time + self.delay_s - time.monotonic()):
                time.sleep(delay_s)
            if part.is_closed:
                continue
            self._request_time = time.monotonic()
            frame, _ = next(frames, None) or (self._make_error("has no more frames"), 0)
            self._request_time = math.inf
            self._submit(self, part, frame)
            if self.kind == "function" and frame.error and frame.image is None:
                frames.close()
                frames = self._open_frames()
        frames.close()

    def _open_frames(self) -> _TimedFrames:
        """One connection. Unless the source is a file, its last frame is an error."""
        try:
            for frame, arrival_time in self._read_source():
                if self.kind == "function":
                    frame = cameras.check_frame_size(frame, self.name, self._options.size_hw)
                if self._check_frozen:
                    frame = self._check_frozen(frame)
                self._last_read_time = time.monotonic()
                self.alarm = frame.error or ("The SDK gave None." if frame.image is None else None)
                if not self.alarm:
                    self._last_valid_time = self._last_read_time
                yield frame, arrival_time
        except (Exception, SystemExit) as error:  # an SDK may raise anything
            cause = f"failed: {type(error).__name__}: {error}"
        else:
            if self.kind in ("file", "free_running") or self._options.stop.is_set():
                return
            cause = "no longer has its directory" if self.directory else "has ended, and is being reopened"
        yield self._make_error(cause), time.monotonic()

    def _read_source(self) -> Iterator[tuple[SourceFrame, float]]:
        if self.kind == "directory":
            yield from self._watched_directory.read_frames(self._options.stop)
            return
        items = iter(self._function()) if self.kind == "function" else None
        frames = (self._source if items is None else resolve_source(items)).read_frames(self._options)
        try:
            for frame in frames:
                yield frame, time.monotonic()
        finally:
            for resource in (frames, items):
                with suppress(Exception):
                    getattr(resource, "close", lambda: None)()

    def _make_error(self, cause: str) -> SourceFrame:
        self.alarm = f"Camera {self.name} {cause}."
        return SourceFrame(self.name, None, self.alarm)


def _import_function(module_name: str, function_name: str, base_directory: Path) -> Callable[[], Iterable[object]]:
    if str(base_directory) not in sys.path:
        sys.path.append(str(base_directory))
    try:
        return partial(getattr(import_module(module_name), function_name))  # `partial` rejects what is not callable
    except Exception as error:
        cause = f"The source {module_name}:{function_name} cannot be imported: {type(error).__name__}: {error}"
        remedy = f"Put {module_name}.py beside the station file, or install it into this environment."
        raise FlawlineError(cause, remedy) from error
