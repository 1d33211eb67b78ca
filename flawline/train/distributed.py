"""The training device, its mixed-precision dtype, and the process group under `torchrun`."""

from __future__ import annotations

import os
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from datetime import timedelta
from typing import Iterator, TypeVar

import torch
from torch import Tensor, distributed

from flawline.core.errors import FlawlineError
from flawline.train.config import TrainingConfig
from flawline.train.heap import retain_freed_memory

T = TypeVar("T")

GPU_BACKENDS = "cpu:gloo,cuda:nccl"  # host values go through Gloo, so that exchanging them does not wait for the GPU


@dataclass(frozen=True)
class DistributedContext:
    device: torch.device
    dtype: torch.dtype  # of the forward pass; weights and loss are always float32
    rank: int = 0
    world_size: int = 1

    @property
    def is_main_process(self) -> bool:
        """Only rank 0 validates, writes files and enforces the time limit."""
        return self.rank == 0

    @property
    def worker_count(self) -> int:
        """The number of data loader workers: 0 on a CPU, where they would compete with the network for cores."""
        return min(8, os.cpu_count() or 1) if self.device.type == "cuda" else 0

    def autocast(self) -> torch.autocast:
        """Cast weights are not cached: each is used once, and a CUDA graph must not refer to a cached one."""
        return torch.autocast(self.device.type, self.dtype, enabled=self.dtype != torch.float32, cache_enabled=False)

    def broadcast_object(self, value: T) -> T:
        """Return rank 0's `value`."""
        values = [value]
        if self.world_size > 1:
            distributed.broadcast_object_list(values)
        return values[0]

    def get_maximum(self, value: int) -> int:
        """Return the largest `value` of all ranks."""
        maximum = torch.tensor(value)
        if self.world_size > 1:
            distributed.all_reduce(maximum, distributed.ReduceOp.MAX)
        return int(maximum)

    def wait_for_all_ranks(self) -> None:
        """Unlike `distributed.barrier`, it does not involve the GPU."""
        self.get_maximum(0)

    def average_tensor(self, tensor: Tensor) -> None:
        """Replace `tensor` with its mean over all ranks."""
        if self.world_size > 1:
            distributed.all_reduce(tensor.div_(self.world_size))

    def __str__(self) -> str:
        return f"{self.world_size} x {self.device.type}, in {str(self.dtype).partition('.')[2]}"


@contextmanager
def open_distributed_context(config: TrainingConfig) -> Iterator[DistributedContext]:
    if config.device == "cuda" and not torch.cuda.is_available():
        raise FlawlineError("PyTorch finds no CUDA device", "Install a CUDA build of torch, or set device=cpu.")
    if config.device != "cpu" and torch.cuda.is_available():
        device = torch.device("cuda", int(os.environ.get("LOCAL_RANK", 0)))
        torch.cuda.set_device(device)
        reduced_dtype = torch.bfloat16 if torch.cuda.is_bf16_supported(including_emulation=False) else torch.float16
    else:
        device = torch.device("cpu")
        reduced_dtype = torch.bfloat16 if torch.cpu._is_avx512_bf16_supported() else torch.float32
    dtype = reduced_dtype if config.amp else torch.float32
    world_size = int(os.environ.get("WORLD_SIZE", 1))
    with ExitStack() as exit_stack:
        if device.type == "cuda":
            exit_stack.enter_context(torch.backends.cudnn.flags(enabled=True, deterministic=True))
        else:
            exit_stack.enter_context(retain_freed_memory())
        if world_size > 1:  # other ranks block while rank 0 validates, which can exceed the default timeout
            distributed.init_process_group(
                GPU_BACKENDS if device.type == "cuda" else "gloo", timeout=timedelta(hours=2)
            )
            exit_stack.callback(distributed.destroy_process_group)
        yield DistributedContext(device, dtype, distributed.get_rank() if world_size > 1 else 0, world_size)
