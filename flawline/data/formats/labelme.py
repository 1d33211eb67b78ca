"""LabelMe: one JSON file per image. Each shape, or each group of shapes, becomes its bounding box."""

from __future__ import annotations

import math
from collections import defaultdict
from typing import Any, Collection, Dict, List, Optional, Tuple, Union

import msgspec

from flawline.data.annotations import BoxAnnotation, ParseResult, RawAnnotation, get_polygon_bounds
from flawline.data.config import normalize_class_name
from flawline.data.directory import DatasetDirectory
from flawline.data.formats.image_tags import apply_image_tags

NAME = "LabelMe"


class _LabelMeShape(msgspec.Struct):
    label: Union[str, int]
    points: List[Tuple[float, float]]
    shape_type: Optional[str] = None
    group_id: Optional[int] = None


class _LabelMeDocument(msgspec.Struct, rename="camel"):
    shapes: List[_LabelMeShape]
    flags: Optional[Dict[str, Any]] = None
    image_path: Optional[str] = None
    image_width: Optional[float] = None
    image_height: Optional[float] = None


def has_labels(directory: DatasetDirectory, image_paths: Collection[str]) -> bool:
    return bool(directory.get_json_objects("shapes"))


def read_labels(directory: DatasetDirectory, image_paths: Collection[str]) -> ParseResult:
    directory.issues += directory.json_files.parse_errors
    annotations = []
    for label_path, raw_document in directory.get_json_objects("shapes").items():
        with directory.issues.capture_read_errors(label_path):
            document = msgspec.convert(raw_document, _LabelMeDocument, strict=False)
            boxes = _parse_boxes(document.shapes)
            if image_path := directory.find_sidecar_image(label_path, document.image_path or ""):
                size_wh = document.image_width or 0, document.image_height or 0
                tags = [name for name, is_set in (document.flags or {}).items() if is_set]
                annotations.append(apply_image_tags(RawAnnotation(image_path, label_path, boxes, size_wh), tags))
    return ParseResult([], annotations)


def _parse_boxes(shapes: list[_LabelMeShape]) -> list[BoxAnnotation]:
    points_by_group: dict[tuple[str, int], list[tuple[float, float]]] = defaultdict(list)
    for index, shape in enumerate(shapes):
        group_id = ~index if shape.group_id is None else shape.group_id
        points_by_group[normalize_class_name(str(shape.label)), group_id] += _get_extreme_points(shape)
    return [
        get_polygon_bounds(class_name, [x for x, _ in points], [y for _, y in points])
        for (class_name, _), points in points_by_group.items()
    ]


def _get_extreme_points(shape: _LabelMeShape) -> list[tuple[float, float]]:
    if shape.shape_type == "circle" and len(shape.points) == 2:
        centers, radius = shape.points[:1], math.dist(*shape.points)
    elif shape.shape_type in ("line", "linestrip"):
        centers, radius = shape.points, 0.5  # one pixel wide, so that a horizontal scratch has an area
    else:
        return shape.points
    return [(x + offset, y + offset) for x, y in centers for offset in (-radius, radius)]
