"""The scan of a dataset's image files: integrity, size, bit depth and content hash."""

from __future__ import annotations

import hashlib
import os
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Callable, NamedTuple, Sequence, TypeVar

import numpy as np

from flawline.core.errors import InspectionError
from flawline.core.image_hash import hash_pixels
from flawline.core.image_io import ImageFile
from flawline.core.image_statistics import get_value_bits
from flawline.core.progress import show_progress_bar
from flawline.data.issues import IssueList
from flawline.data.paths import JPEG_SUFFIXES, get_suffix

T = TypeVar("T")
_SENSOR_BIT_DEPTHS = (10, 12, 14, 16)
_MAX_THREADS = 8
_BATCH_SIZE = 32
_MIN_THREADED_FILE_BYTES = 8192  # for smaller files, GIL contention costs more than threads save


class ImageMetadata(NamedTuple):
    size_wh: tuple[int, int]
    bit_depth: int
    file_hash: str  # excludes a JPEG's metadata
    content_hash: str  # equal for two files that contain the same image
    value_bits: int = 0  # the bitwise OR of all the values of a uint16 image
    median_value: int = 0  # of a uint16 image, from a subsample

    @property
    def size_hw(self) -> tuple[int, int]:
        return self.size_wh[1], self.size_wh[0]


def scan_images(paths: Sequence[str], issues: IssueList) -> dict[str, ImageMetadata]:
    """The metadata of each readable file. Unreadable files are added to `issues`.

    A dataset of only JPEGs is not decoded: their compressed data identifies duplicates, reading it reveals truncation,
    and they always have 8 bits.
    """
    decode = any(get_suffix(path) not in JPEG_SUFFIXES for path in paths)
    return map_images(partial(_scan_image, decode=decode), paths, issues, "Scanning images")


def map_images(function: Callable[[str], T], paths: Sequence[str], issues: IssueList, description: str) -> dict[str, T]:
    """The result of `function` by path, computed in threads. Each InspectionError is added to `issues` instead."""

    def process_batch(batch: Sequence[str]) -> tuple[dict[str, T], IssueList]:
        batch_results, batch_issues = {}, IssueList()
        for path in batch:
            try:
                batch_results[path] = function(path)
            except InspectionError as error:
                batch_issues.add("unreadable image", path, error.cause, error.remedy)
        return batch_results, batch_issues

    batches = [paths[start : start + _BATCH_SIZE] for start in range(0, len(paths), _BATCH_SIZE)]
    first_paths = map(Path, paths[:_BATCH_SIZE])
    use_threads = any(path.is_file() and path.stat().st_size > _MIN_THREADED_FILE_BYTES for path in first_paths)
    thread_count = min(os.cpu_count() or 1, _MAX_THREADS)
    results: dict[str, T] = {}
    with ThreadPoolExecutor(thread_count) as pool, show_progress_bar(description, len(paths)) as update_progress:
        for batch_results, batch_issues in (
            pool.map(process_batch, batches) if use_threads else map(process_batch, batches)
        ):
            results.update(batch_results)
            issues += batch_issues
            update_progress(advance=len(batch_results) + len(batch_issues))
    return results


def _scan_image(path: str, decode: bool) -> ImageMetadata:
    file = ImageFile.read(path)
    file_hash = hashlib.sha256(memoryview(file.data)[file.header.jpeg_scan :]).hexdigest()[:16]
    if not decode and file.header.jpeg_scan:
        return ImageMetadata((file.header.width, file.header.height), 8, file_hash, file_hash)
    pixels = file.decode()
    if pixels.dtype not in (np.uint8, np.uint16):
        raise InspectionError(f"has {pixels.dtype} values", "Save it with 8 or 16 unsigned bits.", path)
    bit_depth, value_bits, median_value = 8, get_value_bits(pixels), 0
    if pixels.dtype == np.uint16:
        bit_depth = next(depth for depth in _SENSOR_BIT_DEPTHS if depth >= value_bits.bit_length())
        median_value = int(np.median(pixels[::8, ::8]))
    size_wh = pixels.shape[1], pixels.shape[0]
    return ImageMetadata(size_wh, bit_depth, file_hash, hash_pixels(pixels), value_bits, median_value)
