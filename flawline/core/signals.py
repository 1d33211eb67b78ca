"""Deferring SIGINT and SIGTERM to a point where stopping is safe."""

from __future__ import annotations

import signal
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager


@contextmanager
def defer_signals(*signal_numbers: int) -> Iterator[threading.Event]:
    """Yield an event that any of these signals sets. A second SIGINT raises KeyboardInterrupt at once.

    Outside the main thread, where Python allows no handlers, the event is never set.
    """
    stop_requested = threading.Event()
    received: list[int] = []

    def handle_signal(number: int, _frame: object) -> None:
        if number == signal.SIGINT and number in received:
            raise KeyboardInterrupt
        received.append(number)
        stop_requested.set()

    with ExitStack() as exit_stack:
        if threading.current_thread() is threading.main_thread():
            for number in signal_numbers:
                exit_stack.callback(signal.signal, number, signal.signal(number, handle_signal))
        yield stop_requested
