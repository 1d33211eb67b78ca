import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from flawline.core.errors import FlawlineError
from flawline.model.checkpoint import load_checkpoint
from flawline.train import train_step as train_step_module
from flawline.train.config import TrainingConfig
from flawline.train.distributed import DistributedContext
from flawline.train.optimizer import orthogonalize_matrices
from flawline.train.train_step import TrainStep
from tests.train.helpers import CPU_CONTEXT, make_batch, make_network

VARIANTS = st.fixed_dictionaries(
    {
        "family": st.sampled_from(["yolov8", "yolo11", "yolo26", "yolov5u", "yolov8-ghost"]),
        "nested_blocks": st.booleans(),
        "fusion": st.sampled_from(["concat", "add"]),
        "path": st.sampled_from(["pan", "fpn"]),
        "project": st.booleans(),
        "upsample": st.sampled_from(["nearest", "bilinear"]),
        "levels": st.sampled_from([(low, high) for low in range(2, 6) for high in range(low, 6)]),
        "block": st.sampled_from(["c2f", "ghost", "depthwise"]),
        "head": st.sampled_from(["decoupled", "stem", "coupled"]),
        "reg_max": st.sampled_from([1, 2, 7, 16]),
        "activation": st.sampled_from(["silu", "relu"]),
        "depth": st.sampled_from([0.1, 0.33, 0.6]),
        "width": st.sampled_from([0.01, 0.06, 0.09]),
    }
)


def run_step(train_step, batch, lr):
    """Return the loss terms, or None if the step was skipped."""
    train_step.step(batch, lr)
    return next(map(torch.tensor, train_step.collect_losses()), None)


@settings(max_examples=20, derandomize=True, deadline=None, database=None)
@given(VARIANTS)
def test_every_variant_has_gradients_in_every_layer(fields):
    train_step, batch = (
        TrainStep(make_network(**fields), TrainingConfig(), CPU_CONTEXT),
        make_batch((10, 12, 40, 50), (44, 40, 60, 58)),
    )
    losses = [run_step(train_step, batch, 0.002) for _ in range(2)]
    assert all(terms is not None and terms[0] > 0 for terms in losses)
    for name, weight in train_step.network.named_parameters():
        assert weight.grad is not None and weight.grad.isfinite().all(), name
        assert weight.grad.any() or ".box." in name, name  # a level may have had no positive anchor


@pytest.mark.parametrize(
    ("fields", "dtype"),
    [
        ({"block": "depthwise", "fusion": "add", "head": "coupled"}, torch.float32),
        ({"block": "ghost", "path": "fpn", "reg_max": 1, "activation": "relu"}, torch.float32),
        ({"family": "yolo26", "reg_max": 1, "levels": (4, 5)}, torch.float32),
        ({}, torch.bfloat16),
    ],
)
def test_network_overfits_one_batch(fields, dtype):
    train_step = TrainStep(
        make_network(**{"levels": (3, 4), **fields}), TrainingConfig(), DistributedContext(CPU_CONTEXT.device, dtype)
    )
    batch = make_batch((10, 12, 40, 50))
    box_losses = [run_step(train_step, batch, 0.02 * (1 - step / 25))[0] for step in range(25)]
    assert box_losses[-1] < box_losses[0] / 2


def test_batch_without_boxes_has_only_class_loss():
    train_step = TrainStep(make_network(), TrainingConfig(), CPU_CONTEXT)
    terms = run_step(train_step, make_batch(), 0.001)
    assert terms[0] == terms[2] == 0 < terms[1]


def test_frozen_parameters_are_not_updated():
    network = make_network()
    weight = network.backbone["stem"].requires_grad_(False).conv.weight
    expected = weight.clone()
    assert run_step(TrainStep(network, TrainingConfig(), CPU_CONTEXT), make_batch((10, 12, 40, 50)), 0.01) is not None
    assert torch.equal(weight, expected)


@pytest.mark.parametrize("shape", [(2, 16, 72), (1, 40, 8)])
def test_orthogonalization_equalizes_singular_values(shape):
    matrices = torch.randn(shape, generator=torch.Generator().manual_seed(0)) * torch.logspace(0, 1, shape[2])
    left, _, right = torch.linalg.svd(matrices, full_matrices=False)
    values = left.mT @ orthogonalize_matrices(matrices) @ right.mT
    assert (values - torch.eye(min(shape[1:]))).abs().max() < 0.35


@pytest.mark.parametrize("rank", [0, 1, 32])
def test_combined_iterations_match_separate_ones(rank):
    generator = torch.Generator().manual_seed(0)
    matrices = torch.randn(2, 32, rank, generator=generator) @ torch.randn(2, rank, 288, generator=generator)
    expected = orthogonalize_matrices(matrices.double()).float()  # only float32 combines them
    torch.testing.assert_close(orthogonalize_matrices(matrices), expected, rtol=0, atol=1e-4)


def test_released_optimizer_state_is_restored():
    """Version 0.1.0 stored the state dicts of two `torch.optim` optimizers, which number parameters in module order."""
    train_step = TrainStep(make_network(levels=(3, 3)), TrainingConfig(), CPU_CONTEXT)
    weights = dict(train_step.network.named_parameters())
    muon_weights = [weight for name, weight in weights.items() if name.endswith("conv.weight")]
    adamw = torch.optim.AdamW([weight for name, weight in weights.items() if not name.endswith("conv.weight")])
    run_step(train_step, make_batch((10, 12, 40, 50)), 0.01)
    adamw.step()
    muon_state = {index: {"velocity": torch.rand(weight.shape).flatten(1)} for index, weight in enumerate(muon_weights)}
    expected = [muon_state, adamw.state_dict()["state"]]
    train_step.load_state_dict({**train_step.state_dict(), "optimisers": [{"state": muon_state}, adamw.state_dict()]})
    actual = [state["state"] for state in train_step.state_dict()["optimisers"]]
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


def inject_nan(monkeypatch, steps):
    """Make the images NaN at these `steps`, which corrupts BatchNorm's statistics as well as the loss."""
    normalize_images, counter = train_step_module.normalize_images, iter(range(10**6))
    monkeypatch.setattr(
        train_step_module,
        "normalize_images",
        lambda x: normalize_images(x) * (torch.nan if next(counter) in steps else 1),
    )


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_skipped_step_changes_only_loss_scale(monkeypatch, torch_device, dtype):
    train_step = TrainStep(
        make_network(levels=(3, 3)), TrainingConfig(cuda_graph=False), DistributedContext(torch_device, dtype)
    )
    train_step.load_state_dict({**train_step.state_dict(), "scaler": {"scale": 4.0, "_growth_tracker": 0}})
    inject_nan(monkeypatch, [1])
    batch, state = make_batch((4, 4, 20, 24), size=32), train_step.get_state_tensors()
    assert run_step(train_step, batch, 0.01) is not None
    names = ["weights", "velocity", "exp_avg", "exp_avg_sq", "step", "EMA"]
    expected = [[tensor.clone() for tensor in state[name]] for name in names]
    assert run_step(train_step, batch, 0.01) is None
    torch.testing.assert_close([state[name] for name in names], expected, rtol=0, atol=0)
    assert train_step.state_dict()["steps"] == 1
    assert train_step.state_dict()["scaler"].get("scale") == (2 if dtype == torch.float16 else None)
    assert run_step(train_step, batch, 0.01) is not None


def test_single_nan_step_is_skipped_and_logged(train_tiny, monkeypatch, caplog):
    inject_nan(monkeypatch, [1])
    result = train_tiny("run", "epochs=2")
    assert result.stop_reason == "finished" and caplog.text.count("Skipped a step") == 1
    load_checkpoint(result.best_checkpoint)  # refuses weights that are not finite


def test_persistent_nan_raises_and_keeps_finite_weights(train_tiny, monkeypatch, tmp_path):
    inject_nan(monkeypatch, range(2, 1000))
    with pytest.raises(FlawlineError, match="NaN or infinite 20 times in a row"):
        train_tiny("run", "epochs=20")
    state = load_checkpoint(tmp_path / "run" / "last.pt").resume["learner"]
    assert all(tensor.isfinite().all() for tensor in state["weights"].values())


def test_short_run_of_only_nan_steps_raises(train_tiny, monkeypatch, tmp_path):
    inject_nan(monkeypatch, range(1000))
    with pytest.raises(FlawlineError, match="NaN"):
        train_tiny("run", "epochs=2")
    assert not (tmp_path / "run" / "best.pt").exists()
