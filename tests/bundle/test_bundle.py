"""Opening a bundle: file hashes, the manifest hash and format versions."""

import json

import pytest

from flawline.bundle.bundle import Bundle
from flawline.bundle.writer import stage_copy
from flawline.core.errors import FlawlineError
from tests.bundle.writers import edit_manifest, write_bundle, write_format_1_manifest
from tests.fakes.tiny_bundle import open_writer


@pytest.mark.parametrize(
    ("name", "content", "expected_message"),
    [
        ("fp32.onnx", b"gra", "fp32.onnx does not match its hash"),
        ("fp32.onnx", None, "fp32.onnx is missing"),
        ("manifest.json", b"{", "damaged"),
        ("manifest.json", b"[]", "damaged"),
        ("manifest.json", b"\xff\x00\x01", "damaged"),
        ("manifest.json", b'{"format_version": 99}', "format version 99"),
        ("manifest.json", None, "not a flawline bundle"),
    ],
)
def test_open_refuses_truncated_or_missing_file(tmp_path, name, content, expected_message):
    path = write_bundle(tmp_path / "bundle") / name
    path.unlink() if content is None else path.write_bytes(content)
    with pytest.raises(FlawlineError, match=expected_message):
        Bundle.open(tmp_path / "bundle")


@pytest.mark.parametrize(
    ("changes", "expected_message"),
    [
        ({"classes": ["a", "b"]}, "one threshold for each class"),
        ({"files": {}}, "fp32.onnx"),
        ({"files": {"../fp32.onnx": "0", "fp32.onnx": "0"}}, "outside the bundle"),
    ],
)
def test_open_validates_format_1_manifest(tmp_path, changes, expected_message):
    directory = write_format_1_manifest(write_bundle(tmp_path / "bundle"))
    edit_manifest(directory, **changes)
    with pytest.raises(FlawlineError, match=expected_message):
        Bundle.open(directory)


@pytest.mark.parametrize(
    "changes",
    [
        {"thresholds": {"conf": [0.9], "iou": 0.7, "benign": []}},
        {"verified": True},
        {"capture": {"two_tone": False, "floors": [0] * 5}},
        {"claim": {"max_escape": 0.01, "bound": 0.01, "parts": 300, "keys": {}}},
    ],
    ids=lambda changes: next(iter(changes)),
)
@pytest.mark.parametrize("deleted_keys", [(), ("manifest_sha256",)])
@pytest.mark.parametrize("format_version", [1, 2])
def test_open_refuses_edited_manifest(tmp_path, changes, deleted_keys, format_version):
    directory = write_bundle(tmp_path / "bundle")
    edit_manifest(directory, deleted_keys, format_version=format_version, **changes)
    with pytest.raises(FlawlineError, match="edited manually") as error:
        Bundle.open(directory)
    assert "flawline eval" in error.value.remedy and "flawline export" in error.value.remedy


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_open_accepts_reformatted_manifest(tmp_path, encoding):
    writer = open_writer(write_bundle(tmp_path / "bundle"))
    writer.update_manifest(classes=["Lötbrücke 划痕"])
    writer.save_manifest()
    path = writer.directory / "manifest.json"
    text = json.dumps(json.loads(path.read_bytes()), sort_keys=True, indent="\t").replace("\n", "\r\n")
    path.write_bytes(text.encode(encoding))
    assert Bundle.open(writer.directory).manifest == writer.manifest


def test_read_file_refuses_file_replaced_after_open(tmp_path):
    bundle = Bundle.open(write_bundle(tmp_path / "bundle"))
    assert bundle.read_file("fp32.onnx") == b"graph"
    write_bundle(bundle.directory, b"newer")
    with pytest.raises(FlawlineError, match="changed after the bundle was opened"):
        bundle.read_file("fp32.onnx")


def test_rewrite_migrates_format_1_and_enables_manifest_hash(tmp_path):
    bundle = Bundle.open(write_format_1_manifest(write_bundle(tmp_path / "bundle")))
    with stage_copy(bundle) as writer:
        writer.save_manifest()
    migrated = Bundle.open(bundle.directory)
    assert (bundle.manifest.format_version, migrated.manifest.format_version, migrated.id) == (1, 2, bundle.id)
    edit_manifest(bundle.directory, ["manifest_sha256"], format_version=1)
    with pytest.raises(FlawlineError, match="edited manually"):
        Bundle.open(bundle.directory)


def test_open_bundle_reads_its_own_files_after_symlink_is_switched(tmp_path):
    link = tmp_path / "current"
    link.symlink_to(write_bundle(tmp_path / "v1"))
    bundle = Bundle.open(link)
    link.unlink()
    link.symlink_to(write_bundle(tmp_path / "v2", b"newer"))
    assert bundle.read_file("fp32.onnx") == b"graph"
    (tmp_path / "v1/fp32.onnx").unlink()
    with pytest.raises(FlawlineError, match="changed after the bundle was opened"):
        bundle.read_file("fp32.onnx")
