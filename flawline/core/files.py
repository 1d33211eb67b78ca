"""SHA-256 hashes, atomic writes and directory traversal."""

from __future__ import annotations

import glob
import hashlib
import os
from collections import deque
from operator import attrgetter
from pathlib import Path
from typing import Iterator

_SYSTEM_DIRECTORIES = frozenset({"__MACOSX", "@eaDir", "$RECYCLE.BIN", "System Volume Information", "lost+found"})


def sha256_file(path: Path) -> str:
    digest = hashlib.sha256()
    with path.open("rb") as file:
        while block := file.read(1 << 20):
            digest.update(block)
    return digest.hexdigest()


def sha256_text(*parts: object) -> str:
    """Return the SHA-256 of the `repr` of built-in values, for use as a cache key."""
    return hashlib.sha256(repr(parts).encode()).hexdigest()


def make_temporary_path(path: Path) -> Path:
    """Return a hidden, random path in the directory of `path`."""
    return path.with_name(f".{path.name}.{os.urandom(4).hex()}.part")


def find_temporary_paths(path: Path) -> list[Path]:
    """Return the existing paths that `make_temporary_path(path)` can have returned."""
    return list(path.parent.glob(f".{glob.escape(path.name)}.{'[0-9a-f]' * 8}.part"))


def write_atomic(path: Path, content: bytes | memoryview | str) -> None:
    """Write a temporary file, fsync it and rename it to `path`. Parent directories are created; text is UTF-8."""
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary_path = make_temporary_path(path)
    try:
        with temporary_path.open("wb") as file:
            file.write(content.encode() if isinstance(content, str) else content)
            file.flush()
            os.fsync(file.fileno())
        temporary_path.replace(path)
    finally:
        temporary_path.unlink(missing_ok=True)


def make_printable(text: str) -> str:
    """Escape the bytes of a file name that are not valid UTF-8."""
    return os.fsencode(text).decode(errors="backslashreplace")


def walk_files(directory: Path | str) -> Iterator[str]:
    """Yield the files under `directory`, except hidden ones. Symlinks are followed; each directory is visited once."""
    pending, visited = deque([os.fspath(directory)]), set()
    while pending:
        current = pending.pop()
        if (real_path := os.path.realpath(current)) in visited or not Path(real_path).is_dir():
            continue
        visited.add(real_path)
        for entry in sorted(os.scandir(current), key=attrgetter("name")):
            if entry.name.startswith(".") or entry.name in _SYSTEM_DIRECTORIES:
                continue
            if entry.is_dir():
                (pending.appendleft if entry.is_symlink() else pending.append)(entry.path)  # symlinks last
            elif entry.is_file() or entry.is_symlink():  # the caller reports a broken symlink
                yield entry.path
