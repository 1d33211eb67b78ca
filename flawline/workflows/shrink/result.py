"""The result of `shrink_model`, which is also the schema of shrink.json."""

from __future__ import annotations

from pathlib import Path

import msgspec

from flawline.core.schema import Record
from flawline.workflows.shrink.accuracy import AccuracyDelta, FalseRejects

RESULT_FILE = "shrink.json"


class Attempt(msgspec.Struct):
    """One round of the search."""

    architecture: str = msgspec.field(name="design")
    weights: str  # relative to the output directory
    speedup: float = msgspec.field(name="gain")
    parameters: int
    search: AccuracyDelta  # on the search split
    holdout: AccuracyDelta | None = msgspec.field(default=None, name="verdict")  # None if it was not evaluated there

    def __repr__(self) -> str:
        return f"Attempt({self.architecture!r}, speedup={self.speedup:.1f}, search={str(self.search)!r})"


class ShrinkResult(Record, frozen=True):
    best_checkpoint: Path | None = msgspec.field(name="best")  # None if no attempt is within the budget
    budget: float  # a fraction
    classes: list[str]
    original: str  # a description of its architecture
    original_ms: float
    original_parameters: int
    selected: Attempt | None = msgspec.field(name="chosen")
    attempts: list[Attempt]
    backend: str  # on which the latencies were measured
    false_rejects: FalseRejects | None = None  # of the selected model; None without good images that it has not seen

    def __repr__(self) -> str:
        return f"ShrinkResult(best_checkpoint={self.best_checkpoint!r}, selected={self.selected!r})"
