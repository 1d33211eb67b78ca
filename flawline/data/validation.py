"""Validation of one or several datasets in any mix of formats, with every issue collected."""

from __future__ import annotations

import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, Sequence, Union

from flawline.core.arguments import PathLike, validate_choice
from flawline.core.errors import FlawlineError
from flawline.core.image_statistics import MISALIGNED_DESCRIPTION, find_misaligned_images
from flawline.core.outliers import get_max_outlier_count
from flawline.data.annotations import RawAnnotation, ValidatedSample
from flawline.data.box_validation import normalize_boxes
from flawline.data.directory import DatasetDirectory
from flawline.data.image_scan import ImageMetadata, scan_images
from flawline.data.issues import IssueList
from flawline.data.reader import read_dataset
from flawline.data.split import generate_split, remove_split_leaks

DatasetPaths = Union[PathLike, Sequence[PathLike]]  # each a dataset's directory or its data.yaml
UnlabelledPolicy = Union[Literal["good"], None]  # None excludes images without a label file


@dataclass(frozen=True)
class DatasetValidation:
    roots: list[Path]
    format: str  # the names of all formats that were read, joined by " + "
    classes: list[str]
    annotations: list[RawAnnotation]  # every image as written; the `good` directory counts as a split of that name
    samples: list[ValidatedSample]
    made_split: bool
    issues: IssueList

    @property
    def bit_depth(self) -> int:
        return max((sample.metadata.bit_depth for sample in self.samples), default=8)


def parse_dataset_paths(data: DatasetPaths) -> list[Path]:
    """One path or several, as a list without repeats."""
    values: Sequence[Any] = data if isinstance(data, (list, tuple)) else [data]
    if not values or not all(isinstance(value, (str, os.PathLike)) for value in values):
        raise FlawlineError(
            f"data cannot be {data!r}", "Give a dataset's directory or its data.yaml, or a list of them."
        )
    return list(dict.fromkeys(map(Path, values)))


def validate_dataset(
    data: DatasetPaths, unlabelled: UnlabelledPolicy = None, exhaustive: bool = False
) -> DatasetValidation:
    """Join the datasets' classes by name. Each dataset keeps its own splits, declared or generated.

    `exhaustive` searches for unread label files even if every image has labels. Raises FlawlineError only if there is
    nothing to validate.
    """
    unlabelled_are_good = unlabelled is not None and validate_choice("unlabelled", unlabelled, ["good"]) == "good"
    directories = [DatasetDirectory(path, unlabelled_are_good) for path in parse_dataset_paths(data)]
    directories = list({(directory.root, directory.config.path): directory for directory in directories}.values())
    datasets = [read_dataset(directory, len(directories) > 1, exhaustive) for directory in directories]
    issues = IssueList(issue for directory in directories for issue in directory.issues)
    annotations = [annotation for dataset in datasets for annotation in dataset.annotations]
    image_paths = {item.image_path: None for item in annotations if item.is_usable or item.suggests_defect}
    metadata_by_path = scan_images(list(image_paths), issues)
    _remove_misaligned_images(metadata_by_path, issues)
    defective_paths = {
        metadata_by_path[item.image_path].content_hash: item.image_path
        for item in annotations
        if (item.suggests_defect or (item.is_usable and item.boxes)) and item.image_path in metadata_by_path
    }

    samples: list[ValidatedSample] = []
    made_split = False
    for dataset in datasets:
        dataset_samples = _validate_samples(dataset.annotations, metadata_by_path, defective_paths, issues)
        dataset_samples = remove_split_leaks(dataset_samples, issues)
        split_samples = generate_split(dataset_samples, dataset.allow_pooling)
        samples += split_samples or dataset_samples
        made_split = made_split or split_samples is not None
    if len(datasets) > 1:
        samples = remove_split_leaks(samples, issues)
    roots = [directory.root for directory in directories]
    classes = list(dict.fromkeys(name for dataset in datasets for name in dataset.classes))
    _check_classes(roots[0], classes, samples, issues)
    format_name = " + ".join(dict.fromkeys(name for dataset in datasets for name in dataset.format_names))
    unique_issues = IssueList(dict.fromkeys(issues))
    return DatasetValidation(roots, format_name, classes, annotations, samples, made_split, unique_issues)


def _remove_misaligned_images(metadata_by_path: dict[str, ImageMetadata], issues: IssueList) -> None:
    """Record errors if misaligned 16-bit files would darken more than a few images: the others, or themselves."""
    bits_by_path = {path: metadata.value_bits for path, metadata in metadata_by_path.items() if metadata.value_bits}
    paths = list(bits_by_path)
    shifted_paths = [paths[index] for index in find_misaligned_images(list(bits_by_path.values()))]
    misaligned_paths = shifted_paths or _find_rescaled_images({path: metadata_by_path[path] for path in paths})
    if not misaligned_paths:
        return
    bit_depth = max((metadata_by_path[path].bit_depth for path in set(paths).difference(misaligned_paths)), default=16)
    are_many = len(misaligned_paths) > get_max_outlier_count(len(paths))
    for path in misaligned_paths:
        if are_many or metadata_by_path[path].bit_depth > bit_depth:
            remedy = f"One bit depth scales all images: shift it to the others' {bit_depth} bits, or remove it."
            issues.add("misaligned", path, f"is {MISALIGNED_DESCRIPTION}", remedy)
            del metadata_by_path[path]


def _find_rescaled_images(metadata_by_path: dict[str, ImageMetadata]) -> list[str]:
    """The few images whose median is beyond the bit depth of all others. A bright defect leaves the median in range."""
    paths = sorted(metadata_by_path, key=lambda path: metadata_by_path[path].bit_depth, reverse=True)
    for count in range(1, get_max_outlier_count(len(paths)) + 1):
        if all(
            metadata_by_path[path].median_value >> metadata_by_path[paths[count]].bit_depth for path in paths[:count]
        ):
            return paths[:count]
    return []


def _validate_samples(
    annotations: list[RawAnnotation],
    metadata_by_path: dict[str, ImageMetadata],
    defective_paths: dict[str, str],
    issues: IssueList,
) -> list[ValidatedSample]:
    """No image with a content hash in `defective_paths` is a good part, even if the defective copy is excluded."""
    samples = []
    for annotation in annotations:
        if annotation.is_usable and (metadata := metadata_by_path.get(annotation.image_path)):
            boxes = normalize_boxes(annotation, metadata.size_wh, issues)
            if not annotation.boxes and (copy_path := defective_paths.get(metadata.content_hash)):
                cause = f"is excluded, since it has no box but its duplicate {copy_path} has defects"
                remedy = "Keep one, with all its defects labelled."
                issues.add("conflicting copies", annotation.image_path, cause, remedy)
            elif boxes or not annotation.boxes:  # an image whose boxes are all invalid is not a good part
                samples.append(ValidatedSample(annotation, boxes, metadata, annotation.split))
    return samples


def _check_classes(root: Path, classes: list[str], samples: list[ValidatedSample], issues: IssueList) -> None:
    class_splits = {(box.class_name, sample.split) for sample in samples for box in sample.boxes}
    if not class_splits and not any(issue.is_error for issue in issues):
        unreviewed_issue = next((issue for issue in issues if issue.kind == "unreviewed"), None)
        if unreviewed_issue:
            issues.add("no boxes", root, "has no reviewed box on any image", unreviewed_issue.remedy)
        else:
            issues.add("no boxes", root, "has no box on any image", "Label some defects.")
    expected_splits = ["train", "val"] if any(sample.split == "train" for sample in samples) else []
    spellings: dict[str, str] = {}
    for name in classes:
        if missing_splits := [split for split in expected_splits if (name, split) not in class_splits]:
            effect = "learned" if "train" in missing_splits else "evaluated"
            cause = f"has no {name!r} box in {' or '.join(missing_splits)}, so that class cannot be {effect}"
            issues.add("missing class", root, cause, "Add some.")
        if (other_name := spellings.setdefault("".join(name.casefold().replace("_", " ").split()), name)) != name:
            cause = f"has both the classes {other_name!r} and {name!r}"
            issues.add("similar classes", root, cause, "If they are one class, use one spelling.")
