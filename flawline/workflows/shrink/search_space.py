"""The search space of `shrink`: candidate architectures for one dataset, in order of decreasing cost."""

from __future__ import annotations

import math
from functools import partial
from typing import Iterator, NamedTuple

import numpy as np
from msgspec.structs import replace

from flawline.core.input_spec import SIZE_STEP, InputSpec
from flawline.model.architecture import Architecture
from flawline.train.auto_config import SMALL_DEFECT_SIZE, compute_reg_max, round_up_to_stride
from flawline.train.dataset_statistics import DatasetStatistics

_WIDTHS = (1.0, 0.75, 0.5, 0.375, 0.25, 0.1875, 0.125, 0.0625)  # most give multiples of 16 channels
_MIN_PAN_WIDTH = 0.25  # narrower candidates omit the neck's bottom-up path
_INPUT_SCALES = (0.8, 0.7, 0.6, 0.5)
_MIN_REG_MAX, _DEFAULT_REG_MAX = 8, 16
_MAX_AUGMENTATION_SCALE = 1.25
# The family is kept, since pruning can initialize only layers that the original has.
_INHERITED_FIELDS = ("depth", "width", "max_channels", "levels", "reg_max", "family", "nested_blocks")


class _Stage(NamedTuple):
    """Limits for one part of the sequence of candidates. Defect sizes are the lower quartile's."""

    min_cells_per_defect: float  # on the finest level
    min_width: float
    min_defect_size: float  # input pixels
    keeps_mobilenet: bool = True  # its channel counts are fixed, but a CSP backbone in its place starts untrained


_STAGES = (
    _Stage(2.5, 0.25, 28),
    _Stage(2.5, 0.125, 28),
    _Stage(1.75, 0.125, SMALL_DEFECT_SIZE),
    _Stage(1.75, 0, SMALL_DEFECT_SIZE, keeps_mobilenet=False),
)


class CandidateArchitecture(NamedTuple):
    architecture: Architecture
    size_hw: tuple[int, int]

    def __str__(self) -> str:
        architecture, (height, width) = self
        return (
            f"{width}x{height}, width {architecture.width:g}, "
            f"levels {architecture.levels[0]}-{architecture.levels[1]}, "
            f"reg_max {architecture.reg_max}, {architecture.activation}, {architecture.backbone}, {architecture.path}"
        )


def generate_candidates(
    original: Architecture, spec: InputSpec, statistics: DatasetStatistics
) -> Iterator[CandidateArchitecture]:
    """Yield ReLU first; then the input shape, levels and reg_max that the data needs; then fewer channels and pixels.

    A candidate can repeat. The tile size is kept, since smaller tiles would only be more numerous.
    """
    if original.backbone != "resnet18":  # a ResNet is slow at any size, and is replaced by a CSP backbone
        yield CandidateArchitecture(replace(original, activation="relu"), spec.size_hw)
    reference = Architecture(original.class_count, **{key: getattr(original, key) for key in _INHERITED_FIELDS})
    full_hw = spec.size_hw if spec.framing.tiled else _compute_unpadded_size(spec.size_hw, statistics)
    candidate = CandidateArchitecture(replace(reference, activation="relu"), full_hw)
    widths = [width for width in _WIDTHS if width < original.width]
    sizes_hw = [] if spec.framing.tiled else [_scale_size(full_hw, scale) for scale in _INPUT_SCALES]
    for stage in _STAGES:
        fit_head = partial(_fit_head_to_defects, statistics=statistics, min_cell_count=stage.min_cells_per_defect)
        backbone = "mobilenetv4" if original.backbone == "mobilenetv4" and stage.keeps_mobilenet else "csp"
        yield (candidate := fit_head(replace(candidate.architecture, backbone=backbone), candidate.size_hw))
        while widths and widths[0] >= stage.min_width:
            width = widths.pop(0)
            path = "pan" if width >= _MIN_PAN_WIDTH else "fpn"
            architecture = replace(candidate.architecture, width=width, depth=min(original.depth, 0.33), path=path)
            yield (candidate := fit_head(architecture, candidate.size_hw))
        while sizes_hw and statistics.get_small_defect_size(sizes_hw[0]) >= stage.min_defect_size:
            yield (candidate := fit_head(candidate.architecture, sizes_hw.pop(0)))


def _scale_size(size_hw: tuple[int, int], scale: float) -> tuple[int, int]:
    height, width = (max(1, round(side * scale / SIZE_STEP)) * SIZE_STEP for side in size_hw)
    return height, width


def _compute_unpadded_size(size_hw: tuple[int, int], statistics: DatasetStatistics) -> tuple[int, int]:
    height, width = map(round_up_to_stride, statistics.size_hw * min(np.divide(size_hw, statistics.size_hw)))
    return height, width


def _fit_head_to_defects(
    architecture: Architecture, size_hw: tuple[int, int], statistics: DatasetStatistics, min_cell_count: float
) -> CandidateArchitecture:
    """Select levels and reg_max from the defect sizes. The backbone keeps P4, which holds most of its parameters."""
    small_size = statistics.get_small_defect_size(size_hw)
    max_side = min(statistics.get_max_defect_side(size_hw) * _MAX_AUGMENTATION_SCALE, max(size_hw))
    resolving_levels = [level for level in (3, 4) if small_size >= min_cell_count * 2**level]
    finest = max([architecture.levels[0], *resolving_levels])
    coarsest = max(finest, min(architecture.levels[1], 4 if compute_reg_max(max_side, 16) <= _DEFAULT_REG_MAX else 5))
    reg_max = max(_MIN_REG_MAX, math.ceil(compute_reg_max(max_side, 2**coarsest) / 4) * 4)
    if architecture.has_signed_distances:  # already the cheapest head, and its weights can be inherited
        reg_max = 1
    head_width = max(architecture.get_channel_count(3), min(architecture.class_count, 100))  # as it would be with P3
    return CandidateArchitecture(
        replace(architecture, levels=(finest, coarsest), reg_max=reg_max, head_width=head_width), size_hw
    )
