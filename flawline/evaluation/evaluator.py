"""Evaluating one precision of a bundle at any thresholds and rules, from one inference pass."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Sequence, Union

import msgspec
import numpy as np

from flawline.bundle.bundle import Bundle
from flawline.bundle.manifest import Manifest
from flawline.bundle.metrics_schema import Claim, ClassAccuracy, Evaluation, LargeFrames
from flawline.bundle.writer import BundleWriter
from flawline.core.acceptance_rules import NO_RULES
from flawline.core.anomaly import AnomalyMap, AnomalyScorer, build_anomaly_map
from flawline.core.boxes import box_area
from flawline.core.detections import Detections, Labels, make_empty_detections
from flawline.core.errors import InspectionError
from flawline.core.files import make_printable
from flawline.core.inference import InferenceOutput
from flawline.core.postprocess import SCORING_CONF, Selector, Thresholds
from flawline.quality.average_precision import SIZES, MatchedDetections
from flawline.quality.confusion_matrix import compute_confusion_matrix
from flawline.quality.defects import DefectSet, compute_violation_scores
from flawline.quality.error_rates import RateEstimator, collect_trials, compute_curve
from flawline.quality.mistakes import Mistake, Mistakes, find_label_errors, round_box
from flawline.quality.parts import Parts
from flawline.quality.report.mistake_crops import write_mistake_crops
from flawline.runtime.backends.base import Backend
from flawline.runtime.batch_inference import inspect_images

ImageResult = Union[InferenceOutput, InspectionError]  # an error where the line would refuse the image


@dataclass(frozen=True, eq=False)
class Verdicts:
    """What the line would do with each part at one set of thresholds."""

    detections: list[Detections]  # of each image, exactly as the Detector gives them
    violation_scores: np.ndarray  # (parts, classes), above 0 where the class's rule fails the part
    is_rejected: np.ndarray  # (parts,) the verdict is "fail" or "error"
    anomaly_scores: np.ndarray  # (images,) 0 without an anomaly head
    is_anomalous: np.ndarray  # (parts,)


class PrecisionEvaluator:
    """Holds each image's candidates, so that it needs neither the backend nor the pixels."""

    def __init__(
        self,
        parts: Parts,
        results: Sequence[ImageResult],
        precision: str,
        backend_name: str,
        iou: float,
        scorer: AnomalyScorer | None = None,
    ) -> None:
        """`results` has each image's output, or the error for which the line would refuse it."""
        outputs = [None if isinstance(result, InspectionError) else result for result in results]
        images = [image._replace(output=output) for image, output in zip(parts.images, outputs)]
        self.parts, self.precision, self.backend_name = Parts(images, parts.part_indices), precision, backend_name
        self.results, self._iou, self._scorer = results, iou, scorer
        self.refused_mask = np.array([output is None for output in outputs], bool)
        self.large_frames = LargeFrames.from_grids(output.grid for output in outputs if output)
        self._verdicts: dict[bytes, Verdicts] = {}

    @classmethod
    def from_backend(
        cls,
        bundle: Bundle,
        backend: Backend,
        precision: str,
        parts: Parts,
        min_score: float = SCORING_CONF,
        cached_results: dict[Path, ImageResult] | None = None,
    ) -> PrecisionEvaluator:
        """Run `backend` once on each image. Raises InspectionError if the line would refuse every labelled image.

        Images in `cached_results` are not run again, and the others are added to it.
        """
        thresholds, cached_results = bundle.manifest.thresholds, {} if cached_results is None else cached_results
        paths = [image.path for image in parts.images if image.path not in cached_results]
        min_score = min(min_score, SCORING_CONF, *thresholds.conf)
        for inspection in inspect_images(bundle, backend, precision, min_score, paths, f"Evaluating {precision}"):
            result = inspection.error or inspection.output
            assert result is not None
            cached_results[inspection.path] = result
        results = [cached_results[image.path] for image in parts.images]
        labelled = [(image.path, result) for image, result in zip(parts.images, results) if image.labelled]
        errors = [(path, result) for path, result in labelled if isinstance(result, InspectionError)]
        if errors and len(errors) == len(labelled):
            path, error = errors[0]
            raise InspectionError(f"is refused, like every labelled image: {error.cause}", error.remedy, path)
        head = bundle.manifest.anomaly
        return cls(parts, results, precision, backend.name, thresholds.iou, head.scorer if head else None)

    @property
    def targets(self) -> list[Labels]:
        return [image.ground_truth for image in self.parts.images if image.labelled]

    @property
    def scoring_detections(self) -> list[Detections]:
        """The detections at SCORING_CONF, in the order of `targets`."""
        return self._filter_labelled(self._low_threshold_detections)

    @cached_property
    def _low_threshold_detections(self) -> list[Detections]:
        return self._select_detections(Selector(SCORING_CONF, self._iou, is_capped=True))

    def get_applicable_claim(self, manifest: Manifest, thresholds: Thresholds) -> Claim | None:
        applies = manifest.claim_applies(self.precision, thresholds, self.backend_name, self.large_frames)
        return manifest.claim if applies else None

    def get_verdicts(self, thresholds: Thresholds) -> Verdicts:
        key = msgspec.json.encode(thresholds)
        if key not in self._verdicts:
            detections = self._select_detections(Selector.from_thresholds(thresholds))
            scores = self._compute_part_scores(detections, thresholds)
            maps = (self._build_anomaly_map(*pair, thresholds) for pair in enumerate(detections))
            anomaly_scores = np.array([item.score if item else 0 for item in maps])
            is_anomalous = self.parts.reduce_max(anomaly_scores) >= 1
            is_rejected = scores.any(axis=1) | self.parts.reduce_max(self.refused_mask) | is_anomalous
            self._verdicts[key] = Verdicts(detections, scores, is_rejected, anomaly_scores, is_anomalous)
        return self._verdicts[key]

    def find_defects(self, thresholds: Thresholds) -> DefectSet:
        return DefectSet.from_parts(self.parts, thresholds, self.refused_mask)

    def get_missed_mask(self, defects: DefectSet, thresholds: Thresholds) -> np.ndarray:
        """(defects,) whether a part with only that defect would pass."""
        return defects.compute_scores(self.get_verdicts(thresholds).detections, thresholds).max(axis=1) == 0

    def compute_tuning_scores(self, defects: DefectSet, thresholds: Thresholds) -> tuple[np.ndarray, np.ndarray]:
        """(defects, classes) and (parts, classes): the highest threshold at which the class fails each."""
        detections = self._low_threshold_detections
        if thresholds.benign:
            detections = self._select_detections(Selector(SCORING_CONF, self._iou, thresholds.benign, is_capped=True))
        # A class with no tolerance also fails a part from an anchor where another class scores higher.
        anchor_scores = np.zeros((len(self.results), len(thresholds.conf)), np.float32)
        for scores, image in zip(anchor_scores, self.parts.images):
            for tile in image.output.candidates if image.output else []:
                np.maximum(scores, tile.scores.max(axis=0, initial=0), out=scores)
        anchor_scores[:, [*thresholds.benign, *(thresholds.rules or NO_RULES).tolerated_class_ids]] = 0
        part_scores = np.maximum(
            self._compute_part_scores(detections, thresholds), self.parts.reduce_max(anchor_scores)
        )
        return defects.compute_scores(detections, thresholds), part_scores

    def compute_evaluation(self, bundle: Bundle, description: str, thresholds: Thresholds | None = None) -> Evaluation:
        """Box metrics come from the labelled images, and rates from all. Default `thresholds`: the bundle's."""
        manifest, parts, targets = bundle.manifest, self.parts, self.targets
        names, thresholds = manifest.classes, thresholds or manifest.thresholds
        verdicts, defects = self.get_verdicts(thresholds), self.find_defects(thresholds)
        is_defective = parts.get_defective_mask(thresholds)
        matches = MatchedDetections(self.scoring_detections, targets, len(names))
        accuracy, accuracy_by_size = (
            matches.compute_accuracy(),
            {size: matches.compute_accuracy(size) for size in SIZES},
        )
        confusion = compute_confusion_matrix(self._filter_labelled(verdicts.detections), targets, len(names))
        hit_counts, label_counts = confusion.diagonal()[:-1], confusion[:-1].sum(axis=1)
        detection_counts = confusion[:, :-1].sum(axis=0)
        is_defect_class = ~np.isin(np.arange(len(names)), thresholds.benign)

        estimator = RateEstimator(parts, manifest, bundle.read_training_hashes(), thresholds)
        claim = self.get_applicable_claim(manifest, thresholds)
        trials = collect_trials(
            names, claim, defects, self.get_missed_mask(defects, thresholds), is_defective, verdicts.is_rejected
        )
        defect_scores, part_scores = self.compute_tuning_scores(defects, thresholds)
        part_scores = np.maximum(part_scores.max(axis=1), parts.reduce_max(self.refused_mask) | verdicts.is_anomalous)
        return Evaluation(
            images=len(targets),
            map50=accuracy.map50,
            map50_95=accuracy.map50_95,
            recall=_compute_ratio(hit_counts[is_defect_class].sum(), label_counts[is_defect_class].sum()) or 0.0,
            classes=[
                ClassAccuracy(
                    name=name,
                    boxes=int(label_counts[index]),
                    precision=_compute_ratio(hit_counts[index], detection_counts[index]),
                    recall=_compute_ratio(hit_counts[index], label_counts[index]),
                    ap50=_replace_nan(accuracy.ap[index, 0]),
                    ap50_95=_replace_nan(accuracy.ap[index].mean()),
                    ap_by_size={size: _replace_nan(item.ap[index].mean()) for size, item in accuracy_by_size.items()},
                    single_defect_escape=estimator.estimate_rate(trials.classes[index])
                    if is_defect_class[index]
                    else None,
                    false_rejects=int(np.count_nonzero(verdicts.violation_scores[~is_defective, index])),
                )
                for index, name in enumerate(names)
            ],
            confusion=confusion.tolist(),
            escape=estimator.estimate_rate(trials.escape),
            false_reject=estimator.estimate_rate(trials.false_reject),
            curve=compute_curve(
                part_scores[is_defective],
                part_scores[~is_defective],
                defect_scores[defects.sample.overall].max(axis=1),
                thresholds,
            ),
            backend=self.backend_name,
            data=description,
            single_defect_escape=estimator.estimate_rate(trials.single_defect_escape),
            refused_images=int(self.refused_mask.sum()),
            validation_boxes=next(filter(None, (item.validation_boxes for item in manifest.accuracy.values())), None),
            contradictions=estimator.find_contradictions(trials),
            large_frames=self.large_frames,
            anomaly_false_rejects=int(verdicts.is_anomalous[~is_defective].sum()) if self._scorer else None,
            anomaly_rejects=int(verdicts.is_anomalous[is_defective].sum()) if self._scorer else None,
        )

    def find_mistakes(self, classes: Sequence[str], thresholds: Thresholds) -> Mistakes:
        parts, verdicts, defects = self.parts, self.get_verdicts(thresholds), self.find_defects(thresholds)
        sources = [make_printable(str(image.path)) for image in parts.images]
        missed_defects = []
        for index in np.flatnonzero(self.get_missed_mask(defects, thresholds)).tolist():
            image_index, class_id, label_indices = defects.defects[index]
            boxes = parts.images[image_index].ground_truth.boxes[label_indices]
            missed_defects.append(
                Mistake(
                    "missed defect" if verdicts.is_rejected[defects.part_indices[index]] else "escape",
                    sources[image_index],
                    round_box(np.append(boxes[:, :2].min(axis=0), boxes[:, 2:].max(axis=0))),
                    label=classes[class_id],
                )
            )
        false_rejects: dict[int, Mistake] = {}
        for index in np.flatnonzero(~parts.get_defective_mask(thresholds)[parts.part_indices]).tolist():
            result, detections = self.results[index], verdicts.detections[index]
            if isinstance(result, InspectionError):
                mistake = Mistake("refused", sources[index], error=make_printable(result.cause))
            elif violations := parts.images[index].find_violations(detections, thresholds):
                best = max((i for violation in violations for i in violation.indices), key=detections.scores.item)
                detected, score = classes[detections.class_ids[best]], round(detections.scores.item(best), 4)
                mistake = Mistake(
                    "false reject", sources[index], round_box(detections.boxes[best]), None, detected, score
                )
            elif verdicts.anomaly_scores[index] >= 1 and (
                anomaly := self._build_anomaly_map(index, detections, thresholds)
            ):
                regions = anomaly.find_regions()
                box = round_box(regions[box_area(regions).argmax()])
                mistake = Mistake("false reject", sources[index], box, None, "(anomaly)", round(anomaly.score, 4))
            else:
                continue
            false_rejects.setdefault(parts.part_indices[index], mistake)
        return Mistakes(
            sorted(missed_defects, key=lambda mistake: mistake.kind != "escape"),
            sorted(false_rejects.values(), key=lambda mistake: -(mistake.score or 1)),
            find_label_errors(parts.images, self._low_threshold_detections, classes),
        )

    def record_evaluation(self, writer: BundleWriter, description: str, selected_model: bool = False) -> Evaluation:
        """Store the evaluation at the writer's thresholds, with the crops of its mistakes for the report.

        `selected_model` says that these are the validation images that selected the checkpoint.
        """
        manifest, evaluation = writer.manifest, self.compute_evaluation(writer, description)
        if selected_model and evaluation.validation_boxes is None:
            evaluation = msgspec.structs.replace(evaluation, validation_boxes=sum(map(len, self.targets)))
        writer.update_manifest(accuracy={**manifest.accuracy, self.precision: evaluation})
        write_mistake_crops(
            writer, self.precision, self.find_mistakes(manifest.classes, manifest.thresholds), self.parts
        )
        return evaluation

    def _build_anomaly_map(self, index: int, detections: Detections, thresholds: Thresholds) -> AnomalyMap | None:
        if self._scorer is None or (output := self.parts.images[index].output) is None:
            return None
        return build_anomaly_map(output.anomaly_outputs, output.grid, self._scorer, detections, thresholds)

    def _select_detections(self, selector: Selector) -> list[Detections]:
        return [
            image.output.select(selector) if image.output else make_empty_detections() for image in self.parts.images
        ]

    def _filter_labelled(self, detections: Sequence[Detections]) -> list[Detections]:
        return [item for item, image in zip(detections, self.parts.images) if image.labelled]

    def _compute_part_scores(self, detections: Sequence[Detections], thresholds: Thresholds) -> np.ndarray:
        scores = [compute_violation_scores(*pair, thresholds) for pair in zip(self.parts.images, detections)]
        return self.parts.reduce_max(np.array(scores))


def _compute_ratio(count: int, total: int) -> float | None:
    return float(count / total) if total else None


def _replace_nan(value: float) -> float | None:
    return None if np.isnan(value) else float(value)
