"""Parsing of a dataset's `data.yaml` and of class name lists such as `classes.txt`."""

from __future__ import annotations

from dataclasses import dataclass, field
from pathlib import Path
from typing import Dict, List, Union

import msgspec

from flawline.core.errors import FlawlineError
from flawline.core.yaml_file import MAX_YAML_BYTES, read_yaml_mapping
from flawline.data.paths import normalize_unicode, parse_split_name

MAX_CLASSES = 10_000
YAML_SUFFIXES = (".yaml", ".yml")
_CONFIG_REMEDY = "It should have lines such as `train: images/train`, `val: images/val` and `names: [scratch, pit]`."
_NULL_VALUES = ("", "~", "null", "Null", "NULL", "None")


@dataclass(frozen=True)
class DatasetConfig:
    path: Path | None = None
    class_names: dict[int, str] = field(default_factory=dict)  # by class id
    base_directory: str = ""  # the `path` key
    split_paths: dict[str, list[str]] = field(default_factory=dict)  # directories or list files, as written
    unlabelled_are_good: bool = False
    is_roboflow_export: bool = False


class _ConfigSchema(msgspec.Struct):
    names: Union[List[str], Dict[str, str]] = []
    nc: str = ""
    path: str = ""
    unlabelled: str = ""


def find_config(directory: Path) -> Path | None:
    """`data.yaml`, or else the only YAML file in `directory` that has a `names` key."""
    paths = sorted(path for path in directory.iterdir() if path.suffix.lower() in YAML_SUFFIXES and path.name[0] != ".")
    matches = [path for path in paths if path.stem.lower() == "data"]
    matches = matches or [path for path in paths if path.is_file() and b"names:" in _read_config_bytes(path)]
    if len(matches) > 1:
        raise FlawlineError(f"contains both {matches[0].name} and {matches[1].name}", "Pass one of them.", directory)
    return matches[0] if matches else None


def read_config(path: Path) -> DatasetConfig:
    document = read_yaml_mapping(path, _CONFIG_REMEDY)
    try:
        return _parse_config(path, {key.lower(): value for key, value in document.items() if value not in _NULL_VALUES})
    except (ValueError, msgspec.ValidationError) as error:
        raise FlawlineError(f"cannot be parsed: {error}", _CONFIG_REMEDY, path) from error


def read_class_names(path: str) -> dict[int, str]:
    """Class names by id, from a file with one name per line."""
    try:
        lines = Path(path).read_text("utf-8-sig").strip().splitlines()
        return _validate_class_names(dict(enumerate(lines)))
    except ValueError as error:
        raise FlawlineError(f"cannot be parsed: {error}", "Write one class per line, in UTF-8.", path) from error


def normalize_class_name(text: str) -> str:
    """The form in which class names are compared. Raises ValueError if `text` is not a valid name."""
    name = normalize_unicode(text.strip())
    if not name or "\0" in name or name.encode(errors="replace").decode() != name:
        raise ValueError(f"{text!r} is not a class name")
    return name


def _read_config_bytes(path: Path) -> bytes:
    with path.open("rb") as stream:
        return stream.read(MAX_YAML_BYTES)


def _parse_config(path: Path, document: dict[str, object]) -> DatasetConfig:
    if "kpt_shape" in document:
        raise ValueError("`kpt_shape` means keypoint labels, and flawline reads boxes and polygons")
    if "unlabeled" in document:
        document["unlabelled"] = document["unlabeled"]
    schema = msgspec.convert(document, _ConfigSchema)
    if schema.unlabelled not in ("", "good"):
        raise ValueError("the only value for `unlabelled` is `good`")
    id_name_pairs = schema.names.items() if isinstance(schema.names, dict) else enumerate(schema.names)
    class_names = _validate_class_names({int(class_id): name for class_id, name in id_name_pairs})
    if class_names and schema.nc and float(schema.nc) != len(class_names):
        raise ValueError(f"`nc` is {schema.nc}, but `names` has {len(class_names)} classes")
    split_paths: dict[str, list[str]] = {}
    for key, value in document.items():
        if key != "trainval" and (split := parse_split_name(key)):
            values = [value] if isinstance(value, str) else value
            if not isinstance(values, list) or not all(isinstance(item, str) for item in values):
                raise ValueError(f"`{key}` must be a path or a list of paths")
            split_paths.setdefault(split, []).extend(values)
    return DatasetConfig(
        path, class_names, schema.path, split_paths, schema.unlabelled == "good", "roboflow" in document
    )


def _validate_class_names(raw_names: dict[int, str]) -> dict[int, str]:
    if len(raw_names) > MAX_CLASSES:
        raise ValueError(f"it has more than {MAX_CLASSES:,} classes")
    class_ids: dict[str, int] = {}
    for class_id, text in sorted(raw_names.items()):
        if class_ids.setdefault(normalize_class_name(text), class_id) != class_id:
            raise ValueError(f"the class {text!r} is named twice")
    return {class_id: name for name, class_id in class_ids.items()}
