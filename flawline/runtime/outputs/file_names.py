"""File names for saved frames."""

from __future__ import annotations

import os
import re
from pathlib import Path
from typing import Container

from flawline.core.image_io import IMAGE_SUFFIXES
from flawline.runtime.result import StreamResult
from flawline.runtime.sources import VIDEO_SUFFIXES

_MAX_STEM_BYTES = 120
_FILE_ID = re.compile(r"(?:.*/)?(.*)(\.\w+)(#\d+)?", re.DOTALL)


def make_file_stem(result: StreamResult) -> str:
    """Return a safe file stem: a file's name without its directory and suffix, or all of any other id."""
    name = result.source
    if (match := _FILE_ID.fullmatch(name)) and match[2].lower() in IMAGE_SUFFIXES | VIDEO_SUFFIXES:
        name = match[1] + (match[3] or "")
    return re.sub(r"[^\w-]+", "_", name).lstrip("_").encode()[-_MAX_STEM_BYTES:].decode(errors="ignore") or "frame"


def find_unused_path(directory: Path, stem: str, suffix: str, reserved_paths: Container[Path] = ()) -> Path:
    """Return `stem + suffix`, numbered if it is in use. Bisects, since thousands of inputs may share one name."""

    def make_path(number: int) -> Path:
        return directory / (f"{stem}-{number}{suffix}" if number > 1 else stem + suffix)

    def is_used(number: int) -> bool:
        return (path := make_path(number)) in reserved_paths or os.path.lexists(path)

    used_number, unused_number = 0, 1
    while is_used(unused_number):
        used_number, unused_number = unused_number, 2 * unused_number
    while (middle := (used_number + unused_number) // 2) > used_number:
        used_number, unused_number = (middle, unused_number) if is_used(middle) else (used_number, middle)
    return make_path(unused_number)
