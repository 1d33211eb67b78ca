"""Loading of a dataset for training, calibration and evaluation."""

from __future__ import annotations

import logging
import os
from functools import lru_cache
from pathlib import Path
from typing import Sequence

import numpy as np

from flawline.core.errors import FlawlineError, InspectionError
from flawline.core.image_io import list_images, read_image
from flawline.core.input_spec import InputSpec
from flawline.core.progress import track_progress
from flawline.data.config import YAML_SUFFIXES
from flawline.data.dataset import Dataset, Sample
from flawline.data.directory import DatasetDirectory
from flawline.data.formats import list_formats
from flawline.data.issues import combine_errors
from flawline.data.paths import GOOD_DIRECTORY, SPLITS, normalize_unicode
from flawline.data.split_discovery import discover_splits
from flawline.data.validation import DatasetPaths, DatasetValidation, UnlabelledPolicy, validate_dataset

logger = logging.getLogger(__name__)

_SINGLE_CLASS_NAME = "item"  # the only class of a checkpoint that Ultralytics trained with `single_cls=True`


def is_dataset(path: Path) -> bool:
    """False for a directory of images without labels, including a dataset's own image directory."""
    if not path.is_dir():
        return path.suffix.lower() in YAML_SUFFIXES
    directory = DatasetDirectory(path)
    if directory.config.path:
        return True
    image_paths = discover_splits(directory)
    return any(label_format.has_labels(directory, image_paths) for label_format in list_formats(directory, image_paths))


def load_dataset(
    data: DatasetPaths,
    classes: Sequence[str] | None = None,
    *,
    unlabelled: UnlabelledPolicy = None,
    require_train: bool = False,
) -> Dataset:
    """Load one dataset or several, each a directory or its data.yaml.

    Given a model's `classes`, class ids follow that list by name, and a train split is needed only with
    `require_train`. Raises FlawlineError for issues that would give a wrong result, and logs the others.
    """
    validation = validate_dataset(data, unlabelled)
    issues = validation.issues
    if classes is not None and validation.samples:  # a model can be evaluated on good parts alone
        issues[:] = [issue for issue in issues if issue.kind != "no boxes"]
    if error := combine_errors(issues):
        raise error
    issues.log_summary()
    dataset = _build_dataset(validation, classes)
    if not dataset.train and (require_train or classes is None):
        remedy = (
            "A declared split is never divided: list images under `train:` in data.yaml, or add a dataset with some."
        )
        raise FlawlineError("has no usable image in a train split", remedy, dataset.root)
    if dataset.made_split:
        logger.info("Generated a split: %d training and %d validation images", len(dataset.train), len(dataset.val))
    return dataset


def validate_bit_depth(dataset: Dataset | None, directory: Path, spec: InputSpec) -> None:
    """Raise a usage error if an image exceeds the model's bit depth. Without a `dataset`, `directory` is read."""
    if dataset is None or dataset.bit_depth > spec.bit_depth:
        for path in track_progress(dataset.paths if dataset else list_images(directory), "Checking bit depths"):
            try:
                read_image(path, spec.bit_depth)
            except InspectionError as error:
                raise FlawlineError(error.cause, error.remedy, error.path) from error


def _build_dataset(validation: DatasetValidation, classes: Sequence[str] | None) -> Dataset:
    classes = list(validation.classes if classes is None else classes)
    ids_by_name = {normalize_unicode(name.strip()): class_id for class_id, name in enumerate(classes)}
    if classes == [_SINGLE_CLASS_NAME] and _SINGLE_CLASS_NAME not in validation.classes:
        ids_by_name = dict.fromkeys(validation.classes, 0)
    boxes = [box for sample in validation.samples for box in sample.boxes]
    if unknown_names := sorted({box.class_name for box in boxes} - ids_by_name.keys()):
        raise FlawlineError(
            f"has boxes of the classes {unknown_names}, but the model's classes are {classes}",
            "Classes are matched by name: rename them in the dataset, or use a model that was trained on them.",
            validation.roots[0],
        )
    corners = np.array([box.corners for box in boxes], np.float32).reshape(-1, 4)
    class_ids = np.array([ids_by_name[box.class_name] for box in boxes], np.intp)
    samples: dict[str, list[Sample]] = {split: [] for split in (*SPLITS, GOOD_DIRECTORY)}
    metadata_by_path = {}
    parse_directory = lru_cache(maxsize=None)(Path)  # parsing every whole path is slow
    end = 0
    for sample in validation.samples:
        start, end = end, end + len(sample.boxes)
        parent, _, name = sample.annotation.image_path.rpartition(os.sep)
        path, metadata = parse_directory(parent + os.sep) / name, sample.metadata
        metadata_by_path[path] = metadata
        samples[sample.split].append(
            Sample(path, corners[start:end], class_ids[start:end], metadata.size_hw, metadata.bit_depth)
        )
    good_paths = [sample.path for sample in samples[GOOD_DIRECTORY]]
    train, val, test = (samples[split] for split in SPLITS)
    return Dataset(
        validation.roots[0],
        classes,
        train,
        val,
        test,
        good_paths,
        validation.bit_depth,
        validation.made_split,
        metadata_by_path,
        validation.roots[1:],
    )
