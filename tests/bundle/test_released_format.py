"""The checkpoint and the bundle that flawline 0.1.0 wrote in format 1."""

import json
import shutil

import numpy as np
import pytest

from flawline import Detector
from flawline.bundle.bundle import Bundle
from flawline.bundle.writer import stage_copy
from flawline.core.image_io import read_image
from flawline.core.postprocess import Selector


@pytest.fixture(scope="module")
def released(shared):
    return shared / "released/format-1"


@pytest.fixture(scope="module")
def expected(released):
    return json.loads((released / "expected.json").read_text())


def assert_boxes_equal(actual, expected):
    np.testing.assert_allclose(sorted(actual.tolist()), sorted(expected), atol=0.01)


@pytest.mark.parametrize("migrate", [False, True])
def test_bundle_keeps_id_claim_and_detections(released, expected, tmp_path, migrate):
    directory = shutil.copytree(released / "bundle", tmp_path / "bundle", copy_function=shutil.copyfile)
    for path in (directory, directory / "golden"):
        path.chmod(0o755)
    stored_claim = json.loads((directory / "manifest.json").read_text())["claim"]
    if migrate:
        with stage_copy(Bundle.open(directory)) as writer:
            writer.save_manifest()
    manifest = Bundle.open(directory).manifest
    assert all(manifest.claim_applies(precision, manifest.thresholds) for precision in ("fp32", "fp16", "int8"))
    with Detector(directory, precision=expected["precision"]) as detector:
        assert detector.bundle_id == expected["bundle_id"]
        assert {key: getattr(detector.claim, key) for key in stored_claim} == stored_claim
    with Detector(directory, precision=expected["precision"], conf=expected["conf"]) as detector:
        for name, boxes in expected["boxes"].items():
            assert_boxes_equal(detector(released / "images" / name).boxes, boxes)


@pytest.mark.workstation
def test_checkpoint_keeps_detections(released, expected):
    pytest.importorskip("torch")
    from flawline.model.checkpoint import load_checkpoint

    checkpoint, manifest = load_checkpoint(released / "best.pt"), Bundle.open(released / "bundle").manifest
    assert (checkpoint.classes, checkpoint.spec) == (manifest.classes, manifest.input)
    for name, expected_boxes in expected["boxes"].items():
        image = read_image(released / "images" / name, 8)
        boxes, scores = checkpoint.network.predict_raw(image[None])
        actual_boxes = Selector(expected["conf"])(boxes[0], scores[0]).boxes.clip(0, len(image))
        assert_boxes_equal(actual_boxes, expected_boxes)
