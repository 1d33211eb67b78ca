"""The smoke test: one short epoch through validation and export, to try a configuration before a long run."""

from __future__ import annotations

import logging
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

import msgspec
import numpy as np
import torch
from torch.optim.swa_utils import update_bn

from flawline.core.errors import GateError
from flawline.data.loader import load_dataset
from flawline.data.validation import DatasetPaths
from flawline.export.onnx_export import export_onnx
from flawline.model.checkpoint import load_checkpoint
from flawline.runtime.backends.onnxruntime import open_session
from flawline.train.config import TrainingConfig
from flawline.train.distributed import open_distributed_context
from flawline.train.pipeline import run_trainer
from flawline.train.run_directory import validate_output_directory
from flawline.train.setup import create_training_setup

logger = logging.getLogger(__name__)

_MAX_IMAGES = 32  # of each split
_MAX_BOX_ERROR = 0.1  # pixels
_MAX_SCORE_ERROR = 1e-3


@dataclass(frozen=True)
class SmokeTestResult:
    parameters: int
    map50: float | None
    box_error: float  # the maximum difference between ONNX Runtime and PyTorch over all anchors
    score_error: float


def run_smoke_test(data: DatasetPaths, output_directory: Path | None, config: TrainingConfig) -> SmokeTestResult:
    """The model has no detections yet, so raw outputs are compared. Without `output_directory`, no file is kept."""
    config = msgspec.structs.replace(config, epochs=1, minutes=None)
    with tempfile.TemporaryDirectory() as temporary_directory, open_distributed_context(config) as context:
        output_directory = output_directory or Path(temporary_directory)
        validate_output_directory(output_directory)
        dataset = load_dataset(data, unlabelled=config.unlabelled, require_train=True)
        setup = create_training_setup(dataset, config, context, _MAX_IMAGES)
        result = run_trainer(setup, output_directory, context, time.monotonic())
        checkpoint = load_checkpoint(result.best_checkpoint)
    logger.info("Exporting")
    # With BatchNorm's initial statistics, activations vanish with depth and any two graphs would give equal outputs.
    update_bn([torch.rand(2, 3, 128, 128, generator=torch.Generator().manual_seed(0))], checkpoint.network)
    session = open_session(export_onnx(checkpoint).SerializeToString())
    noise = np.random.default_rng(0).integers(0, 256, (1, *checkpoint.spec.size_hw, 3), np.uint8)
    output_pairs = zip(session.run(["boxes", "scores"], {"images": noise}), checkpoint.network.predict_raw(noise))
    box_error, score_error = (float(np.abs(actual - expected).max()) for actual, expected in output_pairs)
    if not (box_error <= _MAX_BOX_ERROR and score_error <= _MAX_SCORE_ERROR):
        raise GateError(
            f"The ONNX graph differs from PyTorch by {box_error:.3g} px and {score_error:.3g} in score",
            "This architecture does not export correctly. Choose another before a long run.",
        )
    return SmokeTestResult(checkpoint.network.parameter_count, result.map50, box_error, score_error)
