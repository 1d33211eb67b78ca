"""The Detector with page-locked buffers and with frames that are already on the GPU."""

from contextlib import ExitStack

import cv2
import numpy as np
import pytest

from flawline import Detector, FlawlineError, InspectionError
from flawline.core.image_io import list_images
from flawline.runtime.build import build_engines
from flawline.runtime.tensorrt.frame_pipeline import FramePipeline
from tests.fakes.tiny_bundle import open_writer
from tests.fixtures.gpu import upload_array


@pytest.fixture(scope="module")
def images(demo):
    return [cv2.imread(str(path)) for path in list_images(demo / "images/val")[:4]]


def assert_same_detections(actual, expected):
    assert actual.verdict == expected.verdict and len(expected)
    np.testing.assert_allclose(actual.boxes, expected.boxes, atol=2)
    np.testing.assert_allclose(actual.scores, expected.scores, atol=0.05)


@pytest.mark.parametrize("tile", [False, True], ids=["resized", "one pass"])
def test_pinned_and_cuda_frames_match_cpu_detections(one_gpu, demo_bundle, images, tile):
    mosaic = np.vstack([np.hstack(images[:2]), np.hstack(images[2:])])[:190, :188]
    frame = mosaic if tile else cv2.resize(max(images, key=np.std), (384, 384))
    options = {"precision": "fp32", "tile": tile, "frame_size": frame.shape[1::-1], "conf": 0.4}
    with Detector(demo_bundle, backend="onnxruntime", **options) as reference:
        expected = reference(frame)
    with Detector(demo_bundle, order="rgb", **options) as detector, ExitStack() as exit_stack:
        buffer = detector.allocate_frame()
        buffer[...] = frame[..., ::-1]
        cuda_array = upload_array(buffer, exit_stack)
        for result in (*detector([buffer, cuda_array, buffer.copy()]), *detector.stream([cuda_array])):
            assert_same_detections(result, expected)


def test_strict_detector_uses_what_build_prepared_for_camera(fake_gpu, bundle_copy, images):
    machine, bundle = fake_gpu(), open_writer(bundle_copy)
    bundle.update_manifest(input=bundle.manifest.input.with_tile(True, frame_hw=(96, 384)))
    bundle.save_manifest()
    build_engines(bundle_copy, precision="fp32")
    machine.gpu.calls.clear()
    with Detector(bundle_copy, precision="fp32", strict=True) as detector, ExitStack() as exit_stack:
        cuda_array = upload_array(np.hstack(images), exit_stack)
        assert detector(cuda_array).verdict == "fail" and detector.allocate_frame(channels=1).shape == (96, 384)
        detector(cuda_array)  # after its first full quality check, a Detector uploads new sample indices once
        assert machine.gpu.calls["build"] == 0
        machine.gpu.calls.clear(), machine.gpu.copied_bytes.clear()
        detector(cuda_array)
        assert machine.gpu.calls["launch"] == 1 and machine.gpu.copied_bytes["htod"] == 0


def test_stream_copies_each_frame_once(fake_gpu, demo_bundle, images, monkeypatch):
    fake_gpu()
    run_frame, copy_seconds = FramePipeline.run_frame, []

    def record_copy(*arguments):
        outputs = run_frame(*arguments)
        if any(np.array_equal(arguments[1], image) for image in images):  # not the pipeline's own check
            copy_seconds.append(outputs.copy_seconds)
        return outputs

    monkeypatch.setattr(FramePipeline, "run_frame", record_copy)
    with Detector(demo_bundle, precision="fp32") as detector:
        assert [result.error for result in detector.stream(iter(images))] == [None] * 4
    assert copy_seconds == [0] * 4


def test_black_or_frozen_frames_are_refused_in_any_memory(fake_gpu, demo_bundle, images):
    fake_gpu()
    with Detector(demo_bundle, precision="fp32") as detector, ExitStack() as exit_stack:
        black = detector.allocate_frame()
        for frame in (black, upload_array(black, exit_stack)):
            with pytest.raises(InspectionError, match="dark"):
                detector(frame)
        results = list(detector.stream([upload_array(images[0], exit_stack)] * 2))
        assert results[0].error is None and "frozen" in results[1].error


def test_allocate_frame_works_on_cpu_and_validates_its_arguments(demo_bundle, images):
    with Detector(demo_bundle, backend="onnxruntime") as detector:
        buffer = detector.allocate_frame()
        buffer[...] = images[0]
        assert np.array_equal(detector(buffer).boxes, detector(images[0]).boxes)
        for options in ({"channels": 4}, {"frame_size": "2000x2000"}, {"frame_size": "wide"}, {"frame_size": 10**5}):
            with pytest.raises(FlawlineError):
                detector.allocate_frame(**options)
