"""Import of Ultralytics detection checkpoints: the Architecture is inferred from the pickled module tree."""

from __future__ import annotations

from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import nn

from flawline.core.errors import FlawlineError
from flawline.core.input_spec import PAD_GRAY, InputSpec, parse_size
from flawline.model.architecture import FAMILIES, Activation, Architecture, Family
from flawline.model.network import Network
from flawline.model.safe_unpickler import PickleStub
from flawline.model.ultralytics_weights import UnsupportedModelError, copy_head, copy_module, get_parameter

_DEFAULT_IMAGE_SIZE = 640
_FAMILY_BY_BLOCK: dict[str, Family] = {"C3k2": "yolo11", "C3Ghost": "yolov8-ghost", "C3": "yolov5u", "C2f": "yolov8"}
_ACTIVATION_BY_KIND: dict[str, Activation] = {"SiLU": "silu", "ReLU": "relu"}
# Prefixes of layer class names that identify an unsupported model. The first match counts.
_UNSUPPORTED_MODELS = {
    "Segment": "a segmentation model",
    "Pose": "a pose model",
    "OBB": "an oriented-box (OBB) model",
    "Classify": "a classification model",
    "RTDETRDecoder": "an RT-DETR model",
    "WorldDetect": "a YOLO-World model",
    "YOLOE": "a YOLOE model",
    "v10Detect": "a YOLOv10 model",
    "A2C2f": "a YOLO12 model",
    "RepNCSPELAN4": "a YOLOv9 model",
}
_REMEDY = (
    "YOLO11, YOLO26, YOLOv8, YOLOv8-ghost and YOLOv5u detection checkpoints can be imported, at any scale, with or "
    "without P2. Train a detector on the same data with `flawline train`."
)


class ImportedModel(NamedTuple):
    network: Network
    classes: list[str]
    spec: InputSpec


class _ExpectedLayer(NamedTuple):
    """One entry of Ultralytics' flat list of layers."""

    module: nn.Module | None  # None for a Concat
    sources: int | list[int] = -1  # the indices of its input layers; -1 is the previous one


def import_ultralytics(content: Any, path: Path) -> ImportedModel:
    """Convert `content`, the result of `read_archive` for `path`."""
    model = (content.get("ema") or content.get("model")) if isinstance(content, dict) else content
    if not isinstance(model, PickleStub):
        raise FlawlineError(
            "is neither a flawline nor an Ultralytics checkpoint (a bare state dict has no class names or input size)",
            "Give the best.pt or last.pt that training wrote.",
            path,
        )
    if model.get_child("model").kind == "DetectionModel":  # torch.save of the YOLO wrapper object
        model = model.get_child("model")
    layers = model.get_child("model").children
    try:
        network = Network(_infer_architecture(layers))
        with torch.no_grad():
            _copy_layers(network, layers)
    except UnsupportedModelError as error:
        raise FlawlineError(str(error), _REMEDY, path) from error
    names = model.fields["names"]
    classes = [str(names[index]) for index in range(len(names))]
    return ImportedModel(network, classes, InputSpec(_read_input_size(content, model), PAD_GRAY, bit_depth=8))


def _read_input_size(content: Any, model: PickleStub) -> tuple[int, int]:
    """A checkpoint stores `imgsz` in `train_args`; a whole saved model only in its `args`, a dict or a namespace."""
    size = None
    for arguments in (content.get("train_args") if isinstance(content, dict) else None, model.fields.get("args")):
        values = arguments.fields if isinstance(arguments, PickleStub) else arguments
        size = size or (values.get("imgsz") if isinstance(values, dict) else None)
    side = max(size) if isinstance(size, (list, tuple)) else size  # Ultralytics trains on squares of the longer side
    return parse_size(str(side or _DEFAULT_IMAGE_SIZE))


def _detect_family(layers: list[PickleStub]) -> Family:
    kinds = [layer.kind for layer in layers]
    for prefix, description in _UNSUPPORTED_MODELS.items():
        if any(kind.startswith(prefix) for kind in kinds):
            raise UnsupportedModelError(f"is {description}")
    if kinds[-1] == "Detect" and layers[-1].find_child("m") is not None:
        raise UnsupportedModelError("is an anchor-based model, such as the original YOLOv5")
    if kinds[-1] == "Detect" and "SPPF" in kinds[11:12]:
        raise UnsupportedModelError("has a P6 level, and the coarsest supported stride is 32")
    if kinds[-1] != "Detect" or "SPPF" not in kinds[9:10] or kinds[2] not in _FAMILY_BY_BLOCK:
        raise UnsupportedModelError("is a model with a custom layout")
    family = _FAMILY_BY_BLOCK[kinds[2]]
    return "yolo26" if family == "yolo11" and layers[9].fields.get("add") else family


def _infer_architecture(layers: list[PickleStub]) -> Architecture:
    family, head = _detect_family(layers), layers[-1]
    stem, sppf = layers[0], layers[9]
    if stem.kind != "Conv" or any(layers[index].find_child("m") is None for index in (4, 6)):
        raise UnsupportedModelError("is a model with a custom layout")
    if (activation_kind := stem.get_child("act").kind) not in _ACTIVATION_BY_KIND:
        raise UnsupportedModelError(f"uses the activation {activation_kind}, and only SiLU and ReLU are supported")
    stem_channels, input_channels = get_parameter(stem.get_child("conv"), "weight").shape[:2]
    if input_channels not in (1, 3):
        raise UnsupportedModelError(f"takes {input_channels} input channels, and only 1 or 3 are supported")
    upsampling_layers = [layer for layer in layers if layer.kind == "Upsample"]
    if len(upsampling_layers) not in (2, 3):
        raise UnsupportedModelError("is a model with a custom layout")
    width = stem_channels / 64
    p4_repeats = FAMILIES[family].backbone_repeats[2]
    return Architecture(
        class_count=int(head.fields["nc"]),
        depth=round(len(layers[6].get_child("m").children) / p4_repeats, 2),
        width=width,
        max_channels=round(len(get_parameter(sppf.get_child("cv2", "conv"), "weight")) / width),
        levels=(5 - len(upsampling_layers), 5),
        upsample="bilinear" if upsampling_layers[0].fields["mode"] == "bilinear" else "nearest",
        reg_max=int(head.fields["reg_max"]),
        activation=_ACTIVATION_BY_KIND[activation_kind],
        linear_sppf=family != "yolo26" and sppf.get_child("cv1", "act").kind == "Identity",
        family=family,
        nested_blocks=layers[2].get_child("m").children[0].kind == "C3k",
    )


def _list_expected_layers(network: Network) -> list[_ExpectedLayer]:
    """Return the layers of `network` as Ultralytics lists them. The last is the head."""
    layers: list[_ExpectedLayer] = []
    index_by_level = {}  # of the layer that gave the level's latest feature map
    for level, stage in enumerate(network.backbone.values(), start=1):
        layers += map(_ExpectedLayer, stage if isinstance(stage, nn.Sequential) else [stage])
        index_by_level[level] = len(layers) - 1
    fusion_block: Any
    for name, fusion_block in [*network.neck.top_down.items(), *network.neck.bottom_up.items()]:
        level = int(name[1:])
        if not isinstance(fusion_block.reduce, nn.Identity):
            index_by_level[level + 1] = len(layers)
            layers.append(_ExpectedLayer(fusion_block.reduce))
        concat = _ExpectedLayer(None, [-1, index_by_level[level]])
        layers += [_ExpectedLayer(fusion_block.resize), concat, _ExpectedLayer(fusion_block.block)]
        index_by_level[level] = len(layers) - 1
    return [
        *layers,
        _ExpectedLayer(network.head, [index_by_level[level] for level in network.architecture.level_range]),
    ]


def _copy_layers(network: Network, layers: list[PickleStub]) -> None:
    expected_layers = _list_expected_layers(network)
    if [layer.fields.get("f", -1) for layer in layers] != [layer.sources for layer in expected_layers]:
        raise UnsupportedModelError("is a model with a custom layout")
    for index, (source, (destination, _)) in enumerate(zip(layers, expected_layers)):
        try:
            if destination is network.head:
                copy_head(network, source)
            else:
                copy_module(destination, source)
        except UnsupportedModelError as error:
            family = network.architecture.family
            raise UnsupportedModelError(f"differs from {family} in layer {index} ({source.kind}): {error}") from error
