"""Selecting the images of a dataset that an evaluation runs on, and grouping them into parts."""

from __future__ import annotations

import itertools
import logging
from collections import defaultdict
from functools import lru_cache
from pathlib import Path
from typing import AbstractSet, Literal, Mapping, NamedTuple, Sequence

import numpy as np

from flawline.bundle.bundle import Bundle
from flawline.core.errors import FlawlineError
from flawline.core.files import make_printable
from flawline.core.image_hash import compute_image_hashes
from flawline.core.image_io import read_image
from flawline.core.progress import track_progress
from flawline.data.dataset import Dataset, Sample
from flawline.data.part_groups import find_part_keys
from flawline.quality.parts import EvaluationImage, Parts

logger = logging.getLogger(__name__)

EvaluationSplit = Literal["val", "test", "train", "all"]


class ImageIdentity(NamedTuple):
    size_hw: tuple[int, ...]
    image_hashes: AbstractSet[str]


def load_parts(
    bundle: Bundle,
    dataset: Dataset,
    split: EvaluationSplit = "val",
    good_paths: Sequence[Path] | None = None,
    group: str | None = None,
    skip_seen: bool = False,
    identities: Mapping[Path, ImageIdentity] | None = None,
) -> Parts:
    """The labelled images of `split`, then `good_paths` (default: the dataset's good parts).

    Of `good_paths`, those that trained or calibrated the model are excluded if any other remains. `skip_seen` excludes
    every such part. Images in `identities` are not read.
    """
    training_hashes, cached_identities = bundle.read_training_hashes(), identities or {}

    @lru_cache(maxsize=None)
    def get_identity(path: Path) -> ImageIdentity:
        return cached_identities.get(path) or _read_identity(path, bundle)

    def read_images(samples: Sequence[Sample], labelled: bool) -> list[EvaluationImage]:
        images = []
        kind = "labelled" if labelled else "good-part"
        all_cached = all(sample.path in cached_identities for sample in samples)
        # The grouping of an exposure series depends on its gaps, so it is given the names of all splits.
        named_samples = [*dataset.train, *dataset.val, *dataset.test] if labelled else samples
        part_keys = find_part_keys({str(sample.path): str(sample.path) for sample in named_samples})
        paths_by_part = defaultdict(list)
        for path, key in part_keys.items():
            paths_by_part[key].append(Path(path))

        @lru_cache(maxsize=None)
        def find_training_hashes(key: str) -> frozenset[str]:
            """An image counts as seen if any image of its part, in any split, trained or calibrated the model."""
            hashes = (image_hash for path in paths_by_part[key] for image_hash in get_identity(path).image_hashes)
            return frozenset(training_hashes.intersection(hashes))

        for sample in samples if all_cached else track_progress(samples, f"Reading {kind} images"):
            size_hw, image_hashes = get_identity(sample.path)
            labels, part_key = sample.get_pixel_labels(size_hw), part_keys.get(str(sample.path))
            if part_key is not None:
                image_hashes = image_hashes | find_training_hashes(part_key)
            images.append(EvaluationImage(sample.path, labels, image_hashes, labelled, part_key=part_key))
        return images

    splits = {"train": dataset.train, "val": dataset.val, "test": dataset.test}
    samples = [sample for name, split_samples in splits.items() if split in (name, "all") for sample in split_samples]
    if not samples:
        available = " or ".join(name for name, split_samples in splits.items() if split_samples)
        raise FlawlineError(f"has no {split} images", f"Set split (--split) to {available}.", dataset.root)
    images = read_images(samples, labelled=True)
    if split == "val" and dataset.made_split:  # the whole dataset may be new, so every unseen image is usable
        images += [
            image for image in read_images(dataset.train, True) if training_hashes.isdisjoint(image.image_hashes)
        ]
    images += read_images(
        [Sample.from_good_image(path) for path in (dataset.good if good_paths is None else good_paths)], False
    )
    parts = Parts.from_images(images, group)
    is_excluded = parts.get_hash_mask(training_hashes)[parts.part_indices]
    if not skip_seen:
        is_good = np.array([not image.labelled for image in images])
        is_excluded &= is_good
        if not 0 < is_excluded.sum() < is_good.sum():  # if all are seen, their rate is reported without a bound
            return parts
        logger.info("%d good-part images trained or calibrated the model, and are excluded", is_excluded.sum())
    images = list(itertools.compress(images, ~is_excluded))
    if not any(image.labelled for image in images):
        raise FlawlineError(
            f"has no {split} image that neither trained nor calibrated the model", "Label new parts.", dataset.root
        )
    return Parts.from_images(images, group)


def describe_split(dataset: Dataset, split: EvaluationSplit = "val") -> str:
    return f"{make_printable(dataset.root.resolve().name)} ({split})"


def _read_identity(path: Path, bundle: Bundle) -> ImageIdentity:
    frame = read_image(path, bundle.manifest.input.bit_depth)
    return ImageIdentity(frame.shape[:2], compute_image_hashes(path, frame))
