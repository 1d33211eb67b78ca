"""The run-length encoding of Label Studio's brush masks."""

from __future__ import annotations

import numpy as np

from flawline.core.image_io import MAX_PIXELS

_CHANNEL_COUNT = 4  # RGBA


def decode_brush_mask(encoded: list[int], width: int, height: int) -> np.ndarray:
    """The (height, width) boolean mask. Raises ValueError if `encoded` is malformed or has another size.

    The header has the value count (32 bits), the value width (5) and four run-length widths (4 each). Each run has a
    repeat flag, the index of its length's width (2 bits), its length, and then one value or that many values.
    """
    bits = (np.unpackbits(np.frombuffer(bytes(encoded), np.uint8)) + ord("0")).tobytes()
    offset = 0

    def read_integer(bit_count: int) -> int:
        nonlocal offset
        offset += bit_count
        if offset > len(bits):
            raise ValueError("a brush mask is truncated")
        return int(bits[offset - bit_count : offset], 2)

    value_count, value_bits = read_integer(32), read_integer(5) + 1
    length_bits = [read_integer(4) + 1 for _ in range(4)]
    if value_count != width * height * _CHANNEL_COUNT or not 0 < width * height <= MAX_PIXELS:
        raise ValueError(f"a brush mask has {value_count} values, which does not match {width} x {height} pixels")
    mask = np.zeros(width * height, bool)
    index = 0
    while index < value_count:
        is_repeated = read_integer(1)
        end = index + read_integer(length_bits[read_integer(2)]) + 1
        while index < end:
            next_index = end if is_repeated else index + 1
            if read_integer(value_bits):  # this slice selects the pixels whose alpha value is in [index, next_index)
                mask[index // _CHANNEL_COUNT : next_index // _CHANNEL_COUNT] = True
            index = next_index
    return mask.reshape(height, width)
