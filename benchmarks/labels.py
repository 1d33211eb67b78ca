"""Time and peak memory of the first scan of a large YOLO dataset.

    python -m benchmarks.labels [--files 100000] [--peer PYTHON | --no-peer]

It generates a tenth of the files and then all of them, and prints a line of JSON for each scan at each size. A scan
runs in a process of its own, with the files in the page cache; its time excludes imports.
"""

from __future__ import annotations

import json
import subprocess
import sys
import tempfile
from pathlib import Path

import click
import numpy as np

from benchmarks.peer import Peer, peer_option
from flawline.core.image_io import encode_image

# For each scan: its import statement, and an expression that scans `root` and returns the number of images.
FLAWLINE_SCANS = {
    "load_dataset": (
        "from flawline.data.loader import load_dataset",
        "len((dataset := load_dataset(root)).train + dataset.val)",
    ),
    "check": (
        "from flawline.data.check import check_dataset",
        "check_dataset(root).images",
    ),
}
PEER_SCAN = (
    "from ultralytics.data import YOLODataset",
    "sum(len(YOLODataset(img_path=str(root / 'images' / split), data={'names': dict(enumerate('abcd')), 'channels': 3},"
    " augment=False)) for split in ('train', 'val'))",
)
TIMING_SCRIPT = """
import json, pathlib, resource, sys, time
{}
root, start = pathlib.Path(sys.argv[1]), time.perf_counter()
images = {}
seconds, peak = time.perf_counter() - start, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
print(json.dumps(dict(images=images, seconds=round(seconds, 2), peak_mb=peak // 1024)))
"""


def generate_dataset(root: Path, indices: range, side: int) -> None:
    """Distinct JPEGs with five boxes each, a tenth of them in val."""
    for directory in ("images/train", "images/val", "labels/train", "labels/val"):
        (root / directory).mkdir(parents=True, exist_ok=True)
    (root / "data.yaml").write_text("train: images/train\nval: images/val\nnames: [a, b, c, d]\n")
    rng = np.random.default_rng(indices.start)
    for index in indices:
        name = f"{'train' if index % 10 else 'val'}/{index:07d}"
        (root / f"images/{name}.jpg").write_bytes(encode_image(rng.integers(96, 160, (side, side), np.uint8), ".jpg"))
        boxes = rng.uniform((0.2, 0.2, 0.05, 0.05), (0.8, 0.8, 0.3, 0.3), (5, 4)).tolist()
        rows = (f"{box_index % 4} {x:.6f} {y:.6f} {w:.6f} {h:.6f}\n" for box_index, (x, y, w, h) in enumerate(boxes))
        (root / f"labels/{name}.txt").write_text("".join(rows))


def measure_scan(scan: tuple[str, str], root: Path, peer: Peer | None) -> dict[str, float]:
    for cache in root.glob("labels/*.cache"):
        cache.unlink()
    command = [peer.python if peer else sys.executable, "-c", TIMING_SCRIPT.format(*scan), str(root)]
    process = subprocess.run(command, env=peer.env if peer else None, capture_output=True, text=True)
    if process.returncode:
        raise click.ClickException(process.stderr[-2000:])
    return json.loads(process.stdout.splitlines()[-1])


@click.command(help=__doc__)
@click.option("--files", default=100_000, show_default=True)
@click.option("--side", default=64, show_default=True, help="The side of the generated images, in pixels.")
@peer_option
@click.option("--no-peer", is_flag=True, help="Measure flawline alone.")
def main(files: int, side: int, peer: str | None, no_peer: bool) -> None:
    with tempfile.TemporaryDirectory() as temporary_directory:
        scans: list[tuple[str, tuple[str, str], Peer | None]] = [
            (name, scan, None) for name, scan in FLAWLINE_SCANS.items()
        ]
        if not no_peer:
            scans.append(("ultralytics", PEER_SCAN, Peer(peer, Path(temporary_directory))))
        root = Path(temporary_directory, "dataset")
        for indices in (range(files // 10), range(files // 10, files)):
            generate_dataset(root, indices, side)
            for name, scan, runner in scans:
                click.echo(json.dumps({"scan": name, "files": indices.stop, **measure_scan(scan, root, runner)}))


if __name__ == "__main__":
    main()
