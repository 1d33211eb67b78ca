"""How the Detector treats array layouts, frame sizes, regions of interest and damaged frames."""

import struct

import cv2
import numpy as np
import pytest
from msgspec.structs import replace

from flawline import Detector, FlawlineError, InspectionError
from flawline.core.boxes import box_iou
from flawline.core.image_quality import ImageQualityLimits
from flawline.core.input_spec import Framing
from flawline.parity.golden import write_golden
from tests.fakes.tiny_bundle import open_writer


def fill_rows(frame, rows, value):
    frame = frame.copy()
    frame[rows] = value
    return frame


def get_verdict(detector, frame):
    try:
        return detector(frame).verdict
    except InspectionError:
        return "error"


def test_array_layouts_give_same_detections(detector, defective):
    frame = defective[0]
    padded = np.zeros((96, 128, 3), np.uint8)
    padded[:, :96] = frame
    read_only = np.frombuffer(frame.tobytes(), np.uint8).reshape(frame.shape)
    bottom_up = frame[::-1].copy()[::-1]
    expected = detector(frame)
    assert len(expected)
    for array in (
        np.asfortranarray(frame),
        cv2.cvtColor(frame, cv2.COLOR_BGR2BGRA),
        padded[:, :96],
        read_only,
        bottom_up,
    ):
        assert np.array_equal(detector(array).boxes, expected.boxes)


def test_gray_layouts_give_same_detections(detector, defective):
    gray = cv2.cvtColor(defective[0], cv2.COLOR_BGR2GRAY)
    expected = detector(cv2.cvtColor(gray, cv2.COLOR_GRAY2BGR))
    for array in (gray, gray[..., None], np.asfortranarray(gray)):
        assert len(expected) and np.array_equal(detector(array).boxes, expected.boxes)


@pytest.mark.parametrize("dtype", [np.float32, np.int32, np.uint16, bool])
def test_other_dtypes_are_refused(detector, good, dtype):
    with pytest.raises(InspectionError, match="8-bit"):
        detector(good[0].astype(dtype))


@pytest.mark.parametrize(
    ("damage", "expected_message"),
    [
        (np.zeros_like, "dark"),
        (lambda frame: frame // 20, "dark"),
        (lambda frame: cv2.multiply(frame, np.full_like(frame, 30)), "saturated"),
        (lambda frame: cv2.GaussianBlur(frame, (0, 0), 6), "blurred"),
        (lambda frame: np.full_like(frame, 120), "blank"),
        (lambda frame: fill_rows(frame, slice(70, None), 0), "26 black rows"),
        (lambda frame: frame[:8], "far smaller"),
        (lambda frame: cv2.resize(frame, (170, 96)), "stretch=True"),
    ],
)
def test_damaged_frame_is_refused(detector, good, damage, expected_message, tmp_path):
    cv2.imwrite(str(tmp_path / "frame.png"), damage(good[0]))
    with pytest.raises(InspectionError, match=expected_message) as raised:
        detector(tmp_path / "frame.png")
    assert raised.value.path == tmp_path / "frame.png"
    (result,) = detector.stream([("part", damage(good[0]))])
    assert result.verdict == "error" and expected_message in result.error


def test_moderate_drift_of_light_and_focus_is_inspected(detector, good):
    for frame in good:
        drifted = [frame // 2, cv2.add(frame, np.full_like(frame, 50)), cv2.GaussianBlur(frame, (0, 0), 0.6)]
        assert "error" not in [get_verdict(detector, drifted_frame) for drifted_frame in drifted]


# Each takes a frame, a generator and a severity from 0.5 to 1.
RANDOM_DAMAGE = {
    "planar_as_packed": lambda frame, *_: frame.transpose(2, 0, 1).reshape(frame.shape),
    "random_bytes": lambda frame, rng, severity: np.where(
        rng.random(frame.shape) < severity, rng.integers(0, 256, frame.shape, np.uint8), frame
    ),
    "lost_packets": lambda frame, rng, severity: fill_rows(frame, rng.random(96) < severity * 0.9, 0),
    "lost_columns": lambda frame, rng, severity: fill_rows(
        frame.swapaxes(0, 1), slice(int(90 * severity)), rng.integers(256)
    ).swapaxes(0, 1),
    "green_fill": lambda frame, _, severity: fill_rows(frame, slice(int(96 * (1 - severity)), None), (0, 135, 0)),
    "stuck_line": lambda frame, _, severity: fill_rows(frame, slice(int(96 * (1 - severity)), None), frame[5]),
    "lost_field": lambda frame, rng, _: fill_rows(frame, slice(rng.integers(2), None, 2), 0),
    "low_bits_only": lambda frame, rng, _: frame & np.uint8(2 ** rng.integers(1, 5) - 1),
    "high_bit_only": lambda frame, *_: frame & 128,
    "low_contrast": lambda frame, _, severity: cv2.convertScaleAbs(frame, alpha=0.2 * (1 - severity), beta=110),
    "overexposed": lambda frame, _, severity: cv2.convertScaleAbs(frame, alpha=4 * severity),
    "upscaled_thumbnail": lambda frame, _, severity: cv2.resize(
        cv2.resize(frame, (int(6 / severity),) * 2, interpolation=cv2.INTER_AREA), (96, 96)
    ),
    "partial_readout": lambda frame, _, severity: frame[: max(4, int(96 * (1 - severity)))],
}


@pytest.mark.parametrize("name", RANDOM_DAMAGE)
def test_random_damage_never_passes_defective_part(detector, defective, name):
    rng = np.random.default_rng(0)
    damaged_frames = [RANDOM_DAMAGE[name](frame, rng, rng.uniform(0.5, 1)) for frame in defective[:16]]
    assert "pass" not in [get_verdict(detector, frame) for frame in damaged_frames]


def test_format_1_limits_are_completed_from_golden_images(bundle_copy, frames):
    writer = open_writer(bundle_copy)
    limits, spec = writer.manifest.capture, writer.manifest.input
    writer.update_manifest(
        capture=ImageQualityLimits(limits.is_binary, limits.min_metrics[:5]),
        input=replace(spec, framing=Framing(False, (96, 96), (96, 96))),
    )
    writer.save_manifest()
    noise = np.random.default_rng(0).integers(0, 256, (96, 96), np.uint8)
    damaged_frames = [fill_rows(frames[0], slice(40, None), 0), noise, frames[0][:8]]
    with Detector(bundle_copy, precision="fp32") as detector:
        assert [get_verdict(detector, frame) for frame in damaged_frames] == ["error"] * 3
        assert "error" not in [get_verdict(detector, frame) for frame in frames]


def test_bundle_without_data_refuses_only_frames_without_content(tiny_bundle):
    write_golden(tiny_bundle, [])
    tiny_bundle.save_manifest()
    noise = np.random.default_rng(0).integers(0, 6, (32, 32, 3), np.uint8)
    red, speck = np.full_like(noise, (0, 0, 255)), np.full_like(noise, 255)
    speck[9, 9] = 200
    frames = [noise * 0, noise, 255 - noise, noise * 0 + 120, red, speck, noise + 120]
    with Detector(tiny_bundle.directory, force=True) as detector:
        assert [get_verdict(detector, frame) == "error" for frame in frames] == [True] * 5 + [False] * 2


def test_wider_view_gives_detections_of_its_parts(demo_bundle, detector, frames):
    strip = np.hstack(frames[:12])
    with pytest.raises(InspectionError, match="tile=True"):
        detector(strip)
    results = detector(frames[:12])
    expected = np.concatenate([result.boxes + np.array([96 * index, 0] * 2) for index, result in enumerate(results)])
    with Detector(demo_bundle, precision="fp32", tile=True) as tiled_detector:
        match_counts = (box_iou(expected, tiled_detector(strip).boxes) > 0.5).sum(axis=1)
    assert len(expected) > 10 and (match_counts > 0).mean() >= 0.85


@pytest.mark.parametrize(("keywords", "factors"), [({"tile": False}, (4, 4)), ({"stretch": True}, (4, 2))])
def test_same_view_at_other_resolution_gives_scaled_boxes(demo_bundle, detector, defective, keywords, factors):
    with Detector(demo_bundle, precision="fp32", **keywords) as resizing_detector:
        result = resizing_detector(defective[0].repeat(factors[1], axis=0).repeat(factors[0], axis=1))
    np.testing.assert_allclose(result.boxes, detector(defective[0]).boxes * (factors * 2), atol=1e-2)


def test_frame_size_outside_contract_is_usage_error(demo_bundle):
    with pytest.raises(FlawlineError, match=r"1920x1080.*tile=True") as raised:
        Detector(demo_bundle, frame_size="1920x1080")
    assert raised.value.exit_code == 2


def test_roi_limits_verdict_of_tiled_frame(demo_bundle, good, defective):
    strip = np.hstack([good[0], good[0][:, ::-1], good[0], defective[0]])
    for roi, expected in [((0, 0, 96, 96), "pass"), ((288, 0, 384, 96), "fail")]:
        with Detector(demo_bundle, precision="fp32", tile=True, roi=roi) as detector:
            result = detector(strip)
        assert result.verdict == expected and (result.boxes[:, 0] >= roi[0]).all()


def test_roi_keeps_detections_that_intersect_it(demo_bundle, detector, defective):
    frame = next(frame for frame in defective if detector(frame).boxes[:, 0].min() > 10)
    left = int(detector(frame).boxes[:, 0].min())
    for right, expected in [(left - 2, "pass"), (left + 3, "fail")]:
        assert Detector(demo_bundle, precision="fp32", roi=(0, 0, right, 96))(frame).verdict == expected


def test_plain_roi_is_inspected_and_black_roi_is_refused(demo_bundle, frames):
    with Detector(demo_bundle, precision="fp32", roi=(30, 70, 60, 90)) as detector:
        assert "error" not in [get_verdict(detector, frame) for frame in frames]
        with pytest.raises(InspectionError, match="region of interest is dark"):
            detector(fill_rows(frames[0], slice(68, 92), 0))


def test_roi_outside_frame_is_refused(demo_bundle, good):
    with pytest.raises(InspectionError, match="outside"):
        Detector(demo_bundle, precision="fp32", roi=(0, 0, 97, 96))(good[0])
    for roi in [(10, 10, 5, 20), (0.1, 0.1, 0.9, 0.9), (1, 2, 3), 5, "0,0,9,9"]:
        with pytest.raises(FlawlineError, match="roi"):
            Detector(demo_bundle, roi=roi)


def test_part_without_required_class_fails(demo_bundle, detector, good, defective):
    frame = next(frame for frame in defective if len(set(detector(frame).names)) < len(detector.classes))
    names = set(detector(frame).names)
    with Detector(demo_bundle, precision="fp32", require=list(names)) as requiring_detector:
        present, absent = requiring_detector([frame, good[0]])
    assert (present.verdict, present.missing) == ("pass", ())
    assert (absent.verdict, set(absent.missing), len(absent.reasons)) == ("fail", names, len(names))
    with pytest.raises(FlawlineError, match="require cannot be 'lid'"):
        Detector(demo_bundle, require=["lid"])


def test_oversized_file_is_refused_from_header(detector, tmp_path):
    (tmp_path / "huge.bmp").write_bytes(b"BM" + bytes(12) + struct.pack("<IiiHH", 40, 20000, 20000, 1, 24) + bytes(24))
    with pytest.raises(InspectionError, match="250 megapixels"):
        detector(tmp_path / "huge.bmp")


def test_result_converts_to_supervision(detector, good, defective):
    pytest.importorskip("supervision")
    result = detector(defective[0])
    converted = result.to_supervision()
    assert np.array_equal(converted.xyxy, result.boxes) and converted["class_name"].tolist() == result.names
    assert converted.metadata == {"verdict": "fail"} and len(detector(good[0]).to_supervision()) == 0
