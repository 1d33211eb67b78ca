"""Timing one Detector in a child process, so that the start-up time and the memory are the Detector's alone."""

from __future__ import annotations

import re
import time
from itertools import cycle, islice
from pathlib import Path
from typing import List, Optional, Tuple

import numpy as np
from msgspec.structs import replace

from flawline.core.errors import InspectionError
from flawline.core.schema import Record
from flawline.runtime.child_process import run_in_child_process
from flawline.runtime.detector import Detector
from flawline.runtime.result import StageTimings

_WARM_UP_FRAME_COUNT = 10


class BenchmarkTask(Record, frozen=True):
    bundle: str
    backend: str
    precision: str
    tile: Optional[bool]
    frame_paths: List[str]  # .npy files, used in rotation
    frame_count: int
    force: bool = False
    frame_size: Optional[Tuple[int, int]] = None  # the width and height of all frames, declared as the camera's
    start_time: float = 0.0  # `time.monotonic()` when the process was started


class LatencyPercentiles(Record, frozen=True):
    p50: float
    p99: float


class Timing(Record, frozen=True):
    """Times are in milliseconds."""

    prepare: LatencyPercentiles
    network: LatencyPercentiles
    select: LatencyPercentiles
    frame: LatencyPercentiles  # the whole call
    stream_fps: float
    startup_ms: float  # from the start of the process to the first result
    memory_mb: float  # the process's peak resident memory
    pinned_frame: Optional[LatencyPercentiles] = None  # the whole call for a buffer from `allocate_frame`, on TensorRT


def run_benchmark_process(task: BenchmarkTask) -> Timing:
    return run_in_child_process(_measure_detector, replace(task, start_time=time.monotonic()))


def _open_detector(task: BenchmarkTask) -> Detector:
    return Detector(
        task.bundle,
        backend=task.backend,
        precision=task.precision,
        tile=task.tile,
        frame_size=task.frame_size,
        force=task.force,
    )


def build_models(task: BenchmarkTask) -> None:
    """Compile, gate and cache all that `task` needs, since that is not part of a later start-up."""
    _open_detector(task).close()


def _measure_pinned_frame(detector: Detector, frame: np.ndarray, frame_count: int) -> LatencyPercentiles | None:
    if detector.backend != "tensorrt" or frame.dtype != np.uint8 or frame.shape[2:] not in ((), (3,)):
        return None
    buffer, latencies = detector.allocate_frame(frame.shape[1::-1], 1 if frame.ndim == 2 else 3), []
    buffer[...] = frame
    for _ in range(_WARM_UP_FRAME_COUNT + frame_count):
        start_time = time.perf_counter()
        detector(buffer)
        latencies.append(1000 * (time.perf_counter() - start_time))
    return LatencyPercentiles(*np.percentile(latencies[_WARM_UP_FRAME_COUNT:], [50, 99]).tolist())


def _measure_detector(task: BenchmarkTask) -> Timing:
    with _open_detector(task) as detector:
        detector(np.load(task.frame_paths[0]))
        startup_s = time.monotonic() - task.start_time
        frames, latencies = [np.load(path) for path in task.frame_paths], []
        for frame in islice(cycle(frames), _WARM_UP_FRAME_COUNT + task.frame_count):
            start_time = time.perf_counter()
            stage_timings = detector(frame).ms
            latencies.append([*stage_timings, 1000 * (time.perf_counter() - start_time)])
        peak_kb = int(re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0])
        results = detector.stream(enumerate(islice(cycle(frames), task.frame_count)), allow_repeats=True)
        start_time = time.perf_counter()
        if error := next((result.error for result in results if result.error), None):
            raise InspectionError(error)
        stream_fps = task.frame_count / (time.perf_counter() - start_time)
        pinned_frame = _measure_pinned_frame(detector, frames[0], task.frame_count) if task.frame_size else None
    percentiles = np.percentile(latencies[_WARM_UP_FRAME_COUNT:], [50, 99], axis=0).T.tolist()
    by_stage = {name: LatencyPercentiles(*pair) for name, pair in zip([*StageTimings._fields, "frame"], percentiles)}
    return Timing(
        **by_stage,
        stream_fps=stream_fps,
        startup_ms=1000 * startup_s,
        memory_mb=peak_kb / 1024,
        pinned_frame=pinned_frame,
    )
