import numpy as np
import pytest
import torch

from flawline.core.detections import Detections
from flawline.data.dataset import Sample
from flawline.model.blocks import Conv
from flawline.model.network import normalize_images
from flawline.train.distillation import blend_teacher_boxes
from flawline.train.pruning import DependencyGraph, copy_pruned_weights
from flawline.train.reconstruction import refit_pruned_weights
from tests.train.helpers import make_network


def make_perturbed_network(**fields):
    network = make_network(**fields)
    for weight in network.parameters():
        weight.data += 0.1 * torch.randn_like(weight)
    return network


@pytest.mark.parametrize(
    "fields",
    [
        {},
        {"fusion": "add", "levels": (2, 4)},
        {"head": "coupled", "depth": 0.67},
        {"family": "yolo26", "levels": (3, 4)},
        {"family": "yolov5u"},
    ],
)
def test_pruning_zeroed_channels_preserves_outputs(fields):
    """Each layer has different zeroed channels, so every Concat and Add must be traced correctly."""
    wide, narrow = make_perturbed_network(width=0.25, **fields), make_network(width=0.125, **fields)
    source, target, channel_orders = DependencyGraph(wide), DependencyGraph(narrow), {}
    for name, layer in source.layers.items():
        if isinstance(layer, Conv):
            zeroed_channels = channel_orders.setdefault(
                source.group_root[name], torch.randperm(source.get_channel_count(name))
            )[target.get_channel_count(name) :]
            layer.bn.weight.data[zeroed_channels] = layer.bn.bias.data[zeroed_channels] = 0
    assert copy_pruned_weights(wide, narrow) == 1
    x = torch.rand(2, 3, 64, 64)
    expected, actual = wide(x), narrow(x)
    assert expected.class_logits.std(1).min() > 0.1
    torch.testing.assert_close(actual.class_logits, expected.class_logits, atol=1e-3, rtol=0)
    torch.testing.assert_close(actual.box_logits, expected.box_logits, atol=1e-3, rtol=0)


@pytest.mark.parametrize("family", ["yolo26", "yolov8-ghost"])
def test_attention_and_depthwise_layers_are_inherited(family):
    source = make_perturbed_network(family=family, width=0.25)
    target, narrow = make_network(family=family, width=0.25), make_network(family=family, width=0.125)
    assert copy_pruned_weights(source, target) == copy_pruned_weights(source, narrow) == 1
    torch.testing.assert_close(target.state_dict(), source.state_dict())


@pytest.mark.parametrize("fields", [{"block": "ghost"}, {"block": "depthwise", "head": "stem"}, {"depth": 1}])
def test_pruning_skips_incompatible_layers(fields):
    source, target = make_perturbed_network(**fields), make_network(levels=(3, 4), reg_max=8)
    bins = target.head["p3"].box[-1].bias.clone()
    assert 0.3 < copy_pruned_weights(source, target) < 1
    assert torch.equal(target.backbone["stem"].conv.weight, source.backbone["stem"].conv.weight)
    assert torch.equal(target.head["p3"].box[-1].bias, bins)


@pytest.mark.parametrize(
    ("fields", "source_backbone"),
    [
        ({}, "csp"),
        ({"family": "yolo26"}, "csp"),
        ({"family": "yolov8-ghost"}, "csp"),
        ({}, "resnet18"),
        ({}, "mobilenetv4"),
        ({"backbone": "mobilenetv4"}, "mobilenetv4"),
    ],
)
def test_refit_reduces_error_of_pruned_network(fields, source_backbone):
    source = make_perturbed_network(**{**fields, "backbone": source_backbone}, width=0.125)
    target = make_network(**fields, width=0.0625, levels=(3, 4), activation="relu", path="fpn", reg_max=8)
    images = torch.randint(0, 256, (32, 8, 8, 3), dtype=torch.uint8).repeat_interleave(8, 1).repeat_interleave(8, 2)
    for layer in source.modules():
        layer.momentum = 1  # so that one batch sets BatchNorm's statistics
    source.train()(normalize_images(images))

    @torch.no_grad()
    def compute_error():
        expected, actual = (net.eval().compute_logits(normalize_images(images))[0][1] for net in (source, target))
        return float((actual - expected).square().mean() / expected.var((0, 2, 3)).mean())

    copy_pruned_weights(source, target)
    pruned_error = compute_error()
    refit_pruned_weights(source, target, images)
    assert compute_error() < 1 < pruned_error  # 1 is the error of a constant output


def test_refit_preserves_identical_network():
    source, target = make_perturbed_network(levels=(3, 4)), make_network(levels=(3, 4))
    images = torch.randint(0, 256, (2, 64, 64, 3), dtype=torch.uint8)  # fewer positions than a layer has inputs
    copy_pruned_weights(source, target)
    refit_pruned_weights(source, target, images)
    x = torch.rand(2, 3, 64, 64)
    torch.testing.assert_close(target(x).class_logits, source(x).class_logits, atol=0.01, rtol=0.01)


def test_distillation_changes_only_matched_boxes():
    labels = np.array([[10, 10, 30, 30], [50, 10, 70, 30], [100, 50, 140, 90]], np.float32)
    teacher_boxes = np.array([[102, 50, 144, 90], [50, 10, 72, 30], [160, 0, 190, 30]], np.float32)
    detections = Detections(teacher_boxes, np.array([0.9, 0.8, 0.7]), np.array([1, 1, 0]))
    sample = Sample("a.png", labels / (200, 100, 200, 100), np.array([0, 0, 1]))
    blended = blend_teacher_boxes(sample, detections, (100, 200, 3), 0.5).get_pixel_labels((100, 200))
    np.testing.assert_allclose(blended.boxes, [*labels[:2], [101, 50, 142, 90]], atol=1e-4)
    np.testing.assert_allclose(sample.get_pixel_labels((100, 200)).boxes, labels, atol=1e-4)
