"""Parallel execution whose results do not depend on the number of cores.

Every library call is single-threaded, so the order of its floating-point additions is fixed. Whole calls, such as one
image or one layer's fit, run concurrently.
"""

from __future__ import annotations

from collections import deque
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Callable, Iterable, Iterator, Mapping, Sequence, TypeVar

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

from flawline.bundle.names import INPUT_TENSOR
from flawline.core.cpu_info import get_core_count
from flawline.graph.onnx_utils import IR_VERSION, OPSET
from flawline.runtime.backends.onnxruntime import open_session

T = TypeVar("T")
R = TypeVar("R")
Tensors = dict[str, np.ndarray]

_MAX_WORKERS = 3  # each holds the activations of one image: 250 MB for YOLOv8n at 640


def map_concurrently(function: Callable[[T], R], items: Iterable[T]) -> Iterator[R]:
    """Yield `function(item)` in order. `items` is consumed lazily, so memory does not grow with its length."""
    worker_count = min(get_core_count(), _MAX_WORKERS)
    with ThreadPoolExecutor(worker_count) as executor:
        in_flight: deque[Future[R]] = deque()
        for item in items:
            in_flight.append(executor.submit(function, item))
            if len(in_flight) > 2 * worker_count:
                yield in_flight.popleft().result()
        while in_flight:
            yield in_flight.popleft().result()


def get_subgraph_inputs(nodes: Sequence[onnx.NodeProto], initializers: Mapping[str, np.ndarray]) -> list[str]:
    """Return the tensors that `nodes` consume and that neither they nor `initializers` provide."""
    available = {"", *initializers, *(name for node in nodes for name in node.output)}
    return list(dict.fromkeys(name for node in nodes for name in node.input if name not in available))


class SubgraphSession:
    """Runs some nodes of a graph in FP32 on the calling thread. Threads may call `run` concurrently."""

    def __init__(
        self,
        nodes: Sequence[onnx.NodeProto],
        initializers: Mapping[str, np.ndarray],
        output_names: Iterable[str],
        arena: bool = False,
    ) -> None:
        self._input_names = get_subgraph_inputs(nodes, initializers)
        self._output_names = list(dict.fromkeys(output_names))
        constant_names = dict.fromkeys(name for node in nodes for name in node.input if name in initializers)
        graph = helper.make_graph(
            nodes,
            "subgraph",
            [
                helper.make_tensor_value_info(x, TensorProto.UINT8 if x == INPUT_TENSOR else TensorProto.FLOAT, None)
                for x in self._input_names
            ],
            [onnx.ValueInfoProto(name=name) for name in self._output_names],
            [numpy_helper.from_array(initializers[name], name) for name in constant_names],
        )
        model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", OPSET)], ir_version=IR_VERSION)
        self._session = open_session(model.SerializeToString(), integer_kernels=False, thread_count=1, arena=arena)

    def run(self, tensors: Mapping[str, np.ndarray]) -> Tensors:
        outputs = self._session.run(self._output_names, {name: tensors[name] for name in self._input_names})
        return dict(zip(self._output_names, outputs))
