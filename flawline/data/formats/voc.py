"""Pascal VOC: one XML file per image. Corners are not shifted by one, since labelling tools save them 0-based."""

from __future__ import annotations

from typing import Collection
from xml.etree.ElementTree import Element

from flawline.core.progress import track_progress
from flawline.data.annotations import BoxAnnotation, ParseResult, RawAnnotation, get_rotated_bounds
from flawline.data.config import normalize_class_name
from flawline.data.directory import DatasetDirectory
from flawline.data.formats.xml_files import contains_element, parse_number, parse_xml

NAME = "Pascal VOC"


def has_labels(directory: DatasetDirectory, image_paths: Collection[str]) -> bool:
    return any(contains_element(path, "annotation") for path in directory.list_files(".xml"))


def read_labels(directory: DatasetDirectory, image_paths: Collection[str]) -> ParseResult:
    annotations = []
    for label_path in track_progress(directory.list_files(".xml"), "Reading labels"):
        with directory.issues.capture_read_errors(label_path):
            root = parse_xml(label_path)
            if root.tag != "annotation":
                continue
            boxes = [_parse_box(element) for element in root.iter("object")]
            size_wh = _read_number(root, "size/width", "0"), _read_number(root, "size/height", "0")
            if image_path := directory.find_sidecar_image(label_path, root.findtext("filename", "").strip()):
                annotation = RawAnnotation(image_path, label_path, boxes, size_wh)
                if not boxes and root.findtext("segmented", "").strip() == "1":  # its mask, if present, replaces this
                    annotation = annotation.mark_excluded(
                        f"{label_path} refers to a mask in SegmentationClass that is missing"
                    )
                annotations.append(annotation)
    return ParseResult([], annotations)


def _parse_box(element: Element) -> BoxAnnotation:
    x1, y1, x2, y2 = (_read_number(element, f"bndbox/{tag}") for tag in ("xmin", "ymin", "xmax", "ymax"))
    degrees = _read_number(element, "attributes/attribute[name='rotation']/value", "0")
    class_name = normalize_class_name(element.findtext("name", ""))
    return BoxAnnotation(class_name, get_rotated_bounds((x1, y1, x2, y2), degrees))


def _read_number(element: Element, xpath: str, default: str = "") -> float:
    return parse_number(f"<{xpath}>", element.findtext(xpath, "").strip() or default)
