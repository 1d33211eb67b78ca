"""Quantizing a network layer by layer, so that each layer compensates for the rounding errors before it."""

from __future__ import annotations

from functools import partial
from itertools import chain
from typing import Any, Callable, NamedTuple, Sequence, TypeVar

import numpy as np
import onnx
from threadpoolctl import threadpool_limits

from flawline.bundle.names import INPUT_TENSOR
from flawline.calib.execution import SubgraphSession, Tensors, map_concurrently
from flawline.calib.gptq import fit_layer
from flawline.calib.samples import CalibrationSample, SampledPositions, sample_positions
from flawline.core.progress import track_progress
from flawline.graph.onnx_utils import get_attributes, get_body_nodes, get_convolutions, get_initializers
from flawline.graph.qdq import insert_activation_qdq
from flawline.graph.qdq_placement import QdqPlacement
from flawline.graph.quantization import ActivationQuantizer, ConvParameters, QuantizationParams, QuantizationScheme

T = TypeVar("T")

_POSITION_COUNT = 10_000  # output positions that each layer is fitted to
_MAX_PATCH_VALUES = 10_000_000  # bounds the memory of their input patches in the widest layers
_SAMPLES_PER_TASK = 8  # a layer takes about as long on one sample as scheduling a task


class ReconstructionTarget(NamedTuple):
    """The activation quantization of a network whose weights are to be fitted."""

    scheme: QuantizationScheme
    placement: QdqPlacement
    quantizers: dict[str, ActivationQuantizer]


class _LayerOutputs(NamedTuple):
    """The FP32 outputs of one convolution at the sampled positions of all samples."""

    positions: Sequence[SampledPositions]  # for each sample
    values: np.ndarray  # (N, output channels)
    sample_weights: np.ndarray  # (N,), summing to 1


def reconstruct_layers(
    model: onnx.ModelProto, targets: Sequence[ReconstructionTarget], samples: Sequence[CalibrationSample]
) -> list[QuantizationParams]:
    """Run the FP32 network and each quantized one over `samples`, one convolution at a time, and fit its weights."""
    initializers = get_initializers(model.graph)
    fp32_run = _PartialRun(get_body_nodes(model.graph), initializers, samples)
    int8_runs = [_QuantizedRun(model, target, samples) for target in targets]
    with threadpool_limits(1):
        for layer_index, node in enumerate(track_progress(get_convolutions(model.graph), "Quantizing weights")):
            count = -(-min(_POSITION_COUNT, _MAX_PATCH_VALUES // initializers[node.input[1]][0].size) // len(samples))
            positions, values = zip(*fp32_run.run_next_layer(partial(_sample_output, samples, layer_index, count)))
            repeats = np.concatenate([sample_positions.repeats for sample_positions in positions])
            outputs = _LayerOutputs(positions, np.concatenate(values), repeats / repeats.sum())
            list(map_concurrently(partial(_QuantizedRun.fit_next_layer, outputs=outputs), int8_runs))
            for run in int8_runs:
                run.run_next_layer(lambda index, output: None)
    return [QuantizationParams(*target, run.layers) for target, run in zip(targets, int8_runs)]


def _sample_output(
    samples: Sequence[CalibrationSample], layer_index: int, count: int, sample_index: int, output: np.ndarray
) -> tuple[SampledPositions, np.ndarray]:
    rng = np.random.default_rng([layer_index, sample_index])
    positions = sample_positions(samples[sample_index], output.shape[1:], count, rng)
    return positions, output[:, positions.rows, positions.columns].T


class _PartialRun:
    """A network that is paused before a convolution on all samples, holding only the tensors that later nodes need."""

    def __init__(
        self, nodes: list[onnx.NodeProto], initializers: Tensors, samples: Sequence[CalibrationSample]
    ) -> None:
        self._pending_nodes, self._initializers = nodes, initializers
        self._tensors: list[Tensors] = [{INPUT_TENSOR: sample.image[None]} for sample in samples]
        self.run_next_layer(lambda index, output: None)  # the input's Cast and Transpose

    def run_next_layer(self, reduce_output: Callable[[int, np.ndarray], T]) -> list[T]:
        """Run up to the following convolution. Return `reduce_output(sample index, first node's output)` by sample."""
        pending = self._pending_nodes
        stop = next((index for index in range(1, len(pending)) if pending[index].op_type == "Conv"), len(pending))
        nodes, self._pending_nodes = pending[:stop], pending[stop:]
        live_names = {name for node in self._pending_nodes for name in node.input}
        first_output = nodes[0].output[0]
        output_names = [first_output, *(name for node in nodes for name in node.output if name in live_names)]
        session = SubgraphSession(nodes, self._initializers, output_names)

        def run_sample(index: int) -> T:
            tensors = {**self._tensors[index], **session.run(self._tensors[index])}
            self._tensors[index] = {name: tensor for name, tensor in tensors.items() if name in live_names}
            return reduce_output(index, tensors[first_output][0])

        indices = range(len(self._tensors))
        chunks = (indices[start : start + _SAMPLES_PER_TASK] for start in indices[::_SAMPLES_PER_TASK])
        return list(chain.from_iterable(map_concurrently(lambda chunk: list(map(run_sample, chunk)), chunks)))


class _QuantizedRun(_PartialRun):
    def __init__(
        self, model: onnx.ModelProto, target: ReconstructionTarget, samples: Sequence[CalibrationSample]
    ) -> None:
        initializers = get_initializers(model.graph)
        nodes = insert_activation_qdq(get_body_nodes(model.graph), target.placement, target.quantizers, initializers)
        super().__init__(nodes, initializers, samples)
        self._target = target
        self.layers: dict[str, ConvParameters] = {}

    def fit_next_layer(self, outputs: _LayerOutputs) -> None:
        """Replace the next convolution's parameters with ones that map its quantized input to `outputs`."""
        node = self._pending_nodes[0]
        input_name, weight_name, bias_name = node.input
        attributes: dict[str, Any] = get_attributes(node)
        patches = np.concatenate(
            [
                _gather_patches(tensors[input_name][0], attributes, positions)
                for tensors, positions in zip(self._tensors, outputs.positions)
            ]
        )
        weight_max = self._target.scheme.get_weight_max(self._target.placement, node.name)
        layer = self.layers[node.name] = _fit_groups(self._initializers[weight_name], patches, outputs, weight_max)
        self._initializers.update({weight_name: layer.weight, bias_name: layer.bias})


def _gather_patches(tensor: np.ndarray, attributes: dict[str, Any], positions: SampledPositions) -> np.ndarray:
    """Return the (N, kernel height, kernel width, channels) inputs of a convolution at these output positions."""
    (row_stride, column_stride), (top, left, bottom, right) = attributes["strides"], attributes["pads"]
    channels, height, width = tensor.shape
    padded = np.zeros((top + height + bottom, left + width + right, channels), np.float32)
    padded[top : top + height, left : left + width] = tensor.transpose(1, 2, 0)
    rows = positions.rows[:, None, None] * row_stride + np.arange(attributes["kernel_shape"][0])[:, None]
    columns = positions.columns[:, None, None] * column_stride + np.arange(attributes["kernel_shape"][1])
    return padded.reshape(-1, channels).take(rows * padded.shape[1] + columns, axis=0)


def _fit_groups(
    weight: np.ndarray, patches: np.ndarray, outputs: _LayerOutputs, weight_max: int | None
) -> ConvParameters:
    """Fit each group of a grouped convolution independently."""
    count = patches.shape[-1] // weight.shape[1]
    groups = zip(np.split(weight, count), np.split(patches, count, axis=-1), np.hsplit(outputs.values, count))
    layers = [fit_layer(*group, outputs.sample_weights, weight_max) for group in groups]
    scales = [layer.scales for layer in layers if layer.scales is not None]
    return ConvParameters(
        np.concatenate([layer.weight for layer in layers]),
        np.concatenate([layer.bias for layer in layers]),
        np.concatenate(scales) if scales else None,
    )
