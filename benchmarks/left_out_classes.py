"""Datasets and briefly trained models that each lack one class, for `benchmarks.anomaly`.

python -m benchmarks.left_out_classes DATA WORK [CLASS...]

DATA is DeepPCB, whose `good/` has the template of each validation board, or magnetic-tile.
"""

from __future__ import annotations

import json
import shutil
import sys
from pathlib import Path

import cv2
import numpy as np

from flawline.data.loader import load_dataset
from flawline.data.part_groups import find_part_keys

DEEPPCB_SETTINGS = {"minutes": 1.5, "width": 0.125}  # from scratch
MAGNETIC_TILE_SETTINGS = {"minutes": 1, "imgsz": 256, "tile": False}  # from the default ImageNet backbone
MAX_VALIDATION_COUNT = 16  # these images only select the checkpoint
PASTE_MARGIN = 3  # pixels
FIT_BOARD_COUNT = 50


def split_good_parts(dataset):
    """Return the good images for fitting and for testing, and each image's part. No part is in both."""
    if dataset.good:
        return dataset.good[::5][:FIT_BOARD_COUNT], [x for i, x in enumerate(dataset.good) if i % 5], {}
    samples = sorted([*dataset.train, *dataset.val], key=lambda sample: sample.path)
    parts = find_part_keys({str(sample.path): str(sample.path) for sample in samples})
    defective_parts = {parts[str(sample.path)] for sample in samples if len(sample.boxes)}
    good_parts = sorted(set(parts.values()) - defective_parts)
    fit, test = ([x.path for x in samples if parts[str(x.path)] in good_parts[start::2]] for start in (0, 1))
    return fit, test, parts


def write_single_class_board(sample, class_id, template_path, path):
    """Paste the template over every defect of another class."""
    pixels = cv2.imread(str(sample.path))
    labels, mask = sample.get_pixel_labels(pixels.shape), np.zeros(pixels.shape[:2], bool)
    for is_selected, margin in ((False, PASTE_MARGIN), (True, 0)):
        boxes = labels.boxes[(labels.class_ids == class_id) == is_selected] + margin * np.array([-1, -1, 1, 1])
        for left, top, right, bottom in boxes.clip(0).astype(int):
            mask[top:bottom, left:right] = not is_selected
    pixels[mask] = cv2.imread(str(template_path))[mask]
    cv2.imwrite(str(path), pixels)
    return path


def write_yolo_split(samples, class_ids, directory, split):
    for kind in ("images", "labels"):
        (directory / kind / split).mkdir(parents=True)
    for sample in samples:
        shutil.copyfile(sample.path, directory / "images" / split / sample.path.name)
        rows = np.hstack([(sample.boxes[:, :2] + sample.boxes[:, 2:]) / 2, sample.boxes[:, 2:] - sample.boxes[:, :2]])
        lines = [f"{class_ids.index(x)} {' '.join(map(str, row))}\n" for x, row in zip(sample.class_ids, rows)]
        (directory / "labels" / split / f"{sample.path.stem}.txt").write_text("".join(lines))


def write_dataset(dataset, class_id, directory):
    """Write `data/`, without any part that has the class, and `images.json`, which lists the other images."""
    fit_paths, test_paths, parts = split_good_parts(dataset)
    (directory / "unknown").mkdir(parents=True)
    if dataset.good:
        templates = {path.name: path for path in test_paths}
        samples = [sample for sample in dataset.train if class_id not in sample.class_ids]
        unknown_paths = [
            write_single_class_board(x, class_id, templates[x.path.name], directory / "unknown" / f"{x.path.stem}.png")
            for x in dataset.val
            if class_id in x.class_ids and x.path.name in templates
        ]
    else:
        samples = sorted([*dataset.train, *dataset.val], key=lambda sample: sample.path)
        unknown_paths = [sample.path for sample in samples if class_id in sample.class_ids]
        excluded_parts = {parts[str(path)] for path in (*unknown_paths, *test_paths)}
        samples = [sample for sample in samples if parts[str(sample.path)] not in excluded_parts]
    defective = [sample for sample in samples if len(sample.boxes)]
    validation = defective[:: -(-len(defective) // MAX_VALIDATION_COUNT)]
    class_ids = [index for index in range(len(dataset.classes)) if index != class_id]
    write_yolo_split([sample for sample in samples if sample not in validation], class_ids, directory / "data", "train")
    write_yolo_split(validation, class_ids, directory / "data", "val")
    config = {"train": "images/train", "val": "images/val", "names": [dataset.classes[x] for x in class_ids]}
    (directory / "data" / "data.yaml").write_text(json.dumps(config))
    images = {"fit": fit_paths, "good": test_paths, "unknown": unknown_paths}
    (directory / "images.json").write_text(json.dumps(images, default=str))


def train_models(data, work_directory, class_names=()):
    """Return the directory of each left-out class. Those that have a checkpoint are kept."""
    from flawline import train_model

    dataset = load_dataset(data)
    directories = {name: work_directory.absolute() / name for name in class_names or dataset.classes}
    for name, directory in directories.items():
        if not (directory / "run" / "curves.png").exists():
            shutil.rmtree(directory, ignore_errors=True)
            write_dataset(dataset, dataset.classes.index(name), directory)
            settings = DEEPPCB_SETTINGS if dataset.good else MAGNETIC_TILE_SETTINGS
            run = train_model(directory / "data", directory / "run", **settings)
            print(f"Without {name}: mAP50 {run.map50:.3f} after {run.epochs:.1f} epochs", file=sys.stderr)
    return directories


if __name__ == "__main__":
    train_models(Path(sys.argv[1]), Path(sys.argv[2]), sys.argv[3:])
