"""How many real images the input contract and the image-quality check refuse, and how many damaged copies.

python -m benchmarks.captures DATA...

The limits come from the training split alone, which is stricter than `export`, and every image is then checked.
"""

from __future__ import annotations

import math
from pathlib import Path

import click
import cv2
import numpy as np

from flawline.core.errors import InspectionError
from flawline.core.image_io import read_image, read_image_size
from flawline.core.image_quality import ImageQualityLimits
from flawline.core.image_statistics import measure_image
from flawline.core.input_contract import validate_frame_size
from flawline.core.input_spec import PAD_GRAY, Framing, InputSpec, parse_size
from flawline.core.quality_probe import QuickCheckResult, build_quality_probes
from flawline.core.tiling import compute_tile_grid, render_tile
from flawline.data.loader import load_dataset

_RNG = np.random.default_rng(0)
_DAMAGED_IMAGE_COUNT = 20
DAMAGE_FUNCTIONS = {
    "light at 2%": lambda frame: frame // 50 + _RNG.integers(4, size=frame.shape, dtype=np.uint8),
    "white": lambda frame: np.full_like(frame, 255),
    "blur of 1%": lambda frame: cv2.GaussianBlur(frame, (0, 0), max(frame.shape) / 100),
    "blur of 4%": lambda frame: cv2.GaussianBlur(frame, (0, 0), max(frame.shape) / 25),
    "motion blur of 5%": lambda frame: cv2.blur(frame, (max(frame.shape) // 20, 1)),
    "noise only": lambda frame: _RNG.integers(100, 140, size=frame.shape, dtype=np.uint8),
    "75% of rows black": lambda frame: _fill_rows(frame, 0.75),
}


def _fill_rows(frame: np.ndarray, fraction: float) -> np.ndarray:
    damaged = frame.copy()
    damaged[-round(fraction * len(frame)) :] = 0
    return damaged


def run_quick_check(frame: np.ndarray, limits: ImageQualityLimits, spec: InputSpec) -> QuickCheckResult:
    grid = compute_tile_grid(frame.shape[:2], spec)
    probes = build_quality_probes(limits, frame.shape[:2], grid, None)
    samples = (
        render_tile(frame, spec, grid, window).take(probe.indices) for window, probe in zip(grid.windows, probes)
    )
    metrics_passed, lines_passed = zip(*(probe.check_samples(sample) for probe, sample in zip(probes, samples)))
    return QuickCheckResult(any(metrics_passed), all(lines_passed))


def check_frame(frame: np.ndarray, limits: ImageQualityLimits, spec: InputSpec) -> tuple[bool, bool]:
    """Return whether the Detector refuses the frame, and whether it reads every pixel to decide."""
    quick_check = run_quick_check(frame, limits, spec)
    try:
        validate_frame_size(frame.shape[:2], spec)
        if not quick_check.metrics_passed:
            limits.validate_metrics(frame, spec)
        if not quick_check.lines_passed:
            limits.validate_lines(frame, spec)
    except InspectionError:
        return True, True
    return False, not all(quick_check)


@click.command(help=__doc__)
@click.argument("directories", nargs=-1, type=click.Path(exists=True, path_type=Path))
def main(directories: tuple[Path, ...]) -> None:
    columns = ["data", "real images refused", "fully read", *DAMAGE_FUNCTIONS]
    click.echo(f"| {' | '.join(columns)} |\n{'|---' * len(columns)}|")
    for directory in directories:
        dataset = load_dataset(directory)
        training_paths, paths = [sample.path for sample in dataset.train], [*dataset.paths]

        sizes_hw = [read_image_size(path) for path in training_paths]
        side = max(sorted(sizes_hw, key=max)[len(sizes_hw) // 2])
        framing = Framing.from_sizes(sizes_hw, tiled=side > 2560)
        spec = InputSpec(parse_size(str(min(side, 640))), PAD_GRAY, 8, framing)
        statistics = [measure_image(read_image(path, dataset.bit_depth), spec) for path in training_paths]
        limits = ImageQualityLimits.from_statistics(statistics)
        refused, fully_read = np.sum(
            [check_frame(read_image(path, dataset.bit_depth), limits, spec) for path in paths], 0
        )
        frames = [
            read_image(path, dataset.bit_depth) for path in paths[:: math.ceil(len(paths) / _DAMAGED_IMAGE_COUNT)]
        ]
        fractions = [
            np.mean([check_frame(damage(frame), limits, spec)[0] for frame in frames])
            for damage in DAMAGE_FUNCTIONS.values()
        ]
        cells = [directory.name, f"{refused} of {len(paths)}", f"{fully_read / len(paths):.1%}"]
        click.echo(f"| {' | '.join([*cells, *(f'{fraction:.0%}' for fraction in fractions)])} |")


if __name__ == "__main__":
    main()
