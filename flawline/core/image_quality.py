"""The image-quality check: refusing frames whose exposure, sharpness, content or channels are far outside the data's.

Metrics are measured on the network's input, within the region of interest, so they do not depend on the camera's
resolution. A tiled frame gets the best value among its tiles. `quality_probe` clears most frames from a sample.
"""

from __future__ import annotations

import math
from typing import Optional, Sequence, Tuple

import numpy as np
from msgspec import field

from flawline.core.errors import InspectionError
from flawline.core.image_statistics import (
    METRIC_FAILURES,
    METRIC_MARGINS,
    MIN_COLOR_CHROMA,
    WHITE_LEVEL,
    ImageStatistics,
    QualityMetrics,
    RepeatedLines,
    compute_metrics,
    count_padding_bits,
    count_repeated_lines,
    find_quality_outliers,
    generate_inspected_views,
    get_value_bits,
    is_binary_dataset,
    is_blank_view,
    measure_color,
    measure_moments,
)
from flawline.core.input_spec import InputSpec
from flawline.core.schema import Record
from flawline.core.tiling import Window, compute_tile_grid, crop_tile

_MIN_DATA_DETAIL = 0.75  # where the data has less, detail does not distinguish a good part from a blurred one
_MIN_DATA_AUTOCORRELATION = 0.15  # where the data has less, it does not distinguish a good part from noise
# Repeated lines may be this many times the data's maximum, and for black ones, which lost data is, this fraction more.
_LINE_MARGIN = 3
_MAX_LINE_INCREASE = RepeatedLines(black=0.1, white=math.inf, gray=math.inf, copied=math.inf)
_MIN_LINE_LIMIT = 12  # network pixels and frame pixels; JPEG alone can make the 8 rows of a block identical
_MAX_SMALL_SAMPLE_LINE_FRACTION = 0.25
_MIN_DATA_CHROMA = 2  # in every image, for the data to count as color
_MAX_GRAY_CHROMA = 12  # of a frame, for gray data; JPEG and a color camera's white balance stay below it
_MIN_TINT = 8  # gray levels, in every image and with one sign, for a swap of red and blue to be detectable
_MIN_TINT_IMAGE_COUNT = 30
_LINE_KINDS = ("black", "white", "constant", "identical")  # as `RepeatedLines`
_OPTICS_REMEDY = "Check the focus, the lens and the exposure time."
_METRIC_REMEDIES = (
    "Check the light, the trigger and the lens cap.",
    "Check the exposure, the gain and the light.",
    *[_OPTICS_REMEDY] * 3,
    "Check that a part is in view, and the camera's cable.",
    "Check the gain, the light and the camera's pixel format.",
    "Check the camera's pixel format (Bayer or YUYV read as gray) and its interlacing.",
)


class ImageQualityLimits(Record, frozen=True):
    is_binary: bool = field(name="two_tone")  # the data is black and white, so its mean says nothing of the exposure
    min_metrics: Tuple[float, ...] = field(name="floors")  # as `QualityMetrics`; format 1 has the first five
    blank_parts: bool = False  # whether the data's own parts are often of one color, as rendered ones may be
    max_repeated_lines: Optional[Tuple[float, ...]] = None  # as `ImageStatistics.repeated_lines`
    is_color: Optional[bool] = None  # None if the data has both gray and color images
    tint_sign: int = 0  # 1 if all of the data is bluish, -1 if reddish
    padding_bits: int = 0  # the low bits that are zero in all of the data's uint16 values

    @classmethod
    def from_statistics(cls, statistics: Sequence[ImageStatistics]) -> ImageQualityLimits:
        """Return limits that these images are far within. Outliers set no limit."""
        is_binary, outliers = is_binary_dataset(statistics), find_quality_outliers(statistics)
        images = [image for index, image in enumerate(statistics) if index not in outliers] or statistics
        metrics = [image.binary_metrics if is_binary else image.metrics for image in images]
        minima = QualityMetrics(*np.nan_to_num(np.fmin.reduce(metrics)).tolist())
        minima = minima._replace(
            detail=minima.detail * (minima.detail >= _MIN_DATA_DETAIL),
            autocorrelation=minima.autocorrelation * (minima.autocorrelation >= _MIN_DATA_AUTOCORRELATION),
        )
        # The fewer the images, the less their maximum says about the next one.
        min_fraction = min(3 / len(images), _MAX_SMALL_SAMPLE_LINE_FRACTION)
        lines = np.max([image.repeated_lines for image in images], axis=0)
        lines = np.maximum(np.minimum(_LINE_MARGIN * lines, lines + _MAX_LINE_INCREASE * 2), min_fraction)
        chroma, tints = [image.chroma for image in images], [image.tint for image in images]
        tint_sign = (min(tints) >= _MIN_TINT) - (max(tints) <= -_MIN_TINT)
        return cls(
            is_binary,
            tuple(np.divide(minima, METRIC_MARGINS).tolist()),
            blank_parts=any(image.is_blank for image in images),
            max_repeated_lines=tuple(lines.tolist()),
            is_color=True if min(chroma) >= _MIN_DATA_CHROMA else False if max(chroma) < _MIN_DATA_CHROMA else None,
            tint_sign=tint_sign if len(images) >= _MIN_TINT_IMAGE_COUNT else 0,
            padding_bits=min(count_padding_bits(image.value_bits) for image in images),
        )

    def get_line_limits(self, axis: int, frame_side: int, scale: float) -> RepeatedLines:
        """Return the largest acceptable counts of repeated rows (`axis` 0) or columns, in frame pixels."""
        min_limit = _MIN_LINE_LIMIT / min(scale, 1)
        fractions = self.max_repeated_lines or (math.inf,) * 8
        fractions = fractions[-4:] if axis else fractions[:4]
        return RepeatedLines(
            *(max(fraction * frame_side, min_limit) if fraction < 1 else math.inf for fraction in fractions)
        )

    def find_color_error(self, chroma: float, tint: float) -> InspectionError | None:
        if self.is_color and chroma < MIN_COLOR_CHROMA:
            return InspectionError(
                "The frame is gray or a Bayer mosaic, but all of the model's data is color, so it hides color defects",
                "Turn on the camera's demosaicing, or demosaic the frame with cv2.cvtColor.",
            )
        if self.is_color is False and chroma > _MAX_GRAY_CHROMA:
            return InspectionError(
                "The frame is color, but all of the model's data is gray", "Convert it to gray as the data was."
            )
        if tint * self.tint_sign < -_MIN_TINT / 2:
            return InspectionError(
                "The frame's balance of red and blue is the opposite of every image in the model's data",
                'Check the channel order (order="rgb"), the Bayer pattern and the white balance.',
            )
        return None

    def validate_alignment(self, pixels: np.ndarray, bit_depth: int) -> None:
        """Raise InspectionError for a uint16 frame whose values are in lower bits than the data's."""
        darkest_mean = self.min_metrics[0] * METRIC_MARGINS.brightness * 2 ** (bit_depth - 8)
        # A sample clears nearly every frame.
        for values in (pixels[:: len(pixels) // 16 + 1, :: pixels.shape[1] // 16 + 1], pixels):
            value_bits = get_value_bits(values)
            if value_bits.bit_length() > bit_depth - 2:
                return
            if count_padding_bits(value_bits) >= self.padding_bits and value_bits >= darkest_mean:
                return
        raise InspectionError(
            f"The frame is dark or misaligned: its values fit in the low {value_bits.bit_length()} bits, but the "
            f"model's data uses {bit_depth}",
            "Set the camera's bit depth and alignment as they were for the data, or shift the values left.",
        )

    def validate_lines(self, frame: np.ndarray, spec: InputSpec, roi: Window | None = None) -> None:
        """Raise InspectionError for more constant or repeated rows or columns than the data has.

        With `roi`, their fraction must exceed the limit both in the whole frame and among the lines that cross `roi`.
        """
        scale = compute_tile_grid(frame.shape[:2], spec, roi).scale

        def find_excess_lines(region: Window | None) -> dict[str, tuple[float, float]]:
            line_counts, region_hw = count_repeated_lines(frame, region), get_region_size(frame.shape[:2], region)
            return {
                f"{kind} {axis_name}": (count, limit)
                for axis, axis_name in enumerate(("rows", "columns"))
                for kind, count, limit in zip(
                    _LINE_KINDS, line_counts[axis], self.get_line_limits(axis, region_hw[axis], scale)
                )
                if count > limit
            }

        excess_lines = find_excess_lines(roi)
        frame_excess_lines = find_excess_lines(None) if roi and excess_lines else excess_lines
        for description, (count, limit) in excess_lines.items():
            if description in frame_excess_lines:
                raise InspectionError(
                    f"{_describe_region(roi)} has {count} {description}, where the model's data allows {int(limit)}: "
                    "it is torn or incomplete",
                    "Check the camera's cable and packet size, or that the file was written completely.",
                )

    def validate_metrics(
        self, frame: np.ndarray, spec: InputSpec, roi: Window | None = None, rgb: bool = False
    ) -> None:
        """Raise InspectionError for a metric below its limit, a blank frame, or other channels than the data's."""
        if roi and self.is_binary and crop_tile(frame, roi).min() > WHITE_LEVEL:
            roi = None  # an empty area of a board is white, whereas lost data is black
        grid = compute_tile_grid(frame.shape[:2], spec, roi)
        metrics, is_blank = np.full(len(METRIC_MARGINS), math.nan), not self.blank_parts
        for view in generate_inspected_views(frame, spec, grid, roi):
            metrics = np.fmax(metrics, compute_metrics(measure_moments(view), self.is_binary, grid.scale))
            is_blank = is_blank and is_blank_view(view)
            if not is_blank and all(value >= limit or not limit for value, limit in zip(metrics, self.min_metrics)):
                break
        degree = "too much so to show a part" if self is DEFAULT_QUALITY_LIMITS else "far beyond the model's data"
        for value, limit, failure, remedy in zip(metrics, self.min_metrics, METRIC_FAILURES, _METRIC_REMEDIES):
            if value < limit:
                raise InspectionError(f"{_describe_region(roi)} is {failure}, {degree}", remedy)
        if is_blank:
            raise InspectionError(f"{_describe_region(roi)} is blank: it has one color", "Check the camera's cable.")
        chroma, tint = measure_color(crop_tile(frame, roi) if roi else frame)
        if error := self.find_color_error(chroma, -tint if rgb else tint):
            raise error


def get_region_size(frame_hw: tuple[int, int], roi: Window | None) -> tuple[int, int]:
    """Return the (height, width) of `roi`, or else of the frame."""
    return (roi[3] - roi[1], roi[2] - roi[0]) if roi else frame_hw


def _describe_region(roi: Window | None) -> str:
    return "The region of interest" if roi else "The frame"


# For a bundle without data. The metrics come from the extreme pixels, so a single speck makes a frame acceptable.
DEFAULT_QUALITY_LIMITS = ImageQualityLimits(is_binary=True, min_metrics=(10, 10, 4, 0, 0))
