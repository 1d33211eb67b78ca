"""A fake of Ultralytics' checkpoint format: modules with its class and attribute names, and no behavior."""

import sys
import types
from unittest import mock

import torch
from torch import nn

from benchmarks.seeded_weights import fill_seeded_weights
from flawline.model.attention import C2PSA, PSABlock
from flawline.model.blocks import C3, SPPF, Bottleneck, C2f, Conv, GhostConv
from flawline.model.network import Network

_FAKE_PACKAGE = types.ModuleType("fake_ultralytics")


def make_module(kind, **attributes):
    if not hasattr(_FAKE_PACKAGE, kind):
        setattr(_FAKE_PACKAGE, kind, type(kind, (nn.Module,), {"__module__": _FAKE_PACKAGE.__name__}))
    module = getattr(_FAKE_PACKAGE, kind)()
    for name, value in attributes.items():
        setattr(module, name, value)
    return module


def save_checkpoint(content, path):
    """The pickle names a package that cannot be imported when it is read."""
    with mock.patch.dict(sys.modules, {_FAKE_PACKAGE.__name__: _FAKE_PACKAGE}):
        torch.save(content, path)
    return path


def make_model(architecture, input_channels=3):
    """Return a model whose weights depend only on their state-dict names, as `benchmarks.import_parity` sets them."""
    network, family = Network(architecture), architecture.family
    stem, *stages = network.backbone.values()
    stem.conv.weight = nn.Parameter(stem.conv.weight[:, :input_channels].clone())
    layers, indices = [_convert_module(stem, family)], {}
    for level, stage in enumerate(stages, start=2):
        layers += _convert_module(stage, family)
        indices[level] = len(layers) - 1
    for name, fusion_block in [*network.neck.top_down.items(), *network.neck.bottom_up.items()]:
        level = int(name[1:])
        if isinstance(fusion_block.reduce, Conv):
            indices[level + 1] = len(layers)
            layers.append(_convert_module(fusion_block.reduce, family))
        layers += [_convert_module(fusion_block.resize, family), make_module("Concat", f=[-1, indices[level]])]
        indices[level] = len(layers)
        layers.append(_convert_module(fusion_block.block, family))
    head = make_module(
        "Detect",
        f=[indices[level] for level in architecture.level_range],
        nc=architecture.class_count,
        reg_max=architecture.reg_max,
        cv2=nn.ModuleList(_convert_module(head.box, family) for head in network.head.values()),
        cv3=nn.ModuleList(_convert_module(head.classes, family) for head in network.head.values()),
    )
    model = make_module("DetectionModel", model=nn.Sequential(*layers, head), names={0: "dent", 1: "pit"})
    fill_seeded_weights(model)
    return model


def _convert_module(module, family):
    def convert(**children):
        return {name: _convert_module(child, family) for name, child in children.items()}

    if isinstance(module, Conv):
        return make_module("Conv", conv=module.conv, bn=module.bn, act=module.activation)
    if isinstance(module, (nn.Sequential, nn.ModuleList)):
        return nn.Sequential(*(_convert_module(child, family) for child in module))
    if isinstance(module, GhostConv):
        return make_module("GhostConv", **convert(cv1=module.primary, cv2=module.cheap))
    if isinstance(module, Bottleneck) and family == "yolov8-ghost":
        layers = nn.Sequential(module.first, nn.Identity(), module.second)
        return make_module("GhostBottleneck", **convert(conv=layers), shortcut=nn.Identity())
    if isinstance(module, Bottleneck):
        return make_module("Bottleneck", **convert(cv1=module.first, cv2=module.second), add=module.shortcut)
    if isinstance(module, (C2f, C2PSA)):
        kind = "C2PSA" if isinstance(module, C2PSA) else "C2f" if family == "yolov8" else "C3k2"
        return make_module(
            kind, **convert(cv1=_stack_convs(module.bypass, module.enter), cv2=module.merge, m=module.chain)
        )
    if isinstance(module, C3):
        kind = {"yolov5u": "C3", "yolov8-ghost": "C3Ghost"}.get(family, "C3k")
        return make_module(kind, **convert(cv1=module.enter, cv2=module.bypass, cv3=module.merge, m=module.chain))
    if isinstance(module, SPPF):
        return make_module("SPPF", **convert(cv1=module.enter, cv2=module.merge), m=module.pool, add=module.shortcut)
    if isinstance(module, PSABlock):
        attention, feed_forward = module.attention, nn.Sequential(*module.feed_forward.children())
        qkv = _stack_convs(attention.query, attention.key, attention.value)
        heads = {"num_heads": attention.head_count, "key_dim": attention.key_channels}
        children = convert(qkv=qkv, proj=attention.project, pe=attention.position)
        attention = make_module("Attention", **children, **heads, scale=attention.key_channels**-0.5)
        return make_module("PSABlock", attn=attention, **convert(ffn=feed_forward), add=True)
    return module


def _stack_convs(*layers):
    stacked = Conv(layers[0].conv.in_channels, sum(layer.conv.out_channels for layer in layers), 1, "none")
    stacked.activation = layers[0].activation
    return stacked
