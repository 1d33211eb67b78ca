"""From labelled defect images to a verified detector."""

from __future__ import annotations

from importlib import import_module
from typing import TYPE_CHECKING, Any

from flawline.core.errors import FlawlineError, GateError, InspectionError

if TYPE_CHECKING:
    from flawline.calib.pipeline import calibrate_bundle
    from flawline.core.detections import Detections
    from flawline.data.check import check_dataset
    from flawline.evaluation.pipeline import evaluate_bundle
    from flawline.evaluation.verify import verify_bundle
    from flawline.export.pipeline import export_model
    from flawline.runtime.build import build_engines
    from flawline.runtime.detector import Detector
    from flawline.runtime.result import Result, StreamResult
    from flawline.station.service import serve_station
    from flawline.train.pipeline import train_model
    from flawline.workflows.shrink.search import shrink_model

__version__ = "0.2.0"
__all__ = [
    "Detections",
    "Detector",
    "FlawlineError",
    "GateError",
    "InspectionError",
    "Result",
    "StreamResult",
    "build_engines",
    "calibrate_bundle",
    "check_dataset",
    "evaluate_bundle",
    "export_model",
    "serve_station",
    "shrink_model",
    "train_model",
    "verify_bundle",
]

# Imported on first use, so that `flawline --help` needs no numpy, and the runtime no torch.
_LAZY_EXPORTS = {
    "Detections": "core.detections",
    "Detector": "runtime.detector",
    "Result": "runtime.result",
    "StreamResult": "runtime.result",
    "build_engines": "runtime.build",
    "calibrate_bundle": "calib.pipeline",
    "check_dataset": "data.check",
    "evaluate_bundle": "evaluation.pipeline",
    "export_model": "export.pipeline",
    "serve_station": "station.service",
    "shrink_model": "workflows.shrink.search",
    "train_model": "train.pipeline",
    "verify_bundle": "evaluation.verify",
}


def __getattr__(name: str) -> Any:
    if name not in _LAZY_EXPORTS:
        raise AttributeError(f"module 'flawline' has no attribute {name!r}")
    return getattr(import_module(f"flawline.{_LAZY_EXPORTS[name]}"), name)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
