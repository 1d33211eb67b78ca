"""A Jetson's board, L4T release and power mode, read from files that need no root access."""

from __future__ import annotations

import re
from pathlib import Path
from typing import NamedTuple

ROOT = Path("/")
# By L4T major release: the JetPack major release, and the CUDA binding that its driver supports.
_JETPACKS = {
    32: (4, None),
    34: (5, "cuda-python==11.8.2"),
    35: (5, "cuda-python==11.8.2"),
    36: (6, "cuda-python==12.6.*"),
    38: (7, "cuda-bindings==13.0.*"),
    39: (7, "cuda-bindings==13.2.*"),
}


class Jetson(NamedTuple):
    board: str
    l4t: tuple[int, ...]  # empty if unknown, as in some containers
    power_mode: str | None  # the name, since mode 0 is not always the fastest

    @property
    def l4t_version(self) -> str:
        return ".".join(map(str, self.l4t)) or "unknown"

    @property
    def jetpack(self) -> int | None:
        return _JETPACKS[self.l4t[0]][0] if self.l4t and self.l4t[0] in _JETPACKS else None

    @property
    def binding(self) -> str | None:
        """The pip requirement for this JetPack's CUDA. An unpinned install may be too new for its driver."""
        if self.jetpack == 6 and self.l4t < (36, 4):
            return "cuda-python==12.2.*"
        return _JETPACKS[self.l4t[0]][1] if self.jetpack else None


def _read_system_file(path: str) -> str:
    try:
        return (ROOT / path).read_text(errors="replace")
    except OSError:
        return ""


def _read_l4t_release() -> tuple[int, ...]:
    release_pattern = r"# R(\d+) \(release\), REVISION: (\d+(?:\.\d+)*)"
    match = re.match(release_pattern, _read_system_file("etc/nv_tegra_release"))
    package_pattern = r"^Package: nvidia-l4t-core\n(?:.+\n)*?Version: (\d+)\.(\d+(?:\.\d+)*)"
    match = match or re.search(package_pattern, _read_system_file("var/lib/dpkg/status"), re.MULTILINE)
    return tuple(map(int, ".".join(match.groups()).split("."))) if match else ()


def _read_power_mode() -> str | None:
    status = re.search(r"pmode:(\d+)", _read_system_file("var/lib/nvpmodel/status"))
    if status is None:
        return None
    mode_pattern = rf"^\s*<\s*POWER_MODEL\s+ID={int(status[1])}\s+NAME=([^\s>]+)"
    name_match = re.search(mode_pattern, _read_system_file("etc/nvpmodel.conf"), re.MULTILINE)
    return name_match[1] if name_match else f"mode {int(status[1])}"


def find_jetson() -> Jetson | None:
    is_tegra = "nvidia,tegra" in _read_system_file("proc/device-tree/compatible")
    if not is_tegra and not _read_system_file("etc/nv_tegra_release"):
        return None
    board = _read_system_file("sys/firmware/devicetree/base/model") or _read_system_file("proc/device-tree/model")
    return Jetson(board.strip("\0\n") or "a Jetson", _read_l4t_release(), _read_power_mode())
