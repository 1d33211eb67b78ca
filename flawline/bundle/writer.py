"""Writing a bundle: under its write lock, in a staging directory."""

from __future__ import annotations

import hashlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import msgspec

from flawline.bundle.bundle import Bundle, read_manifest, read_manifest_document
from flawline.bundle.deepstream_config import write_deepstream_config
from flawline.bundle.manifest import FORMAT_VERSION, Manifest, encode_manifest
from flawline.bundle.names import MANIFEST, TRAINING_HASHES, UNHASHED_FILES
from flawline.bundle.staging import get_lock_path, lock_bundle, stage_directory
from flawline.core.arguments import PathLike
from flawline.core.errors import FlawlineError
from flawline.core.files import write_atomic


class BundleWriter(Bundle):
    """A bundle that is being written. Call `save_manifest` last."""

    def add_file(self, name: str, content: bytes | str) -> None:
        """Write a file and record its hash in the manifest."""
        content = content.encode() if isinstance(content, str) else content
        write_atomic(self.directory / name, content)
        self.update_manifest(files={**self.manifest.files, name: hashlib.sha256(content).hexdigest()})

    def add_training_hashes(self, image_hashes: set[str]) -> None:
        self.add_file(TRAINING_HASHES, "\n".join(sorted(self.read_training_hashes() | image_hashes)))

    def update_manifest(self, **changes: Any) -> None:
        """Replace fields of the manifest in memory."""
        self.manifest = msgspec.structs.replace(self.manifest, **changes)

    def save_manifest(self) -> None:
        """Write the manifest in the current format, which migrates an older one."""
        self.update_manifest(format_version=FORMAT_VERSION)
        write_atomic(self.directory / MANIFEST, encode_manifest(self.manifest))


@contextmanager
def open_for_update(directory: PathLike) -> Iterator[Bundle]:
    """Take the write lock, then open the bundle. No other writer changes it until the block ends."""
    directory = Path(directory)
    if not get_lock_path(directory).exists():
        read_manifest_document(directory)  # raises before a lock file is created for a wrong path
    with lock_bundle(directory):
        yield Bundle.open(directory)


@contextmanager
def stage_bundle(directory: Path, manifest: Manifest) -> Iterator[BundleWriter]:
    """Yield a writer on an empty directory, which replaces `directory` if the block raises no exception."""
    with stage_directory(directory) as staging_directory:
        writer = BundleWriter(staging_directory, manifest)
        yield writer
        write_deepstream_config(writer, previous_directory=directory)


@contextmanager
def stage_copy(bundle: Bundle) -> Iterator[BundleWriter]:
    """Yield a writer on a copy of `bundle`, which replaces it if the block raises no exception.

    Raises FlawlineError if another writer changed the bundle after it was opened; `open_for_update` prevents that.
    """
    with stage_bundle(bundle.directory, msgspec.structs.replace(bundle.manifest, files={})) as writer:
        if msgspec.json.encode(read_manifest(bundle.directory)) != msgspec.json.encode(bundle.manifest):
            raise FlawlineError(
                "was changed by another command, so nothing was saved", "Run this command again.", bundle.directory
            )
        for name in bundle.manifest.files:
            if name not in UNHASHED_FILES:
                writer.add_file(name, bundle.read_file(name))
        yield writer
