"""Two model repositories for Triton: the FP32 graph alone, and the whole Detector on the Python backend."""

from __future__ import annotations

from typing import Sequence

import numpy as np
import onnx

from flawline.bundle.gate_schema import GateResult
from flawline.bundle.names import FP32_GRAPH
from flawline.bundle.writer import BundleWriter
from flawline.graph.onnx_utils import get_dims
from flawline.parity.detection_diff import RawOutputs
from flawline.parity.gate import run_gate
from flawline.runtime.backends.onnxruntime import open_session

# Separate repositories, since Triton exits if any model fails to load, and the graph needs no flawline on the server.
_GRAPH_MODEL = "triton/flawline"
_DETECTOR_MODEL = "triton-detector/flawline_detector"
_DATA_TYPES = {onnx.TensorProto.UINT8: "UINT8", onnx.TensorProto.FLOAT: "FP32"}
_DETECTOR_OUTPUTS = (
    ("verdict", "INT32", [1]),
    ("boxes", "FP32", [-1, 4]),
    ("scores", "FP32", [-1]),
    ("class_ids", "INT32", [-1]),
    ("json", "UINT8", [-1]),
)


def add_triton_files(bundle: BundleWriter) -> GateResult:
    """Write both repositories, and gate the graph. The Detector gates its own engine when the server loads it."""
    _add_detector_model(bundle)
    content = bundle.read_file(FP32_GRAPH)
    graph = onnx.load_from_string(content).graph
    lines = ['platform: "onnxruntime_onnx"', "max_batch_size: 0"]  # so `dims` include the graph's batch axis
    for kind, tensors in (("input", graph.input), ("output", graph.output)):
        for tensor in tensors:
            data_type = _DATA_TYPES[tensor.type.tensor_type.elem_type]
            lines.append(_format_tensor(kind, tensor.name, data_type, get_dims(tensor)))
    bundle.add_file(f"{_GRAPH_MODEL}/config.pbtxt", "\n".join(lines) + "\n")
    bundle.add_file(f"{_GRAPH_MODEL}/1/model.onnx", content)
    session = open_session(bundle.read_file(f"{_GRAPH_MODEL}/1/model.onnx"))

    def infer_image(image: np.ndarray) -> RawOutputs:
        boxes, scores = session.run(["boxes", "scores"], {"images": np.stack([image] * bundle.manifest.batch)})
        return boxes[-1], scores[-1]

    return run_gate(bundle, infer_image, "fp32", "triton graph")


def _add_detector_model(bundle: BundleWriter) -> None:
    lines = [
        'backend: "python"',
        "max_batch_size: 0",
        _format_tensor("input", "frame", "UINT16" if bundle.manifest.input.bit_depth > 8 else "UINT8", [-1, -1, -1]),
        *(_format_tensor("output", *output) for output in _DETECTOR_OUTPUTS),
        "instance_group { kind: KIND_CPU }  # the Detector opens the GPU itself",
    ]
    bundle.add_file(f"{_DETECTOR_MODEL}/config.pbtxt", "\n".join(lines) + "\n")
    bundle.add_file(f"{_DETECTOR_MODEL}/1/model.py", "from flawline.runtime.triton_model import TritonPythonModel\n")


def _format_tensor(kind: str, name: str, data_type: str, dims: Sequence[int]) -> str:
    return f'{kind} {{ name: "{name}" data_type: TYPE_{data_type} dims: {list(dims)} }}'
