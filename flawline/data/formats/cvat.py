"""CVAT for images 1.1: one XML file for many images. A listed image without shapes is a good part."""

from __future__ import annotations

import math
from typing import Collection
from xml.etree.ElementTree import Element

from msgspec.structs import replace

from flawline.data.annotations import (
    BoxAnnotation,
    ParseResult,
    RawAnnotation,
    get_ellipse_bounds,
    get_polygon_bounds,
    get_rotated_bounds,
)
from flawline.data.config import normalize_class_name
from flawline.data.directory import DatasetDirectory
from flawline.data.formats.image_tags import apply_image_tags
from flawline.data.formats.xml_files import contains_element, parse_number, parse_xml
from flawline.data.paths import parse_split_name

NAME = "CVAT XML"


def has_labels(directory: DatasetDirectory, image_paths: Collection[str]) -> bool:
    return any(contains_element(path, "annotations") for path in directory.list_files(".xml"))


def read_labels(directory: DatasetDirectory, image_paths: Collection[str]) -> ParseResult:
    classes, annotations = [], []
    for label_path in directory.list_files(".xml"):
        if not contains_element(label_path, "annotations"):
            continue
        with directory.issues.capture_read_errors(label_path):
            root = parse_xml(label_path)
            if root.tag != "annotations":
                continue
            if root.find("track") is not None:
                cause = "has video tracks, which flawline does not read"
                directory.issues.add("bad file", label_path, cause, "Export the task as `CVAT for images 1.1`.")
                continue
            tag_names = {tag.get("label") for tag in root.iterfind("image/tag")}
            for label in root.iterfind("meta/*/labels/label"):
                name = label.findtext("name", "")
                if label.findtext("type") != "tag" and name not in tag_names:
                    classes.append(normalize_class_name(name))
            is_prediction = root.findtext("meta/generator", "").startswith("flawline")  # CVAT does not export this tag
            for image in root.iterfind("image"):
                try:
                    if annotation := _read_image(directory, label_path, image):
                        annotations.append(
                            replace(annotation, boxes=[], status="unreviewed") if is_prediction else annotation
                        )
                except ValueError as error:
                    cause = f"has an error in the image {image.get('name')!r}: {error}"
                    directory.issues.add("bad row", label_path, cause, "Correct it.")
    return ParseResult(list(dict.fromkeys(classes)), annotations)


def _read_image(directory: DatasetDirectory, label_path: str, image: Element) -> RawAnnotation | None:
    boxes = [_parse_shape(shape) for shape in image if shape.tag != "tag"]
    size_wh = _read_attribute(image, "width", "0"), _read_attribute(image, "height", "0")
    split = parse_split_name(image.get("subset", "")) or directory.get_label_file_split(label_path)
    image_path = directory.find_listed_image(label_path, image.get("name", ""), split)
    if image_path is None:
        return None
    tags = [tag.get("label", "") for tag in image.iterfind("tag")]
    return apply_image_tags(RawAnnotation(image_path, label_path, boxes, size_wh, split), tags)


def _parse_shape(shape: Element) -> BoxAnnotation:
    class_name = normalize_class_name(shape.get("label", ""))
    degrees = _read_attribute(shape, "rotation", "0")
    if shape.tag == "box":
        x1, y1, x2, y2 = (_read_attribute(shape, name) for name in ("xtl", "ytl", "xbr", "ybr"))
        return BoxAnnotation(class_name, get_rotated_bounds((x1, y1, x2, y2), degrees))
    if shape.tag == "ellipse":
        x, y, x_radius, y_radius = (_read_attribute(shape, name) for name in ("cx", "cy", "rx", "ry"))
        return BoxAnnotation(class_name, get_ellipse_bounds(x, y, x_radius, y_radius, degrees))
    if shape.tag == "mask":  # its run lengths cover only this window, which CVAT fits to the pixels
        x, y, width, height = (_read_attribute(shape, name) for name in ("left", "top", "width", "height"))
        return BoxAnnotation(class_name, (x, y, x + width, y + height))
    if shape.tag not in ("polygon", "polyline", "points"):
        raise ValueError(f"flawline does not read <{shape.tag}> shapes")
    values = [parse_number("a point", text) for text in shape.get("points", "").replace(";", ",").split(",")]
    if len(values) % 2:
        raise ValueError(f"a <{shape.tag}> has an odd number of coordinates")
    offsets = (-0.5, 0.5) if shape.tag == "polyline" else (0,)  # a line is one pixel wide, so that it has an area
    xs, ys = ([value + offset for value in values[axis::2] for offset in offsets] for axis in (0, 1))
    return get_polygon_bounds(class_name, xs, ys)


def _read_attribute(element: Element, name: str, default: str = "") -> float:
    value = parse_number(f"`{name}` of <{element.tag}>", element.get(name, default))
    if not math.isfinite(value):
        raise ValueError(f"`{name}` of <{element.tag}> is {value}")
    return value
