"""The accuracy of a candidate checkpoint relative to the original, on one split."""

from __future__ import annotations

import logging
from pathlib import Path
from typing import Iterator, Sequence

from flawline.bundle.metrics_schema import Comparison
from flawline.core.detections import Detections
from flawline.core.image_io import read_image
from flawline.core.postprocess import DEFAULT_CONF, DEFAULT_IOU, SCORING_CONF, Thresholds
from flawline.core.progress import track_progress
from flawline.core.schema import Record
from flawline.data.dataset import Sample
from flawline.model.checkpoint import Checkpoint
from flawline.quality.confusion_matrix import get_detected_mask
from flawline.quality.model_comparison import compare_models
from flawline.train.validation import detect_frame

logger = logging.getLogger(__name__)

_MIN_RECALL_RATIO = 0.5  # a class that keeps less of its recall has collapsed, even if that is not significant
_MIN_DETECTED_BOXES = 3  # of a class, for _MIN_RECALL_RATIO to apply


class AccuracyDelta(Record, frozen=True):
    comparison: Comparison
    collapsed: list[str]  # class names

    @property
    def map_drop(self) -> float:
        """The larger of the drops in mAP50 and mAP50-95."""
        return max(baseline - candidate for baseline, candidate in (self.comparison.map50, self.comparison.map50_95))

    def is_within(self, budget: float) -> bool:
        return self.map_drop <= budget and not self.collapsed

    def __str__(self) -> str:
        deltas = [
            100 * (candidate - baseline) for baseline, candidate in (self.comparison.map50, self.comparison.map50_95)
        ]
        text = f"mAP50 {deltas[0]:+.1f} and mAP50-95 {deltas[1]:+.1f} points"
        return text + (f"; recall collapses for {', '.join(self.collapsed)}" if self.collapsed else "")


class FalseRejects(Record, frozen=True):
    """How many of some defect-free images have a detection at DEFAULT_CONF."""

    images: int
    before: int  # with the original
    after: int


def count_false_rejects(original: Checkpoint, candidate: Checkpoint, good_paths: Sequence[Path]) -> FalseRejects:
    samples = list(map(Sample.from_good_image, good_paths))
    before, after = (
        sum(
            len(detections) > 0 for detections, _ in predict_samples(model, samples, DEFAULT_CONF, "Scoring good parts")
        )
        for model in (original, candidate)
    )
    return FalseRejects(len(samples), before, after)


class BaselineComparator:
    def __init__(self, original: Checkpoint, samples: Sequence[Sample]) -> None:
        self.samples, self._classes = samples, original.classes
        predictions = list(predict_samples(original, samples, SCORING_CONF, "Scoring the original"))
        self._baseline_detections = [detections for detections, _ in predictions]
        self._ground_truth = [sample.get_pixel_labels(shape) for sample, (_, shape) in zip(samples, predictions)]

    def count_detected_boxes(self) -> int:
        """Count the ground-truth boxes that the original detects."""
        pairs = zip(self._baseline_detections, self._ground_truth)
        return sum(
            int(get_detected_mask(detections.filter_by_score(DEFAULT_CONF), ground_truth).sum())
            for detections, ground_truth in pairs
        )

    def compare_checkpoint(self, checkpoint: Checkpoint) -> AccuracyDelta:
        candidate = [
            detections
            for detections, _ in predict_samples(checkpoint, self.samples, SCORING_CONF, "Scoring the smaller model")
        ]
        thresholds = Thresholds([DEFAULT_CONF] * len(self._classes), DEFAULT_IOU, [])
        comparison = compare_models(self._baseline_detections, candidate, self._ground_truth, thresholds)
        collapsed = [
            name
            for name, recall in zip(self._classes, comparison.classes)
            if recall.status == "lost"
            or (
                round(recall.before * recall.boxes) >= _MIN_DETECTED_BOXES
                and recall.after < _MIN_RECALL_RATIO * recall.before
            )
        ]
        return AccuracyDelta(comparison, collapsed)


def predict_samples(
    checkpoint: Checkpoint, samples: Sequence[Sample], conf: float, description: str
) -> Iterator[tuple[Detections, tuple[int, ...]]]:
    """Yield each image's detections, in its own pixels, and its shape."""
    for sample in track_progress(samples, description):
        frame = read_image(sample.path, checkpoint.spec.bit_depth)
        yield detect_frame(checkpoint.network, frame, checkpoint.spec, conf, checkpoint.nms_iou), frame.shape
