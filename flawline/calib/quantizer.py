"""The numerics of post-training quantization: from an FP32 graph and network inputs to both sets of INT8 parameters."""

from __future__ import annotations

from itertools import cycle, islice
from pathlib import Path
from typing import Sequence

import numpy as np
import onnx

from flawline.calib.activation_scales import ActivationHistograms
from flawline.calib.execution import map_concurrently
from flawline.calib.layer_reconstruction import ReconstructionTarget, reconstruct_layers
from flawline.calib.mixed_precision import find_fp16_fallback_layers
from flawline.calib.samples import crop_sample, read_network_inputs
from flawline.core.input_spec import InputSpec
from flawline.graph.onnx_utils import get_body_nodes, get_dims
from flawline.graph.qdq_placement import plan_qdq_placement
from flawline.graph.quantization import CPU_SCHEME, TENSORRT_SCHEME, Int8Model, read_conv_parameters
from flawline.runtime.backends.base import Backend

# These bound the memory, whatever the number of images.
_CROP_SIZE = 256
_MAX_STEM_VALUES = 64 * _CROP_SIZE**2 * 16  # crop pixels times the stem's channels: 64 crops for YOLOv8n
_MAX_PROBE_PIXELS = 12 * 640 * 640  # of the images on which the output error is measured


def get_crop_size(model: onnx.ModelProto) -> tuple[int, int]:
    """Return the (height, width) of the crops that weights are fitted on.

    A Reshape in the body, as in attention, fixes the input size, so such a model gets whole images.
    """
    _, height, width, _ = get_dims(model.graph.input[0])
    if any(node.op_type == "Reshape" for node in get_body_nodes(model.graph)):
        return height, width
    return min(height, _CROP_SIZE), min(width, _CROP_SIZE)


def quantize_model(
    model: onnx.ModelProto, fp32: Backend, spec: InputSpec, paths: Sequence[Path], budget: float
) -> Int8Model:
    """Compute activation scales, then FP16 fallback layers, then weights. The result is the same on any core count.

    `model` has batch size 1, and every prefix of `paths` should cover the defect classes.
    """
    placement, crop_size = plan_qdq_placement(model.graph), get_crop_size(model)
    stem_channels = len(read_conv_parameters(model)[placement.stem].weight)
    crop_count = int(np.clip(_MAX_STEM_VALUES // stem_channels // np.prod(crop_size), 16, 128))
    if crop_size == spec.size_hw and not spec.framing.may_tile:  # a repeated image would give an identical crop
        crop_count = min(crop_count, len(paths))
    probe_count = min(int(np.clip(_MAX_PROBE_PIXELS // np.prod(spec.size_hw), 4, 48)), len(paths))

    histograms, rng = ActivationHistograms(model), np.random.default_rng(0)
    repeated_paths = list(islice(cycle(paths), max(crop_count, len(paths))))
    images = read_network_inputs(fp32, spec, repeated_paths, "Collecting activation histograms")
    probe_images, crops = [], []
    for index, sample in enumerate(map_concurrently(histograms.add_image, images)):
        if index < probe_count:
            probe_images.append(sample.image)
        if index < crop_count:
            crops.append(crop_sample(sample, crop_size, rng))
    tensorrt_quantizers, cpu_quantizers = map_concurrently(histograms.compute_quantizers, (TENSORRT_SCHEME, CPU_SCHEME))
    del histograms

    float_layers = find_fp16_fallback_layers(model, tensorrt_quantizers, probe_images, budget)
    targets = [
        ReconstructionTarget(TENSORRT_SCHEME, plan_qdq_placement(model.graph, float_layers), tensorrt_quantizers),
        ReconstructionTarget(CPU_SCHEME, placement, cpu_quantizers),
    ]
    return Int8Model(*reconstruct_layers(model, targets, crops))
