"""Caching the pre- and post-processing engines. They have no weights, so precisions and bundles share them."""

from __future__ import annotations

import logging
from contextlib import ExitStack, suppress
from typing import Callable, Mapping

from flawline.core.errors import FlawlineError
from flawline.core.files import write_atomic
from flawline.runtime.engine_cache import EngineCache
from flawline.runtime.tensorrt.builder import BUILDER_SETTINGS
from flawline.runtime.tensorrt.compat import load_tensorrt
from flawline.runtime.tensorrt.cuda_bindings import find_device
from flawline.runtime.tensorrt.engine import Engine
from flawline.runtime.tensorrt.environment import describe_environment

logger = logging.getLogger(__name__)

_REJECTION_FILE = "rejected.txt"


def open_auxiliary_cache(key_values: Mapping[str, object]) -> EngineCache:
    return EngineCache("tensorrt-auxiliary", key_values, describe_environment(), BUILDER_SETTINGS, ".engine")


def reject_auxiliary_engine(key_values: Mapping[str, object], cause: str) -> None:
    """Record a mismatch that the check at load did not detect, so that no later process uses this engine."""
    with suppress(OSError):  # the gate's result cannot be cached either, so the next start detects it again
        write_atomic(open_auxiliary_cache(key_values).directory / _REJECTION_FILE, cause)


def load_auxiliary_engine(
    key_values: Mapping[str, object], build_plan: Callable[[], bytes] | None, exit_stack: ExitStack
) -> Engine | None:
    """Load the cached engine, or else build and cache it. Returns None if it is not cached and `build_plan` is None.

    The caller compares it with the host's computation at every load. Raises FlawlineError if it was rejected.
    """
    cache, library, device = open_auxiliary_cache(key_values), load_tensorrt(), find_device()
    with suppress(OSError):
        cause = (cache.directory / _REJECTION_FILE).read_text(errors="replace")
        raise FlawlineError(cause, f"To try it again, delete {cache.directory}.")
    if cached := cache.read_newest_engine():
        try:
            return Engine(library, device, cached.content, exit_stack)
        except FlawlineError as error:
            logger.debug("%s", error)
    if build_plan is None:
        return None
    try:
        plan = build_plan()
    except (AttributeError, TypeError, ValueError, RuntimeError) as error:
        # A rejected layer is None or has an invalid shape, and a rejected argument is the bindings' TypeError.
        raise FlawlineError(f"{library.name} rejected a layer ({error!r}): {library.pop_error_log()}") from error
    with suppress(OSError):  # an unwritable cache is reported for the network's engine
        cache.prune_engines([cache.write_engine(plan)])
    return Engine(library, device, plan, exit_stack)
