"""Detection of damaged TIFF and WebP data that OpenCV decodes without an error. Each check decodes the file again."""

from __future__ import annotations

import io
import struct

import cv2
import numpy as np

_WEBP_PROBE_BYTES = 16


def has_tiff_decoding_error(data: bytes) -> bool:
    """OpenCV only logs libtiff's errors in a compressed strip, and returns the image. Pillow raises."""
    from PIL.Image import DecompressionBombError
    from PIL.TiffImagePlugin import TiffImageFile

    try:
        image = TiffImageFile(io.BytesIO(data))
    except (SyntaxError, OSError, ValueError, DecompressionBombError):  # Pillow does not read this layout or size
        return False
    try:
        if image.info.get("compression") != "raw":
            image.load()
    except DecompressionBombError:
        return False
    except (OSError, ValueError):
        return True
    return False


def has_unused_webp_data(data: bytes, image: np.ndarray) -> bool:
    """Whether `image` is independent of the last compressed bytes, as when damage desynchronizes the decoder."""
    offset, chunk_type = 12, b""
    while chunk_type not in (b"VP8 ", b"VP8L") and offset + 8 <= len(data):
        chunk_type, size = struct.unpack_from("<4sI", data, offset)
        chunk_end, offset = offset + 8 + size, offset + 8 + size + size % 2
    if not chunk_type.startswith(b"VP8") or size < 4 * _WEBP_PROBE_BYTES:
        return False
    probe = np.frombuffer(data, np.uint8).copy()
    probe[chunk_end - _WEBP_PROBE_BYTES : chunk_end] ^= 0xA5
    probe_image = cv2.imdecode(probe, cv2.IMREAD_UNCHANGED)  # has a fourth channel, and so differs, if there is alpha
    return probe_image is not None and np.array_equal(probe_image, image)
