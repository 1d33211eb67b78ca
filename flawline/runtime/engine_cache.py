"""The engine cache: compiled models by graph and environment, each in a file that is named by its SHA-256.

    NAMESPACE/MODEL_KEY/ENVIRONMENT_KEY/SHA256.SUFFIX

Files are immutable, so concurrent writers cannot corrupt an entry. Gate results are in `gate_cache.py`.
"""

from __future__ import annotations

import hashlib
import logging
import os
import shutil
import time
from contextlib import suppress
from pathlib import Path
from typing import Collection, Mapping, NamedTuple

import msgspec

from flawline import __version__
from flawline.core.files import write_atomic

logger = logging.getLogger(__name__)

MAX_CACHED_MODELS = 30  # per namespace; the least recently used are evicted
_MIN_PRUNE_AGE_S = 60  # a newer engine may belong to another process that has yet to write its gate result
_ENVIRONMENT_FILE = "environment.txt"


def get_cache_root() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "flawline"


def compute_cache_key(values: Mapping[str, object]) -> str:
    """Hash the JSON of plain values, so that no Python name is part of a key."""
    return hashlib.sha256(msgspec.json.encode(values, order="sorted")).hexdigest()[:20]


def touch_if_exists(path: Path) -> None:
    """Mark a cache entry as recently used. The cache may be read-only."""
    with suppress(OSError):
        os.utime(path)


def evict_least_recently_used(directories: Collection[Path], max_count: int) -> None:
    for directory in sorted(directories, key=lambda path: path.stat().st_mtime)[:-max_count]:
        shutil.rmtree(directory)


class CachedEngine(NamedTuple):
    sha256: str
    content: bytes


class EngineCache:
    """The engines of one model in one environment. There can be several, since two builds of a graph may differ."""

    def __init__(
        self, namespace: str, model: Mapping[str, object], environment: str, settings: Mapping[str, object], suffix: str
    ) -> None:
        self._environment, self._suffix = f"{environment}, flawline {__version__}", suffix
        environment_key = compute_cache_key({"environment": self._environment, "settings": settings})
        self.directory = get_cache_root() / namespace / compute_cache_key(model) / environment_key

    def read_engine(self, sha256: str) -> CachedEngine | None:
        """Return the engine with this hash, or None if it is missing or corrupt."""
        with suppress(OSError):
            content = (self.directory / f"{sha256}{self._suffix}").read_bytes()
            if hashlib.sha256(content).hexdigest() == sha256:
                touch_if_exists(self.directory.parent)
                return CachedEngine(sha256, content)
        return None

    def read_newest_engine(self) -> CachedEngine | None:
        with suppress(OSError):
            for path in sorted(self._list_engines(self.directory), key=lambda path: -path.stat().st_mtime):
                if engine := self.read_engine(path.stem):
                    return engine
        return None

    def write_engine(self, content: bytes) -> str:
        """Return the engine's SHA-256. Raises OSError."""
        sha256 = hashlib.sha256(content).hexdigest()
        write_atomic(self.directory / f"{sha256}{self._suffix}", content)
        write_atomic(self.directory / _ENVIRONMENT_FILE, self._environment)
        return sha256

    def prune_engines(self, referenced_hashes: Collection[str | None]) -> None:
        """Delete this model's unreferenced engines, and the namespace's least recently used models."""
        with suppress(OSError):  # another process may be pruning too
            touch_if_exists(self.directory.parent)
            for path in self._list_engines(self.directory):
                if path.stem not in referenced_hashes and time.time() - path.stat().st_mtime > _MIN_PRUNE_AGE_S:
                    path.unlink()
            evict_least_recently_used(list(self.directory.parents[1].iterdir()), MAX_CACHED_MODELS)

    def log_environment_change(self) -> None:
        """Warn if this model was compiled here before, but only for another library version or device."""
        with suppress(OSError):
            directories = [path for path in self.directory.parent.iterdir() if self._list_engines(path)]
            if directories and self.directory not in directories:
                logger.warning(
                    "The cached model was built with %s, but this device has %s. It is being rebuilt; "
                    "`flawline build BUNDLE` does that ahead of time.",
                    " and ".join(sorted({(path / _ENVIRONMENT_FILE).read_text() for path in directories})),
                    self._environment,
                )

    def _list_engines(self, directory: Path) -> list[Path]:
        return list(directory.glob(f"*{self._suffix}"))
