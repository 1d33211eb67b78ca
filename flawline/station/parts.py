"""A part's views, and the one verdict that they give together."""

from __future__ import annotations

import time
from dataclasses import dataclass, field
from datetime import datetime, timezone
from enum import IntEnum
from typing import Any, Collection, NamedTuple

from flawline.core.files import make_printable
from flawline.runtime.result import StreamResult, Verdict


class ReasonCode(IntEnum):
    NONE = 0
    DEFECT = 1
    MISSING_CLASS = 2
    INSPECTION_ERROR = 3  # a camera failed, or its frame was refused
    TIMEOUT = 4
    CANCELED = 5  # by the next trigger, or by the station's shutdown
    ANOMALY = 6  # and no other reason to fail the part


class PartVerdict(NamedTuple):
    verdict: Verdict
    reason_code: ReasonCode
    reasons: list[str]
    camera_number: int = 0  # from 1, in the order of station.yaml, of the view that decided; 0 if none did


def _get_failure_code(view: StreamResult) -> ReasonCode:
    has_anomaly = (view.anomaly_score or 0) >= 1
    if len(view.reasons) > len(view.missing) + has_anomaly:
        return ReasonCode.DEFECT
    return ReasonCode.MISSING_CLASS if view.missing else ReasonCode.ANOMALY


def _get_view_priority(view: StreamResult) -> int:
    """The lowest decides: a known reason to fail, then an anomaly, then an error."""
    return int(_get_failure_code(view) == ReasonCode.ANOMALY) if view.verdict == "fail" else 2


@dataclass(eq=False)
class Part:
    """Guarded by the station's lock until `is_closed`."""

    serial: str
    trigger: int | None  # None without a PLC
    camera_names: Collection[str]  # whose views it needs
    bundle_id: str
    timeout_s: float
    wall_time: float = field(default_factory=time.time)
    start_time: float = field(default_factory=time.monotonic)
    views: dict[str, StreamResult] = field(default_factory=dict)
    frame_ids: dict[str, str] = field(default_factory=dict)  # of the frames submitted so far, by camera
    is_closed: bool = False

    @property
    def is_late(self) -> bool:
        return time.monotonic() > self.start_time + self.timeout_s

    def decide_verdict(self, all_camera_names: list[str]) -> PartVerdict:
        """A part passes only if every view passed in time. "fail" takes precedence over "error" for the part."""
        names = [name for name in all_camera_names if name in self.camera_names]
        views = {name: self.views[name] for name in names if name in self.views}
        missing_names = [name for name in names if name not in views]
        reasons = [
            f"{name}: {text}" for name, view in views.items() for text in view.reasons or [view.error or ""] if text
        ]
        is_late = self.is_late
        cause = f"no verdict within {self.timeout_s * 1000:g} ms" if is_late else "canceled before its verdict"
        reasons += [f"{name}: {cause}" for name in missing_names]
        for name, view in sorted(views.items(), key=lambda item: _get_view_priority(item[1])):
            camera_number = all_camera_names.index(name) + 1
            if view.verdict == "fail":
                return PartVerdict("fail", _get_failure_code(view), reasons, camera_number)
            if view.verdict == "error":
                return PartVerdict("error", ReasonCode.INSPECTION_ERROR, reasons, camera_number)
        if missing_names or is_late:
            camera_number = all_camera_names.index(missing_names[0]) + 1 if missing_names else 0
            code = ReasonCode.TIMEOUT if is_late else ReasonCode.CANCELED
            return PartVerdict("error", code, reasons or [cause], camera_number)
        return PartVerdict("pass", ReasonCode.NONE, [])

    def build_record(self, verdict: PartVerdict, latency_s: float) -> dict[str, Any]:
        """Return the part's line in `parts.jsonl`."""
        return {
            "serial": make_printable(self.serial),
            "trigger": self.trigger,
            "verdict": verdict.verdict,
            "reason_code": int(verdict.reason_code),
            "reasons": list(map(make_printable, verdict.reasons)),
            "views": {name: self._describe_view(name, view) for name, view in self.views.items()},
            "time": datetime.fromtimestamp(self.wall_time, timezone.utc).isoformat(timespec="milliseconds"),
            "bundle_id": self.bundle_id,
            "latency_ms": round(latency_s * 1000, 2),
        }

    def _describe_view(self, camera_name: str, view: StreamResult) -> dict[str, Any]:
        return {
            "frame": self.frame_ids[camera_name],
            "verdict": view.verdict,
            "arrival_ms": round((view.time - self.wall_time) * 1000, 2),
            "latency_ms": round(view.latency_ms, 2),
        }
