"""The self-test report, as JSON records and as text."""

from __future__ import annotations

from pathlib import Path
from typing import Dict, List, Optional, Sequence, Tuple

import msgspec

from flawline.bundle.gate_schema import GateResult
from flawline.core.files import write_atomic
from flawline.runtime.benchmark.engine_profile import EngineProfile
from flawline.runtime.benchmark.worker import Timing
from flawline.runtime.diagnostics import DiagnosticResult
from flawline.runtime.tensorrt.frame_pipeline_cache import PipelineTuning


class AccuracySummary(msgspec.Struct):
    images: int
    map50: float
    map50_95: float
    recall: float


class FrameTiming(msgspec.Struct):
    frame_hw: Tuple[int, int]
    timing: Timing


class ModelReport(msgspec.Struct):
    """One engine. A step that failed or was skipped leaves its field empty."""

    name: str  # a precision, or "onnx" and a precision for the comparison graph
    build_s: Optional[float] = None  # with the gate; short if the engine was cached
    gate: Optional[GateResult] = None
    profile: Optional[EngineProfile] = None
    accuracy: Optional[AccuracySummary] = None
    frames: List[FrameTiming] = []
    errors: Dict[str, str] = {}  # by step
    warnings: List[str] = []  # such as a fallback from the GPU to the host

    @property
    def passed(self) -> bool:
        return not self.errors and (self.gate is None or self.gate.status == "pass")


class SelfTestReport(msgspec.Struct):
    bundle_id: str
    environment: str
    machine: List[DiagnosticResult]
    models: List[ModelReport]
    preprocessing: List[PipelineTuning] = []
    passed: bool = False  # every step of every model has run, and each gate passed

    def __repr__(self) -> str:
        return f"SelfTestReport(passed={self.passed}, models={[model.name for model in self.models]})"


def write_report(report: SelfTestReport, directory: Path) -> None:
    write_atomic(directory / "selftest.json", msgspec.json.format(msgspec.json.encode(report)))
    write_atomic(directory / "selftest.txt", format_report(report))


def format_report(report: SelfTestReport) -> str:
    engine_rows, accuracy_rows, frame_rows, notes = [], [], [], []
    for model in report.models:
        row: list[object] = [model.name, model.gate.status if model.gate else "-"]
        row.append("-" if model.build_s is None else f"{model.build_s:.0f}")
        if profile := model.profile:
            row += [f"{profile.plan_bytes / 1e6:.1f}", *msgspec.structs.astuple(profile.counts)]
            row.append(f"{profile.engine_ms:.3f}")
        engine_rows.append(row)
        if accuracy := model.accuracy:
            percentages = (f"{100 * value:.2f}" for value in (accuracy.map50, accuracy.map50_95, accuracy.recall))
            accuracy_rows.append([model.name, accuracy.images, *percentages])
        for frame in model.frames:
            timing, size = frame.timing, f"{frame.frame_hw[1]}x{frame.frame_hw[0]}"
            stages = (f"{stage.p50:.3f}" for stage in (timing.prepare, timing.network, timing.select, timing.frame))
            totals = f"{timing.frame.p99:.3f}", f"{timing.stream_fps:.0f}", f"{timing.memory_mb:.0f}"
            frame_rows.append(
                [
                    model.name,
                    size,
                    *stages,
                    _format_ms(timing.pinned_frame.p50 if timing.pinned_frame else None),
                    *totals,
                ]
            )
        notes += [f"{model.name}, gate: {failure}" for failure in (model.gate.faults if model.gate else ())]
        notes += [f"{model.name}, {step}: {message}" for step, message in model.errors.items()]
        notes += [f"{model.name}, warning: {message}" for message in model.warnings]
    tuning_rows = [
        [tuning.frame, *map(_format_ms, (tuning.host_ms, tuning.copied_ms, tuning.mapped_ms)), tuning.error or ""]
        for tuning in report.preprocessing
    ]
    engine_columns = [
        "engine",
        "gate",
        "build s",
        "plan MB",
        "layers",
        "reformats",
        "convolutions",
        "INT8",
        "engine ms",
    ]
    frame_columns = [
        "engine",
        "frame",
        "prepare",
        "network",
        "select",
        "whole",
        "whole, pinned",
        "whole p99",
        "stream fps",
        "MB",
    ]
    sections = [
        f"Bundle {report.bundle_id}, {report.environment}",
        "\n".join(f"{component.name}: {component.detail}" for component in report.machine),
        _format_table("Engines", engine_columns, engine_rows),
        _format_table("Accuracy, in percent", ["engine", "images", "mAP50", "mAP50-95", "recall"], accuracy_rows),
        _format_table("Frame times, median ms", frame_columns, frame_rows),
        _format_table(
            "Preprocessing, whole-frame ms", ["frame", "host", "GPU, copied", "GPU, mapped", ""], tuning_rows
        ),
        "\n".join(notes),
        "PASSED" if report.passed else "FAILED or incomplete",
    ]
    return "\n\n".join(filter(None, sections)) + "\n"


def _format_ms(value: float | None) -> str:
    return "-" if value is None else f"{value:.3f}"


def _format_table(title: str, columns: Sequence[str], rows: Sequence[Sequence[object]]) -> str:
    lines = [[*map(str, row), *["-"] * (len(columns) - len(row))] for row in (columns, *rows)]
    widths = [max(map(len, column)) for column in zip(*lines)]
    text = ["  ".join(cell.ljust(width) for cell, width in zip(line, widths)).rstrip() for line in lines]
    return "\n".join([title, *text]) if rows else ""
