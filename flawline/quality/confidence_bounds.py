"""Exact one-sided (Clopper-Pearson) bounds on a binomial rate, such as the escape bound."""

from __future__ import annotations

import math
from functools import lru_cache

import numpy as np

SIGNIFICANCE_LEVEL = 0.05  # bounds hold with 95% confidence


def compute_binomial_cdf(count: int, trials: int, rate: float) -> np.ndarray:
    """(count + 1,) probabilities of at most 0, 1, ... `count` events in `trials`, for 0 < `rate` < 1."""
    events = np.arange(count)
    log_ratios = np.log((trials - events) / (events + 1)) + math.log(rate) - math.log1p(-rate)
    return np.cumsum(np.exp(trials * math.log1p(-rate) + np.append(0, np.cumsum(log_ratios))))


@lru_cache(maxsize=1024)
def compute_upper_bound(count: int, trials: int, significance: float = SIGNIFICANCE_LEVEL) -> float:
    """The Clopper-Pearson bound: the rate at which at most `count` events have probability `significance`."""
    if count >= trials:
        return 1.0
    low, high = count / trials, 1.0
    for _ in range(45):
        middle = (low + high) / 2
        low, high = (middle, high) if compute_binomial_cdf(count, trials, middle)[-1] > significance else (low, middle)
    return high


def compute_max_events(trials: int, limit: float) -> int:
    """The largest count whose bound is within `limit`, or -1 if there are too few trials even for a count of 0."""
    return int(np.count_nonzero(compute_binomial_cdf(int(trials * limit), trials, limit) <= SIGNIFICANCE_LEVEL)) - 1


def compute_min_trials(limit: float) -> int:
    """The fewest trials whose bound for zero events is within `limit`."""
    return math.ceil(math.log(SIGNIFICANCE_LEVEL) / math.log1p(-limit))
