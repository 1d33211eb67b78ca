"""Discovery of the image files that are masks, by their names and a sample of their pixels."""

from __future__ import annotations

import re
from collections import defaultdict
from typing import Callable, Mapping, NamedTuple, Sequence

import cv2
import numpy as np

from flawline.data.mask_pixels import read_mask_intensity
from flawline.data.paths import get_parent, get_stem, get_suffix

# These may also name a product or hold other files, so they count only if their files are named after other images.
_GENERIC_DIRECTORIES = frozenset({"annotations", "label", "labels", "segmentation"})
MASK_DIRECTORIES = frozenset({"ground_truth", "groundtruth", "masks", "mask", "gt"}) | _GENERIC_DIRECTORIES
VOC_CLASS_DIRECTORY = "segmentationclass"
_VOC_DIRECTORIES = frozenset({VOC_CLASS_DIRECTORY, "segmentationobject"})
MASK_SUFFIX_PATTERN = re.compile(r"(?i)(?:^|[-_. ])(?:mask|gt|label|seg)(?:[-_]?\d+)?$")
_LOSSLESS_SUFFIXES = (".tiff", ".tif", ".bmp", ".png")  # of two files with one stem, the later suffix is the mask's
_SAMPLE_COUNT = 8
_MIN_FLAT_FRACTION = 0.5  # of pixels equal to their left neighbor; sensor noise keeps a photograph below it
_MAX_COPY_DIFFERENCE = 4  # mean absolute difference between an image and its recompressed copy


class MaskFiles(NamedTuple):
    in_mask_directory: list[str]
    beside_image: dict[str, str]  # each mask's image; empty for a mask whose image is missing
    voc: list[str]  # in SegmentationClass or SegmentationObject

    @property
    def paths(self) -> frozenset[str]:
        return frozenset([*self.in_mask_directory, *self.beside_image, *self.voc])


def find_masks(paths: Sequence[str], get_parent_names: Callable[[str], list[str]]) -> MaskFiles:
    paths_by_parent = defaultdict(list)
    for path in paths:
        paths_by_parent[get_parent(path)].append(path)
    in_mask_directory: list[str] = []
    with_suffix: dict[str, str] = {}
    with_same_stem: dict[str, str] = {}
    voc: list[str] = []
    in_generic_directory: list[str] = []
    for siblings in paths_by_parent.values():
        parent_names = {name.lower() for name in get_parent_names(siblings[0])}
        if parent_names & _VOC_DIRECTORIES:
            voc += siblings
        elif parent_names & MASK_DIRECTORIES - _GENERIC_DIRECTORIES:
            in_mask_directory += siblings
        elif parent_names & _GENERIC_DIRECTORIES:
            in_generic_directory += siblings
        else:
            _pair_siblings(siblings, with_suffix, with_same_stem)
    beside_image = {}
    for candidates in (with_suffix, with_same_stem):
        if any(candidates.values()) and _are_masks(candidates):
            beside_image.update(candidates)
    groups = [in_mask_directory]
    if in_generic_directory:
        image_stems = set(map(get_stem, set(paths).difference(in_generic_directory)))
        match_count = sum(MASK_SUFFIX_PATTERN.sub("", get_stem(path)) in image_stems for path in in_generic_directory)
        if 2 * match_count > len(in_generic_directory):
            groups.append(in_generic_directory)
    return MaskFiles(
        [path for group in groups if _are_masks(dict.fromkeys(group, "")) for path in group], beside_image, voc
    )


def _pair_siblings(siblings: list[str], with_suffix: dict[str, str], with_same_stem: dict[str, str]) -> None:
    """Add the candidates in one directory: `a_mask.png` or a single `mask.png`, and `a.png` beside `a.jpg`."""
    images_by_stem: dict[str, str] = {}
    base_stems = {}
    for path in siblings:
        stem = get_stem(path)
        if match := MASK_SUFFIX_PATTERN.search(stem):
            base_stems[path] = stem[: match.start()]
        elif (other_path := images_by_stem.setdefault(stem, path)) is not path:
            image_path, mask_path = sorted((other_path, path), key=_get_suffix_rank)
            images_by_stem[stem], with_same_stem[mask_path] = image_path, image_path
    if len(images_by_stem) == 1:
        images_by_stem[""] = next(iter(images_by_stem.values()))
    with_suffix.update({path: images_by_stem.get(stem, "") for path, stem in base_stems.items()})


def _get_suffix_rank(path: str) -> int:
    suffix = get_suffix(path)
    return _LOSSLESS_SUFFIXES.index(suffix) if suffix in _LOSSLESS_SUFFIXES else -1


def _are_masks(images_by_candidate: Mapping[str, str]) -> bool:
    """Whether at least half of an evenly spaced sample of the candidates are masks."""
    candidates = list(images_by_candidate)
    sample = candidates[:: max(1, len(candidates) // _SAMPLE_COUNT)]
    return 2 * sum(_is_mask(path, images_by_candidate[path]) for path in sample) >= len(sample)


def _is_mask(path: str, image_path: str) -> bool:
    """A mask is mostly flat, and is not a copy of its image in another file format."""
    try:
        intensity = read_mask_intensity(path)
        if np.count_nonzero(intensity[:, 1:] == intensity[:, :-1]) < _MIN_FLAT_FRACTION * intensity[:, 1:].size:
            return False
        image = read_mask_intensity(image_path) if image_path and intensity.any() else None
    except ValueError:
        return True  # the mask reader reports the damage
    if image is None or (image.shape, image.dtype) != (intensity.shape, intensity.dtype):
        return True
    return bool(cv2.absdiff(image, intensity).mean() > _MAX_COPY_DIFFERENCE)
