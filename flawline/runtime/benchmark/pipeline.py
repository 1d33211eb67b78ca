"""`flawline bench`: timing each backend and precision of a bundle on frames of the camera's size."""

from __future__ import annotations

import logging
import os
import tempfile
from contextlib import suppress
from pathlib import Path
from typing import Iterator, List, Optional, Tuple

from flawline.bundle.bundle import Bundle
from flawline.bundle.precision_policy import get_eligible_precisions, has_passed_gate
from flawline.core.arguments import PathLike, parse_size_hw
from flawline.core.errors import FlawlineError
from flawline.core.image_io import MAX_PIXELS
from flawline.core.schema import Record
from flawline.runtime.backend_selection import find_backend, load_backend
from flawline.runtime.backends import BACKENDS
from flawline.runtime.benchmark.frames import generate_golden_frames, read_source_frames, save_frames
from flawline.runtime.benchmark.worker import BenchmarkTask, Timing, build_models, run_benchmark_process
from flawline.runtime.diagnostics import DiagnosticResult, run_diagnostics

logger = logging.getLogger(__name__)

_MIN_SIDE, _MAX_SIDE = 4, 32768


class BenchmarkResult(Record, frozen=True):
    backend: str
    precision: str
    default: bool  # whether a Detector selects it with the same options
    timing: Optional[Timing]
    error: Optional[str]  # why there is no timing


class BenchmarkReport(Record, frozen=True, rename={"results": "routes"}):
    machine: List[DiagnosticResult]
    cores: Optional[int]
    frame_hw: Tuple[int, int]
    results: List[BenchmarkResult]
    max_ms: Optional[float]
    passed: bool  # the default backend and precision ran, with a whole-frame p99 within `max_ms`


def parse_benchmark_size(size: object) -> tuple[int, int]:
    height, width = parse_size_hw("--size", size, _MAX_SIDE)
    if min(height, width) < _MIN_SIDE or height * width > MAX_PIXELS:
        remedy = f"Give sides of at least {_MIN_SIDE} pixels, and at most {MAX_PIXELS // 10**6} megapixels."
        raise FlawlineError(f"--size cannot be {size!r}", remedy)
    return height, width


def run_benchmark(
    bundle_directory: PathLike,
    *,
    size: str | None = None,
    source: Path | None = None,
    tile: bool | None = None,
    frame_count: int = 200,
    max_ms: float | None = None,
    precision: str | None = None,
    backend: str | None = None,
) -> BenchmarkReport:
    if size and source:
        raise FlawlineError("The images of --source have their own size", "Omit --size.")
    size_hw, bundle = parse_benchmark_size(size) if size else None, Bundle.open(bundle_directory)
    spec = bundle.manifest.input.with_tile(tile)
    frames = read_source_frames(source) if source else generate_golden_frames(bundle, spec, size_hw)
    default_backend, default_precision = load_backend(bundle, backend, precision, allow_unverified=True)
    default_backend.close()
    results = []
    with tempfile.TemporaryDirectory() as directory:
        frame_paths, frame_hw = save_frames(frames, Path(directory))
        for backend_name in [backend] if backend else _list_usable_backends():
            for precision_name in [precision] if precision else get_eligible_precisions(bundle.manifest):
                logger.info("Timing %s on %s", precision_name, backend_name)
                task = BenchmarkTask(
                    str(bundle.directory),
                    backend_name,
                    precision_name,
                    tile,
                    frame_paths,
                    frame_count,
                    force=not has_passed_gate(bundle.manifest),
                    frame_size=None if source else frame_hw[::-1],
                )
                is_default = (backend_name, precision_name) == (default_backend.name, default_precision)
                results.append(_run_task(bundle, task, is_default))
    timing = next(result.timing for result in results if result.default)
    passed = timing is not None and (max_ms is None or timing.frame.p99 <= max_ms)
    machine = [result for result in run_diagnostics() if result.status == "ok"]
    return BenchmarkReport(machine, os.cpu_count(), frame_hw, results, max_ms, passed)


def _run_task(bundle: Bundle, task: BenchmarkTask, is_default: bool) -> BenchmarkResult:
    try:
        load_backend(bundle, task.backend, task.precision, allow_unverified=True)[0].close()  # not forced
        build_models(task)
        return BenchmarkResult(task.backend, task.precision, is_default, run_benchmark_process(task), None)
    except FlawlineError as error:
        return BenchmarkResult(task.backend, task.precision, is_default, None, str(error))


def _list_usable_backends() -> Iterator[str]:
    for name in BACKENDS:
        with suppress(FlawlineError):
            yield find_backend(name).name
