"""Post-training quantization of a bundle: selecting images, adding the INT8 graphs and recording their checks."""

from __future__ import annotations

import logging
from dataclasses import dataclass
from typing import NamedTuple

import msgspec
import onnx

from flawline import __version__
from flawline.bundle.bundle import Bundle
from flawline.bundle.int8_schema import Coverage, GuardResult, Int8Record, QuantizationMethod
from flawline.bundle.names import FP32_GRAPH, SIMULATED_BACKEND
from flawline.bundle.writer import BundleWriter
from flawline.calib.accuracy_guard import AccuracyGuard
from flawline.calib.anomaly_head import add_int8_heads
from flawline.calib.dataset import CalibrationDataset
from flawline.calib.image_selection import select_images
from flawline.calib.mixed_precision import LatencyCostModel
from flawline.calib.quantizer import quantize_model
from flawline.core.errors import FlawlineError
from flawline.core.files import sha256_text
from flawline.graph.batch_size import set_batch_size
from flawline.graph.qdq import build_int8_graphs
from flawline.graph.qdq_placement import plan_qdq_placement
from flawline.graph.quantization import Int8Model
from flawline.parity.gate import run_gate
from flawline.parity.golden import GoldenSet
from flawline.runtime.backends.base import Backend
from flawline.runtime.backends.onnxruntime import SimulatedInt8Backend
from flawline.runtime.backends.openvino import OpenVINOBackend

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class CalibrationConfig:
    images: int = 128
    budget: float = 0.005  # of mAP50-95


class QuantizationMetadata(NamedTuple):
    """How a quantized model was made."""

    key: str
    method: QuantizationMethod
    coverage: Coverage
    budget: float
    image_hashes: set[str]  # of the images that it was fitted to


def run_ptq(
    bundle: BundleWriter, fp32: Backend, source: CalibrationDataset, config: CalibrationConfig, previous: Bundle | None
) -> None:
    """Add INT8 to a staged bundle. The graphs of `previous` are reused if they were made from the same inputs."""
    manifest = bundle.manifest
    candidates = source.exclude_holdout_images(manifest, GoldenSet.load(bundle).image_hashes)
    selected, coverage = select_images(candidates, config.images, manifest.classes, labelled=source.dataset is not None)
    image_hashes = set().union(*(image.image_hashes for image in selected))
    settings_key = manifest.compute_settings_key("fp32", manifest.thresholds)
    key = sha256_text(
        settings_key, source.compute_key(), sorted(image_hashes), config.images, config.budget, __version__
    )
    if previous and previous.manifest.int8 and previous.manifest.int8.key == key:
        logger.info("Weights, images and settings are unchanged, so the INT8 calibration is kept.")
        for name, _ in previous.manifest.get_file_hashes("int8"):
            bundle.add_file(name, previous.read_file(name))
        add_int8_heads(bundle)
        bundle.add_training_hashes(image_hashes)
        gate = [result for result in bundle.manifest.gate if result.backend != SIMULATED_BACKEND]
        gate += [result for result in previous.manifest.gate if result.backend == SIMULATED_BACKEND]
        bundle.update_manifest(int8=previous.manifest.int8, gate=gate)
        return

    logger.info("Calibrating with %d of %d images.", coverage.images, coverage.available)
    if missing_classes := [name for name, (selected_count, _) in coverage.classes.items() if not selected_count]:
        logger.warning(
            "No calibration image shows %s, so the INT8 scales may clip such defects. Add images of every class.",
            ", ".join(missing_classes),
        )
    model = load_fp32_model(bundle)
    int8_model = quantize_model(model, fp32, manifest.input, [image.path for image in selected], config.budget)
    metadata = QuantizationMetadata(key, "calibration", coverage, config.budget, image_hashes)
    add_int8_graphs(bundle, model, fp32, int8_model, source, metadata)


def load_fp32_model(bundle: Bundle) -> onnx.ModelProto:
    """Return the bundle's FP32 graph with batch size 1."""
    return set_batch_size(onnx.load_from_string(bundle.read_file(FP32_GRAPH)), 1)


def add_int8_graphs(
    bundle: BundleWriter,
    model: onnx.ModelProto,
    fp32: Backend,
    int8_model: Int8Model,
    source: CalibrationDataset,
    metadata: QuantizationMetadata,
) -> None:
    """Write the INT8 graphs, run the accuracy guard on both, and gate TensorRT's arithmetic.

    The manifest loses what was measured on an earlier INT8 model.
    """
    for name, graph in build_int8_graphs(model, int8_model).items():
        bundle.add_file(name, set_batch_size(graph, bundle.manifest.batch).SerializeToString())
    add_int8_heads(bundle)
    bundle.add_training_hashes(metadata.image_hashes)
    guard = AccuracyGuard(bundle, fp32, source, metadata.image_hashes, metadata.budget, metadata.method)
    with SimulatedInt8Backend(bundle) as simulated:
        tensorrt_result = guard.check_backend(simulated)
        gate_result = run_gate(bundle, simulated.infer, "int8", simulated.name, simulated.get_anomaly_output)
    float_layers = [x for x in plan_qdq_placement(model.graph).layers if x not in int8_model.tensorrt.placement.layers]
    record = Int8Record(
        **msgspec.structs.asdict(tensorrt_result),
        key=metadata.key,
        method=metadata.method,
        coverage=metadata.coverage,
        float_layers=float_layers,
        int8_mac_fraction=LatencyCostModel(model).get_int8_mac_fraction(float_layers),
        budget=metadata.budget,
        cpu=_make_rejection("The CPU graph has not been checked."),  # None would mark it as one with 8-bit weights
    )
    bundle.update_manifest(
        int8=record,
        gate=[*(result for result in bundle.manifest.gate if result.precision != "int8"), gate_result],
        accuracy={precision: x for precision, x in bundle.manifest.accuracy.items() if precision != "int8"},
    )
    try:
        with OpenVINOBackend(bundle, "int8") as cpu:
            cpu_result = guard.check_backend(cpu)
    except FlawlineError as error:
        cpu_result = _make_rejection(f"On the CPU, INT8 did not run, so FP16 is the default on CPUs. {error}")
    bundle.update_manifest(int8=msgspec.structs.replace(record, cpu=cpu_result))


def _make_rejection(reason: str) -> GuardResult:
    return GuardResult(changed=1.0, comparison=None, is_conclusive=True, accepted=False, reason=reason)
