"""A format-independent view of the files in a dataset's directory."""

from __future__ import annotations

import json
import os
import re
from collections import defaultdict
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple, Sequence

from flawline.core.errors import FlawlineError
from flawline.core.files import walk_files
from flawline.core.image_io import IMAGE_SUFFIXES
from flawline.data.config import YAML_SUFFIXES, DatasetConfig, find_config, read_class_names, read_config
from flawline.data.image_index import ImageIndex
from flawline.data.issues import IssueKind, IssueList
from flawline.data.mask_discovery import MaskFiles, find_masks
from flawline.data.paths import UNSUPPORTED_IMAGE_SUFFIXES, find_split, get_stem, get_suffix, split_path

MAX_LABEL_BYTES = 1_000_000_000
CLASS_LIST_SUFFIXES = tuple(os.sep + name for name in ("classes.txt", "labels.txt"))


class JsonFiles(NamedTuple):
    documents: dict[str, Any]  # by path
    parse_errors: IssueList  # relevant only if the labels are JSON


def read_label_bytes(path: str) -> bytes:
    """The content of a label file. Raises ValueError above MAX_LABEL_BYTES."""
    with open(path, "rb", buffering=0) as stream:  # noqa: PTH123
        if os.fstat(stream.fileno()).st_size > MAX_LABEL_BYTES:
            raise ValueError(f"it is above the limit of {MAX_LABEL_BYTES:,} bytes")
        return stream.readall()


def has_image_suffix(name: str) -> bool:
    """Whether `name` is that of an image file, in a format that is read or in another."""
    return get_suffix(name) in IMAGE_SUFFIXES or get_suffix(name) in UNSUPPORTED_IMAGE_SUFFIXES


class DatasetDirectory:
    """Lists and parses files lazily, and collects the dataset's issues. Every path that it returns is absolute."""

    def __init__(self, path: Path, unlabelled_are_good: bool = False) -> None:
        path = Path(os.path.abspath(path))  # noqa: PTH100 (symbolic links are not resolved)
        if not (path.is_dir() or (path.is_file() and path.suffix.lower() in YAML_SUFFIXES)):
            cause = "is not a YAML file" if path.exists() else "does not exist"
            raise FlawlineError(cause, "Pass a dataset's directory or its data.yaml.", path)
        self.root = path if path.is_dir() else path.parent
        config_path = find_config(path) if path.is_dir() else path
        self.config = read_config(config_path) if config_path else DatasetConfig()
        self.unlabelled_are_good = unlabelled_are_good or self.config.unlabelled_are_good
        self.issues = IssueList()
        self._root_prefix = str(self.root).rstrip(os.sep) + os.sep

    def list_files(self, *suffixes: str) -> list[str]:
        """The files in and below the root that have one of `suffixes`, sorted."""
        return sorted(path for suffix in suffixes for path in self._files_by_suffix[suffix])

    def get_parent_names(self, path: str) -> list[str]:
        """The directory names between the root and `path`; for a file outside the root, the name of its parent."""
        if path.startswith(self._root_prefix):
            return path[len(self._root_prefix) :].split(os.sep)[:-1]  # noqa: PTH206
        return [Path(path).parent.name]

    @cached_property
    def class_names(self) -> dict[int, str]:
        """The declared classes by id; empty if there are none."""
        if self.config.class_names:
            return self.config.class_names
        paths = self.list_files(".names")
        paths += [path for path in self.list_files(".txt") if path.lower().endswith(CLASS_LIST_SUFFIXES)]
        names_by_path = {path: read_class_names(path) for path in paths}
        longest_path = max(paths, key=lambda path: len(names_by_path[path]), default="")
        for path, names in names_by_path.items():
            if not names.items() <= names_by_path[longest_path].items():
                raise FlawlineError(f"and {longest_path} number the classes differently", "Make them agree.", path)
        return names_by_path.get(longest_path, {})

    @cached_property
    def mask_files(self) -> MaskFiles:
        return find_masks(self.list_files(*IMAGE_SUFFIXES), self.get_parent_names)

    @cached_property
    def image_paths(self) -> list[str]:
        """The image files that are not masks, sorted."""
        mask_paths = self.mask_files.paths
        return [path for path in self.list_files(*IMAGE_SUFFIXES) if path not in mask_paths]

    @cached_property
    def image_index(self) -> ImageIndex:
        return ImageIndex(self.image_paths)

    @cached_property
    def json_files(self) -> JsonFiles:
        files = JsonFiles({}, IssueList())
        for path in self.list_files(".json"):
            with files.parse_errors.capture_read_errors(path):
                files.documents[path] = document = json.loads(read_label_bytes(path))
                if isinstance(document, dict):
                    document.pop("imageData", None)  # LabelMe's embedded copy of the image
        return files

    def get_json_objects(self, key: str) -> dict[str, dict[str, Any]]:
        """The JSON documents that are objects with `key`, by path."""
        documents = self.json_files.documents.items()
        return {path: document for path, document in documents if isinstance(document, dict) and key in document}

    def find_image(self, label_path: str, stems: Sequence[str], hints: Sequence[str], expected_name: str) -> str | None:
        """The image with the first of `stems` that matches. Records an issue and returns None unless it is unique."""
        split = find_split(self.get_parent_names(label_path))
        for stem in stems:
            matches = self.image_index.find_images(stem, *hints)
            if split:
                matches = [path for path in matches if find_split(self.get_parent_names(path)) in (None, split)]
            if len(matches) == 1:
                return matches[0]
            if matches:
                self.report_ambiguous_image(label_path, *matches[:2])
                return None
        self.report_missing_image(label_path, expected_name)
        return None

    def find_sidecar_image(self, label_path: str, stated_name: str) -> str | None:
        """The image of a per-image label file. Its own stem comes first: `stated_name` is stale after a rename."""
        stated_name = split_path(stated_name)[-1]
        stems = [get_stem(label_path), get_stem(stated_name)]
        return self.find_image(label_path, stems, [label_path, stated_name], stems[0])

    def find_listed_image(self, label_path: str, name: str, split: str) -> str | None:
        """The image that a multi-image label file refers to as `name`, a file name or a path."""
        parts = split_path(name)
        hints = [label_path, f"{split}/", name]
        return self.find_image(label_path, [get_stem(parts[-1])], hints[::-1] if len(parts) > 1 else hints, name)

    def get_label_file_split(self, label_path: str) -> str:
        """The split in the path of a multi-image label file, such as `instances_val2017.json`; empty if none."""
        name_tokens = re.split(r"[\W_]", get_stem(label_path))
        return find_split([*self.get_parent_names(label_path), *reversed(name_tokens)]) or ""

    def report_ambiguous_image(self, label_path: str, first_image: str, second_image: str) -> None:
        cause = f"could describe {first_image} or {second_image}"
        self.issues.add("ambiguous", label_path, cause, "Rename or remove one of the images.")

    def report_missing_image(self, label_path: str, expected_name: str) -> None:
        """Record labels without an image. It is an error if a misnamed image would count as a good part."""
        if self.report_unsupported_image(expected_name):
            return
        kind: IssueKind = "lost labels" if self.unlabelled_are_good else "orphan"
        cause = f"has labels for {expected_name!r}, but there is no such image"
        self.issues.add(kind, label_path, cause, "Add the image, or correct the name.")

    def report_unsupported_image(self, name: str) -> bool:
        """Record an error if `name`, a file name or a stem, is that of an image in a format that is not read."""
        name = split_path(name)[-1]
        paths = self._unsupported_image_index.find_images(name) or self._unsupported_image_index.find_images(
            get_stem(name)
        )
        if paths:
            cause = f"is a {get_suffix(paths[0])[1:].upper()} image, a format that flawline does not read"
            self.issues.add("unreadable image", paths[0], cause, "Convert it to PNG, JPEG, BMP, TIFF or WebP.")
        return bool(paths)

    @cached_property
    def _unsupported_image_index(self) -> ImageIndex:
        return ImageIndex(self.list_files(*UNSUPPORTED_IMAGE_SUFFIXES))

    @cached_property
    def _files_by_suffix(self) -> dict[str, list[str]]:
        files = defaultdict(list)
        for path in walk_files(self.root):
            files[get_suffix(path)].append(path)
        return files
