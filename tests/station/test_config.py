import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from flawline import FlawlineError
from flawline.station.config import read_station_config

DOCS = Path(__file__).parents[2] / "docs"
MINIMAL = "bundle: b\ncameras: {top: parts}\n"


def test_config_has_safe_defaults_and_paths_relative_to_file(tmp_path):
    (tmp_path / "s.yaml").write_text(MINIMAL + "metrics: {port: 9101}\nmodbus: {}\noutput_directory: out")
    config = read_station_config(tmp_path / "s.yaml")
    assert (config.strict, config.metrics.address, config.modbus.address) == (True, "127.0.0.1", "127.0.0.1")
    assert (config.bundle, config.output_directory) == (str(tmp_path / "b"), str(tmp_path / "out"))


@pytest.mark.parametrize(
    "text, expected_message",
    [
        (MINIMAL + "modbsu: {}", "Did you mean 'modbus'"),
        (MINIMAL + "modbus: {address: 192.0.2.1}", "allowed_clients"),
        (MINIMAL + "modbus: {allowed_clients: [plc]}", "cannot be 'plc'"),
        (MINIMAL + "metrics: {port: 70000}", "metrics.port cannot be"),
        (MINIMAL + "timeout_ms: nan", "timeout_ms cannot be"),
        (MINIMAL + "strict: maybe", "strict"),
        (MINIMAL + "output_directory: parts/out", "inside the directory of camera top"),
        ("cameras: {top: parts}", "bundle"),
        ("bundle: b\ncameras: {}", "number of cameras"),
        ("bundle: b\ncameras: {../top: parts}", "camera name"),
        ("bundle: b\ncameras: {top: {source: parts, frame_size: big}}", "frame_size"),
        ("bundle: b\ncameras: {top: {source: parts, order: rgb}}", "only to a module:function"),
        ("bundle: b\ncameras: {top: 'no_such_sdk:open'}", "cannot be imported"),
        ("bundle: b\ncameras: {top: missing}", "does not exist"),
    ],
)
def test_serve_rejects_invalid_config(cli, tmp_path, text, expected_message):
    (tmp_path / "parts").mkdir()
    (tmp_path / "s.yaml").write_text(text)
    result = cli("serve", tmp_path / "s.yaml")
    assert result.exit_code == 2 and expected_message in result.stderr


def test_config_accepts_yaml_boolean_spellings(tmp_path):
    (tmp_path / "s.yaml").write_text("bundle: b\nstrict: No\ncameras: {top: {source: 0, tile: yes, roi: [0, 1, 2, 3]}}")
    config = read_station_config(tmp_path / "s.yaml")
    assert not config.strict and config.cameras["top"].get_detector_options()["tile"] is True
    with pytest.raises(FlawlineError, match="cannot be read"):
        read_station_config(tmp_path / "missing.yaml")


@pytest.mark.parametrize("page", ["station.md", "jetson.md"])
def test_documented_station_files_are_valid_and_strict(tmp_path, page):
    (tmp_path / "s.yaml").write_text(re.search(r"```yaml\n(.*?)```", (DOCS / page).read_text(), re.DOTALL)[1])
    assert read_station_config(tmp_path / "s.yaml").strict


@pytest.mark.skipif(not shutil.which("systemd-analyze"), reason="needs systemd")
def test_systemd_accepts_documented_unit(tmp_path):
    unit = re.search(r"```ini\n(.*?)```", (DOCS / "jetson.md").read_text(), re.DOTALL)[1]
    assert "ExecStart=/usr/local/bin/flawline serve " in unit
    (tmp_path / "flawline.service").write_text(unit.replace("/usr/local/bin/flawline", sys.executable))
    process = subprocess.run(["systemd-analyze", "verify", tmp_path / "flawline.service"], capture_output=True)
    assert process.returncode == 0 and b"flawline.service" not in process.stderr
