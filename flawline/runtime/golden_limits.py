"""Image-quality limits that a bundle does not store, derived from its golden images when a frame first needs them."""

from __future__ import annotations

import math

import numpy as np
from msgspec.structs import replace

from flawline.bundle.bundle import Bundle
from flawline.core.errors import FlawlineError
from flawline.core.image_quality import DEFAULT_QUALITY_LIMITS, ImageQualityLimits
from flawline.core.image_statistics import ImageStatistics, RepeatedLines, measure_image
from flawline.core.input_spec import Framing
from flawline.core.tiling import TileGrid, Window, crop_tile, get_inspected_region
from flawline.parity.golden import GoldenSet

# The golden images are a small sample of the data, so the limits from them are wider than those that `export` stores.
_SAMPLE_MARGIN = 2
_MIN_LINE_FRACTIONS = RepeatedLines(0.25, 0.25, 0.25, 0.25) * 2
_MIN_BINARY_LINE_FRACTIONS = RepeatedLines(black=0.7, white=math.inf, gray=0.25, copied=math.inf) * 2
_MAX_AUTOCORRELATION_LIMIT = 0.05


def get_initial_limits(bundle: Bundle) -> ImageQualityLimits:
    """Return the stored limits. What format 1 lacks gets the strictest values that `derive_limits` can return."""
    limits = bundle.manifest.capture or DEFAULT_QUALITY_LIMITS
    if not _is_incomplete(bundle):
        return limits
    return replace(
        limits,
        min_metrics=(*limits.min_metrics, _MAX_AUTOCORRELATION_LIMIT),
        max_repeated_lines=_MIN_BINARY_LINE_FRACTIONS if limits.is_binary else _MIN_LINE_FRACTIONS,
        is_color=True,
    )


def derive_limits(bundle: Bundle, grid: TileGrid, roi: Window | None) -> ImageQualityLimits:
    """Return the initial limits, widened to the golden images: whole for format 1, and within `roi` if there is one.

    A region may be darker or smoother than any whole image, as one inside a plain surface is.
    """
    limits = get_initial_limits(bundle)
    has_region = roi is not None and len(grid.windows) == 1 and not bundle.manifest.input.framing.tiled
    if not (_is_incomplete(bundle) or has_region) or limits is DEFAULT_QUALITY_LIMITS:
        return limits
    try:
        golden = GoldenSet.load(bundle)
        images = [golden.read_image(index) for index in range(len(golden))]
    except FlawlineError:  # the bundle was replaced or removed after it was opened: keep the stricter limits
        return limits
    if images and _is_incomplete(bundle):
        pad_value = bundle.manifest.input.pad_value
        statistics = [_measure_golden_image(bundle, crop_padding(image, pad_value)) for image in images]
        widened = _widen_limits(limits, statistics, _SAMPLE_MARGIN)
        limits = replace(widened, min_metrics=(*limits.min_metrics[:-1], widened.min_metrics[-1]))
    if images and has_region and grid.windows[0][:2] == (0, 0) and not bundle.manifest.input.framing.tile:
        region = get_inspected_region(grid.windows[0], grid.transform, roi)
        widened = _widen_limits(limits, [_measure_golden_image(bundle, image, region) for image in images], 1)
        limits = replace(widened, max_repeated_lines=limits.max_repeated_lines)  # lines span the whole frame
    return limits


def crop_padding(image: np.ndarray, pad_value: int) -> np.ndarray:
    """Return a letterboxed (H, W, 3) image without its padding."""
    is_content = (image != pad_value).any(axis=2)
    rows, columns = np.flatnonzero(is_content.any(axis=1)), np.flatnonzero(is_content.any(axis=0))
    return crop_tile(image, (columns[0], rows[0], columns[-1] + 1, rows[-1] + 1)) if len(rows) else image


def _is_incomplete(bundle: Bundle) -> bool:
    return bundle.manifest.capture is not None and bundle.manifest.capture.max_repeated_lines is None


def _measure_golden_image(bundle: Bundle, image: np.ndarray, region: Window | None = None) -> ImageStatistics:
    """A golden image is already at the network's scale, so it is measured as one native-resolution tile."""
    return measure_image(image, replace(bundle.manifest.input, bit_depth=8, framing=Framing(tiled=True)), region)


def _widen_limits(limits: ImageQualityLimits, statistics: list[ImageStatistics], margin: float) -> ImageQualityLimits:
    other = ImageQualityLimits.from_statistics([image._replace(is_binary=limits.is_binary) for image in statistics])
    return replace(
        limits,
        min_metrics=tuple(min(first, second / margin) for first, second in zip(limits.min_metrics, other.min_metrics)),
        blank_parts=limits.blank_parts or other.blank_parts,
        max_repeated_lines=tuple(map(max, limits.max_repeated_lines or (), other.max_repeated_lines or ())),
        is_color=limits.is_color if limits.is_color == other.is_color or not limits.is_color else None,
        tint_sign=limits.tint_sign * all(image.tint * limits.tint_sign > 0 for image in statistics),
    )
