import dataclasses

import cv2
import numpy as np
import pytest
import torch

from flawline.core.image_io import encode_image
from flawline.core.input_spec import InputSpec
from flawline.data.dataset import Sample
from flawline.train import device_augment
from flawline.train.augment import AugmentationConfig
from flawline.train.dataloader import BatchDataset
from flawline.train.device_augment import DeviceImageCache
from flawline.train.image_cache import CachedImageDataset

AUGMENTATION = AugmentationConfig((64, 96), 114, False, mosaic=0.5, zoom=0.4, shift=0.2, flip="all", light=0.25)


def make_image_dataset(directory, has_color, cache_bytes=1e9):
    """Six textured images of different sizes. With `has_color`, every second one has three channels."""
    samples, rng = [], np.random.default_rng(0)
    for index in range(6):
        noise = rng.integers(0, 256, (16, 24, 3 if has_color and index % 2 else 1), np.uint8)
        (directory / f"{index}.png").write_bytes(encode_image(cv2.resize(noise, (96 - 5 * index, 64))))
        samples.append(Sample(directory / f"{index}.png", np.float32([[0.2, 0.3, 0.6, 0.7]]), np.array([index])))
    return CachedImageDataset(samples, InputSpec((64, 96), 114, 8), cache_bytes, "training")


def assert_batches_match(actual, expected):
    differences = (actual.images.cpu().float() - expected.images).abs()
    # OpenCV 4 rounds positions to 1/32 px, which matters at the border with the padding.
    assert differences.max() <= 8 and differences.mean() < 0.3
    assert all(map(torch.equal, actual[1:], expected[1:]))


def invert_first_image(index, image, labels, rng):
    return (255 - image if index == 0 else image), labels


@pytest.mark.parametrize("has_color", [False, True])
@pytest.mark.parametrize("fields", [{}, {"size_hw": (32, 32), "random_crop": True, "zoom": 0, "light": 0}])
def test_device_rendering_matches_host(tmp_path, monkeypatch, torch_device, has_color, fields):
    images = make_image_dataset(tmp_path, has_color)
    batches = BatchDataset(images, np.arange(6), dataclasses.replace(AUGMENTATION, **fields), 24, seed=0)
    monkeypatch.setattr(device_augment, "render_patches", None)  # no sample may fall back to the host
    actual = next(batches.iterate_batches(5, 24, 0, DeviceImageCache(images, torch_device, 1e9)))
    assert actual.images.device == torch_device
    assert_batches_match(actual, batches[5])


@pytest.mark.parametrize(
    ("host_bytes", "device_bytes", "zoom", "edit_source", "worker_count"),
    [
        (1e9, 50_000, 0.4, None, 1),
        (30_000, 1e9, 0.4, None, 0),
        (1e9, 0, 0.4, None, 0),
        (1e9, 1e9, 0.9, None, 0),
        (1e9, 1e9, 0.4, invert_first_image, 0),
    ],
)
def test_host_renders_samples_that_device_cannot(
    tmp_path, torch_device, host_bytes, device_bytes, zoom, edit_source, worker_count
):
    images = make_image_dataset(tmp_path, True, host_bytes)
    batches = BatchDataset(images, np.arange(6), dataclasses.replace(AUGMENTATION, zoom=zoom), 24, 0, edit_source)
    device_cache = DeviceImageCache(images, torch_device, device_bytes)
    assert device_cache.pixels.numel() <= device_bytes
    assert_batches_match(next(batches.iterate_batches(0, 24, worker_count, device_cache)), batches[0])
