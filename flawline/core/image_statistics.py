"""The image statistics that the image-quality check compares with a dataset's."""

from __future__ import annotations

import math
from typing import Iterator, NamedTuple, Sequence

import cv2
import numpy as np

from flawline.core.image_io import convert_to_frame
from flawline.core.input_spec import InputSpec, find_size_outliers
from flawline.core.outliers import find_low_outliers, get_max_outlier_count
from flawline.core.tiling import TileGrid, Window, compute_tile_grid, crop_tile, get_inspected_region, render_tile

LAGS = (2, 4, 8)  # network pixels between the pixel pairs that are compared
MIN_COLOR_CHROMA = 0.5  # RMS difference between channels, in gray levels, below which an image is gray
_MIN_LAG_PER_SCALE = 1.6  # upscaling by a factor correlates even white noise at lags below this multiple of it
_MIN_COARSE_CONTRAST = 1.0  # RMS gray levels at the longest lag, below which there is no edge to measure
_MIN_BINARY_VARIANCE = 64  # below it, a binary image is a few specks, which have no autocorrelation either
_MIN_STRIPE_DIFFERENCE = 64  # squared gray levels; weaker stripes are a sensor's fixed-pattern noise
_QUANTIZATION_DETAIL = 0.36  # gray levels of detail that rounding to 8 bits adds to a smooth gradient
_MID_TONE_RANGE = (41, 214)
_MAX_MID_TONE_FRACTION = 0.02  # in a binary image
_MAX_BLANK_RANGE = 1  # gray levels between the extremes of each channel
BLACK_LEVEL, WHITE_LEVEL = 8, 247
_MIN_OUTLIER_LINE_FRACTION = 0.2
_LINE_OUTLIER_FACTOR = 3
MISALIGNED_DESCRIPTION = "aligned unlike the others: its values are in other bits of the 16"


class QualityMetrics(NamedTuple):
    """Each has a lower limit. NaN means that the image has too little content to measure it."""

    brightness: float  # the mean; for binary data, the maximum
    headroom: float  # 255 minus the mean; for binary data, minus the minimum
    detail: float  # RMS deviation of a pixel from the mean of two neighbors; for binary data, the range
    horizontal_sharpness: float  # that deviation relative to the contrast at the longest lag
    vertical_sharpness: float
    autocorrelation: float  # the largest magnitude over `LAGS` and both axes; 0 for white noise
    smoothness: float  # the reciprocal of `detail`; NaN for binary data
    lag_ratio: float  # the squared difference at lag 2 over that at lag 1; near 0 if every other line differs


# A frame is refused when a metric is this many times below the data's minimum.
METRIC_MARGINS = QualityMetrics(4, 4, 3, 3, 3, 3, 3, 3)
METRIC_FAILURES = (
    "dark",
    "saturated",
    "blurred or blank",
    "blurred horizontally",
    "blurred vertically",
    "only noise",
    "noisy",
    "striped on every other row or column",
)


class RepeatedLines(NamedTuple):
    """Rows or columns without image content, as after packet loss. Counts, or fractions of the frame's side."""

    black: float  # the total of the lines that are below `BLACK_LEVEL` throughout
    white: float  # above `WHITE_LEVEL` throughout
    gray: float  # of any other constant level
    copied: float  # the longest run of identical lines that are not constant


class ImageStatistics(NamedTuple):
    """Of one image of a dataset."""

    size_hw: tuple[int, int]
    is_blank: bool
    is_binary: bool
    metrics: QualityMetrics
    binary_metrics: QualityMetrics
    repeated_lines: tuple[float, ...]  # fractions: the `RepeatedLines` of the rows, and then of the columns
    chroma: float
    tint: float  # mean blue minus mean red
    value_bits: int  # the bitwise OR of all the values of a uint16 image; 0 for uint8


class PixelMoments(NamedTuple):
    mean: float
    variance: float
    value_range: tuple[float, float]
    # For each axis, the mean squared difference at each of `LAGS`, between the pixels at the first two, and at lag 1.
    squared_differences: Sequence[Sequence[float]]


def compute_metrics(moments: PixelMoments, is_binary: bool, scale: float) -> QualityMetrics:
    """`scale` is network pixels per frame pixel."""
    darkest, brightest = moments.value_range if is_binary else (moments.mean, moments.mean)
    min_variance = _MIN_BINARY_VARIANCE if is_binary else _MIN_COARSE_CONTRAST
    fine_contrast, sharpness, correlations, lag_ratios = 0.0, [], [], []
    for short, medium, long, between, adjacent in moments.squared_differences:
        # By Apollonius's theorem, the middle pixel's deviation from the mean of the other two.
        fine, coarse = math.sqrt(max((short + between) / 2 - medium / 4, 0)), math.sqrt(max(long, 0))
        fine_contrast = max(fine_contrast, fine)
        sharpness.append(fine / coarse if coarse >= _MIN_COARSE_CONTRAST else math.nan)
        if adjacent >= _MIN_STRIPE_DIFFERENCE:
            lag_ratios.append(short / adjacent)
        for lag, difference in zip(LAGS, (short, medium, long)):
            if lag >= _MIN_LAG_PER_SCALE * scale and moments.variance >= min_variance:
                correlations.append(abs(1 - difference / (2 * moments.variance)))
    if not sharpness:
        return QualityMetrics(brightest, 255 - darkest, *[math.nan] * 6)
    detail = math.sqrt(max(fine_contrast**2 - _QUANTIZATION_DETAIL**2, 0))
    return QualityMetrics(
        brightest,
        255 - darkest,
        brightest - darkest if is_binary else detail,
        sharpness[0],
        sharpness[1],
        max(correlations, default=math.nan),
        math.nan if is_binary else 1 / max(detail, 1),
        min([*lag_ratios, 1.0]),  # white noise has 1, and any other natural image more
    )


def measure_moments(view: np.ndarray) -> PixelMoments:
    """Measure every pixel of an (H, W, 3) uint8 image."""
    means, deviations = cv2.meanStdDev(view)
    rows = view.reshape(len(view), -1)
    squared_differences = []
    if min(view.shape[:2]) > LAGS[-1] + 1:
        height, width = len(view) - LAGS[-1], view.shape[1] - LAGS[-1]
        for origin, adjacent, *shifted in (
            [rows[:, 3 * lag : 3 * (width + lag)] for lag in (0, 1, *LAGS)],
            [rows[lag : height + lag] for lag in (0, 1, *LAGS)],
        ):
            pairs = [*((origin, other) for other in shifted), (shifted[0], shifted[1]), (origin, adjacent)]
            squared_differences.append([cv2.norm(*pair, cv2.NORM_L2SQR) / origin.size for pair in pairs])
    variance = float(np.square(deviations).mean())
    return PixelMoments(float(means.mean()), variance, cv2.minMaxLoc(rows)[:2], squared_differences)


def generate_inspected_views(
    frame: np.ndarray, spec: InputSpec, grid: TileGrid, roi: Window | None
) -> Iterator[np.ndarray]:
    """Yield each tile's network input, without the padding and the pixels outside `roi`."""
    for window in grid.windows:
        yield crop_tile(render_tile(frame, spec, grid, window), get_inspected_region(window, grid.transform, roi))


def is_blank_view(view: np.ndarray) -> bool:
    first_pixel = view[0, 0].astype(int)
    if np.abs(view[::16, ::16] - first_pixel).max() > _MAX_BLANK_RANGE:
        return False
    return all(np.ptp(view[..., channel]) <= _MAX_BLANK_RANGE for channel in range(3))


def is_binary_image(frame: np.ndarray) -> bool:
    """Whether the image is black and white, as a binarized scan is."""
    rows = frame[::4].reshape(-1, frame[0].size)
    return cv2.countNonZero(cv2.inRange(rows, *_MID_TONE_RANGE)) < _MAX_MID_TONE_FRACTION * rows.size


def count_repeated_lines(image: np.ndarray, roi: Window | None = None) -> tuple[RepeatedLines, RepeatedLines]:
    """Count the rows, and then the columns, that cross `roi`. Of a color image, only the green channel is read."""
    left, top, right, bottom = roi or (0, 0, image.shape[1], image.shape[0])
    plane = np.ascontiguousarray(image if image.ndim == 2 else image[..., 1])
    return _count_repeated_rows(plane[top:bottom]), _count_repeated_rows(cv2.transpose(plane[:, left:right]))


def _count_repeated_rows(plane: np.ndarray) -> RepeatedLines:
    minima, maxima = plane.min(axis=1), plane.max(axis=1)
    is_black, is_white = maxima < BLACK_LEVEL, minima > WHITE_LEVEL
    is_constant = is_black | is_white | (minima == maxima)
    black_count, white_count, constant_count = (int(mask.sum()) for mask in (is_black, is_white, is_constant))
    is_copy = (plane[1:] == plane[:-1]).all(axis=1) & ~is_constant[1:]
    longest_run = max(map(len, is_copy.tobytes().split(b"\0")))
    return RepeatedLines(
        black_count, white_count, constant_count - black_count - white_count, longest_run and longest_run + 1
    )


def measure_color(image: np.ndarray) -> tuple[float, float]:
    """Return the chroma and the tint of a gray or BGR image."""
    if image.ndim == 2:
        return 0.0, 0.0
    blue, green, red = cv2.split(np.ascontiguousarray(image[::2]))
    squared_sum = sum(cv2.norm(*pair, cv2.NORM_L2SQR) for pair in ((blue, green), (green, red), (red, blue)))
    return math.sqrt(squared_sum / (3 * blue.size)), cv2.mean(blue)[0] - cv2.mean(red)[0]


def get_value_bits(pixels: np.ndarray) -> int:
    return int(np.bitwise_or.reduce(pixels, axis=None)) if pixels.dtype == np.uint16 else 0


def count_padding_bits(value_bits: int) -> int:
    """Return the number of low bits that are zero in every value: 4 for 12 bits in the high bits of 16."""
    return max((value_bits & -value_bits).bit_length() - 1, 0)


def find_misaligned_images(value_bits: Sequence[int]) -> list[int]:
    """Return the indices of the uint16 images whose values are shifted against the median image's."""
    deep_bits = {index: bits for index, bits in enumerate(value_bits) if bits}
    if not deep_bits:
        return []
    median_length = sorted(map(int.bit_length, deep_bits.values()))[len(deep_bits) // 2]
    median_padding = sorted(map(count_padding_bits, deep_bits.values()))[len(deep_bits) // 2]
    return [
        index
        for index, bits in deep_bits.items()
        if count_padding_bits(bits) != median_padding and abs(bits.bit_length() - median_length) >= 2
    ]


def measure_image(pixels: np.ndarray, spec: InputSpec, roi: Window | None = None) -> ImageStatistics:
    """Measure an image at its own bit depth. A tiled image gets the best value of each metric among its tiles."""
    frame = convert_to_frame(pixels, spec.bit_depth)
    height, width = frame.shape[:2]
    grid = compute_tile_grid((height, width), spec, roi)
    is_blank, moments = True, []
    for view in generate_inspected_views(frame, spec, grid, roi):
        is_blank = is_blank and is_blank_view(view)
        moments.append(measure_moments(view))
    metrics, binary_metrics = (
        QualityMetrics(*np.fmax.reduce([compute_metrics(tile, is_binary, grid.scale) for tile in moments]).tolist())
        for is_binary in (False, True)
    )
    rows, columns = count_repeated_lines(frame, roi)
    lines = (*(count / height for count in rows), *(count / width for count in columns))
    return ImageStatistics(
        (height, width),
        is_blank,
        is_binary_image(frame),
        metrics,
        binary_metrics,
        lines,
        *measure_color(crop_tile(frame, roi) if roi else frame),
        get_value_bits(pixels),
    )


def is_binary_dataset(statistics: Sequence[ImageStatistics]) -> bool:
    non_binary_count = sum(not image.is_binary for image in statistics)
    return non_binary_count <= min(get_max_outlier_count(len(statistics)), len(statistics) // 20)


def find_quality_outliers(statistics: Sequence[ImageStatistics]) -> dict[int, str]:
    """Return the few images that the limits from all the others refuse, by index, each with a description."""
    max_count, is_binary = get_max_outlier_count(len(statistics)), is_binary_dataset(statistics)
    outliers: dict[int, str] = {}

    def add_minority(description: str, flags: Sequence[bool]) -> None:
        if sum(flags) <= max_count:
            outliers.update({index: description for index, flag in enumerate(flags) if flag})

    chroma = [image.chroma for image in statistics]
    add_minority("gray, where the others are color", [value < MIN_COLOR_CHROMA for value in chroma])
    for column in zip(*(image.repeated_lines for image in statistics)):
        reciprocals = [1 / max(fraction, _MIN_OUTLIER_LINE_FRACTION / _LINE_OUTLIER_FACTOR) for fraction in column]
        indices = find_low_outliers(reciprocals, _LINE_OUTLIER_FACTOR)
        outliers.update(dict.fromkeys(indices, "incomplete: many rows or columns are constant or repeated"))
    columns = zip(*(image.binary_metrics if is_binary else image.metrics for image in statistics))
    for column, margin, failure in reversed(list(zip(columns, METRIC_MARGINS, METRIC_FAILURES))):
        outliers.update(dict.fromkeys(find_low_outliers(column, margin), f"{failure}, far beyond the others"))
    add_minority("blank", [image.is_blank for image in statistics])
    misaligned_indices = find_misaligned_images([image.value_bits for image in statistics])
    outliers.update(dict.fromkeys(misaligned_indices, MISALIGNED_DESCRIPTION))
    return outliers


def find_outliers(statistics: Sequence[ImageStatistics]) -> dict[int, str]:
    """Return the images that set no limit of the input contract or of the image-quality check, with descriptions."""
    size_outliers = find_size_outliers([image.size_hw for image in statistics])
    return {**dict.fromkeys(size_outliers, "of a size far from the others'"), **find_quality_outliers(statistics)}
