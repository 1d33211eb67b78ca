"""Raw outputs of imported checkpoints against Ultralytics' own, for untrained models of every family and scale.

    python -m benchmarks.import_parity [MODEL ...] [--record]

--record rewrites the reference outputs of tests/model/test_ultralytics_import.py.
"""

from __future__ import annotations

import json
import tempfile
from pathlib import Path

import click
import numpy as np
import torch

from benchmarks.peer import Peer, peer_option
from benchmarks.seeded_weights import generate_input
from benchmarks.tables import print_markdown
from flawline.model.architecture import MODEL_NAMES
from flawline.model.checkpoint import load_checkpoint
from flawline.model.decoder import decode_head_output

_ROOT = Path(__file__).resolve().parents[1]
REFERENCE_PATH = _ROOT / "tests" / "model" / "ultralytics_outputs.json"
RECORDED_MODELS = ("yolov8n-p2", "yolov8n-gray", "yolov8n-ghost", "yolov5nu", "yolo11n", "yolo26n")
RECORDED_ANCHORS = slice(None, None, -9)  # from the coarsest level
_PEER_SCRIPT = """
import sys
root, directory, *names = sys.argv[1:]
sys.path.append(root)
import numpy as np, torch
from benchmarks.seeded_weights import fill_seeded_weights, generate_input
from ultralytics.nn.tasks import DetectionModel

for name in names:
    channel_count = 1 if name.endswith("-gray") else 3
    config_name = name.removesuffix("-gray").removesuffix("u") + ".yaml"
    model = DetectionModel(config_name, ch=channel_count, nc=2, verbose=False)
    fill_seeded_weights(model.eval())
    torch.save({"model": model}, f"{directory}/{name}.pt")
    with torch.no_grad():
        centers, sizes, scores = model(generate_input(channel_count))[0][0].T.split(2, 1)
    np.save(f"{directory}/{name}.npy", torch.cat([centers - sizes / 2, centers + sizes / 2, scores], 1).numpy())
"""


@torch.no_grad()
def compute_outputs(checkpoint_path: Path, is_gray: bool = False) -> np.ndarray:
    """Return xyxy and scores, as (anchors, 4 + classes), for the seeded input."""
    image = generate_input(1 if is_gray else 3).expand(1, 3, -1, -1)
    return torch.cat(decode_head_output(load_checkpoint(checkpoint_path).network(image)), 2)[0].numpy()


@click.command(help=__doc__)
@click.argument("models", nargs=-1)
@click.option("--record", is_flag=True)
@peer_option
def main(models: tuple[str, ...], record: bool, peer: str | None) -> None:
    names = RECORDED_MODELS if record else models or [name for name in MODEL_NAMES if name.startswith("yolo")]
    rows, reference_lines = [], []
    with tempfile.TemporaryDirectory() as temporary_directory:
        directory = Path(temporary_directory)
        Peer(peer, directory).run(_PEER_SCRIPT, _ROOT, directory, *names)
        for name in names:
            expected = np.load(directory / f"{name}.npy")
            errors = np.abs(compute_outputs(directory / f"{name}.pt", name.endswith("-gray")) - expected)
            rows.append([name, f"{errors[:, :4].max():.1e}", f"{errors[:, 4:].max():.1e}"])
            reference_lines.append(
                f'"{name}": {json.dumps(expected[RECORDED_ANCHORS].astype(float).round(5).tolist())}'
            )
    print_markdown(["model", "maximum box error, px", "maximum score error"], rows)
    if record:
        REFERENCE_PATH.write_text("{\n" + ",\n".join(reference_lines) + "\n}\n")


if __name__ == "__main__":
    main()
