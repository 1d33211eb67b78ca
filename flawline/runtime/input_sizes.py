"""Backends at other input sizes than the bundle's, for inspecting large frames in one pass."""

from __future__ import annotations

import logging
from typing import NamedTuple

from flawline.bundle.bundle import Bundle
from flawline.bundle.gate_schema import GateResult
from flawline.bundle.graph_shape import is_fully_convolutional
from flawline.core.errors import FlawlineError
from flawline.core.tiling import get_camera_input_hw
from flawline.runtime.backends.base import Backend
from flawline.runtime.verification import CachedModel, load_verified_backend, verify_backend

logger = logging.getLogger(__name__)


class ResizedBackendLoader(NamedTuple):
    bundle: Bundle
    backend_class: type[Backend]
    precision: str
    strict: bool = False

    def load_backend(self, input_hw: tuple[int, int], is_camera_size: bool) -> Backend | None:
        """Return a backend that has passed the gate at `input_hw`, or None if frames must be cut into tiles.

        Strict mode compiles nothing, and a backend that compiles slowly does so only for the declared camera size.
        """
        if not _supports_one_pass(self.bundle):
            return None
        message = f"Frames are inspected in tiles, which is slower than one pass at {input_hw[1]}x{input_hw[0]}."
        try:
            if not self.strict and (is_camera_size or self.backend_class.compiles_quickly):
                return load_verified_backend(self.bundle, self.backend_class, self.precision, input_hw=input_hw)
            model = CachedModel(self.bundle, self.backend_class, self.precision, input_hw)
            record, engine = model.record, model.read_gated_engine()
            if record and record.result.status == "pass" and (engine or not record.engine_sha256):
                return model.create_backend(engine)
            if not record or record.result.status == "pass":
                message += " To prepare that, export with --frame-size, and run `flawline build`."
        except FlawlineError as error:
            message += f" The bundle {error.cause}." if error.path == self.bundle.directory else f" {error}"
        logger.warning("%s", message)
        return None


def _supports_one_pass(bundle: Bundle) -> bool:
    """A batch size above 1 is meant for tiles."""
    return bundle.manifest.batch == 1 and is_fully_convolutional(bundle)


def verify_camera_size(
    bundle: Bundle, backend_class: type[Backend], precision: str, rebuild: bool = False
) -> GateResult | None:
    """Compile, gate and cache the model for one pass over the camera's frames. None if they need no other size.

    A failure is not the bundle's: the Detector then uses tiles.
    """
    input_hw = get_camera_input_hw(bundle.manifest.input)
    if input_hw is None or not _supports_one_pass(bundle):
        return None
    result = verify_backend(bundle, backend_class, precision, input_hw, rebuild)
    if result.status != "pass":
        logger.warning("%s will inspect frames in tiles, and not in one pass: %s.", precision, "; ".join(result.faults))
    return result
