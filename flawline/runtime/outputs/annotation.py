"""Frames with their detections and verdict drawn on, as images or as a video."""

from __future__ import annotations

import errno
import os
import shutil
from pathlib import Path
from typing import Container

import cv2

from flawline.core.files import write_atomic
from flawline.core.image_io import encode_image
from flawline.runtime.outputs.file_names import find_unused_path, make_file_stem
from flawline.runtime.result import StreamResult

_MAX_JPEG_SIDE = 65500  # a line-scan image can be longer
_VIDEO_FPS = 25
_MIN_FREE_BYTES = 16 << 20  # OpenCV reports no write error, so free space is checked first


class AnnotatedImageWriter:
    def __init__(self, directory: Path, bit_depth: int) -> None:
        self._directory, self._bit_depth = directory, bit_depth

    def select_path(self, result: StreamResult, reserved_paths: Container[Path]) -> Path | None:
        if result.frame is None:
            return None
        suffix = ".jpg" if max(result.frame.shape) <= _MAX_JPEG_SIDE else ".png"
        return find_unused_path(self._directory, make_file_stem(result), suffix, reserved_paths)

    def write(self, path: Path, result: StreamResult) -> None:
        assert result.frame is not None
        write_atomic(path, encode_image(result.plot(result.frame, self._bit_depth), path.suffix))

    def close(self) -> None:
        pass


class AnnotatedVideoWriter:
    """Writes Motion JPEG, which every OpenCV supports and which survives a power loss, at the first frame's size."""

    def __init__(self, directory: Path, bit_depth: int) -> None:
        self._path, self._bit_depth = find_unused_path(directory, "annotated", ".avi"), bit_depth
        self._writer: cv2.VideoWriter | None = None

    def select_path(self, result: StreamResult, reserved_paths: Container[Path]) -> Path | None:
        return None if result.frame is None else self._path

    def write(self, path: Path, result: StreamResult) -> None:
        assert result.frame is not None
        path.parent.mkdir(parents=True, exist_ok=True)
        if shutil.disk_usage(path.parent).free < _MIN_FREE_BYTES:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        image = result.plot(result.frame, self._bit_depth)
        if self._writer is None:
            self._size_wh = image.shape[1], image.shape[0]
            writer = cv2.VideoWriter(str(path.absolute()), cv2.VideoWriter.fourcc(*"MJPG"), _VIDEO_FPS, self._size_wh)
            if not writer.isOpened():
                raise OSError(errno.EIO, f"OpenCV cannot create {path.name}")
            self._writer = writer
        self._writer.write(cv2.resize(image, self._size_wh))

    def close(self) -> None:
        if self._writer is not None:
            self._writer.release()
