"""Shared code of the training benchmarks: cached timed runs, and scoring with pycocotools."""

from __future__ import annotations

import json
import resource
import shutil
import subprocess
import sys
import time
from pathlib import Path
from typing import Any, Callable, Sequence

from benchmarks.coco import compute_coco_metrics
from flawline.core.files import sha256_text, write_atomic
from flawline.core.image_io import read_image
from flawline.core.postprocess import SCORING_CONF
from flawline.data.loader import load_dataset
from flawline.model.checkpoint import load_checkpoint
from flawline.train.validation import detect_frame


def measure_run(
    work_directory: Path, name: str, parameters: object, data: Path, train: Callable[[Path], Path]
) -> dict[str, Any]:
    """Time `train(directory)`, which returns its checkpoint's path, and score that. Results are cached by `parameters`.

    An interrupted run restarts, since its elapsed time is unknown.
    """
    directory = work_directory.absolute() / f"{name}-{sha256_text(parameters, str(data.resolve()))[:8]}"
    record_path = directory.with_name(f"{directory.name}.json")
    if not record_path.exists():
        print(f"Running {name}", file=sys.stderr)
        shutil.rmtree(directory, ignore_errors=True)
        start_time, start_cpu_seconds = time.monotonic(), _get_child_cpu_seconds()
        weights = train(directory)
        durations = {
            "seconds": time.monotonic() - start_time,
            "cpu_seconds": _get_child_cpu_seconds() - start_cpu_seconds,
        }
        write_atomic(
            record_path, json.dumps({"weights": str(weights), **durations, **compute_coco_scores(weights, data)})
        )
    return json.loads(record_path.read_text())


def run_flawline(work_directory: Path, name: str, data: Path, pairs: Sequence[str]) -> dict[str, Any]:
    def run_training(directory: Path) -> Path:
        command = [sys.executable, "-m", "flawline", "train", str(data), "--out", str(directory)]
        subprocess.run([*command, *(f"--set={pair}" for pair in pairs)], check=True, stdout=sys.stderr)
        return directory / "best.pt"

    return measure_run(work_directory, name, list(pairs), data, run_training)


def compute_coco_scores(weights: Path, data: Path) -> dict[str, float]:
    """Score a flawline or Ultralytics checkpoint on the val split, in FP32, with one letterbox and NMS at 0.7."""
    checkpoint = load_checkpoint(weights)
    samples = load_dataset(data, checkpoint.classes).val
    targets, detections = [], []
    for sample in samples:
        frame = read_image(sample.path, checkpoint.spec.bit_depth)
        detections.append(detect_frame(checkpoint.network, frame, checkpoint.spec, SCORING_CONF))
        targets.append(sample.get_pixel_labels(frame.shape))
    return compute_coco_metrics(detections, targets, len(checkpoint.classes))


def _get_child_cpu_seconds() -> float:
    return sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])
