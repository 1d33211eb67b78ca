"""Append-only logs with one record for each frame, as JSON Lines or CSV."""

from __future__ import annotations

import csv
import io
import math
import os
import re
from contextlib import suppress
from pathlib import Path
from typing import Any, Iterable, Mapping

import msgspec

from flawline.core.files import write_atomic

BACKUP_COUNT = 5
_CSV_COLUMNS_V1 = ("time", "source", "verdict", "detections", "classes", "best_score", "missing", "error", "bundle_id")
_CSV_COLUMNS = (*_CSV_COLUMNS_V1, "reasons", "overrides", "saved", "anomaly_score", "drift_alarm")
_CONTROL_CHARACTER = re.compile("[\0-\x1f\x7f-\x9f\u2028\u2029]")


def escape_control_characters(text: str) -> str:
    """Keep a file or class name on one line, and out of a terminal's escape sequences."""
    return _CONTROL_CHARACTER.sub(lambda match: match[0].encode("unicode_escape").decode(), text)


class JsonLinesLog:
    """The file is opened for each record, so logrotate needs no restart. Above `max_bytes` it becomes `NAME.1`."""

    _header = b""

    def __init__(self, path: Path, max_bytes: float = math.inf) -> None:
        self._path, self._max_bytes = path, max_bytes

    def append(self, record: Mapping[str, Any]) -> None:
        """Write the whole line, or none of it."""
        line = self._format_record(record)
        try:
            file = self._path.open("ab", buffering=0)
        except FileNotFoundError:
            self._path.parent.mkdir(parents=True, exist_ok=True)
            file = self._path.open("ab", buffering=0)
        with file:
            size = os.fstat(file.fileno()).st_size
            remaining = line if size else self._header + line
            try:
                while remaining:
                    remaining = remaining[file.write(remaining) :]
            except OSError:
                with suppress(OSError):
                    file.truncate(size)
                raise
        if size + len(line) >= self._max_bytes:
            self._rotate_files()

    def _format_record(self, record: Mapping[str, Any]) -> bytes:
        return msgspec.json.encode(record) + b"\n"

    def _rotate_files(self) -> None:
        for number in range(BACKUP_COUNT, 0, -1):
            with suppress(FileNotFoundError):
                Path(f"{self._path}.{number - 1}" if number > 1 else self._path).replace(f"{self._path}.{number}")


def _format_csv_row(cells: Iterable[str]) -> str:
    """Prefixes an apostrophe to a cell that a spreadsheet would run as a formula."""
    text = io.StringIO()
    csv.writer(text).writerow("'" + cell if cell.lstrip().startswith(("=", "+", "-", "@")) else cell for cell in cells)
    return text.getvalue()


class CsvLog(JsonLinesLog):
    """Takes the records of `StreamResult.as_dict`."""

    _header = _format_csv_row(_CSV_COLUMNS).encode("utf-8-sig")
    _is_header_checked = False

    def append(self, record: Mapping[str, Any]) -> None:
        if not self._is_header_checked:
            self._upgrade_header()
            self._is_header_checked = True
        super().append(record)

    def _upgrade_header(self) -> None:
        """Add the newer columns to the header of a log that flawline 0.1 started."""
        old_header = _format_csv_row(_CSV_COLUMNS_V1).encode("utf-8-sig")
        if self._path.is_file():
            with self._path.open("rb") as file:
                if file.read(len(old_header)) == old_header:
                    write_atomic(self._path, self._header + file.read())

    def _format_record(self, record: Mapping[str, Any]) -> bytes:
        detections = record["detections"]
        values = {
            **record,
            "detections": len(detections),
            "classes": "; ".join(dict.fromkeys(detection["class"] for detection in detections)),
            "best_score": f"{max(detection['score'] for detection in detections):.4f}" if detections else "",
            "anomaly_score": f"{record['anomaly_score']:.4f}" if "anomaly_score" in record else "",
            "missing": "; ".join(record.get("missing", ())),
            "reasons": "; ".join(record.get("reasons", ())),
            "overrides": msgspec.json.encode(record["overrides"]).decode() if "overrides" in record else "",
            "saved": "; ".join(record.get("saved", {}).values()),
        }
        return _format_csv_row(str(values.get(column, "")).replace("\0", r"\0") for column in _CSV_COLUMNS).encode()
