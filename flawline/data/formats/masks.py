"""Binary masks: in a mask directory as in MVTec AD, in a directory for each image, or beside their images."""

from __future__ import annotations

import re
from collections import defaultdict
from typing import Collection, Iterator, NamedTuple

from flawline.core.progress import track_progress
from flawline.data.annotations import DEFAULT_CLASS, BoxAnnotation, Corners, ParseResult, RawAnnotation
from flawline.data.config import normalize_class_name
from flawline.data.directory import DatasetDirectory
from flawline.data.mask_discovery import MASK_DIRECTORIES, MASK_SUFFIX_PATTERN
from flawline.data.mask_pixels import find_region_bounds, read_mask_intensity
from flawline.data.paths import IMAGE_DIRECTORIES, get_stem, parse_split_name
from flawline.data.split_discovery import is_in_good_directory

NAME = "mask"
_CLASS_FILE_PATTERN = re.compile(r"([^\W\d_][^\d]+[^\W\d_])[-_ ]*\d*")  # `scratch`, `pin_hole_2`
_GENERIC_FILE_NAMES = frozenset({"mask", "label", "instance", "object", "region", "segment", "image", "img"})


class _MaskAssignment(NamedTuple):
    path: str
    image_path: str
    class_name: str


class _MaskRegions(NamedTuple):
    bounds: list[Corners]
    size_wh: tuple[int, int]


def has_labels(directory: DatasetDirectory, image_paths: Collection[str]) -> bool:
    return bool(directory.mask_files.in_mask_directory or directory.mask_files.beside_image)


def read_labels(directory: DatasetDirectory, image_paths: Collection[str]) -> ParseResult:
    regions = {}
    mask_files = directory.mask_files
    for path in track_progress([*mask_files.in_mask_directory, *mask_files.beside_image], "Reading masks"):
        with directory.issues.capture_read_errors(path):
            intensity = read_mask_intensity(path)
            regions[path] = _MaskRegions(find_region_bounds(intensity), (intensity.shape[1], intensity.shape[0]))
    masks = [*_assign_directory_masks(directory), *_assign_sibling_masks(directory, regions)]
    classes = {mask.class_name for mask in masks} - {DEFAULT_CLASS}
    annotations: dict[str, RawAnnotation] = {}
    for mask in masks:
        if mask.path in regions:
            with directory.issues.capture_read_errors(mask.path):
                _add_mask(directory, annotations, mask, regions[mask.path], classes)
    defective = [annotation for annotation in annotations.values() if annotation.boxes]
    if defective and all(any(box.corners == (0, 0, *item.size_wh) for box in item.boxes) for item in defective):
        cause = "marks the whole image as a defect, and so does every other mask"
        directory.issues.add("inverted masks", defective[0].label_path, cause, "Make the background black.")
    return ParseResult([], list(annotations.values()))


def _add_mask(
    directory: DatasetDirectory,
    annotations: dict[str, RawAnnotation],
    mask: _MaskAssignment,
    regions: _MaskRegions,
    classes: set[str],
) -> None:
    image_class = _get_directory_name(directory, mask.image_path)
    is_in_other_class = image_class in classes and image_class != mask.class_name
    is_beside_image = mask.path in directory.mask_files.beside_image
    if (
        regions.bounds
        and not is_beside_image
        and (is_in_other_class or is_in_good_directory(directory, mask.image_path))
    ):
        # Each class directory numbers its images from 000, so this is another image with the same name.
        directory.report_missing_image(mask.path, f"{mask.class_name}/{get_stem(mask.image_path)}")
    elif regions.bounds or image_class not in classes:
        annotation = annotations.setdefault(
            mask.image_path, RawAnnotation(mask.image_path, mask.path, [], regions.size_wh)
        )
        if not annotation.is_usable:  # an earlier mask of this image was blank
            annotation = annotations[mask.image_path] = RawAnnotation(mask.image_path, mask.path, [], regions.size_wh)
        if annotation.size_wh != regions.size_wh:
            raise ValueError(f"its size differs from that of {annotation.label_path}, a mask of the same image")
        class_name = normalize_class_name(mask.class_name)
        annotation.boxes.extend(BoxAnnotation(class_name, corners) for corners in regions.bounds)
    elif mask.class_name == image_class:
        reason = f"it is in the directory of the class {image_class!r} but its mask is blank"
        annotations.setdefault(mask.image_path, RawAnnotation(mask.image_path, mask.path, []).mark_excluded(reason))


def _assign_directory_masks(directory: DatasetDirectory) -> Iterator[_MaskAssignment]:
    """The layouts `masks/[CLASS/]IMAGE.png`, `masks/IMAGE/ANY.png` and `IMAGE/masks/[CLASS/]ANY.png`."""
    subdirectories = {path: _get_mask_subdirectory(directory, path) for path in directory.mask_files.in_mask_directory}
    names = set(subdirectories.values()) - {""}
    are_image_names = 2 * sum(bool(directory.image_index.find_images(name)) for name in names) > len(names)
    sole_images = _find_sole_images(directory)
    for path, subdirectory in subdirectories.items():
        if image_path := sole_images.get(path):
            yield _MaskAssignment(path, image_path, subdirectory or _parse_class_from_file_name(path, image_path))
        elif subdirectory and are_image_names:
            if image_path := directory.find_image(path, [subdirectory], [path], subdirectory):
                yield _MaskAssignment(path, image_path, _parse_class_from_file_name(path, image_path))
        else:
            stems = [MASK_SUFFIX_PATTERN.sub("", get_stem(path)), get_stem(path)]
            if image_path := directory.find_image(path, stems, [path], stems[0]):
                yield _MaskAssignment(path, image_path, subdirectory or DEFAULT_CLASS)


def _get_mask_subdirectory(directory: DatasetDirectory, mask_path: str) -> str:
    """The name of the mask's parent, if that is a class or an image name; otherwise empty."""
    name = directory.get_parent_names(mask_path)[-1]
    return "" if name.lower() in MASK_DIRECTORIES or parse_split_name(name) else name


def _find_sole_images(directory: DatasetDirectory) -> dict[str, str]:
    """For each mask in `IMAGE/masks/`, the only image in `IMAGE/` or `IMAGE/images/`."""
    images_by_parent = defaultdict(list)
    for path in directory.image_paths:
        parents = directory.get_parent_names(path)
        images_by_parent[
            tuple(parents[:-1] if parents and parents[-1].lower() in IMAGE_DIRECTORIES else parents)
        ].append(path)
    sole_images = {}
    for path in directory.mask_files.in_mask_directory:
        parents = directory.get_parent_names(path)
        parents = parents[: next(index for index, name in enumerate(parents) if name.lower() in MASK_DIRECTORIES)]
        if parents and not parse_split_name(parents[-1]) and len(images := images_by_parent[tuple(parents)]) == 1:
            sole_images[path] = images[0]
    return sole_images


def _parse_class_from_file_name(mask_path: str, image_path: str) -> str:
    """`scratch` from `scratch_2.png` or `IMAGE_scratch_mask.png`; DEFAULT_CLASS from a number or a hash."""
    stem = re.sub(rf"^{re.escape(get_stem(image_path))}([-_ ]|$)", "", get_stem(mask_path))
    match = _CLASS_FILE_PATTERN.fullmatch(re.sub(r"(?i)^mask[-_ ]", "", MASK_SUFFIX_PATTERN.sub("", stem)))
    return match[1] if match and match[1].lower() not in _GENERIC_FILE_NAMES else DEFAULT_CLASS


def _assign_sibling_masks(directory: DatasetDirectory, regions: dict[str, _MaskRegions]) -> Iterator[_MaskAssignment]:
    """Masks beside their images. Directory names are the classes if the directories sort the images by defect.

    That is so if each directory has either no defect or mostly defects, and the names differ in more than a number.
    """
    masks_by_name = defaultdict(list)
    for path, image_path in directory.mask_files.beside_image.items():
        if not image_path:
            directory.report_missing_image(path, MASK_SUFFIX_PATTERN.sub("", get_stem(path)))
        elif path in regions:
            masks_by_name[_get_directory_name(directory, path)].append(path)
    defect_fractions = {
        name: sum(bool(regions[path].bounds) for path in paths) / len(paths) for name, paths in masks_by_name.items()
    }
    are_classes = (
        len({re.sub(r"\d+", "", name) for name in masks_by_name}) == len(masks_by_name) > 1
        and all(fraction == 0 or fraction > 0.5 for fraction in defect_fractions.values())
        and any(len(paths) > 1 for paths in masks_by_name.values())
    )
    for name, paths in masks_by_name.items():
        class_name = name if are_classes and name and defect_fractions[name] else DEFAULT_CLASS
        yield from (_MaskAssignment(path, directory.mask_files.beside_image[path], class_name) for path in paths)


def _get_directory_name(directory: DatasetDirectory, path: str) -> str:
    """The nearest parent name that is neither a split nor a generic name such as `images`; empty if there is none."""
    names = reversed(directory.get_parent_names(path))
    return next((name for name in names if name.lower() not in IMAGE_DIRECTORIES and not parse_split_name(name)), "")
