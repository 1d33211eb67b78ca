"""Calibration scales: the quantizer with the least squared error on each scale group's activation histogram."""

from __future__ import annotations

import threading

import numpy as np
import onnx

from flawline.bundle.names import BOXES_TENSOR, INPUT_TENSOR, SCORES_TENSOR
from flawline.calib.execution import SubgraphSession
from flawline.calib.samples import CalibrationSample, sample_positions
from flawline.graph.onnx_utils import get_initializers
from flawline.graph.qdq_placement import plan_qdq_placement
from flawline.graph.quantization import INT8_MAX, INT8_MIN, ActivationQuantizer, QuantizationScheme, round_scale

# A value's bin is the top bits of its float32 pattern. Bins are then 0.4% wide at any magnitude, so one pass with no
# known maximum fills them, and the rounding error of a flat background, which is one narrow peak, is resolved.
_DROPPED_BITS = 15
_BIN_COUNT = 1 << (32 - _DROPPED_BITS)
_POSITION_COUNT = 512  # sampled from each feature map of each image
_RANGE_FRACTIONS = np.geomspace(1, 1 / 32, 240)  # candidate clipping ranges, relative to the observed range


class ActivationHistograms:
    """One histogram for each scale group. Memory does not depend on the number of images."""

    def __init__(self, model: onnx.ModelProto) -> None:
        self._groups = plan_qdq_placement(model.graph).groups
        output_names = [BOXES_TENSOR, SCORES_TENSOR, *self._groups]
        self._session = SubgraphSession(model.graph.node, get_initializers(model.graph), output_names, arena=True)
        self._counts = {group: np.zeros(_BIN_COUNT) for group in self._groups.values()}
        self._lock = threading.Lock()

    def add_image(self, image: np.ndarray) -> CalibrationSample:
        """Run the FP32 model on a network input, count its activations, and return it with the model's detections.

        Counts are integers, so concurrent calls give the same histograms in any order.
        """
        tensors = self._session.run({INPUT_TENSOR: image[None]})
        sample = CalibrationSample.from_outputs(image, tensors[BOXES_TENSOR][0], tensors[SCORES_TENSOR][0])
        rng = np.random.default_rng(int(image.sum()))
        sizes = sorted({tensors[name].shape[2:] for name in self._groups})
        positions = {size: sample_positions(sample, size, _POSITION_COUNT, rng) for size in sizes}
        for name, group in self._groups.items():
            rows, columns, repeats = positions[tensors[name].shape[2:]]
            bins = tensors[name][0][:, rows, columns].view(np.uint32) >> _DROPPED_BITS
            counts = np.bincount(bins.reshape(-1), np.broadcast_to(repeats, bins.shape).reshape(-1))
            with self._lock:
                self._counts[group][: len(counts)] += counts
        return sample

    def compute_quantizers(self, scheme: QuantizationScheme) -> dict[str, ActivationQuantizer]:
        """Return the quantizer of each scale group."""
        return {group: _find_min_mse_quantizer(counts, scheme) for group, counts in self._counts.items()}


def _find_min_mse_quantizer(counts: np.ndarray, scheme: QuantizationScheme) -> ActivationQuantizer:
    bins = np.flatnonzero(counts)
    centers = ((bins << _DROPPED_BITS) + (1 << (_DROPPED_BITS - 1))).astype(np.uint32).view(np.float32)
    low, high = min(float(centers.min()), 0), max(float(centers.max()), 0)
    if scheme.symmetric_activations:
        scales = round_scale(max(-low, high) / INT8_MAX * _RANGE_FRACTIONS).tolist()
        candidates = [ActivationQuantizer(scale) for scale in scales]
    else:
        scales = round_scale((high - low) / (INT8_MAX - INT8_MIN) * _RANGE_FRACTIONS).tolist()
        candidates = [
            ActivationQuantizer(scale, min(INT8_MIN + round(-minimum / scale), INT8_MAX))
            for scale, fraction in zip(scales, _RANGE_FRACTIONS)
            for minimum in (low, low * fraction)  # SiLU's outputs are dense at their minimum; signed ones are not
        ]
    weights = counts[bins].astype(np.float32)
    return min(dict.fromkeys(candidates), key=lambda x: (np.square(x.fake_quantize(centers) - centers) * weights).sum())
