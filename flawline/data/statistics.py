"""The result of a dataset check: counts by split and class, defect sizes and issues."""

from __future__ import annotations

from collections import Counter, defaultdict
from typing import Dict, List, Optional, Tuple

import msgspec
import numpy as np
from msgspec.structs import replace

from flawline.core.files import make_printable
from flawline.core.letterbox import compute_fit_scale
from flawline.data.issues import DatasetIssue
from flawline.data.paths import GOOD_DIRECTORY, SPLITS
from flawline.data.validation import DatasetValidation

STRIDES = (4, 8, 16, 32)
MAX_DEFAULT_INPUT_SIDE = 640


class SplitCounts(msgspec.Struct):
    """Counts as written in the dataset; `used_*` are the counts after repairs and exclusions."""

    images: int = 0
    boxes: int = 0
    labelled: int = 0  # images with at least one box
    good: int = 0
    unlabelled: int = 0
    used_images: int = 0
    used_boxes: int = 0
    unreviewed: int = 0  # images with unreviewed labels that a model wrote


class ClassCounts(msgspec.Struct, frozen=True):
    name: str
    boxes: Dict[str, int]  # used boxes, by split
    median_side: Optional[float]  # of the boxes' shorter sides, in network input pixels
    below_stride: Dict[int, int]  # the number of boxes whose shorter side is below each stride


class DatasetSummary(msgspec.Struct, frozen=True):
    images: int
    boxes: int
    classes: List[str]
    format: str
    splits: Dict[str, SplitCounts]
    made_split: bool
    extra_good_images: int = msgspec.field(name="good_folder")  # defect-free images in no split
    bit_depth: int
    input_hw: Tuple[int, int]  # the input size that box sizes refer to
    by_class: List[ClassCounts]
    issues: List[DatasetIssue] = msgspec.field(name="problems")  # errors first

    @property
    def errors(self) -> list[DatasetIssue]:
        """The issues for which training, export and evaluation refuse the dataset."""
        return [issue for issue in self.issues if issue.is_error]

    @property
    def warnings(self) -> list[DatasetIssue]:
        return [issue for issue in self.issues if not issue.is_error]

    def __repr__(self) -> str:
        return (
            f"DatasetSummary(format={self.format!r}, images={self.images}, boxes={self.boxes}, "
            f"classes={len(self.classes)}, errors={len(self.errors)}, warnings={len(self.warnings)})"
        )


def get_default_input_size(validation: DatasetValidation) -> tuple[int, int]:
    """A square with the longest image side, up to MAX_DEFAULT_INPUT_SIDE."""
    side = max((max(sample.metadata.size_wh) for sample in validation.samples), default=MAX_DEFAULT_INPUT_SIDE)
    return (min(side, MAX_DEFAULT_INPUT_SIDE),) * 2


def summarize_dataset(validation: DatasetValidation, input_hw: tuple[int, int] | None = None) -> DatasetSummary:
    counts_by_split: dict[str, SplitCounts] = defaultdict(SplitCounts)
    # A generated split moves an image after it was counted as written.
    moved_splits = {
        sample.annotation.image_path: sample.split
        for sample in validation.samples
        if sample.split != sample.annotation.split
    }
    for annotation in validation.annotations:
        counts = counts_by_split[annotation.split]
        if annotation.image_path in moved_splits:
            counts = counts_by_split[moved_splits.pop(annotation.image_path)]
        counts.images += 1
        counts.boxes += len(annotation.boxes)
        counts.labelled += bool(annotation.boxes)
        counts.good += annotation.is_usable and not annotation.boxes
        counts.unlabelled += annotation.status == "unlabelled"
        counts.unreviewed += annotation.status == "unreviewed"
    for sample in validation.samples:
        counts_by_split[sample.split].used_images += 1
        counts_by_split[sample.split].used_boxes += len(sample.boxes)
    splits = {name: counts_by_split[name] for name in SPLITS if counts_by_split[name].images}
    input_hw = input_hw or get_default_input_size(validation)
    return DatasetSummary(
        images=sum(counts.images for counts in splits.values()),
        boxes=sum(counts.boxes for counts in splits.values()),
        classes=validation.classes,
        format=validation.format,
        splits=splits,
        made_split=validation.made_split,
        extra_good_images=counts_by_split[GOOD_DIRECTORY].used_images,
        bit_depth=validation.bit_depth,
        input_hw=input_hw,
        by_class=_count_by_class(validation, list(splits), input_hw),
        issues=[
            replace(issue, path=make_printable(issue.path), cause=make_printable(issue.cause))
            for issue in sorted(validation.issues, key=lambda issue: not issue.is_error)
        ],
    )


def _count_by_class(validation: DatasetValidation, splits: list[str], input_hw: tuple[int, int]) -> list[ClassCounts]:
    box_counts = Counter((box.class_name, sample.split) for sample in validation.samples for box in sample.boxes)
    shorter_sides = defaultdict(list)
    for sample in validation.samples:
        width, height = sample.metadata.size_wh
        scale = compute_fit_scale((height, width), input_hw)
        for box in sample.boxes:
            x1, y1, x2, y2 = box.corners
            shorter_sides[box.class_name].append(scale * min((x2 - x1) * width, (y2 - y1) * height))
    rounded_sides = {name: np.round(shorter_sides[name], 1) for name in validation.classes}
    return [
        ClassCounts(
            name,
            {split: box_counts[name, split] for split in splits},
            round(float(np.median(sides)), 1) if len(sides) else None,
            {stride: int((sides < stride).sum()) for stride in STRIDES},
        )
        for name, sides in rounded_sides.items()
    ]
