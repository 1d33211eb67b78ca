"""Factories of small networks, batches and configurations for the training tests."""

import csv

import torch

from flawline.model.architecture import Architecture
from flawline.model.checkpoint import load_checkpoint
from flawline.model.decoder import HeadOutput
from flawline.model.network import Network
from flawline.train.config import TrainingConfig, parse_setting_pairs, validate_settings
from flawline.train.dataloader import Batch
from flawline.train.distributed import DistributedContext

TINY_SETTINGS = ["width=0.06", "levels=3-4", "reg_max=4", "batch=8", "amp=off", "device=cpu"]
TINY_FLAGS = [f"--set={pair}" for pair in TINY_SETTINGS]
CPU_CONTEXT = DistributedContext(torch.device("cpu"), torch.float32)


def parse_config(pairs, path=None):
    return TrainingConfig.from_settings(validate_settings(parse_setting_pairs(pairs), path))


def make_network(class_count=2, **fields):
    torch.manual_seed(0)
    return Network(Architecture(class_count, **{"width": 0.06, "reg_max": 4, **fields}))


def make_batch(*boxes, size=64, class_ids=None, image_count=2):
    """Return noise images, with all `boxes` in the first."""
    noise = torch.randint(
        0, 256, (image_count, size, size, 3), dtype=torch.uint8, generator=torch.Generator().manual_seed(0)
    )
    zeros = torch.zeros(len(boxes), dtype=torch.long)
    classes = zeros if class_ids is None else torch.tensor(class_ids)
    return Batch(noise, zeros, torch.tensor(boxes, dtype=torch.float32).reshape(-1, 4), classes)


def make_head_output(size, reg_max=16, strides=(8, 16, 32), seed=0):
    """Return a random head output for one image and two classes, whose logits are leaf tensors."""
    generator = torch.Generator().manual_seed(seed)
    levels = [
        [torch.randn(1, channels, size // stride, size // stride, generator=generator) for channels in (4 * reg_max, 2)]
        for stride in strides
    ]
    head_output = HeadOutput.from_levels(levels, strides)
    head_output.box_logits.requires_grad_()
    head_output.class_logits.requires_grad_()
    return head_output


def have_same_weights(first, second):
    first_state, second_state = (load_checkpoint(path).network.state_dict() for path in (first, second))
    return all(torch.equal(first_state[name], second_state[name]) for name in first_state)


def read_metrics(directory):
    """Return the rows of metrics.csv without the `seconds` values."""
    return [{**row, "seconds": None} for row in csv.DictReader((directory / "metrics.csv").read_text().splitlines())]
