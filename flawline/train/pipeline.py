"""`train_model`: a training run from the dataset to the files in its output directory."""

from __future__ import annotations

import logging
import math
import signal
import time
from contextlib import ExitStack
from pathlib import Path
from typing import Any, Iterable, Sequence

import msgspec
import torch

from flawline.core.arguments import PathLike
from flawline.core.errors import FlawlineError
from flawline.core.files import write_atomic
from flawline.core.postprocess import DEFAULT_CONF
from flawline.core.signals import defer_signals
from flawline.data.loader import load_dataset
from flawline.data.validation import DatasetPaths
from flawline.model.checkpoint import load_checkpoint
from flawline.train.config import TrainingConfig, validate_settings
from flawline.train.distributed import DistributedContext, open_distributed_context
from flawline.train.plots import AnnotatedImage, draw_annotated_images, draw_curves
from flawline.train.run_directory import (
    BEST_CHECKPOINT,
    LAST_CHECKPOINT,
    SETTINGS_FILE,
    load_resume_config,
    validate_output_directory,
)
from flawline.train.setup import TrainingSetup, create_training_setup, resume_training_setup
from flawline.train.trackers import EpochCallback, Tracker, load_tracker
from flawline.train.trainer import MIN_USEFUL_STEPS, StopReason, Trainer
from flawline.train.validation import predict_dataset

logger = logging.getLogger(__name__)

_PLOTTED_IMAGE_COUNT = 9


class TrainingResult(msgspec.Struct, frozen=True):
    best_checkpoint: Path = msgspec.field(name="best")
    last_checkpoint: Path = msgspec.field(name="last")
    map50: float | None  # of best.pt on the val split, as a fraction; None if interrupted before any validation
    map50_95: float | None
    epochs: float
    seconds: float
    stop_reason: StopReason = msgspec.field(name="ending")


class TrainingInterrupted(KeyboardInterrupt):
    """SIGINT or SIGTERM arrived during training. It is raised after the checkpoints have been saved."""

    def __init__(self, result: TrainingResult) -> None:
        super().__init__(result)
        self.result = result


def train_model(
    data: DatasetPaths,
    out: PathLike,
    *,
    config: PathLike | None = None,
    resume: bool = False,
    tracker: str | None = None,
    callbacks: Iterable[EpochCallback] = (),
    start_time: float | None = None,
    **settings: Any,
) -> TrainingResult:
    """Train a detector on `data`, and write best.pt, last.pt, settings, metrics and plots to the directory `out`.

    `data` is one dataset or a list of them. `settings` are the keys of `flawline train --set`, and override the YAML
    file `config`. `resume` continues the run in `out`, if there is one. Each of `callbacks` receives the EpochRecord of
    each epoch. `minutes` counts from `start_time`, a `time.monotonic()` value that defaults to now.

    Raises FlawlineError for invalid input, and TrainingInterrupted, a KeyboardInterrupt, after SIGINT or SIGTERM.
    """
    start_time = start_time or time.monotonic()
    output_directory = Path(out)
    settings = validate_settings(settings, None if config is None else Path(config))
    callbacks = validate_callbacks(callbacks)
    open_tracker = None if tracker is None else load_tracker(tracker)
    saved_config = None
    if resume and (output_directory / SETTINGS_FILE).is_file():
        saved_config = load_resume_config(output_directory, settings)
    else:
        validate_output_directory(output_directory)
    training_config = saved_config or TrainingConfig.from_settings(settings)
    with open_distributed_context(training_config) as context:
        if saved_config and (output_directory / LAST_CHECKPOINT).is_file():
            last_checkpoint = load_checkpoint(output_directory / LAST_CHECKPOINT)
            dataset = load_dataset(
                data, last_checkpoint.classes, unlabelled=saved_config.unlabelled, require_train=True
            )
            setup = resume_training_setup(dataset, last_checkpoint, saved_config, context)
        else:
            dataset = load_dataset(data, unlabelled=training_config.unlabelled, require_train=True)
            setup = create_training_setup(dataset, training_config, context)
        return run_trainer(
            setup, output_directory, context, start_time, callbacks, open_tracker, resume=saved_config is not None
        )


def validate_callbacks(callbacks: Iterable[EpochCallback]) -> list[EpochCallback]:
    callback_list = list(callbacks) if isinstance(callbacks, Iterable) else [callbacks]
    if not all(map(callable, callback_list)):
        raise FlawlineError(f"callbacks cannot be {callbacks!r}", "Give a list of functions that take an EpochRecord.")
    return callback_list


def run_trainer(
    setup: TrainingSetup,
    output_directory: Path,
    context: DistributedContext,
    start_time: float,
    callbacks: Sequence[EpochCallback] = (),
    open_tracker: Tracker | None = None,
    resume: bool = False,
) -> TrainingResult:
    """Train `setup` to its end. A signal raises TrainingInterrupted, even if it arrived during the last validation."""
    trainer = Trainer(setup, context, output_directory)  # a barrier: no file is written before every rank is here
    with ExitStack() as exit_stack:
        if context.is_main_process:
            if not resume:
                validate_output_directory(output_directory)
            if open_tracker:
                callbacks = [exit_stack.enter_context(open_tracker(output_directory, setup.config)), *callbacks]
            write_atomic(output_directory / SETTINGS_FILE, setup.config.to_yaml())
        try:
            with defer_signals(signal.SIGINT, signal.SIGTERM) as stop_requested:
                trainer.run(start_time, stop_requested.is_set, callbacks)
        except torch.OutOfMemoryError as error:
            raise FlawlineError(f"The GPU is out of memory with batch={setup.config.batch}", "Lower batch.") from error
        step_count = trainer.train_step.step_count
        if setup.config.minutes and trainer.state.stop_reason == "finished" and 0 < step_count < MIN_USEFUL_STEPS:
            logger.warning("The time limit allowed only %d steps, too few to converge. Raise --minutes.", step_count)
        if context.is_main_process and trainer.state.best:
            _draw_plots(trainer, output_directory)
        state = context.broadcast_object(trainer.state)
        result = TrainingResult(
            best_checkpoint=output_directory / BEST_CHECKPOINT,
            last_checkpoint=output_directory / LAST_CHECKPOINT,
            map50=state.best.map50 if state.best else None,
            map50_95=state.best.map50_95 if state.best else None,
            epochs=trainer.get_epoch_count(),
            seconds=time.monotonic() - start_time,
            stop_reason=state.stop_reason,
        )
        if stop_requested.is_set() or state.stop_reason == "interrupted":
            raise TrainingInterrupted(result)
    return result


def _draw_plots(trainer: Trainer, output_directory: Path) -> None:
    val_images, checkpoint = trainer.setup.val, load_checkpoint(output_directory / BEST_CHECKPOINT)
    draw_curves(trainer.state.history, output_directory / "curves.png")
    batch = trainer.create_batch_dataset(progress=0)[0]
    images = batch.images[:_PLOTTED_IMAGE_COUNT].numpy()
    samples = [AnnotatedImage(image, batch.get_labels(index)) for index, image in enumerate(images)]
    draw_annotated_images(samples, checkpoint.classes, output_directory / "batch.jpg")
    indices = range(0, len(val_images), math.ceil(len(val_images) / _PLOTTED_IMAGE_COUNT))
    network = checkpoint.network.to(trainer.context.device)
    predictions = predict_dataset(network, val_images, indices, DEFAULT_CONF, checkpoint.nms_iou)
    samples = [AnnotatedImage(*val_images[index], detections) for index, detections in zip(indices, predictions)]
    draw_annotated_images(samples, checkpoint.classes, output_directory / "predictions.jpg")
