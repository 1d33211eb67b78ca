"""Experiment trackers. Each is a context manager that yields a per-epoch callback."""

from __future__ import annotations

import logging
import math
from contextlib import contextmanager
from importlib import import_module
from pathlib import Path
from typing import Callable, ContextManager, Iterator

import msgspec

from flawline.core.arguments import validate_choice
from flawline.core.errors import FlawlineError
from flawline.core.files import write_atomic
from flawline.core.lazy_imports import import_mlflow
from flawline.train.config import ResolvedConfig
from flawline.train.run_directory import BEST_CHECKPOINT, METRICS_FILE, SETTINGS_FILE, EpochRecord

logger = logging.getLogger(__name__)

EpochCallback = Callable[[EpochRecord], object]
Tracker = Callable[[Path, ResolvedConfig], ContextManager[EpochCallback]]

MLFLOW_RUN_ID_FILE = "mlflow_run_id"  # lets a resumed run continue the same MLflow run
TENSORBOARD_DIRECTORY = "tensorboard"


def load_tracker(name: str) -> Tracker:
    """Import the tracker's library now, so that a missing extra is reported before the data is read."""
    if validate_choice("tracker", name, ("mlflow", "tensorboard")) == "mlflow":
        import_mlflow()
        return _track_with_mlflow
    import_module("tensorboard")
    return _track_with_tensorboard


def _get_metrics(record: EpochRecord) -> dict[str, float]:
    return {key: value for key, value in msgspec.structs.asdict(record).items() if value is not None and key != "epoch"}


@contextmanager
def _track_with_tensorboard(directory: Path, config: ResolvedConfig) -> Iterator[EpochCallback]:
    from torch.utils.tensorboard import SummaryWriter

    with SummaryWriter(str(directory / TENSORBOARD_DIRECTORY)) as writer:
        writer.add_text("settings", f"```\n{config.to_yaml()}```")

        def log_epoch(record: EpochRecord) -> None:
            for key, value in _get_metrics(record).items():
                writer.add_scalar(key, value, math.ceil(record.epoch))
            writer.flush()

        yield log_epoch


@contextmanager
def _track_with_mlflow(directory: Path, config: ResolvedConfig) -> Iterator[EpochCallback]:
    """MLflow's own configuration selects the store and the experiment, such as MLFLOW_TRACKING_URI."""
    mlflow, run_id_path = import_mlflow(), directory / MLFLOW_RUN_ID_FILE
    run_id = run_id_path.read_text().strip() if run_id_path.is_file() else None
    try:
        run = mlflow.start_run(run_id, run_name=directory.resolve().name, nested=mlflow.active_run() is not None)
    except mlflow.MlflowException as error:
        raise FlawlineError(f"MLflow cannot start a run ({error})", "Check MLFLOW_TRACKING_URI.") from error

    def call_mlflow(function: Callable[..., object], *arguments: object) -> None:
        """An outage of the tracking server must not abort the training."""
        try:
            function(*arguments)
        except (mlflow.MlflowException, OSError) as error:
            logger.warning("MLflow did not record an update: %s", error)

    status = "FAILED"
    try:
        if run_id is None:
            write_atomic(run_id_path, run.info.run_id)
            call_mlflow(mlflow.log_params, config.to_settings())
        yield lambda record: call_mlflow(mlflow.log_metrics, _get_metrics(record), math.ceil(record.epoch))
        for name in (BEST_CHECKPOINT, SETTINGS_FILE, METRICS_FILE):
            call_mlflow(mlflow.log_artifact, str(directory / name))
        status = "FINISHED"
    except KeyboardInterrupt:
        status = "KILLED"
        raise
    finally:
        call_mlflow(mlflow.end_run, status)
