"""Reading of one dataset directory: every image with its split and its labels, or the reason that it has none."""

from __future__ import annotations

from typing import NamedTuple

from msgspec.structs import replace

from flawline.core.errors import FlawlineError
from flawline.core.label_review import MARKER_DIRECTORY
from flawline.data.annotations import RawAnnotation
from flawline.data.directory import DatasetDirectory
from flawline.data.formats import masks
from flawline.data.issues import combine_errors
from flawline.data.label_merge import MergedLabels, read_all_labels
from flawline.data.paths import GOOD_DIRECTORY
from flawline.data.review_markers import has_legacy_archive_name
from flawline.data.split_discovery import discover_splits, is_in_good_directory
from flawline.data.unread_files import report_unread_files


class RawDataset(NamedTuple):
    format_names: list[str]
    classes: list[str]
    annotations: list[RawAnnotation]  # one for each image in each of its splits
    allow_pooling: bool  # whether it has MVTec AD's layout: masks, and splits that are only directory names


def read_dataset(directory: DatasetDirectory, is_one_of_several: bool, exhaustive: bool) -> RawDataset:
    """Issues go to `directory.issues`. Raises FlawlineError if it has no images, or no labels and needs some."""
    image_splits = discover_splits(directory)
    labels = read_all_labels(directory, image_splits) if image_splits else MergedLabels()
    unread_paths = {}
    if exhaustive or not labels.is_complete:
        unread_paths = report_unread_files(directory, labels.read_paths)
    if not labels.is_complete:
        mask_paths = directory.mask_files.paths - labels.annotations_by_image.keys()
        image_splits = {path: splits for path, splits in image_splits.items() if path not in mask_paths}
    if not (labels.format_names or labels.annotations_by_image):
        has_unread_files = any(issue.kind == "unread labels" for issue in directory.issues)
        are_good = directory.unlabelled_are_good or all(is_in_good_directory(directory, path) for path in image_splits)
        if not (image_splits and is_one_of_several and are_good) or has_unread_files:
            raise _make_no_labels_error(directory, len(image_splits))
    annotations = _assign_splits(directory, image_splits, labels)
    _resolve_unlabelled(directory, annotations, labels, unread_paths)
    used_classes = sorted({box.class_name for annotation in annotations for box in annotation.boxes})
    classes = [*labels.classes, *directory.config.class_names.values(), *used_classes]
    allow_pooling = masks.NAME in labels.format_names and not directory.config.split_paths
    return RawDataset(labels.format_names, classes, annotations, allow_pooling)


def _make_no_labels_error(directory: DatasetDirectory, image_count: int) -> FlawlineError:
    if error := combine_errors([*directory.issues, *directory.json_files.parse_errors]):
        return error
    if not image_count:
        return FlawlineError(
            "leads to no images", "Pass a dataset's directory.", directory.config.path or directory.root
        )
    cause = f"has {image_count} images but no labels"
    remedy = (
        "Pass the directory that contains both. YOLO's text files belong in a directory named `labels` beside "
        "`images`; COCO, CVAT XML, Label Studio JSON, Pascal VOC, LabelMe, CSV and masks may be anywhere within."
    )
    if unread_paths := [issue.path for issue in directory.issues if issue.kind == "unread labels"]:
        others = f" (and {len(unread_paths) - 1} more)" if len(unread_paths) > 1 else ""
        cause += f" that flawline reads: {unread_paths[0]}{others} has an unknown format or location"
    return FlawlineError(cause, remedy, directory.root)


def _assign_splits(
    directory: DatasetDirectory, image_splits: dict[str, list[str]], labels: MergedLabels
) -> list[RawAnnotation]:
    annotations = []
    for image_path, splits in image_splits.items():
        matches = labels.annotations_by_image.get(image_path) or [
            RawAnnotation(image_path, "", [], status="unlabelled")
        ]
        first = matches[0]
        for other in matches[1:]:
            if {(box.class_name, box.corners) for box in other.boxes} != {
                (box.class_name, box.corners) for box in first.boxes
            }:
                cause = f"and {first.label_path} give {image_path} different labels"
                directory.issues.add("ambiguous", other.label_path, cause, "Keep one of them.")
        if not (splits and directory.config.split_paths):
            splits = sorted({annotation.split for annotation in matches if annotation.split}) or splits
        if not splits:
            is_extra = image_path not in labels.annotations_by_image and is_in_good_directory(directory, image_path)
            # Mask datasets keep all their good parts in `good`, so those are needed for training.
            splits = [GOOD_DIRECTORY if is_extra and masks.NAME not in labels.format_names else "train"]
        annotations += [replace(first, split=split) for split in splits]
    return annotations


def _resolve_unlabelled(
    directory: DatasetDirectory, annotations: list[RawAnnotation], labels: MergedLabels, unread_paths: dict[str, str]
) -> None:
    """Mark each image without labels as good, in place, if the user declared it so. Report the others."""
    labelled_splits = {item.split for item in annotations if item.image_path in labels.annotations_by_image}
    reported_splits = set()
    for index, annotation in enumerate(annotations):
        image_path, split = annotation.image_path, annotation.split
        if annotation.status == "unreviewed":
            remedy = f"Correct an image's label file, or accept it by deleting its marker in `{MARKER_DIRECTORY}`."
            if annotation.label_path.lower().endswith(".xml"):
                remedy = f"Upload {annotation.label_path} to CVAT, review it, and use CVAT's export."
            elif has_legacy_archive_name(image_path):
                remedy = (
                    "It was archived without a marker. After a review, rename it and its label file, as with the "
                    "prefix `reviewed_`."
                )
            directory.issues.add(
                "unreviewed", image_path, "is excluded, since the model's labels are unreviewed", remedy
            )
        elif annotation.exclusion_reason:
            cause = f"is excluded, since {annotation.exclusion_reason}"
            directory.issues.add("unlabelled", image_path, cause, "Label its defects, or label it as a good part.")
        if image_path in labels.annotations_by_image:
            continue
        may_be_good = directory.unlabelled_are_good and (split in labelled_splits or not labels.format_names)
        if may_be_good or is_in_good_directory(directory, image_path):
            if unread_path := unread_paths.get(image_path):
                cause = f"is excluded, since {unread_path} was not read and may contain its labels"
                directory.issues.add("unlabelled", image_path, cause, "Convert that file, or remove it.")
            else:
                annotations[index] = replace(annotation, status="declared good")
        elif split in labelled_splits or split == "test" or not directory.config.split_paths:
            remedy = "Label it, or declare it good: put it in a directory named `good`, or pass `--unlabelled good`."
            directory.issues.add("unlabelled", image_path, "has no labels, so it is excluded", remedy)
        elif split not in reported_splits:
            reported_splits.add(split)
            cause = f"has no label file, and neither has any other image in {split}"
            directory.issues.add("no labels", image_path, cause, "Check the name of the label directory.")
