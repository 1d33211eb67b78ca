"""Scoring by pycocotools, so that neither tool computes its own accuracy."""

from __future__ import annotations

import contextlib
import io
from typing import Sequence

from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

from flawline.core.detections import Detections, Labels


def compute_coco_metrics(
    detections: Sequence[Detections], targets: Sequence[Labels], class_count: int
) -> dict[str, float]:
    def to_coco_rows(images: Sequence[Detections] | Sequence[Labels]) -> list[dict[str, object]]:
        return [
            {"image_id": image, "category_id": class_id, "bbox": [x, y, right - x, bottom - y], "iscrowd": 0}
            | {"area": (right - x) * (bottom - y)}
            for image, result in enumerate(images)
            for (x, y, right, bottom), class_id in zip(result.boxes.tolist(), result.class_ids.tolist())
        ]

    scores = [score for result in detections for score in result.scores.tolist()]
    with contextlib.redirect_stdout(io.StringIO()):
        ground_truth = COCO()
        ground_truth.dataset = {
            "info": {},
            "images": [{"id": image} for image in range(len(targets))],
            "categories": [{"id": class_id} for class_id in range(class_count)],
            "annotations": [row | {"id": index} for index, row in enumerate(to_coco_rows(targets), start=1)],
        }
        ground_truth.createIndex()
        results = ground_truth.loadRes([row | {"score": score} for row, score in zip(to_coco_rows(detections), scores)])
        evaluation = COCOeval(ground_truth, results, "bbox")
        evaluation.evaluate()
        evaluation.accumulate()
        evaluation.summarize()
    return dict(zip(("map50_95", "map50", "map75", "ap_small"), evaluation.stats.tolist()))
