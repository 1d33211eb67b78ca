import hashlib
import json
import logging
import shutil
from collections import Counter
from datetime import datetime, timedelta, timezone

import cv2
import numpy as np
import pytest
import yaml

import flawline
from flawline import Detector, FlawlineError, GateError
from flawline.bundle.bundle import Bundle
from flawline.core.image_io import list_images
from flawline.core.input_spec import InputSpec
from flawline.evaluation import evaluator
from flawline.export.pipeline import export_model
from flawline.model.architecture import Architecture
from flawline.model.checkpoint import Checkpoint, load_checkpoint
from flawline.model.network import Network


def test_bundle_is_complete_and_detects_defects(demo_bundle, demo):
    manifest = Bundle.open(demo_bundle).manifest
    graphs = {f"{name}.onnx" for name in ("fp32", "fp16", "int8", "int8-fp16", "int8-cpu")}
    assert {path.name for path in demo_bundle.iterdir()} >= {*graphs, "manifest.json", "golden", "report.html"}
    assert manifest.verified and {result.status for result in manifest.gate} == {"pass"}
    assert {result.precision for result in manifest.gate} == {"fp32", "fp16", "int8"}
    assert all(parity.detections >= 5 for parity in manifest.gate[0].classes)
    assert {"fp32", "int8"} <= {name for name, metrics in manifest.accuracy.items() if metrics.recall > 0.95}
    assert manifest.accuracy["int8"].false_reject.parts > len(list_images(demo / "good"))


def test_export_model_accepts_strings_and_unlabelled_images(small_demo, demo_weights, tmp_path):
    log_level, rules = logging.getLogger("flawline").level, tmp_path / "rules.yaml"
    rules.write_text("classes: {pit: {conf: 0.1}}")
    images = str(small_demo / "images/val")
    summary = export_model(
        str(demo_weights), str(tmp_path / "bundle"), data=images, int8=False, conf="30%", rules=rules
    )
    assert summary.passed and summary.id == Detector(summary).bundle_id and len(repr(summary)) < 300
    assert logging.getLogger("flawline").level == log_level
    manifest = Bundle.open(summary).manifest
    assert manifest.thresholds.conf == [0.3, 0.1, 0.3, 0.3]
    assert manifest.thresholds.iou == load_checkpoint(demo_weights).nms_iou == 0.5
    provenance = manifest.provenance
    assert (provenance.checkpoint, provenance.flawline_version) == (demo_weights.name, flawline.__version__)
    assert provenance.checkpoint_sha256 == hashlib.sha256(demo_weights.read_bytes()).hexdigest()
    assert datetime.now(timezone.utc) - datetime.fromisoformat(provenance.exported_at) < timedelta(hours=1)


@pytest.mark.parametrize(
    "keyword",
    [
        {"conf": 25},
        {"iou": 0},
        {"imgsz": "big"},
        {"batch": 0},
        {"images": 1.5},
        {"budget": float("nan")},
        {"server": "tritton"},
        {"int8": "no"},
        {"tile": "yes"},
        {"no_defect": "scrach"},
        {"data": "nowhere"},
    ],
    ids=str,
)
def test_export_model_refuses_invalid_keyword_before_writing(demo_weights, tmp_path, keyword):
    with pytest.raises(FlawlineError, match=str(*keyword.values())) as error:
        export_model(demo_weights, tmp_path / "bundle", **keyword)
    assert error.value.exit_code == 2 and not list(tmp_path.iterdir())


def test_export_without_data_is_refused_by_detector_unless_forced(cli, demo_weights, tmp_path):
    result = cli("export", demo_weights, "--out", tmp_path / "bundle")
    assert result.exit_code == 0 and "UNVERIFIED" in result.stdout and "any directory of images" in result.stderr
    with pytest.raises(GateError, match="unverified"):
        Detector(tmp_path / "bundle")
    Detector(tmp_path / "bundle", force=True).close()
    assert cli("verify", tmp_path / "bundle").exit_code == 1


def test_model_without_detections_fails_export(run_export, demo_bundle, tmp_path):
    classes = Bundle.open(demo_bundle).manifest.classes
    network = Network(Architecture(len(classes), width=0.0625, levels=(3, 4)))
    Checkpoint(network, classes, InputSpec((96, 96), 114, 8)).save(tmp_path / "untrained.pt")
    result = run_export(tmp_path / "bundle", "--json", weights=tmp_path / "untrained.pt")
    summary = json.loads(result.stdout)
    assert result.exit_code == 1 and not summary["verified"] and not summary["passed"]
    with pytest.raises(GateError, match="unverified"):
        Detector(tmp_path / "bundle")


def test_detections_of_no_defect_classes_do_not_verify(demo_weights, demo, detector, tmp_path):
    (tmp_path / "images").mkdir()
    paths = list_images(demo / "images/val")
    for path, result in zip(paths, detector(paths)):
        if len(result) and 0 not in result.class_ids:
            shutil.copy(path, tmp_path / "images")
    with pytest.raises(GateError, match="no defect") as error:
        export_model(demo_weights, tmp_path / "bundle", data=tmp_path / "images", no_defect=detector.classes[1:])
    assert not error.value.result.verified
    assert sum(parity.detections for parity in error.value.result.gate[0].classes) > 0


def test_no_defect_class_does_not_fail_part(run_export, demo, demo_bundle, tmp_path):
    _, *other_classes = Bundle.open(demo_bundle).manifest.classes
    assert run_export(tmp_path / "bundle", *(f"--no-defect={name}" for name in other_classes)).exit_code == 0
    results = Detector(tmp_path / "bundle")(list_images(demo / "images/val"))
    verdicts = {(0 not in result.class_ids, result.verdict) for result in results if len(result)}
    assert verdicts == {(True, "pass"), (False, "fail")}


def test_images_deeper_than_model_are_bad_input(cli, bundle_copy, demo, tmp_path):
    classes, data = Bundle.open(bundle_copy).manifest.classes, tmp_path / "16-bit"
    for split, path in zip(("train", "val"), list_images(demo / "images/val")):
        for kind in ("images", "labels"):
            (data / kind / split).mkdir(parents=True)
        cv2.imwrite(str(data / f"images/{split}/part.png"), cv2.imread(str(path)).astype(np.uint16) * 16)
        (data / f"labels/{split}/part.txt").write_text("0 0.5 0.5 0.2 0.2")
    (data / "data.yaml").write_text(json.dumps({"train": "images/train", "val": "images/val", "names": classes}))
    unlabelled = shutil.copytree(data / "images/val", tmp_path / "unlabelled")
    for command, *arguments in [("verify", "--data", data), ("calibrate", data), ("calibrate", unlabelled)]:
        result = cli(command, bundle_copy, *arguments)
        assert result.exit_code == 2 and "part.png holds uint16" in result.stderr


def test_export_runs_each_model_once_per_validation_image(demo_weights, small_demo, tmp_path, monkeypatch):
    run_counts, inspect_images = Counter(), evaluator.inspect_images

    def count_runs(bundle, backend, precision, min_score, paths, description):
        run_counts.update((backend.name, precision, path) for path in paths)
        return inspect_images(bundle, backend, precision, min_score, paths, description)

    monkeypatch.setattr(evaluator, "inspect_images", count_runs)
    summary = export_model(demo_weights, tmp_path / "bundle", data=small_demo, images=4, budget=100)
    assert set(run_counts.values()) == {1} and summary.accuracy["fp32"].images == 12 == summary.int8.comparison.images
    assert summary.accuracy["fp32"].map50_95 == pytest.approx(summary.int8.comparison.map50_95[0])


def test_export_stores_frame_options_from_test_only_dataset(cli, demo_weights, small_demo, tmp_path):
    data = shutil.copytree(small_demo, tmp_path / "data", ignore=shutil.ignore_patterns("train"))
    names = yaml.safe_load((data / "data.yaml").read_text())["names"]
    (data / "data.yaml").write_text(json.dumps({"test": "images/val", "names": names}))
    options = "--stretch", "--frame-size", "160x90"
    result = cli("export", demo_weights, "--data", data, "--out", tmp_path / "bundle", *options)
    assert result.exit_code == 0 and "no train split" in result.stderr, result.stderr
    framing = Bundle.open(tmp_path / "bundle").manifest.input.framing
    assert (framing.stretch, framing.frame_hw) == (True, (90, 160))
