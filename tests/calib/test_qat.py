import json

import numpy as np
import onnx
import pytest
import torch

from flawline.bundle.bundle import Bundle
from flawline.calib.qat import finetune
from flawline.calib.qat.fake_quant import FakeQuantModel
from flawline.graph.onnx_utils import get_initializers
from flawline.graph.qdq import build_int8_graphs
from flawline.parity.golden import GoldenSet
from flawline.runtime.backends.onnxruntime import open_session
from tests.calib.stored_int8 import read_int8_model
from tests.parity.fault_injection import inject_fault, multiply_activation_scales


def test_stored_graphs_round_trip(demo_bundle):
    bundle = Bundle.open(demo_bundle)
    for name, graph in build_int8_graphs(*read_int8_model(bundle)).items():
        np.testing.assert_equal(get_initializers(graph.graph), get_initializers(onnx.load(bundle.get_path(name)).graph))


@pytest.mark.parametrize(("scheme_name", "graph_name"), [("tensorrt", "int8.onnx"), ("cpu", "int8-cpu.onnx")])
def test_fake_quant_model_matches_exported_graph(bundle_copy, scheme_name, graph_name):
    inject_fault(bundle_copy, "int8", multiply_activation_scales(4))  # coarse steps expose one misplaced Q/DQ pair
    bundle = Bundle.open(bundle_copy)
    model, int8_model = read_int8_model(bundle)
    images = np.stack([GoldenSet.load(bundle).read_image(index) for index in range(8)])
    session = open_session(bundle.read_file(graph_name), integer_kernels=False)
    expected = np.concatenate([session.run(["boxes"], {"images": image[None]})[0] for image in images])
    with torch.no_grad():
        int8_error, fp32_error = (
            np.median(
                np.abs(FakeQuantModel(model, params)(torch.from_numpy(images))[0].numpy() - expected).mean((1, 2))
            )
            for params in (getattr(int8_model, scheme_name), None)
        )
    assert int8_error < fp32_error / 10


def test_qat_recovers_int8_that_fails_gate(cli, demo, bundle_copy):
    inject_fault(bundle_copy, "int8", multiply_activation_scales(0.4))
    assert cli("verify", bundle_copy, "--precision", "int8").exit_code == 1
    initial_files = Bundle.open(bundle_copy).manifest.files
    result = cli("qat", bundle_copy, demo, "--steps", 120, "--force", "--json")
    summary = json.loads(result.stdout)
    assert (result.exit_code, summary["default_precision"], summary["int8"]["method"]) == (0, "int8", "qat")
    changed_files = {name for name, _ in Bundle.open(bundle_copy).manifest.files.items() - initial_files.items()}
    assert changed_files == {"int8.onnx", "int8-fp16.onnx", "int8-cpu.onnx"}


def test_qat_without_improvement_keeps_graphs_and_record(cli, demo, bundle_copy, monkeypatch):
    monkeypatch.setattr(finetune, "_LOG_SCALE_LR", 2.0)  # one step multiplies or divides each scale by 7
    initial = Bundle.open(bundle_copy).manifest
    result = cli("qat", bundle_copy, demo, "--steps", 1, "--force")
    final = Bundle.open(bundle_copy).manifest
    assert result.exit_code == 0 and "did not reduce the output error" in result.stderr
    assert (final.files, final.int8) == (initial.files, initial.int8)
