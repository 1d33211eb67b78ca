import sys
from pathlib import Path

from flawline.runtime.child_process import run_in_child_process


def get_module_path(task: str) -> str:
    return __import__(task).__file__


def test_file_in_working_directory_does_not_shadow_module(monkeypatch, tmp_path):
    (tmp_path / "msgspec.py").write_text("raise SystemExit('shadowed')")
    monkeypatch.setattr(sys, "path", [str(Path(entry).resolve()) for entry in sys.path])
    monkeypatch.chdir(tmp_path)
    assert run_in_child_process(get_module_path, "msgspec") == get_module_path("msgspec")
