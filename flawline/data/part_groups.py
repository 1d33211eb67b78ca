"""Grouping of images that show one physical part, so that a generated split keeps them together."""

from __future__ import annotations

import re
import statistics
from collections import defaultdict
from typing import Iterator, Mapping, NamedTuple

from flawline.data.paths import get_stem

DEFAULT_GROUP = "^(.+)[_-]"  # a part's name is its image's, up to the last _ or -
_EXPOSURE_PATTERN = re.compile(r"(?i)(?<![a-z])exp(?:osure)?[-_]?(\d{1,9})")
_COUNTER_PATTERN = re.compile(r"(\d{1,30})(\D*)$")
_MAX_GAP_RATIO = 20  # a counter gap of more than this many median gaps separates two parts
_MAX_INTERLEAVED_PARTS = 4


class _Exposure(NamedTuple):
    counter: int
    exposure_index: int
    path: str


def find_part_keys(file_hashes: Mapping[str, str]) -> dict[str, str]:
    """A key shared by the images of one part, for each path in `file_hashes` whose name identifies its part.

    Two naming schemes do: Roboflow's augmented copies `NAME.rf.HASH`, and exposure series such as `exp2_num_1836`.
    """
    keys = {}
    series = defaultdict(list)
    for path in file_hashes:
        stem, is_augmented, _ = get_stem(path).partition(".rf.")
        if exposure := _EXPOSURE_PATTERN.search(stem):
            name = stem[: exposure.start()] + stem[exposure.end() :]
            counter = _COUNTER_PATTERN.search(name)
            series_name = name[: counter.start()] + counter[2] if counter else name
            series[series_name].append(_Exposure(int(counter[1]) if counter else 0, int(exposure[1]), path))
        elif is_augmented:
            keys[path] = stem
    for exposures in series.values():
        for part in _split_series(sorted(exposures)):
            keys.update({exposure.path: file_hashes[part[0].path] for exposure in part})
    return keys


def _split_series(exposures: list[_Exposure]) -> Iterator[list[_Exposure]]:
    """The counter is a part number, equal within a part, or a frame number or a time, which is close within a part."""
    gaps = [later.counter - earlier.counter for earlier, later in zip(exposures, exposures[1:])]
    max_gap = _MAX_GAP_RATIO * statistics.median_low(gaps) if gaps else 0
    max_length = _MAX_INTERLEAVED_PARTS * len({exposure.exposure_index for exposure in exposures})
    for run in _split_runs(exposures, [gap > max_gap for gap in gaps]):
        if len(run) <= max_length or run[0].counter == run[-1].counter:
            yield run
        else:  # evenly spaced frame numbers: a part ends where the exposure index restarts
            yield from _split_runs(
                run,
                [
                    later.exposure_index <= earlier.exposure_index and later.counter > earlier.counter
                    for earlier, later in zip(run, run[1:])
                ],
            )


def _split_runs(exposures: list[_Exposure], is_start: list[bool]) -> list[list[_Exposure]]:
    """Split `exposures` before each element but the first whose entry in `is_start` is true."""
    runs = [[exposures[0]]]
    for exposure, starts_run in zip(exposures[1:], is_start):
        if starts_run:
            runs.append([])
        runs[-1].append(exposure)
    return runs
