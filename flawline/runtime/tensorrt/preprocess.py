"""Preprocessing on the GPU: an engine that does what `core.letterbox.Letterbox` does, and samples its result."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

from flawline.core.letterbox import LetterboxTransform, get_pool_size
from flawline.runtime.tensorrt.compat import TensorRTApi
from flawline.runtime.tensorrt.layers import NetworkBuilder


class FrameLayout(NamedTuple):
    """Everything that a preprocessing engine is built for."""

    transform: LetterboxTransform
    channels: int  # 1 or 3
    rgb: bool
    input_hw: tuple[int, int]
    pad_value: int

    @property
    def frame_shape(self) -> tuple[int, ...]:
        return self.transform.source_hw if self.channels == 1 else (*self.transform.source_hw, 3)

    @property
    def is_resized(self) -> bool:
        return self.transform.source_hw != (self.transform.height, self.transform.width)

    @property
    def is_identity(self) -> bool:
        """Whether the frame is already the network's input."""
        return self.frame_shape == (*self.input_hw, 3) and not (self.rgb or self.is_resized)

    @property
    def max_sample_count(self) -> int:
        """Enough for any `QualityProbe`: its points, and eight samples of every second row and column."""
        return 4608 + 4 * sum(self.input_hw)

    def describe_frame(self) -> str:
        height, width = self.transform.source_hw
        return f"{width}x{height} {'gray' if self.channels == 1 else 'RGB' if self.rgb else 'BGR'}"


def build_preprocess_plan(library: TensorRTApi, layout: FrameLayout, target: str | None = None) -> bytes:
    """Build an engine from a uint8 `frame` and INT32 `sample_indices` to these outputs:

    - `images`: the network's uint8 input, unless the layout is the identity;
    - `samples`: its bytes at the flat `sample_indices`, for the image-quality check;
    - `first_sample`: the first of them as FP32, for the NaN sentinel.
    """
    network = NetworkBuilder(library)
    frame = network.add_input("frame", (1, *layout.transform.source_hw, layout.channels), "UINT8")
    sample_indices = network.add_input("sample_indices", (layout.max_sample_count,), "INT32")
    pixels = network.add_cast(frame, "FLOAT")
    if not layout.is_identity:
        pixels = _add_letterbox(network, pixels, layout)
        network.mark_output(network.add_cast(pixels, "UINT8"), "images", "UINT8")
    flat_pixels = network.add_reshape(pixels, (layout.input_hw[0] * layout.input_hw[1] * 3,))
    samples = network.add_gather(flat_pixels, sample_indices, axis=0)
    network.mark_output(network.add_cast(samples, "UINT8"), "samples", "UINT8")
    network.mark_output(network.add_slice(samples, slice(1)), "first_sample")
    return network.build_plan("preprocessing", target)


def _add_letterbox(network: NetworkBuilder, pixels: Any, layout: FrameLayout) -> Any:
    """From FP32 (1, h, w, channels) to whole-numbered FP32 BGR, with the memory layout of (H, W, 3)."""
    transform, pool_size = layout.transform, get_pool_size(layout.transform)
    if pool_size is None:
        raise ValueError(f"{layout.describe_frame()} frames are not divisible by the pooling size")
    if layout.is_resized:
        pixels = network.add_transpose(pixels, (0, 3, 1, 2))
        if pool_size != (1, 1):
            pixels = network.add_average_pool(pixels, pool_size)
        if tuple(pixels.shape)[2:] != (transform.height, transform.width):
            pixels = network.add_bilinear_resize(pixels, (transform.height, transform.width))
        pixels = network.add_transpose(pixels, (0, 2, 3, 1))
    if layout.rgb:
        pixels = network.add_gather(pixels, network.add_constant(np.array([2, 1, 0], np.int32)), axis=3)
    # The padding layer writes zeros, so `pad_value` is subtracted first. This also broadcasts gray to three channels.
    pad_values = network.add_constant(np.full((1, 1, 1, 3), layout.pad_value, np.float32))
    pixels = network.add_elementwise("SUB", pixels, pad_values)
    bottom = layout.input_hw[0] - transform.top - transform.height
    right = layout.input_hw[1] - transform.left - transform.width
    if transform.top or transform.left or bottom or right:
        pixels = network.add_reshape(pixels, (1, 1, transform.height, 3 * transform.width))
        pixels = network.add_zero_padding(pixels, (transform.top, 3 * transform.left), (bottom, 3 * right))
    return network.add_unary("FLOOR", network.add_elementwise("SUM", pixels, layout.pad_value + 0.5))
