"""Keeping the output of C libraries out of stdout."""

import os
import sys
from contextlib import suppress


def redirect_native_stdout() -> None:
    """Send what C libraries such as nvarguscamerasrc print to stderr, and keep `sys.stdout` on the real stdout.

    This lasts until the process ends, since C flushes its buffer only then.
    """
    with suppress(OSError):  # `sys.stdout` is not a file
        if sys.stdout.fileno() == 1:
            sys.stdout.flush()
            sys.stdout = os.fdopen(os.dup(1), "w", encoding=sys.stdout.encoding, errors=sys.stdout.errors)
            os.dup2(2, 1)
