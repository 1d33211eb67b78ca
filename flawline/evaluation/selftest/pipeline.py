"""Running the self-test. Each step runs in a child process, so that a crash loses only that step."""

from __future__ import annotations

import logging
import tempfile
import time
from contextlib import contextmanager
from pathlib import Path
from typing import Iterator, Sequence

from flawline.bundle.bundle import Bundle
from flawline.bundle.gate_schema import GateResult
from flawline.bundle.names import PRECISIONS
from flawline.core.arguments import PathLike, validate_choice, validate_integer
from flawline.core.errors import FlawlineError, GateError
from flawline.core.files import write_atomic
from flawline.core.schema import Record
from flawline.data.loader import load_dataset
from flawline.evaluation.pipeline import evaluate_backend
from flawline.evaluation.selftest.report import AccuracySummary, FrameTiming, ModelReport, SelfTestReport, write_report
from flawline.runtime.backends.tensorrt import TensorRTBackend
from flawline.runtime.benchmark.engine_profile import EngineProfile, profile_engine
from flawline.runtime.benchmark.frames import generate_golden_frames, save_frames
from flawline.runtime.benchmark.pipeline import parse_benchmark_size
from flawline.runtime.benchmark.worker import BenchmarkTask, build_models, run_benchmark_process
from flawline.runtime.build import build_precision
from flawline.runtime.child_process import collect_warnings, run_in_child_process
from flawline.runtime.diagnostics import run_diagnostics
from flawline.runtime.tensorrt.builder import BuildTask, build_plan
from flawline.runtime.tensorrt.compat import load_tensorrt
from flawline.runtime.tensorrt.cuda_bindings import find_device
from flawline.runtime.tensorrt.frame_pipeline_cache import list_tunings
from flawline.runtime.verification import load_verified_backend

logger = logging.getLogger(__name__)


class _StepTask(Record, frozen=True):
    model_path: str  # a bundle, or the comparison graph
    precision: str
    layers_path: str  # where the engine inspector's JSON is written
    data: str = ""


def run_selftest(
    bundle: PathLike,
    *,
    data: PathLike | None = None,
    out: PathLike = "selftest",
    precision: str | None = None,
    size: Sequence[str] = (),
    tile: bool | None = None,
    frames: int = 200,
    onnx: PathLike | None = None,
) -> SelfTestReport:
    """Build, gate, profile, score and time each precision of `bundle` with TensorRT, and write the report to `out`.

    Frames have the camera's size, and each of `size`. `onnx` is another tool's static graph, profiled for comparison.
    Raises GateError, whose `result` is the report, if any step failed.
    """
    opened, directory = Bundle.open(bundle), Path(out)
    manifest, frame_count = opened.manifest, validate_integer("frames", frames, 1, 10**6)
    precisions = [validate_choice("precision", precision, PRECISIONS)] if precision else manifest.precisions
    sizes_hw = [None, *map(parse_benchmark_size, [size] if isinstance(size, str) else size)]
    environment = TensorRTBackend.describe_environment()
    if data is not None and not load_dataset(Path(data), manifest.classes).val:
        raise FlawlineError("has no labelled validation images", "Give a dataset that has some, or omit it.", data)
    if onnx is not None and not Path(onnx).is_file():
        raise FlawlineError("is not a file", "Give --onnx an ONNX graph with static shapes.", onnx)
    report = SelfTestReport(opened.id, environment, [item for item in run_diagnostics() if item.status == "ok"], [])
    write_report(report, directory)

    @contextmanager
    def record_step(model: ModelReport, step: str) -> Iterator[None]:
        logger.info("%s: %s", model.name, step)
        with collect_warnings() as warnings:
            try:
                yield
            except FlawlineError as error:
                model.errors[step] = str(error)
        model.warnings = list(dict.fromkeys([*model.warnings, *(message for _, _, message in warnings)]))
        report.preprocessing = list_tunings()
        write_report(report, directory)

    for name in precisions:
        report.models.append(model := ModelReport(name))
        task = _StepTask(str(opened.directory), name, str(directory / f"layers-{name}.json"), str(data or ""))
        with record_step(model, "build"):
            start_time = time.monotonic()
            model.gate = run_in_child_process(_build_engine, task)
            model.build_s = time.monotonic() - start_time
        if model.gate is None or not (model.gate.classes or model.gate.status == "unverified"):
            continue  # the engine did not build, or gives invalid outputs
        with record_step(model, "profile"):
            model.profile = run_in_child_process(_profile_bundle_engine, task)
        if data is not None:
            with record_step(model, "accuracy"):
                model.accuracy = run_in_child_process(_measure_accuracy, task)
        for size_hw in sizes_hw:
            with record_step(model, f"frames of {size_hw[1]}x{size_hw[0]}" if size_hw else "frames"):
                model.frames.append(_time_frames(opened, name, size_hw, tile, frame_count))
    # A strongly typed builder runs a graph only in the precision that it was exported in.
    for name in PRECISIONS[: 1 + load_tensorrt().is_weakly_typed] if onnx else ():
        report.models.append(model := ModelReport(f"onnx {name}"))
        with record_step(model, "profile"):
            task = _StepTask(str(onnx), name, str(directory / f"layers-onnx-{name}.json"))
            model.profile = run_in_child_process(_profile_onnx_engine, task)

    report.passed = all(model.passed for model in report.models)
    write_report(report, directory)
    if not report.passed:
        failure = GateError("failed the self-test", f"See {directory / 'selftest.txt'}.", opened.directory)
        failure.result = report
        raise failure
    return report


def _build_engine(task: _StepTask) -> GateResult:
    return build_precision(Bundle.open(task.model_path), validate_choice("precision", task.precision, PRECISIONS))


def _profile_plan(plan: bytes, task: _StepTask) -> EngineProfile:
    profile, layer_information = profile_engine(plan)
    write_atomic(Path(task.layers_path), layer_information)
    return profile


def _profile_bundle_engine(task: _StepTask) -> EngineProfile:
    with load_verified_backend(Bundle.open(task.model_path), TensorRTBackend, task.precision, force=True) as backend:
        plan = backend.serialize()
    return _profile_plan(plan, task)


def _profile_onnx_engine(task: _StepTask) -> EngineProfile:
    build_task = BuildTask(
        Path(task.model_path).read_bytes(), task.model_path, task.precision, constrain_decoding=False
    )
    with find_device().activate_context():
        plan = build_plan(load_tensorrt(), build_task)
    return _profile_plan(plan, task)


def _measure_accuracy(task: _StepTask) -> AccuracySummary:
    bundle = Bundle.open(task.model_path)
    dataset = load_dataset(Path(task.data), bundle.manifest.classes)
    with load_verified_backend(bundle, TensorRTBackend, task.precision, force=True) as backend:
        evaluation = evaluate_backend(bundle, backend, dataset, task.precision)
    return AccuracySummary(evaluation.images, evaluation.map50, evaluation.map50_95, evaluation.recall)


def _time_frames(
    bundle: Bundle, precision: str, size_hw: tuple[int, int] | None, tile: bool | None, frame_count: int
) -> FrameTiming:
    frames = generate_golden_frames(bundle, bundle.manifest.input.with_tile(tile), size_hw)
    with tempfile.TemporaryDirectory() as directory:
        frame_paths, frame_hw = save_frames(frames, Path(directory))
        task = BenchmarkTask(
            str(bundle.directory),
            "tensorrt",
            precision,
            tile,
            frame_paths,
            frame_count,
            force=True,
            frame_size=frame_hw[::-1],
        )
        run_in_child_process(build_models, task)
        return FrameTiming(frame_hw, run_benchmark_process(task))
