import numpy as np
import pytest
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

from flawline.quality.average_precision import SIZES, MatchedDetections, compute_map
from tests.quality.synthetic_detections import make_detections, make_labels, make_random_images


def compute_coco_precision(detections, targets, class_count):
    """pycocotools' (IoUs, recalls, classes, sizes) table."""

    def iterate_annotations(box_sets):
        for image, item in enumerate(box_sets):
            for row, (left, top, right, bottom) in enumerate(item.boxes.astype(float)):
                box = {"bbox": [left, top, right - left, bottom - top], "area": (right - left) * (bottom - top)}
                yield item, row, {"image_id": image, "category_id": int(item.class_ids[row]), "iscrowd": 0, **box}

    ground_truth = COCO()
    ground_truth.dataset = {
        "info": {},
        "images": [{"id": image} for image in range(len(targets))],
        "categories": [{"id": class_id} for class_id in range(class_count)],
        "annotations": [{**box, "id": number} for number, (_, _, box) in enumerate(iterate_annotations(targets), 1)],
    }
    ground_truth.createIndex()
    results = ground_truth.loadRes(
        [{**box, "score": float(item.scores[row])} for item, row, box in iterate_annotations(detections)]
    )
    coco_eval = COCOeval(ground_truth, results, "bbox")
    coco_eval.evaluate()
    coco_eval.accumulate()
    return coco_eval.eval["precision"][..., -1]


@pytest.mark.parametrize(
    ("seed", "images", "classes", "false_positive_count"), [(0, 40, 4, 10), (1, 3, 6, 0), (2, 8, 1, 160)]
)
def test_map_matches_pycocotools_by_class_and_size(seed, images, classes, false_positive_count):
    detections, targets = make_random_images(seed, images, classes, false_positive_count)
    table = compute_coco_precision(detections, targets, classes + 1)
    for column, size in enumerate([None, *SIZES]):
        expected = table[..., column].mean(axis=1).T
        accuracy = MatchedDetections(detections, targets, classes + 1).compute_accuracy(size)
        np.testing.assert_allclose(np.nan_to_num(accuracy.ap, nan=-1), expected, atol=1e-6)
        if size is None:
            assert accuracy.map50_95 == pytest.approx(expected[expected >= 0].mean())
            assert accuracy.map50 == pytest.approx(expected[expected[:, 0] >= 0, 0].mean())


def test_image_weight_equals_repeating_image():
    detections, targets = make_random_images(3, 12, 1)
    detections = [
        make_detections(item.boxes, item.scores + image * 1e-5, item.class_ids) for image, item in enumerate(detections)
    ]
    weights = np.random.RandomState(0).randint(3, size=12)
    resampled_indices = np.repeat(np.arange(12), weights)
    repeated = compute_map(
        [detections[image] for image in resampled_indices], [targets[image] for image in resampled_indices], 1
    )
    np.testing.assert_allclose(
        MatchedDetections(detections, targets, 1).rank_classes()[0].compute_average_precision(weights[None]),
        repeated.ap,
        atol=1e-4,
    )


def test_map_is_zero_without_detections_or_labels():
    no_detections, one_detection = make_detections([], [], []), make_detections([0, 0, 9, 9], [0.9], [0])
    assert compute_map([no_detections], [make_labels([0, 0, 9, 9], [0])], 2).map50 == 0
    assert compute_map([one_detection], [make_labels([], [])], 2).map50_95 == 0
    assert compute_map([], [], 2).map50 == 0
    assert compute_map([one_detection], [make_labels([0, 0, 9, 9], [0])], 2).map50_95 == 1
