"""YOLO: one text file per image, with a box or a polygon on each row, in fractions of the image."""

from __future__ import annotations

import os
import re
from collections import defaultdict
from contextlib import suppress
from pathlib import Path
from typing import Collection, Iterator, NamedTuple

from flawline.core.errors import FlawlineError
from flawline.core.image_io import IMAGE_SUFFIXES
from flawline.core.progress import track_progress
from flawline.data.annotations import NORMALIZED_SIZE, BoxAnnotation, ParseResult, RawAnnotation, get_polygon_bounds
from flawline.data.config import MAX_CLASSES, read_class_names
from flawline.data.directory import DatasetDirectory, read_label_bytes
from flawline.data.paths import IMAGE_DIRECTORIES, get_parent, get_stem, get_suffix, parse_split_name

NAME = "YOLO"
_LABEL_DIRECTORIES = ("labels", "label", "annotations")
_NON_LABEL_PREFIXES = ("classes", "labels", "readme", "license", "notes")
_ROW_REMEDY = "A row is `class x_center y_center width height`, or a class and three or more x y points."


class _ImageDirectory(NamedTuple):
    path: Path
    images: list[tuple[str, str]]  # stem and path
    label_paths: dict[str, str]  # by stem


def has_labels(directory: DatasetDirectory, image_paths: Collection[str]) -> bool:
    if (first_path := next(iter(image_paths), None)) is not None:  # usually avoids listing a large directory
        candidates = _list_label_directories(directory, Path(first_path).parent)
        if any((candidate / f"{get_stem(first_path)}.txt").is_file() for candidate in candidates):
            return True
    groups = _group_by_directory(directory, image_paths)
    return any(stem in group.label_paths for group in groups for stem, _ in group.images)


def read_labels(directory: DatasetDirectory, image_paths: Collection[str]) -> ParseResult:
    path_pairs: list[tuple[str, str]] = []
    for group in _group_by_directory(directory, image_paths):
        path_pairs += _pair_images_with_labels(directory, group)
        if directory.config.class_names and group.label_paths:
            label_directory = Path(next(iter(group.label_paths.values()))).parent
            for class_list_path in (label_directory / "classes.txt", label_directory.parent / "classes.txt"):
                # The root's own list is superseded by the YAML file; one below it came with other labels.
                if class_list_path.is_file() and (
                    class_list_path.parent != directory.root or label_directory == directory.root
                ):
                    _check_class_order(directory, str(class_list_path))

    names = directory.class_names or {class_id: f"class{class_id}" for class_id in range(MAX_CLASSES)}
    annotations = []
    for image_path, label_path in track_progress(path_pairs, "Reading labels"):
        boxes = []
        with directory.issues.capture_read_errors(label_path):
            boxes = _read_boxes(directory, label_path, names)
        annotations.append(RawAnnotation(image_path, label_path, boxes, NORMALIZED_SIZE))
    if directory.class_names:
        return ParseResult(list(names.values()), annotations)
    used_names = {box.class_name for annotation in annotations for box in annotation.boxes}
    cause = "declares no class names, so they are class0, class1, …"
    directory.issues.add("unnamed classes", directory.root, cause, "List the names in classes.txt, one per line.")
    return ParseResult([name for name in names.values() if name in used_names], annotations)


def _group_by_directory(directory: DatasetDirectory, image_paths: Collection[str]) -> Iterator[_ImageDirectory]:
    paths_by_parent = defaultdict(list)
    for path in image_paths:
        paths_by_parent[get_parent(path)].append(path)
    for parent, paths in paths_by_parent.items():
        images = [(get_stem(path), path) for path in paths]
        image_directory = Path(parent)
        unmatched_paths: dict[str, str] = {}
        for candidate in _list_label_directories(directory, image_directory):
            label_paths = _list_files_by_stem(candidate, {".txt"})
            if any(stem in label_paths for stem, _ in images):
                break
            if image_directory not in (candidate, candidate.parent):  # these two may contain unrelated text files
                unmatched_paths = unmatched_paths or label_paths
        else:
            label_paths = unmatched_paths  # so that a whole directory of misnamed label files is reported
        yield _ImageDirectory(image_directory, images, label_paths)


def _pair_images_with_labels(directory: DatasetDirectory, group: _ImageDirectory) -> list[tuple[str, str]]:
    """(image path, label path) pairs. A label file that matches no image, or two, is reported."""
    label_paths = group.label_paths
    images_by_stem: dict[str, str] = {}
    for stem, image_path in group.images:
        if images_by_stem.setdefault(stem, image_path) != image_path and stem in label_paths:
            directory.report_ambiguous_image(label_paths[stem], images_by_stem[stem], image_path)
    if unmatched_stems := label_paths.keys() - images_by_stem.keys():
        unmatched_stems -= _list_files_by_stem(group.path, IMAGE_SUFFIXES).keys()  # images that a list file omits
    for stem in sorted(unmatched_stems):
        if not (stem.lower().startswith(_NON_LABEL_PREFIXES) or parse_split_name(stem)):
            directory.report_missing_image(label_paths[stem], stem)
    return [(image_path, label_paths[stem]) for stem, image_path in group.images if stem in label_paths]


def _check_class_order(directory: DatasetDirectory, class_list_path: str) -> None:
    """LabelImg and the archive save a class list with the labels. The YAML file may rename, but not reorder them."""
    config_ids = {name: class_id for class_id, name in directory.config.class_names.items()}
    with suppress(FlawlineError):  # an unused list need not be readable
        for class_id, name in read_class_names(class_list_path).items():
            if config_ids.get(name, class_id) != class_id:
                cause = f"gives {name!r} the id {class_id}, but {directory.config.path} gives it {config_ids[name]}"
                directory.issues.add("bad class", class_list_path, cause, "Make both agree with the label files.")


def _list_label_directories(directory: DatasetDirectory, image_directory: Path) -> Iterator[Path]:
    """The candidate label directories, in order: the path with `images` replaced by `labels`, then its own."""
    for parent in (image_directory, *image_directory.parents):
        if parent == directory.root and not directory.config.split_paths:
            break  # an image directory that is passed directly does not use its parent's labels
        if parent.name.lower() in IMAGE_DIRECTORIES:
            yield from (
                path / image_directory.relative_to(parent) for path in _find_label_subdirectories(parent.parent)
            )
            break
    yield image_directory
    yield from _find_label_subdirectories(image_directory)


def _find_label_subdirectories(parent: Path) -> list[Path]:
    names = (convert_case(name) for name in _LABEL_DIRECTORIES for convert_case in (str, str.title, str.upper))
    return [parent / name for name in names if (parent / name).is_dir()]


def _list_files_by_stem(directory: Path, suffixes: Collection[str]) -> dict[str, str]:
    entries = os.scandir(directory) if directory.is_dir() else ()
    return {
        get_stem(entry.name): entry.path
        for entry in entries
        if get_suffix(entry.name) in suffixes and entry.name[0] != "." and (entry.is_file() or entry.is_symlink())
    }


def _read_boxes(directory: DatasetDirectory, label_path: str, names: dict[int, str]) -> list[BoxAnnotation]:
    boxes: list[BoxAnnotation] = []
    for line, text in enumerate(read_label_bytes(label_path).decode("utf-8-sig").splitlines(), 1):
        try:
            values = _parse_row(text)
            if not values:
                continue
            name = names.get(values[0])  # type: ignore[call-overload]
            if name is None:
                hint = " Ids count from 0, not from 1." if values[0] == len(names) else ""
                remedy = f"Valid ids are {min(names)} to {max(names)}.{hint} Correct the row, or the list of names."
                directory.issues.add("bad class", label_path, f"has the class id {values[0]:g}", remedy, line)
            elif len(values) == 5:
                _, x, y, width, height = values
                boxes.append(BoxAnnotation(name, (x - width / 2, y - height / 2, x + width / 2, y + height / 2), line))
            elif len(values) >= 7 and len(values) % 2:
                boxes.append(get_polygon_bounds(name, values[1::2], values[2::2], line))
            else:
                directory.issues.add("bad row", label_path, f"has {len(values)} values", _ROW_REMEDY, line)
        except ValueError:
            cause = f"has {text[:60]!r}, which is not a row of numbers"
            directory.issues.add("bad row", label_path, cause, _ROW_REMEDY, line)
    return boxes


def _parse_row(text: str) -> list[float]:
    """A row's values. Commas are read as separators or as decimal points, whichever the row allows."""
    try:
        return list(map(float, text.split()))
    except ValueError:
        text = text.partition("#")[0].strip()
        has_decimal_comma = "." not in text and not re.search(r",\s", text) and re.search(r"[\s;]", text)
        return list(map(float, text.replace(",", "." if has_decimal_comma else " ").replace(";", " ").split()))
