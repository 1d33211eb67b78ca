"""The data that `flawline inspect` prints. Imports are local, since a bundle's summary must not need torch."""

from __future__ import annotations

import dataclasses
from pathlib import Path
from typing import Any

import msgspec

from flawline.bundle.bundle import Bundle
from flawline.bundle.names import FP32_GRAPH
from flawline.core.image_io import read_image


def summarize_checkpoint(
    path: Path, size_hw: tuple[int, int] | None, image: Path | None, output_directory: Path
) -> dict[str, Any]:
    from flawline.model.checkpoint import load_checkpoint
    from flawline.model.feature_maps import draw_feature_maps
    from flawline.model.layer_summary import list_layers

    checkpoint = load_checkpoint(path)
    if size_hw:
        checkpoint.spec = msgspec.structs.replace(checkpoint.spec, size_hw=size_hw)
    architecture, spec = checkpoint.network.architecture, checkpoint.spec
    return {
        "classes": checkpoint.classes,
        "input": spec,
        "architecture": msgspec.structs.asdict(architecture),
        "layers": [dataclasses.asdict(layer) for layer in list_layers(architecture, spec.size_hw)],
        "levels": draw_feature_maps(checkpoint, read_image(image, spec.bit_depth), output_directory) if image else [],
    }


def summarize_bundle(directory: Path) -> dict[str, Any]:
    bundle = Bundle.open(directory)
    manifest = bundle.manifest
    import onnx

    from flawline.graph.onnx_utils import count_macs, get_initializers, infer_shapes

    graph = onnx.load_from_string(bundle.read_file(FP32_GRAPH))
    shapes, mac_counts, initializers = infer_shapes(graph), count_macs(graph), get_initializers(graph.graph)
    layers = [
        {
            "name": node.name,
            "kind": node.op_type,
            "input": shapes[node.input[0]][1:],
            "output": shapes[node.output[0]][1:],
            "parameters": sum(initializers[name].size for name in node.input if name in initializers),
            "multiply_adds": mac_counts[node.name],
        }
        for node in graph.graph.node
        if node.name in mac_counts
    ]
    return {
        "classes": manifest.classes,
        "input": manifest.input,
        "outputs": {value.name: shapes[value.name] for value in graph.graph.output},
        "thresholds": manifest.thresholds,
        "precisions": manifest.precisions,
        "verified": manifest.verified,
        "gate": [
            {"precision": result.precision, "backend": result.backend, "status": result.status}
            for result in manifest.gate
        ],
        "accuracy": manifest.accuracy,
        "layers": layers,
    }
