"""Detection of damaged JPEG data. libjpeg decodes such data with a warning that neither OpenCV nor Pillow passes on."""

from __future__ import annotations

import io
import re

import cv2
import numpy as np

END_MARKER = b"\xff\xd9"
_MARKER = re.compile(rb"\xff[^\x00\xff]")
_MARKERS_BETWEEN_SCANS = frozenset({0xC4, 0xCC, *range(0xDA, 0xDE), *range(0xE0, 0xF0), 0xFE})
_ZERO_RUN = bytes(64)
_FILL_VALUE = 128  # of the blocks for which libjpeg has no data
_PROBE = bytes(range(0xA5, 0, -7))  # arbitrary compressed data without a marker
_RESTART_PROBE = _PROBE + b"".join(bytes([0xFF, 0xD0 + number]) + _PROBE for number in range(8))


def find_jpeg_end(data: bytes, scan_offset: int) -> int | None:
    """Return the offset of the end marker, `len(data)` if it is missing, or None if the compressed data is damaged."""
    offset, restart_count, end = scan_offset, 0, len(data)
    zero_run_end = None  # of the last segment of compressed data that contains _ZERO_RUN
    while marker := _MARKER.search(data, offset):
        if data.find(_ZERO_RUN, offset, marker.start()) >= 0:
            zero_run_end = marker.start()
        offset = marker.end()
        code = data[offset - 1]
        if code == 0xD0 + restart_count % 8:
            restart_count += 1
        elif code in _MARKERS_BETWEEN_SCANS:
            offset, restart_count = offset + int.from_bytes(data[offset : offset + 2], "big"), 0
        elif code == END_MARKER[1]:
            end = marker.start()
            break
        else:
            return None
    unpadded_end = len(data.rstrip(b"\0")) if end == len(data) else end
    if end == len(data) and (data.find(_ZERO_RUN, offset, unpadded_end) >= 0 or is_truncated(data, unpadded_end)):
        return None
    return end if zero_run_end is None or _is_valid_zero_run(data, scan_offset, zero_run_end) else None


def has_filled_corner(image: np.ndarray) -> bool:
    """Whether a corner has libjpeg's fill value, as it does when the end marker comes too early."""
    corners = [(slice(None, 4), 0), (slice(None, 4), -1), (slice(-4, None), 0), (slice(-4, None), -1)]
    return not all(image[corner].tobytes().strip(bytes([_FILL_VALUE])) for corner in corners)


def is_truncated(data: bytes, end: int) -> bool:
    """Whether the decoder needs data beyond `end`: a complete image does not change when more is appended."""
    complete = data[:end].rstrip(b"\xff")
    pixels = _decode_silently(complete + END_MARKER)
    return pixels is None or pixels != _decode_silently(complete + _RESTART_PROBE + END_MARKER)


def _is_valid_zero_run(data: bytes, scan_offset: int, segment_end: int) -> bool:
    """Whether zero bytes, as a lost disk sector leaves them, can be the encoding of a uniform area.

    In a baseline JPEG they can only if the all-zero AC code means "end of block", as with optimized Huffman tables.
    The segment must then hold exactly its blocks: the image depends on its last bytes, and on none after them.
    """
    is_progressive = re.search(rb"\xff\xc2\x00[\x0b\x11\x14]\x08", data[:scan_offset])
    luma_ac_tables = re.findall(rb"\xff\xc4..\x10.{16}(.)", data[:scan_offset], re.DOTALL)  # a thumbnail's come first
    if not is_progressive and luma_ac_tables and luma_ac_tables[-1] != b"\0":
        return False
    head, tail = data[:segment_end], data[segment_end:] + END_MARKER
    pixels = _decode_silently(head + tail)
    if pixels is None or pixels != _decode_silently(head + _PROBE + tail):
        return False
    # A uniform area at the end has tables with so few codes that the probe may decode to the same pixels.
    ends_uniform = _ZERO_RUN[:8] in head[-len(_PROBE) :]
    return ends_uniform or pixels != _decode_silently(head[: -len(_PROBE)].rstrip(b"\xff") + _PROBE + tail)


def _decode_silently(data: bytes) -> bytes | None:
    """Decode with Pillow, which unlike OpenCV does not print libjpeg's warnings about the probes."""
    from PIL.Image import DecompressionBombError
    from PIL.JpegImagePlugin import JpegImageFile

    try:
        return JpegImageFile(io.BytesIO(data)).tobytes()
    except DecompressionBombError:
        image = cv2.imdecode(np.frombuffer(data, np.uint8), cv2.IMREAD_UNCHANGED)
        return None if image is None else image.tobytes()
    except (OSError, SyntaxError, ValueError):
        return None
