"""Pascal VOC's `SegmentationClass` masks, with the `labelmap.txt` that CVAT writes beside them.

CVAT's VOC export stores polygons only in these masks, and rectangles only in the XML files.
"""

from __future__ import annotations

import re
from typing import Collection, Dict, Tuple

import numpy as np

from flawline.core.progress import track_progress
from flawline.data.annotations import DEFAULT_CLASS, BoxAnnotation, ParseResult, RawAnnotation
from flawline.data.config import normalize_class_name
from flawline.data.directory import DatasetDirectory, read_label_bytes
from flawline.data.mask_discovery import VOC_CLASS_DIRECTORY
from flawline.data.mask_pixels import decode_mask, get_component_bounds
from flawline.data.paths import get_name

NAME = "VOC segmentation"
_LabelMap = Dict[Tuple[int, ...], str]  # class names by BGR color, in the file's order
_LABEL_MAP_NAME = "labelmap.txt"
_LABEL_MAP_LINE = re.compile(r"(.+?):(?:\s*(\d+)\s*,\s*(\d+)\s*,\s*(\d+)\s*)?(?::[^:]*){0,2}")
_BACKGROUND_NAMES = frozenset({"background", "_background_", "ignored"})
_VOID_COLOR = (192, 224, 224)  # the object outlines in the original VOC masks


def has_labels(directory: DatasetDirectory, image_paths: Collection[str]) -> bool:
    return bool(_list_class_masks(directory))


def read_labels(directory: DatasetDirectory, image_paths: Collection[str]) -> ParseResult:
    label_maps = {}
    for path in directory.list_files(".txt"):
        if get_name(path).lower() == _LABEL_MAP_NAME:
            with directory.issues.capture_read_errors(path):
                label_maps[path[: -len(_LABEL_MAP_NAME)]] = _read_label_map(path)
    annotations = []
    for mask_path in track_progress(_list_class_masks(directory), "Reading masks"):
        nearest_parent = max(filter(mask_path.startswith, label_maps), key=len, default="")
        with directory.issues.capture_read_errors(mask_path):
            pixels = decode_mask(mask_path)
            boxes = _find_boxes(pixels, label_maps.get(nearest_parent, {}))
            if image_path := directory.find_sidecar_image(mask_path, ""):
                annotations.append(RawAnnotation(image_path, mask_path, boxes, (pixels.shape[1], pixels.shape[0])))
    return ParseResult([], annotations)


def _list_class_masks(directory: DatasetDirectory) -> list[str]:
    return [
        path
        for path in directory.mask_files.voc
        if VOC_CLASS_DIRECTORY in map(str.lower, directory.get_parent_names(path))
    ]


def _read_label_map(path: str) -> _LabelMap:
    """Parse lines of the form `name:R,G,B:parts:actions`. A class without a color has the standard one."""
    label_map: _LabelMap = {}
    for line in read_label_bytes(path).decode("utf-8-sig").splitlines():
        if line.strip() and not line.startswith("#"):
            match = _LABEL_MAP_LINE.fullmatch(line.strip()[:1000])
            if not match:
                raise ValueError(f"{line[:60]!r} is not of the form `name:R,G,B::`")
            name = normalize_class_name(match[1])
            color = (int(match[4]), int(match[3]), int(match[2])) if match[2] else _get_palette_color(len(label_map))
            if label_map.setdefault(color, name) != name:
                raise ValueError(f"the classes {label_map[color]!r} and {name!r} have the same color")
    return label_map


def _get_palette_color(class_index: int) -> tuple[int, ...]:
    """The BGR color in the standard VOC palette, which distributes the index's bits over the channels' high bits."""
    return tuple(sum((class_index >> 3 * bit + channel & 1) << 7 - bit for bit in range(8)) for channel in (2, 1, 0))


def _find_boxes(pixels: np.ndarray, label_map: _LabelMap) -> list[BoxAnnotation]:
    """A gray mask holds gray colors or indices into `label_map`. Without a map, every defect has DEFAULT_CLASS."""
    if pixels.dtype != np.uint8:
        raise ValueError(f"it has {pixels.dtype} values, but a VOC mask has 8 bits")
    channels = np.broadcast_to(np.atleast_3d(pixels), (*pixels.shape[:2], 3)).astype(np.int32)
    codes = channels[..., 0] << 16 | channels[..., 1] << 8 | channels[..., 2]
    if not label_map:
        foreground = (codes > 0) & (codes != int.from_bytes(_VOID_COLOR, "big"))
        return [BoxAnnotation(DEFAULT_CLASS, corners) for corners in get_component_bounds(foreground)]
    names = {(index,) * 3: name for index, name in enumerate(label_map.values())} if pixels.ndim == 2 else {}
    boxes = []
    for code in np.unique(codes).tolist():
        color = tuple(code.to_bytes(3, "big"))
        name = label_map.get(color) or (names.get(color) if code else None)
        if name is None and code and color != _VOID_COLOR:
            raise ValueError(f"its RGB color {color[::-1]} is not in {_LABEL_MAP_NAME}")
        if name and name.lower() not in _BACKGROUND_NAMES:
            boxes += [BoxAnnotation(name, corners) for corners in get_component_bounds(codes == code)]
    return boxes
