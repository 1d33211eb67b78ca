import platform
import subprocess
import sys

import pytest

SCRIPT = """
import resource
from flawline.train.heap import retain_freed_memory

def print_page_faults(size=80 << 20):
    for _ in range(2):
        initial_count = resource.getrusage(resource.RUSAGE_SELF).ru_minflt
        b"x" * size
    print(resource.getrusage(resource.RUSAGE_SELF).ru_minflt - initial_count)

with retain_freed_memory():
    print_page_faults()
print_page_faults()
"""


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="needs glibc")
def test_freed_memory_is_retained_only_within_context():
    """It runs in a new process, whose heap has no large free block from other tests."""
    retained_count, default_count = map(int, subprocess.check_output([sys.executable, "-c", SCRIPT]).split())
    assert retained_count < 20 < default_count
