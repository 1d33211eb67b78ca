import pytest
import torch

from flawline.data.demo import generate_demo_dataset
from flawline.train import pipeline
from flawline.train.config import parse_setting_pairs
from tests.train.helpers import TINY_SETTINGS


@pytest.fixture(scope="session")
def tiny_dataset(tmp_path_factory):
    """16 training images of 64 px: enough to exercise a run, but not to converge."""
    return generate_demo_dataset(tmp_path_factory.mktemp("parts"), train=16, val=4, size=64)


@pytest.fixture
def train_tiny(tiny_dataset, tmp_path, monkeypatch):
    """`train_tiny(name, "key=value", ...)` trains a tiny network into tmp_path / name, without plots."""
    monkeypatch.setattr(pipeline, "_draw_plots", lambda *_: None)

    def run_training(name, *pairs, data=tiny_dataset, **options):
        return pipeline.train_model(data, tmp_path / name, **parse_setting_pairs([*TINY_SETTINGS, *pairs]), **options)

    return run_training


@pytest.fixture
def cuda_device():
    if not torch.cuda.is_available():
        pytest.skip("PyTorch finds no CUDA device")
    return torch.device("cuda", 0)


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def torch_device(request):
    return torch.device("cpu") if request.param == "cpu" else request.getfixturevalue("cuda_device")
