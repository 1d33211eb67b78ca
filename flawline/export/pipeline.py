"""`export_model`: from a checkpoint to a verified bundle."""

from __future__ import annotations

import logging
from datetime import datetime, timezone
from pathlib import Path
from typing import Iterable

import onnx
from msgspec.structs import replace

from flawline import __version__
from flawline.bundle.anomaly_schema import MIN_GOOD_PARTS
from flawline.bundle.bundle import Bundle
from flawline.bundle.manifest import Manifest, Provenance
from flawline.bundle.names import FP16_GRAPH, FP32_GRAPH
from flawline.bundle.staging import lock_bundle
from flawline.bundle.summary import BundleSummary, summarize_bundle
from flawline.bundle.writer import BundleWriter, stage_bundle
from flawline.calib.anomaly_head import add_float_heads
from flawline.calib.anomaly_images import AnomalyImages, split_images
from flawline.calib.dataset import CalibrationDataset, ImageCollection
from flawline.calib.image_attributes import ImageSummary, summarize_images
from flawline.calib.pipeline import make_calibration_config
from flawline.calib.ptq import CalibrationConfig, run_ptq
from flawline.core.arguments import PathLike, parse_fraction, parse_size_hw, validate_choice, validate_integer
from flawline.core.files import make_printable, sha256_file
from flawline.core.input_spec import MAX_SIDE, round_up_to_stride
from flawline.core.postprocess import DEFAULT_CONF, Thresholds
from flawline.core.rules_file import apply_rules_file
from flawline.data.validation import DatasetPaths, UnlabelledPolicy
from flawline.evaluation.finalize import measure_bundle, save_bundle
from flawline.evaluation.validation_set import ValidationSet
from flawline.export.deepstream import validate_deepstream_support
from flawline.export.drift_reference import add_drift_reference
from flawline.export.golden_outputs import record_golden_outputs
from flawline.export.golden_selection import select_golden_images
from flawline.export.input_statistics import add_input_statistics, record_defect_side, resolve_input_spec
from flawline.export.onnx_export import export_onnx
from flawline.export.replacement import PreviousBundle
from flawline.export.servers import SERVERS, Server, add_server_files, find_server
from flawline.graph.batch_size import set_batch_size
from flawline.graph.fp16 import convert_to_fp16
from flawline.model.checkpoint import Checkpoint, load_checkpoint
from flawline.quality.threshold_selection import parse_no_defect_classes
from flawline.runtime.backends.openvino import OpenVINOBackend

logger = logging.getLogger(__name__)

_MAX_BATCH = 64


def export_model(
    weights: PathLike,
    out: PathLike = "bundle",
    *,
    data: DatasetPaths | None = None,
    unlabelled: UnlabelledPolicy = None,
    imgsz: int | str | tuple[int, int] | None = None,
    conf: float | str | None = None,
    iou: float | str | None = None,
    no_defect: str | Iterable[str] = (),
    rules: PathLike | None = None,
    int8: bool = True,
    anomaly: bool = True,
    images: int = 128,
    budget: float = 0.5,
    tile: bool | None = None,
    stretch: bool = False,
    frame_size: int | str | tuple[int, int] | None = None,
    batch: int = 1,
    server: Server | None = None,
    force: bool = False,
) -> BundleSummary:
    """Export a flawline or Ultralytics checkpoint to the bundle directory `out`, which is replaced atomically.

    The keywords are the options of `flawline export`; `server` is `--for`. Sizes are "WxH" or (width, height), and
    `budget` is in points of mAP50-95. Without `data` the bundle is unverified, and a Detector refuses it.

    Raises GateError if the gate fails, if the model detects no defect in `data`, or if `out` holds a better bundle.
    """
    weights, out = Path(weights), Path(out)
    for name, flag in {"int8": int8, "anomaly": anomaly, "force": force}.items():
        validate_choice(name, flag, (True, False))
    validate_choice("server", server, (*SERVERS, None))
    if server is None and (server := find_server(out)):
        logger.info("%s has files for %s, so this export updates them (--for %s).", out, server, server)
    batch = validate_integer("batch", batch, 1, _MAX_BATCH)
    calibration = make_calibration_config(images, budget)
    frame_hw = None if frame_size is None else parse_size_hw("frame_size", frame_size)

    checkpoint = load_checkpoint(weights)
    if imgsz is not None:
        height, width = map(round_up_to_stride, parse_size_hw("imgsz", imgsz, MAX_SIDE))
        checkpoint.spec = replace(checkpoint.spec, size_hw=(height, width))
    thresholds = _make_thresholds(checkpoint, conf, iou, no_defect, rules)
    collection = None if data is None else ImageCollection.load(data, checkpoint.classes, unlabelled)
    sizes_hw = collection.read_sizes() if collection else {}
    checkpoint.spec = resolve_input_spec(checkpoint.spec, sizes_hw, tile, stretch, frame_hw)
    if collection and (dataset := collection.dataset):
        checkpoint.spec = record_defect_side(checkpoint.spec, [*dataset.train, *dataset.val])
    manifest = Manifest.create_initial(checkpoint.classes, checkpoint.spec, thresholds)
    if server == "deepstream":
        validate_deepstream_support(manifest)

    with lock_bundle(out):
        previous = PreviousBundle.load(out)
        if data is None and not force:
            previous.validate_export_without_data()
        with stage_bundle(out, replace(manifest, provenance=_make_provenance(weights))) as writer:
            graph = _add_float_graphs(writer, checkpoint)
            is_same_model = previous.has_same_model(manifest.classes, graph)
            if conf is None:
                previous.copy_thresholds(writer, exactly=is_same_model and not (iou or no_defect or rules))
            summaries = _add_image_statistics(writer, collection)
            if collection:
                add_float_heads(writer, graph, _select_anomaly_images(writer, collection, summaries, anomaly))
            ptq_config = calibration if int8 else None
            validation = _add_data(writer, checkpoint, collection, summaries, ptq_config, previous.bundle)
            if is_same_model and not force and previous.copy_better_int8(writer) and validation:
                validation.discard_predictions("int8")
            _set_batch_size(writer, batch)
            previous.copy_claim(writer)
            if server:
                add_server_files(writer, server)
            if server == "deepstream" and writer.manifest.anomaly and writer.manifest.anomaly.scorer:
                logger.warning("DeepStream's graph has no anomaly head, so there unknown defects are not covered.")
            measure_bundle(writer, writer.manifest.precisions, validation, is_export=True)
            add_drift_reference(writer, summaries, validation)
            save_bundle(writer)
            if not force:
                previous.validate_replacement(writer.manifest)
    if data is None:
        logger.warning(
            "%s is unverified, since no --data was given, and it is refused unless forced. Export again with --data: "
            "any directory of images that show some defects will do, with or without labels.",
            out,
        )
    return summarize_bundle(Bundle(out, writer.manifest), require_verified=data is not None)


def _make_thresholds(
    checkpoint: Checkpoint,
    conf: float | str | None,
    iou: float | str | None,
    no_defect: str | Iterable[str],
    rules: PathLike | None,
) -> Thresholds:
    classes = checkpoint.classes
    thresholds = Thresholds(
        conf=[DEFAULT_CONF if conf is None else parse_fraction("conf", conf)] * len(classes),
        iou=checkpoint.nms_iou if iou is None else parse_fraction("iou", iou),
        benign=parse_no_defect_classes(no_defect, classes),
    )
    return thresholds if rules is None else apply_rules_file(rules, classes, thresholds)


def _make_provenance(weights: Path) -> Provenance:
    exported_at = datetime.now(timezone.utc).isoformat(timespec="seconds")
    return Provenance(make_printable(weights.name), sha256_file(weights), exported_at, __version__)


def _add_float_graphs(writer: BundleWriter, checkpoint: Checkpoint) -> onnx.ModelProto:
    """Write the FP32 and FP16 graphs and the checkpoint's training hashes, and return the FP32 graph."""
    logger.info("Exporting the ONNX graph")
    graph = export_onnx(checkpoint)
    writer.add_file(FP32_GRAPH, graph.SerializeToString())
    writer.add_file(FP16_GRAPH, convert_to_fp16(graph).SerializeToString())
    writer.add_training_hashes(checkpoint.training_image_hashes)
    return graph


def _add_image_statistics(writer: BundleWriter, collection: ImageCollection | None) -> dict[Path, ImageSummary]:
    if collection is None:
        return {}
    summaries = summarize_images(collection.paths, writer.manifest.input, with_statistics=True)
    add_input_statistics(writer, {path: image.statistics for path, image in summaries.items() if image.statistics})
    return summaries


def _select_anomaly_images(
    writer: BundleWriter, collection: ImageCollection, summaries: dict[Path, ImageSummary], is_enabled: bool
) -> AnomalyImages | str:
    """Return the images for the anomaly head, or why it has none."""
    if not is_enabled:
        return "It was exported with --no-anomaly."
    if collection.dataset is None:
        return f"The anomaly head needs a labelled dataset with at least {MIN_GOOD_PARTS} good parts."
    return split_images(collection.dataset, summaries, writer.read_training_hashes(), writer.manifest.thresholds.benign)


def _add_data(
    writer: BundleWriter,
    checkpoint: Checkpoint,
    collection: ImageCollection | None,
    summaries: dict[Path, ImageSummary],
    calibration: CalibrationConfig | None,
    previous: Bundle | None,
) -> ValidationSet | None:
    """Add the golden outputs and INT8."""
    if collection is None:
        record_golden_outputs(writer, checkpoint, [])
        return None
    with OpenVINOBackend(writer, "fp32") as fp32:
        source = CalibrationDataset.load(collection, summaries, writer.manifest, fp32)
        if (
            source.dataset and not checkpoint.training_image_hashes
        ):  # an imported model: assume that it trained on this split
            writer.add_training_hashes(set().union(*(image.image_hashes for image in source.candidates)))
        golden_paths = select_golden_images(writer, source, fp32)
        record_golden_outputs(writer, checkpoint, [summaries[path] for path in golden_paths])
        if calibration and not source.candidates:
            logger.warning("%s has no train split to calibrate with, so the bundle has no INT8.", collection.root)
        elif calibration and writer.manifest.verified:
            run_ptq(writer, fp32, source, calibration, previous)
    return source.validation


def _set_batch_size(writer: BundleWriter, batch: int) -> None:
    """This runs after calibration, which needs batch size 1 to run at full speed."""
    for name in [name for name in writer.manifest.files if name.endswith(".onnx")]:
        writer.add_file(name, set_batch_size(onnx.load(writer.get_path(name)), batch).SerializeToString())
    writer.update_manifest(batch=batch)
