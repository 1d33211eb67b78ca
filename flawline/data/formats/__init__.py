"""One module for each label format, each implementing `LabelFormat`."""

from __future__ import annotations

from typing import Collection, Protocol

from flawline.data.annotations import ParseResult
from flawline.data.directory import DatasetDirectory
from flawline.data.formats import coco, csv_table, cvat, label_studio, labelme, masks, voc, voc_masks, yolo


class LabelFormat(Protocol):
    NAME: str

    def has_labels(self, directory: DatasetDirectory, image_paths: Collection[str]) -> bool: ...

    def read_labels(self, directory: DatasetDirectory, image_paths: Collection[str]) -> ParseResult: ...


def list_formats(directory: DatasetDirectory, image_paths: Collection[str]) -> list[LabelFormat]:
    """The formats in order of precedence. YOLO files without a class list are the weakest evidence, so come last."""
    formats: list[LabelFormat] = [coco, cvat, label_studio, voc, voc_masks, labelme, csv_table, masks]
    if not yolo.has_labels(directory, image_paths):
        return formats
    return [yolo, *formats] if directory.class_names else [*formats, yolo]
