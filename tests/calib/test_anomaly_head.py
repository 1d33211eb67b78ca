import shutil
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import onnx
import pytest
from onnx import numpy_helper

from flawline import Detector, export_model
from flawline.bundle.bundle import Bundle
from flawline.bundle.graph_shape import read_graph
from flawline.calib.anomaly_fit import count_outliers
from flawline.calib.anomaly_head import add_float_heads, add_int8_heads
from flawline.calib.anomaly_images import AnomalyImages, split_images
from flawline.data.dataset import Dataset, Sample
from flawline.runtime.backends.onnxruntime import OnnxRuntimeBackend, SimulatedInt8Backend, open_session
from flawline.runtime.verification import verify_backend
from tests.fakes.parts import add_stripes, make_good_parts
from tests.fakes.tiny_bundle import open_writer


@pytest.fixture
def writer(anomaly_bundle, tmp_path):
    return open_writer(shutil.copytree(anomaly_bundle, tmp_path / "bundle"))


def test_stored_graphs_keep_their_two_outputs_and_loaded_ones_are_valid(anomaly_bundle):
    bundle = Bundle.open(anomaly_bundle)
    for path in anomaly_bundle.glob("*.onnx"):
        assert [output.name for output in open_session(path.read_bytes()).get_outputs()] == ["boxes", "scores"]
        for input_hw in (None, (64, 160)):
            onnx.checker.check_model(read_graph(bundle, path.name, input_hw), full_check=True)


@pytest.mark.parametrize(("precision", "backend_class"), [("fp32", OnnxRuntimeBackend), ("int8", SimulatedInt8Backend)])
@pytest.mark.parametrize(
    ("tensor_name", "corrupt_weights"),
    [
        ("projection", lambda weights: 0.75 * weights),
        ("projection", lambda weights: weights[:, ::-1]),
        ("offset", np.zeros_like),
        ("prototypes", lambda weights: 3 * weights),
        ("norms", lambda weights: weights * np.nan),
    ],
)
def test_fault_in_the_head_fails_the_gate(writer, precision, backend_class, tensor_name, corrupt_weights):
    bundle_id, head = writer.id, onnx.load_from_string(writer.read_file(f"{precision}-head.pb"))
    for tensor in (tensor for tensor in head.graph.initializer if tensor.name.startswith(f"anomaly/{tensor_name}")):
        tensor.CopyFrom(numpy_helper.from_array(corrupt_weights(numpy_helper.to_array(tensor)), tensor.name))
    writer.add_file(f"{precision}-head.pb", head.SerializeToString())
    result = verify_backend(writer, backend_class, precision)
    assert result.status == "fail" and "anomaly" in result.faults[0] and writer.id != bundle_id


def test_int8_threshold_is_set_again_without_data(writer):
    expected = writer.manifest
    writer.update_manifest(files={name: x for name, x in expected.files.items() if name != "int8-cpu-head.pb"})
    add_int8_heads(writer)
    assert writer.manifest == expected


def test_exposures_of_few_parts_give_no_threshold(writer):
    parts = [[Path(f"exp{view}_{part}.png") for view in range(3)] for part in range(40)]
    add_float_heads(writer, onnx.load_from_string(writer.read_file("fp32.onnx")), AnomalyImages([], parts, {}))
    assert writer.manifest.anomaly.scorer is None and "the data has 40. Add 59" in writer.manifest.anomaly.note


def test_export_options(demo_weights, anomaly_demo, anomaly_bundle, tmp_path):
    frames = make_good_parts(3)
    frames[1] = add_stripes(frames[1])
    batched = export_model(demo_weights, tmp_path / "batched", data=anomaly_demo, int8=False, batch=2)
    with Detector(batched, precision="fp32") as actual, Detector(anomaly_bundle, precision="fp32") as expected:
        scores = [[result.anomaly_score for result in detector(frames)] for detector in (actual, expected)]
    assert scores[0] == pytest.approx(scores[1], rel=1e-3)
    disabled = export_model(demo_weights, tmp_path / "disabled", data=anomaly_demo, int8=False, anomaly=False)
    with Detector(disabled) as detector:
        assert detector(frames[1]).anomaly_score is None and "--no-anomaly" in disabled.anomaly.note


def test_few_extreme_good_parts_are_outliers():
    scores = np.linspace(1, 2, 100).tolist()
    assert [count_outliers(scores + extra) for extra in ([5], [30], [30, 9], [30] * 4)] == [0, 1, 2, 0]


def test_only_independent_good_parts_set_the_threshold():
    def make_sample(name, *class_ids):
        return Sample(
            Path(f"{name}.png"), np.tile(np.float32([0, 0, 1, 1]), (len(class_ids), 1)), np.array(class_ids, int)
        )

    train = [make_sample("train", 0, 1), make_sample("exp1_num_5")]
    val = [make_sample("defect", 0), make_sample("benign", 1), make_sample("exp2_num_5"), make_sample("train copy")]
    good = [Path(f"{name}.png") for name in ("seen", "seen copy", "new", "new copy", "exp1_num_7", "exp2_num_7")]
    dataset = Dataset(Path(), ["crack", "seam"], train, val, [], good)
    summaries = {path: SimpleNamespace(image_hashes=frozenset(path.stem.split()[:1])) for path in dataset.paths}
    images = split_images(dataset, summaries, {"seen"}, benign=[1])
    assert [sample.class_ids.tolist() for sample in images.fit] == [[0], [], [], []]
    assert [[path.stem for path in part] for part in images.good_parts] == [
        ["benign"],
        ["new"],
        ["exp1_num_7", "exp2_num_7"],
    ]
