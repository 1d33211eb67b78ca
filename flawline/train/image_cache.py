"""An in-memory cache of a split's decoded and resized images."""

from __future__ import annotations

import logging
from typing import Sequence

import cv2
import numpy as np

from flawline.core.detections import Labels
from flawline.core.image_hash import compute_image_hashes
from flawline.core.image_io import read_image
from flawline.core.input_spec import InputSpec
from flawline.core.letterbox import letterbox
from flawline.core.progress import track_progress
from flawline.data.dataset import Sample

logger = logging.getLogger(__name__)


class CachedImageDataset:
    """Item i is an image at the letterbox's scale, without padding, and its labels in those pixels.

    Tiled images keep their size. Images beyond `cache_bytes` are decoded on each access.
    """

    def __init__(self, samples: Sequence[Sample], spec: InputSpec, cache_bytes: float, split_name: str) -> None:
        self.samples = samples
        self.spec = spec
        self.image_hashes: set[str] = set()
        self.cached_bytes = 0
        self.cached_images: dict[int, np.ndarray] = {}
        description = f"Reading {len(samples)} {split_name} images"
        for index, sample in enumerate(track_progress(samples, description) if samples else ()):
            frame = read_image(sample.path, spec.bit_depth)
            self.image_hashes |= compute_image_hashes(sample.path, frame)
            image = self._resize_frame(frame)
            if self.cached_bytes + image.nbytes <= cache_bytes:
                self.cached_images[index] = image
                self.cached_bytes += image.nbytes
        if uncached_count := len(samples) - len(self.cached_images):
            logger.info("%d %s images exceed cache_gb, and are decoded on each access", uncached_count, split_name)

    def __len__(self) -> int:
        return len(self.samples)

    def __getitem__(self, index: int) -> tuple[np.ndarray, Labels]:
        sample = self.samples[index]
        image = self.cached_images.get(index)
        if image is None:
            image = self._resize_frame(read_image(sample.path, self.spec.bit_depth))
        return image, sample.get_pixel_labels(image.shape)

    def _resize_frame(self, frame: np.ndarray) -> np.ndarray:
        """A grayscale image is returned with one channel, even if its file has three."""
        image = frame
        if not self.spec.framing.tiled:
            canvas, transform = letterbox(frame, self.spec)
            image = transform.crop_content(canvas)
        if image.ndim == 2:
            return image
        blue, green, red = cv2.split(image)
        return green if np.array_equal(blue, green) and np.array_equal(green, red) else image.copy()
