"""Run by torchrun with two ranks: steps in a fake CUDA graph, then a whole run through the CLI.

Only rank 0 has boxes, exceeds the graph's capacity and finds a mismatch. Rank 1 must recapture and fall back with it.
"""

import sys
from contextlib import nullcontext
from pathlib import Path

import pytest
import torch

from flawline.cli.main import main
from flawline.train import pipeline, step_graph
from flawline.train.distributed import open_distributed_context
from flawline.train.train_step import TrainStep
from tests.train.fake_cuda_graph import install_fake_graph
from tests.train.helpers import TINY_SETTINGS, make_batch, make_network, parse_config

with open_distributed_context(parse_config(TINY_SETTINGS)) as context:
    network = make_network(levels=(3, 3))
    network.head["p3"].box[-1].bias.data += context.rank  # rank 0's weights must replace these
    train_step = TrainStep(network, parse_config(TINY_SETTINGS), context)
    with pytest.MonkeyPatch.context() as monkeypatch:
        install_fake_graph(monkeypatch)
        train_step.graph.is_enabled = True
        for box_count, capture_count in ((1, 1), (2, 1), (65, 2), (131, 2)):
            if box_count == 131 and context.is_main_process:
                monkeypatch.setattr(step_graph, "_describe_mismatch", lambda *_: "an injected mismatch")
            train_step.step(make_batch(*[(8, 8, 40, 40)] * (box_count if context.is_main_process else 0)), 0.001)
            assert train_step.graph.capture_count == capture_count
    assert not train_step.graph.is_enabled and len(train_step.collect_losses()) == 4
    torch.save(list(train_step.network.state_dict().values()), Path(sys.argv[1]) / f"{context.rank}.pt")
    pipeline.open_distributed_context = lambda _: nullcontext(context)  # a process can initialize its group only once
    main(sys.argv[2:])
