"""The quick image-quality check, on a fixed sample of the network's input. A GPU backend gathers the same sample."""

from __future__ import annotations

import math
import operator
from functools import lru_cache
from itertools import groupby
from typing import NamedTuple, Sequence

import numpy as np

from flawline.core.image_quality import ImageQualityLimits, get_region_size
from flawline.core.image_statistics import (
    BLACK_LEVEL,
    LAGS,
    WHITE_LEVEL,
    PixelMoments,
    QualityMetrics,
    RepeatedLines,
    compute_metrics,
)
from flawline.core.tiling import TileGrid, Window, get_inspected_region

_POINTS_PER_CHANNEL = 144
_POINT_COUNT = 3 * _POINTS_PER_CHANNEL
# Each point, its `LAGS` and lag 1 along x and along y, and the same pixel's next channel.
_TAP_COUNT = 4 + 2 * len(LAGS)
_AUTOCORRELATION_ERROR = 5 / math.sqrt(_POINT_COUNT)  # five standard errors of the estimate for white noise
_LINE_SAMPLE_COUNT = 8  # so that a line's samples are one uint64
_CONSTANT_LINE_FACTOR = 0x0101010101010101
_MIN_LINE_STEP, _LINE_STEPS_PER_LIMIT = 2, 3
_RESIZE_BLUR = 3  # network pixels of a run of identical lines that resizing can blend with their neighbors
_MAX_AVERAGED_SCALE = 0.75  # below it, resizing blends a short run of constant lines with its neighbors
_SOURCE_LINE_COUNT = 24  # of the frame's own rows, and of its columns, that are sampled at such a scale
_MIN_SOURCE_LINE_LIMIT = 3  # of those
_GOLDEN_RATIO = (math.sqrt(5) - 1) / 2
# The squared differences of `PixelMoments` along x and along y, and then between channels.
_TAP_PAIRS = [(0, 1), (0, 2), (0, 3), (1, 2), (0, 4), (0, 5), (0, 6), (0, 7), (5, 6), (0, 8), (0, 9)]
_PAIR_WEIGHTS = np.array([np.eye(_TAP_COUNT)[first] - np.eye(_TAP_COUNT)[second] for first, second in _TAP_PAIRS])
# From the flattened Gram matrix of the taps to the first tap's sum of squares, and that of each pair's difference.
_MOMENT_WEIGHTS = np.array([np.kron(row, row) for row in (np.eye(_TAP_COUNT)[0], *_PAIR_WEIGHTS)])
_CHANNEL_MEAN_WEIGHTS = np.kron(np.eye(3), np.full(_POINTS_PER_CHANNEL, 1 / _POINTS_PER_CHANNEL))
_BLACK, _WHITE, _GRAY = range(3)
_KIND_BY_LEVEL = bytes(
    _BLACK if level < BLACK_LEVEL else _WHITE if level > WHITE_LEVEL else _GRAY for level in range(256)
)
_BLACK_LINE, _WHITE_LINE, _GRAY_LINE = (bytes([kind]) * _LINE_SAMPLE_COUNT for kind in (_BLACK, _WHITE, _GRAY))


class QuickCheckResult(NamedTuple):
    """False does not refuse a frame: it means that the corresponding check must read every pixel."""

    metrics_passed: bool  # in any window
    lines_passed: bool  # in every window

    def merge_result(self, other: QuickCheckResult) -> QuickCheckResult:
        return QuickCheckResult(self.metrics_passed or other.metrics_passed, self.lines_passed and other.lines_passed)


class _LineCheck(NamedTuple):
    """Of the rows or of the columns."""

    start: int  # of its lines among the sampled ones
    end: int
    max_counts: RepeatedLines  # of sampled lines


class QualityProbe:
    """Checks `network_input.reshape(-1)[probe.indices]`, a uint8 sample of `region` of an (H, W, 3) input.

    It runs with cold caches, where each distinct numpy routine costs more than its arithmetic, so it uses few of them.
    """

    def __init__(
        self, limits: ImageQualityLimits, grid: TileGrid, region: Window, line_limits: tuple[RepeatedLines, ...]
    ) -> None:
        """`line_limits` are for rows and for columns, in network pixels."""
        self._limits, self._scale = limits, grid.scale
        self._min_metrics = [
            limit + _AUTOCORRELATION_ERROR if limit and name == "autocorrelation" else limit
            for name, limit in zip(QualityMetrics._fields, limits.min_metrics)
        ]
        left, top, right, bottom = region
        row_stride = 3 * grid.input_hw[1]
        self._has_points = min(right - left, bottom - top) > LAGS[-1] + 1
        indices = [_get_point_indices(region, row_stride)] if self._has_points else []
        self._line_checks: list[_LineCheck] = []
        axes = (top, bottom, row_stride), (left, right, 3)
        offset = 0
        for (start, end, stride), (first, last, cross_stride), axis_limits in zip(axes, axes[::-1], line_limits):
            if (min_limit := min(axis_limits)) < math.inf:
                step = max(_MIN_LINE_STEP, int(min_limit - _RESIZE_BLUR) // _LINE_STEPS_PER_LIMIT + 1)
                lines = np.arange(start, end, step)
                positions = first + (np.arange(_LINE_SAMPLE_COUNT) + 0.5) * (last - first) // _LINE_SAMPLE_COUNT
                indices.append((lines[:, None] * stride + positions * cross_stride + 1).ravel())  # green
                max_counts = (max(1, int(min((limit - _RESIZE_BLUR) / step - 1, len(lines)))) for limit in axis_limits)
                self._line_checks.append(_LineCheck(offset, offset + len(lines), RepeatedLines(*max_counts)))
                offset += len(lines)
        self._line_offset = _TAP_COUNT * _POINT_COUNT * self._has_points
        self.indices = np.concatenate(indices or [np.zeros(1)]).astype(np.intp)

    def copy_taps(self, samples: np.ndarray) -> bytes:
        """Return the part of `samples` that `measure_taps` reads. It is empty for a region of a few pixels."""
        return samples[: self._line_offset].tobytes()

    def check_samples(self, samples: np.ndarray) -> QuickCheckResult:
        return QuickCheckResult(
            self._has_points and self._check_points(samples),
            not self._line_checks or self._check_lines(samples[self._line_offset :]),
        )

    def _check_points(self, samples: np.ndarray) -> bool:
        """A blank frame never passes, because it has no edges."""
        taps = samples[: self._line_offset].astype(np.float64).reshape(_TAP_COUNT, -1)
        mean_square, *differences = (_MOMENT_WEIGHTS.dot(taps.dot(taps.T).ravel()) / _POINT_COUNT).tolist()
        blue, green, red = _CHANNEL_MEAN_WEIGHTS.dot(taps[0]).tolist()
        variance = mean_square - (blue * blue + green * green + red * red) / 3
        value_range, is_binary = (
            (samples.item(samples.argmin()), samples.item(samples.argmax())),
            self._limits.is_binary,
        )
        moments = PixelMoments((blue + green + red) / 3, variance, value_range, (differences[:5], differences[5:10]))
        if any(map(operator.lt, compute_metrics(moments, is_binary, self._scale), self._min_metrics)):
            return False
        has_edges = differences[2] >= 1 and differences[7] >= 1
        return has_edges and self._limits.find_color_error(math.sqrt(max(differences[10], 0)), blue - red) is None

    def _check_lines(self, samples: np.ndarray) -> bool:
        """Upper bounds from searches in bytes clear most frames, and exact counts of the sampled lines most others."""
        lines, kinds = samples.view(np.uint64), samples.tobytes().translate(_KIND_BY_LEVEL)
        is_repeat = (lines[1:] == lines[:-1]).tobytes()
        for start, end, max_counts in self._line_checks:
            axis_kinds, axis_repeats = (
                kinds[_LINE_SAMPLE_COUNT * start : _LINE_SAMPLE_COUNT * end],
                is_repeat[start:end],
            )
            if (
                axis_kinds.count(_BLACK_LINE) > max_counts.black
                or (max_counts.white < end - start and axis_kinds.count(_WHITE_LINE) > max_counts.white)
                or (1 in axis_repeats and axis_kinds.count(_GRAY_LINE) > max_counts.gray)
                or b"\1" * int(max_counts.copied) in axis_repeats
            ) and not _check_line_counts(lines[start:end].tolist(), axis_kinds, max_counts):
                return False
        return True


def measure_taps(taps_by_window: Sequence[bytes]) -> tuple[float, float]:
    """Return a frame's brightness, and its sharpness: the mean difference at lag 1 over that at lag 4."""
    taps = np.frombuffer(b"".join(taps_by_window), np.uint8).reshape(-1, _TAP_COUNT, _POINT_COUNT).astype(np.int16)
    if not len(taps):
        return math.nan, math.nan
    differences = np.abs(taps - taps[:, :1]).sum(axis=(0, 2)).tolist()
    fine, coarse = differences[4] + differences[8], differences[2] + differences[6]
    return int(taps[:, 0].sum()) / taps[:, 0].size, fine / coarse if coarse >= _POINT_COUNT / 2 else math.nan


def _check_line_counts(lines: list[int], kinds: bytes, max_counts: RepeatedLines) -> bool:
    line_kinds = [kinds[offset : offset + _LINE_SAMPLE_COUNT] for offset in range(0, len(kinds), _LINE_SAMPLE_COUNT)]
    gray_count = longest_run = 0
    for (line, kind), run in groupby(zip(lines, line_kinds)):
        if kind == _GRAY_LINE and not line % _CONSTANT_LINE_FACTOR:
            gray_count += len(list(run))
        elif kind not in (_BLACK_LINE, _WHITE_LINE):
            longest_run = max(longest_run, len(list(run)))
    counts = line_kinds.count(_BLACK_LINE), line_kinds.count(_WHITE_LINE), gray_count, longest_run
    return all(count <= max_count for count, max_count in zip(counts, max_counts))


def check_source_lines(limits: ImageQualityLimits, frame: np.ndarray, grid: TileGrid, roi: Window | None) -> bool:
    """Whether a sample of a downscaled frame has few constant lines. Each lost packet leaves only a line or two."""
    if grid.scale >= _MAX_AVERAGED_SCALE or not isinstance(frame, np.ndarray):  # a CudaFrame is not downloaded
        return True
    frame_hw = frame.shape[:2]
    plane = frame if frame.ndim == 2 else frame[..., 1]
    lines = plane[_get_source_line_indices(roi or (0, 0, frame_hw[1], frame_hw[0]))].view(np.uint64).tolist()
    for axis, axis_lines in enumerate((lines[:_SOURCE_LINE_COUNT], lines[_SOURCE_LINE_COUNT:])):
        kinds = [_KIND_BY_LEVEL[line & 0xFF] for line in axis_lines if not line % _CONSTANT_LINE_FACTOR]
        if len(kinds) > _MIN_SOURCE_LINE_LIMIT:
            side = get_region_size(frame_hw, roi)[axis]
            for kind, limit in zip((_BLACK, _WHITE, _GRAY), limits.get_line_limits(axis, side, grid.scale)):
                if kinds.count(kind) > max(_MIN_SOURCE_LINE_LIMIT, limit / side * _SOURCE_LINE_COUNT):
                    return False
    return True


@lru_cache(maxsize=64)
def _get_source_line_indices(region: Window) -> tuple[np.ndarray, np.ndarray]:
    """Return the y and x of the samples of rows, and then of columns, at irregular intervals."""
    left, top, right, bottom = region
    lines = (np.arange(_SOURCE_LINE_COUNT) * _GOLDEN_RATIO % 1).repeat(_LINE_SAMPLE_COUNT)
    positions = np.tile((np.arange(_LINE_SAMPLE_COUNT) + 0.5) / _LINE_SAMPLE_COUNT, _SOURCE_LINE_COUNT)
    rows, columns = np.append(lines, positions) * (bottom - top), np.append(positions, lines) * (right - left)
    return top + rows.astype(np.intp), left + columns.astype(np.intp)


def _get_point_indices(region: Window, row_stride: int) -> np.ndarray:
    """Return the taps of points on a Fibonacci lattice, which does not alias with a periodic pattern."""
    left, top, right, bottom = region
    fractions = np.arange(_POINTS_PER_CHANNEL) + np.arange(3)[:, None] / 3
    rows = top + (fractions / _POINTS_PER_CHANNEL * (bottom - top - LAGS[-1])).astype(np.intp)
    columns = left + (3 * fractions * _GOLDEN_RATIO % 1 * (right - left - LAGS[-1])).astype(np.intp)
    pixels, channels = rows * row_stride + 3 * columns, np.arange(3)[:, None]
    offsets = [0, *(3 * lag for lag in (*LAGS, 1)), *(row_stride * lag for lag in (*LAGS, 1))]
    return np.stack([*(pixels + channels + offset for offset in offsets), pixels + (channels + 1) % 3]).ravel()


def build_quality_probes(
    limits: ImageQualityLimits, frame_hw: tuple[int, int], grid: TileGrid, roi: Window | None
) -> tuple[QualityProbe, ...]:
    """Return a probe for each window of `grid`. Windows with the same region share one."""
    transform, region_hw = grid.transform, get_region_size(frame_hw, roi)
    line_limits = []
    for axis, side in enumerate((transform.height, transform.width)):
        window_count = len({window[1 - axis] for window in grid.windows})  # lines may be spread over all of them
        factor = side / transform.source_hw[axis] / window_count
        line_limits.append(
            RepeatedLines(*(limit * factor for limit in limits.get_line_limits(axis, region_hw[axis], grid.scale)))
        )
    regions = [get_inspected_region(window, transform, roi) for window in grid.windows]
    probes = {region: QualityProbe(limits, grid, region, tuple(line_limits)) for region in set(regions)}
    return tuple(probes[region] for region in regions)
