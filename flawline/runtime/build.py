"""`flawline build`: gated and cached engines for this device, or bare plans for another GPU."""

from __future__ import annotations

import logging
from pathlib import Path
from typing import List, Union

from flawline.bundle.bundle import Bundle
from flawline.bundle.gate_schema import GateResult
from flawline.bundle.manifest import Manifest
from flawline.bundle.names import PRECISIONS, Precision
from flawline.bundle.precision_policy import get_eligible_precisions
from flawline.core.arguments import PathLike, validate_choice
from flawline.core.errors import FlawlineError, GateError
from flawline.core.files import write_atomic
from flawline.core.schema import Record
from flawline.core.tiling import compute_strip_grid, compute_tile_grid, get_camera_input_hw
from flawline.runtime.backend_selection import validate_bundle_status
from flawline.runtime.backends.tensorrt import TensorRTBackend
from flawline.runtime.engine_cache import get_cache_root
from flawline.runtime.input_sizes import verify_camera_size
from flawline.runtime.tensorrt.builder import build_plan, create_build_task
from flawline.runtime.tensorrt.compat import RTX, load_tensorrt
from flawline.runtime.verification import CachedModel, make_unverified_error, verify_backend

logger = logging.getLogger(__name__)


class BuildResult(Record, frozen=True, rename={"environment": "setup"}):
    """Engines built for this device. Those that passed the gate are in the cache."""

    environment: str
    gate: List[GateResult]

    def __repr__(self) -> str:
        statuses = ", ".join(f"{result.precision}={result.status!r}" for result in self.gate)
        return f"BuildResult({statuses}, environment={self.environment!r})"


class PlanFile(Record, frozen=True, rename={"size_bytes": "bytes"}):
    precision: Precision
    path: Path
    size_bytes: int


class CrossBuildResult(Record, frozen=True):
    """Plans built for another GPU."""

    library: str
    target: str
    verified: bool  # always False, since the plans have not run
    plans: List[PlanFile]


def build_engines(
    bundle: PathLike,
    *,
    precision: str | None = None,
    rebuild: bool = False,
    target: str | None = None,
    out: PathLike | None = None,
) -> Union[BuildResult, CrossBuildResult]:
    """Build, gate and cache TensorRT engines for this device: every eligible precision, or only `precision`.

    `rebuild` ignores cached engines. With `target`, such as "sm86", it writes unverified TensorRT-RTX plans to `out`.
    Raises GateError, after building all the others, if a precision fails or the bundle is unverified; its `result`
    has every precision's outcome.
    """
    if (target is None) != (out is None):
        raise FlawlineError("target and out go together", "Omit both to build verified engines for this device.")
    opened = Bundle.open(bundle)
    precisions = _select_precisions(opened.manifest, precision)
    if target is not None and out is not None:
        return _write_plans(opened, precisions, str(target).lower().replace("_", ""), Path(out))
    try:
        environment = TensorRTBackend.describe_environment()
    except FlawlineError as error:
        remedy = f"{error.remedy} To build plans without a GPU, add --target sm86 --out DIR."
        raise FlawlineError(error.cause, remedy) from error
    result = BuildResult(environment, [build_precision(opened, name, rebuild) for name in precisions])
    try:
        _validate_result(opened, result)
    except GateError as error:
        error.result = result
        raise
    return result


def build_precision(bundle: Bundle, precision: Precision, rebuild: bool = False) -> GateResult:
    """Build and gate one precision, and cache every engine that a strict Detector loads for it."""
    result = verify_backend(bundle, TensorRTBackend, precision, rebuild=rebuild)
    if result.status != "fail":
        _build_auxiliary_engines(bundle, precision, None)
        camera_result = verify_camera_size(bundle, TensorRTBackend, precision, rebuild)
        if camera_result and camera_result.status == "pass":
            _build_auxiliary_engines(bundle, precision, get_camera_input_hw(bundle.manifest.input))
    return result


def _build_auxiliary_engines(bundle: Bundle, precision: Precision, input_hw: tuple[int, int] | None) -> None:
    if (engine := CachedModel(bundle, TensorRTBackend, precision, input_hw).read_gated_engine()) is None:
        raise FlawlineError("cannot store the engines", "Free space there, and build again.", get_cache_root())
    with TensorRTBackend(bundle, precision, engine.content, input_hw) as backend:
        backend.load_top_k(allow_build=True)
        spec = bundle.manifest.input
        camera_hw = spec.framing.camera_hw
        if grid := camera_hw and (compute_strip_grid if input_hw else compute_tile_grid)(camera_hw, spec):
            for channels, rgb in ((1, False), (3, False), (3, True)):
                backend.prepare_frames(grid.transform, channels, rgb, retry=True)


def _validate_result(bundle: Bundle, result: BuildResult) -> None:
    if failed := [gate.precision for gate in result.gate if gate.status == "fail"]:
        cause = f"did not build or pass the gate in {' and '.join(failed)}"
        raise GateError(cause, "Run `flawline build` with --rebuild, or use a precision that passes.", bundle.directory)
    if any(gate.status == "unverified" for gate in result.gate):
        raise make_unverified_error(bundle)
    validate_bundle_status(bundle)


def _write_plans(bundle: Bundle, precisions: list[Precision], target: str, directory: Path) -> CrossBuildResult:
    library, plans = load_tensorrt([RTX]), []
    for precision in precisions:
        plan = build_plan(library, create_build_task(library, bundle, precision, target=target))
        # The name includes the graph's hash, so that another model's plan in the same directory is never replaced.
        digest = bundle.manifest.files[library.get_graph_name(precision)]
        path = directory / f"{precision}-{target}-{digest[:8]}.plan"
        write_atomic(path, plan)
        plans.append(PlanFile(precision, path, len(plan)))
    logger.warning("These plans are unverified: none has run. For the line, run `flawline build` on its own device.")
    return CrossBuildResult(library.name, target, False, plans)


def _select_precisions(manifest: Manifest, precision: str | None) -> list[Precision]:
    if precision is not None:
        return [validate_choice("precision", precision, PRECISIONS)]
    eligible = get_eligible_precisions(manifest)
    if len(eligible) < len(manifest.precisions):
        logger.info("Skipping int8, which the accuracy guard did not accept. Use --precision int8 to build it anyway.")
    return eligible[::-1]
