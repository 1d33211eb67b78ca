"""PyTorch against each exported graph, on trained weights and real images."""

import cv2
import numpy as np
import pytest

from flawline import Detector
from flawline.bundle.bundle import Bundle
from flawline.core.image_io import list_images
from flawline.core.letterbox import letterbox
from flawline.core.postprocess import Selector
from flawline.model.checkpoint import load_checkpoint
from flawline.parity.gate import run_gate
from flawline.runtime.backends.onnxruntime import open_session


@pytest.fixture(scope="module")
def neu_det_bundle(cli, shared, tmp_path_factory):
    directory = tmp_path_factory.mktemp("neu-det") / "bundle"
    weights, data = shared / "weights/neu-det-yolov8n.pt", shared / "data/neu-det"
    result = cli("export", weights, "--data", data, "--out", directory, "--images", 32, "--budget", 1)
    assert result.exit_code == 0, result.output
    return directory


@pytest.fixture(params=["demo_bundle", "neu_det_bundle"])
def bundle(request):
    return Bundle.open(request.getfixturevalue(request.param))


@pytest.mark.parametrize("name", ["fp32", "fp16", "int8", "int8-fp16", "int8-cpu"])
def test_each_graph_matches_pytorch(bundle, name):
    session = open_session(bundle.read_file(f"{name}.onnx"), integer_kernels=name == "int8-cpu")

    def run_inference(image):
        return tuple(output[0] for output in session.run(["boxes", "scores"], {"images": image[None]}))

    result = run_gate(bundle, run_inference, name[:4], "onnxruntime")
    assert (result.status, result.faults) == ("pass", [])
    assert all(parity.detections for parity in result.classes)


@pytest.mark.parametrize("backend", ["openvino", "onnxruntime"])
def test_correct_bundle_passes_on_every_backend(cli, bundle, backend):
    for precision in ("fp32", "fp16", "int8"):
        result = cli("verify", bundle.directory, "--backend", backend, "--precision", precision)
        assert result.exit_code == 0, result.output


def test_int8_keeps_accuracy_on_neu_det(neu_det_bundle):
    accuracy = Bundle.open(neu_det_bundle).manifest.accuracy
    assert accuracy["fp32"].map50 > 0.6
    assert accuracy["int8"].map50_95 > accuracy["fp32"].map50_95 - 0.01


def test_wide_frame_detections_match_checkpoint(cli, shared, tmp_path):
    weights = shared / "weights/deeppcb-yolov8n.pt"
    assert cli("export", weights, "--out", tmp_path / "bundle").exit_code == 0
    boards = [cv2.imread(str(path)) for path in list_images(shared / "data/deeppcb/images/val")[:1]]
    frame = cv2.resize(boards[0][:360], (1280, 720))
    checkpoint = load_checkpoint(weights)
    image, transform = letterbox(frame, checkpoint.spec)
    boxes, scores = checkpoint.network.predict_raw(image[None])
    expected = transform.to_source(Selector(0.25)(boxes[0], scores[0]))
    assert len(expected) >= 2
    for backend in ("openvino", "onnxruntime"):
        actual = Detector(tmp_path / "bundle", precision="fp32", backend=backend, force=True)(frame)
        assert actual.class_ids.tolist() == expected.class_ids.tolist()
        np.testing.assert_allclose(actual.boxes, expected.boxes, atol=0.1)
        np.testing.assert_allclose(actual.scores, expected.scores, atol=1e-3)
