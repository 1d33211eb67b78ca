"""Lookup of the markers that the archive and `predict --save labels` write for unreviewed labels."""

from __future__ import annotations

import re
from codecs import BOM_UTF8
from collections import defaultdict
from functools import lru_cache
from pathlib import Path
from typing import Collection

from flawline.core.files import walk_files
from flawline.core.label_review import MARKER_DIRECTORY, MARKER_SUFFIX
from flawline.data.paths import IMAGE_DIRECTORIES, get_name, get_parent, get_stem

# Archives that predate the markers have these names and rows. The current archive has "-" in place of the ".".
_LEGACY_IMAGE_NAME = re.compile(r"\d{8}T\d{6}\.\d{6}Z_(?:fail|error|near)_")
_LEGACY_ROWS = re.compile(rb"(?:\d+(?: -?\d\.\d{6}){4}\s*)+")


def has_legacy_archive_name(image_path: str) -> bool:
    """Whether the image was archived with a model's labels and without a marker."""
    return "Z_" in image_path and bool(_LEGACY_IMAGE_NAME.match(get_name(image_path)))


def has_legacy_archive_rows(label_path: Path) -> bool:
    """Whether the archive may have written this file. Modification times are no evidence, since a copy changes them."""
    return not label_path.is_file() or bool(_LEGACY_ROWS.fullmatch(label_path.read_bytes().lstrip(BOM_UTF8)))


def find_review_markers(root: Path, image_paths: Collection[str]) -> dict[str, list[Path]]:
    """The markers of each image that has any. They are matched by stem, so images may be moved into split directories.

    A marker directory applies to every image below its parent, which is in the dataset or contains `images`.
    """
    list_markers = lru_cache(maxsize=None)(_list_markers_by_stem)
    indices_by_parent = {}
    for parent in {get_parent(path) for path in image_paths}:
        ancestors = [Path(parent), *Path(parent).parents]
        candidates = {path for path in ancestors if root in (path, *path.parents)}
        candidates.update(path.parent for path in ancestors if path.name.lower() in IMAGE_DIRECTORIES)
        if indices := list(filter(None, (list_markers(path / MARKER_DIRECTORY) for path in candidates))):
            indices_by_parent[parent] = indices
    markers = {}
    for path in image_paths if indices_by_parent else ():
        indices, stem = indices_by_parent.get(get_parent(path), []), get_stem(path)
        if marker_paths := [marker_path for index in indices for marker_path in index.get(stem, ())]:
            markers[path] = marker_paths
    return markers


def _list_markers_by_stem(marker_directory: Path) -> dict[str, list[Path]]:
    markers = defaultdict(list)
    for path in walk_files(marker_directory):
        if path.endswith(MARKER_SUFFIX):
            markers[get_stem(path)].append(Path(path))
    return markers
