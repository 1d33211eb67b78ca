"""Reading image files and camera arrays, the same way in training, calibration and the runtime."""

from __future__ import annotations

import io
import os
from pathlib import Path
from typing import BinaryIO, NamedTuple

import cv2
import numpy as np

from flawline.core.arguments import PathLike
from flawline.core.errors import InspectionError
from flawline.core.files import walk_files
from flawline.core.image_headers import ImageHeader, make_multi_image_error, mark_alpha_premultiplied, read_header
from flawline.core.image_integrity import has_tiff_decoding_error, has_unused_webp_data
from flawline.core.jpeg_integrity import END_MARKER, find_jpeg_end, has_filled_corner, is_truncated

IMAGE_SUFFIXES = frozenset({".bmp", ".jpeg", ".jpg", ".png", ".tif", ".tiff", ".webp"})
MAX_PIXELS = 250_000_000
MAX_FILE_BYTES = 2_000_000_000
_MAX_PRELOADED_BYTES = 1 << 20  # a smaller file is read before its header is checked, which saves system calls
_DECODE_FLAGS = cv2.IMREAD_ANYDEPTH | cv2.IMREAD_ANYCOLOR | cv2.IMREAD_IGNORE_ORIENTATION
_EXIF_FLIP_CODES = {2: 1, 3: -1, 4: 0, 6: 1, 7: -1, 8: 0}  # EXIF orientation to `cv2.flip` code
_DAMAGE_REMEDY = "Copy it again, or save it again as PNG, JPEG, BMP or TIFF."


def list_images(directory: Path) -> list[Path]:
    """Return the sorted image files under `directory`, except hidden files and directories such as `._*`."""
    return sorted(path for path in map(Path, walk_files(directory)) if path.suffix.lower() in IMAGE_SUFFIXES)


class ImageFile(NamedTuple):
    """An image file's bytes, checked against the limits and not yet decoded."""

    path: Path | str
    header: ImageHeader
    data: bytes

    @classmethod
    def read(cls, path: Path | str) -> ImageFile:
        try:
            with open(path, "rb", buffering=0) as raw:  # noqa: PTH123
                byte_count = os.fstat(raw.fileno()).st_size
                is_small = 0 < byte_count <= _MAX_PRELOADED_BYTES
                file: BinaryIO = io.BytesIO(raw.readall()) if is_small else io.BufferedReader(raw)
                header = _read_header_within_limits(file, byte_count)
                file.seek(0)
                data = file.read()
            return cls(path, header, _validate_jpeg(data, header.jpeg_scan) if header.jpeg_scan else data)
        except OSError as error:
            raise InspectionError(f"cannot be read: {error.strerror}", "Check the path.", path) from error
        except InspectionError as error:
            raise InspectionError(error.cause, error.remedy, path) from None

    def decode(self) -> np.ndarray:
        """Return the upright pixels at their stored bit depth: (H, W) gray or (H, W, 3) BGR. Alpha is dropped."""
        data = mark_alpha_premultiplied(self.data) if self.header.straight_alpha else self.data
        try:
            image = cv2.imdecode(np.frombuffer(data, np.uint8), _DECODE_FLAGS)
        except cv2.error:
            image = None
        if image is None:
            raise InspectionError("is damaged, or uses a compression that OpenCV lacks", _DAMAGE_REMEDY, self.path)
        if self._has_silent_damage(image):
            raise InspectionError("is damaged: part of the image is missing", _DAMAGE_REMEDY, self.path)
        # Applied here, since OpenCV's versions differ in the formats whose EXIF orientation they read.
        if 5 <= self.header.orientation <= 8:
            image = cv2.transpose(image)
        flip_code = _EXIF_FLIP_CODES.get(self.header.orientation)
        return image if flip_code is None else cv2.flip(image, flip_code)

    def _has_silent_damage(self, image: np.ndarray) -> bool:
        """Whether OpenCV decoded `image` from damaged data without reporting it."""
        if self.header.format == "jpeg":
            data, scan_offset = self.data, self.header.jpeg_scan
            return has_filled_corner(image) and is_truncated(data, find_jpeg_end(data, scan_offset) or 0)
        if self.header.format == "webp":
            return has_unused_webp_data(self.data, image)
        return self.header.format == "tiff" and has_tiff_decoding_error(self.data)


def _read_header_within_limits(file: BinaryIO, byte_count: int) -> ImageHeader:
    if byte_count > MAX_FILE_BYTES:
        cause = f"has {byte_count:,} bytes, above the limit of {MAX_FILE_BYTES // 10**9} GB"
        raise InspectionError(cause, "Split it into smaller images.")
    if (header := read_header(file)) is None:
        raise InspectionError("is damaged, or is not a JPEG, PNG, BMP, TIFF or WebP image", _DAMAGE_REMEDY)
    if header.width * header.height > MAX_PIXELS:
        cause = f"has {header.width} x {header.height} pixels, above the limit of {MAX_PIXELS // 10**6} megapixels"
        raise InspectionError(cause, "Split it into smaller images.")
    return header


def _validate_jpeg(data: bytes, scan_offset: int) -> bytes:
    """Return `data`, with an end marker appended if that alone is missing."""
    end = find_jpeg_end(data, scan_offset)
    if end is None:
        raise InspectionError("is damaged: its compressed data is truncated or corrupt", _DAMAGE_REMEDY)
    if data.startswith(b"\xff\xd8\xff", end + 2) and data.find(b"MPF\0", 0, scan_offset) < 0:  # Motion JPEG
        raise make_multi_image_error()
    return data + END_MARKER if end == len(data) else data


def read_image_size(path: Path) -> tuple[int, int]:
    """Return (height, width) of the upright image, without decoding it."""
    header = ImageFile.read(path).header
    return header.height, header.width


def decode_image(path: Path) -> np.ndarray:
    """Return a file's upright pixels at their stored bit depth: (H, W) gray or (H, W, 3) BGR."""
    return ImageFile.read(path).decode()


def convert_to_frame(image: np.ndarray, bit_depth: int, path: PathLike | None = None) -> np.ndarray:
    """Return `image` as uint8 (H, W) gray or (H, W, 3) color, without a copy if possible. `path` is for errors."""

    def make_error(cause: str, remedy: str) -> InspectionError:
        return InspectionError(f"The frame {cause}" if path is None else cause, remedy, path)

    if image.size == 0 or not (image.ndim == 2 or (image.ndim == 3 and image.shape[2] in (1, 3, 4))):
        raise make_error(f"has shape {image.shape}", "Pass (height, width) or (height, width, 1, 3 or 4).")
    if image.ndim == 3 and image.shape[2] != 3:
        image = image[..., 0] if image.shape[2] == 1 else image[..., :3]
    if image.dtype == np.uint8:
        return image
    if image.dtype != np.uint16 or bit_depth == 8:
        cause = f"holds {image.dtype} values, but the model was made for {bit_depth}-bit images"
        raise make_error(cause, "Convert it as the training images were.")
    max_value = (1 << bit_depth) - 1
    if image.max() > max_value:
        cause = f"has values up to {image.max()}, but the model was made for {bit_depth}-bit images (up to {max_value})"
        raise make_error(cause, "Set the camera to that bit depth.")
    return cv2.convertScaleAbs(image, alpha=255 / max_value)


def read_image(path: Path, bit_depth: int) -> np.ndarray:
    """Return a file as a uint8 frame: (H, W) gray or (H, W, 3) BGR."""
    return convert_to_frame(decode_image(path), bit_depth, path)


def encode_image(frame: np.ndarray, suffix: str = ".png") -> bytes:
    return cv2.imencode(suffix, frame)[1].tobytes()
