"""An image file's size and layout, read by Pillow without decoding the pixels.

Each format's plugin is called directly and imported on first use. `PIL.Image.open` would import every plugin and apply
Pillow's process-wide pixel limit, which is lower than `image_io.MAX_PIXELS`.
"""

from __future__ import annotations

import io
import re
import struct
from contextlib import suppress
from functools import lru_cache
from typing import TYPE_CHECKING, Any, BinaryIO, Literal, NamedTuple

from flawline.core.errors import InspectionError

if TYPE_CHECKING:
    from PIL.ImageFile import ImageFile as PillowImageFile

# Pillow reports malformed input with any of these.
_PARSE_ERRORS = (SyntaxError, OSError, EOFError, ValueError, LookupError, TypeError, OverflowError, struct.error)
# TIFF tags, which EXIF shares.
_SUBFILE_TYPE, _WIDTH, _HEIGHT, _BITS_PER_SAMPLE, _ORIENTATION = 254, 256, 257, 258, 274
_SAMPLES_PER_PIXEL, _PLANAR_CONFIGURATION, _EXTRA_SAMPLES = 277, 284, 338
_PREVIEW_OR_MASK = 0b101  # bits of _SUBFILE_TYPE
_PREMULTIPLIED_ALPHA, _STRAIGHT_ALPHA = 1, 2
_MAX_TIFF_PREVIEWS = 32
_MAX_CACHED_HEADER_BYTES = 1024
_MAX_JPEG_TABLE_BYTES = 1 << 20  # between the frame header and the first scan


class ImageHeader(NamedTuple):
    width: int  # after applying the orientation
    height: int
    format: Literal["jpeg", "png", "bmp", "tiff", "webp"]
    orientation: int = 1  # the EXIF orientation that must still be applied to the decoded pixels
    jpeg_scan: int = 0  # the offset of a JPEG's first scan header; 0 in other formats
    straight_alpha: bool = False  # TIFF only


def read_header(file: BinaryIO) -> ImageHeader | None:
    """Return None unless `file` has a valid JPEG, PNG, BMP, TIFF or WebP header.

    Raises InspectionError, without a path, for a valid file that OpenCV would decode only in part.
    """
    file.seek(0)
    signature = file.read(16)
    file.seek(0)
    with suppress(*_PARSE_ERRORS):
        if signature.startswith(b"\xff\xd8"):
            return _read_jpeg_header(file)
        if signature.startswith(b"\x89PNG"):
            from PIL.PngImagePlugin import PngImageFile

            image = _require_single_frame(PngImageFile(file))
            orientation = _read_orientation(image)
            return ImageHeader(*_orient_size(image.size, orientation), "png", orientation)
        if signature.startswith(b"BM"):
            from PIL.BmpImagePlugin import BmpImageFile

            return ImageHeader(*BmpImageFile(file).size, "bmp")
        if signature.startswith((b"II", b"MM")):
            return _read_tiff_header(file, signature)
        if signature[8:12] == b"WEBP":
            return _read_webp_header(file)
    return None


def mark_alpha_premultiplied(tiff: bytes) -> bytes:
    """Declare a TIFF's straight alpha as premultiplied, so that libtiff does not multiply the colors by it."""
    for entry in map(struct.Struct, ("<HHIH", ">HHIH", "<HHQH", ">HHQH")):
        straight_entry, premultiplied_entry = (
            entry.pack(_EXTRA_SAMPLES, 3, 1, kind) for kind in (_STRAIGHT_ALPHA, _PREMULTIPLIED_ALPHA)
        )
        tiff = tiff.replace(straight_entry, premultiplied_entry)
    return tiff


def make_multi_image_error() -> InspectionError:
    return InspectionError("has several pages or frames, and only one would be inspected", "Save each as its own file.")


def _require_single_frame(image: PillowImageFile) -> PillowImageFile:
    if getattr(image, "n_frames", 1) > 1:
        raise make_multi_image_error()
    return image


def _orient_size(size_wh: tuple[int, int], orientation: int) -> tuple[int, int]:
    return (size_wh[1], size_wh[0]) if orientation in (5, 6, 7, 8) else size_wh


def _read_orientation(image: PillowImageFile) -> int:
    """Damaged EXIF data counts as upright. `getexif` is not used, since it decodes a PNG's pixels."""
    if "exif" in image.info:
        from PIL.Image import Exif

        with suppress(*_PARSE_ERRORS):
            exif = Exif()
            exif.load(image.info["exif"])
            return int(exif.get(_ORIENTATION, 1))
    return 1


def _read_jpeg_header(file: BinaryIO) -> ImageHeader:
    """The files of one camera or encoder often share a short header, so its parse is cached."""
    prefix = file.read(_MAX_CACHED_HEADER_BYTES)
    if (scan_offset := prefix.find(b"\xff\xda\0")) > 0 and b"MPF\0" not in prefix:
        with suppress(*_PARSE_ERRORS):  # those bytes may be inside another segment
            return _parse_cached_jpeg_header(prefix[: scan_offset + 2 + prefix[scan_offset + 3]])
    file.seek(0)
    return _parse_jpeg_header(file)


@lru_cache(maxsize=256)
def _parse_cached_jpeg_header(header_bytes: bytes) -> ImageHeader:
    return _parse_jpeg_header(io.BytesIO(header_bytes))


def _parse_jpeg_header(file: BinaryIO) -> ImageHeader:
    from PIL.Image import DecompressionBombError
    from PIL.JpegImagePlugin import JpegImageFile, jpeg_factory

    try:
        image = JpegImageFile(file)
    except DecompressionBombError:
        return _read_large_jpeg_header(file)
    size_wh, orientation = image.size, _read_orientation(image)
    scan_offset = _find_preceding_segment(file, b"\xff\xda") + 4
    if "mp" in image.info:
        file.seek(0)
        image = jpeg_factory(file)
    for frame_index in range(1, getattr(image, "n_frames", 1)):  # MPO; previews and HDR gain maps are smaller
        with suppress(*_PARSE_ERRORS):  # editors drop the previews and keep their index
            image.seek(frame_index)
            if max(image.size) >= max(size_wh):
                raise make_multi_image_error()
    return ImageHeader(*_orient_size(size_wh, orientation), "jpeg", orientation, scan_offset)


def _read_large_jpeg_header(file: BinaryIO) -> ImageHeader:
    """Pillow 13 applies its pixel limit at the frame header, so parse a copy that declares a size of 1 x 1."""
    size_offset = _find_preceding_segment(file, rb"\xff[\xc0-\xc2]") + 5
    file.seek(0)
    data = bytearray(file.read(size_offset + _MAX_JPEG_TABLE_BYTES))
    height, width = struct.unpack_from(">HH", data, size_offset)
    struct.pack_into(">HH", data, size_offset, 1, 1)
    header = _parse_jpeg_header(io.BytesIO(data))
    width, height = _orient_size((width, height), header.orientation)
    return header._replace(width=width, height=height)


def _find_preceding_segment(file: BinaryIO, marker_pattern: bytes) -> int:
    """Return the offset of the frame or scan header that Pillow has just read. Neither is longer than 22 bytes."""
    start = file.seek(-22, io.SEEK_CUR)
    return start + [match.start() for match in re.finditer(marker_pattern + b"\0", file.read(22))][-1]


def _read_webp_header(file: BinaryIO) -> ImageHeader:
    from PIL.Image import DecompressionBombError
    from PIL.WebPImagePlugin import WebPImageFile

    try:
        return ImageHeader(*_require_single_frame(WebPImageFile(file)).size, "webp")
    except DecompressionBombError:
        raise InspectionError("is above Pillow's pixel limit for WebP", "Save it as PNG or TIFF.") from None


def _read_tiff_header(file: BinaryIO, signature: bytes) -> ImageHeader:
    """Reads the tags only, since Pillow has no mode for several layouts that OpenCV decodes."""
    from PIL.TiffImagePlugin import ImageFileDirectory_v2

    page = ImageFileDirectory_v2(signature if signature[2] == 43 else signature[:8])  # 43 is BigTIFF
    file.seek(page.next)
    page.load(file)
    tags: dict[int, Any] = {tag: page[tag] for tag in range(_SUBFILE_TYPE, _EXTRA_SAMPLES + 1) if tag in page}
    size_wh = int(tags[_WIDTH]), int(tags[_HEIGHT])
    for _ in range(_MAX_TIFF_PREVIEWS):
        if not page.next:
            break
        file.seek(page.next)
        page.load(file)
        if page[_WIDTH] and not page.get(_SUBFILE_TYPE, 0) & _PREVIEW_OR_MASK:
            raise make_multi_image_error()
    else:
        raise make_multi_image_error()
    channel_count = tags.get(_SAMPLES_PER_PIXEL, 1)
    if max(tags.get(_BITS_PER_SAMPLE, (1,))) > 8:
        if channel_count == 2:
            cause = "is a 16-bit gray TIFF with alpha, which OpenCV reduces to 8 bits"
            raise InspectionError(cause, "Save it without alpha, or as PNG.")
        if channel_count > 1 and tags.get(_PLANAR_CONFIGURATION) == 2:
            cause = "is a 16-bit TIFF with its colors in separate planes"
            raise InspectionError(cause, "Save it interleaved, or as PNG.")
    # libtiff applies the orientation to the pixels itself.
    size_wh = _orient_size(size_wh, tags.get(_ORIENTATION, 1))
    return ImageHeader(*size_wh, "tiff", straight_alpha=_STRAIGHT_ALPHA in tags.get(_EXTRA_SAMPLES, ()))
