"""Discovery of a dataset's images and their splits, from its YAML file, its list files or its directory names."""
# ruff: noqa: PTH111, PTH113 (these paths are user input, on which Path's methods can raise)

from __future__ import annotations

import os
from collections import defaultdict
from pathlib import Path
from typing import Iterator

from flawline.core.files import walk_files
from flawline.core.image_io import IMAGE_SUFFIXES
from flawline.data.directory import DatasetDirectory, read_label_bytes
from flawline.data.paths import GOOD_DIRECTORY, find_split, get_stem, get_suffix, parse_split_name, split_path

_LIST_FILE_SUFFIXES = tuple(
    f"{os.sep}{name}.txt" for name in ("train", "trainval", "val", "valid", "validation", "test")
)
_LIST_FILE_PARENTS: tuple[list[str], ...] = ([], ["imagesets"], ["imagesets", "main"])
_MAX_PATH_DEPTH = 32


def discover_splits(directory: DatasetDirectory) -> dict[str, list[str]]:
    """The splits of each image, by path: none if the dataset declares none, several if the image leaks."""
    splits: dict[str, list[str]] = defaultdict(list)
    is_configured = bool(directory.config.split_paths)
    sources = list(_resolve_configured_paths(directory)) if is_configured else _find_list_files(directory)
    for split, source in sources:
        for image_path in _list_image_paths(source) if source.is_dir() else _read_list_file(directory, source):
            if split not in splits[image_path]:
                splits[image_path].append(split)

    if is_configured:
        good_directories = [path for path in directory.root.iterdir() if path.name.lower() == GOOD_DIRECTORY]
        return {**{image_path: [] for path in good_directories for image_path in _list_image_paths(path)}, **splits}
    has_train_list = any(split == "train" for split, _ in sources)
    for image_path in directory.image_paths:
        if image_path in splits:
            continue
        if has_train_list and not is_in_good_directory(directory, image_path):
            directory.issues.add(
                "unlisted", image_path, "is in no list file, so it is excluded", "Add it to train.txt."
            )
        else:
            directory_split = find_split(directory.get_parent_names(image_path))
            splits[image_path] = [directory_split] if directory_split else []
    return dict(sorted(splits.items()))


def is_in_good_directory(directory: DatasetDirectory, image_path: str) -> bool:
    return GOOD_DIRECTORY in map(str.lower, directory.get_parent_names(image_path))


def _list_image_paths(directory: Path) -> list[str]:
    return sorted(path for path in walk_files(directory) if get_suffix(path) in IMAGE_SUFFIXES)


def _resolve_configured_paths(directory: DatasetDirectory) -> Iterator[tuple[str, Path]]:
    """Resolve each split path in the YAML file: as written, or else its trailing components relative to the file."""
    config = directory.config
    for split, text in ((split, text) for split, texts in config.split_paths.items() for text in texts):
        full_path = Path(config.base_directory.replace("\\", "/"), text.replace("\\", "/"))
        parts = [part for part in split_path(str(full_path)) if part not in ("", "..")][-_MAX_PATH_DEPTH:]
        split_indices = (index for index, part in enumerate(parts) if parse_split_name(part) == split)
        last_start = max(split_indices, default=len(parts) - 1)
        candidates = [directory.root.joinpath(*parts[start:]) for start in range(last_start + 1)]
        # Roboflow writes `../train/images` for a directory beside the file.
        if not (config.is_roboflow_export and text.startswith("..")):
            candidates.insert(0, directory.root / os.path.expanduser(full_path))
        candidates = list(dict.fromkeys(Path(os.path.normpath(path)) for path in candidates))
        resolved_path = next(filter(os.path.exists, candidates), None)
        config_path, cause = str(config.path), f"has `{split}: {text}`, which does not exist"
        if resolved_path is None:
            # Exports declare splits that they do not contain.
            is_optional = split == "test" or (split == "val" and config.is_roboflow_export)
            cause += f" (tried {', '.join(map(str, candidates))})"
            directory.issues.add(
                "missing split" if is_optional else "missing folder", config_path, cause, "Correct the path."
            )
            continue
        if resolved_path != candidates[0]:
            cause += f", so {resolved_path} is used"
            directory.issues.add("moved", config_path, cause, "Write paths relative to the file.")
        yield split, resolved_path


def _find_list_files(directory: DatasetDirectory) -> list[tuple[str, Path]]:
    """Each split's list file, such as `train.txt`, in the root or in Pascal VOC's `ImageSets`."""
    paths = {
        get_stem(path).lower(): Path(path)
        for path in directory.list_files(".txt")
        if path.lower().endswith(_LIST_FILE_SUFFIXES)
        and [name.lower() for name in directory.get_parent_names(path)[-2:]] in _LIST_FILE_PARENTS
        and not directory.image_index.find_images(get_stem(path))  # otherwise it is that image's label file
    }
    if "train" in paths:
        paths.pop("trainval", None)
    return [(split, path) for name, path in paths.items() if (split := parse_split_name(name))]


def _read_list_file(directory: DatasetDirectory, list_path: Path) -> list[str]:
    """The images that a list file names, by path or by stem."""
    image_paths = []
    with directory.issues.capture_read_errors(str(list_path)):
        for line_number, line in enumerate(read_label_bytes(str(list_path)).decode("utf-8-sig").splitlines(), 1):
            text = line.strip().strip('"').replace("\\", "/")
            if not text or text.startswith("#"):
                continue
            name = text if get_suffix(text) in IMAGE_SUFFIXES else f"{text}.jpg"
            path = os.path.normpath(list_path.parent / name)
            matches = [path] if os.path.isfile(path) else directory.image_index.find_images(get_stem(name), name)
            if len(matches) == 1:
                image_paths.append(matches[0])
            elif matches or not directory.report_unsupported_image(text):
                cause = f"lists {text!r}, which matches {len(matches)} images"
                directory.issues.add(
                    "ambiguous" if matches else "orphan", list_path, cause, "Correct the line.", line_number
                )
    return image_paths
