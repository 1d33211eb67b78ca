"""Path helpers. They take plain strings, since a dataset may have millions of files and Path objects are slow."""

from __future__ import annotations

import os
import re
import unicodedata
from functools import lru_cache
from typing import Iterable

SPLITS = ("train", "val", "test")
GOOD_DIRECTORY = "good"
IMAGE_DIRECTORIES = frozenset({"images", "image", "imgs", "img", "jpegimages"})
UNSUPPORTED_IMAGE_SUFFIXES = frozenset(
    {".avif", ".dcm", ".dng", ".exr", ".gif", ".heic", ".heif", ".jp2", ".jxl", ".mpo", ".pbm", ".pfm", ".pgm", ".ppm"}
)
JPEG_SUFFIXES = (".jpg", ".jpeg")
_SPLIT_NAME_PATTERN = re.compile(
    r"(?:obj_|images_)?(train(?:ing|val)?|val(?:id|idation)?|test(?:ing)?)\d*(?:[-_ ]?(?:data|set|images|imgs))?"
)


@lru_cache(maxsize=4096)
def parse_split_name(name: str) -> str | None:
    """The split that a name such as `valid`, `Train` or `val2017` denotes, or None."""
    match = _SPLIT_NAME_PATTERN.fullmatch(name.lower())
    return next(split for split in SPLITS if match[1].startswith(split)) if match else None


def find_split(parts: Iterable[str]) -> str | None:
    """The split denoted by the first of `parts` that is a split name, or None."""
    return next(filter(None, map(parse_split_name, parts)), None)


def split_path(path: str) -> list[str]:
    """The components of a POSIX or Windows path."""
    return path.replace("\\", "/").split("/")


def normalize_unicode(text: str) -> str:
    """Convert to NFC: macOS stores file names decomposed (NFD)."""
    return unicodedata.normalize("NFC", text)


def get_stem(path: str) -> str:
    return normalize_unicode(path.rpartition(os.sep)[2].rpartition(".")[0])


def get_suffix(path: str) -> str:
    return "." + path.rpartition(".")[2].lower()


def get_parent(path: str) -> str:
    return path.rpartition(os.sep)[0]


def get_name(path: str) -> str:
    return path.rpartition(os.sep)[2]
