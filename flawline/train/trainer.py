"""The training loop: when to step, validate, save and stop."""

from __future__ import annotations

import dataclasses
import itertools
import logging
import math
import time
from contextlib import closing
from pathlib import Path
from typing import Callable, Iterator, Literal, Sequence

import msgspec
import numpy as np

from flawline.core.progress import show_progress_bar
from flawline.core.tiling import compute_tile_grid
from flawline.quality.formatting import format_percent, format_points
from flawline.train.dataloader import Batch, BatchDataset, compute_repeat_factors, get_phase_parameters
from flawline.train.defect_paste import DefectPaster
from flawline.train.device_augment import create_device_cache
from flawline.train.distributed import DistributedContext
from flawline.train.hard_negatives import MiningState, mine_hard_negatives, oversample_hard_negatives
from flawline.train.optimizer import get_lr_multiplier
from flawline.train.run_directory import BEST_CHECKPOINT, LAST_CHECKPOINT, EpochRecord, write_metrics
from flawline.train.setup import TrainingSetup
from flawline.train.time_budget import TimeBudget
from flawline.train.trackers import EpochCallback
from flawline.train.train_step import TrainStep
from flawline.train.validation import validate_network

logger = logging.getLogger(__name__)

MIN_USEFUL_STEPS = 100  # with fewer steps, the weights and BatchNorm statistics are far from converged
_SAVE_INTERVALS = (5, 60)  # minimum seconds between checkpoints: at the end of an epoch, and within one
_TRAIN_PIXELS_PER_VAL_PIXEL = 20  # limits validation to about 2% of the time

StopReason = Literal["", "finished", "no progress", "interrupted"]  # "" while the run continues


class TrainerState(msgspec.Struct):
    """The progress of a run, as stored in last.pt."""

    sample_count: int = msgspec.field(default=0, name="drawn")  # images or crops, over all processes
    pixel_count: int = msgspec.field(default=0, name="pixels")  # an epoch has as many as the training set
    progress: float = 0.0  # from 0 to 1; it sets the learning rate and the phase
    main_phase_step_count: int = msgspec.field(default=0, name="steps_before_finish")
    seconds: float = 0.0
    losses: list[list[float]] = msgspec.field(default_factory=list)  # of this epoch's steps
    history: list[EpochRecord] = msgspec.field(default_factory=list)
    best: EpochRecord | None = None
    stop_reason: StopReason = msgspec.field(default="", name="ending")
    mining: MiningState = msgspec.field(default_factory=MiningState)


class Trainer:
    """Trains the network of `setup`, and writes best.pt, last.pt and metrics.csv to `output_directory`."""

    def __init__(self, setup: TrainingSetup, context: DistributedContext, output_directory: Path) -> None:
        self.setup, self.config, self.context, self.output_directory = setup, setup.config, context, output_directory
        setup.checkpoint.network.freeze_backbone(setup.config.freeze or 0)
        self.train_step = TrainStep(setup.checkpoint.network, setup.config, context)
        self.checkpoint = dataclasses.replace(setup.checkpoint, network=self.train_step.ema.network, resume=None)
        self.state = TrainerState()
        if resume_state := setup.checkpoint.resume:
            self.state = msgspec.convert(resume_state["position"], TrainerState)
            if resume_state["learner"]:
                self.train_step.load_state_dict(resume_state["learner"])
                self.state.stop_reason = ""
            logger.info("Resuming %s at %.0f%%", output_directory, 100 * self.state.progress)
        repeat_factors = compute_repeat_factors(setup.train.samples) if setup.config.balance else 1
        self._image_indices = np.repeat(np.arange(len(setup.train)), repeat_factors)
        if extra_sample_count := len(self._image_indices) - len(setup.train):
            logger.info("balance=on: images with rare classes get %d more samples per epoch", extra_sample_count)
        spec = setup.checkpoint.spec
        tile_count = len(compute_tile_grid(spec.framing.typical_hw or spec.size_hw, spec).windows)  # in one image
        self._image_pixels = tile_count * math.prod(spec.size_hw)
        self._epoch_pixels = len(self._image_indices) * self._image_pixels
        self._val_pixels = (len(setup.val) + len(setup.val_good)) * self._image_pixels
        self._last_save_time = -math.inf
        self._device_cache = create_device_cache(setup.train, context.device)

    def get_epoch_count(self) -> float:
        return min(round(self.state.pixel_count / self._epoch_pixels, 2), self.config.epochs or math.inf)

    def run(self, start_time: float, is_stop_requested: Callable[[], bool], callbacks: Sequence[EpochCallback]) -> None:
        """Train until `state.stop_reason` is set. `start_time` is a `time.monotonic()` value."""
        state = self.state
        time_budget = TimeBudget(start_time - state.seconds, self.config.minutes, self._val_pixels)
        with closing(self.train_step), show_progress_bar(f"Training on {self.context}", 1) as update:
            for batch in self._iterate_batches():
                epoch, record_count = state.pixel_count // self._epoch_pixels, len(state.history)
                self._run_step(batch, time_budget)
                state.stop_reason = "finished" if state.progress >= 1 else "interrupted" if is_stop_requested() else ""
                if self.context.is_main_process:
                    self._record_progress(state.pixel_count // self._epoch_pixels > epoch, time_budget)
                    for record, callback in itertools.product(state.history[record_count:], callbacks):
                        callback(record)
                else:
                    state.losses.clear()
                state.progress, state.stop_reason = self.context.broadcast_object((state.progress, state.stop_reason))
                update(completed=state.progress, description=f"Epoch {epoch + 1}")

    def create_batch_dataset(self, progress: float) -> BatchDataset:
        """Return the batches of the phase that `progress` is in."""
        is_final_phase = progress >= 1 - self.config.finish
        augmentation, batch_size = get_phase_parameters(self.config, self.checkpoint.spec, is_final_phase)
        augmentation = dataclasses.replace(augmentation, darken=self.config.darken or 0)
        if progress >= self._get_flip_end_progress():
            augmentation = dataclasses.replace(augmentation, flip="none")
        images, paste = self.setup.train, self.config.paste
        indices, focus_boxes = oversample_hard_negatives(self._image_indices, self.state.mining.hard_negatives)
        paster = DefectPaster(images, paste) if paste else None
        return BatchDataset(images, indices, augmentation, batch_size, self.config.seed, paster, focus_boxes)

    def _iterate_batches(self) -> Iterator[Batch]:
        state, context = self.state, self.context
        while not state.stop_reason:
            self._mine_if_due()
            is_final_phase = state.progress >= 1 - self.config.finish
            boundaries = 1 - self.config.finish, self._get_flip_end_progress()
            pending_boundaries = (boundary for boundary in boundaries if boundary > state.progress)
            end_progress = min([self._get_mining_progress(), *pending_boundaries])
            batches = self.create_batch_dataset(state.progress)
            start_index = state.sample_count + context.rank * batches.batch_size
            step = context.world_size * batches.batch_size
            # Whole images are mostly background, so their batch statistics would shift the features trained on crops.
            if is_final_phase and self.config.crop and state.main_phase_step_count >= MIN_USEFUL_STEPS:
                self.train_step.freeze_batch_norm()
            iterator = batches.iterate_batches(start_index, step, context.worker_count, self._device_cache)
            while state.progress < end_progress and not state.stop_reason:
                state.main_phase_step_count += not is_final_phase
                yield next(iterator)

    def _get_flip_end_progress(self) -> float:
        return math.inf if self.config.flip_until is None else self.config.flip_until

    def _get_mining_progress(self) -> float:
        return self.state.mining.next_progress if self.config.mining else math.inf

    def _mine_if_due(self) -> None:
        state = self.state
        if state.progress < self._get_mining_progress():
            return
        if self.context.is_main_process:
            trained_image_count = state.pixel_count / self._image_pixels
            with self.context.autocast():
                state.mining = mine_hard_negatives(
                    state.mining,
                    self.checkpoint.network,
                    self.setup.train,
                    trained_image_count,
                    self.checkpoint.classes,
                )
        state.mining = self.context.broadcast_object(state.mining)

    def _get_learning_rate(self) -> float:
        return self.config.lr * get_lr_multiplier(self.state.progress)

    def _run_step(self, batch: Batch, time_budget: TimeBudget) -> None:
        state, start_time = self.state, time.monotonic()
        self.train_step.step(batch, self._get_learning_rate())
        state.losses += self.train_step.collect_losses(wait=False)
        pixel_count = batch.images[..., 0].numel()
        time_budget.record_step(time.monotonic() - start_time, pixel_count)
        state.pixel_count += pixel_count * self.context.world_size
        state.sample_count += len(batch.images) * self.context.world_size
        epoch_progress = state.pixel_count / (self.config.epochs * self._epoch_pixels) if self.config.epochs else 0
        state.progress = min(1, max(time_budget.advance_progress(state.progress), epoch_progress))
        state.seconds = time_budget.get_elapsed_seconds()

    def _record_progress(self, is_epoch_end: bool, time_budget: TimeBudget) -> None:
        state = self.state
        is_save_due = time.monotonic() - self._last_save_time >= _SAVE_INTERVALS[not is_epoch_end]
        if is_epoch_end or is_save_due or state.stop_reason:
            state.losses += self.train_step.collect_losses()
        if state.stop_reason == "finished":
            self.train_step.raise_if_diverged()
        if is_epoch_end or state.stop_reason == "finished":
            self._end_epoch(time_budget)
        if state.stop_reason == "interrupted" and state.best is None:
            self.checkpoint.save(self.output_directory / BEST_CHECKPOINT)
        if state.stop_reason or is_save_due:
            step_state = self.train_step.state_dict() if state.stop_reason in ("", "interrupted") else None
            resume_state = {
                "learner": step_state,
                "position": msgspec.to_builtins(state),
                "images": len(self.setup.train),
            }
            dataclasses.replace(self.checkpoint, resume=resume_state).save(self.output_directory / LAST_CHECKPOINT)
            self._last_save_time = time.monotonic()

    def _end_epoch(self, time_budget: TimeBudget) -> None:
        state, patience = self.state, self.config.patience
        is_finished = state.stop_reason == "finished"
        epoch = self.get_epoch_count() if is_finished else state.pixel_count // self._epoch_pixels
        mean_losses = np.mean(state.losses or [[math.nan] * 3], axis=0).tolist()
        state.losses.clear()
        record = EpochRecord(epoch, round(state.seconds, 1), self._get_learning_rate(), *mean_losses)
        if is_finished or (self._is_validation_due(epoch) and not time_budget.is_near_deadline()):
            start_time = time.monotonic()
            with self.context.autocast():
                metrics = validate_network(self.checkpoint.network, self.setup.val, self.config, self.setup.val_good)
            time_budget.validation_seconds = time.monotonic() - start_time
            record = msgspec.structs.replace(record, **metrics._asdict())
        state.history.append(record)
        write_metrics(self.output_directory, state.history)
        if record.map50_95 is None:
            logger.info("Epoch %g: loss %.3f", epoch, record.train_loss)
            return
        map50, map50_95 = format_points(record.map50), format_points(record.map50_95)
        rejects = "" if record.false_reject is None else f", false rejects {format_percent(record.false_reject)}"
        logger.info("Epoch %g: loss %.3f, mAP50 %s, mAP50-95 %s%s", epoch, record.train_loss, map50, map50_95, rejects)
        if state.best is None or record.is_better_than(state.best):
            state.best = record
            self.checkpoint.save(self.output_directory / BEST_CHECKPOINT)
        elif patience and epoch - state.best.epoch >= patience and not is_finished:
            logger.info("Early stopping: the validation metrics have not improved since epoch %g", state.best.epoch)
            state.stop_reason = "no progress"

    def _is_validation_due(self, epoch: float) -> bool:
        default_interval = math.ceil(_TRAIN_PIXELS_PER_VAL_PIXEL * self._val_pixels / self._epoch_pixels)
        interval = self.config.val_every or default_interval
        validated_epochs = [record.epoch for record in self.state.history if record.map50 is not None]
        return epoch - max(validated_epochs, default=0) >= min(interval, self.config.patience or interval)
