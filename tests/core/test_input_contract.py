import pytest

from flawline.core.errors import InspectionError
from flawline.core.input_contract import describe_size_violation, validate_frame_size
from flawline.core.input_spec import Framing, InputSpec
from flawline.core.tiling import compute_tile_grid


def make_spec(sizes_hw, tiled=False):
    return InputSpec((640, 640), 114, 8, Framing.from_sizes(sizes_hw, tiled))


@pytest.mark.parametrize("tiled", [False, True])
@pytest.mark.parametrize("frame_hw", [(1921, 2561), (480, 640), (8, 1280), (720, 1280), (1280, 960)])
def test_frame_outside_contract_is_refused_with_options(frame_hw, tiled):
    with pytest.raises(InspectionError, match=r"1280x960.*tile=True.*tile=False.*stretch=True"):
        validate_frame_size(frame_hw, make_spec([(960, 1280)], tiled))


@pytest.mark.parametrize("frame_hw", [(960, 1280), (1920, 2560), (768, 1024), (1024, 1280)])
def test_frame_near_size_of_data_is_accepted(frame_hw):
    assert describe_size_violation(frame_hw, make_spec([(960, 1280)])) is None


def test_declaration_admits_frame():
    spec = make_spec([(960, 1280)])
    for declared_spec in (spec.with_tile(True), spec.with_tile(False), spec.with_tile(None, True)):
        assert describe_size_violation((270, 480), declared_spec) is None
    assert "aspect ratio" in describe_size_violation((8, 1280), spec.with_tile(False))


def test_varied_data_gives_wide_contract_but_outlier_does_not():
    assert describe_size_violation((130, 300), make_spec([(100, 300), (300, 100), (200, 200), (120, 400)])) is None
    with_thumbnails = make_spec([(960, 1280)] * 40 + [(48, 64), (100, 1280)])
    assert describe_size_violation((480, 640), with_thumbnails) and describe_size_violation(
        (720, 1280), with_thumbnails
    )
    assert with_thumbnails.framing.camera_hw == (960, 1280)


def test_data_of_two_resolutions_sets_no_camera_size_and_is_not_rescaled_for_rules():
    spec = make_spec([(480, 640)] * 6 + [(960, 1280)] * 4)
    assert spec.framing.camera_hw is None
    assert compute_tile_grid((960, 1280), spec).data_scale_xy == (1, 1)


def test_format_1_contract_is_derived_from_median_and_maximum():
    uniform = InputSpec((224, 224), 114, 8, Framing(False, (200, 200), (200, 200)))
    assert describe_size_violation((66, 66), uniform) and describe_size_violation((200, 356), uniform)
    varied = InputSpec((224, 224), 114, 8, Framing(False, (200, 300), (600, 400)))
    assert describe_size_violation((250, 100), varied) is None and describe_size_violation((8, 300), varied)
    assert (uniform.framing.camera_hw, varied.framing.camera_hw) == ((200, 200), None)
