"""The write lock of a bundle directory, and its atomic replacement by a staging directory."""

from __future__ import annotations

import ctypes
import logging
import os
import shutil
from contextlib import contextmanager
from pathlib import Path
from typing import Iterator

from flawline.bundle.bundle import read_manifest_document
from flawline.bundle.names import UNHASHED_FILES
from flawline.core.errors import FlawlineError
from flawline.core.files import find_temporary_paths, make_temporary_path

logger = logging.getLogger(__name__)

_AT_FDCWD = -100
_RENAME_EXCHANGE = 2


@contextmanager
def lock_bundle(directory: Path) -> Iterator[None]:
    """Hold the write lock of `directory`, waiting for other threads and processes. It is re-entrant.

    The first holder removes what a killed writer left. Readers take no lock.
    """
    import filelock  # it imports asyncio, which readers do not need

    directory = directory.resolve()
    if directory in (Path.cwd(), *Path.cwd().parents) or os.path.ismount(directory):
        raise FlawlineError(
            "contains the current directory or is a mount point, so it cannot be replaced atomically",
            "Run the command from another directory, or use a subdirectory.",
            directory,
        )
    if directory.parent.is_dir() and not os.access(directory.parent, os.W_OK):
        raise FlawlineError(
            f"cannot be written atomically, since its parent directory {directory.parent} is not writable",
            "Get write access to that directory, or work on a bundle in another one.",
            directory,
        )
    lock = filelock.FileLock(get_lock_path(directory), mode=0o666, is_singleton=True)
    try:
        lock.acquire(blocking=False)
    except filelock.Timeout:
        logger.warning("Waiting for another flawline command to finish writing %s.", directory)
        lock.acquire()
    try:
        if lock.lock_counter == 1:
            _recover_interrupted_write(directory)
        yield
    finally:
        lock.release()


@contextmanager
def stage_directory(directory: Path) -> Iterator[Path]:
    """Yield an empty directory that replaces `directory` if the block raises no exception. Holds the write lock.

    Only a bundle or an empty directory is replaced. Files that the user added to a bundle are copied over.
    """
    with lock_bundle(directory):
        directory = directory.resolve()
        bundle_files = list_bundle_files(directory)
        staging_directory = make_temporary_path(directory)
        staging_directory.mkdir()
        try:
            yield staging_directory
            if directory.exists():
                _copy_user_files(directory, staging_directory, bundle_files)
                _exchange_directories(staging_directory, directory)
            else:
                staging_directory.rename(directory)
        finally:
            shutil.rmtree(staging_directory, ignore_errors=True)


def list_bundle_files(directory: Path) -> set[str]:
    """Return the names that flawline wrote in `directory`. Raises unless it is absent, empty or a bundle."""
    if not directory.exists() or (directory.is_dir() and not any(directory.iterdir())):
        return set()
    try:
        return {*UNHASHED_FILES, *read_manifest_document(directory)["files"]}
    except FlawlineError as error:
        raise FlawlineError(
            "exists and is not a readable bundle, so it is not replaced", "Choose another --out.", directory
        ) from error


def get_lock_path(directory: Path) -> Path:
    directory = directory.resolve()
    return directory.parent / f".{directory.name}.lock"


def _get_backup_path(directory: Path) -> Path:
    """The name must be one that no user gives to a copy, since `_recover_interrupted_write` deletes it."""
    return directory.with_name(f".{directory.name}.flawline-swap.part")


def _recover_interrupted_write(directory: Path) -> None:
    backup_path = _get_backup_path(directory)
    if backup_path.exists():
        backup_path.rename(make_temporary_path(directory) if directory.exists() else directory)
    for path in find_temporary_paths(directory):
        shutil.rmtree(path, ignore_errors=True)


def _copy_user_files(source: Path, destination: Path, bundle_files: set[str]) -> None:
    def select_ignored(parent: str, names: list[str]) -> list[str]:
        paths = [Path(parent, name).relative_to(source) for name in names]
        return [path.name for path in paths if path.as_posix() in bundle_files or (destination / path).is_file()]

    shutil.copytree(source, destination, symlinks=True, ignore=select_ignored, dirs_exist_ok=True)
    for name in bundle_files:  # remove the subdirectories that contained only files of the previous bundle
        for parent in Path(name).parents:
            path = destination / parent
            if destination in path.resolve().parents and path.is_dir() and not any(path.iterdir()):
                path.rmdir()


def _exchange_directories(staging_directory: Path, directory: Path) -> None:
    """Swap two directories: atomically on Linux, and otherwise by renames that `lock_bundle` can recover from."""
    renameat2 = getattr(ctypes.CDLL(None), "renameat2", None) if os.name == "posix" else None
    if renameat2 and renameat2(_AT_FDCWD, bytes(staging_directory), _AT_FDCWD, bytes(directory), _RENAME_EXCHANGE) == 0:
        return
    backup_path = directory.rename(_get_backup_path(directory))
    staging_directory.rename(directory)
    backup_path.rename(staging_directory)
