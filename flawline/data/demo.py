"""The synthetic demo dataset: brushed metal with scratches, pits, rust and ink."""

from __future__ import annotations

from pathlib import Path

import cv2
import numpy as np

from flawline.core.errors import FlawlineError
from flawline.core.files import write_atomic
from flawline.core.image_io import encode_image

# BGR. Rust and ink differ by color alone and mirror each other, so swapped channels swap the two classes.
COLORS = {"scratch": (250, 250, 250), "pit": (20, 20, 20), "rust": (35, 80, 180), "ink": (180, 80, 35)}
CLASSES = list(COLORS)
GOOD_IMAGE_INTERVAL = 8  # of the train and val images, one in this many has no defect
MIN_SIZE = 48


def generate_demo_dataset(directory: Path, train: int = 320, val: int = 96, size: int = 160, seed: int = 0) -> Path:
    """Write a YOLO dataset, with `val` additional defect-free images in `good/`, and return its directory.

    The directory must be new, empty, or contain only this same dataset.
    """
    if size < MIN_SIZE or min(train, val) < 1:
        raise FlawlineError(
            f"The demo dataset cannot have size={size}, train={train} and val={val}",
            f"Give a size of at least {MIN_SIZE}, and at least one image in each split.",
        )
    file_contents = {}
    for split_index, (split, image_count) in enumerate([("train", train), ("val", val), ("good", val)]):
        for index in range(image_count):
            rng = np.random.default_rng([seed, split_index, index])
            defect_count = (
                0 if split == "good" or index % GOOD_IMAGE_INTERVAL == GOOD_IMAGE_INTERVAL - 1 else rng.integers(2, 5)
            )
            image, label_text = _render_part(rng, size, rng.permutation(len(CLASSES))[:defect_count])
            name = f"{split}_{index:04d}"
            if split == "good":
                file_contents[directory / "good" / f"{name}.png"] = encode_image(image)
            else:
                file_contents[directory / "images" / split / f"{name}.png"] = encode_image(image)
                file_contents[directory / "labels" / split / f"{name}.txt"] = label_text.encode()
    file_contents[directory / "data.yaml"] = (
        f"train: images/train\nval: images/val\nnames: [{', '.join(CLASSES)}]\n".encode()
    )

    for path in [directory, *directory.rglob("*")]:
        if path.is_file() and path.read_bytes() != file_contents.get(path):
            raise FlawlineError(
                f"already contains other files, such as {path}", "Choose a new or empty directory.", directory
            )
    for path, content in file_contents.items():
        if not path.exists():
            write_atomic(path, content)
    return directory


def _render_part(rng: np.random.Generator, size: int, class_ids: np.ndarray) -> tuple[np.ndarray, str]:
    """One BGR image and its label rows. Each defect lies in its own cell of a 3 x 3 grid, so none overlap."""
    image = _render_surface(rng, size)
    cell_size = size // 3
    label_text = ""
    for class_id, cell_index in zip(class_ids, rng.permutation(9)):
        name = CLASSES[class_id]
        mask = _render_defect_mask(rng, name, size)
        height, width = mask.shape
        top = cell_index // 3 * cell_size + rng.integers(cell_size - height + 1)
        left = cell_index % 3 * cell_size + rng.integers(cell_size - width + 1)
        window = image[top : top + height, left : left + width]
        window += mask[..., None] * rng.uniform(0.75, 0.95) * (np.array(COLORS[name]) - window)
        box = np.array([left + width / 2, top + height / 2, width, height]) / size
        label_text += f"{class_id} {' '.join(f'{value:.6f}' for value in box)}\n"
    image = image * rng.uniform(0.75, 1.15) + rng.normal(0, 2, (size, size, 1))
    return image.clip(0, 255).astype(np.uint8), label_text


def _render_surface(rng: np.random.Generator, size: int) -> np.ndarray:
    """A float BGR image of brushed metal under uneven illumination."""
    texture = cv2.blur(rng.normal(0, 24, (size, size)), (size // 8, 1))
    illumination = cv2.resize(rng.normal(135, 9, (3, 3)), (size, size), interpolation=cv2.INTER_CUBIC)
    return np.repeat((texture + illumination)[..., None], 3, axis=2)


def _render_defect_mask(rng: np.random.Generator, name: str, size: int) -> np.ndarray:
    """A defect's opacity from 0 to 1, filling its box."""
    min_side = size / 8 if name == "scratch" else size / 12
    width = round(rng.uniform(min_side, size / 4))
    height = round(float(np.clip(width * rng.uniform(0.75, 1.33), min_side, size / 4)))
    y, x = np.meshgrid(np.linspace(-1, 1, height), np.linspace(-1, 1, width), indexing="ij")
    if name == "scratch":
        return np.clip(1.8 - np.abs(x + rng.choice([-1, 1]) * y) * width / 3, 0, 1)
    radius_variation = 0 if name == "pit" else 0.07 * np.sin(5 * np.arctan2(y, x) + rng.uniform(0, 2 * np.pi))
    return np.clip((1.1 + radius_variation - np.hypot(x, y)) * 7, 0, 1)
