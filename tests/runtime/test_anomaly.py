"""The anomaly head and the drift monitor of an exported bundle, from the Detector to the outputs."""

import csv
import json
import shutil

import cv2
import numpy as np
import pytest

from flawline import Detector, evaluate_bundle
from flawline.bundle.bundle import Bundle
from flawline.core.boxes import box_iou
from flawline.runtime.backends.onnxruntime import SimulatedInt8Backend
from flawline.runtime.tensorrt.builder import build_plan, create_build_task
from tests.fakes.parts import add_stripes, find_undetected_defects, make_good_parts

KEYWORDS = {"backend": "onnxruntime", "precision": "fp32"}
STRIPES_BOX = np.float32([[32, 48, 56, 72]])


@pytest.fixture(scope="module")
def parts():
    return make_good_parts(200)


@pytest.fixture(scope="module")
def detector(anomaly_bundle):
    with Detector(anomaly_bundle, **KEYWORDS) as detector:
        yield detector


def assert_finds_stripes(result, expected_box=STRIPES_BOX):
    assert result.verdict == "fail" and result.anomaly_score > 1 and result.reasons[-1].startswith("anomaly: ")
    assert len(result.anomaly_boxes) == 1 and box_iou(result.anomaly_boxes, expected_box).item() > 0.15


def write_frames(directory, frames):
    directory.mkdir()
    for index, frame in enumerate(frames):
        cv2.imwrite(str(directory / f"{index:03}.png"), frame)
    return directory


@pytest.mark.workstation
def test_openvino_int8_gives_the_scores_that_set_the_threshold(anomaly_bundle, parts):
    scores = []
    for backend in ("openvino", "onnxruntime"):
        with Detector(anomaly_bundle, backend=backend, precision="int8") as detector:
            scores.append([result.anomaly_score for result in detector(parts[:40])])
    assert np.median(np.divide(*scores)) == pytest.approx(1, abs=0.1)


@pytest.mark.workstation
@pytest.mark.parametrize("precision", ["fp32", "fp16", "int8"])
def test_unknown_defect_fails_and_new_good_parts_pass(anomaly_bundle, parts, precision):
    with Detector(anomaly_bundle, backend="openvino", precision=precision) as detector:
        assert_finds_stripes(detector(add_stripes(parts[0])))
        assert sum(result.anomaly_score >= 1 for result in detector(parts)) <= 8


def test_threshold_holds_in_tensorrt_int8_arithmetic(anomaly_bundle, anomaly_demo):
    bundle, scores = Bundle.open(anomaly_bundle), []
    with SimulatedInt8Backend(bundle) as backend:
        for path in (anomaly_demo / "good").iterdir():
            backend.infer(cv2.imread(str(path)))
            values = backend.get_anomaly_output()[-36:].reshape(6, 6)
            scores.append(max(values[1:-1, 1:-1].max(), bundle.manifest.anomaly.scorer.border_gain * values.max()))
    assert 0.8 < max(scores) < 1


def test_bundle_without_enough_good_parts_says_what_is_needed(demo_bundle, parts):
    with Detector(demo_bundle, **KEYWORDS) as detector:
        result = detector(add_stripes(parts[0]))
    assert result.anomaly_score is None and result.anomaly_boxes.shape == (0, 4)
    report = (demo_bundle / "report.html").read_text(encoding="utf-8")
    assert "Unknown defects are not covered" in report and "the data has 54. Add 45" in report


def test_plot_draws_a_heat_map_on_the_region(detector, parts):
    frame = add_stripes(parts[0])
    blue, _, red = cv2.split(detector(frame).plot(frame).astype(int))
    assert (red - blue)[52:68, 36:52].mean() > 50 and (red - blue)[16:30, 80:].max() < 10


def test_roi_limits_the_anomalies(anomaly_bundle, parts):
    with Detector(anomaly_bundle, roi=(0, 0, 96, 24), **KEYWORDS) as detector:
        assert detector(add_stripes(parts[0], top=72)).verdict == "pass"
        assert detector(add_stripes(parts[0], top=0)).anomaly_boxes[0, 3] <= 24


@pytest.mark.parametrize("strict", [False, True], ids=["one pass", "tiles"])
def test_large_frame_has_the_region_in_its_own_pixels(anomaly_bundle, parts, strict):
    frame = np.pad(parts[0], ((0, 96), (0, 192), (0, 0)), "symmetric")
    Detector(anomaly_bundle, **KEYWORDS).close()  # strict needs a cached gate result, and has none for other sizes
    with Detector(anomaly_bundle, tile=True, strict=strict, **KEYWORDS) as detector:
        assert_finds_stripes(detector(add_stripes(frame, 192, 112)), STRIPES_BOX + np.float32([160, 64, 160, 64]))
        assert (detector._runner_pool.get_backend((192, 288)).images.shape[1] == 96) == strict


@pytest.mark.workstation
def test_tensorrt_gives_each_frame_its_own_map(one_gpu, anomaly_bundle, detector, parts):
    frames = [parts[0], add_stripes(parts[0]), parts[1]] * 2
    with Detector(anomaly_bundle, backend="tensorrt", precision="fp32") as tensorrt:
        results = [*tensorrt(frames), *tensorrt.stream(enumerate(frames))]
    expected = [result.anomaly_score for result in detector(frames)] * 2
    assert [result.anomaly_score for result in results] == pytest.approx(expected, rel=1e-3)


def test_real_tensorrt_builds_the_head(rtx, anomaly_bundle):
    task = create_build_task(rtx, Bundle.open(anomaly_bundle), "int8", target="sm86")
    assert b"anomaly" in build_plan(rtx, task)


def test_tolerated_defect_is_no_anomaly(anomaly_bundle, anomaly_demo, tmp_path):
    bundle, rules = shutil.copytree(anomaly_bundle, tmp_path / "bundle"), tmp_path / "rules.yaml"
    rules.write_text("classes: {scratch: {max_count: 9}, pit: {max_count: 9}, rust: {max_count: 9}}")
    strict, lenient = (evaluate_bundle(bundle, anomaly_demo, rules=x, **KEYWORDS) for x in (None, rules))
    assert strict.anomaly_rejects == strict.escape.parts and strict.anomaly_false_rejects == 0
    tolerated_count = lenient.false_reject.parts - strict.false_reject.parts
    assert tolerated_count >= 10 and lenient.anomaly_false_rejects <= tolerated_count // 4


def test_required_class_does_not_hide_an_anomaly(anomaly_bundle, detector, defective):
    expected = detector(defective[0])
    with Detector(anomaly_bundle, require=sorted(set(expected.names))[:3], **KEYWORDS) as requiring:
        assert requiring(defective[0]).anomaly_score == expected.anomaly_score > 1


def test_eval_counts_anomalies_as_false_rejects(anomaly_bundle, anomaly_demo, parts, tmp_path):
    good = write_frames(tmp_path / "good", [parts[0], *find_undetected_defects(anomaly_bundle, 1)])
    result = evaluate_bundle(anomaly_bundle, anomaly_demo, good=good, **KEYWORDS)
    assert result.anomaly_false_rejects == 1 and good / "001.png" in result.rejected
    assert "(anomaly)" in [mistake.detected for mistake in result.false_rejects]


def test_predict_logs_and_archives_an_anomaly(cli, anomaly_bundle, parts, tmp_path):
    source, output_directory = write_frames(tmp_path / "frames", [parts[0], add_stripes(parts[1])]), tmp_path / "out"
    result = cli("predict", anomaly_bundle, source, "--out", output_directory, "--save", "csv,archive", "--json")
    passed, failed = map(json.loads, result.stdout.splitlines())
    assert result.exit_code == 0 and passed["anomaly_score"] < 1 < failed["anomaly_score"] and failed["anomaly_boxes"]
    assert (output_directory / failed["saved"]["archive"]).is_file()
    rows = list(csv.DictReader((output_directory / "results.csv").read_text(encoding="utf-8-sig").splitlines()))
    assert float(rows[1]["anomaly_score"]) == pytest.approx(failed["anomaly_score"], abs=1e-4)


def test_predict_reports_drift_in_its_exit_code(cli, demo_bundle, parts, tmp_path, caplog):
    source = write_frames(tmp_path / "frames", [np.uint8(0.6 * part) for part in parts[:30]])
    result = cli("predict", demo_bundle, source, "--json")
    records = list(map(json.loads, result.stdout.splitlines()))
    assert result.exit_code == 1 and "ALARM: drift at" in caplog.text
    assert "drift_alarm" not in records[0] and "brightness: " in records[-1]["drift_alarm"]
    assert cli("predict", demo_bundle, source, "--no-drift").exit_code == 0


def test_stream_has_no_alarm_until_it_is_blurred(detector, parts):
    frames = [*parts[:150], *(cv2.GaussianBlur(part, (0, 0), 1.2) for part in parts[150:180])]
    alarms = [result.drift_alarm for result in detector.stream(enumerate(frames))]
    assert not any(alarms[:150]) and "sharpness: " in alarms[-1]


def test_frame_far_outside_the_data_is_an_error(detector, parts):
    other_part = np.uint8((parts[0] * [0.2, 1.5, 0.3]).clip(0, 255))
    patched = parts[1].copy()
    patched[:20, :20] = (0, 255, 0)
    outside, local = detector.stream(enumerate([other_part, patched]))
    assert outside.verdict == "error" and "far outside the data" in outside.error
    assert local.verdict == "fail"
