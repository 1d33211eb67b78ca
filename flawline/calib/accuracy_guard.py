"""The accuracy guard: comparing a bundle's INT8 graphs with FP32 on holdout images, which calibration did not use."""

from __future__ import annotations

from pathlib import Path
from typing import Sequence

from flawline.bundle.bundle import Bundle
from flawline.bundle.int8_schema import GuardResult, QuantizationMethod
from flawline.bundle.metrics_schema import Comparison
from flawline.bundle.names import SIMULATED_BACKEND
from flawline.calib.dataset import CalibrationDataset
from flawline.core.detections import Detections
from flawline.core.postprocess import SCORING_CONF, Selector
from flawline.parity.detection_diff import count_changed
from flawline.parity.golden import GoldenSet
from flawline.quality.model_comparison import compare_models
from flawline.runtime.backends.base import Backend
from flawline.runtime.batch_inference import predict_images

# Without labels the loss of mAP cannot be measured, so INT8 must agree closely with FP32 on enough detections.
MAX_CHANGED_FRACTION = 0.05
MIN_DETECTIONS = 100
MIN_DETECTED_BOXES = 50  # labelled boxes that FP32 detects; with fewer, a loss of mAP within the budget shows nothing
_MAX_UNLABELLED_IMAGES = 500


class AccuracyGuard:
    """Runs FP32 once on the holdout: the validation split, or else the images that have none of `excluded_hashes`."""

    def __init__(
        self,
        bundle: Bundle,
        fp32: Backend,
        source: CalibrationDataset,
        excluded_hashes: set[str],
        budget: float,
        method: QuantizationMethod,
    ) -> None:
        self._bundle, self._validation, self._budget, self._method = bundle, source.validation, budget, method
        self._unlabelled_paths = [] if source.validation else _select_holdout(bundle, source, excluded_hashes)
        self._reference = self._predict_holdout(fp32, "fp32")

    def check_backend(self, int8: Backend) -> GuardResult:
        """Return whether the INT8 graph that this backend runs is accurate enough."""
        manifest, candidate = self._bundle.manifest, self._predict_holdout(int8, "int8")
        conf = manifest.thresholds.conf
        pairs = [(x.filter_by_score(conf), y.filter_by_score(conf)) for x, y in zip(self._reference, candidate)]
        detection_count = sum(len(reference) for reference, _ in pairs)
        changed = sum(count_changed(*pair) for pair in pairs) / max(detection_count, 1)
        targets = self._validation.targets if self._validation else []
        comparison = None
        if any(map(len, targets)):
            comparison = compare_models(self._reference, candidate, targets, manifest.thresholds)
            accepted, description = _check_accuracy(comparison, manifest.classes, self._budget)
            unproven_cause = _describe_insufficient_boxes(comparison) if accepted else None
        else:
            accepted, description = _check_agreement(detection_count, changed)
            unproven_cause = _describe_insufficient_detections(detection_count)
        if unproven_cause:
            reason = f"INT8 is unproven, so FP16 is the default: {unproven_cause}"
            return GuardResult(changed, comparison, is_conclusive=False, accepted=False, reason=reason)
        is_tensorrt = int8.name == SIMULATED_BACKEND
        reason = f"{'For TensorRT' if is_tensorrt else 'On the CPU'}, INT8 {description}"
        if not accepted:
            action = "More --steps of QAT" if self._method == "qat" else "Fine-tuning with `flawline qat BUNDLE DATA`"
            reason += f" FP16 is the default{'' if is_tensorrt else ' on CPUs'}. {action} may recover the accuracy."
        return GuardResult(changed, comparison, is_conclusive=True, accepted=accepted, reason=reason)

    def _predict_holdout(self, backend: Backend, precision: str) -> list[Detections]:
        if self._validation:
            return self._validation.predict(self._bundle, backend, precision)
        manifest, description = self._bundle.manifest, f"Running {precision} on the holdout images ({backend.name})"
        selector = Selector(SCORING_CONF, manifest.thresholds.iou, is_capped=True)
        predictions = predict_images(backend, manifest.input, selector, self._unlabelled_paths, description)
        return [prediction.detections for prediction in predictions]


def _select_holdout(bundle: Bundle, source: CalibrationDataset, excluded_hashes: set[str]) -> list[Path]:
    golden = GoldenSet.load(bundle)
    excluded_hashes = excluded_hashes | golden.image_hashes
    paths = [image.path for image in source.candidates if image.image_hashes.isdisjoint(excluded_hashes)]
    return [*golden.paths, *paths[:: -(-len(paths) // _MAX_UNLABELLED_IMAGES) or 1]]


def _check_accuracy(comparison: Comparison, classes: Sequence[str], budget: float) -> tuple[bool, str]:
    """Return whether the loss of mAP is within `budget` and no class loses recall, and a description."""
    loss, recalls = comparison.loss, list(zip(classes, comparison.classes))
    is_within_budget = loss.value <= budget
    description = (
        f"changes mAP50-95 by {-100 * loss.value:+.2f} points (95% interval {-100 * loss.high:+.2f} to "
        f"{-100 * loss.low:+.2f}) on {comparison.images} validation images, "
        f"{'within' if is_within_budget else 'past'} the budget of {100 * budget:g}."
    )
    lost = [
        f"{name} ({recall.before:.0%} to {recall.after:.0%})" for name, recall in recalls if recall.status == "lost"
    ]
    if lost:
        description += f" Recall clearly falls for {', '.join(lost)}."
    if unproven := [name for name, recall in recalls if recall.status == "unproven"]:
        description += f" Unproven, with too few boxes: {', '.join(unproven)}."
    return is_within_budget and not lost, description


def _check_agreement(detection_count: int, changed: float) -> tuple[bool, str]:
    """Return whether the `changed` fraction of FP32's detections is within the limit, and a description."""
    accepted = changed <= MAX_CHANGED_FRACTION
    return accepted, (
        f"changes {changed:.1%} of FP32's {detection_count} detections on the holdout images, "
        f"{'within' if accepted else 'past'} the limit of {MAX_CHANGED_FRACTION:.0%}; its mAP needs labels."
    )


def _describe_insufficient_boxes(comparison: Comparison) -> str | None:
    detected_count = round(sum(recall.boxes * recall.before for recall in comparison.classes))
    if detected_count >= MIN_DETECTED_BOXES:
        return None
    return (
        f"FP32 detects only {detected_count} of the validation boxes, and the accuracy guard needs "
        f"{MIN_DETECTED_BOXES}. Label more images."
    )


def _describe_insufficient_detections(detection_count: int) -> str | None:
    if detection_count >= MIN_DETECTIONS:
        return None
    return (
        f"there are no labelled validation images, and the holdout images have {detection_count} detections where the "
        f"accuracy guard needs {MIN_DETECTIONS}. Calibrate with labels or with more images."
    )
