"""The anomaly head's nodes. They are stored apart from the graph that they read, and appended when it is loaded.

The head has no constant that depends on the batch size or the input size, so one file serves them all.
"""

from __future__ import annotations

from itertools import accumulate, pairwise
from typing import Any, Mapping, NamedTuple

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

from flawline.bundle.names import ANOMALY_TENSOR, DECODE_PREFIX, INPUT_TENSOR
from flawline.graph.onnx_utils import get_convolutions, get_initializers, infer_shapes

STRIDE = 16  # network pixels per cell
FEATURES_TENSOR = "anomaly/features"  # (B, channels, rows, columns)
_MIN_FEATURE_STRIDE = 4
_REDUCE_AXES_INPUT_OPSET = 18  # from which ReduceMin takes its axes as an input


class Branch(NamedTuple):
    """A cell's score is the distance from `projection @ features + offset` to the nearest prototype.

    Prototypes have only the first P of the D coordinates, and are 0 in the others.
    """

    projection: np.ndarray  # (D, channels)
    offset: np.ndarray  # (D,)
    prototypes: np.ndarray  # (K, P)

    def compute_scores(self, features: np.ndarray) -> np.ndarray:
        points = features @ self.projection.T + self.offset
        products = points[:, : self.prototypes.shape[1]] @ (2 * self.prototypes.T)
        nearest = (np.square(self.prototypes).sum(axis=1) - products).min(axis=1)
        return np.sqrt(np.abs(nearest + np.square(points).sum(axis=1)))


class HeadParameters(NamedTuple):
    """Each branch reads the next of the features' channels, and a cell's score is the highest of theirs."""

    branches: list[Branch]

    @property
    def channel_ranges(self) -> list[tuple[int, int]]:
        return list(pairwise(accumulate((branch.projection.shape[1] for branch in self.branches), initial=0)))

    def scale(self, gains: float | np.ndarray) -> HeadParameters:
        """`gains` is one factor on the scores, or one for each branch."""
        pairs = zip(self.branches, np.broadcast_to(gains, len(self.branches)).astype(np.float32))
        return HeadParameters([Branch(*(array * gain for array in branch)) for branch, gain in pairs])

    def compute_scores(self, features: np.ndarray) -> np.ndarray:
        """Return the (branches, N) scores of (N, channels) features. This is the reference for the graph's."""
        pairs = zip(self.branches, self.channel_ranges)
        return np.stack([branch.compute_scores(features[:, start:end]) for branch, (start, end) in pairs])


class FeatureLayer(NamedTuple):
    pool_size: int
    channel_count: int


def find_feature_layers(model: onnx.ModelProto) -> dict[str, FeatureLayer]:
    """Return, by name, the convolutions of the FP32 `model` that read the backbone's P2, P3 and P4, if it has them.

    A convolution's input exists in every graph, and is already quantized in an INT8 one, so no fusion is lost.
    """
    shapes, layers = infer_shapes(model), dict[int, tuple[str, int]]()
    for node in get_convolutions(model.graph):
        _, channel_count, height, _ = shapes[node.input[0]]
        stride = shapes[INPUT_TENSOR][1] // height
        follows_stage = not node.name.startswith(f"backbone.p{stride.bit_length() - 1}.") or ".sppf." in node.name
        if follows_stage and _MIN_FEATURE_STRIDE <= stride <= STRIDE:
            layers.setdefault(stride, (node.name, channel_count))
    return {name: FeatureLayer(STRIDE // stride, channel_count) for stride, (name, channel_count) in layers.items()}


def build_head(
    model: onnx.ModelProto, layers: Mapping[str, FeatureLayer], parameters: HeadParameters | None
) -> onnx.ModelProto:
    """Return the nodes and weights to append to `model`, of any precision. After pooling, they compute in FP32."""
    nodes: list[onnx.NodeProto] = []

    def add_node(op_type: str, inputs: list[str], output: str = "", prefix: str = DECODE_PREFIX, **values: Any) -> str:
        name = f"anomaly/{op_type}_{len(nodes)}"
        nodes.append(helper.make_node(op_type, inputs, [output or name], prefix + name, **values))
        return output or name

    inputs, pooled = {node.name: node.input[0] for node in get_convolutions(model.graph)}, []
    is_fp16 = any(tensor.data_type == TensorProto.FLOAT16 for tensor in model.graph.initializer)
    for name, (size, _) in layers.items():
        tensor = inputs[name]
        if size > 1:
            tensor = add_node("AveragePool", [tensor], prefix="", kernel_shape=[size, size], strides=[size, size])
        if is_fp16:
            tensor = add_node("Cast", [tensor], to=TensorProto.FLOAT)
        # An identity that OpenVINO does not quantize. Without it, it rounds the averages to INT8 for the Concat.
        pooled.append(add_node("Max", [tensor, "anomaly/lowest"]))
    features = add_node("Concat", pooled, FEATURES_TENSOR, axis=1)
    outputs, maps = [add_node("Flatten", [add_node("GlobalAveragePool", [features])])], []
    constants = {"anomaly/lowest": np.array([np.finfo(np.float16).min], np.float32)}
    constants |= {"anomaly/axes": np.array([1], np.int64)} if parameters else {}

    def add_slice(tensor: str, start: int, end: int) -> str:
        constants.update({f"anomaly/index_{index}": np.array([index], np.int64) for index in (start, end)})
        return add_node("Slice", [tensor, f"anomaly/index_{start}", f"anomaly/index_{end}", "anomaly/axes"])

    def add_convolution(tensor: str, weights: dict[str, np.ndarray]) -> str:
        constants.update(
            {name: array[..., None, None] if array.ndim == 2 else array for name, array in weights.items()}
        )
        return add_node("Conv", [tensor, *weights], kernel_shape=[1, 1])

    for index, (branch, channels) in enumerate(
        zip(parameters.branches, parameters.channel_ranges) if parameters else ()
    ):
        weights = {f"anomaly/projection_{index}": branch.projection, f"anomaly/offset_{index}": branch.offset}
        points = add_convolution(add_slice(features, *channels), weights)
        # |x - p|^2 = |x|^2 + (|p|^2 - 2 p.x), and the bracket is a 1x1 convolution.
        prototype_norms = np.square(branch.prototypes).sum(axis=1)
        weights = {f"anomaly/prototypes_{index}": -2 * branch.prototypes, f"anomaly/norms_{index}": prototype_norms}
        distances = add_convolution(add_slice(points, 0, branch.prototypes.shape[1]), weights)
        if model.opset_import[0].version >= _REDUCE_AXES_INPUT_OPSET:
            nearest = add_node("ReduceMin", [distances, "anomaly/axes"])
        else:
            nearest = add_node("ReduceMin", [distances], axes=[1])
        norms = add_node("ReduceSum", [add_node("Mul", [points, points]), "anomaly/axes"])
        maps.append(add_node("Abs", [add_node("Add", [nearest, norms])]))  # rounding can make it slightly negative
    if maps:
        squares = add_node("Max", maps) if len(maps) > 1 else maps[0]
        outputs.append(add_node("Flatten", [add_node("Sqrt", [squares])]))
    add_node("Concat", outputs, ANOMALY_TENSOR, axis=1)
    tensors = [numpy_helper.from_array(value, name) for name, value in constants.items()]
    return onnx.ModelProto(graph=onnx.GraphProto(node=nodes, initializer=tensors))


def read_head_parameters(head: onnx.ModelProto) -> HeadParameters | None:
    """Return what `build_head` was given."""
    constants, branches = get_initializers(head.graph), []
    for index in range(sum(name.startswith("anomaly/projection_") for name in constants)):
        projection, offset, prototypes = (constants[f"anomaly/{name}_{index}"] for name in Branch._fields)
        branches.append(Branch(projection[..., 0, 0], offset, prototypes[..., 0, 0] / -2))
    return HeadParameters(branches) if branches else None
