"""The pipeline behind `Detector.stream`, which yields one result for every frame, in order.

`_FrameReader` turns each frame into a `_Job` on its own thread, and passes it both to `_WorkerPool`, which inspects
jobs in any order, and to the caller's thread, where `StreamPipeline` waits for each job in turn.
"""

from __future__ import annotations

import math
import queue
import threading
import time
from concurrent import futures
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from typing import Callable, Generator, Iterator

import numpy as np

from flawline.core.arguments import validate_number
from flawline.core.detections import Detections
from flawline.core.drift import DriftMonitor, Observation
from flawline.core.errors import FlawlineError
from flawline.core.image_io import convert_to_frame
from flawline.core.inference import InferenceRequest
from flawline.runtime.frame_pool import FramePool
from flawline.runtime.frame_processor import FrameProcessor, load_pixels
from flawline.runtime.result import Result, StreamResult
from flawline.runtime.runner import RunnerPool
from flawline.runtime.sources import (
    FrameSource,
    FrozenFrameCheck,
    ReadOptions,
    SourceFrame,
    StreamSource,
    resolve_source,
)

READ_TIMEOUT_S = 15.0  # longer than a camera takes to open, or a network read to time out
_WORKER_COUNT = 3  # one for each buffer set, and one that decodes a file or merges tiles meanwhile
_MAX_BATCHES_IN_FLIGHT = 6
_MAX_QUEUED_JOBS = 4096  # for a caller that has stopped iterating; beyond it even a camera's reader blocks
_POLL_INTERVAL_S = 0.05
_DROPPED = "The frame was dropped: frames arrive faster than they are inspected. Lower the frame rate."


@dataclass(frozen=True)
class StreamOptions:
    deadline_ms: float | None = None  # a verdict that takes longer, from when its frame was read, is "error"
    reconnect_s: float = 10.0  # how long a lost camera is retried
    allow_repeats: bool = False  # for sources without sensor noise, where equal frames do not mean a frozen camera
    keep_frames: bool = False
    near_misses: bool = False
    drift: bool = True  # whether the drift monitor runs, if the bundle has features for it
    stop: threading.Event = field(default_factory=threading.Event)  # ends the stream after the frames in flight

    def __post_init__(self) -> None:
        if self.deadline_ms is not None:
            validate_number("deadline_ms", self.deadline_ms, 1e-6, 1e9)
        validate_number("reconnect_s", self.reconnect_s, 0, math.inf)


class _Job:
    """One frame in flight. A worker sets `frame`, `result`, `near_misses` and `error`, and then completes `future`."""

    def __init__(self, source_frame: SourceFrame, deadline_ms: float | None, holds_slot: bool) -> None:
        self.id, self.image, self.error = source_frame
        self.time, self.start_time = time.time(), time.monotonic()
        self.deadline = math.inf if deadline_ms is None else self.start_time + deadline_ms / 1000
        self.holds_slot = holds_slot  # if not, it is an error that is never queued for a worker
        self.future: futures.Future[None] = futures.Future()
        self.frame: np.ndarray | None = None
        self.result: Result | None = None
        self.near_misses: Detections | None = None
        self.observation: Observation | None = None  # if the network ran, even on a frame that is then refused
        self.frame_hw: tuple[int, ...] = ()
        if not holds_slot:
            self.future.set_result(None)

    @property
    def is_late(self) -> bool:
        return time.monotonic() > self.deadline

    def wait_until_deadline(self) -> None:
        with suppress(futures.TimeoutError):
            self.future.result(None if self.deadline == math.inf else self.deadline - time.monotonic())


class StreamPipeline:
    def __init__(
        self,
        source: StreamSource,
        options: StreamOptions,
        frame_processor: FrameProcessor,
        runner_pool: RunnerPool,
        bundle_id: str,
    ) -> None:
        frame_source = resolve_source(source)
        self._options, self._frame_processor, self._bundle_id = options, frame_processor, bundle_id
        self._is_in_capture_order = frame_source.kind != "files"  # a directory may be sorted by verdict
        self._drift_monitor: DriftMonitor | None = None  # created for the first frame's view
        runner_pool.enable_double_buffering()
        rgb = frame_processor.rgb and frame_source.kind == "iterable"  # decoders and cameras always give BGR
        self._workers = _WorkerPool(frame_processor, runner_pool, options, rgb)
        camera_hw = frame_processor.spec.framing.camera_hw
        frame_pool = FramePool(runner_pool.get_backend(frame_processor.spec.size_hw).allocate_frame, camera_hw)
        read_options = ReadOptions(camera_hw, options.reconnect_s, options.stop, frame_pool.copy_frame)
        slot_count = _MAX_BATCHES_IN_FLIGHT * runner_pool.batch_size
        self._reader = _FrameReader(frame_source, read_options, options, slot_count, self._workers.submit)

    def iterate_results(self) -> Generator[StreamResult, None, None]:
        self._workers.start()
        self._reader.start()
        try:
            while job := self._reader.get_next_job():
                yield self._build_stream_result(job)
                self._reader.release_slot(job)
        finally:
            self._reader.close()
            self._workers.close()

    def _build_stream_result(self, job: _Job) -> StreamResult:
        job.wait_until_deadline()
        result, error = job.result, job.error
        if job.future.done() and job.observation:
            outlier_error = self._monitor_drift(job.observation, job.frame_hw, result)
            error = error or outlier_error
        monitor = self._drift_monitor
        if error or result is None or job.is_late:
            error = error or f"The verdict missed its deadline of {self._options.deadline_ms:g} ms."
            result = self._frame_processor.build_error_result()
        return StreamResult(
            **vars(result),
            id=job.id,
            time=job.time,
            bundle_id=self._bundle_id,
            latency_ms=(time.monotonic() - job.start_time) * 1000,
            error=error,
            frame=job.frame,
            near_misses=None if error else job.near_misses,
            drift_alarm=monitor.describe_alarm() if monitor else None,
            drift_levels=monitor.get_levels() if monitor else {},
        )

    def _monitor_drift(self, observation: Observation, frame_hw: tuple[int, ...], result: Result | None) -> str | None:
        """Return an error for a frame that is far outside the data, unless a local anomaly explains it."""
        if self._drift_monitor is None:
            self._drift_monitor = DriftMonitor(self._frame_processor.get_drift_reference(frame_hw))
        error = self._drift_monitor.add_observation(observation, is_refused=result is None)
        if error and result is not None and result.anomaly_map and 0 < (result.anomaly_map.values >= 1).mean() < 0.5:
            error = None
        if result is not None and not error and self._is_in_capture_order:
            self._drift_monitor.add_verdict(result.verdict == "fail")
        return error


class _FrameReader:
    """Reads the source on a thread. Each frame in flight holds one of `slot_count` slots, which bounds memory."""

    def __init__(
        self,
        source: FrameSource,
        read_options: ReadOptions,
        options: StreamOptions,
        slot_count: int,
        submit: Callable[[_Job], None],
    ) -> None:
        self._source, self._read_options, self._options, self._submit = source, read_options, options, submit
        self._slots = threading.Semaphore(slot_count)
        self._jobs: queue.Queue[_Job | None] = queue.Queue(_MAX_QUEUED_JOBS)  # in order; None ends the stream
        self._is_closed = False
        self._blocked_s = 0.0  # how long the current read has blocked, in whole READ_TIMEOUT_S
        self._thread = threading.Thread(target=self._run_reader, name="flawline reader", daemon=True)

    def start(self) -> None:
        self._thread.start()

    def close(self) -> None:
        self._is_closed = True
        self._thread.join(1)  # the source may be blocked on a trigger that never comes

    def get_next_job(self) -> _Job | None:
        """Return None at the end. A camera's read can block forever, so its timeout is measured here."""
        read_deadline = time.monotonic() + READ_TIMEOUT_S
        while True:
            # Tested before the wait, or a frame that is queued just before the stop would get no verdict.
            is_ending = self._options.stop.is_set() or self._blocked_s > self._options.reconnect_s
            with suppress(queue.Empty):
                job, self._blocked_s = self._jobs.get(timeout=_POLL_INTERVAL_S), 0.0
                return job
            if is_ending:
                return None
            if self._source.kind in ("camera", "burst") and time.monotonic() > read_deadline:
                self._blocked_s += READ_TIMEOUT_S
                error = f"{self._source.name} has given no frame for {self._blocked_s:g} s. Restart the camera."
                return _Job(SourceFrame(self._source.name, None, error), None, holds_slot=False)

    def release_slot(self, job: _Job) -> None:
        """A job past its deadline holds its slot until its worker is done."""
        if job.holds_slot:
            job.future.add_done_callback(lambda _: self._slots.release())

    def _run_reader(self) -> None:
        frames = None
        try:
            self._dispatch_frames(frames := self._source.read_frames(self._read_options))
        except BaseException as error:  # the caller's iterable may raise anything, and `sys.exit` ends only this thread
            failure = SourceFrame(None, None, f"The source failed: {type(error).__name__}: {error}")
            self._enqueue_job(_Job(failure, None, holds_slot=False))
        finally:
            with suppress(Exception):  # the end must reach the caller
                getattr(frames, "close", lambda: None)()
            self._enqueue_job(None)

    def _dispatch_frames(self, frames: Iterator[SourceFrame]) -> None:
        """Without a free slot, a camera's frame is dropped with an error, and any other source is not read."""
        can_wait = self._source.kind != "camera"
        if self._source.kind in ("camera", "burst", "iterable") and not self._options.allow_repeats:
            frames = map(FrozenFrameCheck(), frames)
        while (not can_wait or self._wait_for_slot()) and not self._is_closed and not self._options.stop.is_set():
            if (frame := next(frames, None)) is None:
                return
            holds_slot = can_wait or self._slots.acquire(blocking=False)
            if not holds_slot:
                frame = SourceFrame(frame.id, None, frame.error or _DROPPED)
            job = _Job(frame, self._options.deadline_ms, holds_slot)
            if holds_slot:
                self._submit(job)
            self._enqueue_job(job)

    def _wait_for_slot(self) -> bool:
        while not self._is_closed:
            if self._slots.acquire(timeout=_POLL_INTERVAL_S):
                return True
        return False

    def _enqueue_job(self, job: _Job | None) -> None:
        while not self._is_closed:
            with suppress(queue.Full):
                return self._jobs.put(job, timeout=_POLL_INTERVAL_S)


class _WorkerPool:
    """Threads that decode, preprocess, run and postprocess jobs."""

    def __init__(
        self, frame_processor: FrameProcessor, runner_pool: RunnerPool, options: StreamOptions, rgb: bool
    ) -> None:
        self._frame_processor, self._runner_pool, self._options, self._rgb = frame_processor, runner_pool, options, rgb
        self._jobs: queue.SimpleQueue[_Job | None] = queue.SimpleQueue()  # bounded by the reader's slots
        self._is_closed = False
        self._threads = [
            threading.Thread(target=self._run_worker, name="flawline worker", daemon=True) for _ in range(_WORKER_COUNT)
        ]

    def start(self) -> None:
        for thread in self._threads:
            thread.start()

    def submit(self, job: _Job) -> None:
        self._jobs.put(job)

    def close(self) -> None:
        self._is_closed = True
        self._jobs.put(None)
        for thread in self._threads:
            thread.join()

    def _run_worker(self) -> None:
        """Takes up to one batch of the queued jobs, and never waits to fill it."""
        while (job := self._jobs.get()) and not self._is_closed:
            jobs = [job]
            with suppress(queue.Empty):
                while len(jobs) < self._runner_pool.batch_size and (job := self._jobs.get_nowait()):
                    jobs.append(job)
            self._inspect_jobs(jobs)
            if job is None:
                break
        self._jobs.put(None)  # ends the next worker

    def _inspect_jobs(self, jobs: list[_Job]) -> None:
        requests: dict[_Job, InferenceRequest] = {}
        for job in jobs:
            with _record_errors([job]):
                if request := self._preprocess_job(job):
                    requests[job] = request
        with _record_errors(list(requests)):
            outputs = dict(zip(requests, self._runner_pool.run(list(requests.values())) if requests else ()))
        for job in jobs:
            with _record_errors([job]):
                if job in requests and not job.error:
                    if self._options.drift and (head := self._frame_processor.anomaly_head):
                        job.frame_hw = requests[job].frame.shape[:2]
                        job.observation = Observation.from_output(outputs[job], head.feature_count)
                    job.result = self._frame_processor.build_result(requests[job], outputs[job])
                    if self._options.near_misses and job.result.verdict == "pass":
                        job.near_misses = self._frame_processor.find_near_misses(outputs[job])
            job.future.set_result(None)

    def _preprocess_job(self, job: _Job) -> InferenceRequest | None:
        """Return None for a job that already has an error, or is past its deadline."""
        if job.error and job.image is None:
            return None
        pixels = load_pixels(job.image)
        rgb = self._rgb and pixels is job.image  # files are decoded as BGR
        if self._options.keep_frames:  # before the input contract is checked, so that a refused frame is archived
            is_gray = convert_to_frame(pixels, self._frame_processor.spec.bit_depth).ndim == 2
            channels = 0 if is_gray else slice(2, None, -1) if rgb else slice(3)
            job.frame = np.atleast_3d(pixels)[..., channels].copy()  # FrozenFrameCheck still reads `pixels`
        if job.error or job.is_late:
            return None
        return self._frame_processor.preprocess_frame(pixels, rgb, self._options.near_misses)


@contextmanager
def _record_errors(jobs: list[_Job]) -> Iterator[None]:
    """An exception inside becomes the error of `jobs`, and the stream continues."""
    try:
        yield
    except Exception as error:
        for job in jobs:
            job.error = str(error) if isinstance(error, FlawlineError) else f"{type(error).__name__}: {error}"
