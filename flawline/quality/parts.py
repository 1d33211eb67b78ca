"""Grouping images into parts, the units that pass or fail."""

from __future__ import annotations

import re
from dataclasses import dataclass
from pathlib import Path
from typing import AbstractSet, Hashable, Iterable, NamedTuple, Sequence

import numpy as np

from flawline.core.acceptance_rules import RuleViolation, find_violations
from flawline.core.detections import Detections, Labels
from flawline.core.errors import FlawlineError
from flawline.core.inference import InferenceOutput
from flawline.core.postprocess import Thresholds


class EvaluationImage(NamedTuple):
    path: Path
    ground_truth: Labels  # in frame pixels
    image_hashes: AbstractSet[str]
    labelled: bool  # False for an image from a directory of good parts
    output: InferenceOutput | None = None  # once inspected; it stores the scale of the rules' sizes in this frame
    part_key: str | None = None  # shared by the exposures or augmented copies of one part

    def find_violations(self, boxes: Detections | Labels, thresholds: Thresholds) -> list[RuleViolation]:
        """The rules that this image's labels or detections break."""
        if self.output is not None:
            return self.output.find_violations(boxes.boxes, boxes.class_ids, thresholds)
        return find_violations(boxes.boxes, boxes.class_ids, thresholds.benign, thresholds.rules)


@dataclass(frozen=True, eq=False)
class Parts:
    """A part is defective if the labels of any of its images break a rule, and fails if any of its images fails."""

    images: Sequence[EvaluationImage]
    part_indices: np.ndarray  # (images,)

    @classmethod
    def from_images(cls, images: Sequence[EvaluationImage], group: str | None = None) -> Parts:
        """Duplicate images are one part, and so are images in whose names the pattern `group` matches the same text.

        Without `group`, images with the same `part_key` are one part. A name never groups an image from a directory
        of good parts with a labelled image.
        """
        keys = [[*image.image_hashes, *_get_name_keys(image, group)] for image in images]
        return cls(images, _find_connected_components(keys))

    def __len__(self) -> int:
        return int(self.part_indices.max(initial=-1)) + 1

    def get_defective_mask(self, thresholds: Thresholds) -> np.ndarray:
        """(parts,) whether the labels fail the part under the rules and no-defect classes of `thresholds`."""
        violations = [image.find_violations(image.ground_truth, thresholds) for image in self.images]
        return self.reduce_max(np.array(list(map(bool, violations)), bool))

    def get_hash_mask(self, image_hashes: AbstractSet[str]) -> np.ndarray:
        """(parts,) whether any image of the part has one of `image_hashes`."""
        return self.reduce_max(np.array([not image.image_hashes.isdisjoint(image_hashes) for image in self.images]))

    def get_paths(self, part_mask: np.ndarray) -> list[Path]:
        """The first image of each part that `part_mask`, a mask or an index array, selects."""
        return [self.images[index].path for index in np.unique(self.part_indices, return_index=True)[1][part_mask]]

    def reduce_max(self, image_values: np.ndarray) -> np.ndarray:
        """(parts, ...) maxima of (images, ...) booleans or non-negative numbers."""
        part_values = np.zeros((len(self), *image_values.shape[1:]), image_values.dtype)
        np.maximum.at(part_values, self.part_indices, image_values)
        return part_values


def _get_name_keys(image: EvaluationImage, group: str | None) -> list[Hashable]:
    if group:
        return [(image.labelled, _extract_part_name(image.path, group))]
    # `part_key` is inferred and may span consecutive parts. A false reject must not count as a caught defect.
    return [(image.labelled, len(image.ground_truth) > 0, image.part_key)] if image.part_key else []


def _extract_part_name(path: Path, group: str) -> tuple[str, ...]:
    try:
        match = re.search(group, path.absolute().as_posix() if "/" in group else path.name)
    except re.error as error:
        raise FlawlineError(f"group {group!r} is not a regular expression: {error}", "Try '^(.+)_'.") from error
    if not match or not any(name := match.groups() or (match.group(),)):
        raise FlawlineError(
            f"has no part name that matches the group pattern {group!r}",
            "Give a pattern that matches every file: '^(.+)_' extracts part17 from part17_top.png.",
            path,
        )
    return name


def _find_connected_components(keys: Sequence[Iterable[Hashable]]) -> np.ndarray:
    """A component index for each item, where items with a common key are connected (union-find)."""
    parents = list(range(len(keys)))

    def find_root(item: int) -> int:
        while parents[item] != item:
            parents[item] = parents[parents[item]]
            item = parents[item]
        return item

    first_item_by_key: dict[Hashable, int] = {}
    for item, item_keys in enumerate(keys):
        for key in item_keys:
            parents[find_root(item)] = find_root(first_item_by_key.setdefault(key, item))
    return np.unique([find_root(item) for item in range(len(keys))], return_inverse=True)[1]
