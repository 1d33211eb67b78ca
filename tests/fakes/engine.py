"""Fakes for TensorRT's engine and execution context. ONNX Runtime or numpy does the arithmetic."""

import json
import math
from types import SimpleNamespace

import numpy as np
import onnx

from flawline.core.lazy_imports import import_onnxruntime
from tests.fakes.layers import NUMPY_TYPES
from tests.fakes.network import ONNX_TYPES


class OnnxProgram:
    def __init__(self, graph):
        runtime, parsed = import_onnxruntime(), onnx.load_from_string(graph).graph
        self.inputs, self.outputs = (
            {value.name: self._get_layout(value.type.tensor_type) for value in values}
            for values in (parsed.input, parsed.output)
        )
        self.operators = [node.op_type for node in parsed.node]
        options = runtime.SessionOptions()
        options.intra_op_num_threads, options.log_severity_level = 1, 3
        options.graph_optimization_level = runtime.GraphOptimizationLevel.ORT_DISABLE_ALL
        self._session = runtime.InferenceSession(graph, options, providers=["CPUExecutionProvider"])

    @staticmethod
    def _get_layout(tensor_type):
        return [dimension.dim_value or -1 for dimension in tensor_type.shape.dim], ONNX_TYPES[tensor_type.elem_type]

    def compute_outputs(self, inputs):
        return dict(zip(self.outputs, self._session.run(list(self.outputs), inputs)))


class NumpyProgram:
    operators = ()

    def __init__(self, network):
        self._network, types = network, {np.dtype(dtype): name for name, dtype in NUMPY_TYPES.items()}
        self.inputs, self.outputs = (
            {tensor.name: (tensor.shape, types[tensor.example.dtype]) for tensor in tensors}
            for tensors in (network.inputs, network.outputs)
        )

    def compute_outputs(self, inputs):
        values = {tensor: inputs[tensor.name] for tensor in self._network.inputs}
        return {tensor.name: tensor.compute_value(values) for tensor in self._network.outputs}


class FakeEngine:
    """`kind` is a precision for a parsed graph, and otherwise "top_k" or "preprocess"."""

    _handle = None

    def __init__(self, gpu, faults, report_error, runtime, plan, program, kind):
        self.gpu, self.faults, self.report_error, self.program, self.kind = gpu, faults, report_error, program, kind
        self._runtime, self._plan = runtime, plan
        self.tensors = {**program.outputs, **program.inputs}
        self.num_io_tensors = len(self.tensors)
        self._handle = gpu.create_resource("engine", kind)

    def __del__(self):
        if self._handle is not None:
            self.gpu.live.pop(self._handle)

    def get_tensor_name(self, index):
        return list(self.tensors)[index]

    def get_tensor_shape(self, name):
        return self.tensors[name][0]

    def get_tensor_dtype(self, name):
        return self.tensors[name][1]

    def serialize(self):
        return memoryview(self._plan)

    def create_execution_context(self):
        return (
            self.report_error("out of memory")
            if "context" in self.faults.rejected_calls
            else FakeExecutionContext(self)
        )

    def create_engine_inspector(self):
        """One layer for each ONNX node, in the format of TensorRT 8.5."""
        layer_types = {"Conv": "CaskConvolution", "Cast": "Reformat"}
        inputs = [{"Name": "int8 in a name", "Format/Datatype": f"Row major linear {self.kind.title()} format"}]
        layers = [{"LayerType": layer_types.get(name, name), "Inputs": inputs} for name in self.program.operators]
        return SimpleNamespace(get_engine_information=lambda layer_format: json.dumps({"Layers": layers}))


class FakeExecutionContext:
    _handle = None

    def __init__(self, engine):
        self._engine, self._gpu, self._addresses, self._has_run = engine, engine.gpu, {}, False
        self.nvtx_verbosity = None
        self._handle = self._gpu.create_resource("execution context", None)

    def __del__(self):
        if self._handle is not None:
            self._gpu.release_resource("execution context", self._handle)

    def set_tensor_address(self, name, address):
        if name not in self._engine.tensors or address % 256 or "address" in self._engine.faults.rejected_calls:
            return self._engine.report_error(f"bad name or misaligned address for {name}", False)
        self._addresses[name] = address
        return True

    def execute_async_v3(self, stream_handle):
        engine, gpu = self._engine, self._gpu
        if not isinstance(stream_handle, int):
            raise TypeError("execute_async_v3(): incompatible function arguments")
        gpu.record_call("execute")
        gpu.check_rule(stream_handle != 0, "execute on the default stream")
        gpu.check_rule(self.nvtx_verbosity is not None, "execute at the engine's DETAILED NVTX verbosity")
        if set(self._addresses) != set(engine.tensors):
            return engine.report_error("an input or output has no address", False)
        stream = gpu.get_resource("stream", stream_handle)
        call = "enqueue" if stream.captured is None else "capture"
        if call == "capture" and not self._has_run:
            stream.invalidated = True
            return engine.report_error("operation not permitted when stream is capturing", False)
        if call in engine.faults.rejected_calls:
            return engine.report_error(f"{call} rejected", False)
        self._has_run = True
        if not {call, engine.kind} & engine.faults.skipped_calls:
            gpu.submit_work("kernels", stream_handle, _create_kernels(engine, self._handle, dict(self._addresses)))
        return True


def _create_kernels(engine, context_handle, addresses):
    """The work of one run. As in a CUDA graph, its addresses are fixed and it does not keep its context alive."""
    gpu, faults, program, kind, tensors = engine.gpu, engine.faults, engine.program, engine.kind, engine.tensors

    def get_array(name):
        shape, dtype = tensors[name][0], np.dtype(NUMPY_TYPES[tensors[name][1]])
        memory = gpu.get_view(("device", "pinned"), addresses[name], math.prod(shape) * dtype.itemsize)
        return memory.view(dtype).reshape(shape)

    def run_kernels():
        gpu.get_resource("execution context", context_handle)
        outputs = program.compute_outputs({name: get_array(name) for name in program.inputs})
        for name, values in outputs.items():
            get_array(name)[:] = values
        if kind in faults.corrupt_outputs:
            faults.corrupt_outputs[kind](**{name: get_array(name) for name in outputs})

    return run_kernels
