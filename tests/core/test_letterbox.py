import cv2
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from flawline.core.detections import Detections
from flawline.core.errors import FlawlineError
from flawline.core.input_spec import Framing, InputSpec, parse_size
from flawline.core.letterbox import Letterbox, get_pool_size, letterbox

SPEC = InputSpec((64, 96), 114, 8)
SHAPES = st.tuples(st.integers(4, 300), st.integers(4, 300))


def test_wide_frame_is_centered_with_padding():
    image, _ = letterbox(np.full((720, 1280, 3), 7, np.uint8), InputSpec((640, 640), 114, 8))
    assert (image[140:500] == 7).all()
    assert (image[:140] == 114).all() and (image[500:] == 114).all()


@settings(derandomize=True, max_examples=40, deadline=None)
@given(
    st.lists(st.one_of(SHAPES, st.sampled_from([(64, 96), (64, 50), (256, 384)])), min_size=1, max_size=4),
    st.booleans(),
)
def test_reused_buffer_holds_no_pixels_of_earlier_frames(shapes, is_gray):
    buffer = np.zeros((64, 96, 3), np.uint8)
    reused_letterbox = Letterbox(SPEC, buffer)
    for shape in shapes:
        frame = np.random.default_rng(0).integers(0, 255, (*shape, 3), np.uint8)
        if is_gray:
            frame[:] = frame[..., :1]
        reused_letterbox.draw_frame(frame[..., 0] if is_gray else frame[..., ::-1], rgb=not is_gray)
        assert np.abs(buffer.astype(int) - letterbox(frame, SPEC)[0]).max() <= is_gray  # OpenCV rounds gray differently


@settings(derandomize=True, max_examples=40, deadline=None)
@given(SHAPES, st.booleans())
def test_boxes_round_trip_and_are_clipped_to_frame(shape, stretch):
    _, transform = letterbox(np.zeros(shape, np.uint8), SPEC.with_tile(None, stretch))
    height, width = shape
    boxes = np.array([[0.1, 0.2, 0.7, 0.9], [-1, -1, 2, 2]], np.float32) * (width, height, width, height)
    actual = transform.to_source(Detections(transform.to_network(boxes), np.ones(2), np.zeros(2, int))).boxes
    np.testing.assert_allclose(actual, [boxes[0], [0, 0, width, height]], atol=1e-2)


def test_parse_size_takes_width_first_and_rounds_up_to_stride():
    assert parse_size("640") == (640, 640)
    assert parse_size("1280X720") == (736, 1280)
    for text in ("", "0", "-32", "1x2x3", "abc", "99999"):
        with pytest.raises(FlawlineError, match="input size"):
            parse_size(text)


@settings(derandomize=True, max_examples=60, deadline=None)
@given(st.integers(33, 300), st.integers(8, 300), st.booleans())
def test_every_source_row_and_column_gets_half_of_its_area_weight(height, width, stretch):
    spec = InputSpec((32, 32), 0, 8).with_tile(None, stretch)
    for axis, side in enumerate((height, width)):
        for position in np.random.default_rng(0).integers(2, side - 2, 6):
            frame = np.zeros((height, width), np.uint8)
            frame.swapaxes(0, axis)[position] = 255
            image, transform = letterbox(frame, spec)
            profile = transform.crop_content(image)[..., 0].mean(axis=1 - axis)
            assert profile.sum() >= 0.45 * 255 * len(profile) / side


@pytest.mark.parametrize(("frame_hw", "expected"), [((64, 96), (1, 1)), ((192, 288), (2, 2)), ((248, 372), (4, 4))])
def test_downscale_equals_mean_pooling_then_bilinear_resize(frame_hw, expected):
    frame = np.random.default_rng(0).integers(0, 255, (*frame_hw, 3), np.uint8)
    image, transform = letterbox(frame, SPEC)
    assert get_pool_size(transform) == expected
    pooled = frame.reshape(-1, expected[0], frame_hw[1] // expected[1], expected[1], 3).mean(axis=(1, 3))
    assert np.abs(image - cv2.resize(pooled, (96, 64))).max() <= 2


@pytest.mark.parametrize("factor", [2, 3, 5])
def test_format_1_spec_keeps_bilinear_downscale(factor):
    frame = np.random.default_rng(0).integers(0, 255, (64 * factor, 96 * factor, 3), np.uint8)
    spec = InputSpec((64, 96), 114, 8, Framing(False, frame.shape[:2], frame.shape[1::-1]))
    assert np.array_equal(letterbox(frame, spec)[0], cv2.resize(frame, (96, 64)))


def test_stretch_resizes_to_nearest_aspect_ratio_of_data():
    spec = InputSpec((64, 64), 114, 8, Framing.from_sizes([(100, 100), (100, 200)])).with_tile(None, True)
    transforms = [letterbox(np.zeros((90, width), np.uint8), spec)[1] for width in (45, 135, 400)]
    assert [(transform.height, transform.width) for transform in transforms] == [(64, 64), (43, 64), (32, 64)]
