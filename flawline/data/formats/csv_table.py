"""CSV: one box per row, with columns identified by name. A row with an image but no box is a good part."""

from __future__ import annotations

import codecs
import csv
import io
import json
import math
import re
from collections import defaultdict
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import Collection, Iterator, Literal, NamedTuple, Sequence

from flawline.data.annotations import (
    DEFAULT_CLASS,
    NORMALIZED_SIZE,
    BoxAnnotation,
    Corners,
    ParseResult,
    RawAnnotation,
)
from flawline.data.config import normalize_class_name
from flawline.data.directory import DatasetDirectory, has_image_suffix, read_label_bytes
from flawline.data.formats.image_tags import apply_image_tags
from flawline.data.formats.label_studio import TaskReader, is_minimal_task
from flawline.data.paths import parse_split_name

NAME = "CSV"
_BoxLayout = Literal["corners", "top left", "center"]
_DELIMITERS = ",;\t|"
_SUFFIXES = (".csv", ".tsv")
_MAX_TITLE_RECORDS = 8
_HEADER_BYTES = 1 << 16
_MISSING_VALUES = frozenset({"", "nan", "na", "n/a", "null", "none", "[]"})

# Column names in lower case without punctuation, in order of preference.
_IMAGE_COLUMNS = (
    "filename imagename imagefilename imagepath filepath imgpath imgname imagefile image img file path imageid"
)
_CLASS_COLUMNS = "classname labelname categoryname class label category defecttype defect classid categoryid type name"
_BOX_COLUMNS: tuple[tuple[_BoxLayout, Sequence[str]], ...] = (
    ("corners", ("xmin x1 xtl left minx", "ymin y1 ytl top miny", "xmax x2 xbr right maxx", "ymax y2 ybr bottom maxy")),
    (
        "center",
        ("xcenter centerx xcentre cx xc", "ycenter centery ycentre cy yc", "boxwidth w width", "boxheight h height"),
    ),
    ("top left", ("x xmin x1 left", "y ymin y1 top", "boxwidth w width", "boxheight h height")),
)


class _Columns(NamedTuple):
    """Column indices; None for an optional column that is absent."""

    image: int
    layout: _BoxLayout
    box: list[int]  # four columns, or one that holds `[x, y, width, height]`
    class_name: int | None = None
    image_width: int | None = None
    image_height: int | None = None
    split: int | None = None
    has_header: bool = True
    has_bare_xy: bool = False  # `x` and `y` name a corner in pixel tables, but often a center in normalized ones


class _Row(NamedTuple):
    image_name: str
    split: str
    size_wh: tuple[float, float]
    class_name: str
    corners: Corners | None
    line: int


class _Table(NamedTuple):
    delimiter: str
    first_record: int  # the index of the header, or of the first row if there is none; a title may precede it
    columns: _Columns | None  # None for Label Studio's CSV export


def has_labels(directory: DatasetDirectory, image_paths: Collection[str]) -> bool:
    return any(map(_detect_table, directory.list_files(*_SUFFIXES)))


def read_labels(directory: DatasetDirectory, image_paths: Collection[str]) -> ParseResult:
    annotations: list[RawAnnotation] = []
    for label_path in directory.list_files(*_SUFFIXES):
        if table := _detect_table(label_path):
            with directory.issues.capture_read_errors(label_path):
                text = _decode_text(read_label_bytes(label_path), "strict")
                records = islice(_parse_records(text, table.delimiter), table.first_record, None)
                if table.columns is None:
                    annotations += TaskReader(directory).read_tasks(label_path, _convert_to_tasks(records))
                else:
                    rows = list(_parse_rows(directory, label_path, records, table.columns))
                    annotations += _group_rows(directory, label_path, rows, table.columns)
    return ParseResult([], annotations)


def _detect_table(path: str) -> _Table | None:
    """The delimiter and the first record with which the file has known columns, or None."""
    try:
        with Path(path).open("rb") as stream:
            text = _decode_text(stream.read(_HEADER_BYTES), "replace")
    except OSError:
        return None
    for delimiter in _DELIMITERS:
        with suppress(ValueError):
            for index, (_, fields) in enumerate(islice(_parse_records(text, delimiter), _MAX_TITLE_RECORDS + 1)):
                if is_minimal_task(fields):
                    return _Table(delimiter, index, None)
                # A headerless table must start at once: a skipped record could be a box.
                if (columns := _identify_columns(fields)) and (columns.has_header or index == 0):
                    return _Table(delimiter, index, columns)
    return None


def _decode_text(content: bytes, errors: str) -> str:
    is_utf16 = content.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    return content.decode("utf-16" if is_utf16 else "utf-8-sig", errors)


def _parse_records(text: str, delimiter: str) -> Iterator[tuple[int, list[str]]]:
    """The line number and the stripped fields of each non-blank record."""
    reader = csv.reader(io.StringIO(text, newline=""), delimiter=delimiter, skipinitialspace=delimiter != "\t")
    try:
        for record in reader:
            fields = [field.strip() for field in record]
            if any(fields):
                yield reader.line_num, fields
    except csv.Error as error:
        raise ValueError(f"line {reader.line_num}: {error}") from error


def _identify_columns(header: list[str]) -> _Columns | None:
    if len(header) == 6 and has_image_suffix(header[0]) and re.fullmatch(r"[-\d.]*", "".join(header[1:5])):
        return _Columns(0, "corners", [1, 2, 3, 4], 5, has_header=False)  # RetinaNet: path,x1,y1,x2,y2,class
    names = [re.sub(r"[\W_]", "", name.lower()) for name in header]

    def find_column(aliases: str, excluded: Sequence[int] = ()) -> int | None:
        indices = (names.index(alias) for alias in aliases.split() if alias in names)
        return next((index for index in indices if index not in excluded), None)

    image_column = find_column(f"{_IMAGE_COLUMNS} name")
    if image_column is None or find_column("score conf confidence") is not None:  # a table of predictions
        return None
    layouts = [
        (
            layout,
            [find_column(" ".join(f"bbox{name}" for name in aliases.split()) + f" {aliases}") for aliases in fields],
        )
        for layout, fields in _BOX_COLUMNS
    ]
    for layout, indices in [*layouts, ("top left", [find_column("bbox")])]:
        box_columns = [index for index in indices if index is not None]
        if len(box_columns) == len(indices):
            return _Columns(
                image_column,
                layout,
                box_columns,
                find_column(_CLASS_COLUMNS, [image_column]),
                find_column("imagewidth imgwidth width", box_columns),
                find_column("imageheight imgheight height", box_columns),
                find_column("split subset set"),
                has_bare_xy=names[box_columns[0]] == "x",
            )
    return None


def _parse_rows(
    directory: DatasetDirectory, label_path: str, records: Iterator[tuple[int, list[str]]], columns: _Columns
) -> Iterator[_Row]:
    field_count = len(next(records)[1]) if columns.has_header else 6
    for line, fields in records:
        try:
            if any(fields[field_count:]) or (1 < len(fields) < field_count):
                raise ValueError(f"{len(fields)} fields, but the table has {field_count} columns")
            yield _parse_row(fields + [""] * field_count, columns, line)
        except ValueError as error:
            directory.issues.add("bad row", label_path, f"has {error}", "Correct the row.", line)


def _parse_row(fields: list[str], columns: _Columns, line: int) -> _Row:
    def get_field(index: int | None) -> str:
        return "" if index is None else fields[index]

    if not fields[columns.image]:
        raise ValueError("no image name")
    texts = [fields[index] for index in columns.box]
    corners = None
    if not all(text.lower() in _MISSING_VALUES for text in texts):
        values = list(map(_parse_number, re.split(r"[,\s]+", texts[0].strip("[]() ")) if len(texts) == 1 else texts))
        if len(values) != 4:
            raise ValueError(f"a bbox of {len(values)} values instead of [x, y, width, height]")
        x, y, third, fourth = values
        if columns.layout == "center":
            x, y = x - third / 2, y - fourth / 2
        corners = (x, y, third, fourth) if columns.layout == "corners" else (x, y, x + third, y + fourth)
    class_name = get_field(columns.class_name)
    if corners:
        try:
            class_name = DEFAULT_CLASS if columns.class_name is None else normalize_class_name(class_name)
        except ValueError:
            raise ValueError(f"the invalid class name {class_name!r}") from None
    width, height = (get_field(index) for index in (columns.image_width, columns.image_height))
    size_wh = (_parse_number(width), _parse_number(height)) if corners and width and height else (0, 0)
    return _Row(
        fields[columns.image], parse_split_name(get_field(columns.split)) or "", size_wh, class_name, corners, line
    )


def _parse_number(text: str) -> float:
    with suppress(ValueError):
        if math.isfinite(value := float(text.replace(",", "."))):
            return value
    raise ValueError(f"{text[:60]!r} where a number is expected")


def _group_rows(
    directory: DatasetDirectory, label_path: str, rows: list[_Row], columns: _Columns
) -> Iterator[RawAnnotation]:
    """Coordinates are fractions of the image if none in the table exceeds 1 by more than rounding does."""
    is_normalized = all(max(row.corners) < 1.5 for row in rows if row.corners)
    if is_normalized and columns.has_bare_xy and any(row.corners for row in rows):
        raise ValueError(
            "its `x` and `y` may be a corner or a center: name them `xmin`, `ymin` or `x_center`, `y_center`"
        )
    file_split = directory.get_label_file_split(label_path)
    rows_by_image = defaultdict(list)
    for row in rows:
        rows_by_image[row.image_name, row.split or file_split].append(row)
    for (name, split), image_rows in rows_by_image.items():
        if image_path := directory.find_listed_image(
            label_path, name if has_image_suffix(name) else f"{name}.*", split
        ):
            boxes = [BoxAnnotation(row.class_name, row.corners, row.line) for row in image_rows if row.corners]
            size_wh = NORMALIZED_SIZE if is_normalized else max(row.size_wh for row in image_rows)
            tags = [row.class_name for row in image_rows if row.class_name.lower() not in _MISSING_VALUES]
            yield apply_image_tags(RawAnnotation(image_path, label_path, boxes, size_wh, split), tags)


def _convert_to_tasks(records: Iterator[tuple[int, list[str]]]) -> list[dict[str, object]]:
    """Label Studio's CSV export has the keys of JSON-MIN as columns, with the regions as JSON text."""
    _, header = next(records)
    tasks = []
    for line, fields in records:
        if len(fields) != len(header):
            raise ValueError(f"line {line} has {len(fields)} fields, but the table has {len(header)} columns")
        tasks.append(
            {key: json.loads(text) if text.startswith(("[", "{")) else text for key, text in zip(header, fields)}
        )
    return tasks
