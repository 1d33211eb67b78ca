import json
import multiprocessing
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import cv2
import numpy as np
import pytest

from flawline import Detector, FlawlineError, InspectionError
from flawline.core.image_io import list_images
from flawline.runtime import backend_selection, verification
from flawline.runtime.engine_cache import get_cache_root


@pytest.fixture(scope="module")
def detector(demo_bundle):
    with Detector(demo_bundle) as default_detector:
        yield default_detector


def test_verdicts_match_labels(detector, demo, has_labels):
    assert 0 < sum(has_labels) < len(has_labels)
    assert [result.verdict == "fail" for result in detector(list_images(demo / "images/val"))] == has_labels


def test_channel_order_applies_to_arrays_and_not_to_files(demo_bundle, detector, defective, tmp_path):
    frame, path = defective[0], tmp_path / "frame.png"
    cv2.imwrite(str(path), frame)
    expected = detector(frame).scores
    with Detector(demo_bundle, order="rgb") as rgb_detector:
        for result in (detector(path), rgb_detector(path), rgb_detector(frame[..., ::-1])):
            assert len(expected) and np.array_equal(result.scores, expected)


def test_conf_by_class_name_changes_only_that_class_and_is_logged(demo_bundle, detector, defective):
    frame = next(frame for frame in defective if len(set(detector(frame).names)) > 1)
    name, *other_names = set(detector(frame).names)
    with Detector(demo_bundle, conf={name: 0.9999}) as overridden_detector:
        (result,) = overridden_detector.stream([("part", frame)])
        assert name in repr(overridden_detector) and len(repr(overridden_detector)) < 150
    assert name not in result.names and set(other_names) <= set(result.names)
    assert result.as_dict()["overrides"] == {"conf": {name: 0.9999}}
    assert "overrides" not in next(detector.stream([("part", frame)])).as_dict()


def test_result_has_reasons_and_short_repr(detector, good, defective):
    result = detector(defective[0])
    assert sorted(reason.split(":")[0] for reason in result.reasons) == sorted(set(result.names))
    assert repr(result).startswith("Result(verdict='fail', detections={") and len(repr(result)) < 120
    assert detector(good[0]).reasons == []


def test_plot_returns_annotated_bgr_copy(detector, defective):
    frame = defective[0].copy()
    result = detector(frame)
    left, top, right, bottom = result.boxes[0].round().astype(int).clip(0, 95)
    for pixels in (frame, frame[..., 0], frame[..., 0].astype(np.uint16) << 4):
        image = result.plot(pixels)
        assert (image.shape, image.dtype) == (frame.shape, np.uint8)
        assert image[(top + bottom) // 2, left].tolist() == image[bottom, (left + right) // 2].tolist() == [40, 40, 230]
    assert np.array_equal(frame, defective[0])


def test_boxes_are_in_frame_pixels(detector, frames):
    frame = next(frame for frame in frames if len(detector(frame)))
    doubled = frame.repeat(2, axis=0).repeat(2, axis=1)
    np.testing.assert_allclose(detector(doubled).boxes, detector(frame).boxes * 2, atol=1e-3)


def test_results_do_not_share_buffers_across_threads(detector, frames):
    expected = [detector(frame).boxes.copy() for frame in frames]
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(detector, frames))
    assert all(np.array_equal(result.boxes, boxes) for result, boxes in zip(results, expected))


@pytest.mark.parametrize(
    "frame",
    [
        None,
        "missing.png",
        b"bytes",
        np.zeros((0, 0, 3), np.uint8),
        np.arange(96, dtype=np.uint8)[None],
        np.zeros((3, 96, 96), np.uint8),
        np.ones((96, 96, 3)),
    ],
)
def test_invalid_frame_raises(detector, frame):
    with pytest.raises(InspectionError):
        detector(frame)


def test_result_has_no_truth_value(detector, frames):
    with pytest.raises(TypeError, match="verdict"):
        bool(detector(frames[0]))


@pytest.mark.workstation
@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_forked_child_gets_errors_and_not_deadlock(demo_bundle, frames):
    def run_child():
        with pytest.raises(InspectionError, match="forked"):
            parent_detector(frames[0])
        with pytest.raises(FlawlineError, match="spawn"):
            Detector(demo_bundle, backend="openvino")
        assert backend_selection.find_backend().name != "openvino"

    with Detector(demo_bundle, backend="openvino", precision="fp32") as parent_detector:
        child = multiprocessing.get_context("fork").Process(target=run_child, daemon=True)
        child.start()
        child.join(120)
    assert child.exitcode == 0


def test_closed_detector_raises(demo_bundle, frames):
    with Detector(demo_bundle) as detector:
        detector(frames[0])
    with pytest.raises(InspectionError, match="closed"):
        detector(frames[0])


@pytest.mark.parametrize(
    "keywords",
    [
        {"conf": 25},
        {"conf": np.nan},
        {"conf": 1},
        {"conf": "100%"},
        {"conf": {"lid": 0.2}},
        {"stretch": "yes"},
        {"tile": True, "stretch": True},
        {"frame_size": "wide"},
        {"order": "gbr"},
        {"precision": "int4"},
        {"backend": "tpu"},
    ],
)
def test_invalid_keyword_is_named_in_error(demo_bundle, keywords):
    with pytest.raises(FlawlineError, match=next(iter(keywords))):
        Detector(demo_bundle, **keywords)


def test_cpu_fallback_on_gpu_machine_logs_warning(demo_bundle, monkeypatch, tmp_path, caplog):
    monkeypatch.setattr(backend_selection, "_NVIDIA_GPU_PATHS", [tmp_path])
    if Detector(demo_bundle).backend == "tensorrt":
        pytest.skip("TensorRT works here")
    assert "will run on the CPU" in caplog.text


@pytest.mark.workstation
def test_gate_runs_once_and_again_after_cache_corruption(demo_bundle, monkeypatch):
    gate_calls, run_gate = [], verification.run_gate
    monkeypatch.setattr(verification, "run_gate", lambda *arguments: gate_calls.append(1) or run_gate(*arguments))
    for _ in range(2):
        Detector(demo_bundle, backend="openvino")
    assert len(gate_calls) == 1
    [blob] = get_cache_root().rglob("*.blob")
    blob.write_bytes(blob.read_bytes()[:1000])
    Detector(demo_bundle, backend="openvino")
    assert len(gate_calls) == 2


def test_unwritable_cache_only_logs_warning(demo_bundle, frames, monkeypatch, tmp_path, caplog):
    (tmp_path / "file").touch()
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "file"))
    assert any(map(len, Detector(demo_bundle)(frames))) and "cannot be written" in caplog.text


@pytest.mark.parametrize("backend", [pytest.param("openvino", marks=pytest.mark.workstation), "onnxruntime"])
def test_runtime_imports_no_torch_and_no_telemetry(demo, demo_bundle, backend, tmp_path):
    script = (
        "import json, sys; from flawline import Detector;"
        "results = Detector(sys.argv[1], backend=sys.argv[2])(sys.argv[3:]);"
        "print(json.dumps([sum(map(len, results)), list(sys.modules)]))"
    )
    opt_outs = ("CI", "ORT_DISABLE_TELEMETRY")  # with these, the libraries disable their telemetry themselves
    environment = {**{name: value for name, value in os.environ.items() if name not in opt_outs}, "HOME": str(tmp_path)}
    command = [sys.executable, "-c", script, demo_bundle, backend, *list_images(demo / "images/val")]
    detection_count, modules = json.loads(
        subprocess.run(command, env=environment, capture_output=True, check=True).stdout
    )
    assert detection_count > 50
    assert {"torch", "onnx", "matplotlib", "openvino_telemetry"}.isdisjoint(modules)
    assert list(tmp_path.iterdir()) == []  # where each library would store its client id and event queue
    assert [path.name for path in get_cache_root().parent.iterdir()] == ["flawline"]
