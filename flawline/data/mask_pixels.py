"""Decoding of mask files, and conversion of their foreground regions to bounding boxes."""

from __future__ import annotations

import cv2
import numpy as np

from flawline.core.errors import InspectionError
from flawline.core.image_io import ImageFile
from flawline.data.annotations import Corners
from flawline.data.paths import JPEG_SUFFIXES, get_suffix

_MAX_CLASS_INDEX = 31  # a mask without a larger value holds class indices, in which every nonzero value counts
_MAX_BACKGROUND_NOISE = 15  # in a lossy mask, the value that a pixel must exceed
_RINGING_WINDOW = np.ones((33, 33), np.uint8)  # JPEG artifacts stay within the 16 x 16 block of the edge
_MIN_UNIFORM_FRACTION = 0.9


def decode_mask(path: str) -> np.ndarray:
    """(H, W) or (H, W, 3) pixels with a zero background: the alpha channel if any pixel is transparent.

    Raises ValueError for an unreadable file.
    """
    try:
        file = ImageFile.read(path)
        pixels = file.decode()
    except InspectionError as error:
        raise ValueError(f"it {error.cause}") from error
    if pixels.dtype.kind != "u" or get_suffix(path) in JPEG_SUFFIXES:
        return pixels
    stored = cv2.imdecode(np.frombuffer(file.data, np.uint8), cv2.IMREAD_UNCHANGED)
    if (
        stored is None
        or stored.ndim == 2
        or stored.shape[2] != 4
        or stored[..., 3].min() == np.iinfo(stored.dtype.name).max
    ):
        return pixels
    if file.header.orientation > 1:
        raise ValueError("it has both transparency and an EXIF rotation")
    alpha = stored[..., 3]
    return alpha if alpha.min() == 0 else pixels  # a translucent overlay has its background in the colors


def read_mask_intensity(path: str) -> np.ndarray:
    """(H, W) values with a zero background. Raises ValueError for an unreadable file."""
    pixels = decode_mask(path)
    return pixels if pixels.ndim == 2 else pixels.max(axis=2)


def find_region_bounds(intensity: np.ndarray) -> list[Corners]:
    """The bounding box of each 8-connected foreground region, without JPEG artifacts and antialiased borders."""
    if intensity.dtype != np.uint8 or intensity.max() <= _MAX_CLASS_INDEX:
        return get_component_bounds(intensity > 0)
    local_max = cv2.dilate(intensity, _RINGING_WINDOW)
    foreground = (intensity > local_max // 2) & (intensity > _MAX_BACKGROUND_NOISE)
    if _has_uniform_regions(intensity, (intensity > 0) & ~foreground):
        return get_component_bounds(intensity > 0)
    # Hysteresis: weaker pixels connect the parts of a thin line, but do not extend its box.
    connected = (intensity > local_max // 4) & (intensity > _MAX_BACKGROUND_NOISE)
    _, component_ids, statistics, _ = cv2.connectedComponentsWithStats(connected.astype(np.uint8))
    component_ids *= foreground
    bounds: list[Corners] = []
    for component_id, (left, top, width, height, _) in enumerate(statistics[1:].tolist(), 1):
        window = component_ids[top : top + height, left : left + width] == component_id
        x, y, width, height = cv2.boundingRect(window.astype(np.uint8))
        if width:
            bounds.append((left + x, top + y, left + x + width, top + y + height))
    return bounds


def get_component_bounds(foreground: np.ndarray) -> list[Corners]:
    """The bounding box of each 8-connected region of a boolean image."""
    statistics = cv2.connectedComponentsWithStats(foreground.astype(np.uint8))[2][1:].tolist()
    return [(x, y, x + width, y + height) for x, y, width, height, _ in statistics]


def _has_uniform_regions(intensity: np.ndarray, selected: np.ndarray) -> bool:
    """Whether the `selected` pixels form regions of one value each, as a dark class does and artifacts do not."""
    pair_count = equal_count = 0
    for values, mask in ((intensity, selected), (intensity.T, selected.T)):
        pairs = mask[1:] & mask[:-1]
        pair_count += int(np.count_nonzero(pairs))
        equal_count += int(np.count_nonzero(pairs & (values[1:] == values[:-1])))
    return bool(equal_count >= _MIN_UNIFORM_FRACTION * max(pair_count, np.count_nonzero(selected) / 2))
