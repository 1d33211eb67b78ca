import json
import os
import shutil

import cv2
import numpy as np
import pytest

from flawline import Detector
from flawline.bundle.bundle import Bundle
from flawline.bundle.writer import stage_copy
from flawline.core.image_io import list_images
from flawline.core.rules_file import apply_rules_file
from flawline.runtime.backends.onnxruntime import open_session

requires_server = pytest.mark.skipif(
    not os.environ.get("FLAWLINE_TEST_TRITON"), reason="FLAWLINE_TEST_TRITON is not set; see docs/servers.md"
)
VERDICTS = {1: "pass", 2: "fail", 3: "error"}


def test_graph_config_parses_with_triton_schema(batched_bundle):
    schema = pytest.importorskip("tritonclient.grpc.model_config_pb2")
    from google.protobuf import text_format

    assert [path.name for path in (batched_bundle / "triton").iterdir()] == ["flawline"]
    config = text_format.Parse((batched_bundle / "triton/flawline/config.pbtxt").read_text(), schema.ModelConfig())
    session = open_session((batched_bundle / "triton/flawline/1/model.onnx").read_bytes())
    tensors = [*config.input, *config.output]
    assert (config.platform, config.max_batch_size) == ("onnxruntime_onnx", 0)
    assert [(tensor.name, list(tensor.dims)) for tensor in tensors] == [
        (tensor.name, tensor.shape) for tensor in (*session.get_inputs(), *session.get_outputs())
    ]
    assert [tensor.data_type for tensor in tensors] == [schema.TYPE_UINT8, schema.TYPE_FP32, schema.TYPE_FP32]
    gate = Bundle.open(batched_bundle).manifest.gate
    assert ("triton graph", "pass") in {(result.backend, result.status) for result in gate}


def assert_response_equals(response, expected, detector):
    details = json.loads(response.as_numpy("json").tobytes())
    assert VERDICTS[response.as_numpy("verdict").item()] == details["verdict"] == expected.verdict
    assert (details["reasons"], details["names"]) == (expected.reasons, expected.names)
    assert details["bundle_id"] == detector.bundle_id
    np.testing.assert_allclose(response.as_numpy("boxes"), expected.boxes, atol=0.01)
    np.testing.assert_allclose(response.as_numpy("scores"), expected.scores, atol=1e-4)
    np.testing.assert_array_equal(response.as_numpy("class_ids"), expected.class_ids)


@requires_server
def test_two_servers_match_detector_while_one_is_killed(batched_bundle, demo, tmp_path):
    from tests.export.triton_server import MODEL, TritonServer, inspect_frame

    # Rules saved after the export, and Detector keywords in a config of the user's.
    bundle = Bundle.open(shutil.copytree(batched_bundle, tmp_path / "bundle"))
    (tmp_path / "rules.yaml").write_text("classes: {scratch: {conf: 0.5}, pit: {max_count: 5}}")
    with stage_copy(bundle) as writer:
        manifest = writer.manifest
        writer.update_manifest(
            thresholds=apply_rules_file(tmp_path / "rules.yaml", manifest.classes, manifest.thresholds)
        )
        writer.save_manifest()
    model_directory = bundle.directory / "triton-detector" / MODEL
    (model_directory / "configs").mkdir()
    parameters = 'parameters { key: "tile" value { string_value: "true" } }\n'
    parameters += 'parameters { key: "precision" value { string_value: "fp32" } }\n'
    (model_directory / "configs/line.pbtxt").write_text((model_directory / "config.pbtxt").read_text() + parameters)
    frames = [cv2.imread(str(path)) for path in list_images(demo / "images/val")]
    frames.append(np.hstack(frames[:3]))

    arguments = "--model-config-name=line", "--disable-auto-complete-config"
    first, second = (TritonServer(model_directory.parent, tmp_path / name, *arguments) for name in ("first", "second"))
    with first, second, Detector(bundle.directory, precision="fp32", tile=True) as detector:
        first.wait_until_ready()
        second.wait_until_ready()
        clients, expected_results = [first.client, second.client], detector(frames)
        assert {result.verdict for result in expected_results} == {"pass", "fail"} and detector.bundle_id != bundle.id
        for index, (frame, expected) in enumerate(zip(frames, expected_results)):
            if index == len(frames) // 2:
                first.kill()
                assert inspect_frame([first.client], frame) is None
            assert_response_equals(inspect_frame(clients, frame), expected, detector)
        for invalid_frame in (np.zeros_like(frames[0]), frames[0][..., :2].copy()):
            response = inspect_frame(clients, invalid_frame)
            assert VERDICTS[response.as_numpy("verdict").item()] == "error"
            assert json.loads(response.as_numpy("json").tobytes())["reasons"]
