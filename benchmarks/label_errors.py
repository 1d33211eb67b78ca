"""How many of 20 injected label errors are among the first 40 that `eval` lists.

    python -m benchmarks.label_errors BUNDLE DATA

Each trial deletes 10 random validation labels and gives 10 others a random wrong class.
"""

from __future__ import annotations

import sys

import numpy as np

from benchmarks.claims import run_network
from flawline.bundle.bundle import Bundle
from flawline.core.boxes import box_iou
from flawline.core.detections import Labels
from flawline.data.loader import load_dataset
from flawline.evaluation.evaluation_set import load_parts
from flawline.quality.mistakes import find_label_errors

TRIAL_COUNT, INJECTED_COUNT, LISTED_COUNT = 20, 20, 40
MIN_IOU = 0.3  # between a listed box and the injected error


def count_listed_errors(images, detections, classes, rng):
    positions = [(index, row) for index, image in enumerate(images) for row in range(len(image.ground_truth))]
    injected = [positions[index] for index in rng.choice(len(positions), INJECTED_COUNT, replace=False)]
    class_ids = [image.ground_truth.class_ids.copy() for image in images]
    for number, (index, row) in enumerate(injected):
        class_ids[index][row] = (
            -1 if number % 2 else (class_ids[index][row] + rng.randint(1, len(classes))) % len(classes)
        )
    corrupted = [
        image._replace(ground_truth=Labels(image.ground_truth.boxes[ids >= 0], ids[ids >= 0]))
        for image, ids in zip(images, class_ids)
    ]
    listed = find_label_errors(corrupted, detections, classes)[:LISTED_COUNT]
    return sum(
        any(
            error.source == str(images[index].path)
            and box_iou(np.array([error.box]), images[index].ground_truth.boxes[[row]]).item() >= MIN_IOU
            for error in listed
        )
        for index, row in injected
    )


def main(bundle_directory, data):
    bundle, rng = Bundle.open(bundle_directory), np.random.RandomState(0)
    classes = bundle.manifest.classes
    images = load_parts(bundle, load_dataset(data, classes), good_paths=[]).images
    detections = run_network(bundle, images).scoring_detections
    counts = [count_listed_errors(images, detections, classes, rng) for _ in range(TRIAL_COUNT)]
    print(
        f"mean {np.mean(counts):.1f} of {INJECTED_COUNT}, from {min(counts)} to {max(counts)} in {TRIAL_COUNT} trials"
    )


if __name__ == "__main__":
    main(*sys.argv[1:])
