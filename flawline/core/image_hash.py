"""Hashes that identify an image across datasets, checkpoints and bundles."""

from __future__ import annotations

import hashlib
from pathlib import Path

import numpy as np


def hash_pixels(image: np.ndarray) -> str:
    """Return a 64-bit hex hash that is equal for a grayscale image stored with one channel or with three."""
    if image.ndim == 3 and all((pixels[..., 1:] == pixels[..., :1]).all() for pixels in (image[::16, ::16], image)):
        image = image[..., 0]
    digest = hashlib.sha256(repr(image.shape).encode())
    digest.update(np.ascontiguousarray(image).data)
    return digest.hexdigest()[:16]


def hash_file_bytes(content: bytes) -> str:
    """Return the 64-bit hex hash of an image file's content."""
    return hashlib.sha256(content).hexdigest()[:16]


def compute_image_hashes(path: Path, frame: np.ndarray) -> set[str]:
    """Return the hashes of a file's bytes and of its decoded frame. Images that share either hash are identical."""
    return {hash_file_bytes(path.read_bytes()), hash_pixels(frame)}
