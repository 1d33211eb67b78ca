import dataclasses
from pathlib import Path

import numpy as np
import pytest
import torch

from flawline.core.detections import Labels
from flawline.core.image_io import encode_image
from flawline.core.input_spec import InputSpec
from flawline.data.dataset import Sample
from flawline.data.loader import load_dataset
from flawline.train.augment import AugmentationConfig, render_patches, sample_patches
from flawline.train.dataloader import BatchDataset, compute_repeat_factors
from flawline.train.image_cache import CachedImageDataset

AUGMENTATION = AugmentationConfig((64, 96), 0, random_crop=False, mosaic=0.5, zoom=0.4, shift=0.1, flip="all", light=0)


def compose_training_image(sources, augmentation, rng):
    patches, labels = sample_patches(sources, augmentation, rng)
    return render_patches(patches, augmentation), labels


def make_marked_image(color):
    image = np.zeros((64, 96, 3), np.uint8)
    image[10:30, 50:80] = color
    return image, Labels(np.float32([[50, 10, 80, 30]]), np.array([3]))


@pytest.mark.parametrize("sources", [1, 4])
@pytest.mark.parametrize(
    "augmentation", [AUGMENTATION, dataclasses.replace(AUGMENTATION, size_hw=(32, 32), random_crop=True)]
)
def test_augmented_boxes_match_pixels(augmentation, sources):
    blank = np.zeros((64, 96), np.uint8), Labels(np.empty((0, 4), np.float32), np.empty(0, int))
    errors = []
    for seed in range(200):
        selected_sources = [blank] * sources
        selected_sources[seed % sources] = make_marked_image(255)
        image, labels = compose_training_image(selected_sources, augmentation, np.random.default_rng(seed))
        rows, columns = np.nonzero(image[..., 0] > 127)
        if len(labels):
            errors.append(labels.boxes[0] - [columns.min(), rows.min(), columns.max() + 1, rows.max() + 1])
        else:
            assert len(rows) < 0.3 * 600 * 1.4**2  # only a small fraction of a box may lose its label
    assert len(errors) > 40 and np.abs(errors).max() <= 1
    assert np.abs(np.mean(errors, axis=0)).max() < 0.15


@pytest.mark.parametrize(("factor", "zoom"), [(1, 0.25), (1, 0.9), (3, 0.25), (4.5, 0.25)])
def test_thin_line_survives_cache_downscaling_and_augmentation(tmp_path, factor, zoom):
    """The contrast of a 1 px line must not vanish at any position, at the image cache's scale or any zoom."""
    side = int(64 * factor)
    augmentation = dataclasses.replace(AUGMENTATION, size_hw=(64, 64), zoom=zoom, shift=0)
    for column in range(side // 2, side // 2 + 9):
        frame = np.zeros((side, side), np.uint8)
        frame[:, column] = 255
        (tmp_path / "line.png").write_bytes(encode_image(frame))
        samples = [Sample.from_good_image(tmp_path / "line.png")]
        source = CachedImageDataset(samples, InputSpec((64, 64), 0, 8), 1e9, "training")[0]
        for seed in range(30):
            image, _ = compose_training_image([source], augmentation, np.random.default_rng(seed))
            assert image.max() > 0.15 * 255 / factor


def test_photometric_augmentation_preserves_hue():
    augmentation = dataclasses.replace(AUGMENTATION, light=0.25, zoom=0, shift=0, flip="none")
    colors = np.array(
        [
            compose_training_image([make_marked_image((35, 80, 180))], augmentation, np.random.default_rng(seed))[0][
                20, 60
            ]
            for seed in range(50)
        ],
        float,
    )
    unclipped = colors[colors[:, 2] < 255]
    assert np.ptp(colors[:, 1]) > 20
    assert np.diff(unclipped)[:, 0] / np.diff(unclipped)[:, 1] == pytest.approx(0.45, abs=0.03)


def test_sample_is_independent_of_cache_and_batch_size(tiny_dataset):
    samples, spec = load_dataset(tiny_dataset).train, InputSpec((64, 64), 114, 8)
    cached, capped = (
        CachedImageDataset(samples, spec, 1e9, "training"),
        CachedImageDataset(samples, spec, 30_000, "training"),
    )
    assert 0 < capped.cached_bytes <= 30_000 < cached.cached_bytes
    full_batch = BatchDataset(cached, np.arange(16), AUGMENTATION, 8, seed=1)[12]
    half_batch = next(
        BatchDataset(capped, np.arange(16), AUGMENTATION, 4, seed=1).iterate_batches(16, 8, worker_count=0)
    )
    assert torch.equal(full_batch.images[4:], half_batch.images) and torch.equal(
        full_batch.boxes[full_batch.batch_indices >= 4], half_batch.boxes
    )


def test_mosaics_start_after_mosaic_after_passes(tiny_dataset):
    images = CachedImageDataset(load_dataset(tiny_dataset).train, InputSpec((64, 96), 0, 8), 1e9, "training")
    augmentation = dataclasses.replace(AUGMENTATION, mosaic=1, mosaic_after=2)
    samples, _ = BatchDataset(images, np.arange(3), augmentation, 8, seed=0).sample_batch(0)
    assert [len(patches) for patches, _ in samples] == [1] * 6 + [4] * 2


def test_twelve_bit_images_use_full_range(tmp_path):
    path = tmp_path / "傷_é01.png"
    path.write_bytes(encode_image(np.linspace(0, 4095, 32 * 32).reshape(32, 32).astype(np.uint16)))
    image, _ = CachedImageDataset([Sample.from_good_image(path)], InputSpec((32, 32), 114, 12), 1e9, "training")[0]
    assert (image.min(), image.max()) == (0, 255)


def test_repeat_factors_exceed_one_only_for_rare_classes():
    def make_sample(*class_ids):
        return Sample(Path(), np.zeros((len(class_ids), 4)), np.array(class_ids, int))

    repeat_factors = compute_repeat_factors(
        [make_sample(0)] * 99 + [make_sample(1)] * 50 + [make_sample(2)] * 10 + [make_sample(0, 3), make_sample()]
    )
    assert repeat_factors[[0, 99, 149, 159, 160]].tolist() == [1, 1, 2, 4, 1]


def test_box_longer_than_crop_keeps_label():
    scratch = np.zeros((64, 960), np.uint8), Labels(np.float32([[0, 30, 960, 34]]), np.array([0]))
    augmentation = dataclasses.replace(AUGMENTATION, size_hw=(64, 64), random_crop=True, flip="both")
    assert all(
        len(compose_training_image([scratch], augmentation, np.random.default_rng(seed))[1]) for seed in range(20)
    )


def test_most_crops_contain_focus_box_without_labelling_it():
    image, no_labels = np.zeros((320, 320), np.uint8), Labels(np.empty((0, 4), np.float32), np.empty(0, int))
    image[40:48, 250:258] = 255
    augmentation = dataclasses.replace(AUGMENTATION, size_hw=(32, 32), random_crop=True)
    focus_boxes = [np.float32([[250, 40, 258, 48]])]
    samples = [
        sample_patches([(image, no_labels)], augmentation, np.random.default_rng(seed), focus_boxes)
        for seed in range(50)
    ]
    assert sum(render_patches(patches, augmentation).any() for patches, _ in samples) > 25
    assert not any(len(labels) for _, labels in samples)
