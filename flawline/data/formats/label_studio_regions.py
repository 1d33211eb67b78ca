"""Conversion of one Label Studio submission's regions, in percent of the image, to boxes."""

from __future__ import annotations

import math
from collections import defaultdict
from typing import Any, Dict, List, NamedTuple, Optional, Tuple, Union

import msgspec

from flawline.data.annotations import (
    DEFAULT_CLASS,
    NORMALIZED_SIZE,
    BoxAnnotation,
    Corners,
    get_ellipse_bounds,
    get_polygon_bounds,
)
from flawline.data.config import normalize_class_name
from flawline.data.formats.label_studio_brush import decode_brush_mask
from flawline.data.mask_pixels import get_component_bounds

_GEOMETRY_KEYS = ("x", "y", "width", "height", "points", "rle")
_Size = Tuple[float, float]


class ResultItem(msgspec.Struct):
    id: Union[str, int, None] = None  # shared by the items that describe one region
    value: Dict[str, Any] = {}  # a relation has none
    original_width: Optional[float] = None
    original_height: Optional[float] = None


class ParsedSubmission(NamedTuple):
    boxes: list[BoxAnnotation]
    size_wh: _Size
    tags: list[str]  # image-level choices, and the types of regions that are not read


class _Region(msgspec.Struct, rename={"x_radius": "radiusX", "y_radius": "radiusY"}):
    x: Optional[float] = None
    y: Optional[float] = None
    width: float = 0
    height: float = 0
    x_radius: Optional[float] = None
    y_radius: float = 0
    rotation: Optional[float] = None
    points: Optional[List[Tuple[float, float]]] = None
    rle: Optional[List[int]] = None
    original_width: Optional[float] = None
    original_height: Optional[float] = None


def parse_submission(items: list[ResultItem]) -> ParsedSubmission:
    """Raises ValueError or msgspec.ValidationError for a malformed region."""
    values_by_region: dict[object, dict[str, Any]] = defaultdict(dict)
    for index, item in enumerate(items):
        # <Rectangle> with <Labels> writes two items with the same id and geometry.
        region_key = (item.id, repr([item.value.get(key) for key in _GEOMETRY_KEYS])) if item.id else index
        size = {"original_width": item.original_width, "original_height": item.original_height}
        values_by_region[region_key].update({**size, **item.value})
    regions = []
    tags: list[str] = []
    for values in values_by_region.values():
        names = [name for key in values if key.endswith("labels") for name in msgspec.convert(values[key], List[str])]
        if values.keys() & _GEOMETRY_KEYS:
            regions.append((msgspec.convert(values, _Region, strict=False), names or [DEFAULT_CLASS]))
        else:
            choices = values.get("choices", values.get("taxonomy", []))
            tags += map(str, [*names, *(choices if isinstance(choices, list) else [choices])])
    sizes = ((region.original_width, region.original_height) for region, _ in regions)
    size_wh = next(((width, height) for width, height in sizes if width and height), NORMALIZED_SIZE)
    if not all(0 < side < math.inf for side in size_wh):
        raise ValueError(f"`original_width` and `original_height` are {size_wh}")
    boxes = [
        BoxAnnotation(normalize_class_name(name), corners)
        for region, names in regions
        for corners in _get_region_bounds(region, size_wh)
        for name in names
    ]
    if regions and not boxes:
        tags.append("empty brush mask")
    return ParsedSubmission(boxes, size_wh, tags)


def _get_region_bounds(region: _Region, size_wh: _Size) -> list[Corners]:
    """In units of `size_wh`. A rectangle rotates clockwise about its top left corner."""
    if size_wh == NORMALIZED_SIZE and (region.rotation or region.rle is not None):
        raise ValueError("a rotated region or a brush mask has no `original_width` and `original_height`")
    if region.rle is not None:
        return get_component_bounds(decode_brush_mask(region.rle, int(size_wh[0]), int(size_wh[1])))
    x_scale, y_scale = size_wh[0] / 100, size_wh[1] / 100
    if region.points is not None:
        xs, ys = [x * x_scale for x, _ in region.points], [y * y_scale for _, y in region.points]
        return [get_polygon_bounds("polygon", xs, ys).corners]
    if region.x is None or region.y is None or not math.isfinite(region.x + region.y + region.width + region.height):
        raise ValueError("a region needs finite numbers for `x`, `y`, `width` and `height`")
    x, y, degrees = region.x * x_scale, region.y * y_scale, region.rotation or 0
    if region.x_radius is not None:
        return [get_ellipse_bounds(x, y, region.x_radius * x_scale, region.y_radius * y_scale, degrees)]
    # A key point has no height, and so is reported as an empty box.
    cos, sin = math.cos(math.radians(degrees)), math.sin(math.radians(degrees))
    offsets = [(dx, dy) for dx in (0, region.width * x_scale) for dy in (0, region.height * y_scale)]
    xs, ys = [x + dx * cos - dy * sin for dx, dy in offsets], [y + dx * sin + dy * cos for dx, dy in offsets]
    return [get_polygon_bounds("rectangle", xs, ys).corners]
