"""Fixed anchors on every pyramid level, which are compared whatever their scores.

A level with no candidate on the golden images may still be the one that detects a large defect on the line. The probes
show whether it computes what PyTorch does.
"""

from __future__ import annotations

from collections.abc import Sequence
from itertools import combinations
from typing import NamedTuple

import numpy as np

from flawline.parity.detection_diff import RawOutputs
from flawline.parity.tolerances import Check, Tolerances

_PROBES_PER_BAND = 16
_MIN_SCORE = 1e-5  # below it, fast sigmoids are inexact
_MIN_BOX_SIZE = 8  # pixels
_MIN_BOX_STRIDES = 2
_STRIDES = (4, 8, 16, 32, 64)


class ProbeErrors(NamedTuple):
    """One value for each of the P probes of an image."""

    strides: np.ndarray  # of the probe's level; 0 if the number of anchors fits no pyramid
    box_errors: np.ndarray  # mean absolute error of the sides, as a fraction of the box's size
    score_errors: np.ndarray  # absolute error of the best score's natural logarithm


def select_probe_anchors(anchor_count: int) -> np.ndarray:
    """Anchor indices that reach every level, from bands that each hold half of the remaining anchors.

    Stored bundles have PyTorch's outputs at exactly these indices, so they must not change.
    """
    band_count = max(1, (anchor_count // _PROBES_PER_BAND).bit_length())
    edges = [*(anchor_count - (anchor_count >> band) for band in range(band_count)), anchor_count]
    bands = [np.linspace(start, stop - 1, _PROBES_PER_BAND) for start, stop in zip(edges, edges[1:])]
    return np.concatenate(bands).astype(int)


def infer_anchor_strides(input_hw: Sequence[int], anchor_count: int) -> np.ndarray:
    """Each anchor's stride. Levels are consecutive and ordered finest first, so their total identifies them."""
    for start, stop in combinations(range(len(_STRIDES) + 1), 2):
        cell_counts = [(input_hw[0] // stride) * (input_hw[1] // stride) for stride in _STRIDES[start:stop]]
        if sum(cell_counts) == anchor_count:
            return np.repeat(_STRIDES[start:stop], cell_counts)
    return np.zeros(anchor_count, int)


def compute_probe_errors(reference: RawOutputs, actual: RawOutputs, input_hw: Sequence[int]) -> ProbeErrors:
    (reference_boxes, reference_scores), (actual_boxes, actual_scores) = reference, actual
    anchors = select_probe_anchors(len(reference_boxes))
    boxes, strides = reference_boxes[anchors], infer_anchor_strides(input_hw, len(reference_boxes))[anchors]
    # Rounding errors scale with the stride, and without DFL a background anchor's box may be tiny or inverted.
    min_box_sizes = np.maximum(_MIN_BOX_STRIDES * strides, _MIN_BOX_SIZE)
    box_sizes = np.maximum((boxes[:, 2:] - boxes[:, :2]).mean(axis=1), min_box_sizes)
    best_scores = np.maximum([reference_scores[anchors].max(axis=1), actual_scores[anchors].max(axis=1)], _MIN_SCORE)
    return ProbeErrors(
        strides=strides,
        box_errors=np.abs(actual_boxes[anchors] - boxes).mean(axis=1) / box_sizes,
        score_errors=np.abs(np.log(best_scores[1] / best_scores[0])),
    )


def check_probes(errors_by_image: Sequence[ProbeErrors], tolerances: Tolerances) -> list[Check]:
    """The mean errors of each level."""
    errors = ProbeErrors(*map(np.concatenate, zip(*errors_by_image)))
    tolerance_scale = 1 + 1 / len(errors_by_image)
    checks = []
    for stride in np.unique(errors.strides).tolist():
        level = f"the stride-{stride} detection head" if stride else "the detection head"
        box_error = float(errors.box_errors[errors.strides == stride].mean())
        score_error = float(errors.score_errors[errors.strides == stride].mean())
        checks += [
            Check(
                "probe_box",
                box_error / (tolerances.probe_box * tolerance_scale),
                f"{level}: box sides are off by {box_error:.1%} of the box on average",
            ),
            Check(
                "probe_score",
                score_error / (tolerances.probe_score * tolerance_scale),
                f"{level}: background scores are off by a factor of {np.exp(score_error):.2f}",
            ),
        ]
    return checks
