"""The input contract: a frame is refused when its size or aspect ratio makes its pixel scale ambiguous."""

from __future__ import annotations

from flawline.core.errors import InspectionError
from flawline.core.input_spec import Framing, InputSpec

_MIN_SIDE = 4  # pixels
_MAX_UPSCALE = 2  # times the data's largest frame
_MAX_DOWNSCALE = 1.5  # times below the data's smallest frame
_MAX_FORMAT_1_DOWNSCALE = 6  # times below the median, where the data's smallest frame was not recorded
_ASPECT_TOLERANCE = 1.15  # accepts 5:4 for 4:3 and 16:10 for 16:9
_SAME_VIEW_ASPECT_TOLERANCE = 2.5  # with tile=False
_REMEDY = (
    "Set the camera to the data's size, or declare what the frame is: tile=True (--tile) for another view at the same "
    "pixel scale, tile=False (--no-tile) for the same view at another resolution, or stretch=True (--stretch) for the "
    "same view if the data was stretched to its aspect ratio. `flawline export` can store the choice."
)


def describe_size_violation(frame_hw: tuple[int, int], spec: InputSpec) -> str | None:
    """Describe how a frame of this size is outside the contract. None if it is inside."""
    framing, long_side, short_side = spec.framing, max(frame_hw), min(frame_hw)
    if framing.tile or framing.stretch or not (framing.largest and framing.typical_hw):
        return None
    if framing.tile is None:
        if is_oversized(frame_hw, spec):
            return "more than twice the size of any frame"
        factor = _MAX_DOWNSCALE if framing.smallest or framing.uniform_hw else _MAX_FORMAT_1_DOWNSCALE
        smallest = framing.smallest or framing.typical_hw
        if long_side * factor < max(smallest) or short_side * factor < min(smallest):
            return "far smaller than any frame"
    if aspect_range := get_aspect_range(framing):
        tolerance = _ASPECT_TOLERANCE if framing.tile is None else _SAME_VIEW_ASPECT_TOLERANCE
        if not aspect_range[0] / tolerance <= frame_hw[1] / frame_hw[0] <= aspect_range[1] * tolerance:
            return "of another aspect ratio than any frame"
    return None


def is_oversized(frame_hw: tuple[int, int], spec: InputSpec) -> bool:
    """Whether a side is more than twice the data's maximum. A frame of the network's own input size never is."""
    largest = spec.framing.largest
    if largest is None or frame_hw == spec.size_hw:
        return False
    return max(frame_hw) > _MAX_UPSCALE * largest[0] or min(frame_hw) > _MAX_UPSCALE * largest[1]


def get_aspect_range(framing: Framing) -> tuple[float, float] | None:
    """Return the range of the data's width / height. For format 1 it is known only for frames of one size."""
    if framing.aspect_range is None and (uniform_hw := framing.uniform_hw):
        return (uniform_hw[1] / uniform_hw[0],) * 2
    return framing.aspect_range


def validate_frame_size(frame_hw: tuple[int, int], spec: InputSpec) -> None:
    """Raise InspectionError for a frame outside the contract."""
    height, width = frame_hw
    if min(frame_hw) < _MIN_SIDE:
        raise InspectionError(f"The frame is {width}x{height}, too thin to show a part", "Pass a whole frame.")
    if violation := describe_size_violation(frame_hw, spec):
        data_height, data_width = spec.framing.typical_hw or spec.size_hw
        raise InspectionError(
            f"The frame is {width}x{height}, {violation} in the model's data (typically {data_width}x{data_height}), "
            "and a wrong scale hides defects",
            _REMEDY,
        )
