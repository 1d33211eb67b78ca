"""The Detector as a model of Triton's Python backend. A bundle's `triton-detector/.../model.py` imports it.

Tensors cross through DLPack. The backend's own numpy conversion is compiled for numpy 1: under numpy 2 it reads an item
size of 0, so inputs have zero strides and outputs have no bytes. DLPack has no strings, so text is sent as bytes.
"""

from __future__ import annotations

import json
import logging
from pathlib import Path
from typing import Any, Sequence

import numpy as np
import triton_python_backend_utils as triton  # type: ignore[import-not-found]  # exists only inside the server
import yaml

from flawline.core.detections import Detections
from flawline.core.errors import InspectionError
from flawline.runtime.detector import Detector

_VERDICT_CODES = {"pass": 1, "fail": 2, "error": 3}  # 0 is unused, so a zeroed buffer is never a pass


class TritonPythonModel:
    """Triton calls `initialize`, `execute` and `finalize` by these names."""

    def initialize(self, args: dict[str, str]) -> None:
        """Open the bundle that contains this model. Each of the config's `parameters` is a Detector keyword in YAML."""
        logging.basicConfig(format="flawline: %(message)s")  # this process runs only the model
        parameters = json.loads(args["model_config"]).get("parameters", {})
        options = {name: yaml.safe_load(value["string_value"]) for name, value in parameters.items() if name.islower()}
        options.setdefault("bundle", Path(args["model_repository"]).resolve().parents[1])
        self._detector = Detector(**options)
        detector = self._detector
        triton.Logger.log_info(f"flawline: bundle {detector.bundle_id} on {detector.backend} at {detector.precision}")

    def execute(self, requests: Sequence[Any]) -> list[Any]:
        frames = (np.from_dlpack(triton.get_input_tensor_by_name(request, "frame")) for request in requests)
        return [triton.InferenceResponse(self._inspect_frame(frame)) for frame in frames]

    def finalize(self) -> None:
        self._detector.close()

    def _inspect_frame(self, frame: np.ndarray) -> list[Any]:
        try:
            result = self._detector(frame)
        except InspectionError as error:
            return self._make_outputs(
                "error", [str(error)], Detections(np.empty((0, 4)), np.empty(0), np.empty(0, int))
            )
        return self._make_outputs(result.verdict, result.reasons, result, **result.describe_anomaly())

    def _make_outputs(self, verdict: str, reasons: Sequence[str], detections: Detections, **anomaly: Any) -> list[Any]:
        details = {
            "verdict": verdict,
            "reasons": reasons,
            "names": [self._detector.classes[class_id] for class_id in detections.class_ids.tolist()],
            "bundle_id": self._detector.bundle_id,
            **anomaly,
        }
        arrays: dict[str, np.ndarray] = {
            "verdict": np.array([_VERDICT_CODES[verdict]], np.int32),
            "boxes": detections.boxes.astype(np.float32, order="C"),
            "scores": detections.scores.astype(np.float32),
            "class_ids": detections.class_ids.astype(np.int32),
            "json": np.frombuffer(bytearray(json.dumps(details).encode()), np.uint8),
        }
        # The backend's DLPack check refuses the strides of an empty array, which has no bytes to lose.
        return [
            (triton.Tensor.from_dlpack if data.size else triton.Tensor)(name, data) for name, data in arrays.items()
        ]
