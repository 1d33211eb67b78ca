"""Sharing a model's buffers, at each of its input sizes, among threads."""

from __future__ import annotations

import os
import queue
import threading
from typing import Sequence

from msgspec.structs import replace

from flawline.core.errors import InspectionError
from flawline.core.inference import InferenceOutput, InferenceRequest, InferenceRunner
from flawline.core.input_spec import InputSpec
from flawline.runtime.backends.base import Backend
from flawline.runtime.input_sizes import ResizedBackendLoader

_MAX_EXTRA_INPUT_SIZES = 2  # each holds a compiled model; frames of further sizes are cut into tiles


class RunnerPool:
    """One or two runners for each input size, each used by one thread at a time.

    It closes the backends that it creates, but not `backend`. Without a `loader`, it has only the bundle's input size.
    """

    def __init__(self, backend: Backend, spec: InputSpec, loader: ResizedBackendLoader | None = None) -> None:
        self._loader, self._process_id = loader, os.getpid()
        self._resized_pools: dict[tuple[int, int], RunnerPool | None] = {}  # None: the size is unavailable
        self.batch_size = len(backend.images)
        self._backend, self._spec = backend, spec
        self._clone: Backend | None = None
        self._runner_count = 1
        self._idle_runners: queue.SimpleQueue[InferenceRunner | None] = queue.SimpleQueue()  # None once closed
        self._idle_runners.put(InferenceRunner(backend, spec))
        self._lock = threading.Lock()

    def _acquire_runner(self) -> InferenceRunner:
        if self._process_id != os.getpid():  # a backend's threads and GPU context do not survive a fork
            raise InspectionError("This Detector was opened before the process forked", "Open one in each process.")
        if (runner := self._idle_runners.get()) is None:
            self._idle_runners.put(None)
            raise InspectionError("This Detector is closed", "Create a new one.")
        return runner

    def add_input_size(self, input_hw: tuple[int, int], is_camera_size: bool) -> bool:
        """Load the model at `input_hw`, unless that was tried before. Return whether requests may have this size."""
        with self._lock:
            has_capacity = is_camera_size or len(self._resized_pools) < _MAX_EXTRA_INPUT_SIZES
            if input_hw not in self._resized_pools and self._loader and self._runner_count and has_capacity:
                pool = None
                if backend := self._loader.load_backend(input_hw, is_camera_size):
                    pool = RunnerPool(backend, replace(self._spec, size_hw=input_hw))
                self._resized_pools[input_hw] = pool
                if pool and self._clone:
                    pool.enable_double_buffering()
            return self._resized_pools.get(input_hw) is not None

    def get_backend(self, input_hw: tuple[int, int]) -> Backend:
        """Return the backend for requests of this input size. Its buffers may be in use by another thread."""
        return (self._resized_pools.get(input_hw) or self)._backend

    def run(self, requests: Sequence[InferenceRequest]) -> list[InferenceOutput]:
        if self._resized_pools:  # the batch size is then 1
            pools = [self._resized_pools.get(request.grid.input_hw) or self for request in requests]
            return [pool._run_batch([request])[0] for pool, request in zip(pools, requests)]
        return self._run_batch(requests)

    def _run_batch(self, requests: Sequence[InferenceRequest]) -> list[InferenceOutput]:
        runner = self._acquire_runner()
        try:
            return runner.run(requests)
        finally:
            self._idle_runners.put(runner)

    def enable_double_buffering(self) -> None:
        """Add a second runner, so that one frame is preprocessed or postprocessed while another is in the network."""
        with self._lock:
            if self._runner_count < 2:
                runner = self._acquire_runner()
                try:
                    self._clone = self._backend.clone()
                    self._idle_runners.put(InferenceRunner(self._clone, self._spec))
                    self._runner_count = 2
                finally:
                    self._idle_runners.put(runner)
                for pool in filter(None, self._resized_pools.values()):
                    pool.enable_double_buffering()

    def close(self) -> None:
        """Wait for the frames in flight."""
        with self._lock:
            for _ in range(self._runner_count):
                self._acquire_runner()
            self._runner_count = 0
            self._idle_runners.put(None)
            if self._clone:
                self._clone.close()
            for pool in filter(None, self._resized_pools.values()):
                pool.close()
                pool._backend.close()
