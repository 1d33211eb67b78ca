"""Progress bars on stderr. Messages go through `logging`, under the `flawline` logger."""

from __future__ import annotations

import logging
from contextlib import contextmanager
from typing import TYPE_CHECKING, Callable, Collection, Iterator, TypeVar

if TYPE_CHECKING:
    from rich.console import Console

T = TypeVar("T")
logger = logging.getLogger(__name__)


def create_stderr_console() -> Console:
    """A console that does not parse markup, so that users' text stays text."""
    from rich.console import Console

    return Console(stderr=True, markup=False, emoji=False, highlight=False)


@contextmanager
def show_progress_bar(description: str, total: float | None) -> Iterator[Callable[..., None]]:
    """Yields `update(advance=…, completed=…, total=…, description=…)`. Without a terminal it logs one line."""
    console = create_stderr_console()
    if not console.is_terminal:
        logger.info("%s", description)
        yield lambda **changes: None
        return
    from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeRemainingColumn

    columns = TextColumn("{task.description}", markup=False), BarColumn(), TaskProgressColumn(), TimeRemainingColumn()
    with Progress(*columns, console=console, transient=True, redirect_stdout=False) as progress:
        task = progress.add_task(description, total=total)
        yield lambda **changes: progress.update(task, **changes)


def track_progress(items: Collection[T], description: str) -> Iterator[T]:
    with show_progress_bar(description, len(items)) as update:
        for item in items:
            yield item
            update(advance=1)
