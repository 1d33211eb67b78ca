"""How long each command takes, from its start to its exit, on a dataset and on ten times as many images.

python -m benchmarks.commands WEIGHTS DATA
"""

from __future__ import annotations

import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import click
import cv2

from benchmarks.copies import copy_as_yolo
from benchmarks.tables import print_markdown
from flawline.cli.output import PATH
from flawline.core.image_io import decode_image, list_images
from flawline.data.dataset import Dataset
from flawline.data.loader import load_dataset


def write_replicated_dataset(dataset: Dataset, times: int, directory: Path) -> Path:
    """Write `times` copies of each image, and a video of the validation images."""
    copy_as_yolo(dataset, directory, times)
    images = list_images(directory / "images" / "val")
    size = decode_image(images[0]).shape[1::-1]
    video = cv2.VideoWriter(str(directory / "val.avi"), cv2.VideoWriter.fourcc(*"MJPG"), 25, size)
    for path in images:
        video.write(cv2.resize(cv2.imread(str(path)), size))
    video.release()
    return directory


def time_command(*arguments: object) -> str:
    start = time.perf_counter()
    command = [sys.executable, "-m", "flawline", *map(str, arguments)]
    process = subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    failure = f", exit {os.waitstatus_to_exitcode(status)}" if status else ""
    return f"{time.perf_counter() - start:.1f} s, {usage.ru_maxrss / 1024:.0f} MB{failure}"


@click.command(help=__doc__)
@click.argument("weights", type=PATH)
@click.argument("data", type=PATH)
@click.option("--times", "multiples", type=int, multiple=True, default=(1, 10), show_default=True)
def main(weights: Path, data: Path, multiples: tuple[int, ...]) -> None:
    dataset, columns = load_dataset(data), {}
    for times in multiples:
        with tempfile.TemporaryDirectory() as scratch:
            directory, bundle = write_replicated_dataset(dataset, times, Path(scratch, "data")), Path(scratch, "bundle")
            columns[f"{times * len(dataset.train)} + {times * len(dataset.val)} images"] = {
                "`--help`": time_command("--help"),
                "`check`": time_command("check", directory),
                "`export --no-int8`": time_command(
                    "export", weights, "--data", directory, "--out", bundle, "--no-int8"
                ),
                "`calibrate`": time_command("calibrate", bundle, directory),
                "`eval`": time_command("eval", bundle, directory),
                "`predict`, a directory": time_command("predict", bundle, directory / "images" / "val"),
                "`predict`, a video": time_command("predict", bundle, directory / "val.avi"),
            }
    names = next(iter(columns.values()))
    print_markdown(["command", *columns], [[name, *(column[name] for column in columns.values())] for name in names])


if __name__ == "__main__":
    main()
