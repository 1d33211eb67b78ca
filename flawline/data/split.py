"""Removal of leaks between splits, and generation of a validation split where a dataset has none."""

from __future__ import annotations

import hashlib
from collections import Counter, defaultdict
from typing import Mapping

from msgspec.structs import replace

from flawline.data.annotations import Corners, ValidatedSample
from flawline.data.issues import IssueList
from flawline.data.part_groups import find_part_keys
from flawline.data.paths import GOOD_DIRECTORY, SPLITS

VAL_FRACTION = 0.2
_GOOD_PART_CLASS = ""  # a pseudo-class, so that both splits also get good parts


def remove_split_leaks(samples: list[ValidatedSample], issues: IssueList) -> list[ValidatedSample]:
    """Keep each image only in the first of train, val, test and good that contains it."""
    priorities = {split: index for index, split in enumerate((*SPLITS, GOOD_DIRECTORY))}
    originals: dict[str, ValidatedSample] = {}
    retained = []
    for sample in sorted(samples, key=lambda sample: priorities[sample.split]):
        path = sample.annotation.image_path
        original = originals.setdefault(sample.metadata.content_hash, sample)
        original_path = original.annotation.image_path
        if original.split == sample.split:
            retained.append(sample)
            if sample is not original and _get_box_set(sample) != _get_box_set(original):
                cause = f"is a duplicate of {original_path} with different labels"
                issues.add("conflicting copies", path, cause, "Keep one, with all its defects labelled.")
        else:
            cause = f"is a duplicate of {original_path} in {original.split}, so it is excluded from {sample.split}"
            issues.add("duplicate picture", path, cause, "Keep it in one split.")
    return retained


def generate_split(samples: list[ValidatedSample], allow_pooling: bool) -> list[ValidatedSample] | None:
    """The samples with part of train moved to val, or None if there is a val split or no train split.

    With `allow_pooling`, all splits are pooled and divided if only train has no defect, as in MVTec AD.
    """
    train = [sample for sample in samples if sample.split == "train"]
    has_defects = any(sample.boxes for sample in samples)
    if allow_pooling and train and has_defects and not any(sample.boxes for sample in train):
        splits = set(SPLITS)
    elif train and not any(sample.split == "val" for sample in samples):
        splits = {"train"}
    else:
        return None
    candidates = [sample for sample in samples if sample.split in splits]
    part_keys = find_part_keys({sample.annotation.image_path: sample.metadata.file_hash for sample in candidates})
    group_keys: dict[str, str] = {}
    group_classes: dict[str, set[str]] = defaultdict(set)
    for sample in candidates:
        key = part_keys.get(sample.annotation.image_path, sample.metadata.file_hash)
        key = group_keys.setdefault(sample.metadata.content_hash, key)
        group_classes[key].update([box.class_name for box in sample.boxes] or [_GOOD_PART_CLASS])
    val_keys = select_validation_groups(group_classes)
    return [
        replace(sample, split="val" if group_keys[sample.metadata.content_hash] in val_keys else "train")
        if sample.split in splits
        else sample
        for sample in samples
    ]


def select_validation_groups(group_classes: Mapping[str, set[str]]) -> set[str]:
    """The keys of the groups for validation, given the classes in each group of images that must stay together.

    A group's split depends only on the hash of its key, so adding images moves no other group. A group is moved only
    to get a class into both splits, and two or more groups always leave neither split empty.
    """
    hashes = {
        key: int.from_bytes(hashlib.sha256(key.encode(errors="replace")).digest()[:8], "big") / 2**64
        for key in group_classes
    }
    sorted_keys = sorted(group_classes, key=hashes.__getitem__)
    in_val = {key: hashes[key] < VAL_FRACTION for key in sorted_keys}
    counts = Counter((name, in_val[key]) for key in sorted_keys for name in group_classes[key])

    for to_val, keys in ((False, sorted_keys[::-1]), (True, sorted_keys)):
        for key in keys:
            adds_class = any(counts[name, to_val] == 0 for name in group_classes[key])
            is_removable = all(counts[name, not to_val] > 1 for name in group_classes[key])
            if in_val[key] != to_val and adds_class and (is_removable or not to_val):  # train has priority
                in_val[key] = to_val
                for name in group_classes[key]:
                    counts[name, to_val] += 1
                    counts[name, not to_val] -= 1

    val_keys = {key for key in sorted_keys if in_val[key]}
    return val_keys or set(sorted_keys[:1] if len(sorted_keys) > 1 else ())


def _get_box_set(sample: ValidatedSample) -> set[tuple[str, Corners]]:
    return {(box.class_name, box.corners) for box in sample.boxes}
