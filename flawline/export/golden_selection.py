"""Selection of the golden images."""

from __future__ import annotations

from pathlib import Path
from typing import Iterable

from flawline.bundle.bundle import Bundle
from flawline.calib.dataset import CalibrationDataset
from flawline.calib.image_selection import select_stratified
from flawline.data.dataset import Sample
from flawline.evaluation.validation_set import ValidationSet
from flawline.runtime.backends.base import Backend

GOLDEN_IMAGE_COUNT = 24  # more if needed to cover every class
_GOOD_PART = -1  # in place of a class id


def select_golden_images(bundle: Bundle, source: CalibrationDataset, fp32: Backend) -> list[Path]:
    """Select validation images that cover each class, both as labelled and as detected, and include good parts.

    Training images only cover a class that validation lacks. At most a third of an unlabelled directory is used.
    """
    dataset = source.dataset
    if dataset is None:
        groups = [_make_groups(image.class_ids, ()) for image in source.candidates]
        indices = select_stratified(groups, min(GOLDEN_IMAGE_COUNT, len(groups) // 3))
        return [source.candidates[index].path for index in indices]
    samples = _select_by_class(dataset.val or dataset.test, 3 * GOLDEN_IMAGE_COUNT)
    covered_class_ids = set().union(*map(_get_class_ids, samples))
    samples += _select_by_class(
        [sample for sample in dataset.train if not covered_class_ids.issuperset(_get_class_ids(sample))], 0
    )
    predictions = (source.validation or ValidationSet(dataset)).predict(bundle, fp32, "fp32", samples)
    conf = bundle.manifest.thresholds.conf
    groups = [
        _make_groups(detections.filter_by_score(conf).class_ids.tolist(), _get_class_ids(sample))
        for sample, detections in zip(samples, predictions)
    ]
    return [samples[index].path for index in select_stratified(groups, GOLDEN_IMAGE_COUNT)]


def _make_groups(detected_class_ids: Iterable[int], labelled_class_ids: Iterable[int]) -> list[tuple[str, int]]:
    groups = [("detected", class_id) for class_id in sorted(set(detected_class_ids))]
    return [*groups, *(("labelled", class_id) for class_id in labelled_class_ids)] or [("labelled", _GOOD_PART)]


def _get_class_ids(sample: Sample) -> list[int]:
    return sorted(set(sample.class_ids.tolist()))


def _select_by_class(samples: list[Sample], count: int) -> list[Sample]:
    groups = [_get_class_ids(sample) or [_GOOD_PART] for sample in samples]
    return [samples[index] for index in select_stratified(groups, count)]
