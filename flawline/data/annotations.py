"""The records that label readers return, and the geometry that they share."""

from __future__ import annotations

import math
from typing import List, Literal, NamedTuple, Optional, Sequence, Tuple

import msgspec

from flawline.data.image_scan import ImageMetadata

Corners = Tuple[float, float, float, float]  # x1, y1, x2, y2
LabelStatus = Literal["labelled", "declared good", "unlabelled", "unreviewed"]
DEFAULT_CLASS = "defect"  # of a box whose format or file names no class
NORMALIZED_SIZE = (1.0, 1.0)  # the `size_wh` of coordinates that are fractions of the image
UNKNOWN_SIZE = (0.0, 0.0)


class BoxAnnotation(msgspec.Struct, frozen=True, gc=False):
    class_name: str
    corners: Corners
    line: Optional[int] = None  # in the label file


class RawAnnotation(msgspec.Struct, frozen=True, gc=False):
    """The labels of one image, as written."""

    image_path: str
    label_path: str  # empty if no label file describes the image
    boxes: List[BoxAnnotation]
    size_wh: Tuple[float, float] = UNKNOWN_SIZE  # the image size that `boxes` refer to
    split: str = ""
    status: LabelStatus = "labelled"
    exclusion_reason: str = ""  # why an image that a label file refers to is unlabelled
    suggests_defect: bool = False  # it is excluded for a sign of a defect, so only labels with boxes may replace it

    @property
    def is_usable(self) -> bool:
        return self.status in ("labelled", "declared good")

    def mark_excluded(self, reason: str, suggests_defect: bool = False) -> RawAnnotation:
        """A copy that is neither a defective nor a good part. `reason` continues "is excluded, since"."""
        return msgspec.structs.replace(
            self, status="unlabelled", exclusion_reason=reason, suggests_defect=suggests_defect
        )


class ValidatedSample(msgspec.Struct, frozen=True, gc=False):
    """A readable image with valid labels."""

    annotation: RawAnnotation
    boxes: List[BoxAnnotation]  # repaired, as fractions of the image
    metadata: ImageMetadata
    split: str


class ParseResult(NamedTuple):
    """The result of a format's reader."""

    classes: list[str]  # in the declared order; empty if the format declares none
    annotations: list[RawAnnotation]


def get_polygon_bounds(
    class_name: str, xs: Sequence[float], ys: Sequence[float], line: int | None = None
) -> BoxAnnotation:
    """The bounding box of a polygon. Raises ValueError if it has no points or a non-finite coordinate."""
    if not (xs and ys and math.isfinite(sum(xs) + sum(ys))):
        raise ValueError(f"a shape of the class {class_name!r} has no valid points")
    return BoxAnnotation(class_name, (min(xs), min(ys), max(xs), max(ys)), line)


def get_rotated_bounds(corners: Corners, degrees: float) -> Corners:
    """The bounding box of a rectangle rotated about its center. CVAT stores the unrotated corners and the angle."""
    if not degrees:
        return corners
    x1, y1, x2, y2 = corners
    cos, sin = abs(math.cos(math.radians(degrees))), abs(math.sin(math.radians(degrees)))
    x, y, half_width, half_height = (x1 + x2) / 2, (y1 + y2) / 2, abs(x2 - x1) / 2, abs(y2 - y1) / 2
    x_extent, y_extent = half_width * cos + half_height * sin, half_width * sin + half_height * cos
    return x - x_extent, y - y_extent, x + x_extent, y + y_extent


def get_ellipse_bounds(x: float, y: float, x_radius: float, y_radius: float, degrees: float) -> Corners:
    """The bounding box of an ellipse rotated about its center (x, y)."""
    cos, sin = math.cos(math.radians(degrees)), math.sin(math.radians(degrees))
    x_extent, y_extent = math.hypot(x_radius * cos, y_radius * sin), math.hypot(x_radius * sin, y_radius * cos)
    return x - x_extent, y - y_extent, x + x_extent, y + y_extent
