"""Selecting the backend and the precision that run a bundle on this machine."""

from __future__ import annotations

import logging
from pathlib import Path

from flawline.bundle.bundle import Bundle
from flawline.bundle.names import PRECISIONS
from flawline.bundle.precision_policy import (
    get_blocking_failures,
    get_default_precision,
    get_fallback_order,
    get_rejection_reason,
)
from flawline.core.arguments import validate_choice
from flawline.core.errors import FlawlineError, GateError
from flawline.runtime.backends import BACKENDS
from flawline.runtime.backends.base import Backend
from flawline.runtime.verification import CachedModel, load_verified_backend, make_unverified_error

logger = logging.getLogger(__name__)

_NVIDIA_GPU_PATHS = ("/dev/nvidiactl", "/etc/nv_tegra_release")


def find_backend(name: str | None = None) -> type[Backend]:
    """Return the named backend, or the fastest one that works here."""
    if name is not None:
        backend_class = BACKENDS[validate_choice("backend", name, BACKENDS)]
        backend_class.describe_environment()
        return backend_class
    errors: list[str] = []
    for backend_class in BACKENDS.values():
        try:
            backend_class.describe_environment()
        except FlawlineError as error:
            errors.append(str(error))
            continue
        if errors and any(Path(path).exists() for path in _NVIDIA_GPU_PATHS):
            logger.warning("This machine has an NVIDIA GPU, but the detector will run on the CPU. %s", errors[0])
        return backend_class
    raise FlawlineError(f"No backend works on this machine. {' '.join(errors)}", "`flawline doctor` has the details.")


def load_backend(
    bundle: Bundle,
    backend: str | None = None,
    precision: str | None = None,
    force: bool = False,
    allow_unverified: bool = False,
) -> tuple[Backend, str]:
    """Return a backend that has passed the gate on this device, and its precision: as named, or the fastest.

    `force` allows a named precision that failed the gate or the accuracy guard. `force` and `allow_unverified`, which
    is for measurements that give no verdict, allow a bundle that is unverified or whose export failed.
    """
    backend_class, allow_unverified = find_backend(backend), allow_unverified or force
    try:
        validate_bundle_status(bundle)
    except GateError as error:
        if not allow_unverified:
            raise
        logger.warning("%s %s.", bundle.directory, error.cause)

    def load_precision(name: str, force_precision: bool) -> tuple[Backend, str]:
        _validate_precision(bundle, backend_class, name, force_precision, is_named=precision is not None)
        loaded = load_verified_backend(bundle, backend_class, name, force_precision, allow_unverified=allow_unverified)
        return loaded, name

    if precision is not None:
        return load_precision(precision, force)
    order = get_fallback_order(bundle.manifest, backend_class.name)
    for name, fallback in zip(order, order[1:]):
        try:
            return load_precision(name, False)
        except FlawlineError as error:
            logger.warning("Using %s instead of %s. %s", fallback, name, error)
    return load_precision(order[-1], False)


def load_cached_backend(
    bundle: Bundle, backend: str | None = None, precision: str | None = None
) -> tuple[Backend, str]:
    """Strict mode: the named backend and precision, or else TensorRT's fastest, only if it has passed the gate here."""
    backend_class = find_backend(backend or "tensorrt")
    validate_bundle_status(bundle)
    precision = precision or get_default_precision(bundle.manifest, backend_class.name) or "fp32"
    _validate_precision(bundle, backend_class, precision, force=False, is_named=True)
    model = CachedModel(bundle, backend_class, precision)
    record, engine = model.record, model.read_gated_engine()
    if record is None or record.result.status != "pass" or (record.engine_sha256 and engine is None):
        state = "has not been built" if record is None or record.result.status == "pass" else "has not passed the gate"
        command = "build" if backend_class.name == "tensorrt" else f"verify --backend {backend_class.name}"
        raise GateError(
            f"Precision {precision} {state} for {backend_class.describe_environment()}, and strict mode neither builds "
            "nor falls back",
            f"Run `flawline {command} {bundle.directory}` as this user, and name a precision that passes.",
            bundle.directory,
        )
    return model.create_backend(engine), precision


def validate_bundle_status(bundle: Bundle) -> None:
    """Raise GateError for a bundle that is unverified, or whose export failed the gate."""
    if not bundle.manifest.verified:
        raise make_unverified_error(bundle)
    if failures := get_blocking_failures(bundle.manifest):
        result = failures[0]
        raise GateError(
            f"failed the gate when it was exported, in {result.precision} on {result.backend} ({result.faults[0]})",
            "Export it again. To run a precision that passes here regardless, pass --force (force=True).",
            bundle.directory,
        )


def _validate_precision(
    bundle: Bundle, backend_class: type[Backend], precision: str, force: bool, is_named: bool
) -> None:
    """Raise unless the bundle has this precision and records no reason to reject it."""
    bundle.get_path(f"{validate_choice('precision', precision, PRECISIONS)}.onnx")
    record = bundle.manifest.int8
    if precision == "int8" and record is not None and not record.is_conclusive:
        logger.warning("%s", record.reason)
    reason = get_rejection_reason(bundle.manifest, precision, backend_class.name, is_named)
    if reason and not force:
        remedy = "Use another precision, or force this one (--force, force=True)."
        raise GateError(f"Precision {precision} is refused: {reason}", remedy, bundle.directory)
    if reason:
        logger.warning("%s is used only because it was forced: %s", precision, reason)
