"""Each neck and head variant against the reference network, at an equal budget.

    python -m benchmarks.variants DATA [--full]

The reference trains with several seeds, and a variant within their spread of their mean is "unresolved". Finished runs
are cached in --work and not repeated.
"""

from __future__ import annotations

import os
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import click
import numpy as np
import torch

from benchmarks.runs import run_flawline
from benchmarks.tables import format_points, print_markdown
from flawline.export.onnx_export import export_onnx
from flawline.model.checkpoint import load_checkpoint
from flawline.model.layer_summary import list_layers
from flawline.runtime.backends.onnxruntime import open_session

REFERENCE = ("model=n", "levels=3-5", "reg_max=16")  # explicit, since auto-configuration could change them
EXPECTED_EFFECTS = {
    "fusion=add": "fewer parameters",
    "path=fpn": "about 3 points worse",
    "project=on": "a narrower concat",
    "upsample=bilinear": "0.1 points worse, and slower",
    "levels=2-5": "finds tiny defects, at a high cost",
    "block=ghost": "lighter",
    "block=depthwise": "lighter, but may fail to learn",
    "depth=1": "only 0.3 points better",
    "head=stem": "none",
    "head=coupled": "1.2 to 1.5 points worse",
    "reg_max=1": "2 points worse on small defects",
    "activation=relu": "faster",
}
SHORT_EPOCHS, FULL_EPOCHS = 6, 100


def measure_costs(weights: list[str]) -> list[list[str]]:
    """Return parameter counts, MACs and FP32 latencies. Runs are interleaved, so that CPU load affects all equally."""
    checkpoints = [load_checkpoint(Path(path)) for path in weights]
    sessions = [open_session(export_onnx(checkpoint).SerializeToString()) for checkpoint in checkpoints]
    image = {"images": np.zeros((1, *checkpoints[0].spec.size_hw, 3), np.uint8)}
    seconds = np.empty((50, len(sessions)))
    for round_index, index in np.ndindex(seconds.shape):
        start_time = time.perf_counter()
        sessions[index].run(None, image)
        seconds[round_index, index] = time.perf_counter() - start_time
    rows = []
    for checkpoint, min_seconds in zip(checkpoints, seconds.min(axis=0)):
        layers = list_layers(checkpoint.network.architecture, checkpoint.spec.size_hw)
        parameters, mac_count = sum(entry.parameters for entry in layers), sum(entry.multiply_adds for entry in layers)
        rows.append([f"{parameters / 1e6:.2f} M", f"{mac_count / 1e6:.0f} M", f"{min_seconds * 1000:.1f}"])
    return rows


@click.command(help=__doc__)
@click.argument("data", type=click.Path(exists=True, path_type=Path))
@click.option("--epochs", type=int, default=SHORT_EPOCHS, show_default=True)
@click.option("--full", is_flag=True, help=f"{FULL_EPOCHS} epochs for each, which calls for a GPU.")
@click.option("--seeds", type=click.IntRange(2), default=3, show_default=True, help="For the reference.")
@click.option("--only", type=click.Choice(list(EXPECTED_EFFECTS)), multiple=True, help="Just these variants.")
@click.option("--set", "pairs", metavar="KEY=VALUE", multiple=True, help="A setting for every run.")
@click.option("--jobs", type=click.IntRange(1), default=1, show_default=True, help="How many runs train at once.")
@click.option("--work", "work_directory", type=click.Path(path_type=Path), default="runs/benchmarks", show_default=True)
def main(
    data: Path,
    epochs: int,
    full: bool,
    seeds: int,
    only: tuple[str, ...],
    pairs: tuple[str, ...],
    jobs: int,
    work_directory: Path,
) -> None:
    common = [*REFERENCE, f"epochs={FULL_EPOCHS if full else epochs}", "patience=0", *pairs]
    runs = [*(f"seed={seed}" for seed in range(seeds)), *(only or EXPECTED_EFFECTS)]
    threads = max(1, torch.get_num_threads() // jobs)  # oversubscribed torch threads are very slow
    os.environ["OMP_NUM_THREADS"] = str(threads)
    with ThreadPoolExecutor(jobs, initializer=torch.set_num_threads, initargs=(threads,)) as pool:
        results = list(pool.map(lambda pair: run_flawline(work_directory, pair, data, [*common, pair]), runs))
    references, variants = results[:seeds], dict(zip(runs[seeds:], results[seeds:]))
    accuracy = np.array([[entry["map50"], entry["map50_95"]] for entry in references])
    mean, spread = accuracy.mean(axis=0), np.ptp(accuracy[:, 1])
    cost = measure_costs([entry["weights"] for entry in (references[0], *variants.values())])

    reference_row = [f"reference, mean of {seeds} seeds", "", *map(format_points, mean)]
    rows = [[*reference_row, f"spread {format_points(spread)}", *cost[0]]]
    for (pair, result), variant_cost in zip(variants.items(), cost[1:]):
        difference = result["map50_95"] - mean[1]
        verdict = "unresolved" if abs(difference) <= spread else "better" if difference > 0 else "worse"
        scores = [format_points(result["map50"]), format_points(result["map50_95"])]
        rows.append(
            [f"`{pair}`", EXPECTED_EFFECTS[pair], *scores, f"{100 * difference:+.1f}, {verdict}", *variant_cost]
        )
    print_markdown(["variant", "expected", "mAP50", "mAP50-95", "difference", "parameters", "MACs", "ms"], rows)


if __name__ == "__main__":
    main()
