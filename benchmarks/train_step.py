"""Milliseconds per training step and seconds per epoch; on a GPU, with and without the CUDA graph.

    python -m benchmarks.train_step DATA --set model=n --set imgsz=224

A step is timed on prepared batches. An epoch is timed in a training run, with augmentation and without validation; the
first epoch, which includes start-up and the capture, is reported separately.
"""

from __future__ import annotations

import copy
import dataclasses
import itertools
import tempfile
import time
from pathlib import Path

import click
import msgspec
import torch

from benchmarks.tables import print_markdown
from flawline.data.loader import load_dataset
from flawline.train.config import TrainingConfig, parse_setting_pairs, validate_settings
from flawline.train.distributed import DistributedContext, open_distributed_context
from flawline.train.setup import TrainingSetup, create_training_setup
from flawline.train.trainer import Trainer

_WARMUP_STEPS = 2


def create_trainer(setup: TrainingSetup, context: DistributedContext, directory: Path, **settings: object) -> Trainer:
    config = msgspec.structs.replace(setup.config, **settings)
    checkpoint = copy.deepcopy(setup.checkpoint)
    return Trainer(dataclasses.replace(setup, checkpoint=checkpoint, config=config), context, directory)


def time_steps(trainer: Trainer, step_count: int) -> float:
    """Return the mean seconds per step."""
    dataset, train_step = trainer.create_batch_dataset(progress=0), trainer.train_step
    batches = [dataset[index * dataset.batch_size].to(trainer.context.device) for index in range(_WARMUP_STEPS)]
    for count in (_WARMUP_STEPS, step_count):
        start_time = time.perf_counter()
        for batch in itertools.islice(itertools.cycle(batches), count):
            train_step.step(batch, 1e-4)
        train_step.collect_losses()
        seconds = (time.perf_counter() - start_time) / count
    train_step.close()
    return seconds


def time_epochs(trainer: Trainer) -> dict[str, str]:
    start_time = time.monotonic()
    trainer.run(start_time, lambda: False, [])
    total_seconds, history = time.monotonic() - start_time, trainer.state.history
    return {
        "seconds per epoch": f"{(trainer.state.seconds - history[0].seconds) / (len(history) - 1):.2f}",
        "first epoch": f"{history[0].seconds:.1f}",
        "validation and saving": f"{total_seconds - trainer.state.seconds:.1f}",
        "last loss": f"{history[-1].train_loss:.3f}",
    }


@click.command(help=__doc__)
@click.argument("data", type=click.Path(exists=True, path_type=Path))
@click.option("--steps", "step_count", type=click.IntRange(1), default=30, show_default=True)
@click.option("--epochs", type=click.IntRange(1), default=3, show_default=True, help="With 1, no epoch is timed.")
@click.option("--set", "pairs", metavar="KEY=VALUE", multiple=True, help="A training setting.")
def main(data: Path, step_count: int, epochs: int, pairs: tuple[str, ...]) -> None:
    config = TrainingConfig.from_settings(validate_settings(parse_setting_pairs(pairs)))
    rows = []
    with open_distributed_context(config) as context, tempfile.TemporaryDirectory() as directory:
        setup = create_training_setup(load_dataset(data, require_train=True), config, context)
        on_gpu = context.device.type == "cuda"
        print(torch.cuda.get_device_name() if on_gpu else f"{torch.get_num_threads()} threads", context, sep="; ")
        for uses_graph in (True, False) if on_gpu else (False,):
            settings = {"cuda_graph": uses_graph, "epochs": epochs, "minutes": None, "val_every": epochs, "finish": 0}
            trainer = create_trainer(setup, context, Path(directory), **settings)
            row = {"batch": str(setup.config.batch), "ms per step": f"{1000 * time_steps(trainer, step_count):.1f}"}
            if epochs > 1:
                trainer = create_trainer(setup, context, Path(directory), **settings)
                row.update(time_epochs(trainer))
            rows.append({"step": "CUDA graph" if trainer.train_step.graph.is_enabled else "eager", **row})
            click.echo(rows[-1], err=True)
    print_markdown(list(rows[0]), [list(row.values()) for row in rows])


if __name__ == "__main__":
    main()
