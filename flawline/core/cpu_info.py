"""The properties of this machine's CPU that inference results and thread counts depend on."""

from __future__ import annotations

import os
import platform
from itertools import takewhile
from pathlib import Path

from flawline.core.files import sha256_text

_CPUINFO = Path("/proc/cpuinfo")
_ISAS_WITHOUT_VNNI = ("SSE41", "AVX", "AVX2", "AVX512_CORE")


def get_core_count() -> int:
    """Return the number of cores that this process may use."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def _read_cpuinfo() -> dict[str, str]:
    """Return the fields of the first processor, or none where the system has no /proc/cpuinfo."""
    if not _CPUINFO.exists():
        return {}
    with _CPUINFO.open() as lines:
        return {key.strip(): value.strip() for key, _, value in (x.partition(":") for x in takewhile(str.strip, lines))}


def _get_isa_limit() -> str:
    """Return the instruction set to which the environment limits OpenVINO's kernels, or ""."""
    return (os.environ.get("ONEDNN_MAX_CPU_ISA") or os.environ.get("DNNL_MAX_CPU_ISA", "")).upper()


def get_cpu_name() -> str:
    """Return the processor's name with a hash of its usable instruction sets, which select the kernels."""
    fields = _read_cpuinfo()
    name = fields.get("model name") or platform.processor() or platform.machine()
    return f"{name} ({sha256_text(fields.get('flags') or fields.get('Features'), _get_isa_limit())[:6]})"


def has_saturating_int8() -> bool:
    """Whether INT8 kernels add pairs of products in int16, as on x86 without VNNI. True for an unknown x86."""
    if platform.machine().lower() not in ("x86_64", "amd64"):
        return False
    return _get_isa_limit() in _ISAS_WITHOUT_VNNI or "vnni" not in _read_cpuinfo().get("flags", "")
