"""Which precisions of a bundle are usable, which is the default, and whether the bundle passed the gate."""

from __future__ import annotations

from flawline.bundle.gate_schema import GateResult
from flawline.bundle.manifest import Manifest
from flawline.bundle.names import SIMULATED_BACKEND, Precision
from flawline.core.cpu_info import has_saturating_int8

_FASTEST_FIRST: tuple[Precision, ...] = ("int8", "fp16", "fp32")
# ONNX Runtime emulates FP16, and runs most of a Q/DQ graph in float.
_FASTEST_FIRST_BY_BACKEND: dict[str, tuple[Precision, ...]] = {"onnxruntime": ("fp32", "fp16", "int8")}
_CPU_BACKENDS = ("openvino", "onnxruntime")


def get_eligible_precisions(manifest: Manifest) -> list[Precision]:
    """Return the precisions that are used without being named, fastest first. A backend may reject some of them.

    INT8 is eligible if TensorRT's arithmetic was accepted by the accuracy guard and did not fail the parity gate.
    """
    is_int8_accepted = manifest.verified and manifest.int8 is not None and manifest.int8.accepted
    is_int8_eligible = is_int8_accepted and _find_gate_failure(manifest, "int8", SIMULATED_BACKEND) is None
    return [name for name in _FASTEST_FIRST if name in manifest.precisions and (name != "int8" or is_int8_eligible)]


def requires_int8_emulation(manifest: Manifest) -> bool:
    """Whether this CPU's integer kernels would saturate on the bundle's CPU graph, which must then run in FP32."""
    return manifest.int8 is not None and manifest.int8.cpu is None and has_saturating_int8()


def get_rejection_reason(manifest: Manifest, precision: str, backend: str, is_named: bool = False) -> str | None:
    """Return why `precision` is not used on `backend` unless it is forced, or None. The device's gate still applies.

    A precision that is correct but slower than its fallback is allowed if the user named it.
    """
    record = manifest.int8 if precision == "int8" else None
    if record is not None:
        for result in (record, record.cpu if backend in _CPU_BACKENDS else None):
            if result is not None and result.is_conclusive and not result.accepted:
                return result.reason
        if failure := _find_gate_failure(manifest, precision, SIMULATED_BACKEND):
            return f"TensorRT's INT8 arithmetic failed the gate where the bundle was made ({failure})."
    if failure := _find_gate_failure(manifest, precision, backend):
        return f"It failed the gate on {backend} where the bundle was made ({failure})."
    if record is not None and backend in _CPU_BACKENDS and not is_named and requires_int8_emulation(manifest):
        return (
            "This CPU has no VNNI, so its integer kernels would saturate on the 8-bit weights of this older bundle. "
            "`flawline calibrate BUNDLE DATA` makes an INT8 graph that runs on any CPU."
        )
    return None


def _find_gate_failure(manifest: Manifest, precision: str, backend: str) -> str | None:
    """Return the first failed check of the stored gate result, if it failed."""
    results = (result for result in manifest.gate if (result.precision, result.backend) == (precision, backend))
    return next((result.faults[0] for result in results if result.status == "fail"), None)


def get_fallback_order(manifest: Manifest, backend: str) -> list[Precision]:
    """Return the precisions that a Detector tries on `backend`: only those of the escape claim, if it covers any."""
    eligible = get_eligible_precisions(manifest)
    claimed = [name for name in eligible if manifest.claim_applies(name, manifest.thresholds, backend)]
    return [name for name in _FASTEST_FIRST_BY_BACKEND.get(backend, _FASTEST_FIRST) if name in (claimed or eligible)]


def get_default_precision(manifest: Manifest, backend: str | None = None) -> Precision | None:
    """Return the first usable precision on `backend` (default: where the bundle was gated), or None."""
    gated_backends = (result.backend for result in manifest.gate if result.precision == "fp16")
    backend = backend or next(gated_backends, "tensorrt")
    order = get_fallback_order(manifest, backend)
    return next((name for name in order if get_rejection_reason(manifest, name, backend) is None), None)


def get_blocking_failures(manifest: Manifest) -> list[GateResult]:
    """Return the gate failures that fail the bundle. A CPU backend whose INT8 fails falls back to float for itself."""
    eligible = get_eligible_precisions(manifest)
    failures = [result for result in manifest.gate if result.status == "fail" and result.precision in eligible]
    return [result for result in failures if not (result.precision == "int8" and result.backend in _CPU_BACKENDS)]


def has_passed_gate(manifest: Manifest) -> bool:
    """Whether the gate had detections to compare and no blocking failure."""
    return manifest.verified and not get_blocking_failures(manifest)
