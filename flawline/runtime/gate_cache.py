"""The gate cache: the parity gate's result for one engine and one gate input, in a file of its own.

The gate input is the golden data, the settings and the tolerances. Bundles that share graphs share an engine, and each
has its own result, so gating one never invalidates another.
"""

from __future__ import annotations

from contextlib import suppress
from pathlib import Path
from typing import Optional

import msgspec

from flawline.bundle.gate_schema import GateResult
from flawline.bundle.manifest import Manifest
from flawline.core.files import write_atomic
from flawline.core.schema import Record
from flawline.parity.tolerances import TOLERANCES
from flawline.runtime.engine_cache import EngineCache, compute_cache_key, evict_least_recently_used, touch_if_exists

MAX_CACHED_RESULTS = 200  # per model and environment; the least recently used are evicted
_RECORD_FILE = "proof.json"


class GateCacheRecord(Record, frozen=True):
    engine_sha256: Optional[str]  # None if the backend has no compiled form, or the engine failed and was discarded
    result: GateResult


def _read_record(path: Path) -> GateCacheRecord | None:
    with suppress(OSError, msgspec.DecodeError):  # an unreadable record is a cache miss
        return msgspec.json.decode(path.read_bytes(), type=GateCacheRecord)
    return None


class GateCache:
    def __init__(self, engine_cache: EngineCache, manifest: Manifest, precision: str) -> None:
        gate_input = {
            "golden": manifest.get_file_hashes("golden/"),
            "settings": manifest.compute_settings_key(precision, manifest.thresholds),
            "verified": manifest.verified,
            "tolerances": list(TOLERANCES[precision]),
        }
        self._engine_cache = engine_cache
        self._path = engine_cache.directory / compute_cache_key(gate_input) / _RECORD_FILE

    def read_record(self) -> GateCacheRecord | None:
        touch_if_exists(self._path.parent)
        return _read_record(self._path)

    def write_record(self, record: GateCacheRecord) -> None:
        """Raises OSError."""
        write_atomic(self._path, msgspec.json.encode(record))
        with suppress(OSError):  # another process may be pruning too
            paths = list(self._engine_cache.directory.glob(f"*/{_RECORD_FILE}"))
            evict_least_recently_used([path.parent for path in paths], MAX_CACHED_RESULTS)
            self._engine_cache.prune_engines({record.engine_sha256 for record in map(_read_record, paths) if record})
