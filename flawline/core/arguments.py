"""Validation of the arguments that the Python API and the CLI share. It imports no numpy, so `--help` stays fast."""

from __future__ import annotations

import difflib
import os
from collections.abc import Collection, Iterable, Sequence
from numbers import Integral, Real
from typing import TypeVar, Union

from flawline.core.errors import FlawlineError

T = TypeVar("T")
PathLike = Union[str, "os.PathLike[str]"]
_MAX_FRAME_SIDE = 1 << 20


def suggest_choice(name: object, choices: Iterable[object]) -> str:
    """The remedy for an unknown name: the nearest of `choices`, or all of them."""
    names = {str(choice).casefold(): choice for choice in choices}
    nearest = difflib.get_close_matches(str(name).casefold(), names, 1)
    return f"Did you mean {names[nearest[0]]!r}?" if nearest else f"Choose from {', '.join(map(str, names.values()))}."


def validate_choice(parameter: str, value: object, choices: Collection[T]) -> T:
    for choice in choices:
        if value == choice:
            return choice
    raise FlawlineError(f"{parameter} cannot be {value!r}", suggest_choice(value, choices))


def validate_number(parameter: str, value: object, minimum: float, maximum: float) -> float:
    if isinstance(value, bool) or not isinstance(value, Real) or not minimum <= float(value) <= maximum:
        raise FlawlineError(f"{parameter} cannot be {value!r}", f"Give a number from {minimum:g} to {maximum:g}.")
    return float(value)


def validate_integer(parameter: str, value: object, minimum: int, maximum: int) -> int:
    if isinstance(value, bool) or not isinstance(value, Integral) or not minimum <= int(value) <= maximum:
        raise FlawlineError(f"{parameter} cannot be {value!r}", f"Give an integer from {minimum} to {maximum}.")
    return int(value)


def parse_fraction(parameter: str, value: object) -> float:
    """A number above 0 and at most 1, from 0.9, "0.9", "0,9" or "90%"."""
    text = str(value).strip().replace(",", ".")
    try:
        fraction = float(text[:-1]) / 100 if text.endswith("%") else float(text)
    except ValueError:
        fraction = 0
    if not 0 < fraction <= 1:
        raise FlawlineError(f"{parameter} cannot be {value!r}", "Give a fraction above 0 and at most 1, as 0.9 or 90%.")
    return fraction


def parse_size_hw(parameter: str, value: object, max_side: int = _MAX_FRAME_SIDE) -> tuple[int, int]:
    """(height, width) from 640, "640", "WxH" or a (width, height) pair."""
    sides = [str(side) for side in value] if isinstance(value, (tuple, list)) else str(value).lower().split("x")
    if not 1 <= len(sides) <= 2 or not all(side.strip().isdecimal() and 0 < int(side) <= max_side for side in sides):
        raise FlawlineError(f"{parameter} cannot be {value!r}", f"Write 640 or 1280x736, with sides up to {max_side}.")
    return int(sides[-1]), int(sides[0])


def parse_class_ids(parameter: str, names: str | Iterable[str], classes: Sequence[str]) -> list[int]:
    """The sorted ids of one class name, or of several."""
    names = [names] if isinstance(names, str) else names
    return sorted({classes.index(validate_choice(parameter, name, classes)) for name in names})
