"""Exporting over an existing bundle."""

import errno
import math
import os

import msgspec
import pytest

from flawline import Detector
from flawline.bundle.bundle import Bundle
from flawline.bundle.metrics_schema import Claim
from flawline.core.errors import GateError
from flawline.core.postprocess import Thresholds
from flawline.export.replacement import PreviousBundle
from flawline.model.checkpoint import load_checkpoint
from tests.bundle.writers import edit_manifest, list_staging_paths
from tests.fakes.tiny_bundle import open_writer


def add_claim(directory, conf):
    writer, thresholds = open_writer(directory), Thresholds(conf, 0.7, [])
    keys = {name: writer.manifest.compute_settings_key(name, thresholds) for name in writer.manifest.precisions}
    writer.update_manifest(thresholds=thresholds, claim=Claim(max_escape=0.1, bound=0.09, parts=30, keys=keys))
    writer.save_manifest()


@pytest.mark.parametrize("damage", [None, "file", "manifest"])
def test_unverified_export_keeps_verified_bundle(cli, run_export, demo_weights, bundle_copy, damage):
    if damage == "file":
        (bundle_copy / "golden/000.png").unlink()
    elif damage == "manifest":
        edit_manifest(bundle_copy, batch=2)
    manifest_content = (bundle_copy / "manifest.json").read_bytes()
    assert cli("export", demo_weights, "--out", bundle_copy).exit_code == 2
    if damage != "manifest":
        result = run_export(bundle_copy, "--conf", 0.9999)
        assert result.exit_code == 1 and "is unchanged" in result.stderr
    assert (bundle_copy / "manifest.json").read_bytes() == manifest_content and not list_staging_paths(bundle_copy)


def test_force_replaces_verified_bundle(cli, demo_weights, bundle_copy):
    assert cli("export", demo_weights, "--out", bundle_copy, "--force").exit_code == 0
    assert not Bundle.open(bundle_copy).manifest.verified


def test_much_less_accurate_model_is_refused_on_same_data(demo_bundle):
    previous, replace = PreviousBundle.load(demo_bundle), msgspec.structs.replace
    manifest = previous.bundle.manifest
    metrics = manifest.accuracy["fp32"]
    previous.validate_replacement(replace(manifest, accuracy={"fp32": replace(metrics, map50=metrics.map50 - 0.05)}))
    metrics = replace(metrics, map50=metrics.map50 - 0.2)
    with pytest.raises(GateError, match="mAP50"):
        previous.validate_replacement(replace(manifest, accuracy={"fp32": metrics}))
    other_classes = [replace(row, boxes=row.boxes + 1) for row in metrics.classes]
    previous.validate_replacement(replace(manifest, accuracy={"fp32": replace(metrics, classes=other_classes)}))


def test_reexport_keeps_claim_of_same_model_and_lower_thresholds_of_another(
    run_export, demo_weights, bundle_copy, tmp_path
):
    add_claim(bundle_copy, [0.1, 0.1, 0.4, 0.4])
    assert run_export(bundle_copy).exit_code == 0
    assert Bundle.open(bundle_copy).manifest.thresholds.conf == [0.1, 0.1, 0.4, 0.4]
    assert Detector(bundle_copy).claim.bound == 0.09

    checkpoint = load_checkpoint(demo_weights)
    next(checkpoint.network.parameters()).data[0, 0, 0, 0] += 0.01
    checkpoint.save(tmp_path / "retrained.pt")
    result = run_export(bundle_copy, weights=tmp_path / "retrained.pt")
    manifest = Bundle.open(bundle_copy).manifest
    assert "claim does not cover" in result.stderr and manifest.claim is None
    assert manifest.thresholds.conf == [0.1, 0.1, 0.25, 0.25]


def test_reexport_keeps_better_int8(cli, small_demo, demo_weights, bundle_copy, monkeypatch):
    previous = Bundle.open(bundle_copy)

    def add_rejected_int8(writer, *_):
        for name, _ in previous.manifest.get_file_hashes("int8"):
            writer.add_file(name, writer.read_file("fp32.onnx"))
        writer.update_manifest(int8=msgspec.structs.replace(previous.manifest.int8, accepted=False))

    monkeypatch.setattr("flawline.export.pipeline.run_ptq", add_rejected_int8)
    assert cli("export", demo_weights, "--data", small_demo, "--out", bundle_copy).exit_code == 0
    actual = Bundle.open(bundle_copy)
    assert (actual.id, actual.manifest.int8) == (previous.id, previous.manifest.int8)


def test_int8_over_new_budget_is_not_restored(bundle_copy):
    previous, writer = PreviousBundle.load(bundle_copy), open_writer(bundle_copy)
    record = writer.manifest.int8
    budget = record.comparison.loss.value - 0.001
    writer.update_manifest(int8=msgspec.structs.replace(record, accepted=False, budget=budget))
    assert not previous.copy_better_int8(writer) and not writer.manifest.int8.accepted


@pytest.mark.parametrize("is_conclusive", [True, False])
def test_int8_is_not_restored_after_other_validation_data_rejects_new_one(bundle_copy, is_conclusive):
    previous, writer, replace = PreviousBundle.load(bundle_copy), open_writer(bundle_copy), msgspec.structs.replace
    record = writer.manifest.int8
    comparison = replace(record.comparison, images=record.comparison.images + 100)
    writer.update_manifest(int8=replace(record, accepted=False, is_conclusive=is_conclusive, comparison=comparison))
    assert previous.copy_better_int8(writer) == writer.manifest.int8.accepted == (not is_conclusive)


def test_previous_bundle_opens_at_every_write_and_survives_full_disk(run_export, bundle_copy, monkeypatch):
    """The state at each write is what a kill at that moment would leave."""
    previous_id, bundle_ids = Bundle.open(bundle_copy).id, []

    def record_bundle_id(file_descriptor):
        bundle_ids.append(Bundle.open(bundle_copy).id)
        if len(bundle_ids) >= max_write_count:
            raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(os, "fsync", record_bundle_id)
    for max_write_count, exit_code in [(3, 2), (math.inf, 0)]:  # noqa: B007
        bundle_ids.clear()
        assert run_export(bundle_copy).exit_code == exit_code
        assert set(bundle_ids) == {previous_id} and (Bundle.open(bundle_copy).id == previous_id) == bool(exit_code)
        assert not list_staging_paths(bundle_copy)
