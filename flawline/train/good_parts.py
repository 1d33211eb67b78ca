"""Dividing a dataset's `good/` images between training, validation and a reserve for measuring false rejects."""

from __future__ import annotations

import logging
import re
from collections import Counter
from pathlib import Path
from typing import AbstractSet, NamedTuple, Sequence

import numpy as np

from flawline.core.image_hash import hash_file_bytes
from flawline.data.dataset import Dataset
from flawline.data.part_groups import DEFAULT_GROUP, find_part_keys

logger = logging.getLogger(__name__)

_MAX_DEFAULT_FRACTION = 0.6
# The reserve is the first of these that the parts allow. 100 can set the anomaly threshold at export, and 59 can bound
# false rejects at 5%.
_ANOMALY_RESERVE_COUNT, _MIN_RESERVE_COUNT = 100, 59
_MIN_IMAGE_LIMIT = 200  # the default takes at most this many images, or half the training split's count if more
_MAX_VIEW_COUNT = 12  # more images with one name prefix, or in one directory, are a lot and not a part
_RUN_COUNT = 20
_VAL_INTERVAL = 6  # of the parts that are not reserved, one in this many validates
_BENIGN_NAME_PATTERN = re.compile(r"(?i)^(good|ok|pass|normal)(?![a-z])")
_MIN_REQUIRED_CLASS_FRACTION = 0.98  # of the training images


class GoodImages(NamedTuple):
    train: list[Path]
    val: list[Path]  # they select best.pt, so they count as seen too
    reserve: list[Path]


def select_good_fraction(dataset: Dataset) -> float:
    """Return the default fraction of the parts in `good/` that is not reserved."""
    if not dataset.good:
        return 0.0
    if class_name := _find_class_of_good_parts(dataset):
        logger.info("good_fraction=0: good parts probably show the class %s, and good/ has no labels", class_name)
        return 0.0
    part_count = len(_group_views(dataset.good))
    val_good_count = sum(not len(sample.boxes) for sample in dataset.val)  # they set the anomaly threshold too
    reserve_counts = max(_ANOMALY_RESERVE_COUNT - val_good_count, _MIN_RESERVE_COUNT), _MIN_RESERVE_COUNT
    reserve_count = next((count for count in reserve_counts if count <= part_count), part_count)
    max_image_count = max(_MIN_IMAGE_LIMIT, len(dataset.train) // 2)
    return min(_MAX_DEFAULT_FRACTION, 1 - reserve_count / part_count, max_image_count / len(dataset.good))


def split_good_images(paths: Sequence[Path], fraction: float, training_hashes: AbstractSet[str]) -> GoodImages:
    """Take `fraction` of the parts for training and validation.

    Parts in `training_hashes` are taken first, so that fine-tuning does not use up the reserve. The others are taken in
    _RUN_COUNT evenly spaced runs of consecutive names, since consecutive frames can be nearly identical.
    """
    if not fraction:
        return GoodImages([], [], list(paths))
    parts = _group_views(paths)
    is_unseen = [
        not training_hashes or training_hashes.isdisjoint(hash_file_bytes(path.read_bytes()) for path in part)
        for part in parts
    ]
    order = np.lexsort((np.arange(len(parts)) * _RUN_COUNT % max(len(parts), 1), np.array(is_unseen)))
    used_indices, reserved_indices = map(np.sort, np.split(order, [round(fraction * len(parts))]))
    is_val = np.arange(len(used_indices)) % _VAL_INTERVAL == _VAL_INTERVAL - 1
    split_indices = used_indices[~is_val], used_indices[is_val], reserved_indices
    return GoodImages(*([path for index in indices for path in parts[index]] for indices in split_indices))


def _group_views(paths: Sequence[Path]) -> list[list[Path]]:
    """Return the images of each part: an exposure series, a small directory, or a few names with one prefix."""
    part_keys = find_part_keys({str(path): str(path) for path in paths})
    prefixes = {path: (path.parent, re.sub(f"{DEFAULT_GROUP}.*", r"\1", path.stem)) for path in paths}
    directory_counts, prefix_counts = Counter(path.parent for path in paths), Counter(prefixes.values())
    parts: dict[object, list[Path]] = {}
    for path in sorted(paths):
        key: object = path
        if str(path) in part_keys:
            key = part_keys[str(path)]
        elif directory_counts[path.parent] <= _MAX_VIEW_COUNT < len(paths):
            key = path.parent
        elif prefix_counts[prefixes[path]] <= _MAX_VIEW_COUNT < len(paths):
            key = prefixes[path]
        parts.setdefault(key, []).append(path)
    return list(parts.values())


def _find_class_of_good_parts(dataset: Dataset) -> str | None:
    """Return a class such as "Good Weld" or the part itself, which `good/` would teach the network to miss."""
    image_counts = Counter(class_id for sample in dataset.train for class_id in set(sample.class_ids.tolist()))
    for class_id, image_count in image_counts.items():
        is_everywhere = len(image_counts) > 1 and image_count >= _MIN_REQUIRED_CLASS_FRACTION * len(dataset.train)
        if is_everywhere or _BENIGN_NAME_PATTERN.match(dataset.classes[class_id]):
            return dataset.classes[class_id]
    return None
