"""The search and holdout splits of `shrink`."""

from __future__ import annotations

import dataclasses
import logging
from pathlib import Path
from typing import Sequence

from flawline.core.errors import FlawlineError
from flawline.core.image_hash import compute_image_hashes, hash_file_bytes
from flawline.core.image_io import read_image
from flawline.data.dataset import Dataset, Sample
from flawline.model.checkpoint import Checkpoint

logger = logging.getLogger(__name__)


def exclude_training_images(dataset: Dataset, checkpoint: Checkpoint) -> Dataset:
    """Remove the images that trained `checkpoint` from the val and test splits; a new split can contain them."""

    def is_unseen(sample: Sample) -> bool:
        hashes = checkpoint.training_image_hashes
        return not hashes or hashes.isdisjoint(
            compute_image_hashes(sample.path, read_image(sample.path, checkpoint.spec.bit_depth))
        )

    val, test = (list(filter(is_unseen, split)) for split in (dataset.val, dataset.test))
    if excluded_count := len(dataset.val) + len(dataset.test) - len(val) - len(test):
        logger.warning("The model was trained on %d of the holdout images, so those are excluded.", excluded_count)
    return dataclasses.replace(dataset, val=val, test=test)


def split_good_paths(paths: Sequence[Path], checkpoint: Checkpoint) -> tuple[list[Path], list[Path]]:
    """Return the good images that trained `checkpoint`, and the others, which can measure false rejects."""
    hashes = checkpoint.training_image_hashes
    trained_paths = {path for path in paths if hashes and hash_file_bytes(path.read_bytes()) in hashes}
    return sorted(trained_paths), sorted(set(paths) - trained_paths)


def validate_class_coverage(dataset: Dataset, unused: Sequence[str]) -> None:
    """Require training and holdout boxes of every class outside `unused`, so that its recall is measured."""
    for split_name, samples in (("training", dataset.train), ("holdout", [*dataset.val, *dataset.test])):
        present_class_ids = set().union(*(sample.class_ids.tolist() for sample in samples))
        if absent_classes := [
            name
            for class_id, name in enumerate(dataset.classes)
            if class_id not in present_class_ids and name not in unused
        ]:
            raise FlawlineError(
                f"The {split_name} images show no {', '.join(absent_classes)}, so a loss of recall would go undetected",
                "Add labelled examples, or list a class that need not be detected in `unused` (--unused).",
                dataset.root,
            )


def split_search_and_holdout(dataset: Dataset) -> tuple[list[Sample], list[Sample]]:
    """Return the search and holdout splits: val and test, or if test is too small, two halves of their union."""
    val_box_count, test_box_count = (
        sum(len(sample.boxes) for sample in split) for split in (dataset.val, dataset.test)
    )
    if test_box_count > val_box_count / 3:
        return dataset.val, dataset.test
    stratified_samples = sorted(
        [*dataset.val, *dataset.test], key=lambda sample: sorted(set(sample.class_ids.tolist()))
    )
    return stratified_samples[::2], stratified_samples[1::2]  # stratified by class
