"""Structured channel pruning: a smaller network is initialized with a larger one's most important channels."""

from __future__ import annotations

import operator
from functools import partial
from typing import cast

import torch
from torch import Tensor, fx, nn

from flawline.model.blocks import Conv
from flawline.model.network import Network

_IMAGE = "image"


class DependencyGraph:
    """The producers of each convolution's input channels, and the groups of layers that must be pruned alike."""

    def __init__(self, network: Network) -> None:
        self.layers: dict[str, nn.Module] = {}
        self.sources: dict[str, list[str]] = {}  # in the order in which they are concatenated
        self.group_root = {_IMAGE: _IMAGE}  # the layers with one root share one selection of channels
        self.ordered_layers: set[str] = set()  # channel positions matter, so only trailing channels can be removed
        producers: dict[fx.Node, list[str]] = {}
        for node in _Tracer().trace(_LogitsModule(network)).nodes:
            # A tensor method, such as reshape, takes its channels from its first argument only.
            input_nodes = node.all_input_nodes[:1] if node.op == "call_method" else node.all_input_nodes
            inputs = [name for input_node in input_nodes for name in producers[input_node]]
            name = str(node.target).partition(".")[2]
            if node.op == "call_module" and isinstance(layer := network.get_submodule(name), (Conv, nn.Conv2d)):
                self.layers[name], self.sources[name], self.group_root[name] = layer, inputs, name
                if self.is_depthwise(name):
                    self._merge_groups([*inputs, name])
                inputs = [name]
            elif node.target is operator.add:
                self._merge_groups(inputs)
                inputs = min((producers[input_node] for input_node in reversed(input_nodes)), key=len)
            elif node.target is torch.matmul:  # attention, whose channels are grouped by head
                self.ordered_layers.update(inputs)
                inputs = producers[input_nodes[1]]
            producers[node] = inputs or [_IMAGE]

    def _merge_groups(self, names: list[str]) -> None:
        """Couple two layers channel by channel. More `names` mean that an operand is a concatenation."""
        if len(names) > 2:
            self.ordered_layers.update(names)
            return
        root, merged_root = (self.group_root[name] for name in names)
        self.group_root.update({name: root for name, other in self.group_root.items() if other == merged_root})

    def _get_convolution(self, name: str) -> nn.Conv2d:
        layer = self.layers[name]
        return cast(nn.Conv2d, layer.conv if isinstance(layer, Conv) else layer)

    def get_weight(self, name: str) -> Tensor:
        return self._get_convolution(name).weight

    def is_depthwise(self, name: str) -> bool:
        return self._get_convolution(name).groups > 1

    def get_channel_count(self, name: str) -> int:
        return 3 if name == _IMAGE else len(self.get_weight(name))

    def get_input_slices(self, name: str) -> list[tuple[str, Tensor]]:
        """Return each producer of layer `name` with the view of the weight that reads it; [] if `name` is depthwise."""
        if self.is_depthwise(name):
            return []
        channel_counts = [self.get_channel_count(source) for source in self.sources[name]]
        return list(zip(self.sources[name], self.get_weight(name).split(channel_counts, 1)))


class _LogitsModule(nn.Module):
    def __init__(self, network: Network) -> None:
        super().__init__()
        self.network = network

    def forward(self, x: Tensor) -> list[tuple[Tensor, Tensor]]:
        return self.network.compute_logits(x)


class _Tracer(fx.Tracer):
    def is_leaf_module(self, m: nn.Module, module_qualified_name: str) -> bool:
        return isinstance(m, Conv) or super().is_leaf_module(m, module_qualified_name)


@torch.no_grad()
def copy_pruned_weights(source: Network, target: Network) -> float:
    """Copy the most important channels of each layer that has the same name and producers in both networks.

    Other weights of `target` are unchanged. Returns the fraction of its convolution weights that was copied.
    """
    source_graph, target_graph = DependencyGraph(source), DependencyGraph(target)
    select_channels = partial(_select_channels, source_graph, target_graph, _rank_channels(source_graph))
    copied_count = 0
    for name, layer in target_graph.layers.items():
        if not _are_compatible(source_graph, target_graph, name):
            continue
        keep_indices, source_slices = select_channels(name), source_graph.get_input_slices(name)
        copies = []  # (destination, values)
        if target_graph.is_depthwise(name):
            copies.append((target_graph.get_weight(name), source_graph.get_weight(name)[keep_indices]))
        for producer, destination in target_graph.get_input_slices(name):
            if producer in (producers := [source_name for source_name, _ in source_slices]):
                # SPPF concatenates one producer several times, so its slices are consumed in order.
                _, source_slice = source_slices.pop(producers.index(producer))
                copies.append((destination, source_slice[keep_indices][:, select_channels(producer)]))
        for destination, values in copies:
            destination[: len(values), : values.shape[1]] = values
            copied_count += values.numel()
        for key, vector in layer.state_dict().items():
            if copies and vector.ndim == 1:
                vector[: len(keep_indices)] = source_graph.layers[name].state_dict()[key][keep_indices]
    return copied_count / sum(target_graph.get_weight(name).numel() for name in target_graph.layers)


@torch.no_grad()
def match_output_channels(source: Network, target: Network) -> dict[str, Tensor]:
    """Map each dense layer of `target` that has a counterpart in `source` to its channels' indices there."""
    source_graph, target_graph = DependencyGraph(source), DependencyGraph(target)
    ranking, channel_indices = _rank_channels(source_graph), {}
    for name, layer in target_graph.layers.items():
        if type(source_graph.layers.get(name)) is not type(layer) or target_graph.is_depthwise(name):
            continue
        source_count, target_count = source_graph.get_channel_count(name), target_graph.get_channel_count(name)
        if isinstance(layer, Conv) and source_count >= target_count:
            channel_indices[name] = _select_channels(source_graph, target_graph, ranking, name)
        elif source_count == target_count:
            channel_indices[name] = torch.arange(target_count)
        elif source_count > target_count > 4:  # fewer DFL bins: each of the 4 sides keeps its shortest distances
            channel_indices[name] = torch.arange(source_count).view(4, -1)[:, : target_count // 4].flatten()
    return channel_indices


def _select_channels(source: DependencyGraph, target: DependencyGraph, ranking: dict[str, Tensor], name: str) -> Tensor:
    """A layer that is not narrowed keeps its channel order, which output layers require."""
    if source.get_channel_count(name) <= target.get_channel_count(name):
        return torch.arange(source.get_channel_count(name))
    return ranking[source.group_root[name]][: target.get_channel_count(name)].sort().values


def _are_compatible(source: DependencyGraph, target: DependencyGraph, name: str) -> bool:
    layer = target.layers[name]
    return (
        type(source.layers.get(name)) is type(layer)
        and source.is_depthwise(name) == target.is_depthwise(name)
        and source.get_weight(name).shape[2:] == target.get_weight(name).shape[2:]
        # An output layer with another channel count has another reg_max, so its bins have another meaning.
        and (isinstance(layer, Conv) or source.get_channel_count(name) == target.get_channel_count(name))
    )


def _rank_channels(graph: DependencyGraph) -> dict[str, Tensor]:
    """Sort each group's channels by descending importance: BatchNorm magnitude times the consumers' weight norm."""
    importance = {name: torch.zeros(graph.get_channel_count(name)) for name in graph.layers}
    ordered_roots = {graph.group_root[name] for name in graph.ordered_layers}
    for name in graph.layers:
        filter_norms = graph.get_weight(name).flatten(1).norm(dim=1).clamp(min=1e-12)[:, None, None, None]
        for source, weight_slice in graph.get_input_slices(name):
            root, producer = graph.group_root[source], graph.layers.get(source)
            if isinstance(producer, Conv) and root not in ordered_roots:
                magnitude = producer.bn.weight.abs() + producer.bn.bias.clamp(min=0)
                importance[root] += (weight_slice / filter_norms).square().sum((0, 2, 3)) * magnitude.square()
    return {root: scores.argsort(descending=True, stable=True) for root, scores in importance.items()}
