"""Finding the few values that would otherwise set a limit for a whole dataset."""

from __future__ import annotations

import math
from typing import Sequence

_MAX_OUTLIER_FRACTION = 0.05  # a larger group is one of the dataset's modes
_MIN_SAMPLE_COUNT = 4


def get_max_outlier_count(sample_count: int) -> int:
    if sample_count < _MIN_SAMPLE_COUNT:
        return 0
    return max(1, min(3, sample_count // 10), int(_MAX_OUTLIER_FRACTION * sample_count))


def find_low_outliers(values: Sequence[float], factor: float) -> list[int]:
    """Return the indices of the largest small group of values that are all over `factor` times below the others.

    NaN values are ignored.
    """
    order = sorted((index for index, value in enumerate(values) if not math.isnan(value)), key=values.__getitem__)
    for count in range(get_max_outlier_count(len(order)), 0, -1):
        if values[order[count - 1]] * factor < values[order[count]]:
            return order[:count]
    return []
