"""A contact sheet of labelled images, for a visual check that the boxes cover the defects."""

from __future__ import annotations

import math
from collections import Counter, defaultdict
from itertools import zip_longest
from pathlib import Path

import cv2
import numpy as np

from flawline.core.errors import FlawlineError
from flawline.core.files import write_atomic
from flawline.core.image_io import IMAGE_SUFFIXES, encode_image, read_image
from flawline.core.input_spec import InputSpec
from flawline.core.letterbox import letterbox
from flawline.data.annotations import ValidatedSample
from flawline.data.validation import DatasetValidation

COLUMN_COUNT, ROW_COUNT, CELL_SIZE = 6, 4, 320
CAPTION_HEIGHT = 48
DEFAULT_FILE_NAME = "labels.jpg"
_GAP = 4
_OUTLINE_MARGIN = 3  # pixels between a box and its outline, which also makes a 1 px defect easy to find
_SMALL_DEFECT_SIDE = 8
_FONT, _FONT_SCALE, _LINE_HEIGHT = cv2.FONT_HERSHEY_SIMPLEX, 0.4, 15
_WHITE: tuple[int, ...] = (255, 255, 255)


def write_contact_sheet(validation: DatasetValidation, output_path: Path) -> Path:
    """Write the sheet to `output_path`, an image file or a directory, and return the file's path."""
    path = output_path if output_path.suffix.lower() in IMAGE_SUFFIXES else output_path / DEFAULT_FILE_NAME
    data_directories = {
        Path(file_path).parent
        for annotation in validation.annotations
        for file_path in (annotation.image_path, annotation.label_path)
        if file_path and (annotation.is_usable or annotation.label_path)
    }
    if path.parent.resolve() in {directory.resolve() for directory in data_directories}:
        raise FlawlineError("would be written among the dataset's files", "Choose another --out.", path)
    spec = InputSpec((CELL_SIZE, CELL_SIZE), 32, validation.bit_depth)
    unreadable_paths = {issue.path for issue in validation.issues if issue.kind == "unreadable image"}
    samples = _select_samples(
        [item for item in validation.samples if item.annotation.image_path not in unreadable_paths]
    )
    row_count = max(1, math.ceil(len(samples) / COLUMN_COUNT))
    row_height, column_width = CELL_SIZE + CAPTION_HEIGHT + _GAP, CELL_SIZE + _GAP
    sheet = np.full((row_count * row_height, COLUMN_COUNT * column_width, 3), spec.pad_value, np.uint8)
    class_ids = {name: class_id for class_id, name in enumerate(validation.classes)}
    for index, sample in enumerate(samples):
        top, left = index // COLUMN_COUNT * row_height, index % COLUMN_COUNT * column_width
        sheet[top : top + row_height - _GAP, left : left + CELL_SIZE] = _draw_cell(sample, class_ids, spec)
    write_atomic(path, encode_image(sheet, path.suffix))
    return path


def _select_samples(samples: list[ValidatedSample]) -> list[ValidatedSample]:
    """Select round-robin over every class and split, good parts included."""
    max_count = COLUMN_COUNT * ROW_COUNT
    groups = defaultdict(list)
    for sample in samples:
        for class_name in {box.class_name for box in sample.boxes} or {""}:
            groups[sample.split, class_name].append(sample)
    rounds = zip_longest(*(groups[key][:max_count] for key in sorted(groups)))
    selected = {sample.annotation.image_path: sample for candidates in rounds for sample in candidates if sample}
    return list(selected.values())[:max_count]


def _draw_cell(sample: ValidatedSample, class_ids: dict[str, int], spec: InputSpec) -> np.ndarray:
    """The image with outlines around its boxes, above a caption. No text is drawn on the image."""
    path = Path(sample.annotation.image_path)
    image, transform = letterbox(read_image(path, spec.bit_depth), spec)
    corners = np.array([box.corners for box in sample.boxes]).reshape(-1, 4) * (sample.metadata.size_wh * 2)
    corners = transform.to_network(corners)
    corners = np.hstack([np.floor(corners[:, :2]), np.ceil(corners[:, 2:]) - 1]).astype(int).tolist()  # inclusive
    outlined = image.copy()
    for box, (x1, y1, x2, y2) in zip(sample.boxes, corners):
        x1, y1 = max(x1 - _OUTLINE_MARGIN, 0), max(y1 - _OUTLINE_MARGIN, 0)
        x2, y2 = min(x2 + _OUTLINE_MARGIN, CELL_SIZE - 1), min(y2 + _OUTLINE_MARGIN, CELL_SIZE - 1)
        cv2.rectangle(outlined, (x1, y1), (x2, y2), _get_class_color(class_ids[box.class_name]))
    for x1, y1, x2, y2 in corners:
        if (
            min(x2 - x1, y2 - y1) < _SMALL_DEFECT_SIDE and max(x2 - x1, y2 - y1) < CELL_SIZE // 2
        ):  # another box's outline may cross it
            outlined[y1 : y2 + 1, x1 : x2 + 1] = image[y1 : y2 + 1, x1 : x2 + 1]
    return np.vstack([outlined, _draw_caption(sample, class_ids)])


def _draw_caption(sample: ValidatedSample, class_ids: dict[str, int]) -> np.ndarray:
    """The end of the file's path on two lines, then the split and the classes in their colors."""
    caption = np.zeros((CAPTION_HEIGHT, CELL_SIZE, 3), np.uint8)
    path = Path(sample.annotation.image_path)
    remaining_text = _escape_non_ascii(f"{path.parent.name}/{path.name}")[-2 * CELL_SIZE // 3 :]
    lines: list[str] = []
    while remaining_text and len(lines) < 2:
        start = next(
            index for index in range(len(remaining_text)) if _measure_text(remaining_text[index:]) <= CELL_SIZE - 4
        )
        lines.insert(0, remaining_text[start:])
        remaining_text = remaining_text[:start]
    for index, line in enumerate(lines):
        cv2.putText(caption, line, (2, 12 + _LINE_HEIGHT * index), _FONT, _FONT_SCALE, _WHITE, 1, cv2.LINE_AA)
    caption_segments = [(f"{sample.split}:" if sample.boxes else f"{sample.split}: good part", _WHITE)]
    for name, count in Counter(box.class_name for box in sample.boxes).items():
        text = name if name.isascii() and name.isprintable() else f"class {class_ids[name]}"
        caption_segments.append((f"{text[:30]} x{count}", _get_class_color(class_ids[name])))
    left = 2
    for text, color in caption_segments:
        cv2.putText(caption, text, (left, 12 + 2 * _LINE_HEIGHT), _FONT, _FONT_SCALE, color, 1, cv2.LINE_AA)
        left += _measure_text(text) + 6
    return caption


def _escape_non_ascii(text: str) -> str:
    """OpenCV 4's fonts have only ASCII glyphs."""
    return text.encode("unicode_escape").decode()


def _measure_text(text: str) -> int:
    return cv2.getTextSize(text, _FONT, _FONT_SCALE, 1)[0][0]


def _get_class_color(class_id: int) -> tuple[int, ...]:
    hsv = np.array([[[class_id * 47 % 180, 200, 255]]], np.uint8)
    return tuple(cv2.cvtColor(hsv, cv2.COLOR_HSV2BGR)[0, 0].tolist())
