"""Read-only access to a bundle directory, with its manifest and file hashes checked."""

from __future__ import annotations

import hashlib
import json
from contextlib import suppress
from pathlib import Path, PurePosixPath
from typing import Any

import msgspec

from flawline.bundle.manifest import FORMAT_1_KEYS, FORMAT_VERSION, HASH_KEY, Manifest, compute_manifest_hash
from flawline.bundle.names import FP32_GRAPH, MANIFEST, TRAINING_HASHES, UNHASHED_FILES
from flawline.core.arguments import PathLike
from flawline.core.errors import FlawlineError
from flawline.core.files import sha256_file, sha256_text

_COPY_REMEDY = "Copy the whole bundle again, or export a new one."
_EDIT_REMEDY = (
    "Restore it from a copy. Change thresholds, no-defect classes, rules and the claim with `flawline eval` "
    "(--max-escape, --no-defect, --rules), and everything else, such as --conf and the capture limits, with "
    "`flawline export`."
)


class Bundle:
    """A bundle's manifest, and its files by name."""

    def __init__(self, directory: Path, manifest: Manifest) -> None:
        self.directory = directory
        self.manifest = manifest
        self._resolved_directory = directory.resolve()  # a symlink or the current directory may change later

    def __repr__(self) -> str:
        return f"{type(self).__name__}({str(self.directory)!r}, id={self.id!r})"

    @classmethod
    def open(cls, directory: PathLike) -> Bundle:
        """Raise FlawlineError unless the manifest and every file that it lists match their hashes."""
        directory = Path(directory)
        manifest = read_manifest(directory)
        for name, digest in manifest.files.items():
            if PurePosixPath(name).is_absolute() or ".." in PurePosixPath(name).parts:
                raise FlawlineError(f"lists {name!r}, which is outside the bundle", _COPY_REMEDY, directory / MANIFEST)
            if name in UNHASHED_FILES:  # format 1 lists the DeepStream config, which users edit
                continue
            if not (directory / name).is_file():
                raise FlawlineError("is missing", _COPY_REMEDY, directory / name)
            if sha256_file(directory / name) != digest:
                raise FlawlineError(
                    "does not match its hash: it is truncated or modified", _COPY_REMEDY, directory / name
                )
        bundle = cls(directory, manifest)
        bundle.get_path(FP32_GRAPH)
        return bundle

    @property
    def id(self) -> str:
        """A 48-bit hex hash of the graphs and of the settings that decide a verdict."""
        manifest = self.manifest
        keys = [manifest.compute_settings_key(precision, manifest.thresholds) for precision in manifest.precisions]
        return sha256_text(keys)[:12]

    def get_path(self, name: str) -> Path:
        """Return the path of a file that the manifest lists."""
        if name not in self.manifest.files:
            calibrate_remedy = f"Create it with `flawline calibrate {self.directory} DATA`."
            raise FlawlineError(
                f"has no {name}", calibrate_remedy if name.startswith("int8") else _COPY_REMEDY, self.directory
            )
        return self.directory / name

    def read_file(self, name: str) -> bytes:
        """Return a file's content, checked against its hash, since a writer may replace the bundle after `open`."""
        path = self.get_path(name)
        with suppress(FileNotFoundError):
            content = (self._resolved_directory / name).read_bytes()
            if hashlib.sha256(content).hexdigest() == self.manifest.files[name]:
                return content
        raise FlawlineError("changed after the bundle was opened", "Open the bundle again.", path)

    def read_training_hashes(self) -> set[str]:
        """Return the known hashes of the images that trained or calibrated the model."""
        if TRAINING_HASHES not in self.manifest.files:
            return set()
        return set(self.read_file(TRAINING_HASHES).decode().split())


def read_manifest(directory: Path) -> Manifest:
    """Decode `manifest.json` and check its own hash, but not those of the other files."""
    path, document = directory / MANIFEST, read_manifest_document(directory)
    # Any key that format 1 lacks marks format 2, so deleting the hash or editing the version keeps the check on.
    is_format_1 = document["format_version"] == 1 and document.keys() <= FORMAT_1_KEYS
    if not is_format_1 and document.pop(HASH_KEY, None) != compute_manifest_hash(document):
        raise FlawlineError("does not match its hash: it was edited manually or is damaged", _EDIT_REMEDY, path)
    try:
        return msgspec.convert(document, Manifest)
    except msgspec.ValidationError as error:
        remedy = _COPY_REMEDY if is_format_1 else "Upgrade flawline to the version that wrote the bundle."
        raise FlawlineError(f"is damaged or has unknown fields: {error}", remedy, path) from error


def read_manifest_document(directory: Path) -> dict[str, Any]:
    """Parse `manifest.json` as plain JSON. Only `format_version` and the type of `files` are validated."""
    path = directory / MANIFEST
    if not path.is_file():
        cause = f"has no {MANIFEST}" if directory.is_dir() else "is a file" if directory.exists() else "does not exist"
        remedy = "Create one with `flawline export WEIGHTS --data DATA --out BUNDLE`."
        raise FlawlineError(f"{cause}, so it is not a flawline bundle", remedy, directory)
    try:
        document = json.loads(path.read_bytes())
    except (ValueError, RecursionError) as error:
        raise FlawlineError(f"is damaged: {error}", _COPY_REMEDY, path) from error
    if not isinstance(document, dict) or "format_version" not in document:
        raise FlawlineError("is damaged: it has no format_version", _COPY_REMEDY, path)
    if document["format_version"] not in range(1, FORMAT_VERSION + 1):
        cause = f"has format version {document['format_version']!r}, and this flawline reads 1 to {FORMAT_VERSION}"
        raise FlawlineError(cause, "Upgrade flawline.", path)
    if not isinstance(document.get("files"), dict):
        raise FlawlineError("is damaged: it has no list of files", _COPY_REMEDY, path)
    return document
