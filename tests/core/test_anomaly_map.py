import math

import numpy as np
import pytest
from msgspec.structs import replace

from flawline.core.anomaly import AnomalyScorer, build_anomaly_map
from flawline.core.detections import Detections, make_empty_detections
from flawline.core.errors import InspectionError
from flawline.core.input_spec import Framing, InputSpec
from flawline.core.postprocess import Thresholds
from flawline.core.tiling import compute_tile_grid

SPEC = InputSpec((256, 256), 114, 8)
SCORER = AnomalyScorer(16, has_padding=True, cell_count=256, tail_scale=0.0)
NO_DETECTIONS = make_empty_detections()


def build_map(frame_hw, cells, spec=SPEC, scorer=SCORER, roi=None, detections=NO_DETECTIONS):
    """`cells` has the value of each (window, row, column) that is not 0.5. Class 1 is no defect."""
    grid = compute_tile_grid(frame_hw, spec, roi)
    maps = np.full((len(grid.windows), 16, 16), 0.5, np.float32)
    for index, value in cells.items():
        maps[index] = value
    outputs = [np.append(np.float32([9, 9, 9]), values) for values in maps]
    return build_anomaly_map(outputs, grid, scorer, detections, Thresholds([0.25, 0.25], 0.7, [1]), roi)


def test_regions_are_in_frame_pixels_and_padding_is_not_scored():
    anomaly = build_map((256, 512), {(0, 5, 2): 1.5, (0, 5, 3): 1.0, (0, 10, 9): 1.25, (0, 3, 0): 7})
    assert anomaly.score == 1.5
    assert anomaly.find_regions().tolist() == [[64, 32, 128, 64], [288, 192, 320, 224]]
    assert build_map((256, 512), {(0, 5, 2): 0.99}).find_regions().shape == (0, 4)


def test_cells_beside_padding_are_scored_only_if_the_data_had_padding():
    cells = {(0, 2, 8): 3, (0, 8, 0): 2}  # at the padding, and at an edge of the input
    assert build_map((192, 256), cells).score == 3
    assert build_map((192, 256), cells, scorer=replace(SCORER, has_padding=False)).score == 2


def test_border_gain_applies_to_the_outermost_scored_cells():
    scorer = replace(SCORER, border_gain=0.5)
    assert [build_map((128, 256), {(0, row, 8): 4}, scorer=scorer).score for row in (4, 5, 10, 11)] == [2, 4, 4, 2]


def test_overlapping_tiles_give_one_region_and_the_roi_limits_it():
    spec = replace(SPEC, framing=Framing(tiled=True))
    cells = {(0, 4, 14): 2, (1, 4, 2): 3, (1, 12, 15): 2}  # the windows start at 0 and 192
    assert build_map((256, 448), cells, spec).find_regions().tolist() == [[224, 64, 240, 80], [432, 192, 448, 208]]
    assert build_map((256, 448), cells, spec, roi=(0, 0, 448, 70)).score == 0.5
    assert build_map((256, 448), cells, spec, roi=(0, 0, 448, 75)).find_regions().tolist() == [[224, 64, 240, 75]]


def test_threshold_rises_with_the_scored_area():
    scorer = replace(SCORER, cell_count=64, tail_scale=0.1)
    assert build_map((256, 256), {(0, 1, 1): 2}, scorer=scorer).score == pytest.approx(2 / (1 + 0.1 * math.log(4)))
    assert build_map((64, 256), {(0, 8, 1): 2}, scorer=scorer).score == 2


@pytest.mark.parametrize(
    ("class_id", "normal_class_ids", "other_value", "expected"),
    [(1, (), 0.5, 0.5), (1, (), 4, 4), (0, (), 0.5, 20), (1, (1,), 0.5, 20)],
)
def test_detection_that_may_pass_excludes_its_cells_and_halo(class_id, normal_class_ids, other_value, expected):
    detections = Detections(np.float32([[66, 66, 78, 78]]), np.float32([0.9]), np.array([class_id]))
    cells = {(0, 4, 4): 20, (0, 4, 5): 12, (0, 4, 6): 5, (0, 4, 7): 2, (0, 7, 4): other_value}
    scorer = replace(SCORER, normal_class_ids=normal_class_ids)
    assert build_map((256, 256), cells, scorer=scorer, detections=detections).score == expected


@pytest.mark.parametrize(("box", "score"), [([0, 0, 200, 200], 0.9), ([66, 66, 78, 78], 0.2)])
def test_large_or_faint_detection_hides_nothing(box, score):
    detections = Detections(np.float32([box]), np.float32([score]), np.array([1]))
    assert build_map((256, 256), {(0, 4, 4): 9}, detections=detections).score == 9


@pytest.mark.parametrize("cells", [{(0, 3, 3): math.nan}, {(0, 3, 3): math.inf}, {0: 0}])
def test_invalid_output_never_passes(cells):
    with pytest.raises(InspectionError, match="anomaly head"):
        build_map((256, 256), cells)
