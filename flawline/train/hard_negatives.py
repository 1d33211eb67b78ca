"""Hard negative mining: the network's false detections on defect-free training images are sampled more often.

Labelled images are not mined, since a detection without a label there is often a defect that the labels miss.
"""

from __future__ import annotations

import logging
import math
from collections import Counter
from typing import NamedTuple, Sequence

import numpy as np

from flawline.core.detections import Detections
from flawline.core.files import make_printable
from flawline.core.postprocess import DEFAULT_CONF
from flawline.core.schema import Record
from flawline.model.network import Network
from flawline.train.image_cache import CachedImageDataset
from flawline.train.validation import predict_dataset

logger = logging.getLogger(__name__)

_ROUND_PROGRESS = (0.25, 0.4, 0.55, 0.7, 0.8)
_MAX_MINED_FRACTION = 0.3  # of the trained pixels, which limits mining to about 7% of the time on a CPU
_MIN_SCORE = 0.1
_MAX_BOXES_PER_IMAGE = 3  # in one round
_HARD_FRACTION = 0.3  # the additional samples, relative to the others
_MAX_REPEATS = 12  # of one image, so that a mislabelled one cannot fill the batches
_SUSPECT_SCORE = 0.7
_MIN_COMMON_FRACTION, _MIN_COMMON_COUNT = 0.7, 10  # of the images in a round


class HardNegative(NamedTuple):
    image_index: int
    score: float
    box: tuple[float, float, float, float]  # xyxy, in the pixels of the cached image


class MiningState(Record, frozen=True):
    round_count: int = 0
    image_count: int = 0  # mined so far; the next round continues after them
    hard_negatives: tuple[HardNegative, ...] = ()  # of all rounds, so that the network does not forget the earlier ones

    @property
    def next_progress(self) -> float:
        """The progress of the run at which the next round is due."""
        return (*_ROUND_PROGRESS, math.inf)[self.round_count]


def mine_hard_negatives(
    state: MiningState,
    network: Network,
    image_dataset: CachedImageDataset,
    trained_image_count: float,
    classes: Sequence[str],
) -> MiningState:
    """Run one round on as many defect-free images as the pixels trained so far, in whole images, allow."""
    good_indices = [index for index, sample in enumerate(image_dataset.samples) if not len(sample.boxes)]
    count = min(len(good_indices), int(trained_image_count * _MAX_MINED_FRACTION) - state.image_count)
    order = np.random.default_rng(0).permutation(good_indices)  # a partial round spans all names
    indices = np.roll(order, -state.image_count)[:count].tolist()
    predictions = predict_dataset(network, image_dataset, indices, _MIN_SCORE)
    common_class_ids = _find_common_classes(predictions, classes)
    hard_negatives = []
    for index, detections in zip(indices, predictions):
        ranks = np.argsort(-detections.scores, kind="stable")
        for rank in ranks[~np.isin(detections.class_ids[ranks], common_class_ids)][:_MAX_BOXES_PER_IMAGE]:
            hard_negatives.append(
                HardNegative(index, float(detections.scores[rank]), tuple(detections.boxes[rank].tolist()))
            )
    suspect_indices = {item.image_index for item in hard_negatives if item.score >= _SUSPECT_SCORE}
    if suspect_indices and state.round_count == len(_ROUND_PROGRESS) - 1:
        logger.warning(
            "%d images without labels still score at least %g. If one has a defect, label it and train again: %s",
            len(suspect_indices),
            _SUSPECT_SCORE,
            ", ".join(make_printable(str(image_dataset.samples[index].path)) for index in sorted(suspect_indices)[:5]),
        )
    if count:
        logger.info("Mined %d hard negatives from %d defect-free images", len(hard_negatives), count)
    return MiningState(state.round_count + 1, state.image_count + count, (*state.hard_negatives, *hard_negatives))


def _find_common_classes(predictions: Sequence[Detections], classes: Sequence[str]) -> list[int]:
    """Return the classes that most good images show. Their detections are probably correct, and are not mined."""
    image_counts = Counter(
        class_id for item in predictions for class_id in set(item.filter_by_score(DEFAULT_CONF).class_ids.tolist())
    )
    min_count = max(_MIN_COMMON_COUNT, _MIN_COMMON_FRACTION * len(predictions))
    class_ids = [class_id for class_id, image_count in image_counts.items() if image_count >= min_count]
    for class_id in class_ids:
        logger.warning(
            "%s is detected in %d of %d good images. If good parts do show it, these images teach the network to miss "
            "it: label them, or set good_fraction=0.",
            classes[class_id],
            image_counts[class_id],
            len(predictions),
        )
    return class_ids


def oversample_hard_negatives(
    image_indices: np.ndarray, hard_negatives: Sequence[HardNegative]
) -> tuple[np.ndarray, dict[int, np.ndarray]]:
    """Return `image_indices` with additional samples of images in proportion to their scores, and their focus boxes.

    An image's list repeats each box in proportion to its score too.
    """
    if not hard_negatives:
        return image_indices, {}
    indices, scores, boxes = map(np.array, zip(*hard_negatives))
    repeats_per_score = min(_MAX_REPEATS, _HARD_FRACTION * len(image_indices) / scores.sum())
    image_repeats = np.round(np.bincount(indices, scores) * repeats_per_score).clip(max=_MAX_REPEATS).astype(int)
    box_repeats = np.ceil(10 * scores).astype(int)
    focus_boxes = {
        int(index): np.repeat(boxes[indices == index], box_repeats[indices == index], axis=0)
        for index in np.unique(indices)
    }
    return np.concatenate([image_indices, np.repeat(np.arange(len(image_repeats)), image_repeats)]), focus_boxes
