"""Results as Markdown, ready for the docs."""

from __future__ import annotations

from typing import Sequence


def print_markdown(columns: Sequence[str], rows: Sequence[Sequence[object]]) -> None:
    for row in (columns, ["---"] * len(columns), *rows):
        print("| " + " | ".join(map(str, row)) + " |")


def format_points(fraction: float) -> str:
    """pycocotools gives -1 where there is no true box of the size."""
    return f"{100 * fraction:.1f}" if fraction >= 0 else "none"
