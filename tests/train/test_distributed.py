import json
import os
import socket
import subprocess
import sys

import torch

from flawline.model.checkpoint import load_checkpoint
from tests.train.helpers import TINY_FLAGS, read_metrics


def test_two_ranks_keep_equal_weights_and_write_one_run(tiny_dataset, tmp_path, pytestconfig):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", f"--master-port={port}"]
    loopback = ["--master-addr=127.0.0.1", "--local-addr=127.0.0.1"]
    train = ["train", tiny_dataset, "--out", tmp_path / "run", "--epochs=3", "--json", *TINY_FLAGS]
    result = subprocess.run(
        [*torchrun, *loopback, "-m", "tests.train.distributed_worker", tmp_path, *train],
        cwd=pytestconfig.rootpath,
        env={**os.environ, "GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"},
        capture_output=True,
        text=True,
        timeout=600,
    )
    assert result.returncode == 0, result.stderr
    first, second = (torch.load(tmp_path / f"{rank}.pt") for rank in (0, 1))
    assert all(map(torch.equal, first, second))
    assert json.loads(result.stdout)["ending"] == "finished"
    assert len(read_metrics(tmp_path / "run")) == 3
    assert load_checkpoint(tmp_path / "run" / "last.pt").resume["position"]["drawn"] == 3 * 16
