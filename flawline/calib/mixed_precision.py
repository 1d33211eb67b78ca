"""Selecting the FP16 fallback layers of the TensorRT graph: the fewest that bring the output error within budget."""

from __future__ import annotations

import math
from collections import defaultdict
from typing import Collection, Sequence

import numpy as np
import onnx

from flawline.bundle.names import BOXES_TENSOR, INPUT_TENSOR, SCORES_TENSOR
from flawline.calib.execution import SubgraphSession, Tensors, get_subgraph_inputs, map_concurrently
from flawline.core.progress import track_progress
from flawline.graph.onnx_utils import count_macs, get_convolutions, get_descendants, get_initializers, infer_shapes
from flawline.graph.qdq import insert_activation_qdq
from flawline.graph.qdq_placement import QdqPlacement, plan_qdq_placement
from flawline.graph.quantization import ActivationQuantizer
from flawline.parity.anchor_metrics import CANDIDATE_SCORE

MIN_INT8_MAC_FRACTION = 0.9  # below it INT8 is hardly faster than FP16, and QAT is the better remedy
ERROR_PER_BUDGET = 0.05  # the output error allowed for each unit of mAP50-95 that may be lost
_MIN_ERROR_PER_COST = 3  # the fraction of the error that a group removes, over the fraction of the latency that it adds
_RANKING_FRACTION = 1 / 4  # of the images, those with the largest error, on which each layer group is measured
_REFORMAT_COST = 0.1  # the latency of converting every activation once, relative to running every convolution

LayerGroup = tuple[str, ...]  # convolutions with one input tensor, which stays quantized unless all of them leave INT8


def find_fp16_fallback_layers(
    model: onnx.ModelProto, quantizers: dict[str, ActivationQuantizer], images: Sequence[np.ndarray], budget: float
) -> list[str]:
    """`images` are network inputs from the training split. Errors of layer groups add up, so each is measured alone."""
    placement, max_error = plan_qdq_placement(model.graph), ERROR_PER_BUDGET * budget
    layers, inputs = placement.layers, [{INPUT_TENSOR: image[None]} for image in images]
    image_errors = _measure_image_errors(model, placement, quantizers, inputs)
    total_error = _compute_mean(image_errors)
    if total_error <= max_error:
        return []
    groups_by_input: dict[str, LayerGroup] = defaultdict(tuple)
    for node in get_convolutions(model.graph):
        if node.name in layers:
            groups_by_input[node.input[0]] += (node.name,)
    groups = list(groups_by_input.values())
    worst_indices = np.argsort([-errors.sum() for errors in image_errors], kind="stable")
    ranking_inputs = [inputs[index] for index in worst_indices[: math.ceil(len(inputs) * _RANKING_FRACTION)]]
    analyzer = _SensitivityAnalyzer(model, quantizers, ranking_inputs, groups)
    errors = dict(zip(groups, map_concurrently(analyzer.measure_error, track_progress(groups, "Ranking layers"))))
    selected = select_fp16_layers(errors, max_error * sum(errors.values()) / total_error, LatencyCostModel(model))
    return [name for name in layers if name in selected]


def select_fp16_layers(errors: dict[LayerGroup, float], max_error: float, costs: LatencyCostModel) -> set[str]:
    """Greedily select the group that removes the most error per added latency, until at most `max_error` remains."""
    errors, total_error = dict(errors), sum(errors.values())
    selected: set[str] = set()
    while sum(errors.values()) > max_error:
        error_per_cost = {
            group: error / total_error / costs.get_added_latency(selected, group)
            for group, error in errors.items()
            if costs.get_int8_mac_fraction({*selected, *group}) >= MIN_INT8_MAC_FRACTION
        }
        if max(error_per_cost.values(), default=0) < _MIN_ERROR_PER_COST:
            break
        best_group = max(error_per_cost, key=error_per_cost.__getitem__)
        selected.update(best_group)
        del errors[best_group]
    return selected


class LatencyCostModel:
    """The cost of FP16 fallback layers: slower arithmetic, and a reformat wherever INT8 and FP16 layers meet."""

    def __init__(self, model: onnx.ModelProto) -> None:
        self._int8_layers = set(plan_qdq_placement(model.graph).layers)
        self._macs = count_macs(model)
        shapes = infer_shapes(model)
        self._output_sizes = {node.name: int(np.prod(shapes[node.output[0]])) for node in get_convolutions(model.graph)}
        self._consumers: dict[str, set[str]] = defaultdict(set)  # of each convolution: the next convolutions
        producers: dict[str, set[str]] = defaultdict(set)  # of each tensor: the nearest convolutions
        for node in model.graph.node:
            sources = set().union(*(producers[name] for name in node.input))
            producers.update(dict.fromkeys(node.output, {node.name} if node.op_type == "Conv" else sources))
            for source in sources if node.op_type == "Conv" else ():
                self._consumers[source].add(node.name)

    def get_int8_mac_fraction(self, float_layers: Collection[str]) -> float:
        return sum(self._macs[name] for name in self._int8_layers.difference(float_layers)) / sum(self._macs.values())

    def get_added_latency(self, float_layers: set[str], group: LayerGroup) -> float:
        """Extending an FP16 subgraph costs less than starting one, and joining two costs least."""
        extended = {*float_layers, *group}
        mac_fraction = self.get_int8_mac_fraction(float_layers) - self.get_int8_mac_fraction(extended)
        reformat_fraction = self._get_reformat_fraction(extended) - self._get_reformat_fraction(float_layers)
        return max(mac_fraction + _REFORMAT_COST * reformat_fraction, mac_fraction / 2)

    def _get_reformat_fraction(self, float_layers: set[str]) -> float:
        int8_layers = self._int8_layers - float_layers
        reformatted_size = sum(
            self._output_sizes[name]
            for name, consumers in self._consumers.items()
            if any((consumer in int8_layers) != (name in int8_layers) for consumer in consumers)
        )
        return reformatted_size / sum(self._output_sizes.values())


class _SensitivityAnalyzer:
    """Measures the output error when only one of `groups` reads quantized activations.

    Weights stay in FP32, since reconstruction removes nearly all of their error. Only the nodes downstream of the group
    run, on cached FP32 tensors.
    """

    def __init__(
        self,
        model: onnx.ModelProto,
        quantizers: dict[str, ActivationQuantizer],
        inputs: Sequence[Tensors],
        groups: Sequence[LayerGroup],
    ) -> None:
        self._quantizers, self._initializers = quantizers, get_initializers(model.graph)
        self._subgraphs: dict[LayerGroup, tuple[QdqPlacement, list[onnx.NodeProto]]] = {}
        cached_names = [BOXES_TENSOR, SCORES_TENSOR]
        for group in groups:
            placement = plan_qdq_placement(model.graph, {x.name for x in get_convolutions(model.graph)} - set(group))
            nodes = get_descendants(model.graph, {node_name for node_name, _ in placement.edges})
            self._subgraphs[group] = placement, nodes
            cached_names += get_subgraph_inputs(nodes, self._initializers)
        session = SubgraphSession(model.graph.node, self._initializers, cached_names)
        self._references = list(map_concurrently(session.run, inputs))

    def measure_error(self, group: LayerGroup) -> float:
        """Return the mean error of the candidates."""
        placement, nodes = self._subgraphs[group]
        initializers = dict(self._initializers)
        nodes = insert_activation_qdq(nodes, placement, self._quantizers, initializers)
        output_names = [name for node in nodes for name in node.output if name in (BOXES_TENSOR, SCORES_TENSOR)]
        session = SubgraphSession(nodes, initializers, output_names, arena=True)
        return _compute_mean(
            [_compute_errors(tensors, {**tensors, **session.run(tensors)}) for tensors in self._references]
        )


def _compute_errors(reference: Tensors, actual: Tensors) -> np.ndarray:
    """Return each candidate's squared score error, plus the squared errors of its sides relative to the box size."""
    _, anchors, class_ids = np.nonzero(reference[SCORES_TENSOR] >= CANDIDATE_SCORE)
    boxes = reference[BOXES_TENSOR][0, anchors]
    sizes = np.tile(np.maximum(boxes[:, 2:] - boxes[:, :2], 1), 2)
    box_errors = np.square((actual[BOXES_TENSOR][0, anchors] - boxes) / sizes).sum(axis=1)
    return np.square((actual[SCORES_TENSOR] - reference[SCORES_TENSOR])[0, anchors, class_ids]) + box_errors


def _measure_image_errors(
    model: onnx.ModelProto, placement: QdqPlacement, quantizers: dict[str, ActivationQuantizer], inputs: list[Tensors]
) -> list[np.ndarray]:
    """Return the errors of each input's candidates when all activations are quantized."""
    initializers = get_initializers(model.graph)
    fp32, int8 = (
        SubgraphSession(nodes, initializers, [BOXES_TENSOR, SCORES_TENSOR], arena=True)
        for nodes in (model.graph.node, insert_activation_qdq(model.graph.node, placement, quantizers, initializers))
    )
    return list(map_concurrently(lambda tensors: _compute_errors(fp32.run(tensors), int8.run(tensors)), inputs))


def _compute_mean(image_errors: Sequence[np.ndarray]) -> float:
    errors = np.concatenate(image_errors)
    return float(errors.sum() / max(len(errors), 1))
