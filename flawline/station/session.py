"""One loaded bundle, with a `Detector.stream` for each camera. A swap replaces the whole session."""

from __future__ import annotations

import math
import queue
import threading
import time
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Callable, Collection, Mapping, NamedTuple

import msgspec

from flawline.core.errors import FlawlineError
from flawline.runtime.detector import Detector
from flawline.runtime.result import StreamResult
from flawline.runtime.sources import FrameSource, SourceFrame
from flawline.station.config import StationConfig
from flawline.station.parts import Part

_MAX_QUEUED_FRAMES = 2


@dataclass(frozen=True)
class ViewId:
    """The id of a frame in a camera's stream."""

    part: Part
    frame: SourceFrame

    def __str__(self) -> str:
        """The `source` in logs and in the names of saved images."""
        return self.part.serial if self.part.trigger and self.part.serial else str(self.frame.id)


class DriftState(NamedTuple):
    alarm: str | None
    levels: Mapping[str, float]


def open_detectors(config: StationConfig, exit_stack: ExitStack) -> dict[str, Detector]:
    """Return a detector for each camera. Cameras with the same options share one."""
    bundle_directory = Path(config.bundle).resolve()  # once, since the link may be switched meanwhile
    by_options: dict[str, Detector] = {}
    detectors = {}
    for name, camera in config.cameras.items():
        options = {"backend": config.backend, "precision": config.precision, **camera.get_detector_options()}
        if (key := repr(options)) not in by_options:
            by_options[key] = exit_stack.enter_context(Detector(bundle_directory, strict=config.strict, **options))
        detectors[name] = by_options[key]
    if len({detector.bundle_id for detector in detectors.values()}) > 1:
        raise FlawlineError("changed while it was being loaded", "Load it again.", bundle_directory)
    return detectors


def gate_bundle(task: StationConfig) -> None:
    """Build, gate and cache what a strict station needs. Meant for `run_in_child_process`."""
    with ExitStack() as exit_stack:
        open_detectors(msgspec.structs.replace(task, strict=False, backend=task.backend or "tensorrt"), exit_stack)


class InspectionSession:
    """`on_result` is called on one thread for each camera. The cameras in `dropping_cameras` cannot wait."""

    def __init__(
        self,
        config: StationConfig,
        dropping_cameras: Collection[str],
        on_result: Callable[[str, StreamResult], None],
    ) -> None:
        self._on_result = on_result
        self._queues: dict[str, queue.Queue[SourceFrame | None]] = {}
        self._threads: list[threading.Thread] = []
        self._submit_times = dict.fromkeys(config.cameras, math.inf)  # of the first frame since the last result
        self.drift = dict.fromkeys(config.cameras, DriftState(None, {}))  # after each camera's last result
        with ExitStack() as exit_stack:
            self.detectors = open_detectors(config, exit_stack)
            exit_stack.callback(self._stop_streams)
            for name, camera in config.cameras.items():
                self._start_stream(name, name in dropping_cameras, bool(config.output_directory), camera.drift)
            self._exit_stack = exit_stack.pop_all()
        first_detector = next(iter(self.detectors.values()))
        self.bundle_id, self.backend = first_detector.bundle_id, first_detector.backend
        self.precision = first_detector.precision

    def submit(self, camera_name: str, part: Part, frame: SourceFrame) -> None:
        """Blocks while the stream is full, until `part` is closed."""
        self._submit_times[camera_name] = min(self._submit_times[camera_name], time.monotonic())
        while not part.is_closed:
            try:
                return self._queues[camera_name].put(frame._replace(id=ViewId(part, frame)), timeout=0.1)
            except queue.Full:
                continue
        self._submit_times[camera_name] = math.inf

    def get_stalled_s(self) -> float:
        """How long a stream has had a frame and yielded no result."""
        return max(0, time.monotonic() - min(self._submit_times.values()))

    def close(self) -> None:
        """Waits for the frames in flight."""
        self._exit_stack.close()

    def _start_stream(self, camera_name: str, drops_frames: bool, saves_frames: bool, drift: bool) -> None:
        frames = self._queues[camera_name] = queue.Queue(_MAX_QUEUED_FRAMES)
        source = FrameSource("camera" if drops_frames else "iterable", camera_name, lambda _: iter(frames.get, None))
        # The camera checks for frozen frames itself, across swaps.
        results = self.detectors[camera_name].stream(
            source,
            allow_repeats=True,
            reconnect_s=math.inf,
            keep_frames=saves_frames,
            near_misses=saves_frames,
            drift=drift,
        )

        def forward_results() -> None:
            for result in results:
                self._submit_times[camera_name] = math.inf
                self.drift[camera_name] = DriftState(result.drift_alarm, result.drift_levels)
                self._on_result(camera_name, result)

        self._threads.append(threading.Thread(target=forward_results, name=f"flawline {camera_name}", daemon=True))
        self._threads[-1].start()

    def _stop_streams(self) -> None:
        for frames in self._queues.values():
            frames.put(None)
        for thread in self._threads:
            thread.join()
