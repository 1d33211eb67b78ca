import json
import shutil

import cv2
import numpy as np
import pytest

from flawline import Detector, GateError
from flawline.bundle.bundle import Bundle
from flawline.bundle.precision_policy import get_default_precision
from flawline.calib import accuracy_guard, ptq
from flawline.calib.samples import read_network_inputs
from flawline.core.image_hash import compute_image_hashes
from flawline.core.image_io import list_images, read_image
from flawline.graph.qdq_placement import plan_qdq_placement
from flawline.graph.quantization import CPU_SCHEME, TENSORRT_SCHEME, Int8Model, QuantizationParams
from flawline.runtime.backends.onnxruntime import OnnxRuntimeBackend
from tests.calib.stored_int8 import read_int8_model

EXPORT_OPTIONS = ("--budget", 3, "--images", 48)


def copy_images(paths, directory):
    directory.mkdir()
    for path in paths:
        shutil.copy(path, directory)
    return directory


@pytest.fixture
def calibrations(monkeypatch):
    """Records each calibration's images, and replaces its numerics with activation scales that are far too small."""
    calls = []

    def quantize(model, fp32, spec, paths, budget):
        calls.append(paths)
        return Int8Model(*(make_clipping_params(model, scheme) for scheme in (TENSORRT_SCHEME, CPU_SCHEME)))

    monkeypatch.setattr(ptq, "quantize_model", quantize)
    return calls


def make_clipping_params(model, scheme):
    return QuantizationParams.from_constant_scale(model, scheme, plan_qdq_placement(model.graph), 2.0**-8)


def replace_quantization(monkeypatch, bundle_directory, clipping_scheme):
    """Makes calibration return the bundle's own parameters, except for one scheme."""
    model, int8_model = read_int8_model(Bundle.open(bundle_directory))
    int8_model = int8_model._replace(**{clipping_scheme.name: make_clipping_params(model, clipping_scheme)})
    monkeypatch.setattr(ptq, "quantize_model", lambda *arguments: int8_model)


def test_calibration_input_equals_runtime_input(demo, demo_bundle, tmp_path, monkeypatch):
    path = tmp_path / "part.png"
    cv2.imwrite(str(path), cv2.resize(read_image(list_images(demo / "images/val")[0], 8)[:72], (160, 120)))
    bundle, inputs, run = Bundle.open(demo_bundle), [], OnnxRuntimeBackend.run
    detector = Detector(demo_bundle, backend="onnxruntime", tile=False)
    monkeypatch.setattr(OnnxRuntimeBackend, "run", lambda self: inputs.append(self.images.copy()) or run(self))
    detector(path)
    [image] = read_network_inputs(OnnxRuntimeBackend(bundle, "fp32"), bundle.manifest.input, [path], "")
    np.testing.assert_array_equal(inputs, [image[None]])


def test_inaccurate_cpu_graph_falls_back_only_on_cpus(cli, demo, bundle_copy, monkeypatch, caplog):
    replace_quantization(monkeypatch, bundle_copy, CPU_SCHEME)
    result = cli("calibrate", bundle_copy, demo, "--budget", 3, "--images", 8, "--force")
    assert result.exit_code == 0 and "FP16 is the default on CPUs" in result.stdout
    assert get_default_precision(Bundle.open(bundle_copy).manifest, "tensorrt") == "int8"
    assert Detector(bundle_copy).precision == "fp16" and "On the CPU, INT8 changes mAP50-95" in caplog.text
    assert cli("verify", bundle_copy).exit_code == 0


def test_tensorrt_graph_that_fails_gate_is_refused_everywhere(cli, demo, bundle_copy, monkeypatch):
    replace_quantization(monkeypatch, bundle_copy, TENSORRT_SCHEME)
    monkeypatch.setattr(accuracy_guard, "_check_accuracy", lambda *arguments: (True, "is accepted."))
    assert cli("calibrate", bundle_copy, demo, "--images", 8, "--force").exit_code == 0
    manifest = Bundle.open(bundle_copy).manifest
    assert manifest.int8.accepted and manifest.int8.cpu.accepted
    assert [get_default_precision(manifest, backend) for backend in ("tensorrt", "openvino")] == ["fp16", "fp16"]
    with pytest.raises(GateError, match="TensorRT's INT8 arithmetic failed the gate"):
        Detector(bundle_copy, precision="int8")


def test_flat_images_are_refused(cli, bundle_copy, tmp_path):
    (tmp_path / "flat").mkdir()
    for level in (100, 114, 128, 140):
        cv2.imwrite(str(tmp_path / f"flat/{level}.png"), np.full((96, 96, 3), level, np.uint8))
    before = (bundle_copy / "manifest.json").read_bytes()
    result = cli("calibrate", bundle_copy, tmp_path / "flat")
    assert result.exit_code == 2 and "are flat" in result.stderr
    assert (bundle_copy / "manifest.json").read_bytes() == before


def test_good_parts_alone_are_refused(cli, demo, bundle_copy):
    result = cli("calibrate", bundle_copy, demo / "good")
    assert result.exit_code == 2 and "finds no defect" in result.stderr


@pytest.mark.parametrize("count", [4, 10])
def test_few_images_all_calibrate_and_leave_int8_unproven(cli, demo, bundle_copy, tmp_path, calibrations, count):
    directory = copy_images(list_images(demo / "images/train")[:count], tmp_path / "few")
    summary = json.loads(cli("calibrate", bundle_copy, directory, "--force", "--json").stdout)
    assert sorted(calibrations[0]) == list_images(directory) and summary["int8"]["coverage"]["images"] == count
    assert summary["default_precision"] == "fp16"


def test_unlabelled_directory_is_stratified_by_fp32_detections(cli, demo, bundle_copy):
    result = cli("calibrate", bundle_copy, demo / "images/train", "--images", 24, "--json")
    record = json.loads(result.stdout)["int8"]
    assert result.exit_code == 0 and record["accepted"] and not record["coverage"]["labelled"]
    assert all(selected >= 4 for selected, _ in record["coverage"]["classes"].values())


def test_validation_images_never_calibrate(demo, demo_bundle):
    training_hashes = Bundle.open(demo_bundle).read_training_hashes()
    is_training_image = {
        split: [
            bool(training_hashes & compute_image_hashes(path, read_image(path, 8)))
            for path in list_images(demo / "images" / split)
        ]
        for split in ("train", "val")
    }
    assert all(is_training_image["train"]) and not any(is_training_image["val"])


def test_int8_past_budget_is_not_default(cli, demo, demo_weights, tmp_path, calibrations):
    result = cli("export", demo_weights, "--data", demo, "--out", tmp_path / "bundle")
    assert result.exit_code == 0
    assert "past the budget" in result.stdout and "Recall clearly falls" in result.stdout
    assert "flawline qat" in result.stdout and "Default: fp16" in result.stdout
    assert Detector(tmp_path / "bundle").precision == "fp16"
    with pytest.raises(GateError, match="past the budget"):
        Detector(tmp_path / "bundle", precision="int8")
    assert cli("verify", tmp_path / "bundle").exit_code == 0


def test_calibration_is_reused_until_inputs_change(cli, demo, demo_weights, bundle_copy, tmp_path, calibrations):
    def export_and_count_calibrations(weights=demo_weights, data=demo, *options):
        cli("export", weights, "--data", data, "--out", bundle_copy, *EXPORT_OPTIONS, *options)
        return len(calibrations)

    assert export_and_count_calibrations() == 0
    assert Detector(bundle_copy).precision == "int8"

    from flawline.model.checkpoint import load_checkpoint

    checkpoint = load_checkpoint(demo_weights)
    next(checkpoint.network.parameters()).data[0, 0, 0, 0] += 0.01
    checkpoint.save(tmp_path / "perturbed.pt")
    assert export_and_count_calibrations(tmp_path / "perturbed.pt") == 1

    data = shutil.copytree(demo, tmp_path / "data")
    assert export_and_count_calibrations(tmp_path / "perturbed.pt", data) == 1
    cv2.imwrite(str(calibrations[0][0]).replace(str(demo), str(data)), read_image(calibrations[0][0], 8) // 2)
    assert export_and_count_calibrations(tmp_path / "perturbed.pt", data) == 2
    assert export_and_count_calibrations(tmp_path / "perturbed.pt", data, "--imgsz", 128) == 3


def test_few_validation_boxes_leave_int8_unproven(cli, demo, bundle_copy, tmp_path):
    data = shutil.copytree(demo, tmp_path / "data")
    for path in list_images(data / "images/val")[4:]:
        path.unlink()
        (data / f"labels/val/{path.stem}.txt").unlink()
    summary = json.loads(cli("calibrate", bundle_copy, data, "--images", 8, "--budget", 50, "--force", "--json").stdout)
    assert summary["default_precision"] == "fp16" and "unproven" in summary["int8"]["reason"]


def test_new_int8_does_not_replace_claimed_precision(cli, demo, bundle_copy):
    assert cli("eval", bundle_copy, demo, "--max-escape", "10%").exit_code == 0
    result = cli("calibrate", bundle_copy, demo, "--images", 16, "--budget", 50, "--force")
    assert "does not cover this INT8" in result.stderr
    detector = Detector(bundle_copy)
    assert detector.precision == "fp16" and detector.claim is not None
