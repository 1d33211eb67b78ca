"""Running the parity gate on a device before a model is used there, and caching the engine and the result."""

from __future__ import annotations

import logging

from flawline.bundle.bundle import Bundle
from flawline.bundle.gate_schema import GateResult
from flawline.core.errors import FlawlineError, GateError, InspectionError
from flawline.parity.gate import make_failed_result, run_gate
from flawline.parity.shape_gate import run_shape_gate
from flawline.runtime.backends.base import Backend
from flawline.runtime.engine_cache import CachedEngine, EngineCache
from flawline.runtime.gate_cache import GateCache, GateCacheRecord

logger = logging.getLogger(__name__)


class CachedModel:
    """The engine and gate caches of one precision of a bundle, on one backend, at one input size."""

    def __init__(
        self, bundle: Bundle, backend_class: type[Backend], precision: str, input_hw: tuple[int, int] | None = None
    ) -> None:
        manifest = bundle.manifest
        self._bundle, self._backend_class, self._precision, self._input_hw = bundle, backend_class, precision, input_hw
        self._engine_cache = EngineCache(
            # Other input sizes have their own namespace, so that many of them cannot evict a bundle's main engine.
            f"{backend_class.name}-shapes" if input_hw else backend_class.name,
            {
                "graphs": manifest.get_file_hashes(precision),
                "precision": precision,
                "input_hw": input_hw or manifest.input.size_hw,
            },
            backend_class.describe_environment(),
            backend_class.get_cache_key_values(),
            backend_class.compiled_suffix,
        )
        self._gate_cache = GateCache(self._engine_cache, manifest, precision)
        self.record = self._gate_cache.read_record()

    def read_gated_engine(self) -> CachedEngine | None:
        """Return the engine that `record` is about, if it is intact."""
        sha256 = self.record and self.record.engine_sha256
        return self._engine_cache.read_engine(sha256) if sha256 else None

    def create_backend(self, engine: CachedEngine | None) -> Backend:
        """Load `engine`, or compile the graph if it is None."""
        size = {"input_hw": self._input_hw} if self._input_hw else {}
        return self._backend_class(self._bundle, self._precision, engine.content if engine else None, **size)

    def load_or_compile(self) -> tuple[Backend, CachedEngine | None]:
        """Return the backend, and the cached engine that it loaded, if any."""
        if engine := self.read_gated_engine() or self._engine_cache.read_newest_engine():
            try:
                return self.create_backend(engine), engine
            except FlawlineError as error:
                logger.warning("The cached %s model does not load, so it is being rebuilt. %s", self._precision, error)
        self._engine_cache.log_environment_change()
        return self.create_backend(None), None

    def run_and_cache_gate(
        self, backend: Backend, engine: CachedEngine | None, cache_failure: bool = True
    ) -> GateResult:
        """`engine` is the cached one that `backend` loaded. A newly compiled one is cached unless it fails."""
        try:
            result = (
                run_shape_gate(
                    self._bundle,
                    backend.infer,
                    self._input_hw,
                    self._precision,
                    backend.name,
                    backend.get_anomaly_output,
                )
                if self._input_hw
                else run_gate(self._bundle, backend.infer, self._precision, backend.name, backend.get_anomaly_output)
            )
        except InspectionError as error:  # not cached, since the cause may be transient
            return make_failed_result(self._precision, backend.name, str(error))
        if result.status == "fail" and not cache_failure:
            return result
        try:
            sha256 = engine.sha256 if engine else None
            if engine is None and result.status != "fail" and (content := backend.serialize()):
                sha256 = self._engine_cache.write_engine(content)
            self._gate_cache.write_record(GateCacheRecord(sha256, result))  # last, so it never names a missing engine
        except OSError as error:
            logger.warning(
                "%s cannot be written (%s), so the model will be compiled and verified at every start. "
                "Set XDG_CACHE_HOME to a writable directory.",
                self._engine_cache.directory,
                error.strerror,
            )
        return result


def verify_backend(
    bundle: Bundle,
    backend_class: type[Backend],
    precision: str,
    input_hw: tuple[int, int] | None = None,
    rebuild: bool = False,
) -> GateResult:
    """Run the gate now, and cache its result for this device.

    A model that does not load or run has failed too, but that is not cached. With `rebuild`, a new engine is compiled,
    and replaces the cached one only if it passes.
    """
    model = CachedModel(bundle, backend_class, precision, input_hw)
    bundle.get_path(f"{precision}.onnx")
    try:
        backend, engine = (model.create_backend(None), None) if rebuild else model.load_or_compile()
        with backend:
            return model.run_and_cache_gate(backend, engine, cache_failure=not (rebuild and model.read_gated_engine()))
    except FlawlineError as error:
        return make_failed_result(precision, backend_class.name, str(error))


def load_verified_backend(
    bundle: Bundle,
    backend_class: type[Backend],
    precision: str,
    force: bool = False,
    input_hw: tuple[int, int] | None = None,
    allow_unverified: bool = True,
) -> Backend:
    """Load the cached engine if it has a gate result here; otherwise compile it and run the gate first.

    Raises GateError if it fails, unless `force`, or if the gate has no detection to compare, unless `allow_unverified`.
    """
    model = CachedModel(bundle, backend_class, precision, input_hw)
    record = model.record
    if record is not None and record.result.status == "fail" and not force:
        raise _make_gate_error(bundle, record.result)
    backend, engine = model.load_or_compile()
    try:
        is_gated = record is not None and record.engine_sha256 == (engine.sha256 if engine else None)
        result = record.result if record and is_gated else model.run_and_cache_gate(backend, engine)
        if result.status == "unverified" and not allow_unverified:
            raise make_unverified_error(bundle)
        if result.status == "fail":
            if not force:
                raise _make_gate_error(bundle, result)
            logger.warning("%s failed the gate on %s and is used only because it was forced.", precision, backend.name)
    except BaseException:
        backend.close()
        raise
    return backend


def make_unverified_error(bundle: Bundle) -> GateError:
    return GateError(
        "is unverified: its golden outputs contain no detected defect, so nothing shows that the model finds any",
        "Export it again with --data (any directory of images with defects will do), from a model that detects some. "
        "To run it regardless, pass --force (force=True).",
        bundle.directory,
    )


def _make_gate_error(bundle: Bundle, result: GateResult) -> GateError:
    return GateError(
        f"failed the gate in {result.precision} on {result.backend} ({result.faults[0].rstrip('.')})",
        f"`flawline verify {bundle.directory}` runs the gate again and shows every difference.",
        bundle.directory,
    )
