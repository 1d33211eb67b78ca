"""Markers that distinguish a label file that a model wrote from one that a person has reviewed.

For each model-written `labels/NAME.txt`, the file `unreviewed/NAME.sha256` holds the hash of its rows. The image is
unreviewed while that marker exists and the label file is missing or still has that hash.
"""

from __future__ import annotations

import hashlib
from codecs import BOM_UTF8
from pathlib import Path

from flawline.core.files import write_atomic

MARKER_DIRECTORY = "unreviewed"
MARKER_SUFFIX = ".sha256"


def get_marker_path(dataset_root: Path, image_name: str | Path) -> Path:
    """The marker of an image, given the image's path relative to `images/`."""
    return (dataset_root / MARKER_DIRECTORY / image_name).with_suffix(MARKER_SUFFIX)


def write_marker(marker_path: Path, label_text: str) -> None:
    """Call this before writing the image and its label file.

    `label_text` is empty if there will be no label file. Creating one, even an empty one, then counts as a review.
    """
    write_atomic(marker_path, _hash_rows(label_text.encode() or b"no label file") + b"\n")


def is_unreviewed(marker_path: Path, label_path: Path | None) -> bool:
    if not marker_path.is_file():
        return False
    if label_path is None or not label_path.is_file():
        return True
    return marker_path.read_bytes().strip() == _hash_rows(label_path.read_bytes())


def _hash_rows(content: bytes) -> bytes:
    """Ignores whitespace and a byte order mark, so that converting line endings does not count as a review."""
    return hashlib.sha256(b" ".join(content.replace(BOM_UTF8, b"").split())).hexdigest().encode()
