import itertools

import numpy as np
import onnx
import pytest

from flawline import Detector
from flawline.core.image_io import list_images
from flawline.graph.batch_size import set_batch_size


def assert_batches_match(batched_bundle, demo_bundle, demo, backend):
    paths = iter(list_images(demo / "images/val"))
    reference = Detector(demo_bundle, precision="fp32", backend="onnxruntime")
    with Detector(batched_bundle, precision="fp32", backend=backend) as detector:
        for count, streamed in [(4, False), (1, False), (3, False), (5, False), (11, True)]:
            images = list(itertools.islice(paths, count))
            results = list(detector.stream(images)) if streamed else detector(images)
            assert len(results) == count
            for actual, expected in zip(results, reference(images)):
                np.testing.assert_allclose(actual.boxes, expected.boxes, atol=0.1)
                assert actual.verdict == expected.verdict


@pytest.mark.parametrize("backend", ["openvino", "onnxruntime"])
def test_batch_of_four_accepts_lists_of_any_length(batched_bundle, demo_bundle, demo, backend):
    assert_batches_match(batched_bundle, demo_bundle, demo, backend)


def test_batch_of_four_runs_on_tensorrt(any_gpu, batched_bundle, demo_bundle, demo):
    assert_batches_match(batched_bundle, demo_bundle, demo, "tensorrt")


def test_gate_checks_every_batch_row(fake_gpu, cli, batched_bundle):
    fake_gpu().faults.corrupt_outputs["fp32"] = lambda boxes, scores, **_: np.copyto(scores[3], scores[0])
    assert cli("verify", batched_bundle, "--precision", "fp32").exit_code == 1


def test_set_batch_size_round_trips_every_graph(demo_bundle):
    paths = list(demo_bundle.glob("*.onnx"))
    assert len(paths) >= 5
    for path in paths:
        model = onnx.load(path)
        onnx.checker.check_model(set_batch_size(model, 4), full_check=True)
        assert set_batch_size(set_batch_size(model, 4), 1).graph == model.graph


def test_tensorrt_rtx_builds_batched_graph(cli, batched_bundle, tmp_path):
    pytest.importorskip("tensorrt_rtx")
    assert cli("build", batched_bundle, "--precision", "fp16", "--target", "sm86", "--out", tmp_path).exit_code == 0
