"""Recording PyTorch's outputs for the golden images, which the parity gate compares with on devices without torch."""

from __future__ import annotations

import heapq
from contextlib import ExitStack
from typing import Sequence

import numpy as np
import onnx
from torch import Tensor
from torch.nn import functional

from flawline.bundle.names import FP32_GRAPH, get_head_name
from flawline.bundle.writer import BundleWriter
from flawline.calib.image_attributes import ImageSummary
from flawline.core.image_io import read_image
from flawline.core.progress import track_progress
from flawline.core.tiling import generate_network_inputs
from flawline.graph.anomaly_head import find_feature_layers, read_head_parameters
from flawline.model.checkpoint import Checkpoint
from flawline.model.network import Network
from flawline.parity.golden import GoldenSample, write_golden

_TILE_COUNT = 24  # divided among the frames; each contributes its highest-scoring tiles


class _ReferenceModel:
    """PyTorch's network, and the anomaly head computed in numpy from PyTorch's features."""

    def __init__(self, bundle: BundleWriter, network: Network) -> None:
        self._network, self._layers, self._parameters = network, {}, None
        if bundle.manifest.anomaly:
            self._layers = find_feature_layers(onnx.load_from_string(bundle.read_file(FP32_GRAPH)))
            self._parameters = read_head_parameters(onnx.load_from_string(bundle.read_file(get_head_name(FP32_GRAPH))))

    def compute_outputs(self, image: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray | None]:
        pooled: list[Tensor] = []
        with ExitStack() as exit_stack:
            for name, (size, _) in self._layers.items():

                def pool_input(_: object, inputs: tuple[Tensor], size: int = size) -> None:
                    pooled.append(functional.avg_pool2d(inputs[0], size)[0].flatten(1))

                exit_stack.enter_context(self._network.get_submodule(name).register_forward_pre_hook(pool_input))
            boxes, scores = self._network.predict_raw(image[None])
        if not pooled:
            return boxes[0], scores[0], None
        features = np.concatenate([tensor.cpu().numpy() for tensor in pooled]).T
        maps = [self._parameters.compute_scores(features).max(axis=0)] if self._parameters else []
        return boxes[0], scores[0], np.concatenate([features.mean(axis=0, dtype=np.float64), *maps])


def record_golden_outputs(bundle: BundleWriter, checkpoint: Checkpoint, images: Sequence[ImageSummary]) -> None:
    """Write `golden/`, and mark the bundle as verified if the outputs have a detection of a defect class."""
    spec, thresholds = bundle.manifest.input, bundle.manifest.thresholds
    is_defect = ~np.isin(np.arange(len(thresholds.conf)), thresholds.benign)
    samples: list[GoldenSample] = []
    reference = _ReferenceModel(bundle, checkpoint.network)
    for image in track_progress(images, "Recording the golden outputs"):
        tiles = []
        for network_input, _ in generate_network_inputs(read_image(image.path, spec.bit_depth), spec):
            outputs = reference.compute_outputs(network_input)
            tiles.append(GoldenSample(image.path.name, set(image.image_hashes), network_input, *outputs))
        tile_count = max(1, _TILE_COUNT // len(images))
        samples += heapq.nlargest(tile_count, tiles, key=lambda tile: tile.scores[:, is_defect].max())
    write_golden(bundle, samples)
    conf = np.array(thresholds.conf, np.float32)
    bundle.update_manifest(verified=any((sample.scores >= conf)[:, is_defect].any() for sample in samples))
