"""Whether a bundle's escape-rate claim applies to what a Detector actually runs."""

from __future__ import annotations

import logging
from functools import partial

from flawline.bundle.manifest import Manifest
from flawline.bundle.metrics_schema import LargeFrames
from flawline.core.postprocess import Thresholds
from flawline.core.tiling import TileGrid

logger = logging.getLogger(__name__)


class ClaimCheck:
    """`claim` is the manifest's, until a setting or a frame's grid is found that it does not cover; then None."""

    def __init__(self, manifest: Manifest, precision: str, thresholds: Thresholds, backend: str, has_roi: bool) -> None:
        self.claim = manifest.claim
        self._claim_applies = partial(manifest.claim_applies, precision, thresholds, backend)
        if self.claim and (has_roi or not self._claim_applies()):
            logger.warning("The bundle's escape-rate claim does not apply to this precision with these settings.")
            self.claim = None

    def check_grid(self, grid: TileGrid) -> None:
        if self.claim and not self._claim_applies(LargeFrames.from_grids([grid])):
            logger.warning(
                "The bundle's escape-rate claim does not apply: frames of this size are inspected in %s here, but in "
                "%s when it was made. Make it again on this device with `flawline eval --max-escape`.",
                *(("one pass", "tiles") if grid.is_one_pass else ("tiles", "one pass")),
            )
            self.claim = None
