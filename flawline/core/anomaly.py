"""From the anomaly head's output to a frame's anomaly map, score and regions."""

from __future__ import annotations

import math
from functools import lru_cache
from typing import NamedTuple, Sequence, Tuple

import cv2
import numpy as np

from flawline.core.acceptance_rules import NO_RULES
from flawline.core.boxes import box_area
from flawline.core.detections import Detections
from flawline.core.errors import InspectionError
from flawline.core.postprocess import DEFAULT_CONF, Thresholds
from flawline.core.schema import Record
from flawline.core.tiling import TileGrid, Window, crop_tile, get_inspected_region

BOX_MARGIN = 24  # network pixels around a defect's box whose features it changes
# A strong anomaly raises the cells around it: by at most these fractions of its peak, for each cell beyond BOX_MARGIN.
_HALO_FRACTIONS = (math.inf, 0.4, 0.15, 0.06)
_REGION_FRACTION = 0.4  # of a group's peak, below which its cells are halo and not part of its region
_MAX_EXCLUDED_FRACTION = 0.25  # of the inspected area; a larger box would hide too much of the part
_PADDING_MARGIN = 32  # network pixels beside padding that are not scored, if the head was fitted without padding


class AnomalyScorer(Record, frozen=True):
    """How the head's map is read. Its values are distances from normal features, and 1.0 is the threshold."""

    stride: int  # network pixels per cell
    has_padding: bool  # whether the images that it was fitted on had letterbox padding
    cell_count: int  # scored in the largest good part
    tail_scale: float  # of an exponential distribution of the good parts' highest scores
    border_gain: float = 1.0  # on the outermost cells, where normal features vary more
    normal_class_ids: Tuple[int, ...] = ()  # the no-defect classes, whose regions it was fitted on too


class AnomalyMap(NamedTuple):
    values: np.ndarray  # (rows, columns) float32
    box: tuple[float, float, float, float]  # the xyxy frame pixels that the cells cover
    region: Window  # the inspected frame pixels
    score: float  # the maximum of `values`

    def find_regions(self) -> np.ndarray:
        """Return (N, 4) float32 xyxy frame pixels: one box for each group of adjacent cells at the threshold."""
        if self.score < 1:
            return np.empty((0, 4), np.float32)
        count, groups = cv2.connectedComponents((self.values >= 1).view(np.uint8))
        peaks = np.zeros(count, np.float32)
        np.maximum.at(peaks, groups[groups > 0].astype(np.intp), self.values[groups > 0])
        mask = self.values >= np.maximum(_REGION_FRACTION * peaks, 1)[groups]
        statistics = cv2.connectedComponentsWithStats(mask.view(np.uint8))[2][1:]
        cells = np.hstack([statistics[:, :2], statistics[:, :2] + statistics[:, 2:4]])
        boxes = cells * self._get_cell_size() + self.box[:2] * 2
        return boxes.clip(self.region[:2] * 2, self.region[2:] * 2).astype(np.float32)

    def exclude_boxes(self, boxes: np.ndarray, margin: float) -> AnomalyMap:
        """Return a copy that is 0 within `margin` cells of the (N, 4) xyxy `boxes`, and in their halo."""
        values = self.values.copy()
        for box in (boxes - self.box[:2] * 2) / self._get_cell_size():
            rings = [get_cell_slices(box, margin + distance) for distance in range(len(_HALO_FRACTIONS))]
            peak = float(self.values[rings[0]].max(initial=1e-6))
            for ring, fraction in zip(rings, _HALO_FRACTIONS):
                values[ring][values[ring] <= fraction * peak] = 0
        return self._replace(values=values, score=float(values.max()))

    def _get_cell_size(self) -> np.ndarray:
        return np.tile(np.subtract(self.box[2:], self.box[:2]) / self.values.shape[::-1], 2)


def get_cell_slices(box: np.ndarray, margin: float) -> tuple[slice, slice]:
    """Return the rows and columns of the cells whose centers are within `margin` of an xyxy box. Both are in cells."""
    left, top, right, bottom = (box + margin * np.array([-1, -1, 1, 1])).round().clip(0).astype(int).tolist()
    return slice(top, bottom), slice(left, right)


def get_scored_cells(grid: TileGrid, window: Window, roi: Window | None, stride: int, has_padding: bool) -> Window:
    """Return the xyxy range of the cells whose centers show the inspected part of `window`. It is never empty."""
    transform, spans = grid.transform, []
    left, top, right, bottom = get_inspected_region(window, transform, roi)
    axes = (left, right, transform.left, transform.width), (top, bottom, transform.top, transform.height)
    for (start, end, offset, length), side in zip(axes, grid.input_hw[::-1]):
        if not has_padding and length > 4 * _PADDING_MARGIN:
            start = max(start, offset + _PADDING_MARGIN) if offset else start
            end = min(end, offset + length - _PADDING_MARGIN) if offset + length < side else end
        first = min((start + (stride - 1) // 2) // stride, side // stride - 1)
        spans.append((first, max((end + stride // 2) // stride, first + 1)))
    return spans[0][0], spans[1][0], spans[0][1], spans[1][1]


class _MapLayout(NamedTuple):
    shape: tuple[int, int]
    box: tuple[float, float, float, float]
    region: Window
    slices: list[tuple[tuple[slice, slice], tuple[slice, slice]]]  # of each window's map, and of the frame's
    gains: np.ndarray  # for the map of any window


@lru_cache(maxsize=64)
def _compute_layout(grid: TileGrid, roi: Window | None, scorer: AnomalyScorer) -> _MapLayout:
    transform = grid.transform
    cells = np.array([get_scored_cells(grid, x, roi, scorer.stride, scorer.has_padding) for x in grid.windows])
    pixel_size = np.divide(transform.source_hw[::-1], (transform.width, transform.height))
    corners = (cells[:, :2] * scorer.stride - (transform.left, transform.top)) * pixel_size
    corners += np.array(grid.windows)[:, :2]
    origin, cell_size = corners.min(axis=0), scorer.stride * pixel_size
    starts = ((corners - origin) / cell_size).round().astype(int)
    targets = np.hstack([starts, starts + cells[:, 2:] - cells[:, :2]])
    columns, rows = targets[:, 2:].max(axis=0).tolist()
    slices = [(np.s_[x[1] : x[3], x[0] : x[2]], np.s_[y[1] : y[3], y[0] : y[2]]) for x, y in zip(cells, targets)]
    # More cells give more chances of a false alarm, so the threshold rises for a frame that is larger than the data's.
    scored_count = int(np.prod(cells[:, 2:] - cells[:, :2], axis=1).sum())
    gain = 1 / (1 + scorer.tail_scale * math.log(max(scored_count / scorer.cell_count, 1)))
    (left, top), (right, bottom) = origin.tolist(), (origin + cell_size * (columns, rows)).tolist()
    region = roi or (*grid.windows[0][:2], *grid.windows[-1][2:])
    window_cells = get_scored_cells(grid, grid.windows[0], None, scorer.stride, scorer.has_padding)
    input_shape = grid.input_hw[0] // scorer.stride, grid.input_hw[1] // scorer.stride
    gains = np.full(input_shape, gain * scorer.border_gain, np.float32)
    crop_tile(gains, window_cells)[1:-1, 1:-1] = gain
    return _MapLayout((rows, columns), (left, top, right, bottom), region, slices, gains)


def build_anomaly_map(
    outputs: Sequence[np.ndarray],
    grid: TileGrid,
    scorer: AnomalyScorer,
    detections: Detections,
    thresholds: Thresholds,
    roi: Window | None = None,
) -> AnomalyMap:
    """`outputs` has the head's output for each window. Raises InspectionError if it is invalid.

    Cells near a confident detection of a class that may pass are excluded, so that the class's rule alone decides.
    """
    layout = _compute_layout(grid, roi, scorer)
    maps = [output[-layout.gains.size :].reshape(layout.gains.shape) * layout.gains for output in outputs]
    if len(outputs) == 1:
        values = maps[0][layout.slices[0][0]]
    else:
        values = np.zeros(layout.shape, np.float32)
        for window_map, (source, target) in zip(maps, layout.slices):
            np.maximum(values[target], window_map[source], out=values[target])
    score = float(values.max())
    if not 0 < score < math.inf:
        raise InspectionError(
            f"The anomaly head produced a maximum of {score:g}, where it must be positive and finite",
            "Run `flawline verify BUNDLE` and select a precision that passes.",
        )
    anomaly_map = AnomalyMap(values, layout.box, layout.region, score)
    if len(detections) and (thresholds.benign or thresholds.rules):
        class_ids = {*thresholds.benign, *(thresholds.rules or NO_RULES).tolerated_class_ids}
        is_excluded = np.isin(detections.class_ids, list(class_ids - set(scorer.normal_class_ids)))
        is_excluded &= detections.scores >= DEFAULT_CONF
        is_excluded &= box_area(detections.boxes) <= _MAX_EXCLUDED_FRACTION * box_area(np.array([layout.region]))
        return anomaly_map.exclude_boxes(detections.boxes[is_excluded], BOX_MARGIN / scorer.stride)
    return anomaly_map
