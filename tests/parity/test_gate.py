import json
import shutil

import numpy as np
import pytest

from flawline import Detector, GateError, InspectionError
from flawline.bundle.bundle import Bundle
from flawline.core.postprocess import Selector
from flawline.parity.detection_diff import find_changes
from flawline.parity.probe_anchors import infer_anchor_strides, select_probe_anchors
from flawline.runtime.backends.openvino import OpenVINOBackend
from tests.bundle.writers import write_format_1_manifest
from tests.parity import fault_injection as faults
from tests.parity.fault_injection import inject_fault

ANY_PRECISION = {
    "swapped channels": (faults.swap_channels, "given another class"),
    "wrong stride": (faults.double_stride(8), "boxes are shifted"),
    "wrong stride on a level without detections": (faults.double_stride(16), "box sides are off"),
    "2 px shift": (faults.shift_boxes(2), "boxes are shifted by +"),
    "swapped classes": (faults.reorder_classes([1, 0, 2, 3]), "given another class"),
    "zeroed class": (faults.scale_scores([1, 1, 0, 1]), "scores are 0.000 times"),
    "shuffled layer": (faults.shuffle_weights("backbone.p3.down"), "scores"),
    "shuffled layer on a level without detections": (faults.shuffle_weights("head.p4.box.0"), "box sides are off"),
    "zeros": (faults.scale_scores([0] * 4), "all-zero scores"),
    "negative": (faults.scale_scores([-1] * 4), "outside 0 to 1"),
    "NaN": (faults.scale_scores([np.nan] * 4), "NaN scores"),
}
CASES = {
    f"{name}, {precision}": (precision, *case)
    for name, case in ANY_PRECISION.items()
    for precision in ("fp32", "fp16", "int8")
}
CASES["large scales"] = ("int8", faults.multiply_activation_scales(20), "scores")
CASES["small scales"] = ("int8", faults.multiply_activation_scales(1 / 20), "scores")


@pytest.mark.parametrize(("precision", "fault", "expected_message"), CASES.values(), ids=CASES)
def test_injected_fault_fails_gate_with_cause_and_remedy(cli, bundle_copy, precision, fault, expected_message):
    inject_fault(bundle_copy, precision, fault)
    result = cli("verify", bundle_copy, "--precision", precision)
    assert result.exit_code == 1
    assert expected_message in result.stdout
    assert {"fp32": "Export the bundle again", "fp16": "--precision fp32", "int8": "flawline qat"}[
        precision
    ] in result.stdout


def test_only_zeroed_class_is_reported(cli, bundle_copy):
    inject_fault(bundle_copy, "int8", faults.scale_scores([1, 1, 0, 1]))
    document = json.loads(cli("verify", bundle_copy, "--json").stdout)
    assert [result["status"] for result in document["gate"]] == ["pass", "pass", "fail"]
    failed_scopes = {fault.split(":")[0] for fault in document["gate"][2]["faults"]}
    classes = Bundle.open(bundle_copy).manifest.classes
    assert failed_scopes.intersection(classes) == {classes[2]}


def test_failed_precision_is_skipped_and_refused_unless_forced(bundle_copy, caplog):
    assert Detector(bundle_copy).precision == "int8"
    inject_fault(bundle_copy, "int8", faults.shift_boxes(2))
    assert Detector(bundle_copy).precision == "fp16"
    assert "Using fp16 instead of int8" in caplog.text
    with pytest.raises(GateError, match="shifted"):
        Detector(bundle_copy, precision="int8")
    assert Detector(bundle_copy, precision="int8", force=True).precision == "int8"


def test_detector_raises_when_every_precision_fails(bundle_copy):
    for precision in ("fp32", "fp16", "int8"):
        inject_fault(bundle_copy, precision, faults.swap_channels)
    with pytest.raises(GateError):
        Detector(bundle_copy)


@pytest.mark.parametrize(
    ("edit", "expected_message"),
    [
        (lambda manifest: manifest["classes"].reverse(), "the manifest has classes"),
        (lambda manifest: manifest["input"].update(size_hw=[128, 128]), "the manifest has input"),
        (lambda manifest: manifest["thresholds"].update(conf=[0.9999] * 4), "nothing to compare"),
    ],
)
def test_manifest_inconsistent_with_golden_outputs_fails_gate(cli, bundle_copy, edit, expected_message):
    Detector(bundle_copy)  # caches a gate result, which the edit must invalidate
    write_format_1_manifest(bundle_copy)  # it has no manifest hash, so only the gate detects the edit
    manifest = json.loads((bundle_copy / "manifest.json").read_text())
    edit(manifest)
    (bundle_copy / "manifest.json").write_text(json.dumps(manifest))
    with pytest.raises(GateError, match=expected_message):
        Detector(bundle_copy)
    assert cli("verify", bundle_copy).exit_code == 1


def test_transient_error_is_not_cached_as_gate_failure(demo_bundle, monkeypatch):
    def raise_out_of_memory(self):
        raise InspectionError("Out of memory.")

    with monkeypatch.context() as patch, pytest.raises(GateError, match="memory"):
        patch.setattr(OpenVINOBackend, "run", raise_out_of_memory)
        Detector(demo_bundle, backend="openvino")
    assert Detector(demo_bundle, backend="openvino").precision == "int8"


def test_parity_and_accuracy_are_reported_separately(cli, demo, demo_bundle, tmp_path):
    arguments = ("verify", demo_bundle, "--precision", "fp32", "--json", "--data")
    document = json.loads(cli(*arguments, demo).stdout)
    assert (document["passed"], document["accuracy"]) == (True, "not gated") and document["recall"][0]["recall"] > 0.9
    assert cli(*arguments, demo, "--min-recall", "80%").exit_code == 0

    relabelled = shutil.copytree(demo, tmp_path / "relabelled")
    for labels in (relabelled / "labels/val").iterdir():
        labels.write_text(labels.read_text() + "0 0.02 0.02 0.03 0.03\n")  # a defect that the model cannot see
    result = cli(*arguments, relabelled, "--min-recall", 0.8)
    document = json.loads(result.stdout)
    assert (result.exit_code, document["parity"], document["accuracy"]) == (1, "pass", "fail")


def list_changes(reference, actual, boxes=((0, 0, 20, 20), (5, 0, 25, 20))):
    boxes = np.array(boxes, np.float32)
    changes = find_changes(
        0, (boxes, np.array(reference)), (boxes, np.array(actual)), Selector(0.25, iou=0.3), margin=0.05
    )
    return [(change.kind, change.excused) for change in changes]


def test_threshold_crossing_is_tolerated_only_within_margin():
    assert list_changes([[0.26], [0]], [[0.24], [0]]) == [("lost", True)]
    assert list_changes([[0.24], [0]], [[0.26], [0]]) == [("gained", True)]
    assert list_changes([[0.90], [0]], [[0.24], [0]]) == [("lost", False)]
    assert list_changes([[0.01], [0]], [[0.90], [0]]) == [("gained", False)]


def test_nms_and_class_ties_are_tolerated():
    distant_boxes = [(0, 0, 20, 20), (9, 0, 29, 20)]
    assert list_changes([[0.81], [0.8]], [[0.8], [0.81]]) == []
    assert list_changes([[0.81], [0.8]], [[0.8], [0.81]], distant_boxes) == [("lost", True), ("gained", True)]
    assert list_changes([[0.6, 0.59], [0, 0]], [[0.59, 0.6], [0, 0]]) == [("class changed", True)]
    assert list_changes([[0.9, 0.1], [0, 0]], [[0.1, 0.9], [0, 0]]) == [("class changed", False)]


@pytest.mark.parametrize("strides", [(8, 16, 32), (4, 8, 16), (16,), (8, 16, 32, 64)])
def test_probes_cover_every_level(strides):
    cell_counts = [(384 // stride) * (640 // stride) for stride in strides]
    anchor_strides = infer_anchor_strides((384, 640), sum(cell_counts))
    assert np.unique(anchor_strides, return_counts=True)[1].tolist() == cell_counts
    assert set(anchor_strides[select_probe_anchors(sum(cell_counts))]) == set(strides)
