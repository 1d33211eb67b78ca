"""Detections and validation metrics of a PyTorch network, through the runtime's inference pipeline."""

from __future__ import annotations

import math
from typing import NamedTuple, Sequence

import numpy as np
import torch

from flawline.core.boxes import box_iou
from flawline.core.detections import Detections, Labels
from flawline.core.inference import InferenceRunner, make_request
from flawline.core.input_spec import InputSpec
from flawline.core.postprocess import DEFAULT_CONF, DEFAULT_IOU, SCORING_CONF, Selector
from flawline.model.network import Network, normalize_images
from flawline.quality.average_precision import compute_map
from flawline.quality.confusion_matrix import MATCH_IOU, get_detected_mask
from flawline.train.augment import AugmentationConfig
from flawline.train.config import TrainingConfig
from flawline.train.dataloader import BatchDataset
from flawline.train.image_cache import CachedImageDataset
from flawline.train.loss import compute_detection_loss

_BATCH_PIXELS = 1 << 19
_LOSS_PIXELS = 1 << 21  # the size of the subset on which the validation loss is computed


class ValidationMetrics(NamedTuple):
    map50: float
    map50_95: float
    precision: float  # over all boxes, at DEFAULT_CONF and an IoU of 0.5
    recall: float
    val_loss: float
    false_reject: float | None = None  # the fraction of defect-free images with a detection at DEFAULT_CONF
    auroc: float | None = None  # the probability that a labelled defect outscores a defect-free image


class TorchBackend:
    """An `InferenceBackend` for a network in evaluation mode."""

    def __init__(self, network: Network, spec: InputSpec, batch_size: int = 1) -> None:
        self._network = network
        self.images = np.zeros((batch_size, *spec.size_hw, 3), np.uint8)

    def find_candidates(self, min_score: float) -> list[tuple[np.ndarray, np.ndarray]]:
        return list(zip(*self._network.predict_raw(self.images)))


def predict_dataset(
    network: Network, image_dataset: CachedImageDataset, indices: Sequence[int], conf: float, iou: float = DEFAULT_IOU
) -> list[Detections]:
    """Return the detections of the images at `indices`, in the pixels of the cached images."""
    spec, selector = image_dataset.spec, Selector(conf, iou, is_capped=True)
    batch_size = max(1, min(len(indices), _BATCH_PIXELS // (spec.size_hw[0] * spec.size_hw[1])))
    runner = InferenceRunner(TorchBackend(network, spec, batch_size), spec)
    detections = []
    for offset in range(0, len(indices), batch_size):
        frames = [image_dataset[index][0] for index in indices[offset : offset + batch_size]]
        outputs = runner.run([make_request(frame, spec, selector.min_score) for frame in frames])
        detections += [output.select(selector) for output in outputs]
    return detections


def detect_frame(
    network: Network, frame: np.ndarray, spec: InputSpec, conf: float, iou: float = DEFAULT_IOU
) -> Detections:
    """Return one frame's detections, in its own pixels."""
    selector, runner = Selector(conf, iou, is_capped=True), InferenceRunner(TorchBackend(network, spec), spec)
    return runner.run([make_request(frame, spec, selector.min_score)])[0].select(selector)


def validate_network(
    network: Network,
    image_dataset: CachedImageDataset,
    config: TrainingConfig,
    good_images: CachedImageDataset | None = None,
) -> ValidationMetrics:
    """`good_images` count only toward `false_reject` and `auroc`, beside the defect-free images of `image_dataset`."""
    indices = range(len(image_dataset))
    predictions = predict_dataset(network, image_dataset, indices, SCORING_CONF, config.nms_iou or DEFAULT_IOU)
    ground_truth = [image_dataset[index][1] for index in indices]
    accuracy = compute_map(predictions, ground_truth, network.architecture.class_count)
    good_predictions = [detections for detections, labels in zip(predictions, ground_truth) if not len(labels)]
    if good_images:
        good_predictions += predict_dataset(network, good_images, range(len(good_images)), SCORING_CONF)
    good_scores = np.array([detections.scores.max(initial=0) for detections in good_predictions])
    auroc = compute_auroc(predictions, ground_truth, good_scores) if good_predictions else None
    predictions = [detections.filter_by_score(DEFAULT_CONF) for detections in predictions]
    true_positive_count = sum(int(mask.sum()) for mask in map(get_detected_mask, predictions, ground_truth))
    return ValidationMetrics(
        map50=accuracy.map50,
        map50_95=accuracy.map50_95,
        precision=true_positive_count / max(1, sum(map(len, predictions))),
        recall=true_positive_count / max(1, sum(map(len, ground_truth))),
        val_loss=_compute_validation_loss(network, image_dataset, config),
        false_reject=float(np.mean(good_scores >= DEFAULT_CONF)) if good_predictions else None,
        auroc=auroc,
    )


def compute_auroc(predictions: Sequence[Detections], ground_truth: Sequence[Labels], good_scores: np.ndarray) -> float:
    """Return the probability that a labelled box has a higher score than a defect-free image; ties count half.

    A box's score is that of its best matching detection of any class, since any detection fails a part.
    """
    box_scores = [
        ((box_iou(labels.boxes, detections.boxes) >= MATCH_IOU) * detections.scores).max(axis=1, initial=0)
        for detections, labels in zip(predictions, ground_truth)
    ]
    ranks = [np.searchsorted(np.sort(good_scores), np.concatenate(box_scores), side) for side in ("left", "right")]
    return float(np.mean(ranks)) / len(good_scores)


@torch.inference_mode()
def _compute_validation_loss(network: Network, image_dataset: CachedImageDataset, config: TrainingConfig) -> float:
    """Return the mean loss on a fixed random subset without augmentation; a tiled image contributes one tile."""
    spec, device = image_dataset.spec, next(network.parameters()).device
    input_pixels = math.prod(spec.size_hw)
    sample_count = min(len(image_dataset), max(1, _LOSS_PIXELS // input_pixels))
    batch_size = min(sample_count, max(1, _BATCH_PIXELS // input_pixels))
    identity = AugmentationConfig(
        spec.size_hw, spec.pad_value, spec.framing.tiled, mosaic=0, zoom=0, shift=0, flip="none", light=0
    )
    batches = BatchDataset(image_dataset, np.arange(len(image_dataset)), identity, batch_size, seed=0)
    losses = []
    for start_index in range(0, sample_count - batch_size + 1, batch_size):
        batch = batches[start_index].to(device)
        head_output = network(normalize_images(batch.images))
        with torch.autocast(device.type, enabled=False):
            losses.append(float(compute_detection_loss(head_output, batch, config).sum()))
    return float(np.mean(losses))
