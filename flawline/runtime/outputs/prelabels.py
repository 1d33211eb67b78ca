"""Detections as pre-labels under the images' own names: YOLO files, CVAT XML and Label Studio tasks."""

from __future__ import annotations

import errno
import os
from pathlib import Path
from typing import Any, Container, NamedTuple, Sequence
from urllib.parse import quote
from xml.etree.ElementTree import Element, SubElement, tostring

import msgspec

from flawline.core.detections import Detections
from flawline.core.files import make_printable, write_atomic
from flawline.core.label_review import get_marker_path, is_unreviewed
from flawline.runtime.outputs.file_names import find_unused_path
from flawline.runtime.outputs.logs import escape_control_characters
from flawline.runtime.outputs.yolo_labels import (
    format_class_list,
    format_yolo_labels,
    is_class_list_compatible,
    write_unreviewed_labels,
)
from flawline.runtime.result import StreamResult

CVAT_GENERATOR = "flawline predict"  # marks the file as unreviewed; CVAT does not export the element


class _LabelledImage(NamedTuple):
    name: Path  # relative to the image directory
    width: int
    height: int
    detections: Detections


class PrelabelWriter:
    """Labels the image files under `image_directory`. A label file that a person has written or edited is kept."""

    def __init__(self, output_directory: Path, image_directory: Path) -> None:
        self._output_directory, self._image_directory = output_directory, image_directory.absolute()
        self._images: list[_LabelledImage] = []
        self._image_names: dict[Path, Path] = {}  # by label path
        self._classes: Sequence[str] = ()
        self._bundle_id = ""

    def select_path(self, result: StreamResult, reserved_paths: Container[Path]) -> Path | None:
        name = self._get_image_name(result)
        return name and (self._output_directory / "labels" / name).with_suffix(".txt")

    def write(self, path: Path, result: StreamResult) -> None:
        name = self._get_image_name(result)
        assert name is not None
        if not self._classes:
            self._write_class_list(result.classes)
            self._classes, self._bundle_id = list(map(escape_control_characters, result.classes)), result.bundle_id
        labels = ""
        if result.frame is not None:
            detections = Detections(result.boxes, result.scores, result.class_ids)
            self._images.append(_LabelledImage(name, result.frame.shape[1], result.frame.shape[0], detections))
            labels = format_yolo_labels(detections, result.frame.shape)
        if (other_name := self._image_names.setdefault(path, name)) != name:
            raise OSError(errno.EEXIST, f"{other_name} and {name} would share one label file; rename one")
        marker_path = get_marker_path(self._output_directory, name)
        if not path.exists() or is_unreviewed(marker_path, path):
            path.unlink(missing_ok=True)
            write_unreviewed_labels(marker_path, path, labels)

    def close(self) -> None:
        if self._images:
            for stem, suffix, content in [
                ("annotations", ".xml", self._format_cvat_xml()),
                ("label-studio", ".json", msgspec.json.encode(list(map(self._make_label_studio_task, self._images)))),
                ("label-studio", ".xml", self._format_label_studio_config()),
            ]:
                write_atomic(find_unused_path(self._output_directory, stem, suffix), content)
            self._images = []

    def _get_image_name(self, result: StreamResult) -> Path | None:
        """Return None for a frame that is not a file under the image directory, such as a video's."""
        path = Path(result.id).absolute() if isinstance(result.id, (str, os.PathLike)) else None
        if path is None or self._image_directory not in path.parents or not path.is_file():
            return None
        name = path.relative_to(self._image_directory)
        return None if ".." in name.parts else name

    def _write_class_list(self, classes: Sequence[str]) -> None:
        path, class_list = self._output_directory / "classes.txt", format_class_list(classes)
        if not is_class_list_compatible(path, class_list):
            raise OSError(errno.EEXIST, "its classes.txt lists other classes; choose another directory")
        if not path.exists():
            write_atomic(path, class_list)

    def _format_cvat_xml(self) -> bytes:
        """The format "CVAT for images 1.1"."""
        root = Element("annotations")
        SubElement(root, "version").text = "1.1"
        meta = SubElement(root, "meta")
        SubElement(meta, "generator").text = CVAT_GENERATOR
        task = SubElement(meta, "task")
        SubElement(task, "size").text = str(len(self._images))
        SubElement(task, "mode").text = "annotation"
        labels = SubElement(task, "labels")
        for class_name in self._classes:
            SubElement(SubElement(labels, "label"), "name").text = class_name
        for index, image in enumerate(self._images):
            name = escape_control_characters(make_printable(image.name.as_posix()))
            element = SubElement(
                root, "image", id=str(index), name=name, width=str(image.width), height=str(image.height)
            )
            for class_id, box in zip(image.detections.class_ids, image.detections.boxes.tolist()):
                corners = {key: f"{value:.2f}" for key, value in zip(("xtl", "ytl", "xbr", "ybr"), box)}
                SubElement(element, "box", corners, label=self._classes[class_id], source="auto", occluded="0")
        return tostring(root, "utf-8", xml_declaration=True)

    def _make_label_studio_task(self, image: _LabelledImage) -> dict[str, Any]:
        """A task with `predictions` and no `annotations`. Coordinates are percentages of the image's size."""
        regions, detections = [], image.detections
        boxes = detections.boxes.astype(float) * 100 / ([image.width, image.height] * 2)
        for index, (left, top, right, bottom) in enumerate(boxes.tolist()):
            value = {"x": left, "y": top, "width": right - left, "height": bottom - top, "rotation": 0}
            regions.append(
                {
                    "id": f"box{index}",
                    "type": "rectanglelabels",
                    "from_name": "label",
                    "to_name": "image",
                    "original_width": image.width,
                    "original_height": image.height,
                    "score": float(detections.scores[index]),
                    "value": {**value, "rectanglelabels": [self._classes[detections.class_ids[index]]]},
                }
            )
        url = "/data/local-files/?d=" + quote(os.fsencode(self._image_directory.resolve().name / image.name))
        score = float(detections.scores.max(initial=0))
        return {
            "data": {"image": url},
            "predictions": [{"model_version": self._bundle_id, "score": score, "result": regions}],
        }

    def _format_label_studio_config(self) -> bytes:
        view = Element("View")
        SubElement(view, "Image", name="image", value="$image", zoom="true")
        labels = SubElement(view, "RectangleLabels", name="label", toName="image")
        for class_name in self._classes:
            SubElement(labels, "Label", value=class_name)
        return tostring(view, "utf-8")
