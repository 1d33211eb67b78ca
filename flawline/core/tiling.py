"""How a frame is mapped to network inputs: resized whole, in overlapping tiles, or at its own shape in one pass."""

from __future__ import annotations

import math
from functools import lru_cache
from itertools import product
from typing import Iterator, NamedTuple, Sequence, Tuple

import numpy as np

from flawline.core.boxes import is_contained
from flawline.core.detections import Detections
from flawline.core.errors import InspectionError
from flawline.core.input_spec import MAX_SIDE, InputSpec, round_up_to_stride
from flawline.core.letterbox import Letterbox, LetterboxTransform, compute_fit_scale, get_stretched_size
from flawline.core.tile_merge import merge_tile_detections

OVERLAP = 0.2  # the minimum, as a fraction of a tile's side
_DEFECT_CONTEXT = 32  # network pixels that strips overlap beyond a defect's side: one cell of the coarsest feature map
_MAX_STRIP_OVERLAP = 640  # network pixels; longer defects are merged across strips
MAX_PASS_PIXELS = 8_500_000  # of one network input: 4K and 3264x2464 frames need one pass

Window = Tuple[int, int, int, int]  # xyxy in frame pixels
Span = Tuple[int, int]  # start and end along one axis


class TileGrid(NamedTuple):
    windows: tuple[Window, ...]  # all of one size, row by row
    scale: float  # network pixels per frame pixel; vertically, if the frame is stretched
    transform: LetterboxTransform  # from any window to the network's input
    input_hw: tuple[int, int]  # the size of the network's input
    data_scale_xy: tuple[float, float]  # pixels of the data's frames per frame pixel
    is_one_pass: bool = False  # whether the windows are one pass or strips, in place of tiles

    def merge_detections(self, tile_detections: Sequence[Detections]) -> Detections:
        """Return the frame's detections, given each window's detections in that window's pixels."""
        if len(self.windows) == 1 and self.windows[0][:2] == (0, 0):
            return tile_detections[0]
        return merge_tile_detections(tile_detections, np.array(self.windows, np.float32), self.scale)

    def sort_by_box_count(self, boxes: np.ndarray) -> list[Window]:
        """Return the windows by the descending number of `boxes` that they contain."""
        box_counts = is_contained(boxes, np.array(self.windows)[:, None]).sum(axis=1)
        return [self.windows[index] for index in np.argsort(-box_counts, kind="stable")]


def crop_tile(frame: np.ndarray, window: Window) -> np.ndarray:
    return frame[window[1] : window[3], window[0] : window[2]]


@lru_cache(maxsize=64)
def compute_tile_grid(frame_hw: tuple[int, int], spec: InputSpec, roi: Window | None = None) -> TileGrid:
    """Return the windows of the model's input size that cover a frame, or its region of interest."""
    height, width = frame_hw
    if roi and (roi[2] > width or roi[3] > height):
        raise InspectionError(
            f"The region of interest {roi} extends outside the {width}x{height} frame", "Check it, and the camera."
        )
    scale_xy = _get_tile_scale(frame_hw, spec)
    if scale_xy is None:
        transform = LetterboxTransform.from_spec(frame_hw, spec)
        scale = compute_fit_scale(get_stretched_size(frame_hw, spec), spec.size_hw)
        return TileGrid(((0, 0, width, height),), scale, transform, spec.size_hw, _get_data_scale(frame_hw, spec))
    left, top, right, bottom = roi or (0, 0, width, height)
    tile_width, tile_height = (max(1, round(side / scale)) for side, scale in zip(spec.size_hw[::-1], scale_xy))
    rows = _compute_spans((top, bottom), tile_height, int(tile_height * OVERLAP), height)
    columns = _compute_spans((left, right), tile_width, int(tile_width * OVERLAP), width)
    return _build_grid(rows, columns, scale_xy, spec.size_hw, frame_hw, spec)


@lru_cache(maxsize=64)
def compute_strip_grid(frame_hw: tuple[int, int], spec: InputSpec, roi: Window | None = None) -> TileGrid | None:
    """Return the fewest windows within `MAX_PASS_PIXELS` that cover the same area as the tiles: one, where it fits.

    None where tiles are kept: for a format-1 model, and if strips would not reduce the pixel count.
    """
    tiles, scale_xy = compute_tile_grid(frame_hw, spec, roi), _get_tile_scale(frame_hw, spec)
    if scale_xy is None or spec.framing.is_format_1 or len(tiles.windows) == 1:
        return None
    (left, top, _, _), (_, _, right, bottom) = tiles.windows[0], tiles.windows[-1]
    axes = ((top, bottom), scale_xy[1]), ((left, right), scale_xy[0])
    # For each axis, the input side that results from each strip count.
    overlap = get_strip_overlap(spec)
    row_sides, column_sides = (_list_strip_sides((end - start) * scale, overlap) for (start, end), scale in axes)
    _, pixel_count, input_hw = min(
        (row_count * column_count, row_count * column_count * height * width, (height, width))
        for (row_count, height), (column_count, width) in product(row_sides, column_sides)
        if height * width <= MAX_PASS_PIXELS
    )
    if pixel_count >= len(tiles.windows) * spec.size_hw[0] * spec.size_hw[1]:
        return None
    rows, columns = (
        _compute_spans(span, min(span[1] - span[0], round(side / scale)), int((overlap - 1) / scale), span[1])
        for (span, scale), side in zip(axes, input_hw)
    )
    return _build_grid(rows, columns, scale_xy, input_hw, frame_hw, spec)._replace(is_one_pass=True)


def get_camera_input_hw(spec: InputSpec, roi: Window | None = None) -> tuple[int, int] | None:
    """Return the network input size for one-pass inference of the camera's frames. None if they need no other."""
    grid = spec.framing.camera_hw and compute_strip_grid(spec.framing.camera_hw, spec, roi)
    return grid.input_hw if grid else None


def get_strip_overlap(spec: InputSpec) -> int:
    """Return the network pixels with which some strip contains each defect whole. Without labels, those of tiles."""
    side = spec.framing.long_defect_side
    overlap = int(OVERLAP * max(spec.size_hw)) if side is None else side + _DEFECT_CONTEXT
    return min(overlap, _MAX_STRIP_OVERLAP)


def _list_strip_sides(length: float, overlap: int) -> list[tuple[int, int]]:
    """Return (count, input side) for each number of overlapping strips that can cover `length` network pixels."""
    counts = range(math.ceil(length / MAX_SIDE), math.ceil(length / (math.sqrt(MAX_PASS_PIXELS) - overlap)) + 8)
    sides = ((count, round_up_to_stride(round(length + (count - 1) * overlap) / count)) for count in counts)
    return [(count, side) for count, side in sides if side <= MAX_SIDE]


def _build_grid(
    rows: Sequence[Span],
    columns: Sequence[Span],
    scale_xy: tuple[float, float],
    input_hw: tuple[int, int],
    frame_hw: tuple[int, int],
    spec: InputSpec,
) -> TileGrid:
    window_hw = rows[0][1] - rows[0][0], columns[0][1] - columns[0][0]
    scaled_hw = window_hw[0] * scale_xy[1], window_hw[1] * scale_xy[0]
    transform = LetterboxTransform.fit(scaled_hw, input_hw, 1.0)._replace(
        source_hw=window_hw, average=not spec.framing.is_format_1
    )
    windows = tuple((left, top, right, bottom) for top, bottom in rows for left, right in columns)
    return TileGrid(windows, scale_xy[1], transform, input_hw, _get_data_scale(frame_hw, spec))


def _get_tile_scale(frame_hw: tuple[int, int], spec: InputSpec) -> tuple[float, float] | None:
    """Return network pixels per frame pixel along x and y, or None for a frame that is resized whole."""
    if spec.framing.tiled:
        return _get_data_scale(frame_hw, spec)
    if spec.framing.tile:
        return (compute_fit_scale(spec.framing.typical_hw or spec.size_hw, spec.size_hw),) * 2
    return None


def _get_data_scale(frame_hw: tuple[int, int], spec: InputSpec) -> tuple[float, float]:
    """Return data pixels per frame pixel along x and y. It differs from 1 where a frame shows the data's view."""
    framing = spec.framing
    is_same_view = framing.stretch or framing.tile is False or (framing.uniform_hw and not framing.may_tile)
    reference_size = framing.largest if framing.tiled else framing.typical_hw
    if not (is_same_view and reference_size):
        return 1.0, 1.0
    stretched_hw = get_stretched_size(frame_hw, spec)
    scale = max(reference_size) / max(stretched_hw)
    return scale * (stretched_hw[1] / frame_hw[1]), scale


def _compute_spans(region: Span, tile_side: int, min_overlap: int, frame_side: int) -> list[Span]:
    """Return the fewest evenly spaced spans of `tile_side` that cover `region`."""
    start, end = region
    if end - start <= tile_side:  # a small region keeps its surroundings, which resemble the data more than padding
        first = max(0, min((start + end - tile_side) // 2, frame_side - tile_side))
        return [(first, min(first + tile_side, frame_side))]
    offset_range = end - start - tile_side
    step_count = math.ceil(offset_range / (tile_side - min_overlap))
    offsets = [start + step * offset_range // step_count for step in range(step_count + 1)]
    return [(offset, offset + tile_side) for offset in offsets]


def get_inspected_region(window: Window, transform: LetterboxTransform, roi: Window | None) -> Window:
    """Return the xyxy rectangle of the network's input that shows the part of `roi` within `window`."""
    left, top, right, bottom = roi or window
    box = np.array([max(left, window[0]), max(top, window[1]), min(right, window[2]), min(bottom, window[3])])
    left, top, right, bottom = transform.to_network(box - window[:2] * 2).round().astype(int).tolist()
    left, top = min(left, transform.left + transform.width - 1), min(top, transform.top + transform.height - 1)
    return left, top, max(right, left + 1), max(bottom, top + 1)


def render_tile(frame: np.ndarray, spec: InputSpec, grid: TileGrid, window: Window) -> np.ndarray:
    """Return a new (H, W, 3) network input for one window of `grid`, a result of `compute_tile_grid`."""
    buffer = np.empty((*spec.size_hw, 3), np.uint8)
    Letterbox(spec, buffer).draw_frame(crop_tile(frame, window), transform=grid.transform)
    return buffer


def generate_network_inputs(frame: np.ndarray, spec: InputSpec) -> Iterator[tuple[np.ndarray, LetterboxTransform]]:
    """Yield a new (H, W, 3) network input and its transform for each tile of the frame."""
    grid = compute_tile_grid(frame.shape[:2], spec)
    return ((render_tile(frame, spec, grid, window), grid.transform) for window in grid.windows)
