"""Runs Ultralytics for comparison: in its own environment, offline, with its telemetry off."""

from __future__ import annotations

import os
import subprocess
import sys
from pathlib import Path

import click

PACKAGES = ("ultralytics==8.4.190", "torch==2.14.1", "torchvision==0.29.1", "onnx", "onnxslim", "onnxruntime")
PACKAGES += ("openvino", "nncf", "sahi")
_ENVIRONMENT = Path(__file__).resolve().parents[1] / ".venv-peer"

peer_option = click.option(
    "--peer", metavar="PYTHON", help="A Python that has Ultralytics.  [default: one installed into .venv-peer]"
)


class Peer:
    """Its settings are stored under `scratch`, so the user's own are neither read nor changed."""

    def __init__(self, python: str | None, scratch: Path) -> None:
        self.python = python or _install_environment()
        self.home = home = scratch.resolve() / "peer-home"
        self.env = {
            **os.environ,
            "HOME": str(home),
            "YOLO_CONFIG_DIR": str(home),
            "YOLO_OFFLINE": "true",
            "YOLO_AUTOINSTALL": "false",
            "ORT_DISABLE_TELEMETRY": "1",
        }
        if not (home / "ready").exists():
            home.mkdir(parents=True, exist_ok=True)
            bin_directory = Path(self.python).parent
            for command in (
                [bin_directory / "opt_in_out", "--opt_out"],
                [bin_directory / "yolo", "settings", "sync=False"],
            ):
                subprocess.run(command, env=self.env, check=True, capture_output=True)
            (home / "ready").touch()

    def run(self, code: str, *arguments: object) -> None:
        subprocess.run([self.python, "-c", code, *map(str, arguments)], env=self.env, check=True, stdout=sys.stderr)


def _install_environment() -> str:
    python = _ENVIRONMENT / "bin" / "python"
    if not (_ENVIRONMENT / "bin" / "yolo").exists():
        subprocess.run([sys.executable, "-m", "venv", _ENVIRONMENT], check=True)
        subprocess.run([python, "-m", "pip", "install", "--quiet", *PACKAGES], check=True)
    return str(python)
