"""Reading of every label format in one directory, merged into one list of annotations per image."""

from __future__ import annotations

from collections import defaultdict
from dataclasses import dataclass, field
from pathlib import Path
from typing import Collection

from msgspec.structs import replace

from flawline.core.label_review import is_unreviewed
from flawline.data.annotations import DEFAULT_CLASS, BoxAnnotation, RawAnnotation
from flawline.data.directory import DatasetDirectory
from flawline.data.formats import list_formats, voc, voc_masks, yolo
from flawline.data.review_markers import find_review_markers, has_legacy_archive_name, has_legacy_archive_rows
from flawline.data.split_discovery import is_in_good_directory


@dataclass
class MergedLabels:
    format_names: list[str] = field(default_factory=list)
    classes: list[str] = field(default_factory=list)  # the declared ones, in order
    # Several annotations of one image come from different files of one format, as for an image in two splits.
    annotations_by_image: dict[str, list[RawAnnotation]] = field(default_factory=dict)
    read_paths: set[str] = field(default_factory=set)
    is_complete: bool = False  # data.yaml lists the images, and each has a YOLO file: no other file was opened


def read_all_labels(directory: DatasetDirectory, image_paths: Collection[str]) -> MergedLabels:
    """Each image gets its labels from the first format that has usable ones.

    A later format that adds nothing is discarded with its issues, so that an outdated export blocks no dataset.
    """
    merged = MergedLabels()
    markers = find_review_markers(directory.root, image_paths)
    for image_path in filter(has_legacy_archive_name, image_paths):
        if not is_in_good_directory(directory, image_path):
            markers.setdefault(image_path, [])
    for image_path in markers:
        merged.annotations_by_image[image_path] = [RawAnnotation(image_path, "", [], status="unreviewed")]
    for label_format in list_formats(directory, image_paths):
        if label_format is not yolo and not label_format.has_labels(directory, image_paths):
            continue
        issue_count = len(directory.issues)
        result = label_format.read_labels(directory, image_paths)
        annotations = [annotation for annotation in result.annotations if annotation.image_path in image_paths]
        if label_format is yolo and markers:
            merged.read_paths.update(annotation.label_path for annotation in annotations)
            annotations = [
                _apply_markers(item, markers[item.image_path]) if item.image_path in markers else item
                for item in annotations
            ]
        is_supplement = label_format is voc_masks and voc.NAME in merged.format_names
        has_added = _merge_annotations(merged.annotations_by_image, annotations, is_supplement)
        if has_added or is_supplement or not merged.format_names:
            merged.format_names.append(label_format.NAME)
            merged.classes += result.classes
            merged.read_paths.update(annotation.label_path for annotation in result.annotations)
        else:
            del directory.issues[issue_count:]
            merged.read_paths.update(item.label_path for item in annotations if not item.is_usable)
        if label_format is yolo and directory.config.split_paths:
            merged.is_complete = not markers and len(merged.annotations_by_image) == len(image_paths)
            if merged.is_complete:
                break
    return merged


def _apply_markers(annotation: RawAnnotation, marker_paths: list[Path]) -> RawAnnotation:
    """`marker_paths` is empty for an image of an archive that predates the markers."""
    label_path = Path(annotation.label_path)
    if marker_paths:
        is_model_written = any(is_unreviewed(marker_path, label_path) for marker_path in marker_paths)
    else:
        is_model_written = has_legacy_archive_rows(label_path)
    return replace(annotation, boxes=[], status="unreviewed") if is_model_written else annotation


def _merge_annotations(
    annotations_by_image: dict[str, list[RawAnnotation]], annotations: list[RawAnnotation], is_supplement: bool
) -> bool:
    """Merge one format's `annotations` in place. Returns whether they label any further image."""
    additions = defaultdict(list)
    for annotation in annotations:
        earlier = annotations_by_image.get(annotation.image_path)
        if earlier is None or (not earlier[0].is_usable and _rank_evidence(annotation) > _rank_evidence(earlier[0])):
            additions[annotation.image_path].append(annotation)
        elif annotation.boxes and is_supplement:
            annotations_by_image[annotation.image_path] = [_add_uncovered_boxes(item, annotation) for item in earlier]
        elif annotation.boxes and not earlier[0].boxes:
            reason = f"it has defects in {annotation.label_path} but none in {earlier[0].label_path}"
            annotations_by_image[annotation.image_path] = [earlier[0].mark_excluded(reason, suggests_defect=True)]
        elif annotation.suggests_defect and not earlier[0].boxes:
            annotations_by_image[annotation.image_path] = [annotation]
    for image_path, added in additions.items():
        if len(added) > 1:
            strongest = max(added, key=_rank_evidence)
            added = [item for item in added if item.is_usable] if strongest.is_usable else [strongest]
        annotations_by_image[image_path] = added
    return bool(additions)


def _rank_evidence(annotation: RawAnnotation) -> int:
    """Boxes outrank a sign of a defect, which outranks a good part, which outranks missing or unreviewed labels."""
    if annotation.is_usable:
        return 3 if annotation.boxes else 1
    return 2 if annotation.suggests_defect else 0


def _add_uncovered_boxes(annotation: RawAnnotation, mask_annotation: RawAnnotation) -> RawAnnotation:
    """Add the mask's regions, except those that one of the annotation's boxes already describes."""
    if not annotation.boxes:
        return replace(mask_annotation, split=annotation.split)
    width, height = annotation.size_wh if min(annotation.size_wh) > 0 else mask_annotation.size_wh
    x_scale, y_scale = width / mask_annotation.size_wh[0], height / mask_annotation.size_wh[1]
    boxes = list(annotation.boxes)
    for region in mask_annotation.boxes:
        x1, y1, x2, y2 = region.corners
        region = BoxAnnotation(region.class_name, (x1 * x_scale, y1 * y_scale, x2 * x_scale, y2 * y_scale))
        if not any(_is_covered(region, box) for box in annotation.boxes):
            boxes.append(region)
    return replace(annotation, boxes=boxes)


def _is_covered(region: BoxAnnotation, box: BoxAnnotation) -> bool:
    """Whether `box` has the region's class and contains at least half of it."""
    (x1, y1, x2, y2), (left, top, right, bottom) = region.corners, box.corners
    intersection = max(min(x2, right) - max(x1, left), 0) * max(min(y2, bottom) - max(y1, top), 0)
    return region.class_name in (box.class_name, DEFAULT_CLASS) and 2 * intersection >= (x2 - x1) * (y2 - y1)
