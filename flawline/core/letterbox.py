"""Resizing and padding a frame to the network's input, and mapping boxes between the two."""

from __future__ import annotations

import math
from functools import lru_cache
from typing import NamedTuple

import cv2
import numpy as np

from flawline.core.detections import Detections
from flawline.core.errors import FlawlineError
from flawline.core.input_contract import get_aspect_range
from flawline.core.input_spec import InputSpec

# A bilinear resize by a factor f gives some source row a weight of only 2 - f. Up to 1.7, that is at least half of the
# 1 / f that an exact mean gives it.
_MAX_BILINEAR_FACTOR = 1.7


def get_stretched_size(frame_hw: tuple[int, int], spec: InputSpec) -> tuple[float, float]:
    """Return `frame_hw`, with the width changed to the data's nearest aspect ratio if the spec has `stretch`."""
    if not spec.framing.stretch:
        return frame_hw
    height, width = frame_hw
    data_height, data_width = spec.framing.typical_hw or spec.size_hw
    min_aspect, max_aspect = get_aspect_range(spec.framing) or (data_width / data_height,) * 2
    return height, min(max(width, height * min_aspect), height * max_aspect)


def compute_fit_scale(source_hw: tuple[float, float], size_hw: tuple[int, int]) -> float:
    return min(size_hw[0] / source_hw[0], size_hw[1] / source_hw[1])


class LetterboxTransform(NamedTuple):
    """The rectangle of the network's input that a frame of `source_hw` is resized to."""

    source_hw: tuple[int, int]
    left: int
    top: int
    width: int
    height: int
    average: bool = True  # False: bilinear at any factor, as in format 1

    @classmethod
    def fit(
        cls, source_hw: tuple[float, float], size_hw: tuple[int, int], max_scale: float = math.inf
    ) -> LetterboxTransform:
        """Scale to fit `size_hw`, by at most `max_scale`, and center."""
        scale = min(compute_fit_scale(source_hw, size_hw), max_scale)
        height, width = (max(1, round(side * scale)) for side in source_hw)
        left, top = (size_hw[1] - width) // 2, (size_hw[0] - height) // 2
        return cls((round(source_hw[0]), round(source_hw[1])), left, top, width, height)

    @classmethod
    def from_spec(cls, frame_hw: tuple[int, int], spec: InputSpec) -> LetterboxTransform:
        """Return the transform of a frame that is resized whole."""
        transform = cls.fit(get_stretched_size(frame_hw, spec), spec.size_hw)
        return transform._replace(source_hw=frame_hw, average=not spec.framing.is_format_1)

    def crop_content(self, network_input: np.ndarray) -> np.ndarray:
        """Return the view of `network_input` without its padding."""
        return network_input[self.top : self.top + self.height, self.left : self.left + self.width]

    def to_network(self, boxes: np.ndarray) -> np.ndarray:
        """Map (N, 4) xyxy boxes from frame pixels to network pixels."""
        scale, offset, _ = _get_coordinate_mapping(self)
        return boxes * scale + offset

    def to_source(self, detections: Detections) -> Detections:
        """Map detections from network pixels to frame pixels, clipped to the frame."""
        if not len(detections):
            return detections
        scale, offset, maximum = _get_coordinate_mapping(self)
        is_identity = (self.left, self.top, (self.height, self.width)) == (0, 0, self.source_hw)
        boxes = np.minimum(
            np.maximum(detections.boxes if is_identity else (detections.boxes - offset) / scale, 0), maximum
        )
        return Detections(boxes, detections.scores, detections.class_ids)


@lru_cache(maxsize=64)
def _get_coordinate_mapping(transform: LetterboxTransform) -> tuple[np.ndarray, ...]:
    """Return the scale, the offset and the maximum in frame pixels of each xyxy coordinate."""
    height, width = transform.source_hw
    pairs = (transform.width / width, transform.height / height), (transform.left, transform.top), (width, height)
    return tuple(np.array(pair * 2, np.float32) for pair in pairs)


class Letterbox:
    """Resizes frames directly into one (H, W, 3) uint8 buffer. Padding is rewritten only when the transform changes."""

    def __init__(self, spec: InputSpec, buffer: np.ndarray) -> None:
        if buffer.shape != (*spec.size_hw, 3):  # OpenCV would allocate another buffer, and the network see only padding
            raise FlawlineError(
                f"The manifest's input size is {spec.size_hw}, but the graph takes {buffer.shape[:2]}",
                "Export the bundle again.",
            )
        self._spec = spec
        self.buffer = self._content = buffer
        self._transform: LetterboxTransform | None = None

    def draw_frame(
        self, frame: np.ndarray, rgb: bool = False, transform: LetterboxTransform | None = None
    ) -> LetterboxTransform:
        """`frame` is uint8: (H, W) gray, or (H, W, 3) BGR unless `rgb`. By default it is resized whole."""
        transform = transform or LetterboxTransform.from_spec(frame.shape[:2], self._spec)
        if transform != self._transform:
            self.buffer.fill(self._spec.pad_value)
            self._transform, self._content = transform, transform.crop_content(self.buffer)
        conversion = cv2.COLOR_GRAY2BGR if frame.ndim == 2 else cv2.COLOR_RGB2BGR if rgb else None
        if transform.source_hw != (transform.height, transform.width):
            frame = _resize_frame(frame, transform, self._content if conversion is None else None)
        elif conversion is None:
            self._content[...] = frame
        if conversion is not None:
            cv2.cvtColor(frame, conversion, dst=self._content)
        return transform


@lru_cache(maxsize=64)
def get_pool_size(transform: LetterboxTransform) -> tuple[int, int] | None:
    """Return the (height, width) of the mean pooling that precedes the bilinear resize: powers of two.

    None if the frame's sides are not multiples of them. It is then resized with `cv2.INTER_AREA`, which is slower.
    """
    if not transform.average:
        return 1, 1
    pool_height, pool_width = (
        2 ** max(0, math.ceil(math.log2(source_side / side / _MAX_BILINEAR_FACTOR)))
        for source_side, side in zip(transform.source_hw, (transform.height, transform.width))
    )
    is_divisible = transform.source_hw[0] % pool_height == transform.source_hw[1] % pool_width == 0
    return (pool_height, pool_width) if is_divisible else None


def _resize_frame(frame: np.ndarray, transform: LetterboxTransform, destination: np.ndarray | None) -> np.ndarray:
    """Resize so that every source pixel contributes, unless `transform.average` is false."""
    size, pool_size = (transform.width, transform.height), get_pool_size(transform)
    if pool_size is None:
        if transform.width > frame.shape[1] or transform.height > frame.shape[0]:  # INTER_AREA would not average
            reduced_size = min(transform.width, frame.shape[1]), min(transform.height, frame.shape[0])
            return cv2.resize(cv2.resize(frame, reduced_size, interpolation=cv2.INTER_AREA), size, dst=destination)
        return cv2.resize(frame, size, dst=destination, interpolation=cv2.INTER_AREA)
    pooled_hw = frame.shape[0] // pool_size[0], frame.shape[1] // pool_size[1]
    while frame.shape[:2] != pooled_hw:  # a bilinear resize by exactly 2 is a mean, which OpenCV vectorizes
        height, width = (max(side // 2, pooled_side) for side, pooled_side in zip(frame.shape, pooled_hw))
        if (width, height) == size:
            break
        frame = cv2.resize(frame, (width, height))
    return cv2.resize(frame, size, dst=destination)


def letterbox(frame: np.ndarray, spec: InputSpec) -> tuple[np.ndarray, LetterboxTransform]:
    """Return a whole BGR or gray uint8 frame as a new (H, W, 3) network input, and its transform."""
    buffer = np.empty((*spec.size_hw, 3), np.uint8)
    return buffer, Letterbox(spec, buffer).draw_frame(frame)
