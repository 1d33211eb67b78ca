"""Label Studio's JSON and JSON-MIN exports. A submitted task without regions is a good part."""

from __future__ import annotations

import re
from collections import defaultdict
from functools import cached_property
from typing import Any, Collection, Dict, List
from urllib.parse import unquote

import msgspec

from flawline.data.annotations import ParseResult, RawAnnotation
from flawline.data.directory import DatasetDirectory, has_image_suffix
from flawline.data.formats.image_tags import apply_image_tags
from flawline.data.formats.label_studio_regions import ParsedSubmission, ResultItem, parse_submission
from flawline.data.paths import get_stem, split_path

NAME = "Label Studio"
_UPLOAD_PREFIX = re.compile(r"^[0-9a-f]{8}-")
_BOOKKEEPING_KEYS = frozenset(
    {"id", "annotator", "annotation_id", "created_at", "updated_at", "lead_time", "agreement", "state"}
)


class _Submission(msgspec.Struct):
    result: List[ResultItem]
    was_cancelled: bool = False
    ground_truth: bool = False


class _Task(msgspec.Struct):
    data: Dict[str, Any]
    annotations: List[_Submission] = []
    completions: List[_Submission] = []  # the key before version 1.0


def has_labels(directory: DatasetDirectory, image_paths: Collection[str]) -> bool:
    return bool(_find_documents(directory))


def read_labels(directory: DatasetDirectory, image_paths: Collection[str]) -> ParseResult:
    directory.issues += directory.json_files.parse_errors
    reader = TaskReader(directory)
    annotations = []
    for label_path, tasks in _find_documents(directory).items():
        with directory.issues.capture_read_errors(label_path):
            annotations += reader.read_tasks(label_path, tasks)
    return ParseResult([], annotations)


def is_minimal_task(keys: Collection[str]) -> bool:
    """Whether these are the keys of a JSON-MIN task, or the columns of the CSV export."""
    return "annotation_id" in keys and "annotator" in keys


class TaskReader:
    def __init__(self, directory: DatasetDirectory) -> None:
        self._directory = directory

    def read_tasks(self, label_path: str, tasks: list[Any]) -> list[RawAnnotation]:
        """One annotation per image. Of several submissions, the ground truth or else the last with boxes is used."""
        issues = self._directory.issues
        submissions_by_name: dict[str, list[ParsedSubmission]] = defaultdict(list)
        for index, raw_task in enumerate(tasks):
            try:
                if isinstance(raw_task, dict) and is_minimal_task(raw_task):
                    raw_task = _expand_minimal_task(raw_task)
                task = msgspec.convert(raw_task, _Task, strict=False)
                submitted = [item for item in (*task.annotations, *task.completions) if not item.was_cancelled]
                submitted = [item for item in submitted if item.ground_truth] or submitted
                submissions_by_name[_get_image_name(task)] += [parse_submission(item.result) for item in submitted]
            except (ValueError, msgspec.ValidationError) as error:
                issues.add("bad row", label_path, f"has an error in task [{index}]: {error}", "Correct it.")
        split = self._directory.get_label_file_split(label_path)
        annotations = []
        for name, submissions in submissions_by_name.items():
            image_path = self._directory.find_listed_image(label_path, self._resolve_uploaded_name(name), split)
            if image_path and submissions:
                selected = max(reversed(submissions), key=lambda item: (bool(item.boxes), bool(item.tags)))
                annotation = RawAnnotation(image_path, label_path, selected.boxes, selected.size_wh, split)
                annotations.append(apply_image_tags(annotation, selected.tags))
            elif image_path:
                annotation = RawAnnotation(image_path, label_path, [], split=split)
                annotations.append(annotation.mark_excluded(f"its task in {label_path} was skipped or never submitted"))
        return annotations

    def _resolve_uploaded_name(self, name: str) -> str:
        """An upload gets an 8-digit prefix, and loses spaces and punctuation. The images may have either name."""
        original_name = _UPLOAD_PREFIX.sub("", split_path(name)[-1])
        for candidate in (name, original_name):
            if self._directory.image_index.find_images(get_stem(split_path(candidate)[-1])):
                return candidate
        matches = self._paths_by_sanitized_stem.get(get_stem(original_name), [])
        return matches[0] if len(matches) == 1 else name

    @cached_property
    def _paths_by_sanitized_stem(self) -> dict[str, list[str]]:
        paths = defaultdict(list)
        for path in self._directory.image_paths:
            paths[re.sub(r"[^-\w.]", "", get_stem(path).strip().replace(" ", "_"))].append(path)
        return paths


def _find_documents(directory: DatasetDirectory) -> dict[str, list[Any]]:
    documents = {}
    for path, document in directory.json_files.documents.items():
        tasks = document if isinstance(document, list) else [document]
        if any(isinstance(task, dict) and (_is_full_task(task) or is_minimal_task(task)) for task in tasks):
            documents[path] = tasks
    return documents


def _is_full_task(task: dict[str, Any]) -> bool:
    return "data" in task and "images" not in task and bool(task.keys() & {"annotations", "completions", "predictions"})


def _expand_minimal_task(task: dict[str, Any]) -> dict[str, Any]:
    """JSON-MIN has one entry per submission, with the task's data and each control's values as top-level keys."""
    values = []
    for key, value in task.items():
        if isinstance(value, list) and all(isinstance(item, dict) for item in value):
            values += value
        elif isinstance(value, dict):
            values.append(value)
        elif value and key not in _BOOKKEEPING_KEYS and not _parse_image_url(value):  # a choice, or other task data
            values.append({"choices": value})
    submissions = [{"result": [{"value": value} for value in values]}] if task["annotation_id"] else []
    return {"data": task, "annotations": submissions}


def _get_image_name(task: _Task) -> str:
    for value in (task.data.get("image"), *task.data.values()):
        if name := _parse_image_url(value):
            return name
    raise ValueError("its `data` has no image file name")


def _parse_image_url(value: object) -> str | None:
    """The path in an image URL, which is an upload, `/data/local-files/?d=PATH` or a storage URL."""
    name = unquote(value.partition("?d=")[2] or value.partition("?")[0]) if isinstance(value, str) else ""
    return name if has_image_suffix(name) else None
