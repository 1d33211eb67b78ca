"""How an image becomes the network's input. One record is passed from checkpoint to bundle to engine."""

from __future__ import annotations

import math
from typing import Optional, Sequence, Tuple

from msgspec.structs import replace

from flawline.core.arguments import parse_size_hw
from flawline.core.errors import FlawlineError
from flawline.core.outliers import find_low_outliers
from flawline.core.schema import Record

PAD_GRAY = 114
SIZE_STEP = 32  # the coarsest stride
MAX_SIDE = 8192
_SIZE_OUTLIER_FACTOR = 2


def round_up_to_stride(side: float) -> int:
    return math.ceil(side / SIZE_STEP) * SIZE_STEP


def find_size_outliers(sizes_hw: Sequence[tuple[int, int]]) -> set[int]:
    """Return the indices of the few images that are far smaller, narrower or wider than all the others."""
    columns = zip(*((min(height, width), height / width, width / height) for height, width in sizes_hw))
    return {index for column in columns for index in find_low_outliers(column, _SIZE_OUTLIER_FACTOR)}


class Framing(Record, frozen=True):
    """The sizes of the data's frames (None without data), and how a frame is mapped to network inputs."""

    tiled: bool = False  # the data is inspected at its native resolution, not resized to the network's input
    typical_hw: Optional[Tuple[int, int]] = None
    largest: Optional[Tuple[int, int]] = None  # the maximum long side and the maximum short side
    tile: Optional[bool] = None  # a frame of another size has the data's pixel scale (True) or its view (False)
    smallest: Optional[Tuple[int, int]] = None  # the minimum long side and the minimum short side
    aspect_range: Optional[Tuple[float, float]] = None  # the minimum and maximum of width / height
    stretch: bool = False  # a frame has the data's view, and is resized to the data's aspect ratio
    frame_hw: Optional[Tuple[int, int]] = None  # the camera's size, if it was declared
    long_defect_side: Optional[int] = None  # of nearly all labels, in network pixels; it sets the overlap of strips

    def __post_init__(self) -> None:
        pairs = self.typical_hw, self.largest, self.smallest, self.aspect_range, self.frame_hw
        if not all(value > 0 for pair in pairs for value in pair or ()):
            raise ValueError("frame sizes and aspect ratios must be positive")
        if (self.long_defect_side or 0) < 0:
            raise ValueError("long_defect_side must not be negative")

    @classmethod
    def from_sizes(cls, sizes_hw: Sequence[Tuple[int, int]], tiled: bool = False) -> Framing:
        """Outliers do not widen `smallest` or `aspect_range`."""
        outliers = find_size_outliers(sizes_hw)
        inliers = [size for index, size in enumerate(sizes_hw) if index not in outliers]
        aspect_ratios = [width / height for height, width in inliers]
        return cls(
            tiled,
            typical_hw=sorted(inliers, key=max)[len(inliers) // 2],
            largest=(max(map(max, sizes_hw)), max(map(min, sizes_hw))),
            smallest=(min(map(max, inliers)), min(map(min, inliers))),
            aspect_range=(min(aspect_ratios), max(aspect_ratios)),
        )

    @property
    def may_tile(self) -> bool:
        return bool(self.tiled or self.tile)

    @property
    def is_format_1(self) -> bool:
        """Whether format 1 stored it. Such a model keeps bilinear downscaling and tiles, and so its detections."""
        return self.largest is not None and self.smallest is None

    @property
    def uniform_hw(self) -> tuple[int, int] | None:
        """The size of the data's frames if they all have one. For format 1, if the median is also the maximum."""
        if self.typical_hw is None or (self.aspect_range and self.aspect_range[0] != self.aspect_range[1]):
            return None
        typical_sides = max(self.typical_hw), min(self.typical_hw)
        return self.typical_hw if typical_sides == self.largest == (self.smallest or self.largest) else None

    @property
    def camera_hw(self) -> tuple[int, int] | None:
        """The size that a camera must deliver. None if neither the user nor the data determines it."""
        return self.frame_hw or (self.uniform_hw if self.tile is None and not self.stretch else None)


class InputSpec(Record, frozen=True):
    """Frames, or their tiles, are BGR, scaled to fit `size_hw` and centered on `pad_value`."""

    size_hw: Tuple[int, int]
    pad_value: int
    bit_depth: int  # significant bits of the source images; above 8, they are uint16
    framing: Framing = Framing()

    def __post_init__(self) -> None:
        if any(side % SIZE_STEP or not 0 < side <= MAX_SIDE for side in self.size_hw):
            raise ValueError(f"each side of the input must be a multiple of {SIZE_STEP}, up to {MAX_SIDE}")
        if not (0 <= self.pad_value <= 255 and 8 <= self.bit_depth <= 16):
            raise ValueError("pad_value must be 0 to 255, and bit_depth 8 to 16")

    def with_tile(
        self, tile: bool | None, stretch: bool | None = None, frame_hw: tuple[int, int] | None = None
    ) -> InputSpec:
        """Return the spec with the user's declarations about frames. None keeps the stored value."""
        for name, value in (("tile", tile), ("stretch", stretch)):
            if not (value is None or isinstance(value, bool)):
                raise FlawlineError(f"{name} cannot be {value!r}", "Give True or False.")
        if tile and stretch:
            raise FlawlineError("tile means another view than the data's, and stretch the same view", "Remove one.")
        if tile is None and not (stretch and self.framing.tile):
            tile = self.framing.tile
        stretch = (self.framing.stretch and not tile) if stretch is None else stretch
        framing = replace(self.framing, tile=tile, stretch=stretch, frame_hw=frame_hw or self.framing.frame_hw)
        return replace(self, framing=framing)


def parse_size(text: str) -> tuple[int, int]:
    """Return `640` or `WxH` as (height, width), each rounded up to a multiple of `SIZE_STEP`."""
    height, width = parse_size_hw("The input size", text, MAX_SIDE)
    return round_up_to_stride(height), round_up_to_stride(width)
