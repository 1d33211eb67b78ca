"""Names of the files in a bundle and of the nodes in its graphs."""

from __future__ import annotations

from typing import Literal, get_args

Precision = Literal["fp32", "fp16", "int8"]
PRECISIONS: tuple[Precision, ...] = get_args(Precision)

MANIFEST = "manifest.json"
REPORT = "report.html"
TRAINING_HASHES = "seen.txt"  # hashes of the images that trained or calibrated the model
DEEPSTREAM_CONFIG = "deepstream/config_infer_primary.txt"
DEEPSTREAM_LABELS = "deepstream/labels.txt"
DEEPSTREAM_MODEL_PREFIX = "deepstream/model"
# Files with no entry in `Manifest.files`: the manifest has its own hash, and the other two are derived from it.
UNHASHED_FILES = frozenset({MANIFEST, REPORT, DEEPSTREAM_CONFIG})
FP32_GRAPH, FP16_GRAPH = "fp32.onnx", "fp16.onnx"
INT8_GRAPH, INT8_FP16_GRAPH, INT8_CPU_GRAPH = "int8.onnx", "int8-fp16.onnx", "int8-cpu.onnx"
INPUT_TENSOR, BOXES_TENSOR, SCORES_TENSOR = "images", "boxes", "scores"
ANOMALY_TENSOR = "anomaly"  # the output that a graph's anomaly head adds
# The backend name of INT8_GRAPH run in FP32 on the CPU, which is TensorRT's INT8 arithmetic without a GPU.
SIMULATED_BACKEND = "simulated"
DECODE_PREFIX = "decode/"  # name prefix of the box and score decoding nodes in every graph


def get_head_name(graph_name: str) -> str:
    """Return the file of a graph's anomaly head. It shares the graph's prefix, so the precision's hashes cover it."""
    return graph_name.replace(".onnx", "-head.pb")


def get_cpu_graph_name(precision: str) -> str:
    return INT8_CPU_GRAPH if precision == "int8" else f"{precision}.onnx"


def get_measured_graph(precision: str, backend: str) -> str:
    """Return the name of the graph whose accuracy a run of `precision` on `backend` measures."""
    return (
        INT8_CPU_GRAPH
        if precision == "int8" and backend not in ("tensorrt", SIMULATED_BACKEND)
        else f"{precision}.onnx"
    )
