import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from msgspec.structs import replace

from flawline.core.detections import Detections
from flawline.core.input_spec import MAX_SIDE, Framing, InputSpec
from flawline.core.tiling import MAX_PASS_PIXELS, compute_strip_grid, compute_tile_grid, get_camera_input_hw

TILED = InputSpec((640, 640), 114, 8, Framing(tiled=True))


def make_spec(data_hw, tiled=False, tile=None, stretch=None):
    return InputSpec((640, 640), 114, 8, Framing.from_sizes([data_hw], tiled)).with_tile(tile, stretch)


def merge_perfect_detections(grid, ground_truth, class_ids=None):
    """Merges the part of each ground-truth box that each tile contains."""
    ground_truth, tile_detections = np.array(ground_truth, np.float32), []
    class_ids = np.array(class_ids or [0] * len(ground_truth))
    for window in np.array(grid.windows, np.float32):
        boxes = ground_truth.clip(window[[0, 1, 0, 1]], window[[2, 3, 2, 3]]) - window[[0, 1, 0, 1]]
        detections = Detections(boxes, np.full(len(boxes), 0.9, np.float32), class_ids)
        tile_detections.append(detections.take((boxes[:, 2:] > boxes[:, :2]).all(axis=1)))
    return sorted(grid.merge_detections(tile_detections).boxes.tolist())


def merge_two_tiles(left_rows, right_rows):
    """Each row is a box in frame pixels and its score. The tiles overlap from x = 512 to 640."""
    tiles = (
        np.float32(left_rows).reshape(-1, 5),
        np.float32(right_rows).reshape(-1, 5) - np.float32([512, 0, 512, 0, 0]),
    )
    tile_detections = [Detections(rows[:, :4], rows[:, 4], np.zeros(len(rows), int)) for rows in tiles]
    return compute_tile_grid((640, 1152), TILED).merge_detections(tile_detections).boxes.tolist()


def test_defect_across_tile_border_is_one_box_and_neighbors_stay_separate():
    ground_truth = [[400, 100, 800, 140], [560, 300, 580, 320], [582, 300, 602, 320]]
    grid = compute_tile_grid((640, 1152), TILED)
    assert grid.windows == ((0, 0, 640, 640), (512, 0, 1152, 640))
    assert merge_perfect_detections(grid, ground_truth) == ground_truth


def test_parallel_scratches_and_classes_stay_separate():
    ground_truth = [[10, 200, 16000, 208], [10, 210, 16000, 218], [10, 210, 16000, 218]]
    assert merge_perfect_detections(compute_tile_grid((512, 16384), TILED), ground_truth, [0, 0, 1]) == ground_truth


def test_duplicate_box_is_removed_if_better_tile_has_one_detection():
    box, taller = [550, 100, 590, 140], [550, 100, 590, 165]
    assert merge_two_tiles([[*box, 0.9]], [[*box, 0.8], [*taller, 0.4]]) == [box]
    assert merge_two_tiles([[*box, 0.9], [*taller, 0.3]], [[*box, 0.8], [*taller, 0.4]]) == [box, taller]
    assert len(merge_two_tiles([[*box, 0.9]], [[550, 100, 571, 140, 0.8], [571, 100, 590, 140, 0.7]])) == 2


def test_box_at_tile_border_is_kept_unless_other_tile_has_match():
    truncated, complete, unrelated = [620, 100, 638, 120], [620, 100, 670, 120], [600, 300, 620, 320]
    assert merge_two_tiles([[*truncated, 0.95]], []) == [truncated]
    assert merge_two_tiles([[*truncated, 0.95]], [[*unrelated, 0.5]]) == [truncated, unrelated]
    assert merge_two_tiles([[*truncated, 0.95]], [[*complete, 0.5]]) == [complete]


def test_diagonal_scratch_is_merged():
    assert merge_two_tiles([[100, 50, 640, 350, 0.8]], [[512, 280, 1052, 580, 0.8]]) == [[100, 50, 1052, 580]]


@settings(derandomize=True, max_examples=50, deadline=None)
@given(st.integers(0, 1500), st.integers(0, 1200), st.integers(3, 900), st.integers(3, 800))
def test_merge_restores_any_box(left, top, width, height):
    ground_truth = [[left, top, left + width, top + height]]
    for grid in (compute_tile_grid((2048, 2448), TILED), compute_strip_grid((3648, 5472), TILED)):
        assert merge_perfect_detections(grid, ground_truth) == ground_truth


@settings(derandomize=True, max_examples=50, deadline=None)
@given(st.integers(0, 2**31))
def test_merge_covers_every_tile_detection(seed):
    rng, grid = np.random.default_rng(seed), compute_tile_grid((1152, 1152), TILED)
    corners = rng.choice([0, 3, 60, 110, 520, 600, 620], (4, 2, 2))
    boxes = np.concatenate([corners, corners + rng.integers(8, 21, (4, 2, 2))], axis=2).astype(np.float32)
    merged = grid.merge_detections([Detections(tile, rng.uniform(0.3, 1, 2), np.zeros(2, int)) for tile in boxes]).boxes
    for box in (boxes + np.array(grid.windows)[:, None, [0, 1, 0, 1]]).reshape(-1, 4):
        assert ((merged[:, :2] < box[2:]) & (merged[:, 2:] > box[:2])).all(axis=1).any()


@settings(derandomize=True, max_examples=50, deadline=None)
@given(st.integers(1, 20000), st.integers(1, 3000))
def test_tiles_cover_frame_and_overlap(width, height):
    windows = compute_tile_grid((height, width), TILED).windows
    for axis, side in enumerate((width, height)):
        spans = sorted({(window[axis], window[axis + 2]) for window in windows})
        assert (spans[0][0], spans[-1][1]) == (0, side)
        assert all(end - start == min(side, 640) for start, end in spans)
        assert all(previous[1] - following[0] >= 128 for previous, following in zip(spans, spans[1:]))


@settings(derandomize=True, max_examples=50, deadline=None)
@given(
    st.integers(700, 40000),
    st.integers(1, 6000),
    st.sampled_from([(640, 640), (200, 200), (1000, 1000)]),
    st.sampled_from([(None, 128), (10, 42), (200, 232), (5000, 640)]),
)
def test_strips_cover_frame_within_pixel_limit(width, height, data_hw, side_and_overlap):
    spec, (defect_side, min_overlap) = make_spec(data_hw, tile=True), side_and_overlap
    spec = replace(spec, framing=replace(spec.framing, long_defect_side=defect_side))
    grid, tiles = compute_strip_grid((height, width), spec), compute_tile_grid((height, width), spec)
    if grid is None:
        assert len(tiles.windows) <= 2 or min_overlap > 128
        return
    assert np.prod(grid.input_hw) <= MAX_PASS_PIXELS and max(grid.input_hw) <= MAX_SIDE
    assert len(grid.windows) * np.prod(grid.input_hw) < len(tiles.windows) * 640**2
    for axis, side in enumerate((width, height)):
        spans = sorted({(window[axis], window[axis + 2]) for window in grid.windows})
        assert (spans[0][0], spans[-1][1]) == (0, side)
        overlaps = [(previous[1] - following[0]) * grid.scale for previous, following in zip(spans, spans[1:])]
        assert all(overlap >= min_overlap - 4 for overlap in overlaps)
        assert (grid.transform.width, grid.transform.height)[axis] == pytest.approx(spans[0][1] * grid.scale, abs=2)


def test_large_frames_take_fewest_passes_except_in_format_1():
    sizes_hw = [(2048, 2448), (2464, 3264), (3648, 5472)]
    assert [len(compute_strip_grid(size_hw, TILED).windows) for size_hw in sizes_hw] == [1, 1, 3]
    assert get_camera_input_hw(make_spec((2048, 2448), tiled=True)) == (2048, 2464)
    assert get_camera_input_hw(make_spec((2048, 2448))) is None
    assert get_camera_input_hw(InputSpec((640, 640), 114, 8, Framing(True, (2048, 2448), (2448, 2048)))) is None


def test_tile_option_keeps_pixel_scale_or_view_of_data():
    assert compute_tile_grid((3000, 4000), make_spec((960, 1280), tile=True)).windows[0] == (0, 0, 1280, 1280)
    assert compute_tile_grid((3000, 4000), make_spec((960, 1280), tile=False)).windows == ((0, 0, 4000, 3000),)
    assert compute_tile_grid((4500, 9000), make_spec((1500, 3000), tiled=True, tile=True)).scale == 1
    expected_count = len(compute_tile_grid((1500, 3000), TILED).windows)
    assert len(compute_tile_grid((4500, 9000), make_spec((1500, 3000), True, tile=False)).windows) == expected_count
    stretched = compute_tile_grid((3000, 3000), make_spec((1500, 3000), True, stretch=True))
    assert len(stretched.windows) == expected_count and stretched.data_scale_xy == (1, 0.5)
