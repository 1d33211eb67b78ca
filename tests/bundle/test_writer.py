"""Writing a bundle: staging, atomic replacement and the write lock."""

import itertools
import os
import signal
import subprocess
import sys
from concurrent import futures

import pytest

from flawline.bundle.bundle import Bundle
from flawline.bundle.writer import open_for_update, stage_copy
from flawline.core.errors import FlawlineError
from tests.bundle.writers import edit_manifest, list_staging_paths, write_bundle

PAUSED_WRITER = """
import sys
from flawline.bundle.writer import open_for_update, stage_copy
with open_for_update(sys.argv[1]) as bundle, stage_copy(bundle) as writer:
    print("staged", flush=True)
    sys.stdin.read()
    writer.add_file("first", "")
    writer.save_manifest()
"""


def start_paused_writer(directory):
    """Return a process that holds the lock and a staging directory until its stdin is closed."""
    command = [sys.executable, "-c", PAUSED_WRITER, directory]
    process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
    assert process.stdout.readline() == b"staged\n"
    return process


def add_file(directory, name):
    with open_for_update(directory) as bundle, stage_copy(bundle) as writer:
        writer.add_file(name, name)
        writer.save_manifest()


def test_replacement_keeps_user_files_and_removes_previous_files(tmp_path):
    directory = write_bundle(tmp_path / "bundle", extra_file="triton/flawline/1/model.onnx")
    (directory / "notes.txt").write_text("line 3")
    write_bundle(directory, b"newer")
    assert Bundle.open(directory).read_file("fp32.onnx") == b"newer"
    assert {path.name for path in directory.iterdir()} == {"fp32.onnx", "fp16.onnx", "manifest.json", "notes.txt"}
    assert not list_staging_paths(directory)


def test_bundle_with_edited_manifest_can_be_replaced(tmp_path):
    directory = write_bundle(tmp_path / "bundle")
    edit_manifest(directory, verified=True)
    assert Bundle.open(write_bundle(directory, b"newer")).read_file("fp32.onnx") == b"newer"


def test_exception_keeps_previous_bundle(tmp_path):
    directory = write_bundle(tmp_path / "bundle")
    with pytest.raises(KeyboardInterrupt), stage_copy(Bundle.open(directory)) as writer:
        writer.add_file("fp32.onnx", b"partial")
        raise KeyboardInterrupt
    assert Bundle.open(directory).read_file("fp32.onnx") == b"graph"
    assert not list_staging_paths(directory)


def test_directory_that_is_not_bundle_is_not_replaced(tmp_path):
    (tmp_path / "images").mkdir()
    (tmp_path / "images/part.png").write_bytes(b"image")
    with pytest.raises(FlawlineError, match="not replaced"):
        write_bundle(tmp_path / "images")
    assert [path.name for path in (tmp_path / "images").iterdir()] == ["part.png"]


def test_open_for_update_creates_nothing_for_missing_bundle(tmp_path):
    with pytest.raises(FlawlineError, match="does not exist"):
        add_file(tmp_path / "missing", "first")
    assert not list(tmp_path.iterdir())


def test_bundle_opens_after_every_system_call_of_replacement(tmp_path):
    """So a kill at any moment, including the swap and the cleanup, leaves the previous bundle or the new one."""
    bundle, bundle_ids = Bundle.open(write_bundle(tmp_path / "bundle")), []

    def record_bundle_id(frame, event, function):
        if event == "c_return" and getattr(function, "__module__", None) == os.name:
            bundle_ids.append(Bundle.open(bundle.directory).id)

    sys.setprofile(record_bundle_id)
    try:
        with stage_copy(bundle) as writer:
            writer.add_file("fp32.onnx", b"newer")
            writer.save_manifest()
    finally:
        sys.setprofile(None)
    assert [bundle_id for bundle_id, _ in itertools.groupby(bundle_ids)] == [bundle.id, writer.id]


def test_second_writer_waits_and_keeps_first_writers_change(tmp_path):
    directory = write_bundle(tmp_path / "bundle")
    (tmp_path / "current").symlink_to(directory)
    with futures.ThreadPoolExecutor() as pool, start_paused_writer(directory):
        second_writer = pool.submit(add_file, tmp_path / "current", "second")
        with pytest.raises(futures.TimeoutError):
            second_writer.result(timeout=0.2)
    second_writer.result()
    assert {"first", "second"} <= Bundle.open(directory).manifest.files.keys()


def test_concurrent_threads_lose_no_change(tmp_path):
    directory, names = write_bundle(tmp_path / "bundle"), set("abcd")
    with futures.ThreadPoolExecutor(4) as pool:
        list(pool.map(add_file, itertools.repeat(directory), names))
    assert names <= Bundle.open(directory).manifest.files.keys()


def test_stage_copy_refuses_bundle_changed_since_open(tmp_path):
    stale = Bundle.open(write_bundle(tmp_path / "bundle"))
    add_file(stale.directory, "first")
    with pytest.raises(FlawlineError, match="changed by another command"), stage_copy(stale):
        pass
    assert "first" in Bundle.open(stale.directory).manifest.files


def test_next_writer_removes_staging_directory_of_killed_writer(tmp_path):
    directory = write_bundle(tmp_path / "line[3]")
    with start_paused_writer(directory) as process:
        process.send_signal(signal.SIGKILL)
    assert len(list_staging_paths(directory)) == 1
    add_file(directory, "second")
    assert not list_staging_paths(directory) and "first" not in Bundle.open(directory).manifest.files


def test_replacement_without_renameat2_recovers_from_kill_between_renames(tmp_path, monkeypatch):
    monkeypatch.setattr("ctypes.CDLL", lambda name: None)
    directory = write_bundle(tmp_path / "bundle")
    add_file(directory, "first")
    directory.rename(tmp_path / ".bundle.flawline-swap.part")
    add_file(directory, "second")
    assert {"first", "second"} <= Bundle.open(directory).manifest.files.keys() and not list_staging_paths(directory)


def test_writer_keeps_users_hidden_backup(tmp_path):
    backup = write_bundle(tmp_path / ".bundle.backup", b"older")
    add_file(write_bundle(tmp_path / "bundle"), "first")
    assert Bundle.open(backup).read_file("fp32.onnx") == b"older"


def test_writer_refuses_bundle_that_contains_current_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(write_bundle(tmp_path / "bundle", extra_file="golden/000.png") / "golden")
    with pytest.raises(FlawlineError, match="current directory"):
        add_file("..", "first")


def test_writer_names_parent_directory_that_is_not_writable(tmp_path, monkeypatch):
    directory = write_bundle(tmp_path / "bundle")
    monkeypatch.setattr(os, "access", lambda path, mode: path != tmp_path)  # chmod does not restrict root
    with pytest.raises(FlawlineError, match=r"parent directory .* is not writable"):
        add_file(directory, "first")
