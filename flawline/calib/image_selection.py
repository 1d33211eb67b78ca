"""Stratified selection of images by class, defect size and brightness, including good parts."""

from __future__ import annotations

from collections import Counter, defaultdict
from typing import Hashable, Iterable, Sequence

import numpy as np

from flawline.bundle.int8_schema import Coverage
from flawline.calib.image_attributes import MAX_SIDE_BY_SIZE, ImageAttributes

_BRIGHTNESS_BINS = ("darkest", "dark", "middle", "bright", "brightest")  # of equal width


def select_stratified(groups: Sequence[Iterable[Hashable]], count: int) -> list[int]:
    """Return the indices of `count` items, or more if needed to cover every group. `groups` has each item's groups.

    Each item comes from the group with the fewest selected items, and among those the rarest, so every prefix of the
    result is stratified too. The result is deterministic.
    """
    members: dict[Hashable, list[int]] = defaultdict(list)
    for index in np.random.default_rng(0).permutation(len(groups)).tolist():
        for group in groups[index]:
            members[group].append(index)
    selected: dict[int, None] = {}
    selected_counts: Counter[Hashable] = Counter()
    while members:
        group = min(members, key=lambda group: (selected_counts[group], len(members[group])))
        if len(selected) >= count and selected_counts[group]:
            break
        index = members[group].pop()
        if not members[group]:
            del members[group]
        if index not in selected:
            selected[index] = None
            selected_counts.update(groups[index])
    return list(selected)


def select_images(
    candidates: Sequence[ImageAttributes], count: int, classes: Sequence[str], labelled: bool
) -> tuple[list[ImageAttributes], Coverage]:
    brightness = np.array([image.brightness for image in candidates])
    bin_indices = np.digitize(
        brightness, np.linspace(brightness.min(), brightness.max(), len(_BRIGHTNESS_BINS) + 1)[1:-1]
    )
    groups = [
        [
            *(("class", classes[class_id]) for class_id in sorted(image.class_ids)),
            *(("size", size) for size in sorted(image.sizes)),
            ("brightness", _BRIGHTNESS_BINS[bin_index]),
            *([] if image.class_ids else [("good", "")]),
        ]
        for image, bin_index in zip(candidates, bin_indices)
    ]
    indices = select_stratified(groups, count)
    available = Counter(group for image_groups in groups for group in image_groups)
    selected_counts = Counter(group for index in indices for group in groups[index])

    def count_by_group(kind: str, names: Iterable[str]) -> dict[str, tuple[int, int]]:
        return {name: (selected_counts[kind, name], available[kind, name]) for name in names}

    coverage = Coverage(
        images=len(indices),
        available=len(candidates),
        labelled=labelled,
        classes=count_by_group("class", classes),
        sizes=count_by_group("size", MAX_SIDE_BY_SIZE),
        brightness=count_by_group("brightness", _BRIGHTNESS_BINS),
        good=count_by_group("good", [""])[""],
    )
    return [candidates[index] for index in indices], coverage
