"""Imports of libraries with their telemetry disabled. The user's own settings are not changed."""

from __future__ import annotations

import os
import sys
from importlib import import_module
from typing import Any


def import_onnxruntime() -> Any:
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")  # read when its native library starts
    return import_module("onnxruntime")


def import_huggingface_hub() -> Any:
    os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")  # read when it is imported
    return import_module("huggingface_hub")


def import_mlflow() -> Any:
    os.environ.setdefault("MLFLOW_DISABLE_TELEMETRY", "true")  # read when it is imported
    return import_module("mlflow")


def import_openvino() -> Any:
    """OpenVINO without its optional model converter, which sends a telemetry event on import."""
    converter = "openvino.tools.ovc"
    if "openvino" not in sys.modules:
        sys.modules[converter] = None  # type: ignore[assignment]  # makes its import fail
        try:
            import_module("openvino")
        finally:
            del sys.modules[converter]
    return import_module("openvino")
