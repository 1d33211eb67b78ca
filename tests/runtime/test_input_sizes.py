"""Large frames in one pass: resized graphs, the gate at each size, and the fallback to tiles."""

import cv2
import numpy as np
import pytest
from msgspec.structs import replace

from flawline import Detector
from flawline.bundle.bundle import Bundle
from flawline.bundle.graph_shape import read_graph
from flawline.bundle.metrics_schema import Claim, LargeFrames
from flawline.core.boxes import box_iou
from flawline.core.errors import FlawlineError
from flawline.core.inference import InferenceRunner
from flawline.core.postprocess import Selector
from flawline.parity.shape_gate import run_shape_gate
from flawline.runtime.backends.onnxruntime import OnnxRuntimeBackend
from flawline.runtime.batch_inference import inspect_images
from flawline.runtime.input_sizes import verify_camera_size
from tests.fakes.tiny_bundle import open_writer

INPUT_HW = (288, 384)
KEYWORDS = {"backend": "onnxruntime", "precision": "fp32"}


@pytest.fixture(scope="module")
def mosaic(frames):
    return np.vstack([np.hstack(frames[offset : offset + 4]) for offset in (0, 4, 8)])


@pytest.fixture
def input_sizes(monkeypatch):
    """The input size of each network pass that inspects a frame."""
    sizes, run = [], InferenceRunner.run

    def record_run(runner, requests):
        sizes.extend(runner.backend.images.shape[1:3] for request in requests for _ in request.grid.windows)
        return run(runner, requests)

    monkeypatch.setattr(InferenceRunner, "run", record_run)
    return sizes


def store_framing(directory, **changes):
    writer = open_writer(directory)
    spec = writer.manifest.input
    writer.update_manifest(input=replace(spec, framing=replace(spec.framing, **changes)))
    writer.save_manifest()
    return Bundle.open(directory)


@pytest.mark.workstation
def test_resized_graphs_are_valid_and_match_pytorch(demo_bundle, demo_weights, mosaic):
    import onnx

    from flawline.model.checkpoint import load_checkpoint
    from flawline.train.validation import TorchBackend

    bundle = Bundle.open(demo_bundle)
    for name in (name for name in bundle.manifest.files if name.endswith(".onnx")):
        onnx.checker.check_model(onnx.load_from_string(read_graph(bundle, name, INPUT_HW)), full_check=True)
    reference = TorchBackend(load_checkpoint(demo_weights).network, replace(bundle.manifest.input, size_hw=INPUT_HW))
    reference.images[0] = mosaic
    actual = OnnxRuntimeBackend(bundle, "fp32", input_hw=INPUT_HW).infer(mosaic)
    for actual_output, expected_output in zip(actual, reference.find_candidates(0)[0]):
        np.testing.assert_allclose(actual_output, expected_output, atol=2e-3)


def test_graph_without_anchor_constants_is_not_resized(tiny_bundle):
    with pytest.raises(FlawlineError, match="cannot be resized to 384x288"):
        read_graph(tiny_bundle, "fp32.onnx", INPUT_HW)


@pytest.mark.parametrize(
    ("corrupt_outputs", "expected_message"),
    [
        (lambda boxes, scores: (boxes, scores), None),
        (lambda boxes, scores: (boxes + 2, scores), "shifted"),
        (lambda boxes, scores: (boxes, scores * 0.85), "scores fall"),
        (lambda boxes, scores: (boxes, scores * (boxes[:, 1:2] < 192)), "lost"),
        (lambda boxes, scores: (boxes, scores[:, ::-1]), "none of"),
        (lambda boxes, scores: (boxes, np.maximum(scores, 0.9 * (np.arange(len(scores))[:, None] % 20 == 0))), "new"),
        (lambda boxes, scores: (boxes, scores * np.nan), "NaN"),
    ],
)
def test_shape_gate_fails_only_corrupted_outputs(demo_bundle, corrupt_outputs, expected_message):
    bundle = Bundle.open(demo_bundle)
    backend = OnnxRuntimeBackend(bundle, "fp32", input_hw=INPUT_HW)
    result = run_shape_gate(bundle, lambda image: corrupt_outputs(*backend.infer(image)), INPUT_HW, "fp32", "test")
    assert result.status == ("fail" if expected_message else "pass")
    assert (expected_message or "") in " ".join(result.faults)


def test_large_frame_takes_one_pass_and_keeps_detections(demo_bundle, detector, frames, mosaic, input_sizes):
    with Detector(demo_bundle, tile=True, **KEYWORDS) as large_frame_detector:
        result = large_frame_detector(mosaic)
        (stream_result,) = large_frame_detector.stream([("part", mosaic)])
    assert input_sizes == [INPUT_HW] * 2 and np.array_equal(stream_result.boxes, result.boxes)
    offsets = [(96 * (index % 4), 96 * (index // 4)) * 2 for index in range(12)]
    expected = np.concatenate([part.boxes + offset for part, offset in zip(detector(frames[:12]), offsets)])
    assert len(expected) > 20 and (box_iou(expected, result.boxes).max(axis=1) > 0.5).mean() >= 0.9


def test_strict_mode_uses_camera_size_only_once_it_is_prepared(bundle_copy, mosaic, input_sizes, caplog):
    bundle = store_framing(bundle_copy, tile=True, frame_hw=INPUT_HW)
    Detector(bundle_copy, frame_size=96, **KEYWORDS).close()  # gates only the bundle's own input size
    Detector(bundle_copy, strict=True, **KEYWORDS)(mosaic)
    assert set(input_sizes) == {(96, 96)} and "flawline build" in caplog.text
    assert verify_camera_size(bundle, OnnxRuntimeBackend, "fp32").status == "pass"
    input_sizes.clear()
    Detector(bundle_copy, strict=True, **KEYWORDS)(mosaic)
    assert input_sizes == [INPUT_HW]


def test_evaluation_gives_detections_of_detector(bundle_copy, mosaic, tmp_path):

    bundle, path = store_framing(bundle_copy, tile=True), tmp_path / "mosaic.png"
    cv2.imwrite(str(path), mosaic)
    (inspection,) = inspect_images(bundle, OnnxRuntimeBackend(bundle, "fp32"), "fp32", 0.001, [path], "Inspecting")
    actual = inspection.output.select(Selector.from_thresholds(bundle.manifest.thresholds))
    assert np.array_equal(actual.boxes, Detector(bundle_copy, **KEYWORDS)(path).boxes)
    assert LargeFrames.from_grids([inspection.output.grid]) == LargeFrames(one_pass=[INPUT_HW])


def test_failed_gate_and_format_1_keep_tiles(bundle_copy, mosaic, input_sizes, monkeypatch, caplog):
    monkeypatch.setattr("flawline.parity.shape_gate._MAX_MEDIAN_SHIFT", -1)
    assert Detector(bundle_copy, tile=True, **KEYWORDS)(mosaic).verdict == "fail"
    assert "shifted" in caplog.text
    monkeypatch.setattr("flawline.parity.shape_gate._MAX_MEDIAN_SHIFT", 1)
    assert store_framing(bundle_copy, smallest=None, aspect_range=None).manifest.input.framing.is_format_1
    Detector(bundle_copy, tile=True, **KEYWORDS)(mosaic[:192])
    assert set(input_sizes) == {(96, 96)}


@pytest.mark.parametrize("is_claim_one_pass", [True, False])
@pytest.mark.parametrize("is_device_one_pass", [True, False])
def test_claim_applies_only_in_its_own_mode(
    bundle_copy, mosaic, monkeypatch, caplog, is_claim_one_pass, is_device_one_pass
):
    manifest = store_framing(bundle_copy, tile=True).manifest
    keys = {"fp32": manifest.compute_settings_key("fp32", manifest.thresholds)}
    large_frames = LargeFrames(one_pass=[INPUT_HW]) if is_claim_one_pass else LargeFrames(tiled=[INPUT_HW])
    writer = open_writer(bundle_copy)
    writer.update_manifest(claim=Claim(0.1, 0.1, 30, keys, large_frames={"fp32.onnx": large_frames}))
    writer.save_manifest()
    monkeypatch.setattr("flawline.runtime.input_sizes._supports_one_pass", lambda _: is_device_one_pass)
    expected = is_claim_one_pass == is_device_one_pass
    with Detector(bundle_copy, **KEYWORDS) as detector:
        detector(mosaic[:96, :96])
        assert detector.claim
        detector(mosaic)
        assert bool(detector.claim) == expected == ("claim does not apply" not in caplog.text)
    with Detector(bundle_copy, frame_size=INPUT_HW[::-1], **KEYWORDS) as detector:
        assert bool(detector.claim) == expected


def test_claim_with_both_modes_covers_one_pass_only_for_its_sizes():
    claimed = LargeFrames(one_pass=[(1, 1)], tiled=[(2, 2)])
    assert claimed.covers(LargeFrames([(1, 1)], [(2, 2), (3, 3)])) and LargeFrames().covers(claimed)
    assert not claimed.covers(LargeFrames(tiled=[(1, 1)])) and not claimed.covers(LargeFrames(one_pass=[(3, 3)]))


def test_number_of_compiled_sizes_is_bounded(demo_bundle, mosaic, input_sizes):
    with Detector(demo_bundle, tile=True, **KEYWORDS) as detector:
        for width in (384, 352, 320, 288):
            detector(mosaic[:, :width])
    assert set(input_sizes) == {(288, 384), (288, 352), (96, 96)}
