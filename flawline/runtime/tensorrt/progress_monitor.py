"""A progress bar and Ctrl-C handling for an engine build, which takes minutes on a Jetson."""

from __future__ import annotations

import signal
import threading
from contextlib import contextmanager
from typing import Any, Callable, Iterator

from flawline.core.progress import show_progress_bar
from flawline.core.signals import defer_signals
from flawline.runtime.tensorrt.compat import TensorRTApi


def _create_monitor(api: Any, update_progress: Callable[..., None], interrupted: threading.Event) -> Any:
    phases: dict[str, tuple[int, int]] = {}  # completed and total steps, outermost phase first

    class Monitor(api.IProgressMonitor):
        def phase_start(self, phase_name: str, parent_phase: str | None, num_steps: int) -> None:
            phases[phase_name] = 0, max(num_steps, 1)

        def step_complete(self, phase_name: str, step: int) -> bool:
            phases[phase_name] = step + 1, phases[phase_name][1]
            fraction = 0.0
            for completed, total in reversed(list(phases.values())):  # an inner phase is one step of the outer phase
                fraction = min((completed + fraction) / total, 1.0)
            update_progress(completed=fraction)
            return not interrupted.is_set()  # False cancels the build

        def phase_finish(self, phase_name: str) -> None:
            phases.pop(phase_name, None)

    return Monitor()


@contextmanager
def monitor_build(library: TensorRTApi, config: Any, description: str) -> Iterator[None]:
    """Show the progress of a build with `config`. TensorRT 8 reports none, so its bar is indeterminate.

    SIGINT is deferred to the end of the block, since TensorRT discards exceptions raised in its callbacks.
    """
    signal_numbers = [signal.SIGINT] if signal.getsignal(signal.SIGINT) is signal.default_int_handler else []
    total = 1 if library.has_progress_monitor else None
    with show_progress_bar(description, total) as update_progress, defer_signals(*signal_numbers) as interrupted:
        if library.has_progress_monitor:
            config.progress_monitor = _create_monitor(library.api, update_progress, interrupted)
        yield
    if interrupted.is_set():
        raise KeyboardInterrupt
