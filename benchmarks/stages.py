"""The time outside the network, by frame size and by the number of candidates: `python -m benchmarks.stages BUNDLE`.

The threshold is set so that exactly that many anchors of a golden image reach it. "Quick check" is the part of
"prepare" that the image-quality check takes. "Copy" is the time to copy the frame into another buffer.
"""

from __future__ import annotations

import time
from pathlib import Path
from unittest import mock

import click
import numpy as np

from benchmarks.tables import print_markdown
from flawline import Detector
from flawline.bundle.bundle import Bundle
from flawline.core.letterbox import letterbox
from flawline.core.quality_probe import QualityProbe, QuickCheckResult
from flawline.runtime.backend_selection import load_backend
from flawline.runtime.benchmark.frames import generate_golden_frames

SIZES_HW = {"640 x 640": (640, 640), "1080p": (1080, 1920), "5 MP": (2048, 2448)}
CANDIDATE_COUNTS = (0, 10, 1000)
_RUN_COUNT = 30
_UNREACHABLE_CONF = 0.99999


def time_stages(directory: Path, frame: np.ndarray, conf: float) -> np.ndarray:
    """Return the median milliseconds of prepare, network and select."""
    with Detector(directory, conf=conf, tile=False) as detector:
        return np.median([detector(frame).ms for _ in range(_RUN_COUNT)], axis=0)


def time_prepare_without_check(directory: Path, frame: np.ndarray) -> float:
    def initialize_empty_probe(probe: QualityProbe, *_: object) -> None:
        probe.indices, probe._line_offset = np.zeros(1, np.intp), 0

    stubs = {"__init__": initialize_empty_probe, "check_samples": lambda *_: QuickCheckResult(True, True)}
    with mock.patch.multiple(QualityProbe, **stubs):
        return time_stages(directory, frame, _UNREACHABLE_CONF)[0]


def time_copy(frame: np.ndarray) -> float:
    destination, durations = frame.copy(), []
    for _ in range(_RUN_COUNT):
        start_time = time.perf_counter()
        destination[:] = frame
        durations.append(time.perf_counter() - start_time)
    return 1000 * float(np.median(durations))


@click.command(help=__doc__)
@click.argument("directory", metavar="BUNDLE", type=click.Path(exists=True, path_type=Path))
def main(directory: Path) -> None:
    bundle, rows = Bundle.open(directory), []
    spec = bundle.manifest.input.with_tile(False)
    backend, precision = load_backend(bundle)
    with backend:
        for name, size_hw in SIZES_HW.items():
            frame = next(generate_golden_frames(bundle, spec, size_hw))
            scores = np.sort(backend.infer(letterbox(frame, spec)[0])[1].max(axis=1))[::-1]
            thresholds = [float(scores[count - 1]) if count else _UNREACHABLE_CONF for count in CANDIDATE_COUNTS]
            timings = np.array([time_stages(directory, frame, conf) for conf in thresholds])
            prepare_ms, network_ms = np.median(timings, axis=0)[:2]
            check_ms = prepare_ms - time_prepare_without_check(directory, frame)
            rows.append(
                [name, *(f"{ms:.2f}" for ms in (prepare_ms, check_ms, network_ms, *timings[:, 2], time_copy(frame)))]
            )
    click.echo(f"{precision} on {backend.describe_environment()}; median ms\n")
    select_columns = [f"select, {count}" for count in CANDIDATE_COUNTS]
    print_markdown(["frame", "prepare", "quick check", "network", *select_columns, "copy"], rows)


if __name__ == "__main__":
    main()
