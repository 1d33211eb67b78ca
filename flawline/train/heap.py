"""Tuning of glibc's allocator for training on a CPU."""

from __future__ import annotations

import ctypes
import platform
from contextlib import contextmanager
from typing import Iterator

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD, _M_MMAP_MAX = -1, -3, -4  # from malloc.h
_RETAINING_PARAMETERS = {_M_TRIM_THRESHOLD: -1, _M_MMAP_MAX: 0}
# mallopt ends glibc's own adjustment of the two thresholds, so they are left at the values that it converges to.
_DEFAULT_PARAMETERS = {_M_TRIM_THRESHOLD: 64 << 20, _M_MMAP_THRESHOLD: 32 << 20, _M_MMAP_MAX: 65536}


@contextmanager
def retain_freed_memory() -> Iterator[None]:
    """Keep freed memory in the process. Otherwise each step returns its activations' pages and faults them in again."""
    if platform.libc_ver()[0] != "glibc":
        yield
        return
    libc = ctypes.CDLL(None)
    for parameter, value in _RETAINING_PARAMETERS.items():
        libc.mallopt(parameter, value)
    try:
        yield
    finally:
        for parameter, value in _DEFAULT_PARAMETERS.items():
            libc.mallopt(parameter, value)
        libc.malloc_trim(0)
