"""Recording the data's statistics that a stream's drift monitor compares with."""

from __future__ import annotations

from pathlib import Path
from typing import Mapping

from flawline.bundle.precision_policy import get_default_precision
from flawline.bundle.writer import BundleWriter
from flawline.calib.anomaly_images import select_evenly
from flawline.calib.image_attributes import ImageSummary
from flawline.core.drift import MIN_REFERENCE_FRAMES, DriftReference, Observation
from flawline.core.postprocess import DEFAULT_CONF
from flawline.core.tiling import compute_tile_grid
from flawline.evaluation.validation_set import ValidationSet
from flawline.runtime.backend_selection import find_backend
from flawline.runtime.batch_inference import inspect_images
from flawline.runtime.verification import load_verified_backend

_FRAME_COUNT = 500
_MAX_ADDED_PIXELS = 16_000_000  # of the network inputs that are run only for the reference


def add_drift_reference(
    bundle: BundleWriter, summaries: Mapping[Path, ImageSummary], validation: ValidationSet | None
) -> None:
    """Use the outputs that `validation` already has, and add other images up to a limit. Call it after the gate."""
    manifest, precision = bundle.manifest, get_default_precision(bundle.manifest)
    if manifest.anomaly is None or precision is None:
        return
    outputs = validation.get_outputs() if validation else {}
    other_paths = [path for path in summaries if path not in outputs]
    if other_paths and len(outputs) < _FRAME_COUNT:
        grid = compute_tile_grid(summaries[other_paths[0]].size_hw, manifest.input)
        max_count = _MAX_ADDED_PIXELS // (len(grid.windows) * grid.input_hw[0] * grid.input_hw[1])
        paths = select_evenly(other_paths, min(_FRAME_COUNT - len(outputs), max_count))
        with load_verified_backend(bundle, find_backend(), precision, force=True) as backend:
            inspections = inspect_images(
                bundle, backend, precision, DEFAULT_CONF, paths, "Recording the drift reference"
            )
            outputs.update((item.path, item.output) for item in inspections if item.output)
    if len(outputs) < MIN_REFERENCE_FRAMES:
        return
    reject_rate = 1.0
    if evaluation := manifest.accuracy.get(precision):
        escape, false_reject = evaluation.escape, evaluation.false_reject
        reject_rate = (escape.parts - escape.count + false_reject.count) / max(escape.parts + false_reject.parts, 1)
    observations = [Observation.from_output(outputs[path], manifest.anomaly.feature_count) for path in sorted(outputs)]
    bundle.update_manifest(drift=DriftReference.from_observations(observations, reject_rate))
