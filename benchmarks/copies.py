"""A writable copy of a dataset in the YOLO layout, for a benchmark or for Ultralytics."""

from __future__ import annotations

import json
import shutil
from pathlib import Path

import cv2
import numpy as np

from flawline.core.image_io import decode_image
from flawline.data.dataset import Dataset


def copy_as_yolo(dataset: Dataset, directory: Path, times: int = 1) -> Path:
    """The same images, split and boxes. Each further copy has a pixel changed, so that none counts as a duplicate."""
    for split, samples in (("train", dataset.train), ("val", dataset.val)):
        images, labels = directory / "images" / split, directory / "labels" / split
        images.mkdir(parents=True, exist_ok=True)
        labels.mkdir(parents=True, exist_ok=True)
        for index, sample in enumerate(samples * times):
            target = images / f"{index}{sample.path.suffix}"
            if copy_index := index // len(samples):
                image = decode_image(sample.path)
                image[copy_index, 0] ^= 0x80
                cv2.imwrite(str(target), image)
            else:
                shutil.copyfile(sample.path, target)
            top_left, bottom_right = sample.boxes[:, :2], sample.boxes[:, 2:]
            rows = np.column_stack([sample.class_ids, (top_left + bottom_right) / 2, bottom_right - top_left])
            np.savetxt(labels / f"{index}.txt", rows, fmt="%.6g")
    config = {"path": str(directory), "train": "images/train", "val": "images/val", "names": dataset.classes}
    (directory / "data.yaml").write_text(json.dumps(config))
    return directory / "data.yaml"
