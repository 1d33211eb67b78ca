"""COCO: one JSON file for many images. A listed image without annotations is a good part."""

from __future__ import annotations

from collections import Counter
from typing import Any, Collection, Iterable, List, Optional, Union

import msgspec

from flawline.data.annotations import BoxAnnotation, ParseResult, RawAnnotation, get_polygon_bounds, get_rotated_bounds
from flawline.data.config import normalize_class_name
from flawline.data.directory import DatasetDirectory

NAME = "COCO"
_Id = Union[int, str]


class _CocoImage(msgspec.Struct):
    id: _Id
    file_name: str
    width: Optional[float] = None
    height: Optional[float] = None


class _CocoCategory(msgspec.Struct):
    id: int
    name: Union[str, int]
    supercategory: Any = None


class _CocoAnnotation(msgspec.Struct):
    image_id: _Id
    category_id: int
    bbox: Optional[List[float]] = None
    segmentation: Any = None
    attributes: Any = None


class _CocoDocument(msgspec.Struct):
    images: List[_CocoImage]
    categories: List[_CocoCategory]
    annotations: List[_CocoAnnotation]


def has_labels(directory: DatasetDirectory, image_paths: Collection[str]) -> bool:
    return bool(_find_documents(directory))


def read_labels(directory: DatasetDirectory, image_paths: Collection[str]) -> ParseResult:
    directory.issues += directory.json_files.parse_errors
    classes: list[tuple[int, str]] = []
    annotations: list[RawAnnotation] = []
    for label_path, raw_document in _find_documents(directory).items():
        with directory.issues.capture_read_errors(label_path):
            document = msgspec.convert(raw_document, _CocoDocument, strict=False)
            categories = document.categories
            _require_unique_ids("category", (category.id for category in categories))
            _require_unique_ids("image", (image.id for image in document.images))
            names = {category.id: normalize_class_name(str(category.name)) for category in categories}
            annotations += _read_annotations(directory, label_path, document, names)
            # Roboflow adds the project's name as an unused supercategory of the real classes.
            parents = {
                str(category.supercategory) for category in categories if category.supercategory != category.name
            }
            used_ids = {annotation.category_id for annotation in document.annotations}
            classes += [
                (class_id, name) for class_id, name in names.items() if class_id in used_ids or name not in parents
            ]
    return ParseResult(list(dict.fromkeys(name for _, name in sorted(classes))), annotations)


def _find_documents(directory: DatasetDirectory) -> dict[str, dict[str, Any]]:
    """A file without `annotations` only lists images, as for an unlabelled test split, and is skipped."""
    documents = directory.get_json_objects("annotations")
    return {path: document for path, document in documents.items() if "images" in document or "categories" in document}


def _require_unique_ids(object_type: str, ids: Iterable[_Id]) -> None:
    for most_common_id, count in Counter(map(str, ids)).most_common(1):
        if count > 1:
            raise ValueError(f"the {object_type} id {most_common_id} is used twice")


def _read_annotations(
    directory: DatasetDirectory, label_path: str, document: _CocoDocument, names: dict[int, str]
) -> Iterable[RawAnnotation]:
    boxes_by_image: dict[str, list[BoxAnnotation]] = {str(image.id): [] for image in document.images}
    for index, annotation in enumerate(document.annotations):
        try:
            if str(annotation.image_id) not in boxes_by_image:
                raise ValueError(f"its image_id {annotation.image_id!r} is not among the images")
            if annotation.category_id not in names:
                raise ValueError(f"its category_id {annotation.category_id} is not among the categories")
            boxes_by_image[str(annotation.image_id)].append(_parse_box(annotation, names[annotation.category_id]))
        except ValueError as error:
            directory.issues.add("bad row", label_path, f"has an error at annotations[{index}]: {error}", "Correct it.")

    split = directory.get_label_file_split(label_path)
    for image in document.images:
        if image_path := directory.find_listed_image(label_path, image.file_name, split):
            size_wh = image.width or 0, image.height or 0
            yield RawAnnotation(image_path, label_path, boxes_by_image[str(image.id)], size_wh, split)


def _parse_box(annotation: _CocoAnnotation, class_name: str) -> BoxAnnotation:
    if not annotation.bbox:
        if not isinstance(annotation.segmentation, list):
            raise ValueError("it has neither a bbox nor a polygon")
        polygons = msgspec.convert(annotation.segmentation, List[List[float]], strict=False)
        xs, ys = ([value for polygon in polygons for value in polygon[axis::2]] for axis in (0, 1))
        return get_polygon_bounds(class_name, xs, ys)
    if len(annotation.bbox) != 4:
        raise ValueError("its bbox is not [x, y, width, height]")
    x, y, width, height = annotation.bbox
    rotation = annotation.attributes.get("rotation") if isinstance(annotation.attributes, dict) else None
    degrees = msgspec.convert(rotation or 0, float, strict=False)
    return BoxAnnotation(class_name, get_rotated_bounds((x, y, x + width, y + height), degrees))
