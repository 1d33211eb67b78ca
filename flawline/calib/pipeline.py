"""`calibrate_bundle`, and the steps that it shares with QAT. It needs no torch."""

from __future__ import annotations

import logging
from typing import Callable

from flawline.bundle.bundle import Bundle
from flawline.bundle.manifest import Manifest
from flawline.bundle.metrics_schema import Comparison
from flawline.bundle.precision_policy import get_eligible_precisions, get_rejection_reason, has_passed_gate
from flawline.bundle.summary import BundleSummary, describe_gate_failure, summarize_bundle
from flawline.bundle.writer import BundleWriter, open_for_update, stage_copy
from flawline.calib.dataset import CalibrationDataset, ImageCollection
from flawline.calib.image_attributes import summarize_images
from flawline.calib.ptq import CalibrationConfig, run_ptq
from flawline.core.arguments import PathLike, validate_integer, validate_number
from flawline.core.errors import GateError
from flawline.data.validation import DatasetPaths, UnlabelledPolicy
from flawline.evaluation.finalize import measure_bundle, save_bundle
from flawline.runtime.backends.base import Backend
from flawline.runtime.backends.openvino import OpenVINOBackend

logger = logging.getLogger(__name__)

# Takes (writer, fp32, source, previous), and adds INT8 graphs and their record to the writer.
Quantizer = Callable[[BundleWriter, Backend, CalibrationDataset, Bundle], None]
_MAX_IMAGES = 1_000_000
_SAME_MAP_TOLERANCE = 1e-4  # FP32 rounding differs between CPUs


class _PreviousInt8KeptError(Exception):
    """Leaves `stage_copy` without replacing the bundle."""


def calibrate_bundle(
    bundle: PathLike,
    data: DatasetPaths,
    *,
    unlabelled: UnlabelledPolicy = None,
    images: int = 128,
    budget: float = 0.5,
    force: bool = False,
) -> BundleSummary:
    """Recompute a bundle's INT8 model by post-training quantization, from a dataset or a directory of images.

    `images` is the number of calibration images, and `budget` the points of mAP50-95 that INT8 may lose. A better INT8
    model that the bundle already has is kept, unless `force`. Raises GateError if the bundle then fails the parity
    gate, or if the new INT8 model is rejected where the previous one was accepted.
    """
    config = make_calibration_config(images, budget)

    def quantize_bundle(writer: BundleWriter, fp32: Backend, source: CalibrationDataset, previous: Bundle) -> None:
        run_ptq(writer, fp32, source, config, previous)

    return update_int8(bundle, data, quantize_bundle, force, unlabelled)


def make_calibration_config(images: int, budget: float) -> CalibrationConfig:
    """Validate the arguments, and convert `budget` from points to a fraction."""
    return CalibrationConfig(
        validate_integer("images", images, 1, _MAX_IMAGES), validate_number("budget", budget, 0, 100) / 100
    )


def update_int8(
    directory: PathLike,
    data: DatasetPaths,
    quantize_bundle: Quantizer,
    force: bool = False,
    unlabelled: UnlabelledPolicy = None,
) -> BundleSummary:
    """Run `quantize_bundle` on a locked copy of the bundle, gate and measure it, and save it unless it is worse."""
    with open_for_update(directory) as previous:
        manifest = previous.manifest
        collection = ImageCollection.load(data, manifest.classes, unlabelled)
        summaries = summarize_images(collection.paths, manifest.input)
        try:
            with OpenVINOBackend(previous, "fp32") as fp32, stage_copy(previous) as writer:
                source = CalibrationDataset.load(collection, summaries, manifest, fp32)
                quantize_bundle(writer, fp32, source, previous)
                measure_bundle(writer, ["int8"], source.validation)
                save_bundle(writer)
                if not force:
                    _validate_replacement(previous, writer)
        except _PreviousInt8KeptError:
            return summarize_bundle(previous)
        return summarize_bundle(Bundle(previous.directory, writer.manifest))


def _validate_replacement(previous: Bundle, candidate: Bundle) -> None:
    record = candidate.manifest.int8
    if record is None or record == previous.manifest.int8 or not has_passed_gate(previous.manifest):
        return
    if not has_passed_gate(candidate.manifest):
        cause = f"fails the gate ({describe_gate_failure(candidate.manifest)})"
    elif _get_acceptance(candidate.manifest) < _get_acceptance(previous.manifest):
        reason = get_rejection_reason(candidate.manifest, "int8", "openvino") or record.reason
        cause = f"is not accepted where the bundle's own is. {reason}"
    elif is_int8_better(previous.manifest, candidate.manifest):
        logger.warning(
            "%s is unchanged, since its INT8 model is more accurate than the new one. Add --force to replace it.",
            previous.directory,
        )
        raise _PreviousInt8KeptError
    else:
        return
    remedy = "To save it anyway, add --force."
    raise GateError(f"is unchanged, since the new INT8 model {cause}", remedy, previous.directory)


def is_int8_better(previous: Manifest, candidate: Manifest) -> bool:
    """Return whether the INT8 model of `previous` is known to be the better quantization of their common FP32 model."""
    if previous.int8 is None or candidate.int8 is None:
        return False
    if _get_acceptance(previous) != _get_acceptance(candidate):
        return _get_acceptance(previous) > _get_acceptance(candidate)
    first, second = previous.int8.comparison, candidate.int8.comparison
    if first is None or second is None or previous.int8.cpu is None:  # a format-1 model saturates on some CPUs
        return False
    return has_same_validation_data(first, second) and first.loss.value < second.loss.value


def has_same_validation_data(first: Comparison | None, second: Comparison | None) -> bool:
    """Return whether two comparisons with one FP32 model used the same labelled images, since it scored the same."""
    if first is None or second is None:
        return False
    return first.images == second.images and abs(first.map50_95[0] - second.map50_95[0]) < _SAME_MAP_TOLERANCE


def _get_acceptance(manifest: Manifest) -> tuple[bool, bool]:
    """Return whether INT8 is accepted for TensorRT, and whether it is for the CPU too. The first matters more."""
    is_eligible, cpu_result = "int8" in get_eligible_precisions(manifest), manifest.int8 and manifest.int8.cpu
    return is_eligible, bool(is_eligible and cpu_result and cpu_result.accepted)
