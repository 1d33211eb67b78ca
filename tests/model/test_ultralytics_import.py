import json
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn.utils.fusion import fuse_conv_bn_eval

from benchmarks.import_parity import RECORDED_ANCHORS, REFERENCE_PATH, compute_outputs
from flawline.core.errors import FlawlineError
from flawline.model.architecture import Architecture, get_model_fields
from flawline.model.checkpoint import load_checkpoint
from tests.model.fake_ultralytics import make_model, make_module, save_checkpoint

RECORDED_OUTPUTS = json.loads(REFERENCE_PATH.read_text())  # by Ultralytics, with `benchmarks.import_parity --record`
TINY_ARCHITECTURE = Architecture(2, width=0.125)


def make_named_model(name):
    fields = get_model_fields(name.removesuffix("-p2").removesuffix("-gray"))
    architecture = Architecture(2, levels=(2 if name.endswith("-p2") else 3, 5), **fields)
    return make_model(architecture, 1 if name.endswith("-gray") else 3)


def assert_recorded_outputs(model, name, tmp_path):
    path = save_checkpoint({"model": None, "ema": model}, tmp_path / "best.pt")
    actual, expected = compute_outputs(path, name.endswith("-gray"))[RECORDED_ANCHORS], np.array(RECORDED_OUTPUTS[name])
    np.testing.assert_allclose(actual[:, :4], expected[:, :4], atol=2e-3, rtol=1e-4)
    np.testing.assert_allclose(actual[:, 4:], expected[:, 4:], atol=5e-5, rtol=0)


@pytest.mark.parametrize("name", RECORDED_OUTPUTS)
def test_imported_outputs_match_recorded_ultralytics_outputs(name, tmp_path):
    assert_recorded_outputs(make_named_model(name), name, tmp_path)


def test_fused_checkpoint_with_only_one_to_one_head_is_imported(tmp_path):
    model = make_named_model("yolo26n").eval()
    for module in [module for module in model.modules() if hasattr(module, "bn")]:
        module.conv = fuse_conv_bn_eval(module.conv, module.bn)
        del module.bn
    head = model.model[-1]
    head.one2one_cv2, head.one2one_cv3, head.cv2, head.cv3 = head.cv2, head.cv3, None, None
    assert_recorded_outputs(model, "yolo26n", tmp_path)


@pytest.mark.parametrize(("name", "side", "first_class"), [("deeppcb", 640, "open"), ("neu-det", 224, "crazing")])
def test_real_checkpoint_is_imported(shared, name, side, first_class):
    checkpoint = load_checkpoint(shared / f"weights/{name}-yolov8n.pt")
    assert checkpoint.network.architecture == Architecture(6)
    assert (checkpoint.spec.size_hw, checkpoint.classes[0]) == ((side, side), first_class)


@pytest.mark.parametrize(
    ("arguments", "wrap", "expected_side"),
    [
        ({"imgsz": 224}, lambda model: model, 224),
        (SimpleNamespace(imgsz=[200, 96]), lambda model: {"model": model}, 224),
        ({"imgsz": 224}, lambda model: make_module("YOLO", model=model), 224),
        ({"imgsz": 640}, lambda model: {"model": model, "train_args": {"imgsz": 320}}, 320),
        (None, lambda model: model, 640),
    ],
)
def test_input_size_is_read_from_checkpoint_or_model(tmp_path, arguments, wrap, expected_side):
    model = make_model(TINY_ARCHITECTURE)
    model.args = arguments
    checkpoint = load_checkpoint(save_checkpoint(wrap(model), tmp_path / "best.pt"))
    assert checkpoint.spec.size_hw == (expected_side, expected_side)


@pytest.mark.parametrize(
    ("module_name", "attribute", "value", "expected_message"),
    [
        ("0", "act", nn.LeakyReLU(), "uses the activation LeakyReLU"),
        ("0", "conv", nn.Conv2d(4, 8, 3, 2, 1), "takes 4 input channels"),
        ("5", "act", nn.Hardswish(), r"layer 5 \(Conv\): it has the activation Hardswish"),
        ("5", "conv", nn.Conv2d(32, 48, 3, 2, 1), r"layer 5 \(Conv\): a weight has shape \[48, 32, 3, 3\]"),
        ("12.m.0", "add", True, "layer 12 .* shortcut"),
        ("11", "f", [-1, 5], "custom layout"),
        ("", "15", make_module("CBAM"), "it has a CBAM instead of a C2f"),
        ("", "11", make_module("SPPF"), "P6"),
        ("22", "m", nn.ModuleList(), "anchor-based"),
        ("", "22", make_module("Segment"), "a segmentation model"),
        ("", "22", make_module("Pose26"), "a pose model"),
        ("", "6", make_module("A2C2f"), "a YOLO12 model"),
    ],
)
def test_unsupported_model_is_refused_with_its_reason(tmp_path, module_name, attribute, value, expected_message):
    model = make_model(TINY_ARCHITECTURE)
    setattr(model.model.get_submodule(module_name), attribute, value)
    with pytest.raises(FlawlineError, match=rf"other\.pt .*{expected_message}"):
        load_checkpoint(save_checkpoint({"model": model}, tmp_path / "other.pt"))


def test_pickled_callables_are_not_called(tmp_path):
    class FileCreator:
        def __reduce__(self):
            return Path.touch, (tmp_path / "created",)

    torch.save({"model": FileCreator()}, tmp_path / "best.pt")
    with pytest.raises(FlawlineError):
        load_checkpoint(tmp_path / "best.pt")
    assert not (tmp_path / "created").exists()


def test_bare_state_dict_is_refused(tmp_path):
    torch.save(nn.Linear(1, 1).state_dict(), tmp_path / "state.pt")
    with pytest.raises(FlawlineError, match="bare state dict"):
        load_checkpoint(tmp_path / "state.pt")
