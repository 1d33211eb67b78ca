import itertools
import logging
from contextlib import nullcontext

import pytest
import torch
from torch import distributed
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from flawline.train import train_step as train_step_module
from flawline.train.config import TrainingConfig
from flawline.train.dataloader import Batch
from flawline.train.distributed import GPU_BACKENDS, DistributedContext
from flawline.train.train_step import TrainStep
from tests.train.fake_cuda_graph import install_fake_graph
from tests.train.helpers import make_batch, make_network, read_metrics


@pytest.fixture
def context(torch_device, monkeypatch):
    """The CPU with a fake graph, and then a GPU with a real one."""
    if torch_device.type == "cpu":
        install_fake_graph(monkeypatch)
    with torch.backends.cudnn.flags(enabled=True, deterministic=True):
        yield DistributedContext(torch_device, torch.float32 if torch_device.type == "cpu" else torch.bfloat16)


def make_train_step(context, uses_graph, **fields):
    train_step = TrainStep(make_network(**{"levels": (3, 4), **fields}), TrainingConfig(), context)
    train_step.graph.is_enabled = uses_graph
    return train_step


def make_random_batch(box_count, size=64):
    corners, sides = torch.rand(2, box_count, 2, generator=torch.Generator().manual_seed(box_count)) * size / 2
    batch = make_batch(*torch.cat([corners, corners + sides + 1], 1).tolist(), size=size)
    return batch._replace(images=batch.images.roll(box_count, 1))


def assert_same_state(actual, expected):
    torch.testing.assert_close(actual.get_state_tensors(), expected.get_state_tensors(), rtol=0, atol=0)
    assert actual.collect_losses() == expected.collect_losses()


def test_graph_trains_like_eager_steps_and_is_recaptured_when_needed(context):
    actual, expected = make_train_step(context, True), make_train_step(context, False)
    schedule = [  # box count, image size, box capacity, captures so far
        (3, 64, 64, 1),
        (64, 64, 64, 1),
        (0, 64, 64, 1),
        (65, 64, 130, 2),
        (5, 32, 64, 3),
        (6, 32, 64, 4),  # with frozen BatchNorm
        (2, 32, 64, 4),
    ]
    for index, (box_count, size, capacity, capture_count) in enumerate(schedule, 1):
        if index == 6:
            actual.freeze_batch_norm()
            expected.freeze_batch_norm()
        batch = make_random_batch(box_count, size)
        actual.step(batch, 0.001 * index)
        expected.step(batch.pad_targets(capacity), 0.001 * index)  # padding changes the rounding of sums
        assert actual.graph.capture_count == capture_count
    assert_same_state(actual, expected)
    assert actual.step_count == len(schedule)
    actual.close()


def test_graph_skips_non_finite_steps_and_is_not_checked_on_one(context, monkeypatch):
    factor, normalize_images = torch.ones((), device=context.device), train_step_module.normalize_images
    monkeypatch.setattr(train_step_module, "normalize_images", lambda images: normalize_images(images) * factor)
    actual, expected = make_train_step(context, True), make_train_step(context, False)
    for value, capture_count in ((torch.nan, 0), (1, 1), (torch.nan, 1), (1, 1)):
        factor.fill_(value)
        actual.step(make_random_batch(3), 0.001)
        expected.step(make_random_batch(3).pad_targets(64), 0.001)
        assert actual.graph.capture_count == capture_count
    assert_same_state(actual, expected)
    assert actual.step_count == 2
    actual.close()


@pytest.mark.parametrize(
    ("corrupt_update", "expected_message"),
    [
        (lambda update, is_finite: None, "differs from an eager step in the EMA"),
        (lambda update, is_finite: update(is_finite) if is_finite else None, "capture failed (called a synchronizing"),
    ],
)
def test_faulty_graph_falls_back_to_eager_steps(context, caplog, corrupt_update, expected_message):
    actual, expected = make_train_step(context, True), make_train_step(context, False)
    update, call_indices = actual.ema.update, itertools.count()
    # The capture follows two eager steps.
    actual.ema.update = lambda is_finite: (
        corrupt_update(update, is_finite) if next(call_indices) == 2 else update(is_finite)
    )
    batch = make_random_batch(3)
    for expected_batch in (batch.pad_targets(64), batch):
        actual.step(batch, 0.001)
        expected.step(expected_batch, 0.001)
    assert expected_message in caplog.text and caplog.text.count("without a CUDA graph") == 1
    assert not actual.graph.is_enabled and actual.graph.capture_count == 0
    assert_same_state(actual, expected)


class HostTransferDetector(TorchDispatchMode):
    """Fails on an operator with a CPU tensor. Fake and meta tensors refuse `item` and data-dependent shapes."""

    def __init__(self):
        super().__init__()
        self.operator_names = set()

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        name = operator.__name__.partition(".")[0]
        # These two update their arguments in place, and have no meta kernel.
        outputs = None if name in ("_fused_adamw_", "_amp_update_scale_") else operator(*args, **kwargs or {})
        tensors = [leaf for leaf in tree_leaves((args, kwargs, outputs)) if isinstance(leaf, torch.Tensor)]
        assert operator is not torch.ops.aten.lift_fresh.default, "torch.tensor() copies from the host"
        assert not any(tensor.is_cpu for tensor in tensors), operator
        self.operator_names.add(name)
        return outputs


def trace_step(device, dtype, **fields):
    """Return the names of the operators of one step."""
    with device:
        network, ema_network = make_network(**fields), make_network(**fields)
        indices = torch.zeros(64, dtype=torch.long)
        batch = Batch(torch.zeros((2, 64, 64, 3), dtype=torch.uint8), indices, torch.zeros(64, 4), indices)
    # Fake tensors support neither Module.to nor deepcopy.
    for layer in (layer for layer in network.modules() if isinstance(layer, torch.nn.Conv2d)):
        layer.weight = torch.nn.Parameter(layer.weight.detach().to(memory_format=torch.channels_last))
    network.to, network.__deepcopy__ = lambda *_, **__: network, lambda _: ema_network
    train_step = TrainStep(network, TrainingConfig(), DistributedContext(device, dtype))
    with HostTransferDetector() as detector:
        train_step.update_state(batch)
    return detector.operator_names


@pytest.mark.filterwarnings("ignore:.*Disabling autocast")
def test_step_on_fake_cuda_has_no_host_synchronization_or_data_dependent_shape(monkeypatch):
    """Autograd's engine needs a driver for CUDA tensors, so the next test traces the backward pass."""
    monkeypatch.setattr(torch.autograd, "grad", lambda loss, weights: list(map(torch.zeros_like, weights)))
    with FakeTensorMode(allow_fallback_kernels=False):
        operator_names = trace_step(torch.device("cuda", 0), torch.float16, levels=(2, 3), path="fpn", head="coupled")
    assert {"convolution", "topk", "_fused_adamw_", "_amp_update_scale_", "_foreach_add_"} <= operator_names


def test_backward_pass_reads_no_tensor_value(monkeypatch):
    monkeypatch.setattr(DistributedContext, "autocast", lambda _: nullcontext())
    operator_names = trace_step(torch.device("meta"), torch.float32, family="yolo26", reg_max=1, levels=(2, 2))
    assert {"convolution_backward", "index_add"} <= {name.rstrip("_") for name in operator_names}


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("dtype", "fields"),
    [
        (torch.float16, {}),
        (torch.float32, {"upsample": "bilinear", "levels": (2, 5), "block": "depthwise"}),
        (torch.bfloat16, {"upsample": "bilinear", "backbone": "mobilenetv4"}),
        (torch.bfloat16, {"family": "yolo26", "reg_max": 1, "levels": (3, 5)}),
    ],
)
def test_variants_learn_in_graph_without_synchronization(cuda_device, dtype, fields):
    train_step = make_train_step(DistributedContext(cuda_device, dtype), True, **fields)
    batch = make_batch((10, 12, 40, 50))
    try:
        for index in range(40):
            torch.cuda.set_sync_debug_mode("error" if train_step.graph.capture_count else "default")
            train_step.step(batch, 0.02 * (1 - index / 40))
    finally:
        torch.cuda.set_sync_debug_mode("default")
    losses = train_step.collect_losses()
    assert train_step.graph.capture_count == 1 and losses[-1][0] < losses[0][0] / 2
    train_step.close()


@pytest.mark.gpu
def test_graph_captures_nccl_collectives(cuda_device, tmp_path, monkeypatch):
    """The group has one rank, since NCCL needs a GPU for each. `world_size=2` makes the step call its collectives."""
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    monkeypatch.setenv("NCCL_SOCKET_IFNAME", "lo")
    distributed.init_process_group(GPU_BACKENDS, (tmp_path / "store").as_uri(), rank=0, world_size=1)
    train_step = make_train_step(DistributedContext(cuda_device, torch.bfloat16, world_size=2), True)
    try:
        for box_count in (3, 4, 70, 5):
            train_step.step(make_random_batch(box_count), 0.001)
        assert len(train_step.collect_losses()) == 4 and train_step.graph.capture_count == 2
    finally:
        train_step.close()
        distributed.destroy_process_group()


@pytest.mark.gpu
def test_gpu_run_captures_both_phases(cuda_device, train_tiny, tmp_path, caplog):
    caplog.set_level(logging.DEBUG, "flawline.train.step_graph")
    result = train_tiny("run", "device=cuda", "amp=on", "epochs=4", "crop=32", "finish=0.5", "mosaic=0.5")
    assert result.stop_reason == "finished" and len(read_metrics(tmp_path / "run")) == 4
    assert caplog.text.count("Captured a CUDA graph") == 2 and "without a CUDA graph" not in caplog.text
