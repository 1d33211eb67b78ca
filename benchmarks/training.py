"""Time to accuracy, beside Ultralytics, which runs from an environment of its own.

    python -m benchmarks.training DATA --imgsz 224

Ultralytics trains first, from scratch and with its defaults. flawline then gets fractions of its duration, as
`--minutes`. It starts from ImageNet weights if that is its default for DATA, and from scratch with `--set model=n`.
Finished runs are cached in --work and not repeated.
"""

from __future__ import annotations

import json
import shutil
from pathlib import Path

import click
import matplotlib
import torch

from benchmarks.copies import copy_as_yolo
from benchmarks.peer import Peer, peer_option
from benchmarks.runs import measure_run, run_flawline
from benchmarks.tables import format_points, print_markdown
from flawline.data.loader import load_dataset

# Blocks network access regardless of Ultralytics' settings, and overrides its default thread count of cores - 1.
PEER_SCRIPT = """
import json, sys

def block_network(event, arguments):
    if event == "socket.getaddrinfo" or (event == "socket.connect" and isinstance(arguments[1], tuple)):
        raise OSError("the benchmark runs offline")

sys.addaudithook(block_network)
import torch
from ultralytics import YOLO

model = YOLO("yolov8n.yaml")
model.add_callback("on_train_start", lambda _: torch.set_num_threads(int(sys.argv[2])))
model.train(**json.loads(sys.argv[1]))
"""


def train_peer(peer: Peer, config: Path, directory: Path, options: dict[str, float]) -> Path:
    fonts = peer.home / "Ultralytics"  # it looks for a font here before it tries to download one
    fonts.mkdir(exist_ok=True)
    shutil.copyfile(Path(matplotlib.get_data_path(), "fonts", "ttf", "DejaVuSans.ttf"), fonts / "Arial.ttf")
    arguments = json.dumps({"data": str(config), "project": str(directory), "name": "run", **options})
    peer.run(PEER_SCRIPT, arguments, torch.get_num_threads())
    return directory / "run" / "weights" / "best.pt"


@click.command(help=__doc__)
@click.argument("data", type=click.Path(exists=True, path_type=Path))
@peer_option
@click.option("--imgsz", type=int, required=True)
@click.option("--epochs", type=int, default=30, show_default=True, help="Ultralytics' epoch count.")
@click.option("--share", "fractions", type=float, multiple=True, default=(0.25, 0.5, 1), show_default=True)
@click.option("--set", "pairs", metavar="KEY=VALUE", multiple=True, help="A setting for flawline's runs.")
@click.option("--work", "work_directory", type=click.Path(path_type=Path), default="runs/benchmarks", show_default=True)
def main(
    data: Path,
    peer: str | None,
    imgsz: int,
    epochs: int,
    fractions: tuple[float, ...],
    pairs: tuple[str, ...],
    work_directory: Path,
) -> None:
    ultralytics = Peer(peer, work_directory)
    config = copy_as_yolo(load_dataset(data), work_directory.absolute() / f"copy-of-{data.resolve().name}")
    options: dict[str, float] = {"imgsz": imgsz, "epochs": epochs}
    peer_result = measure_run(
        work_directory,
        "ultralytics",
        options,
        data,
        lambda directory: train_peer(ultralytics, config, directory, options),
    )
    results = {f"Ultralytics, {epochs} epochs": peer_result}
    for fraction in fractions:
        settings = [f"imgsz={imgsz}", f"minutes={fraction * peer_result['seconds'] / 60:.2f}", *pairs]
        results[f"flawline, {fraction:.0%} of that time"] = run_flawline(work_directory, "flawline", data, settings)
    rows = [
        [name, round(result["seconds"]), round(result["cpu_seconds"])]
        + [format_points(result[key]) for key in ("map50", "map50_95", "ap_small")]
        for name, result in results.items()
    ]
    print_markdown(["run", "seconds", "CPU seconds", "mAP50", "mAP50-95", "AP-small"], rows)


if __name__ == "__main__":
    main()
