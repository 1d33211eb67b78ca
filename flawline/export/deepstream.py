"""The graph and the label file for DeepStream's nvinfer. `bundle/deepstream_config.py` writes the config."""

from __future__ import annotations

import hashlib
from typing import Any

import numpy as np
import onnx
from onnx import TensorProto, helper

from flawline.bundle.gate_schema import GateResult
from flawline.bundle.manifest import Manifest
from flawline.bundle.names import DECODE_PREFIX, DEEPSTREAM_LABELS, DEEPSTREAM_MODEL_PREFIX, FP32_GRAPH
from flawline.bundle.writer import BundleWriter
from flawline.core.errors import FlawlineError
from flawline.graph.onnx_utils import build_model, get_convolutions, get_dims, get_initializers, replace_inputs
from flawline.parity.detection_diff import RawOutputs
from flawline.parity.gate import run_gate
from flawline.parity.golden import GoldenSet
from flawline.runtime.backends.onnxruntime import open_session


def validate_deepstream_support(manifest: Manifest) -> None:
    """Raise FlawlineError if nvinfer cannot preprocess frames or list the classes as the model needs."""
    spec = manifest.input
    if spec.framing.may_tile or spec.framing.stretch or spec.bit_depth > 8:
        raise FlawlineError(
            "This model needs tiles, stretching or more than 8 bits, but nvinfer letterboxes whole 8-bit frames",
            "Use flawline's Detector, or --for triton.",
        )
    for name in manifest.classes:
        if {";", "\n", "\r"} & set(name):
            raise FlawlineError(f"DeepStream's label file would split the class name {name!r}", "Rename the class.")


def convert_for_deepstream(model: onnx.ModelProto, pad_value: int | None = None) -> onnx.ModelProto:
    """Convert the FP32 graph: `input` (B, 3, H, W) RGB from 0 to 1; `output` (B, A, 6) xyxy, best score and class.

    With `pad_value`, the graph first replaces nvinfer's black padding by that gray level.
    """
    batch, height, width, _ = get_dims(model.graph.input[0])
    initializers, stem = get_initializers(model.graph), get_convolutions(model.graph)[0]
    # Invert the channel order and the 1/255 that the export folded into the stem.
    initializers[stem.input[1]] = initializers[stem.input[1]][:, ::-1] * np.float32(255)
    source_nodes = list(model.graph.node)
    nodes = [] if pad_value is None else _make_padding_nodes(height, width, pad_value, initializers)
    nodes += [
        replace_inputs(stem, [nodes[-1].output[0] if nodes else "input", *stem.input[1:]]),
        *source_nodes[source_nodes.index(stem) + 1 :],
        helper.make_node("ReduceMax", ["scores"], ["best"], DECODE_PREFIX + "best", axes=[2]),
        helper.make_node("ArgMax", ["scores"], ["index"], DECODE_PREFIX + "index", axis=2),
        helper.make_node("Cast", ["index"], ["class"], DECODE_PREFIX + "class", to=TensorProto.FLOAT),
        helper.make_node("Concat", ["boxes", "best", "class"], ["output"], DECODE_PREFIX + "output", axis=2),
    ]
    result = build_model(model, nodes, initializers)
    anchor_count = get_dims(model.graph.output[0])[1]
    del result.graph.input[:], result.graph.output[:]
    result.graph.input.append(helper.make_tensor_value_info("input", TensorProto.FLOAT, [batch, 3, height, width]))
    result.graph.output.append(helper.make_tensor_value_info("output", TensorProto.FLOAT, [batch, anchor_count, 6]))
    return result


def _make_padding_nodes(
    height: int, width: int, pad_value: int, initializers: dict[str, np.ndarray]
) -> list[onnx.NodeProto]:
    """Return nodes that set to `pad_value` every row and column that is black all the way to its nearer border."""
    initializers.update(
        {
            "padding/row_sums": _make_border_sum_matrix(height).T,
            "padding/column_sums": _make_border_sum_matrix(width),
            "padding/half_level": np.array(0.5 / 255, np.float32),
            "padding/value": np.array(pad_value / 255, np.float32),
        }
    )

    def make_node(operator: str, inputs: list[str], name: str, **attributes: Any) -> onnx.NodeProto:
        inputs = [tensor if tensor == "input" else f"padding/{tensor}" for tensor in inputs]
        return helper.make_node(operator, inputs, [f"padding/{name}"], f"padding/{name}", **attributes)

    return [
        make_node("ReduceMax", ["input"], "row_max", axes=[1, 3]),
        make_node("ReduceMax", ["input"], "column_max", axes=[1, 2]),
        make_node("MatMul", ["row_sums", "row_max"], "rows"),
        make_node("MatMul", ["column_max", "column_sums"], "columns"),
        make_node("Min", ["rows", "columns"], "content"),
        make_node("Less", ["content", "half_level"], "mask"),
        make_node("Where", ["mask", "value", "input"], "image"),
    ]


def _make_border_sum_matrix(size: int) -> np.ndarray:
    """Return M such that (x @ M)[i] is the sum of x from index i to the nearer end."""
    rows, columns = np.indices((size, size))
    return np.where(columns < size // 2, rows <= columns, rows >= columns).astype(np.float32)


def find_padding(image: np.ndarray, pad_value: int) -> np.ndarray:
    """Return the (H, W) mask of a letterboxed image's border rows and columns that hold only `pad_value`."""
    is_content = (image != pad_value).any(axis=2)
    rows, columns = (np.flatnonzero(is_content.any(axis=axis)) for axis in (1, 0))
    mask = np.ones(is_content.shape, bool)
    if len(rows):
        mask[rows[0] : rows[-1] + 1, columns[0] : columns[-1] + 1] = False
    return mask


def add_deepstream_files(bundle: BundleWriter) -> GateResult:
    """Write the graph and the labels, and gate the graph on inputs with nvinfer's layout, range and black padding."""
    manifest, golden = bundle.manifest, GoldenSet.load(bundle)
    pad_value = manifest.input.pad_value
    # Data that fills the input is never padded, and may have black borders of its own, as binarized scans do.
    is_padded = not len(golden) or any(find_padding(golden.read_image(i), pad_value).any() for i in range(len(golden)))
    model = convert_for_deepstream(onnx.load(bundle.get_path(FP32_GRAPH)), pad_value if is_padded else None)
    content = model.SerializeToString()
    bundle.add_file(f"{DEEPSTREAM_MODEL_PREFIX}-{hashlib.sha256(content).hexdigest()[:12]}.onnx", content)
    bundle.add_file(DEEPSTREAM_LABELS, "".join(f"{name}\n" for name in manifest.classes))
    session = open_session(content)

    def infer_image(image: np.ndarray) -> RawOutputs:
        image = image * ~find_padding(image, pad_value)[..., None]
        planes = image[..., ::-1].transpose(2, 0, 1) * np.float32(1 / 255)
        rows = session.run(["output"], {"input": np.stack([planes] * manifest.batch)})[0][-1]
        return rows[:, :4], rows[:, 4:5] * (rows[:, 5:] == np.arange(len(manifest.classes)))

    return run_gate(bundle, infer_image, "fp32", "deepstream graph", best_class_only=True)
