"""INT8 on CPUs with and without VNNI."""

import numpy as np
import pytest
from msgspec.structs import replace

from flawline import Detector
from flawline.bundle import precision_policy
from flawline.bundle.bundle import Bundle
from flawline.parity.golden import GoldenSet
from flawline.runtime.backends.onnxruntime import open_session
from flawline.runtime.backends.openvino import OpenVINOBackend
from tests.fakes.tiny_bundle import open_writer

pytestmark = pytest.mark.workstation


def compute_relative_error(bundle):
    """Return OpenVINO's box error against the CPU graph's exact arithmetic, relative to FP32's error against it."""
    exact, fp32 = (open_session(bundle.read_file(x), integer_kernels=False) for x in ("int8-cpu.onnx", "fp32.onnx"))
    errors = []
    with OpenVINOBackend(bundle, "int8") as backend:
        for image in map(GoldenSet.load(bundle).read_image, range(8)):
            expected, fp32_boxes = (session.run(["boxes"], {"images": image[None]})[0][0] for session in (exact, fp32))
            errors.append([np.abs(boxes - expected).mean() for boxes in (backend.infer(image)[0], fp32_boxes)])
    return np.divide(*np.sum(errors, axis=0))


@pytest.fixture
def eight_bit_bundle(bundle_copy):
    """A bundle as format 1 wrote it: no result for the CPU graph, whose weights use all 8 bits."""
    import onnx

    writer, model = open_writer(bundle_copy), onnx.load(bundle_copy / "int8-cpu.onnx")
    for tensor in model.graph.initializer:
        value = onnx.numpy_helper.to_array(tensor)
        if tensor.name.endswith(".weight") and value.dtype == np.int8:
            value = np.clip(value.astype(int) * 2, -127, 127).astype(np.int8)
        elif tensor.name.endswith(".weight/scale"):
            value = value / 2
        tensor.CopyFrom(onnx.numpy_helper.from_array(value, tensor.name))
    writer.add_file("int8-cpu.onnx", model.SerializeToString())
    writer.update_manifest(int8=replace(writer.manifest.int8, cpu=None))
    writer.save_manifest()
    return bundle_copy


def test_integer_kernels_do_not_saturate(demo_bundle):
    assert compute_relative_error(Bundle.open(demo_bundle)) < 1.2


def test_eight_bit_weights_fall_back_without_vnni(eight_bit_bundle, monkeypatch, caplog):
    monkeypatch.setattr(precision_policy, "has_saturating_int8", lambda: True)
    assert Detector(eight_bit_bundle).precision == "fp16" and "This CPU has no VNNI" in caplog.text
    for backend in ("openvino", "onnxruntime"):
        assert Detector(eight_bit_bundle, backend=backend, precision="int8").precision == "int8"
    assert compute_relative_error(Bundle.open(eight_bit_bundle)) < 1.2


def test_eight_bit_weights_stay_default_with_vnni(eight_bit_bundle, monkeypatch):
    monkeypatch.setattr(precision_policy, "has_saturating_int8", lambda: False)
    assert precision_policy.get_default_precision(Bundle.open(eight_bit_bundle).manifest, "openvino") == "int8"
