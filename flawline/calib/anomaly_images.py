"""Which images fit the anomaly head, and which set its threshold."""

from __future__ import annotations

from pathlib import Path
from typing import AbstractSet, Collection, Mapping, NamedTuple, Sequence, TypeVar

import numpy as np

from flawline.calib.image_attributes import ImageSummary
from flawline.data.dataset import Dataset, Sample
from flawline.data.part_groups import find_part_keys
from flawline.quality.parts import EvaluationImage, Parts

T = TypeVar("T")


class AnomalyImages(NamedTuple):
    fit: list[Sample]  # with their defect boxes only
    good_parts: list[list[Path]]  # the distinct images of each good part that is independent of the model and of `fit`
    hashes: dict[Path, frozenset[str]]  # of the images in `fit`


def split_images(
    dataset: Dataset, summaries: Mapping[Path, ImageSummary], training_hashes: AbstractSet[str], benign: Collection[int]
) -> AnomalyImages:
    """The train split and the good images that trained the detector fit the head. Other good parts are held out."""

    def remove_benign_boxes(sample: Sample) -> Sample:
        is_defect = [class_id not in benign for class_id in sample.class_ids.tolist()]
        return Sample(sample.path, sample.boxes[is_defect], sample.class_ids[is_defect])

    def get_hashes(sample: Sample) -> frozenset[str]:
        return summaries[sample.path].image_hashes

    directory_samples = list(map(Sample.from_good_image, dataset.good))
    fit = list(map(remove_benign_boxes, dataset.train))
    fit += [sample for sample in directory_samples if not training_hashes.isdisjoint(get_hashes(sample))]
    others = [*map(remove_benign_boxes, (*dataset.val, *dataset.test)), *directory_samples]
    good = [sample for sample in (*fit, *others) if not len(sample.boxes)]
    part_keys = find_part_keys({str(path): str(path) for path in dataset.paths})
    parts = Parts.from_images(
        [
            EvaluationImage(x.path, x.get_pixel_labels((1, 1)), get_hashes(x), False, None, part_keys.get(str(x.path)))
            for x in good
        ]
    )
    is_seen = parts.get_hash_mask({*training_hashes}.union(*map(get_hashes, fit))) if good else np.empty(0)
    held_out: dict[int, dict[frozenset[str], Path]] = {}
    for sample, part_index in zip(good, parts.part_indices.tolist()):
        if not is_seen[part_index]:
            held_out.setdefault(part_index, {}).setdefault(get_hashes(sample), sample.path)
    return AnomalyImages(
        fit, [list(paths.values()) for paths in held_out.values()], {x.path: get_hashes(x) for x in fit}
    )


def select_evenly(items: Sequence[T], count: int) -> list[T]:
    """Return at most `count` items in their order, evenly spaced."""
    count = min(count, len(items))
    return [items[index * len(items) // count] for index in range(count)]
