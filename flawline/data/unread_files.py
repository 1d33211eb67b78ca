"""Detection of files that look like labels but that no reader has used."""

from __future__ import annotations

import re
from typing import Collection

from flawline.core.image_io import IMAGE_SUFFIXES
from flawline.data.directory import CLASS_LIST_SUFFIXES, DatasetDirectory, read_label_bytes
from flawline.data.paths import get_stem, get_suffix

_TEXT_SUFFIXES = (".csv", ".json", ".jsonl", ".manifest", ".ndjson", ".tsv", ".txt", ".xml")
_BINARY_SUFFIXES = (".mat", ".npy", ".npz", ".ods", ".parquet", ".pkl", ".record", ".tfrecord", ".xls", ".xlsx", ".zip")
_LABEL_FILE_NAME = re.compile(r"(?i)annot|label|ground.?truth|box")
_LABEL_KEYWORD = re.compile(
    r"(?i)box|xmin|x_min|xtl|polygon|points|region|shapes|object|annotat|label|class|defect|pixels"
)
_NUMERIC_ROW = re.compile(r"(?m)^\S{0,300}?[ \t,;]*(?:-?[\d.]{1,30}[ \t,;]+){3}-?[\d.]")
_TOKEN_SEPARATOR = re.compile(r"""["'<>,;=/\\\t\r\n]+""")
_SNIFFED_CHARACTERS = 1 << 20


def report_unread_files(directory: DatasetDirectory, read_paths: Collection[str]) -> dict[str, str]:
    """Report each such file. Returns, for each image that one of them refers to, that file's path."""
    reported_paths = {issue.path for issue in directory.issues}
    paths_by_image: dict[str, str] = {}
    for path in directory.list_files(*_TEXT_SUFFIXES, *_BINARY_SUFFIXES):
        if path in read_paths or path in reported_paths or path.lower().endswith(CLASS_LIST_SUFFIXES):
            continue
        image_paths = list(directory.image_index.find_images(get_stem(path), path))
        image_paths += directory.image_index.find_images(get_stem(get_stem(path)), path)  # `a.png.json`
        has_label_name = bool(_LABEL_FILE_NAME.search(get_stem(path)))
        text = _read_text(path) if get_suffix(path) in _TEXT_SUFFIXES else None
        if text or (text == "" and get_suffix(path) == ".txt"):  # any other empty file is a failed export
            head = text[:_SNIFFED_CHARACTERS]
            if not (_NUMERIC_ROW.search(head) or (get_suffix(path) != ".txt" and _LABEL_KEYWORD.search(head))):
                continue
            image_paths += _find_mentioned_images(directory, text)
            has_label_name = has_label_name and bool(
                re.search(r"\d", head)
            )  # a tool's configuration has no coordinates
        if image_paths or has_label_name:
            remedy = "If it has labels that are not in another file, convert it to a format in docs/data.md."
            directory.issues.add("unread labels", path, "looks like a label file, but was not read", remedy)
            paths_by_image.update(dict.fromkeys(image_paths, path))
    return paths_by_image


def _read_text(path: str) -> str | None:
    try:
        return read_label_bytes(path).replace(b"\0", b"").decode(errors="replace")
    except (OSError, ValueError):
        return None


def _find_mentioned_images(directory: DatasetDirectory, text: str) -> list[str]:
    names = {name.strip() for token in set(_TOKEN_SEPARATOR.split(text)) for name in (token, *token.split())}
    stems = {get_stem(name) for name in names if get_suffix(name) in IMAGE_SUFFIXES}
    return [path for stem in stems for path in directory.image_index.find_images(stem)]
