"""Whether an escape claim made on half of DeepPCB's validation boards holds on single-defect boards of the other half.

    python -m benchmarks.claims BUNDLE DEEPPCB

A single-defect board is a validation board with its template, from `good/`, pasted over all but one of its defects.
The network runs once on each image, at FP32.
"""

from __future__ import annotations

import sys
import tempfile
from pathlib import Path

import cv2
import numpy as np
from msgspec.structs import replace

from flawline.bundle.bundle import Bundle
from flawline.core.detections import Labels
from flawline.data.loader import load_dataset
from flawline.evaluation.evaluation_set import load_parts
from flawline.evaluation.evaluator import PrecisionEvaluator
from flawline.evaluation.threshold_tuning import ClaimSearch, ClaimTargets
from flawline.quality.parts import EvaluationImage, Parts
from flawline.runtime.backend_selection import load_backend

SPLIT_COUNT = 40
PASTE_MARGIN = 3  # pixels


def write_single_defect_boards(boards, template_directory, output_directory):
    rng, images = np.random.RandomState(0), []
    for board in boards:
        labels, pixels = board.ground_truth, cv2.imread(str(board.path))
        selected_index, mask = rng.randint(len(labels)), np.zeros(pixels.shape[:2], bool)
        for left, top, right, bottom in (labels.boxes + PASTE_MARGIN * np.array([-1, -1, 1, 1])).clip(0).astype(int):
            mask[top:bottom, left:right] = True
        left, top, right, bottom = labels.boxes[selected_index].astype(int)
        mask[top:bottom, left:right] = False
        pixels[mask] = cv2.imread(str(template_directory / board.path.name))[mask]
        path = output_directory / f"{board.path.stem}.png"
        cv2.imwrite(str(path), pixels)
        selected = Labels(labels.boxes[[selected_index]], labels.class_ids[[selected_index]])
        images.append(EvaluationImage(path, selected, {path.name}, True))
    return images


def run_network(bundle, images):
    backend, precision = load_backend(bundle, precision="fp32")
    with backend:
        return PrecisionEvaluator.from_backend(bundle, backend, precision, Parts.from_images(images))


def select_boards(evaluator, names, iou):
    indices = [index for index, image in enumerate(evaluator.parts.images) if image.path.stem in names]
    parts = Parts.from_images([evaluator.parts.images[index] for index in indices])
    return PrecisionEvaluator(parts, [evaluator.results[index] for index in indices], "fp32", "", iou)


def find_shared_threshold(evaluator, thresholds, selection):
    """The highest threshold for all classes that supports the same overall and per-class bounds as `selection`."""
    defects = evaluator.find_defects(thresholds)
    scores = evaluator.compute_tuning_scores(defects, thresholds)[0].max(axis=1)
    tests = [(defects.sample.overall, selection.overall)]
    tests += [(defects.sample.by_class[class_id], item) for class_id, item in selection.classes.items()]
    return float(min(np.sort(scores[indices])[item.allowed_escapes] for indices, item in tests))


def measure_claims(bundle, boards, single_defect_boards, max_escape):
    thresholds, rng, rows = bundle.manifest.thresholds, np.random.RandomState(0), []
    names = sorted(image.path.stem for image in single_defect_boards.parts.images)
    for _ in range(SPLIT_COUNT):
        tuning_names = set(rng.choice(names, len(names) // 2, replace=False))
        tuning = select_boards(boards, tuning_names, thresholds.iou)
        holdout, single = (
            select_boards(item, set(names) - tuning_names, thresholds.iou) for item in (boards, single_defect_boards)
        )
        search = ClaimSearch(bundle, [tuning], thresholds, ClaimTargets(max_escape, 1, None))
        selection = search.select_thresholds()
        is_good, row = (
            ~holdout.parts.get_defective_mask(thresholds),
            [sum(item.bound <= max_escape for item in selection.classes.values())],
        )
        for conf in (selection.conf, [find_shared_threshold(tuning, thresholds, selection)] * len(selection.conf)):
            candidate = replace(thresholds, conf=conf)
            # A board with a false positive elsewhere also fails, which the second rate does not credit.
            row.append(1 - single.get_verdicts(candidate).is_rejected.mean())
            row.append(single.get_missed_mask(single.find_defects(candidate), candidate).mean())
            row.append(holdout.get_verdicts(candidate).is_rejected[is_good].mean())
        rows.append(row)
    table = np.array(rows)
    print(f"max_escape {max_escape:.0%}: {table[:, 0].mean():.1f} classes meet it")
    for name, (escapes, missed, false_rejects) in (("per class", table[:, 1:4].T), ("shared", table[:, 4:].T)):
        print(
            f"  {name}: escapes {escapes.mean():.1%} (worst {escapes.max():.1%}), defect missed {missed.mean():.1%} "
            f"(worst {missed.max():.1%}), false rejects {false_rejects.mean():.1%}"
        )
    savings = table[:, 6] - table[:, 3]
    print(f"  per class rejects fewer in {(savings > 0).sum()} splits and more in {(savings < 0).sum()}")


def main(bundle_directory, data_directory):
    bundle = Bundle.open(bundle_directory)
    images = load_parts(bundle, load_dataset(data_directory, bundle.manifest.classes)).images
    with tempfile.TemporaryDirectory() as directory:
        labelled = [image for image in images if image.labelled]
        single_images = write_single_defect_boards(labelled, Path(data_directory, "good"), Path(directory))
        boards, single_defect_boards = run_network(bundle, images), run_network(bundle, single_images)
    for max_escape in (0.1, 0.2):
        measure_claims(bundle, boards, single_defect_boards, max_escape)


if __name__ == "__main__":
    main(*sys.argv[1:])
