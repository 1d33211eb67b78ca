"""`shrink_model`: prune, retrain and evaluate, moving to a faster candidate while accuracy stays within the budget."""

from __future__ import annotations

import dataclasses
import logging
import math
import time
from pathlib import Path
from typing import Any, Iterable, Sequence

import msgspec
from msgspec.structs import replace

from flawline.core.arguments import PathLike, parse_class_ids, validate_choice, validate_number
from flawline.core.errors import FlawlineError, GateError
from flawline.core.files import write_atomic
from flawline.core.image_io import read_image
from flawline.core.postprocess import DEFAULT_CONF
from flawline.data.dataset import Dataset, Sample
from flawline.data.loader import load_dataset, validate_bit_depth
from flawline.data.validation import DatasetPaths
from flawline.model.checkpoint import Checkpoint, load_checkpoint
from flawline.runtime.backend_selection import find_backend
from flawline.train.config import NETWORK_KEYS, TrainingConfig, validate_settings
from flawline.train.dataset_statistics import DatasetStatistics
from flawline.train.distillation import blend_teacher_boxes
from flawline.train.distributed import DistributedContext, open_distributed_context
from flawline.train.pipeline import TrainingInterrupted, run_trainer, validate_callbacks
from flawline.train.pruning import copy_pruned_weights
from flawline.train.reconstruction import refit_pruned_weights, sample_images
from flawline.train.run_directory import BEST_CHECKPOINT, validate_output_directory
from flawline.train.setup import create_training_setup
from flawline.train.trackers import EpochCallback
from flawline.workflows.shrink import DEFAULT_BUDGET, DEFAULT_MINUTES, LATENCY_BACKENDS
from flawline.workflows.shrink.accuracy import (
    AccuracyDelta,
    BaselineComparator,
    FalseRejects,
    count_false_rejects,
    predict_samples,
)
from flawline.workflows.shrink.holdout import (
    exclude_training_images,
    split_good_paths,
    split_search_and_holdout,
    validate_class_coverage,
)
from flawline.workflows.shrink.latency import LatencyProfiler
from flawline.workflows.shrink.result import RESULT_FILE, Attempt, ShrinkResult
from flawline.workflows.shrink.search_space import CandidateArchitecture, generate_candidates

logger = logging.getLogger(__name__)

_ROUND_TIME_FRACTIONS = (0.4, 0.5, 1.0)  # of the remaining time
_MIN_ROUND_SECONDS = 20  # excluding data loading; a round that would be shorter takes all the remaining time
_FIRST_SPEEDUP, _SPEEDUP_STEP, _MIN_SPEEDUP_STEP = 5.0, 1.4, 1.1
_RECOVERABLE_MAP_DROP = 0.03  # beyond the budget after round 1; further training of the same candidate may recover it
_LEARNING_RATE = 0.003
_LEARNING_RATE_DECAY = 0.7  # for each further round of one candidate
_TEACHER_WEIGHT = 0.5
_DISTILLATION_TIME_FRACTION = 0.05  # of the limit; samples that are not reached in that time keep their labels
_MIN_DETECTED_BOXES = 10  # by the original, in each of the search and holdout splits
_SEARCHED_KEYS = ("model", "imgsz", "tile", "init", "epochs", "freeze", *NETWORK_KEYS)


def shrink_model(
    weights: PathLike,
    data: DatasetPaths,
    out: PathLike,
    *,
    minutes: float = DEFAULT_MINUTES,
    budget: float = DEFAULT_BUDGET,
    unused: str | Iterable[str] = (),
    backend: str | None = None,
    callbacks: Iterable[EpochCallback] = (),
    start_time: float | None = None,
    **settings: Any,
) -> ShrinkResult:
    """Write the fastest model whose mAP50 and mAP50-95 drop by at most `budget` points to `out/best.pt`.

    `unused` names classes that `data` need not contain, and that the result then does not detect. Latency is
    measured on `backend`: "tensorrt", the default where it works, or "openvino". `settings`, `callbacks` and
    `start_time` are as for `train_model`. SIGINT ends the search, and the finished rounds are evaluated.

    Raises GateError, with the ShrinkResult as its `result`, if no faster model is within `budget`.
    """
    deadline = (start_time or time.monotonic()) + 60 * validate_number("minutes", minutes, 1e-3, 100_000)
    max_map_drop = validate_number("budget", budget, 0, 100) / 100
    settings, callbacks, output_directory = validate_settings(settings), validate_callbacks(callbacks), Path(out)
    if searched_keys := [key for key in _SEARCHED_KEYS if key in settings]:
        raise FlawlineError(f"The search selects {searched_keys[0]} itself", "Omit it, or use `flawline train --init`.")
    config = TrainingConfig.from_settings(settings)
    if backend is not None:
        find_backend(validate_choice("backend", backend, LATENCY_BACKENDS))
    validate_output_directory(output_directory)
    original = load_checkpoint(Path(weights))
    original.nms_iou = config.nms_iou or original.nms_iou
    unused_class_ids = parse_class_ids("unused", unused, original.classes)
    dataset = load_dataset(data, original.classes, unlabelled=config.unlabelled, require_train=True)
    validate_bit_depth(dataset, dataset.root, original.spec)
    dataset = dataclasses.replace(exclude_training_images(dataset, original), bit_depth=original.spec.bit_depth)
    good_paths = dataset.good
    if config.good_fraction is None:
        dataset = dataclasses.replace(dataset, good=split_good_paths(good_paths, original)[0])
        config = replace(config, good_fraction=1.0)
    validate_class_coverage(dataset, [original.classes[class_id] for class_id in unused_class_ids])
    with open_distributed_context(config) as context:
        if context.world_size > 1:
            raise FlawlineError("The search runs in one process", "Start it without torchrun.")
        search = _ArchitectureSearch(original, dataset, config, context, max_map_drop, deadline, callbacks, backend)
        try:
            search.run_rounds(output_directory)
        except (KeyboardInterrupt, FlawlineError) as error:
            if not search.attempts:
                raise
            logger.warning("The search has stopped; evaluating its finished rounds. %s", error)
        selected = search.select_attempt(output_directory)
        false_rejects = (
            search.compare_false_rejects(output_directory / selected.weights, good_paths) if selected else None
        )
    if selected:
        write_atomic(output_directory / BEST_CHECKPOINT, (output_directory / selected.weights).read_bytes())
    result = ShrinkResult(
        best_checkpoint=output_directory / BEST_CHECKPOINT if selected else None,
        budget=max_map_drop,
        classes=original.classes,
        original=str(search.baseline),
        original_ms=search.profiler.original_ms,
        original_parameters=original.network.parameter_count,
        selected=selected,
        attempts=search.attempts,
        backend=search.profiler.backend,
        false_rejects=false_rejects,
    )
    write_atomic(output_directory / RESULT_FILE, msgspec.json.format(msgspec.json.encode(result, enc_hook=str)))
    if selected is None:
        failure = (
            GateError(
                f"No faster model stays within {budget:g} points, so no best.pt was written",
                "Keep the original, or raise --minutes or --budget.",
            )
            if search.attempts
            else GateError("No candidate is clearly faster, so no best.pt was written", "Keep the original.")
        )
        failure.result = result
        raise failure
    return result


class _ArchitectureSearch:
    def __init__(
        self,
        original: Checkpoint,
        dataset: Dataset,
        config: TrainingConfig,
        context: DistributedContext,
        max_map_drop: float,
        deadline: float,
        callbacks: Sequence[EpochCallback],
        backend: str | None,
    ) -> None:
        self._original, self._config, self._context = original, config, context
        self._max_map_drop, self._deadline, self._callbacks = max_map_drop, deadline, callbacks
        self.attempts: list[Attempt] = []
        self._min_round_seconds: float = _MIN_ROUND_SECONDS
        original.network.to(context.device)
        start_time = time.monotonic()
        comparators = [BaselineComparator(original, samples) for samples in split_search_and_holdout(dataset)]
        self._search_comparator, self._holdout_comparator = comparators
        self._evaluation_seconds = time.monotonic() - start_time
        detected_count = min(comparator.count_detected_boxes() for comparator in comparators)
        if detected_count < _MIN_DETECTED_BOXES:
            raise FlawlineError(
                f"The model detects only {detected_count} labelled boxes in the search or the holdout split, and "
                f"{_MIN_DETECTED_BOXES} are needed to measure a loss of accuracy",
                "Train it further, or label more validation images.",
                dataset.root,
            )
        distillation_seconds = _DISTILLATION_TIME_FRACTION * (deadline - start_time)
        train_samples = self._distill_labels(dataset.train, time.monotonic() + distillation_seconds)
        original.network.cpu()
        self._dataset = dataclasses.replace(dataset, train=train_samples, val=list(self._search_comparator.samples))

        spec, architecture = original.spec, original.network.architecture
        statistics = DatasetStatistics(dataset.train, spec.bit_depth).with_tiling(spec.framing.tiled)
        self.baseline = CandidateArchitecture(architecture, spec.size_hw)
        self._candidates = list(dict.fromkeys(generate_candidates(architecture, spec, statistics)))
        frame = read_image(dataset.train[0].path, spec.bit_depth)
        self.profiler = LatencyProfiler(self.baseline, spec, frame, backend)

    def _distill_labels(self, samples: Sequence[Sample], deadline: float) -> list[Sample]:
        distilled_samples = list(samples)
        predictions = predict_samples(self._original, samples, DEFAULT_CONF, "Distilling labels from the original")
        for index, (detections, shape) in enumerate(predictions):
            distilled_samples[index] = blend_teacher_boxes(samples[index], detections, shape, _TEACHER_WEIGHT)
            if time.monotonic() > deadline:
                break
        return distilled_samples

    def run_rounds(self, output_directory: Path) -> None:
        """The next candidate is faster after a success, the same after a small mAP drop, and otherwise larger."""
        accepted, accepted_speedup = self._original, 1.0  # the fastest model so far that is within the budget
        parent, candidate = accepted, self._select_candidate(_FIRST_SPEEDUP, accepted_speedup)
        for round_number, time_fraction in enumerate(_ROUND_TIME_FRACTIONS, start=1):
            if candidate is None:
                return
            seconds = max(1, self._get_remaining_seconds())
            if seconds * time_fraction >= self._min_round_seconds:
                seconds *= time_fraction
            weights, speedup = Path(f"round-{round_number}", BEST_CHECKPOINT), self.profiler.measure_speedup(candidate)
            logger.info("Round %d, for %.1f minutes: %s", round_number, seconds / 60, candidate)
            is_interrupted = False
            try:
                self._train_candidate(parent, candidate, output_directory / weights.parent, seconds)
            except TrainingInterrupted:
                is_interrupted = True
            checkpoint = load_checkpoint(output_directory / weights)
            delta = self._compare_checkpoint(self._search_comparator, checkpoint)
            parameter_count = checkpoint.network.parameter_count
            self.attempts.append(Attempt(str(candidate), str(weights), speedup, parameter_count, delta))
            logger.info("Round %d: %.1fx as fast; %s", round_number, speedup, delta)
            is_last_round = round_number == len(_ROUND_TIME_FRACTIONS)
            if is_interrupted or is_last_round or self._get_remaining_seconds() < self._min_round_seconds:
                return
            if delta.is_within(self._max_map_drop / 2):
                accepted, accepted_speedup, parent = checkpoint, speedup, checkpoint
                candidate = self._select_candidate(speedup * _SPEEDUP_STEP, speedup)
            elif delta.map_drop <= self._max_map_drop + _RECOVERABLE_MAP_DROP / round_number**2:
                parent = checkpoint
            else:
                larger_candidate = self._select_candidate(math.sqrt(accepted_speedup * speedup), accepted_speedup)
                if larger_candidate in (candidate, None):
                    parent = checkpoint
                else:
                    parent, candidate = accepted, larger_candidate

    def _get_remaining_seconds(self) -> float:
        """Return the time left for training, after a reserve to evaluate every attempt on the holdout split."""
        return self._deadline - time.monotonic() - self._evaluation_seconds * (1 + len(self.attempts) / 2)

    def _select_candidate(self, target_speedup: float, current_speedup: float) -> CandidateArchitecture | None:
        """Return the candidate nearest to `target_speedup` among those that are clearly above `current_speedup`."""
        speedups = {}
        for candidate in self._candidates:
            if (speedup := self.profiler.measure_speedup(candidate)) >= current_speedup * _MIN_SPEEDUP_STEP:
                speedups[candidate] = speedup
            if speedup >= target_speedup:
                break
        return min(speedups, key=lambda candidate: abs(math.log(speedups[candidate] / target_speedup)), default=None)

    def _train_candidate(
        self, parent: Checkpoint, candidate: CandidateArchitecture, directory: Path, seconds: float
    ) -> None:
        start_time = time.monotonic()
        previous_round_count = sum(attempt.architecture == str(candidate) for attempt in self.attempts)
        config = replace(
            self._config,
            network={key: getattr(candidate.architecture, key) for key in NETWORK_KEYS},
            imgsz=candidate.size_hw,
            tile=self._original.spec.framing.tiled,
            minutes=seconds / 60,
            nms_iou=self._original.nms_iou,  # another value could hide a loss of accuracy
            freeze=0,  # every layer must adapt to the pruning and the input size
            lr=(self._config.lr or _LEARNING_RATE) * _LEARNING_RATE_DECAY**previous_round_count,
            allow_absent_classes=True,  # validate_class_coverage has allowed only those in `unused`
        )
        setup = create_training_setup(self._dataset, config, self._context, use_imagenet=False)
        self._min_round_seconds = _MIN_ROUND_SECONDS + 3 * (time.monotonic() - start_time)
        copied_fraction = copy_pruned_weights(parent.network, setup.checkpoint.network)
        logger.info("%.0f%% of its weights are initialized by pruning", 100 * copied_fraction)
        if parent.network.architecture != candidate.architecture:
            refit_pruned_weights(parent.network, setup.checkpoint.network, sample_images(setup))
        setup.checkpoint.training_image_hashes |= self._original.training_image_hashes
        run_trainer(setup, directory, self._context, start_time, self._callbacks)

    def _compare_checkpoint(self, comparator: BaselineComparator, checkpoint: Checkpoint) -> AccuracyDelta:
        checkpoint.network.to(self._context.device)
        delta = comparator.compare_checkpoint(checkpoint)
        checkpoint.network.cpu()
        return delta

    def compare_false_rejects(self, weights: Path, good_paths: Sequence[Path]) -> FalseRejects | None:
        """Use at most as many unseen images as the holdout split has, which the reserved time allows."""
        checkpoint = load_checkpoint(weights)
        if not (paths := split_good_paths(good_paths, checkpoint)[1]):
            return None
        for model in (self._original, checkpoint):
            model.network.to(self._context.device)
        step = math.ceil(len(paths) / len(self._holdout_comparator.samples))
        return count_false_rejects(self._original, checkpoint, paths[::step])

    def select_attempt(self, output_directory: Path) -> Attempt | None:
        """Return the first attempt whose mAP drop on the holdout split is within the budget, or None.

        Attempts within half the budget on the search split come first, each group by descending speedup.
        """
        attempts = [attempt for attempt in self.attempts if attempt.search.is_within(self._max_map_drop)]
        attempts.sort(
            key=lambda attempt: (
                not attempt.search.is_within(self._max_map_drop / 2),
                -attempt.speedup,
                attempt.search.map_drop,
            )
        )
        for attempt in attempts:
            checkpoint = load_checkpoint(output_directory / attempt.weights)
            attempt.holdout = self._compare_checkpoint(self._holdout_comparator, checkpoint)
            if attempt.holdout.is_within(self._max_map_drop):
                return attempt
        return None
