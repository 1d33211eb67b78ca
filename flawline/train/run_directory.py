"""The files in a run's output directory: checkpoints, settings and metrics."""

from __future__ import annotations

import csv
import io
from pathlib import Path
from typing import Any, Mapping, Sequence

import msgspec

from flawline.core.errors import FlawlineError
from flawline.core.files import write_atomic
from flawline.core.schema import Record
from flawline.train.config import ResolvedConfig, TrainingConfig, validate_settings

BEST_CHECKPOINT, LAST_CHECKPOINT, SETTINGS_FILE, METRICS_FILE = "best.pt", "last.pt", "settings.yaml", "metrics.csv"
_HARDWARE_KEYS = ("device", "amp", "cuda_graph", "cache_gb")  # these may change when a run resumes
_MIN_AUROC = 0.1  # so that mAP still ranks networks that detect nothing yet


class EpochRecord(Record, frozen=True):
    """One row of metrics.csv. The validation metrics are None for an epoch that was not validated."""

    epoch: float  # fractional if the time limit ends the run within an epoch
    seconds: float
    lr: float
    box_loss: float
    class_loss: float
    dfl_loss: float
    map50: float | None = None
    map50_95: float | None = None
    precision: float | None = None
    recall: float | None = None
    val_loss: float | None = None
    false_reject: float | None = None  # these two are also None without defect-free validation images
    auroc: float | None = None

    def is_better_than(self, other: EpochRecord) -> bool:
        """Compare mAP50-95, times `auroc` if both have one. A record that version 0.1.0 stored has none."""
        if self.auroc is None or other.auroc is None:
            return (self.map50_95 or 0) > (other.map50_95 or 0)
        weight, other_weight = max(self.auroc, _MIN_AUROC), max(other.auroc, _MIN_AUROC)
        return (self.map50_95 or 0) * weight > (other.map50_95 or 0) * other_weight

    @property
    def train_loss(self) -> float:
        return self.box_loss + self.class_loss + self.dfl_loss


def validate_output_directory(directory: Path) -> None:
    """Require `directory` to be absent or empty, except for `.part` files left by a kill during the first write."""
    if directory.exists() and not (directory.is_dir() and all(path.match(".*.part") for path in directory.iterdir())):
        remedy = "Add --resume to continue its run, or choose" if (directory / SETTINGS_FILE).is_file() else "Choose"
        raise FlawlineError("is not an empty directory", f"{remedy} another --out.", directory)


def load_resume_config(directory: Path, settings: Mapping[str, Any]) -> ResolvedConfig:
    """Return the configuration of the run in `directory`. Only _HARDWARE_KEYS of `settings` may differ from it."""
    saved_config = TrainingConfig.from_settings(validate_settings({}, directory / SETTINGS_FILE))
    saved_settings = saved_config.to_settings()
    for key, value in settings.items():
        if key not in _HARDWARE_KEYS and value != saved_settings.get(key):
            raise FlawlineError(
                f"was started with {key}={saved_settings.get(key)}, so it cannot resume with {key}={value}",
                f"Omit that setting, or start a new run with --init {directory / LAST_CHECKPOINT}.",
                directory,
            )
    try:
        return ResolvedConfig.from_config(msgspec.structs.replace(saved_config, **_select_hardware_settings(settings)))
    except msgspec.ValidationError as error:
        remedy = "Restore the file that the run wrote, or start a new run."
        raise FlawlineError(f"lacks a setting ({error})", remedy, directory / SETTINGS_FILE) from error


def _select_hardware_settings(settings: Mapping[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in settings.items() if key in _HARDWARE_KEYS}


def write_metrics(directory: Path, history: Sequence[EpochRecord]) -> None:
    text = io.StringIO()
    writer = csv.writer(text, lineterminator="\n")
    writer.writerow(EpochRecord.__struct_fields__)
    for record in history:
        writer.writerow("" if value is None else f"{value:.6g}" for value in msgspec.structs.astuple(record))
    write_atomic(directory / METRICS_FILE, text.getvalue())
