"""TensorRT or TensorRT-RTX on the first visible CUDA device."""

from __future__ import annotations

import logging
import math
import threading
import weakref
from contextlib import ExitStack, contextmanager
from functools import lru_cache, partial
from typing import Any, Iterator, Mapping, Sequence

import numpy as np
from msgspec.structs import replace

from flawline.bundle.bundle import Bundle
from flawline.core.errors import FlawlineError, InspectionError
from flawline.core.inference import FrameOutputs
from flawline.core.letterbox import LetterboxTransform
from flawline.runtime.backends.base import Backend
from flawline.runtime.engine_cache import compute_cache_key, get_cache_root
from flawline.runtime.tensorrt.auxiliary_engines import load_auxiliary_engine, reject_auxiliary_engine
from flawline.runtime.tensorrt.builder import BUILDER_SETTINGS, BuildTask, build_plan, create_build_task
from flawline.runtime.tensorrt.compat import load_tensorrt
from flawline.runtime.tensorrt.cuda_bindings import find_device
from flawline.runtime.tensorrt.cuda_device import CudaDevice
from flawline.runtime.tensorrt.cuda_frame import CudaFrame
from flawline.runtime.tensorrt.engine import Engine
from flawline.runtime.tensorrt.environment import describe_environment
from flawline.runtime.tensorrt.frame_pipeline import FramePipeline
from flawline.runtime.tensorrt.frame_pipeline_cache import (
    PipelineTuning,
    build_pipeline,
    load_pipeline,
    log_fallback,
    read_tuning,
)
from flawline.runtime.tensorrt.preprocess import FrameLayout
from flawline.runtime.tensorrt.session import InferenceSession, TopKMismatchError
from flawline.runtime.tensorrt.top_k import build_top_k_plan

logger = logging.getLogger(__name__)

_MAX_CACHED_LAYOUTS = 256


class _Resources:
    """The CUDA resources of one backend, separate from it so that a finalizer can free them."""

    def __init__(self, device: CudaDevice) -> None:
        self.device, self.exit_stack = device, ExitStack()
        self.lock = threading.Lock()  # closing at exit must wait for a daemon thread's frame
        self.session: InferenceSession | None = None
        self.pipelines: dict[FrameLayout, FramePipeline | None] = {}  # None for one that failed to load

    def close(self) -> None:
        with self.lock:
            self.session = None
            self.pipelines.clear()
            try:
                with self.device.activate_context():
                    self.exit_stack.close()
            except InspectionError as error:
                logger.warning("The engine was not freed cleanly. %s", error)


def build_device_plan(task: BuildTask) -> bytes:
    """Build `task` on the current GPU, with its timing cache and a quarter of its memory as workspace."""
    device, timing_key = find_device(), compute_cache_key({"environment": describe_environment()})
    timing_cache = str(get_cache_root() / "timing" / f"{timing_key}.cache")
    task = replace(task, workspace_bytes=device.memory_bytes // 4, timing_cache=timing_cache)
    with device.activate_context():
        return build_plan(load_tensorrt(), task)


@contextmanager
def _warn_on_top_k_failure() -> Iterator[None]:
    try:
        yield
    except FlawlineError as error:
        _log_top_k_fallback(error)


def _log_top_k_fallback(error: FlawlineError) -> None:
    logger.warning("Candidates are selected on the host, which is slower. %s", str(error))


class TensorRTBackend(Backend):
    name = "tensorrt"
    compiled_suffix = ".plan"
    compiles_quickly = False

    def __init__(
        self, bundle: Bundle, precision: str, compiled: bytes | None = None, input_hw: tuple[int, int] | None = None
    ) -> None:
        self._device, self._library, manifest = find_device(), load_tensorrt(), bundle.manifest
        self._input_shape = (manifest.batch, *(input_hw or manifest.input.size_hw), 3)
        self._class_count, self._pad_value = len(manifest.classes), manifest.input.pad_value
        self._anomaly_size = manifest.anomaly.get_output_size(self._input_shape[1:3]) if manifest.anomaly else 0
        self._read_tuning = lru_cache(maxsize=_MAX_CACHED_LAYOUTS)(read_tuning)  # shared with clones
        plan = compiled
        if plan is None:
            plan = build_device_plan(create_build_task(self._library, bundle, precision, input_hw=input_hw))
        with self._create_resources() as resources:
            self._create_session(Engine(self._library, self._device, plan, resources.exit_stack), resources)
        self.load_top_k(allow_build=compiled is None)

    def _create_session(self, engine: Engine, resources: _Resources) -> InferenceSession:
        session = InferenceSession(
            engine, self._input_shape, self._class_count, resources.exit_stack, self._anomaly_size
        )
        resources.session, self.images, self.anomaly_outputs = session, session.images, session.anomaly_outputs
        return session

    @contextmanager
    def _create_resources(self) -> Iterator[_Resources]:
        self._resources = _Resources(self._device)
        # Without `close`, this runs on collection or at exit, while CUDA and TensorRT's logger still exist.
        self._finalizer = weakref.finalize(self, self._resources.close)
        try:
            with self._device.activate_context():
                yield self._resources
        except BaseException:
            self._finalizer()
            raise

    def _allocate_buffers(self) -> None:
        """A clone shares the engines and their weights, and has its own execution contexts."""
        with self.lock_session() as original, self._create_resources() as resources:
            session = self._create_session(original.engine, resources)
            if original.top_k:
                with _warn_on_top_k_failure():
                    session.enable_top_k(original.top_k.engine)

    @contextmanager
    def lock_session(self) -> Iterator[InferenceSession]:
        """Yield the session for this thread's exclusive use, with the CUDA context active."""
        resources = self._resources
        with resources.lock, self._device.activate_context():
            if resources.session is None:
                raise InspectionError("The engine is closed", "Open a new Detector.")
            yield resources.session

    def load_top_k(self, allow_build: bool) -> None:
        """Select candidates on the GPU if the TopK engine is cached or builds, and matches the host."""
        with self.lock_session() as session, _warn_on_top_k_failure():
            shape = session.engine.tensors["scores"].shape
            build = partial(build_top_k_plan, self._library, shape) if allow_build else None
            if not session.top_k and (engine := load_auxiliary_engine({"top_k": shape}, build, session.exit_stack)):
                self._resources.pipelines.clear()  # their launchers do not run TopK
                session.enable_top_k(engine)

    def _get_layout(self, transform: LetterboxTransform, channels: int, rgb: bool) -> FrameLayout:
        return FrameLayout(transform, channels, rgb and channels == 3, self._input_shape[1:3], self._pad_value)

    def prepare_frames(
        self, transform: LetterboxTransform, channels: int, rgb: bool, retry: bool = False
    ) -> PipelineTuning | None:
        """`retry` also repeats a build or a check that failed before."""
        if len(self.images) > 1:
            return None
        layout = self._get_layout(transform, channels, rgb)
        tuning = read_tuning(layout)
        if tuning is None or (retry and tuning.error):
            try:
                clone = self.clone()  # another thread may be using these buffers
            except FlawlineError as error:  # such as too little memory for a second execution context
                log_fallback(layout, error)
                return PipelineTuning(layout.describe_frame(), error=error.cause)
            with clone, clone.lock_session() as session:
                tuning = build_pipeline(session, layout)
            self._read_tuning.cache_clear()
        return tuning

    def allocate_frame(self, shape: tuple[int, ...]) -> np.ndarray:
        with self._device.activate_context():
            frame = self._device.allocate_pinned(math.prod(shape)).reshape(shape)
        frame.fill(0)
        return frame

    def run_frame(
        self, frame: Any, rgb: bool, transform: LetterboxTransform, sample_indices: np.ndarray, min_score: float
    ) -> FrameOutputs | None:
        layout = self._get_layout(transform, 1 if frame.ndim == 2 else 3, rgb)
        tuning = self._read_tuning(layout)
        if tuning is None or tuning.error or len(sample_indices) > layout.max_sample_count:
            return None
        if tuning.is_host_faster and not (isinstance(frame, CudaFrame) or self._device.is_pinned(frame)):
            return None
        with self.lock_session() as session:
            pipelines = self._resources.pipelines
            if layout not in pipelines:
                pipelines[layout] = load_pipeline(session, layout, tuning)
            pipeline = pipelines[layout]
            return pipeline.run_frame(frame, sample_indices, min_score) if pipeline else None

    @classmethod
    def describe_environment(cls) -> str:
        return describe_environment()

    @classmethod
    def get_cache_key_values(cls) -> Mapping[str, object]:
        return BUILDER_SETTINGS

    def run(self) -> tuple[np.ndarray, np.ndarray]:
        with self.lock_session() as session:
            try:
                return session.run()
            except TopKMismatchError as error:
                session.disable_top_k()
                self._resources.pipelines.clear()  # their launchers download only TopK's outputs
                reject_auxiliary_engine({"top_k": session.engine.tensors["scores"].shape}, error.cause)
                _log_top_k_fallback(error)
                return session.run()

    def find_candidates(self, min_score: float) -> Sequence[tuple[np.ndarray, np.ndarray]]:
        with self.lock_session() as session:
            return session.find_candidates(min_score)

    def serialize(self) -> bytes:
        with self.lock_session() as session:
            return session.engine.serialize_plan()

    def close(self) -> None:
        self._finalizer()
        self.images, self.anomaly_outputs = np.empty_like(self.images), None  # releases the page-locked memory
