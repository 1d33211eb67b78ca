"""What `export` records of its data's frames: the input contract and the image-quality limits."""

from __future__ import annotations

import logging
import math
from pathlib import Path
from typing import Mapping, Sequence

import numpy as np
from msgspec.structs import replace

from flawline.bundle.writer import BundleWriter
from flawline.core.errors import FlawlineError, InspectionError
from flawline.core.image_quality import ImageQualityLimits
from flawline.core.image_statistics import ImageStatistics, find_outliers
from flawline.core.input_contract import describe_size_violation, is_oversized, validate_frame_size
from flawline.core.input_spec import Framing, InputSpec
from flawline.core.tiling import compute_tile_grid
from flawline.data.dataset import Sample

logger = logging.getLogger(__name__)

_MAX_LOGGED_OUTLIERS = 5
_DEFECT_SIDE_QUANTILE = 0.99


def resolve_input_spec(
    spec: InputSpec,
    sizes_hw: Mapping[Path, tuple[int, int]],
    tile: bool | None = None,
    stretch: bool = False,
    frame_hw: tuple[int, int] | None = None,
) -> InputSpec:
    """Return the bundle's spec, from the checkpoint's, the sizes of the data's images (if any) and the user's options.

    Raises FlawlineError if the data or `frame_hw` is outside the contract of the checkpoint's own training data.
    """
    spec = spec.with_tile(tile, stretch or None, frame_hw)
    spec = replace(spec, framing=_complete_framing(spec, list(sizes_hw.values())))
    violations = {path: size for path, size in sizes_hw.items() if describe_size_violation(size, spec)}
    if 2 * len(violations) <= len(sizes_hw):  # a few are outliers, unless they would be downscaled far more
        violations = {path: size for path, size in violations.items() if is_oversized(size, spec)}
    checks: list[tuple[Path | None, tuple[int, int]]] = [*violations.items(), *([(None, frame_hw)] if frame_hw else [])]
    for path, size in checks:
        try:
            validate_frame_size(size, spec)
        except InspectionError as error:
            raise FlawlineError(error.cause, error.remedy, path) from error
    return spec


def record_defect_side(spec: InputSpec, samples: Sequence[Sample]) -> InputSpec:
    """Return `spec` with the `long_defect_side` of these samples' labels, if they have any."""
    sides = []
    for sample in samples:
        if sample.size_hw:
            boxes = sample.get_pixel_labels(sample.size_hw).boxes * compute_tile_grid(sample.size_hw, spec).scale
            sides += (boxes[:, 2:] - boxes[:, :2]).max(axis=1).tolist()
    if not sides:
        return spec
    long_defect_side = math.ceil(np.quantile(sides, _DEFECT_SIDE_QUANTILE))
    return replace(spec, framing=replace(spec.framing, long_defect_side=long_defect_side))


def _complete_framing(spec: InputSpec, sizes_hw: list[tuple[int, int]]) -> Framing:
    """An imported checkpoint records no sizes, and a format-1 checkpoint only some, so the data supplies the rest."""
    framing = spec.framing
    if framing.smallest or not (sizes_hw or framing.typical_hw):
        return framing
    if framing.typical_hw:
        same_scale_sizes = [size for size in sizes_hw if not describe_size_violation(size, _clear_declarations(spec))]
        measured = Framing.from_sizes([framing.typical_hw, *same_scale_sizes])
        return replace(framing, smallest=measured.smallest, aspect_range=measured.aspect_range)
    measured = Framing.from_sizes(sizes_hw)
    if framing.tile and max(measured.typical_hw or ()) > 2 * max(spec.size_hw):
        logger.info("The images are far larger than the network's input, so --tile keeps their native resolution.")
        measured = replace(measured, tiled=True)
    return replace(measured, tile=framing.tile, stretch=framing.stretch, frame_hw=framing.frame_hw)


def _clear_declarations(spec: InputSpec) -> InputSpec:
    return replace(spec, framing=replace(spec.framing, tile=None, stretch=False))


def add_input_statistics(bundle: BundleWriter, statistics: Mapping[Path, ImageStatistics]) -> None:
    """Store the image-quality limits. Pass every image, good parts included, so that the limits accept them all."""
    paths, images = list(statistics), list(statistics.values())
    outliers = find_outliers(images)
    if outliers:
        logger.warning(
            "%d of the data's images set no limit, and frames like them are refused: %s. `flawline check` lists all.",
            len(outliers),
            "; ".join(f"{paths[index]} is {outliers[index]}" for index in sorted(outliers)[:_MAX_LOGGED_OUTLIERS]),
        )
    limits = ImageQualityLimits.from_statistics(images)
    if limits.blank_parts:
        logger.warning("Many of the data's images have one color, so such a frame is inspected as a part.")
    bundle.update_manifest(capture=limits)
