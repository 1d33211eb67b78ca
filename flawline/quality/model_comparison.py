"""The accuracy difference between two models, by a paired bootstrap over images."""

from __future__ import annotations

from typing import Iterator, NamedTuple, Sequence

import numpy as np

from flawline.bundle.metrics_schema import ClassRecall, Comparison, Interval, RecallStatus
from flawline.core.detections import Detections, Labels
from flawline.core.postprocess import Thresholds
from flawline.quality.average_precision import Accuracy, ClassRanking, MatchedDetections
from flawline.quality.confidence_bounds import SIGNIFICANCE_LEVEL, compute_binomial_cdf
from flawline.quality.confusion_matrix import get_detected_mask

MIN_BOXES = 20  # with fewer labels, a class's status cannot be "kept"
RECALL_TOLERANCE = 0.02  # rounding of scores near the threshold changes recall by about this much
_RESAMPLE_COUNT = 1000
_MAX_BATCH_ELEMENTS = 1_000_000  # resamples times detections, which bounds the memory of one batch


class _LabelCounts(NamedTuple):
    """(images, classes) arrays, or one class's totals."""

    total: np.ndarray
    reference_detected: np.ndarray
    candidate_detected: np.ndarray
    lost: np.ndarray  # detected by the reference only


def compare_models(
    reference: Sequence[Detections], candidate: Sequence[Detections], targets: Sequence[Labels], thresholds: Thresholds
) -> Comparison:
    """Compare two models' low-threshold detections on the same images. The intervals are deterministic."""
    reference_rankings, candidate_rankings = (
        MatchedDetections(detections, targets, len(thresholds.conf)).rank_classes()
        for detections in (reference, candidate)
    )
    unit_weights = np.ones((1, len(targets)), np.int32)
    reference_accuracy = Accuracy(_compute_ap(reference_rankings, unit_weights)[0])
    candidate_accuracy = Accuracy(_compute_ap(candidate_rankings, unit_weights)[0])
    counts = _count_labels(reference, candidate, targets, thresholds)
    row_size = max(len(targets), *(len(item.image_indices) for item in (*reference_rankings, *candidate_rankings)))
    map_losses, recall_losses = [], []
    for weights in _generate_resamples(len(targets), max(_MAX_BATCH_ELEMENTS // max(row_size, 1), 1)):
        ap_losses = _compute_ap(reference_rankings, weights) - _compute_ap(candidate_rankings, weights)
        map_losses += [Accuracy(loss).map50_95 for loss in ap_losses]
        label_counts = weights @ counts.total
        net_losses = weights @ (counts.reference_detected - counts.candidate_detected)
        recall_losses.append(net_losses / np.where(label_counts > 0, label_counts, np.nan))
    class_totals = np.sum(counts, axis=1)
    significance = SIGNIFICANCE_LEVEL / max(int(np.count_nonzero(class_totals[0])), 1)  # Bonferroni, over the classes
    return Comparison(
        images=len(targets),
        map50=(reference_accuracy.map50, candidate_accuracy.map50),
        map50_95=(reference_accuracy.map50_95, candidate_accuracy.map50_95),
        loss=_compute_interval(reference_accuracy.map50_95 - candidate_accuracy.map50_95, np.array(map_losses)),
        classes=[
            _compare_class_recall(_LabelCounts(*totals), losses[~np.isnan(losses)], significance)
            for totals, losses in zip(class_totals.T, np.concatenate(recall_losses).T)
        ],
    )


def _generate_resamples(image_count: int, batch_size: int) -> Iterator[np.ndarray]:
    """Yield (R, images) batches of how often each image occurs in a resample with replacement."""
    rng = np.random.RandomState(0)
    for offset in range(0, _RESAMPLE_COUNT, batch_size):
        samples = rng.randint(max(image_count, 1), size=(min(batch_size, _RESAMPLE_COUNT - offset), image_count))
        yield np.stack([np.bincount(sample, minlength=image_count) for sample in samples]).astype(np.int32)


def _compute_ap(rankings: list[ClassRanking], weights: np.ndarray) -> np.ndarray:
    """(R, classes, 10)"""
    return np.stack([ranking.compute_average_precision(weights) for ranking in rankings], axis=1)


def _count_labels(
    reference: Sequence[Detections], candidate: Sequence[Detections], targets: Sequence[Labels], thresholds: Thresholds
) -> _LabelCounts:
    conf = thresholds.conf
    counts = np.zeros((4, len(targets), len(conf)), np.int32)
    for image_index, (ground_truth, *pair) in enumerate(zip(targets, reference, candidate)):
        reference_mask, candidate_mask = (get_detected_mask(item.filter_by_score(conf), ground_truth) for item in pair)
        masks = np.ones_like(reference_mask), reference_mask, candidate_mask, reference_mask & ~candidate_mask
        for table, mask in zip(counts, masks):
            table[image_index] = np.bincount(ground_truth.class_ids[mask].astype(np.intp), minlength=len(conf))
    return _LabelCounts(*counts)


def _compare_class_recall(counts: _LabelCounts, losses: np.ndarray, significance: float) -> ClassRecall:
    """The status "lost" needs two tests to agree.

    The bootstrap allows for correlation within an image but is unreliable on a tiny sample. The sign test is exact on
    a tiny sample but assumes independent labels.
    """
    total, reference_detected, candidate_detected, lost = map(int, counts)
    if total == 0:
        return ClassRecall(0, 0.0, 0.0, Interval(0.0, 0.0, 0.0), "unproven")
    gained = candidate_detected - reference_detected + lost
    is_lost = (
        np.quantile(losses, significance) > RECALL_TOLERANCE
        and compute_binomial_cdf(gained, gained + lost, 0.5)[-1] <= significance
    )
    status: RecallStatus = "lost" if is_lost else "kept" if total >= MIN_BOXES else "unproven"
    loss = _compute_interval((reference_detected - candidate_detected) / total, losses)
    return ClassRecall(total, reference_detected / total, candidate_detected / total, loss, status)


def _compute_interval(value: float, resampled_values: np.ndarray) -> Interval:
    low, high = np.quantile(resampled_values, [SIGNIFICANCE_LEVEL / 2, 1 - SIGNIFICANCE_LEVEL / 2])
    return Interval(value, float(low), float(high))
