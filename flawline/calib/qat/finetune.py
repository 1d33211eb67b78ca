"""Quantization-aware training: a short fine-tune of a bundle's INT8 graphs against its own FP32 model."""

from __future__ import annotations

import logging
from functools import partial
from typing import Sequence

import numpy as np
import onnx
import torch
from torch import Tensor

from flawline.bundle.bundle import Bundle
from flawline.bundle.names import INT8_CPU_GRAPH, INT8_GRAPH
from flawline.bundle.summary import BundleSummary
from flawline.bundle.writer import BundleWriter
from flawline.calib.dataset import CalibrationDataset
from flawline.calib.image_selection import select_images
from flawline.calib.pipeline import update_int8
from flawline.calib.ptq import CalibrationConfig, QuantizationMetadata, add_int8_graphs, load_fp32_model
from flawline.calib.qat.fake_quant import FakeQuantModel
from flawline.calib.quantizer import get_crop_size, quantize_model
from flawline.calib.samples import CalibrationSample, crop_sample, read_network_inputs
from flawline.core.arguments import PathLike, validate_integer, validate_number
from flawline.core.errors import FlawlineError
from flawline.core.files import sha256_text
from flawline.core.progress import track_progress
from flawline.data.validation import DatasetPaths, UnlabelledPolicy
from flawline.graph.qdq import read_quantization_params
from flawline.graph.quantization import CPU_SCHEME, TENSORRT_SCHEME, Int8Model, QuantizationParams
from flawline.parity.golden import GoldenSet
from flawline.runtime.backends.base import Backend

logger = logging.getLogger(__name__)

_MAX_STEPS = 10_000_000
_BATCH_SIZE = 8
_MAX_BATCH_PIXELS = _BATCH_SIZE * 256 * 256  # reduces the batch size of a model that needs whole images
_MAX_CACHED_PIXELS = 512 * 640 * 640  # of the images cached in memory
_CHECK_BATCH_COUNT = 8  # batches on which the result is compared with the initial parameters
_WEIGHT_LR = 0.02  # in quantization steps
_BIAS_LR = 3e-4
_LOG_SCALE_LR = 3e-2


def run_qat(
    bundle: PathLike,
    data: DatasetPaths,
    *,
    unlabelled: UnlabelledPolicy = None,
    steps: int = 300,
    budget: float | None = None,
    force: bool = False,
) -> BundleSummary:
    """Fine-tune a bundle's INT8 graphs for `steps` batches, then run the accuracy guard and the gate.

    `budget` is in points of mAP50-95, and defaults to the bundle's. A worse result is saved only with `force`.
    """
    steps = validate_integer("steps", steps, 1, _MAX_STEPS)
    budget = None if budget is None else validate_number("budget", budget, 0, 100) / 100
    return update_int8(bundle, data, partial(_fine_tune_bundle, steps=steps, budget=budget), force, unlabelled)


def _fine_tune_bundle(
    bundle: BundleWriter, fp32: Backend, source: CalibrationDataset, previous: Bundle, steps: int, budget: float | None
) -> None:
    manifest, record = previous.manifest, previous.manifest.int8
    if record is None:
        remedy = f"Run `flawline calibrate {previous.directory} {source.path}` first."
        raise FlawlineError("has no INT8 model to fine-tune", remedy, previous.directory)
    budget = record.budget if budget is None else budget
    candidates = source.exclude_holdout_images(manifest, GoldenSet.load(previous).image_hashes)
    image_count = min(_MAX_CACHED_PIXELS // int(np.prod(manifest.input.size_hw)), steps * _BATCH_SIZE)
    if source.validation is None:  # the accuracy guard needs a holdout from the same images
        image_count = min(image_count, -(-len(candidates) * 2 // 3))
    selected, coverage = select_images(candidates, image_count, manifest.classes, labelled=source.dataset is not None)
    paths = [image.path for image in selected]

    model = load_fp32_model(previous)
    tensorrt_graph, cpu_graph = (onnx.load_from_string(previous.read_file(x)) for x in (INT8_GRAPH, INT8_CPU_GRAPH))
    initial = Int8Model(
        read_quantization_params(model, tensorrt_graph, TENSORRT_SCHEME, record.float_layers),
        read_quantization_params(model, cpu_graph, CPU_SCHEME)
        if record.cpu  # format 1 has no graph in this scheme
        else quantize_model(model, fp32, manifest.input, paths[: CalibrationConfig.images], budget).cpu,
    )
    images = read_network_inputs(fp32, manifest.input, paths, "Running FP32 on the training images")
    samples = [CalibrationSample.from_outputs(image, *fp32.infer(image)) for image in images]
    tuned = fine_tune_params(model, initial, samples, steps)
    if all(params is None for params in tuned):
        logger.warning("Fine-tuning did not reduce the output error, so the INT8 model is unchanged.")
        return
    int8_model = Int8Model(*(params or initial_params for params, initial_params in zip(tuned, initial)))
    image_hashes = set().union(*(image.image_hashes for image in selected))
    metadata = QuantizationMetadata(
        sha256_text(record.key, source.compute_key(), steps), "qat", coverage, budget, image_hashes
    )
    add_int8_graphs(bundle, model, fp32, int8_model, source, metadata)


def fine_tune_params(
    model: onnx.ModelProto, initial: Sequence[QuantizationParams], samples: Sequence[CalibrationSample], steps: int
) -> list[QuantizationParams | None]:
    """Learn the weights, biases and activation scales of each of `initial`. None means no lower output error."""
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    teacher, students = FakeQuantModel(model).to(device), [FakeQuantModel(model, x).to(device) for x in initial]
    layers = [layer for student in students for layer in student.convolutions.values()]
    optimizer = torch.optim.Adam(
        [
            {"params": [layer.scaled_weight for layer in layers], "lr": _WEIGHT_LR},
            {"params": [layer.bias for layer in layers], "lr": _BIAS_LR},
            {"params": [student.log_scales for student in students], "lr": _LOG_SCALE_LR},
        ]
    )
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, steps)
    rng, crop_size = np.random.default_rng(0), get_crop_size(model)
    batch_size = int(np.clip(_MAX_BATCH_PIXELS // np.prod(crop_size), 2, _BATCH_SIZE))

    @torch.no_grad()
    def sample_batch() -> tuple[Tensor, tuple[Tensor, Tensor]]:
        crops = [crop_sample(samples[index], crop_size, rng) for index in rng.integers(len(samples), size=batch_size)]
        images = torch.from_numpy(np.stack([crop.image for crop in crops])).to(device)
        return images, teacher(images)

    @torch.no_grad()
    def measure_error(student: FakeQuantModel) -> float:
        return float(np.mean([_compute_output_error(student(x), targets).item() for x, targets in check_batches]))

    check_batches = [sample_batch() for _ in range(_CHECK_BATCH_COUNT)]
    initial_errors = [measure_error(student) for student in students]
    for _ in track_progress(range(steps), "Fine-tuning INT8"):
        images, targets = sample_batch()
        optimizer.zero_grad()
        for student in students:
            _compute_output_error(student(images), targets).backward()
        optimizer.step()
        schedule.step()
    results = []
    for params, student, initial_error in zip(initial, students, initial_errors):
        error = measure_error(student)
        logger.info(
            "The output error of the %s graph went from %.3g to %.3g.", params.scheme.name, initial_error, error
        )
        results.append(student.export_params() if error < initial_error else None)
    return results


def _compute_output_error(outputs: tuple[Tensor, Tensor], targets: tuple[Tensor, Tensor]) -> Tensor:
    """Return the squared error of all scores and of the score-weighted relative box sides, per unit of target score."""
    (boxes, scores), (target_boxes, target_scores) = outputs, targets
    max_scores = target_scores.amax(-1, keepdim=True)
    sizes = (target_boxes[..., 2:] - target_boxes[..., :2]).clamp(min=1).repeat(1, 1, 2)
    total = (scores - target_scores).square().sum() + (max_scores * ((boxes - target_boxes) / sizes).square()).sum()
    return total / max_scores.sum().clamp(min=1)
