import cv2
import msgspec
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from flawline.core.errors import InspectionError
from flawline.core.image_quality import ImageQualityLimits
from flawline.core.image_statistics import find_outliers, measure_image
from flawline.core.input_spec import InputSpec
from flawline.core.quality_probe import build_quality_probes, check_source_lines
from flawline.core.tiling import compute_tile_grid, render_tile

SPEC = InputSpec((96, 96), 114, 8)
DEEP_SPEC = InputSpec((96, 96), 114, 16)


def make_texture(seed, side=96):
    rng = np.random.default_rng(seed)
    coarse = cv2.resize(rng.integers(60, 190, (12, 12), np.uint8), (side, side), interpolation=cv2.INTER_CUBIC)
    return coarse + rng.integers(0, 12, (side, side), np.uint8)


def make_board(seed):
    return np.random.default_rng(seed).choice(np.uint8([0, 255]), (12, 12)).repeat(8, axis=0).repeat(8, axis=1)


def tint_image(gray):
    return (gray[..., None] * [0.6, 0.85, 1.0]).astype(np.uint8)


def compute_limits(images, spec=SPEC):
    return ImageQualityLimits.from_statistics([measure_image(image, spec) for image in images])


def run_quick_check(limits, frame, roi=None):
    grid = compute_tile_grid(frame.shape[:2], SPEC, roi)
    (probe,) = build_quality_probes(limits, frame.shape[:2], grid, roi)
    return probe.check_samples(render_tile(frame, SPEC, grid, grid.windows[0]).take(probe.indices))


def assert_refused(limits, frame, expected_message, roi=None):
    assert not all(run_quick_check(limits, frame, roi))
    with pytest.raises(InspectionError, match=expected_message):
        limits.validate_metrics(frame, SPEC, roi)
        limits.validate_lines(frame, SPEC, roi)


@pytest.fixture(scope="module")
def textures():
    return [make_texture(seed) for seed in range(40)]


@pytest.fixture(scope="module")
def limits(textures):
    return compute_limits(textures)


def test_quick_check_clears_unseen_images(limits):
    assert all(all(run_quick_check(limits, make_texture(seed))) for seed in range(100, 130))


@pytest.mark.parametrize("amplitude", [4, 20, 128])
def test_noise_without_part_is_refused(limits, amplitude):
    for seed in range(10):
        noise = np.random.default_rng(seed).integers(128 - amplitude, 128 + amplitude, (96, 96), np.uint8)
        assert_refused(limits, noise, "nois|blurred")


@settings(derandomize=True, max_examples=60, deadline=None)
@given(
    st.sampled_from([96, 150, 384]),
    st.floats(0, 0.8),
    st.floats(0.14, 0.2),
    st.sampled_from([0, 128, 255, None]),
    st.booleans(),
)
def test_constant_or_copied_lines_are_refused_at_any_position(limits, side, start, length, level, is_vertical):
    frame = make_texture(0, side)
    lines = (frame.T if is_vertical else frame)[int(start * side) :][: round(length * side) + 1]
    lines[:] = lines[0] if level is None else level
    assert not run_quick_check(limits, frame).lines_passed
    with pytest.raises(InspectionError, match="columns" if is_vertical else "rows"):
        limits.validate_lines(frame, SPEC)


def test_scattered_lost_rows_are_refused(limits):
    frame = make_texture(0)
    frame[np.random.default_rng(0).random(96) < 0.3] = 0
    assert not run_quick_check(limits, frame).lines_passed
    with pytest.raises(InspectionError, match="black rows"):
        limits.validate_lines(frame, SPEC)


@pytest.mark.parametrize("level", [0, 128, 255])
@pytest.mark.parametrize("period, lost_count", [(2, 1), (3, 2), (4, 2), (6, 4), (8, 5)])
def test_short_runs_of_lost_lines_are_refused_although_downscaling_blends_them(limits, level, period, lost_count):
    frame, grid = make_texture(0, 768), compute_tile_grid((768, 768), SPEC)
    assert check_source_lines(limits, frame, grid, None)
    frame[np.arange(768) % period < lost_count] = level
    for damaged_frame in (frame, frame.T, cv2.cvtColor(frame, cv2.COLOR_GRAY2BGR)):
        assert not check_source_lines(limits, damaged_frame, grid, None)
    with pytest.raises(InspectionError, match="torn"):
        limits.validate_lines(frame, SPEC)


def test_unlit_band_with_sensor_noise_is_refused(limits):
    frame = make_texture(0)
    frame[40:70] = np.random.default_rng(0).integers(0, 7, (30, 96))
    assert not run_quick_check(limits, frame).lines_passed
    with pytest.raises(InspectionError, match="30 black rows"):
        limits.validate_lines(frame, SPEC)


@pytest.mark.parametrize("side", [86, 96])
def test_alternating_lines_are_refused(limits, side):
    frame = make_texture(0, side)
    frame[:, ::2] //= 2
    assert_refused(limits, frame, "striped")
    assert_refused(limits, frame.T, "striped")


def test_lines_that_data_shows_are_accepted_only_at_that_level(textures):
    images = [image.copy() for image in textures]
    for image in images:
        image[:30] = 255
    limits = compute_limits(images)
    limits.validate_lines(images[0], SPEC)
    images[0][:30] = 0
    assert_refused(limits, images[0], "black rows")


def test_only_region_of_interest_is_checked(limits):
    frame = make_texture(0)
    frame[70:] = 0
    assert_refused(limits, frame, "region of interest is dark", (0, 75, 96, 96))
    assert all(run_quick_check(limits, frame, (0, 0, 96, 60)))


@pytest.mark.parametrize("is_vertical", [False, True])
def test_torn_frame_is_refused_if_region_of_interest_is_smaller_than_line_limit(textures, is_vertical):
    images = [image.copy() for image in textures]
    for image in images:
        image[:30] = image[:, :30] = 0
    limits, frame, roi = compute_limits(images), make_texture(99), (40, 40, 76, 76)
    frame[46:76] = 0  # as many rows as the data has
    limits.validate_lines(frame.T if is_vertical else frame, SPEC, roi)
    frame[46:] = 0
    assert_refused(limits, frame.T if is_vertical else frame, "30 black", roi)


def test_nearly_blank_binary_board_is_accepted():
    limits, board = compute_limits([make_board(0)]), np.full((96, 96), 255, np.uint8)
    assert_refused(limits, board, "saturated")
    assert_refused(limits, cv2.GaussianBlur(make_board(0), (0, 0), 3), "blurred")
    board[40:42, 40:42] = 0
    limits.validate_metrics(board, SPEC)
    limits.validate_metrics(255 - board, SPEC)


def test_white_region_of_binary_board_is_accepted_and_black_region_is_not():
    limits, board = compute_limits(map(make_board, range(8))), make_board(9)
    board[:20, :20], board[-20:, -20:] = 255, 0
    limits.validate_metrics(board, SPEC, (0, 0, 20, 20))
    limits.validate_lines(board, SPEC, (0, 0, 20, 20))
    assert_refused(limits, board, "dark", (76, 76, 96, 96))


def test_gray_frame_is_refused_for_binary_data():
    stored = msgspec.json.decode('{"two_tone": true, "floors": [63, 63, 0, 0.1, 0.1]}', type=ImageQualityLimits)
    assert_refused(stored, np.full((96, 96, 3), 128, np.uint8), "blank")
    assert_refused(
        compute_limits([make_board(0)]), np.random.default_rng(0).integers(120, 136, (96, 96), np.uint8), "blank"
    )


def test_channels_must_match_data(limits, textures):
    color_limits, gray = compute_limits(map(tint_image, textures)), make_texture(99)
    assert all(run_quick_check(color_limits, tint_image(gray)))
    assert_refused(color_limits, gray, "demosaic")
    assert_refused(color_limits, cv2.cvtColor(gray, cv2.COLOR_GRAY2BGR), "demosaic")
    assert_refused(color_limits, tint_image(gray)[..., ::-1], "channel order")
    assert_refused(limits, tint_image(gray), "data is gray")


@pytest.mark.parametrize("padding_bits", [0, 4, 8])
def test_values_in_low_bits_are_refused_for_high_aligned_data(textures, padding_bits):
    images = [(image.astype(np.uint16) * 257) >> padding_bits << padding_bits for image in textures]
    limits = compute_limits(images, DEEP_SPEC)
    limits.validate_alignment(images[0], 16)
    with pytest.raises(InspectionError, match="misaligned"):
        limits.validate_alignment(images[0] >> 4, 16)


def test_misaligned_file_is_outlier_in_either_direction(textures):
    low = [image.astype(np.uint16) * 16 + image % 16 for image in textures]
    for images in ([*low[1:], low[0] << 4], [*(image << 4 for image in low[1:]), low[0]]):
        outliers = find_outliers([measure_image(image, DEEP_SPEC) for image in images])
        assert list(outliers) == [39] and "aligned" in outliers[39]


def test_outliers_are_named_and_set_no_limit(limits, textures):
    torn = make_texture(50)
    torn[30:] = 0
    lens_cap = np.random.default_rng(0).integers(0, 6, (96, 96), np.uint8)
    statistics = [measure_image(image, SPEC) for image in (*textures, lens_cap, torn, np.full_like(torn, 120))]
    outliers = find_outliers(statistics)
    assert sorted(outliers) == [40, 41, 42] and "dark" in outliers[40] and "blank" in outliers[42]
    assert ImageQualityLimits.from_statistics(statistics) == limits


def test_frequent_blank_images_are_parts(textures):
    blank = np.full_like(textures[0], 120)
    limits = compute_limits([*textures[:3], blank, blank])
    limits.validate_metrics(blank, SPEC)
    limits.validate_lines(blank, SPEC)
    assert limits.blank_parts
