"""Lookup of the image that a label file refers to."""

from __future__ import annotations

from collections import defaultdict
from typing import Iterable

from flawline.data.paths import get_stem, normalize_unicode, parse_split_name, split_path


class ImageIndex:
    """A dataset's images by stem. Names from label files are looked up here, and never opened as paths."""

    def __init__(self, image_paths: Iterable[str]) -> None:
        self._paths_by_stem: dict[str, list[str]] = defaultdict(list)
        self._paths_by_token: dict[str, dict[str, set[str]]] = {}  # by stem, then by path token; built on demand
        for path in image_paths:
            self._paths_by_stem[get_stem(path).lower()].append(path)

    def find_images(self, stem: str, *hints: str) -> list[str]:
        """The images with this stem. Several are narrowed to those whose paths best match `hints`, in order."""
        stem = normalize_unicode(stem).lower()
        paths = self._paths_by_stem.get(stem, [])
        if len(paths) < 2:
            return paths
        if stem not in self._paths_by_token:
            self._paths_by_token[stem] = defaultdict(set)
            for path in paths:
                for token in _tokenize_path(path):
                    self._paths_by_token[stem][token].add(path)
        best_matches: set[str] = set()
        for hint in hints:
            for matches in sorted((self._paths_by_token[stem][token] for token in _tokenize_path(hint)), key=len):
                best_matches = (best_matches & matches or best_matches) if best_matches else matches
        return sorted(best_matches or paths)


def _tokenize_path(path: str) -> list[str]:
    """The whole parent path, the file name and each directory name, with split names in canonical form."""
    *directories, name = split_path(normalize_unicode(path))
    return ["/".join(directories) + "/", name, *(parse_split_name(directory) or directory for directory in directories)]
