from types import SimpleNamespace

import pytest
import torch
from huggingface_hub.errors import LocalEntryNotFoundError
from safetensors.torch import save_file

from flawline.core.errors import FlawlineError
from flawline.core.lazy_imports import import_huggingface_hub
from flawline.data.loader import load_dataset
from flawline.model.checkpoint import load_checkpoint
from flawline.train import pretrained
from flawline.train.setup import create_training_setup
from tests.train.helpers import CPU_CONTEXT, make_network, parse_config


@pytest.fixture(scope="module")
def weights_directory(tmp_path_factory):
    """Fake MobileNetV4 weights under timm's names, in which every BatchNorm bias is 0.5."""
    backbone, tensors = make_network(backbone="mobilenetv4").backbone, {}
    for name, layer in backbone.get_pretrained_layers().items():
        torch.nn.init.constant_(layer.bn.bias, 0.5)
        for prefix, module in zip(backbone.get_timm_names(name), (layer.conv, layer.bn)):
            tensors.update(module.state_dict(prefix=f"{prefix}."))
    directory = tmp_path_factory.mktemp("weights")
    save_file(tensors, directory / "model.safetensors")
    return directory


@pytest.fixture
def fake_hub(monkeypatch, weights_directory):
    def get_metadata(url, timeout):
        hub.requests.append(url)
        if not hub.is_online:
            raise ConnectionError("no connection")

    def download_file(repository, filename, revision, local_files_only=False):
        if local_files_only and not hub.is_cached:
            raise LocalEntryNotFoundError(filename)
        assert local_files_only or hub.is_online
        return str(weights_directory / filename)

    hub = SimpleNamespace(is_online=True, is_cached=False, requests=[])
    monkeypatch.setattr(import_huggingface_hub(), "hf_hub_download", download_file)
    monkeypatch.setattr(import_huggingface_hub(), "get_hf_file_metadata", get_metadata)
    return hub


def select_backbone_name(*pairs, image_count=200):
    config, _ = pretrained.select_backbone(parse_config(pairs), image_count, CPU_CONTEXT)
    return config.network.get("backbone", "csp")


def test_small_dataset_starts_from_imagenet_weights(fake_hub, tiny_dataset):
    setup = create_training_setup(load_dataset(tiny_dataset), parse_config([]), CPU_CONTEXT)
    assert setup.config.network["backbone"] == "mobilenetv4" and len(fake_hub.requests) == 1
    assert all(
        (layer.bn.bias == 0.5).all() for layer in setup.checkpoint.network.backbone.get_pretrained_layers().values()
    )


def test_imagenet_lr_divisor_scales_weights_and_keeps_features(fake_hub, tiny_dataset):
    first, second = (
        create_training_setup(load_dataset(tiny_dataset), parse_config([pair]), CPU_CONTEXT).checkpoint.network.backbone
        for pair in ("imagenet_lr_divisor=1", "imagenet_lr_divisor=4")
    )
    torch.testing.assert_close(second["stem"].conv.weight, 4 * first["stem"].conv.weight)
    images = torch.rand(1, 3, 64, 64, generator=torch.Generator().manual_seed(0))
    torch.testing.assert_close(second.eval()(images), first.eval()(images), rtol=1e-3, atol=1e-4)


def test_frozen_stages_keep_their_weights(train_tiny):
    initial = train_tiny("initial", "epochs=1").last_checkpoint
    tuned = train_tiny("tuned", "epochs=1", "freeze=2", init=initial).last_checkpoint
    first, second = (dict(load_checkpoint(path).network.backbone.named_parameters()) for path in (initial, tuned))
    assert {name.partition(".")[0] for name in first if not torch.equal(first[name], second[name])} == {"p3", "p4"}
    with pytest.raises(FlawlineError, match="would keep random weights"):
        train_tiny("scratch", "freeze=2")


def test_hub_is_not_contacted_unless_needed(fake_hub, weights_directory):
    for pair in ("model=n", "width=0.125", "family=yolo11", "backbone=csp", "init=best.pt"):
        assert select_backbone_name(pair) == "csp"
    assert select_backbone_name(image_count=10**5) == "csp"
    assert select_backbone_name(f"imagenet_weights={weights_directory}", image_count=10**5) == "mobilenetv4"
    fake_hub.is_cached = True
    assert select_backbone_name() == "mobilenetv4" and not fake_hub.requests


def test_offline_run_warns_unless_the_backbone_was_named(fake_hub, caplog):
    fake_hub.is_online = False
    assert select_backbone_name() == "csp" and "from scratch" in caplog.text and "imagenet_weights" in caplog.text
    with pytest.raises(FlawlineError, match=r"resnet18.* cannot be downloaded \(no connection\)"):
        select_backbone_name("backbone=resnet18")


def test_invalid_weights_are_refused(tiny_dataset, weights_directory, tmp_path):
    dataset = load_dataset(tiny_dataset)
    (tmp_path / "pointer.safetensors").write_text("version https://git-lfs.github.com/spec/v1")
    for pairs, expected_message in (
        ([f"imagenet_weights={tmp_path}"], "model.safetensors cannot be read"),
        ([f"imagenet_weights={tmp_path / 'pointer.safetensors'}"], "does not hold the weights of timm/mobilenetv4"),
        ([f"imagenet_weights={weights_directory}", "backbone=resnet18"], "does not hold the weights of timm/resnet18"),
        ([f"imagenet_weights={weights_directory}", "backbone=csp"], "has no ImageNet weights"),
    ):
        with pytest.raises(FlawlineError, match=expected_message):
            create_training_setup(dataset, parse_config(pairs), CPU_CONTEXT)
