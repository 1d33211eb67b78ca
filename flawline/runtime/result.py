"""The results that the Detector returns for a frame."""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass
from datetime import datetime, timezone
from typing import Any, Literal, Mapping, NamedTuple, Sequence

import numpy as np

from flawline.core.anomaly import AnomalyMap
from flawline.core.detections import Detections
from flawline.core.drawing import draw_detections
from flawline.core.errors import FlawlineError
from flawline.core.files import make_printable
from flawline.core.image_io import convert_to_frame

Verdict = Literal["pass", "fail", "error"]


class StageTimings(NamedTuple):
    """Milliseconds spent on a frame. Frames that share a batch each count all of its time in the network."""

    prepare: float = 0.0  # decoding a file, resizing, and the quick image-quality check
    network: float = 0.0  # with the copies to and from a GPU
    select: float = 0.0  # thresholds, NMS, merging tiles and the verdict


@dataclass(frozen=True, eq=False, repr=False)
class Result(Detections):
    """One frame's detections, in frame pixels. The caller owns the arrays."""

    verdict: Verdict  # "error" occurs only in a stream
    classes: Sequence[str]  # the bundle's class names, by id
    missing: tuple[str, ...]  # required classes that were not found
    ms: StageTimings
    reasons: list[str]  # why the part failed: one entry for each broken rule
    overrides: Mapping[str, Any]  # the Detector's keywords that change verdicts, which `bundle_id` does not cover
    anomaly_map: AnomalyMap | None  # None without an anomaly head, or if the verdict is "error"

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self._format_summary()})"

    def _format_summary(self) -> str:
        anomaly = f", anomaly_score={self.anomaly_map.score:.2f}" if self.anomaly_map else ""
        return f"verdict={self.verdict!r}, detections={dict(Counter(self.names))}{anomaly}"

    def __bool__(self) -> bool:
        raise TypeError('A result is neither true nor false. Test `result.verdict == "pass"`.')

    @property
    def names(self) -> list[str]:
        """The class of each detection."""
        return [self.classes[class_id] for class_id in self.class_ids.tolist()]

    @property
    def anomaly_score(self) -> float | None:
        """How unlike the normal data the most unusual region is. From 1.0 it fails the part. None without a head."""
        return self.anomaly_map.score if self.anomaly_map else None

    @property
    def anomaly_boxes(self) -> np.ndarray:
        """(N, 4) float32 xyxy: the regions whose anomaly score is at least 1.0."""
        return self.anomaly_map.find_regions() if self.anomaly_map else np.empty((0, 4), np.float32)

    def describe_anomaly(self) -> dict[str, Any]:
        """Return the JSON keys of the anomaly head's result, which are none without one."""
        if self.anomaly_map is None:
            return {}
        return {"anomaly_score": self.anomaly_score, "anomaly_boxes": self.anomaly_boxes.tolist()}

    def plot(self, frame: np.ndarray, bit_depth: int | None = None) -> np.ndarray:
        """Return a uint8 BGR copy of the gray or BGR `frame` with the detections, anomalies and verdict drawn.

        A uint16 frame is scaled from `bit_depth`, which defaults to the fewest bits that hold its values.
        """
        if not isinstance(frame, np.ndarray):
            raise FlawlineError(f"frame is a {type(frame).__name__}", "Pass the inspected frame as a numpy array.")
        if bit_depth is None:
            bit_depth = max(9, int(frame.max(initial=0)).bit_length()) if frame.dtype == np.uint16 else 8
        return draw_detections(convert_to_frame(frame, bit_depth), self, self.classes, self.verdict, self.anomaly_map)

    def to_supervision(self) -> Any:
        """Return a `supervision.Detections`, with the verdict in its `metadata`. Needs `pip install supervision`."""
        import supervision

        return supervision.Detections(
            xyxy=self.boxes.copy(),
            confidence=self.scores.copy(),
            class_id=self.class_ids.copy(),
            data={"class_name": np.array(self.names, str)},
            metadata={"verdict": self.verdict},
        )


@dataclass(frozen=True, eq=False, repr=False)
class StreamResult(Result):
    id: Any  # the caller's id, a file's path, or SOURCE#NUMBER
    time: float  # when the frame was read, in seconds since 1970
    bundle_id: str
    latency_ms: float  # from `time` until this result was yielded
    error: str | None  # why the verdict is "error"
    frame: np.ndarray | None  # BGR or gray, if frames are kept and this one could be read
    near_misses: Detections | None  # if requested: a passed frame's detections at half the thresholds
    drift_alarm: str | None  # which statistics of the stream have moved from the data's, and by how much
    drift_levels: Mapping[str, float]  # by statistic: the accumulated evidence, of which 1.0 raises the alarm

    def _format_summary(self) -> str:
        return f"id={self.source!r}, {super()._format_summary()}" + (f", error={self.error!r}" if self.error else "")

    @property
    def source(self) -> str:
        """The id as text that can be written anywhere, even if it is a file name in no known encoding."""
        return make_printable(str(self.id))

    def as_dict(self) -> dict[str, Any]:
        """Return the JSON object that `flawline predict --json` prints."""
        rows = zip(self.names, self.class_ids.tolist(), self.scores.tolist(), self.boxes.tolist())
        record = {
            "source": self.source,
            "verdict": self.verdict,
            "detections": [dict(zip(("class", "class_id", "score", "box"), row)) for row in rows],
            "time": datetime.fromtimestamp(self.time, timezone.utc).isoformat(timespec="milliseconds"),
            "bundle_id": self.bundle_id,
            "latency_ms": round(self.latency_ms, 2),
        }
        record.update(self.describe_anomaly())
        if self.drift_alarm:
            record["drift_alarm"] = self.drift_alarm
        if self.reasons:
            record["reasons"] = list(self.reasons)
        if self.overrides:
            record["overrides"] = dict(self.overrides)
        if self.missing:
            record["missing"] = list(self.missing)
        if self.error:
            record["error"] = make_printable(self.error)
        return record
