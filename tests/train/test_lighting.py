import numpy as np

from flawline.train.lighting import sample_tone_curve


def test_darken_scales_a_fraction_of_the_samples_down_to_30_percent():
    image, rng = np.full((16, 16), 200, np.uint8), np.random.default_rng(0)
    curves = np.array([sample_tone_curve(image, 0, 0.25, rng) for _ in range(400)])
    gains = curves[:, 200] / 200
    assert 0.18 < np.mean(gains < 1) < 0.32 and 0.29 < gains.min() < 0.35
    assert np.abs(curves[:, 100] - 100 * gains).max() <= 1
