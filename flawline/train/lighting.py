"""Photometric augmentation, as a lookup table that is applied equally to the three channels.

Classes that differ only in color therefore stay separable.
"""

from __future__ import annotations

import numpy as np

IDENTITY_TONE_CURVE = np.arange(256, dtype=np.uint8)
_MIN_DARKENING_GAIN = 0.3


def sample_tone_curve(image: np.ndarray, light: float, darken: float, rng: np.random.Generator) -> np.ndarray:
    """Return a random (256,) uint8 lookup table that changes the brightness and contrast of `image`.

    Each changes by a factor of up to 1 + `light`. With probability `darken`, brightness gets a further gain below 1.
    """
    if not light and not darken:
        return IDENTITY_TONE_CURVE
    contrast, gain = (1 + light) ** rng.uniform(-1, 1, 2)
    if darken and rng.random() < darken:
        gain *= _MIN_DARKENING_GAIN ** rng.random()
    mean = image[::8, ::8].mean()
    return (((np.arange(256) - mean) * contrast + mean) * gain).clip(0, 255).astype(np.uint8)
