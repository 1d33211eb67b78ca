"""Training setup: the cached images, the resolved configuration and the initial network."""

from __future__ import annotations

import dataclasses
import logging
import math
from dataclasses import dataclass
from pathlib import Path
from typing import AbstractSet, NamedTuple, Sequence

import msgspec
import numpy as np
import torch

from flawline.core.errors import FlawlineError
from flawline.core.image_io import list_images, read_image_size
from flawline.core.input_spec import PAD_GRAY, Framing, InputSpec
from flawline.core.postprocess import DEFAULT_IOU
from flawline.data.dataset import Dataset, Sample
from flawline.model.architecture import Architecture
from flawline.model.checkpoint import Checkpoint, load_checkpoint
from flawline.model.imagenet_backbone import ImageNetBackbone
from flawline.model.network import Network
from flawline.train.auto_config import resolve_config
from flawline.train.config import ResolvedConfig, TrainingConfig
from flawline.train.dataset_statistics import DatasetStatistics
from flawline.train.distributed import DistributedContext
from flawline.train.good_parts import select_good_fraction, split_good_images
from flawline.train.image_cache import CachedImageDataset
from flawline.train.pretrained import load_backbone_weights, select_backbone
from flawline.train.transfer import merge_classes, transfer_weights

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class TrainingSetup:
    checkpoint: Checkpoint
    train: CachedImageDataset
    val: CachedImageDataset
    val_good: CachedImageDataset  # the `good/` images that select best.pt
    config: ResolvedConfig


class _Splits(NamedTuple):
    train: Sequence[Sample]
    val: Sequence[Sample]
    val_good: Sequence[Sample]


def create_training_setup(
    dataset: Dataset,
    config: TrainingConfig,
    context: DistributedContext,
    max_images: int | None = None,
    use_imagenet: bool = True,
) -> TrainingSetup:
    """With `max_images`, `config` is resolved from all of `dataset`, but each split is subsampled to that count.

    Without `use_imagenet`, no backbone is selected or downloaded, for a caller that initializes the network itself.
    """
    initial_checkpoint = load_checkpoint(Path(config.init)) if config.init else None
    if initial_checkpoint:
        dataset = _remap_classes(dataset, merge_classes(initial_checkpoint.classes, dataset.classes))
    initial_hashes = initial_checkpoint.training_image_hashes if initial_checkpoint else set()
    if config.good_fraction is None:  # with --good, the user has divided the good parts already
        fraction = 0.0 if config.good else select_good_fraction(dataset)
        config = msgspec.structs.replace(config, good_fraction=fraction)
    splits, bit_depth = _collect_samples(dataset, config, initial_hashes), dataset.bit_depth
    samples = splits.train
    base_architecture = initial_checkpoint.network.architecture if initial_checkpoint else None
    _validate_class_coverage(dataset, initial_checkpoint.classes if initial_checkpoint else [], config)
    config, weights_file = select_backbone(config, len(dataset.train), context) if use_imagenet else (config, None)
    if config.freeze and use_imagenet and not (weights_file or initial_checkpoint):
        raise FlawlineError(f"freeze={config.freeze} would keep random weights", "Set freeze=0, or use --init.")
    if config.imagenet_lr_divisor and not weights_file:
        logger.warning("imagenet_lr_divisor has no effect, since this run loads no ImageNet weights.")
    config = resolve_config(
        config,
        DatasetStatistics(samples, bit_depth),
        base_architecture,
        on_gpu=context.device.type == "cuda",
        has_imagenet_weights=bool(weights_file),
        initial_nms_iou=initial_checkpoint.nms_iou if initial_checkpoint else 0,
    )
    sizes_hw = [sample.size_hw or read_image_size(sample.path) for sample in (*samples, *dataset.val)]
    framing = Framing.from_sizes(sizes_hw, config.tile)
    spec = InputSpec(config.imgsz, PAD_GRAY, bit_depth, framing)

    torch.manual_seed(config.seed)
    fields = {**config.network, "class_count": len(dataset.classes)}
    network = Network(msgspec.structs.replace(base_architecture or Architecture(1), **fields))
    if initial_checkpoint:
        _initialize_from_checkpoint(initial_checkpoint, network, dataset.classes, config)
    elif weights_file and isinstance(network.backbone, ImageNetBackbone):
        load_backbone_weights(network.backbone, weights_file, config.imagenet_lr_divisor or 1)
    train, val, val_good = _cache_splits(
        _Splits(*(_subsample_evenly(split, max_images) for split in splits)), spec, config, context
    )
    hashes = train.image_hashes | val_good.image_hashes | initial_hashes
    checkpoint = Checkpoint(network, dataset.classes, spec, hashes, nms_iou=config.nms_iou or DEFAULT_IOU)
    return TrainingSetup(checkpoint, train, val, val_good, config)


def resume_training_setup(
    dataset: Dataset, checkpoint: Checkpoint, config: ResolvedConfig, context: DistributedContext
) -> TrainingSetup:
    """`checkpoint` is the run's last.pt, and `dataset` has its class ids."""
    splits = _collect_samples(dataset, config, checkpoint.training_image_hashes)
    train, val, val_good = _cache_splits(splits, checkpoint.spec, config, context)
    has_same_count = checkpoint.resume and checkpoint.resume["images"] == len(train)
    if not has_same_count or not train.image_hashes <= checkpoint.training_image_hashes:
        raise FlawlineError(
            "does not hold the images that this run was started with",
            "To train on other images, start a new run with --init.",
            dataset.root,
        )
    return TrainingSetup(checkpoint, train, val, val_good, config)


def _remap_classes(dataset: Dataset, classes: list[str]) -> Dataset:
    class_id_map = np.array([classes.index(name) for name in dataset.classes])
    train, val, test = (
        [dataclasses.replace(sample, class_ids=class_id_map[sample.class_ids]) for sample in split]
        for split in (dataset.train, dataset.val, dataset.test)
    )
    return dataclasses.replace(dataset, classes=classes, train=train, val=val, test=test)


def _validate_class_coverage(dataset: Dataset, checkpoint_classes: Sequence[str], config: TrainingConfig) -> None:
    """A class without training boxes is never detected, so parts with that defect would pass.

    That is refused if the defect is known to exist: the initial checkpoint has the class, or another split has boxes.
    """
    trained_classes, holdout_classes = (
        {dataset.classes[class_id] for sample in samples for class_id in sample.class_ids}
        for samples in (dataset.train, [*dataset.val, *dataset.test])
    )
    absent_classes = [name for name in dataset.classes if name not in trained_classes]
    known_classes = [name for name in absent_classes if name in holdout_classes or name in checkpoint_classes]
    if known_classes and not config.allow_absent_classes:
        raise FlawlineError(
            f"has no training box of {', '.join(known_classes)}, so the model would pass parts with that defect",
            "Add examples to the training split, or set allow_absent_classes=on if it need not be detected.",
            dataset.root,
        )
    if absent_classes:
        logger.warning("No training image has a box of %s, so the model cannot detect it.", ", ".join(absent_classes))


def _collect_samples(dataset: Dataset, config: TrainingConfig, training_hashes: AbstractSet[str]) -> _Splits:
    for split_name, samples in (("training", dataset.train), ("validation", dataset.val)):
        if not any(len(sample.boxes) for sample in samples):
            remedy = "Label some, or change the split."
            raise FlawlineError(f"has no labelled defect in its {split_name} images", remedy, dataset.root)
    added_paths = _list_added_good_images(dataset, Path(config.good)) if config.good else []
    added_files = {path.resolve() for path in added_paths}
    good_paths = [path for path in dataset.good if not added_files or path.resolve() not in added_files]
    good = split_good_images(good_paths, config.good_fraction or 0, training_hashes)
    if good_paths:
        logger.info("Of good/, %d images train, %d validate, and %d are reserved for `flawline eval`", *map(len, good))
    train = [*dataset.train, *map(Sample.from_good_image, [*added_paths, *good.train])]
    return _Splits(train, dataset.val, list(map(Sample.from_good_image, good.val)))


def _list_added_good_images(dataset: Dataset, directory: Path) -> list[Path]:
    remedy = "Give --good a directory of defect-free images that are not in the dataset."
    if not (good_paths := list_images(directory)):
        raise FlawlineError("is not a directory with images", remedy, directory)
    labelled_paths = {sample.path.resolve() for sample in (*dataset.train, *dataset.val, *dataset.test)}
    if duplicate_paths := [path for path in good_paths if path.resolve() in labelled_paths]:
        raise FlawlineError("is already in the dataset", remedy, duplicate_paths[0])
    logger.info("%d good images are used as negatives. Measure false rejects on others.", len(good_paths))
    return good_paths


def _subsample_evenly(samples: Sequence[Sample], max_images: int | None) -> Sequence[Sample]:
    return samples[:: math.ceil(len(samples) / max_images)] if max_images and samples else samples


def _cache_splits(
    splits: _Splits, spec: InputSpec, config: TrainingConfig, context: DistributedContext
) -> list[CachedImageDataset]:
    """Only the main process validates."""
    cache_bytes, image_datasets = config.cache_gb * 2**30, []
    for name, samples in zip(("training", "validation", "good-part"), splits):
        is_used = name == "training" or context.is_main_process
        image_datasets.append(CachedImageDataset(samples if is_used else [], spec, cache_bytes, name))
        cache_bytes -= image_datasets[-1].cached_bytes
    return image_datasets


def _initialize_from_checkpoint(
    initial_checkpoint: Checkpoint, network: Network, classes: list[str], config: TrainingConfig
) -> None:
    same_classes = classes[: len(initial_checkpoint.classes)] == initial_checkpoint.classes
    fractions = transfer_weights(initial_checkpoint.network, network, same_classes)
    if not fractions["backbone"]:
        raise FlawlineError("has another backbone, so none of its weights match", "Omit model and width.", config.init)
    description = ", ".join(f"{fraction:.0%} of the {name}" for name, fraction in fractions.items())
    kept_class_count = len(initial_checkpoint.classes) if same_classes else 0
    logger.info(
        "Transferred from %s: %s. %d classes keep their ids; %d are new.",
        config.init,
        description,
        kept_class_count,
        len(classes) - kept_class_count,
    )
