"""Random labels with noisy detections."""

import numpy as np

from flawline.core.detections import Detections, Labels


def make_detections(boxes, scores, class_ids):
    order = np.argsort(-np.asarray(scores, np.float32), kind="stable")
    detections = Detections(np.float32(boxes).reshape(-1, 4), np.float32(scores), np.asarray(class_ids, np.intp))
    return detections.take(order)


def make_labels(boxes, class_ids):
    return Labels(np.float32(boxes).reshape(-1, 4), np.asarray(class_ids, np.intp))


def make_random_boxes(rng, count):
    corners = rng.uniform(0, 300, (count, 2))
    return np.hstack([corners, corners + np.exp(rng.uniform(2.3, 5.3, (count, 1))) * rng.uniform(0.7, 1.3, 2)])


def make_random_images(seed, image_count, class_count, false_positive_count=10):
    rng = np.random.RandomState(seed)
    detections, targets = [], []
    for _ in range(image_count):
        count = rng.randint(7)
        boxes, class_ids = make_random_boxes(rng, count), rng.randint(class_count, size=count)
        repeated_boxes = np.repeat(boxes, 2, axis=0)
        detected_boxes = repeated_boxes + rng.normal(0, 0.07, repeated_boxes.shape) * np.tile(
            repeated_boxes[:, 2:] - repeated_boxes[:, :2], 2
        )
        scores = np.append(rng.beta(2, 2, len(detected_boxes)), rng.beta(1, 8, false_positive_count)).round(3) + 0.001
        ids = np.append(np.repeat(class_ids, 2), rng.randint(class_count, size=false_positive_count))
        detections.append(
            make_detections(np.vstack([detected_boxes, make_random_boxes(rng, false_positive_count)]), scores, ids)
        )
        targets.append(make_labels(boxes, class_ids))
    return detections, targets
