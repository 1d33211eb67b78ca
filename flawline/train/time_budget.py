"""Fitting a run into a wall-clock limit."""

from __future__ import annotations

import statistics
import time
from collections import deque

_SHUTDOWN_SECONDS = 5  # for the last checkpoints, the plots and interpreter exit
_MARGIN_FRACTION = 0.03  # of the limit, and at most 20 seconds, against CPU contention at the end
_INFERENCE_COST = 0.5  # per pixel, relative to a training step; a conservative estimate until a validation is timed
_WARMUP_STEPS = 5  # these include kernel compilation, so their timings are not representative


class TimeBudget:
    """Times the steps and validations, so that the schedule ends early enough for the last validation to fit."""

    def __init__(self, start_time: float, minutes: float | None, val_pixels: int) -> None:
        seconds = minutes * 60 if minutes else float("inf")
        self._start_time, self._limit_seconds = start_time, seconds - min(_MARGIN_FRACTION * seconds, 20)
        self._val_pixels = val_pixels
        self._step_timings: deque[tuple[float, int]] = deque(maxlen=25)
        self.validation_seconds = 0.0
        self._last_update_seconds = self.get_elapsed_seconds()

    def get_elapsed_seconds(self) -> float:
        return time.monotonic() - self._start_time

    def record_step(self, seconds: float, pixels: int) -> None:
        self._step_timings.append((seconds, pixels))

    def advance_progress(self, progress: float) -> float:
        """Advance `progress` by the fraction of the remaining time used since the last call; by 0 without a limit."""
        previous_seconds, self._last_update_seconds = self._last_update_seconds, self.get_elapsed_seconds()
        remaining_seconds = self._limit_seconds - self._estimate_shutdown_seconds() - previous_seconds
        return min(
            1.0,
            progress + (1 - progress) * (self._last_update_seconds - previous_seconds) / max(remaining_seconds, 1e-9),
        )

    def is_near_deadline(self) -> bool:
        return self._limit_seconds - self.get_elapsed_seconds() < 3 * self._estimate_shutdown_seconds()

    def _estimate_shutdown_seconds(self) -> float:
        if len(self._step_timings) < _WARMUP_STEPS:
            return _SHUTDOWN_SECONDS
        step_seconds = statistics.median(seconds for seconds, _ in self._step_timings)
        seconds_per_pixel = statistics.median(seconds / pixels for seconds, pixels in self._step_timings)
        validation_seconds = 1.3 * self.validation_seconds or seconds_per_pixel * self._val_pixels * _INFERENCE_COST
        return validation_seconds + 2 * step_seconds + _SHUTDOWN_SECONDS
