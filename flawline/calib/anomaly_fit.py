"""The numerics of the anomaly head: whitening and prototypes from normal features, with no gradient descent."""

from __future__ import annotations

from typing import NamedTuple, Sequence

import numpy as np
from threadpoolctl import threadpool_limits

from flawline.graph.anomaly_head import Branch, HeadParameters

_PROTOTYPE_DIMENSIONS = 64  # at most: the leading principal components. The others are close to Gaussian
_PROJECTION_FRACTION = 0.75  # of the MACs, at most
_MAX_PROTOTYPES, _MIN_PROTOTYPES = 512, 64
_MAX_COVARIANCE_CELLS = 20_000
_MIN_RELATIVE_DEVIATION = 0.05  # added to each channel's, so that a nearly constant one is not amplified
_MIN_VARIANCE = 0.03  # added to each principal component's, for the same reason
_LLOYD_STEPS = 2
_CHUNK_SIZE = 8192  # cells
_FINE_MAC_FRACTION = 0.1
_BRANCH_QUANTILE, _BORDER_QUANTILE, _MIN_BORDER_GAIN = 0.97, 0.9, 0.4
_OUTLIER_FACTOR, _MAX_OUTLIER_FRACTION = 4, 0.02


def find_peaks(maps: np.ndarray) -> np.ndarray:
    """Return (branches, 2): the highest score of the inner cells of each map, and of its outermost cells."""
    border = np.maximum(maps[:, [0, -1]].max(axis=(1, 2)), maps[:, :, [0, -1]].max(axis=(1, 2)))
    return np.stack([maps[:, 1:-1, 1:-1].max(axis=(1, 2), initial=0), border], axis=1)


class Gains(NamedTuple):
    """Factors on the scores, at which each branch, and an image's edges, give about as many false alarms."""

    branches: np.ndarray
    border: float

    @classmethod
    def from_good_peaks(cls, peaks: np.ndarray) -> Gains:
        """`peaks` is (images, branches, 2)."""
        branches = 1 / np.quantile(peaks.max(axis=2), _BRANCH_QUANTILE, axis=0).clip(1e-6)
        inner, border = np.quantile((peaks * branches[:, None]).max(axis=1), _BORDER_QUANTILE, axis=0)
        return cls(branches, round(float(np.clip(inner / max(border, 1e-6), _MIN_BORDER_GAIN, 1)), 4))

    def get_score(self, peaks: np.ndarray) -> float:
        return float((peaks * self.branches[:, None] * (1, self.border)).max())


def count_outliers(good_scores: Sequence[float]) -> int:
    """Return how many of the highest scores are of parts that are probably not good. One would blind the head."""
    count = int(np.sum(np.greater(good_scores, _OUTLIER_FACTOR * np.quantile(good_scores, 0.95))))
    return count if count <= max(1, _MAX_OUTLIER_FRACTION * len(good_scores)) else 0


def fit_head(features: np.ndarray, fine_channel_count: int, macs_per_cell: float) -> HeadParameters:
    """Fit to the (N, channels) `features` of normal cells, within about `macs_per_cell`, on any core count alike.

    The first channels, of the finest level, get their own branch. They show a foreign color or texture, which the far
    larger variation of normal shapes in the other levels would hide.
    """
    fine, coarse = np.hsplit(features, [fine_channel_count])
    pairs = (fine, _FINE_MAC_FRACTION), (coarse, 1 - _FINE_MAC_FRACTION)
    return HeadParameters([_fit_branch(part, fraction * macs_per_cell) for part, fraction in pairs if part.size])


def _fit_branch(features: np.ndarray, macs_per_cell: float) -> Branch:
    channel_count = features.shape[1]
    affordable_dimensions = int(_PROJECTION_FRACTION * macs_per_cell / channel_count) // 16 * 16
    dimensions = min(channel_count, max(affordable_dimensions, _PROTOTYPE_DIMENSIONS))
    prototype_dimensions = min(_PROTOTYPE_DIMENSIONS, dimensions // 2)
    remaining_macs = macs_per_cell - dimensions * channel_count
    prototype_count = int(np.clip(remaining_macs / prototype_dimensions, _MIN_PROTOTYPES, _MAX_PROTOTYPES))
    with threadpool_limits(1):
        sample = features[:: -(-len(features) // _MAX_COVARIANCE_CELLS)].astype(np.float64)
        mean, deviation = sample.mean(axis=0), sample.std(axis=0)
        deviation += _MIN_RELATIVE_DEVIATION * deviation.mean() + 1e-6
        standardized = (sample - mean) / deviation
        variances, components = np.linalg.eigh(standardized.T @ standardized / len(sample))
        whitening = components / np.sqrt(variances.clip(0) + _MIN_VARIANCE) / deviation[:, None]
        projection = whitening.T[::-1][:dimensions].astype(np.float32, order="C")
        offset = -(projection @ mean).astype(np.float32)
        points = features @ projection[:prototype_dimensions].T + offset[:prototype_dimensions]
        return Branch(projection, offset, _select_prototypes(points, prototype_count // 16 * 16))


def _select_prototypes(points: np.ndarray, count: int) -> np.ndarray:
    """Farthest-point selection covers rare patterns, and Lloyd steps move each prototype to its cluster's center."""
    norms, indices = np.square(points).sum(axis=1), []
    distances = norms.copy()
    for _ in range(count):
        indices.append(index := distances.argmax())
        np.minimum(distances, norms + (norms[index] - points @ (2 * points[index])), out=distances)
    prototypes = points[indices]
    for _ in range(_LLOYD_STEPS):
        nearest = _find_nearest(points, prototypes)
        sizes = np.bincount(nearest, minlength=count)[:, None]
        sums = np.stack([np.bincount(nearest, column, count) for column in points.T], axis=1)
        prototypes = np.where(sizes > 0, sums / sizes.clip(1), prototypes).astype(np.float32)
    return prototypes


def _find_nearest(points: np.ndarray, prototypes: np.ndarray) -> np.ndarray:
    half_norms, chunks = np.square(prototypes).sum(axis=1) / 2, np.array_split(points, len(points) // _CHUNK_SIZE + 1)
    return np.concatenate([(chunk @ prototypes.T - half_norms).argmax(axis=1) for chunk in chunks])
