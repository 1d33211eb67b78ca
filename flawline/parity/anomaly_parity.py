"""The gate's checks of the anomaly head's output against the one computed from PyTorch's features."""

from __future__ import annotations

from typing import Sequence

import numpy as np

from flawline.bundle.anomaly_schema import MAX_INT8_FACTOR, AnomalyHead
from flawline.bundle.manifest import Manifest
from flawline.core.tiling import Window
from flawline.parity.tolerances import Check, Tolerances

_BORDER_CELLS = 4
_MIN_HIGH_FRACTION = 0.02  # of the cells
_MAX_MOSAIC_ERROR = 0.15


def describe_invalid_output(expected_size: int, actual: np.ndarray | None) -> str | None:
    if actual is None or actual.shape != (expected_size,):
        return f"an anomaly output of shape {getattr(actual, 'shape', None)}, where it must have {expected_size} values"
    return None if np.isfinite(actual).all() else "a NaN or infinite anomaly output"


def check_anomaly_outputs(
    head: AnomalyHead, precision: str, expected: np.ndarray, actual: Sequence[np.ndarray], tolerances: Tolerances
) -> list[Check]:
    """`expected` and `actual` have one row for each golden image."""
    (expected_features, expected_maps), (features, maps) = (
        np.split(np.asarray(rows, np.float64), [head.feature_count], axis=1) for rows in (expected, actual)
    )
    feature_error = np.linalg.norm(features - expected_features, axis=1) / np.linalg.norm(expected_features, axis=1)
    values = {"feature_error": (np.median(feature_error), "the drift features differ from PyTorch's by {:.2%}")}
    if head.scorer:
        differences = _compute_differences(head, precision, expected_maps, maps)
        values["anomaly_drift"] = (
            _compute_high_score_error(expected_maps, differences),
            "high anomaly scores differ from PyTorch's by {:.2%}",
        )
        values["anomaly_error"] = (
            np.sqrt(np.square(differences / expected_maps.clip(1)).mean(axis=1)).max(),
            "an anomaly map differs from PyTorch's by {:.2%}",
        )
    checks = [
        Check(metric, float(value) / getattr(tolerances, metric), text.format(value))
        for metric, (value, text) in values.items()
    ]
    if head.calibration and precision == "int8":
        factor = head.calibration.int8_factor
        description = f"rounding raises the anomaly threshold to {factor:.1f} times FP32's"
        checks.append(Check("anomaly_threshold", (factor - 1) / (MAX_INT8_FACTOR - 1), description))
    return checks


def _compute_differences(head: AnomalyHead, precision: str, expected: np.ndarray, actual: np.ndarray) -> np.ndarray:
    """INT8's rounding adds distance to every normal cell, so there a rise counts only above its own threshold."""
    if head.calibration is None or precision != "int8":
        return actual - expected
    factors = head.calibration.int8_factors  # a cell's score may be from any branch, each with its own factor
    actual, highest = actual * max(factors), max(factors) * (expected / min(factors)).clip(1)
    return actual - actual.clip(expected, highest)


def _compute_high_score_error(expected: np.ndarray, differences: np.ndarray) -> float:
    """Return the median relative error of the cells at the threshold or above, or else of the highest few."""
    is_high = expected >= min(1, np.quantile(expected, 1 - _MIN_HIGH_FRACTION))
    return float(np.median(np.abs(differences[is_high]) / expected[is_high]))


class MosaicMapComparison:
    """Compares a mosaic's anomaly map with each golden image's, away from the borders, where their context differs."""

    def __init__(self, manifest: Manifest, golden_outputs: np.ndarray, precision: str) -> None:
        self._manifest, self._golden_outputs, self._precision = manifest, golden_outputs, precision
        self._pairs: list[np.ndarray] = []  # (2, cells): expected, actual

    def add_mosaic(
        self, output: np.ndarray, input_hw: tuple[int, int], placements: Sequence[tuple[Window, int]]
    ) -> None:
        """`placements` has the window of each golden image in the mosaic, with that image's index."""
        head = self._manifest.anomaly
        if head is None or head.scorer is None:
            return
        stride, image_width = head.scorer.stride, self._manifest.input.size_hw[1]
        mosaic_map = output[head.feature_count :].reshape(-1, input_hw[1] // stride)
        for (left, top, right, bottom), index in placements:
            actual = mosaic_map[top // stride : bottom // stride, left // stride : right // stride]
            expected = self._golden_outputs[index, head.feature_count :].reshape(-1, image_width // stride)
            rows, columns = (
                slice(min(_BORDER_CELLS, (side - 1) // 2), side - min(_BORDER_CELLS, (side - 1) // 2))
                for side in actual.shape
            )
            self._pairs.append(np.stack([expected[rows, columns].ravel(), actual[rows, columns].ravel()]))

    def list_failures(self) -> list[str]:
        if not (self._pairs and self._manifest.anomaly):
            return []
        expected, actual = np.concatenate(self._pairs, axis=1)
        differences = _compute_differences(self._manifest.anomaly, self._precision, expected, actual)
        error = _compute_high_score_error(expected, differences)
        return [f"high anomaly scores differ from PyTorch's by {error:.0%}"] * (not error <= _MAX_MOSAIC_ERROR)
