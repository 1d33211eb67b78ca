"""Building, checking, timing and loading the frame pipelines of one session."""

from __future__ import annotations

import logging
from contextlib import ExitStack, suppress
from functools import partial
from pathlib import Path
from time import perf_counter
from typing import Callable, Mapping, Optional

import msgspec
import numpy as np

from flawline.core.errors import FlawlineError
from flawline.core.files import write_atomic
from flawline.core.input_spec import InputSpec
from flawline.core.letterbox import Letterbox, get_pool_size
from flawline.core.schema import Record
from flawline.runtime.tensorrt.auxiliary_engines import load_auxiliary_engine, open_auxiliary_cache
from flawline.runtime.tensorrt.engine import Engine
from flawline.runtime.tensorrt.frame_pipeline import FramePipeline
from flawline.runtime.tensorrt.preprocess import FrameLayout, build_preprocess_plan
from flawline.runtime.tensorrt.session import InferenceSession

logger = logging.getLogger(__name__)

_TIMED_RUN_COUNT = 7
_TUNING_FILE = "tuning.json"


class PipelineTuning(Record, frozen=True):
    """Whole-frame times in ms for an ordinary array, measured when the engine was built. None is for "not usable"."""

    frame: str
    host_ms: Optional[float] = None  # with preprocessing on the host
    copied_ms: Optional[float] = None
    mapped_ms: Optional[float] = None
    error: Optional[str] = None  # why frames of this layout are preprocessed on the host

    @property
    def uses_mapped_memory(self) -> bool:
        return self.mapped_ms is not None and self.mapped_ms < (self.copied_ms or 0)

    @property
    def is_host_faster(self) -> bool:
        """Page-locked buffers and GPU frames use the pipeline regardless, since they need no copy on the host."""
        return (self.host_ms or 0) <= ((self.mapped_ms if self.uses_mapped_memory else self.copied_ms) or 0)


def _get_key_values(layout: FrameLayout) -> Mapping[str, object]:
    return {"preprocess": layout, "pool_size": get_pool_size(layout.transform), "samples": layout.max_sample_count}


def read_tuning(layout: FrameLayout) -> PipelineTuning | None:
    """Return None if `layout` has not been built, or if its engine is missing or corrupt."""
    cache = open_auxiliary_cache(_get_key_values(layout))
    tuning = _read_tuning_file(cache.directory / _TUNING_FILE)
    return tuning if tuning and (tuning.error or cache.read_newest_engine()) else None


def _read_tuning_file(path: Path) -> PipelineTuning | None:
    with suppress(OSError, msgspec.DecodeError):
        return msgspec.json.decode(path.read_bytes(), type=PipelineTuning)
    return None


def list_tunings() -> list[PipelineTuning]:
    """Return the tuning of every layout that has been built in this environment."""
    directory = open_auxiliary_cache({}).directory
    paths = sorted(directory.parents[1].glob(f"*/{directory.name}/{_TUNING_FILE}"))
    return sorted(filter(None, map(_read_tuning_file, paths)), key=lambda tuning: tuning.frame)


def measure_duration_ms(function: Callable[[], object]) -> float:
    durations = []
    for _ in range(_TIMED_RUN_COUNT):
        start_time = perf_counter()
        function()
        durations.append(perf_counter() - start_time)
    return 1000 * min(durations)


def _create_noise_frame(layout: FrameLayout) -> np.ndarray:
    """In noise, any shift, wrong filter or wrong channel order changes most pixels."""
    return np.random.default_rng(0).integers(0, 256, layout.frame_shape, np.uint8)


def _create_letterbox(layout: FrameLayout, buffer: np.ndarray) -> Letterbox:
    return Letterbox(InputSpec(layout.input_hw, layout.pad_value, 8), buffer)


def _create_checked_pipeline(
    session: InferenceSession, engine: Engine, layout: FrameLayout, mapped: bool, exit_stack: ExitStack
) -> FramePipeline:
    frame, expected = _create_noise_frame(layout), np.empty((*layout.input_hw, 3), np.uint8)
    _create_letterbox(layout, expected).draw_frame(frame, layout.rgb, layout.transform)
    pipeline = FramePipeline(session, engine, layout, mapped, exit_stack)
    pipeline.validate_against_host(frame, expected)
    return pipeline


def log_fallback(layout: FrameLayout, error: FlawlineError) -> None:
    """Logs the message only: a record that stored `error` would keep its traceback, and so the engines, alive."""
    logger.warning("%s frames are preprocessed on the host instead of the GPU. %s", layout.describe_frame(), str(error))


def build_pipeline(session: InferenceSession, layout: FrameLayout) -> PipelineTuning:
    """Build and cache the engine for `layout`, check it against the host, and time each way of transferring a frame.

    It overwrites `session.images`.
    """
    if get_pool_size(layout.transform) is None:
        return PipelineTuning(layout.describe_frame(), error="Its sides are not multiples of the pooling size")
    frame, sample_indices = _create_noise_frame(layout), np.zeros(1, np.intp)
    try:
        with ExitStack() as engine_stack:
            build_plan = partial(build_preprocess_plan, session.engine.library, layout)
            engine = load_auxiliary_engine(_get_key_values(layout), build_plan, engine_stack)
            assert engine is not None

            def time_pipeline(mapped: bool) -> float:
                with ExitStack() as exit_stack:
                    pipeline = _create_checked_pipeline(session, engine, layout, mapped, exit_stack)
                    return measure_duration_ms(lambda: pipeline.run_frame(frame, sample_indices, 1.0))

            copied_ms, mapped_ms = time_pipeline(False), None
            if not layout.is_identity:  # where the network itself would have to read host memory
                with suppress(FlawlineError):
                    mapped_ms = time_pipeline(True)
        letterbox = _create_letterbox(layout, session.images[0])
        host_ms = measure_duration_ms(
            lambda: (letterbox.draw_frame(frame, layout.rgb, layout.transform), session.find_candidates(1.0))
        )
        tuning = PipelineTuning(layout.describe_frame(), host_ms, copied_ms, mapped_ms)
    except FlawlineError as error:
        log_fallback(layout, error)
        tuning = PipelineTuning(layout.describe_frame(), error=error.cause)
    with suppress(OSError):  # an unwritable cache is reported for the network's engine
        write_atomic(
            open_auxiliary_cache(_get_key_values(layout)).directory / _TUNING_FILE, msgspec.json.encode(tuning)
        )
    return tuning


def load_pipeline(session: InferenceSession, layout: FrameLayout, tuning: PipelineTuning) -> FramePipeline | None:
    """Load the cached engine for `layout`, and check it against the host. It builds nothing."""
    try:
        with ExitStack() as exit_stack:
            if (engine := load_auxiliary_engine(_get_key_values(layout), None, exit_stack)) is None:
                return None
            pipeline = _create_checked_pipeline(session, engine, layout, tuning.uses_mapped_memory, exit_stack)
            session.exit_stack.enter_context(exit_stack.pop_all())
            return pipeline
    except FlawlineError as error:
        log_fallback(layout, error)
        return None
