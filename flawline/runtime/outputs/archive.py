"""Frames saved losslessly with their detections as unreviewed YOLO labels, within a size cap."""

from __future__ import annotations

import errno
import itertools
import re
from collections import deque
from datetime import datetime, timezone
from pathlib import Path
from typing import Callable, Container, NamedTuple

from flawline.core.files import write_atomic
from flawline.core.image_io import encode_image
from flawline.core.label_review import get_marker_path, is_unreviewed
from flawline.runtime.outputs.file_names import find_unused_path, make_file_stem
from flawline.runtime.outputs.yolo_labels import (
    format_class_list,
    format_yolo_labels,
    is_class_list_compatible,
    write_unreviewed_labels,
)
from flawline.runtime.result import StreamResult

# A "." before the microseconds identifies a frame that was archived without a marker: see data/review_markers.py.
_IMAGE_NAME = re.compile(r"\d{8}T\d{6}-\d{6}Z_(fail|error|near|pass)_.*\.png")
_SIDECAR_SUFFIXES = (".json", ".xml", ".txt")  # labels that LabelMe and labelImg save beside the image


def needs_review(result: StreamResult) -> bool:
    return result.verdict != "pass" or result.near_misses is not None


def has_passed(result: StreamResult) -> bool:
    return result.verdict == "pass"


class _FramePaths(NamedTuple):
    image: Path
    label: Path
    marker: Path

    @classmethod
    def from_image(cls, image_path: Path) -> _FramePaths:
        root, name = image_path.parents[1], image_path.name
        return cls(image_path, (root / "labels" / name).with_suffix(".txt"), get_marker_path(root, name))

    def count_bytes(self) -> int:
        return sum(path.stat().st_size for path in (self.image, self.label) if path.exists())

    def is_evictable(self) -> bool:
        has_sidecar = any(self.image.with_suffix(suffix).exists() for suffix in _SIDECAR_SUFFIXES)
        return not has_sidecar and is_unreviewed(self.marker, self.label)


class Archive:
    """Saves the results that `should_save` accepts, and evicts the oldest first.

    Only frames whose labels are still as this class wrote them are deleted, or counted toward `max_bytes`.
    """

    def __init__(self, directory: Path, max_bytes: float, should_save: Callable[[StreamResult], bool]) -> None:
        self._base_directory, self._max_bytes, self._should_save = directory, max_bytes, should_save
        self._directories: dict[str, Path] = {}  # by class list
        self._indexed_directory: Path | None = None
        self._entries: deque[tuple[str, int]] = deque()  # image name and byte count, oldest first
        self._byte_count = 0

    def select_path(self, result: StreamResult, reserved_paths: Container[Path]) -> Path | None:
        if result.frame is None or not self._should_save(result):
            return None
        timestamp = datetime.fromtimestamp(result.time, timezone.utc).strftime("%Y%m%dT%H%M%S-%fZ")
        stem = f"{timestamp}_{result.verdict if result.near_misses is None else 'near'}_{make_file_stem(result)}"
        directory = self._select_directory(format_class_list(result.classes))
        return find_unused_path(directory / "images", stem, ".png", reserved_paths)

    def write(self, path: Path, result: StreamResult) -> None:
        assert result.frame is not None
        directory, paths = path.parents[1], _FramePaths.from_image(path)
        png = encode_image(result.frame)
        labels = format_yolo_labels(result if result.near_misses is None else result.near_misses, result.frame.shape)
        byte_count = len(png) + len(labels)
        if byte_count > self._max_bytes:
            raise OSError(errno.EFBIG, f"one frame is larger than its cap of {self._max_bytes / 1e6:g} MB")
        if directory != self._indexed_directory:
            self._index_directory(directory)
        self._evict_oldest(directory, byte_count)
        if not (directory / "classes.txt").exists():
            write_atomic(directory / "classes.txt", format_class_list(result.classes))
        try:
            write_unreviewed_labels(paths.marker, paths.label, labels)
            write_atomic(paths.image, png)
        except OSError:  # on a full disk, labels without an image would accumulate
            paths.label.unlink(missing_ok=True)
            paths.marker.unlink(missing_ok=True)
            raise
        self._entries.append((path.name, byte_count))
        self._byte_count += byte_count

    def close(self) -> None:
        pass

    def _select_directory(self, class_list: str) -> Path:
        """Each class list gets its own directory, since label files hold class ids."""
        if class_list not in self._directories:
            numbered = (Path(f"{self._base_directory}-{number}") for number in itertools.count(2))
            self._directories[class_list] = next(
                directory
                for directory in itertools.chain([self._base_directory], numbered)
                if directory not in self._directories.values()
                and is_class_list_compatible(directory / "classes.txt", class_list)
            )
        return self._directories[class_list]

    def _index_directory(self, directory: Path) -> None:
        images = sorted(path for path in directory.glob("images/*") if _IMAGE_NAME.fullmatch(path.name))
        frames = map(_FramePaths.from_image, images)
        self._entries = deque((paths.image.name, paths.count_bytes()) for paths in frames if paths.is_evictable())
        self._byte_count = sum(byte_count for _, byte_count in self._entries)
        self._indexed_directory = directory

    def _evict_oldest(self, directory: Path, required_bytes: int) -> None:
        while self._entries and self._byte_count + required_bytes > self._max_bytes:
            name, byte_count = self._entries.popleft()
            self._byte_count -= byte_count
            if (paths := _FramePaths.from_image(directory / "images" / name)).is_evictable():
                for path in paths:
                    path.unlink(missing_ok=True)
