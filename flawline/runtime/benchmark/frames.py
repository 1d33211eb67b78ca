"""The frames that a benchmark times: the user's images, or the bundle's golden images at the camera's size."""

from __future__ import annotations

import math
from pathlib import Path
from typing import Iterator

import cv2
import numpy as np

from flawline.bundle.bundle import Bundle
from flawline.core.errors import FlawlineError, InspectionError
from flawline.core.image_io import decode_image, list_images
from flawline.core.input_contract import validate_frame_size
from flawline.core.input_spec import InputSpec
from flawline.core.letterbox import LetterboxTransform
from flawline.core.tiling import compute_tile_grid
from flawline.parity.golden import GoldenSet

_MAX_FRAME_COUNT, _MAX_TOTAL_BYTES = 8, 16 << 20  # small next to the Detector's own memory, which is measured


def save_frames(frames: Iterator[np.ndarray], directory: Path) -> tuple[list[str], tuple[int, int]]:
    """Write the first few frames as .npy files. Return their paths and the last frame's (height, width)."""
    paths: list[str] = []
    total_bytes = 0
    for frame in frames:
        paths.append(str(directory / f"{len(paths)}.npy"))
        np.save(paths[-1], frame)
        total_bytes += frame.nbytes
        if len(paths) == _MAX_FRAME_COUNT or total_bytes >= _MAX_TOTAL_BYTES:
            break
    return paths, (frame.shape[0], frame.shape[1])


def read_source_frames(source: Path) -> Iterator[np.ndarray]:
    paths = [source] if source.is_file() else list_images(source)
    if not paths:
        raise FlawlineError("is neither an image nor a directory of images", "Give one of those to --source.", source)
    return map(decode_image, paths[:: math.ceil(len(paths) / _MAX_FRAME_COUNT)])


def generate_golden_frames(bundle: Bundle, spec: InputSpec, size_hw: tuple[int, int] | None) -> Iterator[np.ndarray]:
    """Yield the golden images as frames of `size_hw`: repeated if frames are tiled, and otherwise resized."""
    golden, typical_hw = GoldenSet.load(bundle), spec.framing.typical_hw or spec.size_hw
    if not len(golden):
        raise FlawlineError("was exported without images", "Give some with --source.", bundle.directory)
    height, width = size_hw or spec.framing.camera_hw or typical_hw
    try:
        validate_frame_size((height, width), spec)
        grid = compute_tile_grid((height, width), spec)
    except InspectionError as error:
        raise FlawlineError(error.cause, error.remedy) from error

    def create_frame(index: int) -> np.ndarray:
        image = golden.read_image(index)
        if not spec.framing.tiled:
            image = LetterboxTransform.fit(typical_hw, spec.size_hw).crop_content(image)
        if len(grid.windows) == 1:
            image = cv2.resize(image, (width, height))
        else:
            image = cv2.resize(image, None, fx=1 / grid.scale, fy=1 / grid.scale)
            repeats = math.ceil(height / image.shape[0]), math.ceil(width / image.shape[1])
            image = np.tile(image, (*repeats, 1))[:height, :width]
        return image if spec.bit_depth == 8 else image.astype(np.uint16) << (spec.bit_depth - 8)

    return map(create_frame, range(len(golden)))
