"""A fake for the `tensorrt` module, in the API of 8.5, 10 or 11, that runs graphs on ONNX Runtime.

It has only names that the real version has, fails by returning None or False as the real one does, and raises
ApiMisuseError where the real one would silently give worse results. It says nothing about TensorRT's own arithmetic.
"""

import enum
import json
import operator
import os
import uuid
import weakref
from types import SimpleNamespace

import onnx
from google.protobuf.message import DecodeError

from tests.fakes.bindings import create_module
from tests.fakes.engine import FakeEngine, NumpyProgram, OnnxProgram
from tests.fakes.layers import ENUMS, DataType, Weights
from tests.fakes.network import CastingNetwork, FakeNetwork, ParsedLayer, WeaklyTypedLayer, find_parser_errors

MAGIC = b"ftrt"
_API_NETWORKS = []  # a plan of a network that has no ONNX form holds its index here
VERSIONS = {8: "8.5.2.2", 10: "10.3.0", 11: "11.4.1"}


def create_enum(name, **values):
    """As pybind11's enums: convertible to int, but not ints."""
    enum_class = enum.Enum(name, values)
    enum_class.__int__ = lambda self: self.value
    return enum_class


Severity = create_enum("Severity", INTERNAL_ERROR=0, ERROR=1, WARNING=2, INFO=3, VERBOSE=4)


class Faults:
    """The faults that a test injects, and the builds that it can inspect.

    An engine's kind is its precision, "top_k" or "preprocess".
    """

    def __init__(self):
        self.rejected_calls = set()  # of "build", "layer", "context", "address", "enqueue" and "capture"
        self.unbuildable = set()  # kinds
        self.skipped_calls = set()  # "enqueue", "capture" or a kind: execution returns True and does nothing
        self.corrupt_outputs = {}  # kind -> function that modifies the outputs, given by name, in place
        self.builds = []  # of ONNX graphs
        self.auxiliary_builds = []  # the kinds of the others


class ILogger:
    Severity = Severity


class IProgressMonitor:
    pass


class TimingCache:
    def __init__(self, blob):
        self.blob = blob

    def serialize(self):
        return memoryview(self.blob)


def create_tensorrt(gpu, faults, generation, version=None):
    version, is_weakly_typed = version or VERSIONS[generation], generation < 11
    precision_flags = {"FP16": 0, "INT8": 1, "OBEY_PRECISION_CONSTRAINTS": 10} if is_weakly_typed else {}
    Flag = create_enum("BuilderFlag", TF32=7, **precision_flags)
    creation_flags = {
        8: {"EXPLICIT_BATCH": 0},
        10: {"EXPLICIT_BATCH": 0, "STRONGLY_TYPED": 1},
        11: {"STRONGLY_TYPED": 0},
    }
    Pool = create_enum("MemoryPoolType", WORKSPACE=0)
    external = {"CUBLAS": 0, "CUBLAS_LT": 1, "CUDNN": 2} if is_weakly_typed else {}
    TacticSource = create_enum("TacticSource", **external, EDGE_MASK_CONVOLUTIONS=3, JIT_CONVOLUTIONS=4)
    loggers = []

    def get_identity():
        return f"{version} {gpu.name} {gpu.capability}"

    def register_logger(logger):
        loggers.append(weakref.ref(logger))
        gpu.check_rule(loggers[0]() is logger, "a process has one logger, which outlives everything")

    def report_error(message, result=None):
        loggers[0]().log(Severity.ERROR, message)
        return result

    class OnnxParser:
        def __init__(self, network, logger):
            register_logger(logger)
            self._network, self._errors, self.num_errors = network, [], 0
            network.parser = weakref.ref(self)

        def parse(self, blob):
            try:
                model = onnx.load_from_string(blob)
                self._errors = list(find_parser_errors(model, 17 if generation == 8 else 20))
            except DecodeError:
                self._errors = ["Failed to parse the ONNX model"]
            if generation == 8 and not self._network.flags & 1:
                self._errors.append("the ONNX parser needs an explicit batch dimension")
            self.num_errors = len(self._errors)
            if not self._errors:
                self._network.add_onnx_layers(model, WeaklyTypedLayer if is_weakly_typed else ParsedLayer)
            return not self._errors

        def get_error(self, index):
            return self._errors[index]

    class Config:
        __slots__ = ["flags", "profiling_verbosity", "tactics", "timing_cache", "workspace"]
        __slots__ += ["progress_monitor"] * (generation > 8)

        def __init__(self):
            self.flags, self.workspace, self.timing_cache = {Flag.TF32}, gpu.memory_bytes, None
            self.tactics = 0b11111 if generation == 8 else 0b11000

        def get_tactic_sources(self):
            return self.tactics

        def set_tactic_sources(self, mask):
            self.tactics = operator.index(mask)
            return True

        def set_flag(self, flag):
            self.flags.add(Flag(flag))

        def clear_flag(self, flag):
            self.flags.discard(Flag(flag))

        def set_memory_pool_limit(self, pool, size):
            self.workspace = {Pool.WORKSPACE: operator.index(size)}[pool]

        def create_timing_cache(self, blob):
            return TimingCache(blob) if blob[:7] in (b"", b"timings") else report_error("the timing cache is damaged")

        def set_timing_cache(self, cache, ignore_mismatch):
            if cache.blob not in (b"", f"timings {get_identity()}".encode()) and not ignore_mismatch:
                return report_error("the timing cache is another device's", False)
            self.timing_cache = weakref.ref(cache)
            return True

    def validate_build(network, config):
        """The precision that this build would really have, after checking its settings."""
        flags, graph = {flag.name for flag in config.flags}, network.model.graph
        quantized = any(node.op_type == "QuantizeLinear" for node in graph.node)
        has_fp16 = any(tensor.dtype is DataType.HALF for layer in network.layers for tensor in layer.outputs)
        precision = "int8" if quantized else "fp16" if has_fp16 or "FP16" in flags else "fp32"
        gpu.check_rule(precision != "fp32" or "TF32" not in flags, "an FP32 engine with TF32 left on")
        gpu.check_rule(network.parser(), "the parser, which owns the weights, did not outlive the build")
        gpu.check_rule(
            config.timing_cache is None or config.timing_cache(), "the timing cache did not outlive the build"
        )
        gpu.check_rule(not quantized or has_fp16 or "FP16" in flags, "an INT8 engine whose other layers are FP32")
        if is_weakly_typed:
            gpu.check_rule(quantized == ("INT8" in flags), "the INT8 flag goes with Q/DQ nodes, and only with them")
            gpu.check_rule(not (has_fp16 and quantized), "a strongly typed builder's INT8 graph")
            for layer in network.layers:
                is_float = all(tensor.dtype is DataType.FLOAT for tensor in layer.outputs)
                is_constrained = {layer.precision, *layer.output_types} == {DataType.FLOAT}
                gpu.check_rule(is_float or layer.precision is None, f"a precision on the integer layer {layer.name}")
                gpu.check_rule(
                    layer.is_decode or layer.precision is None, f"{layer.name} is constrained, but does not decode"
                )
                if is_float and layer.is_decode and "FP16" in flags:
                    is_obeyed = "OBEY_PRECISION_CONSTRAINTS" in flags
                    gpu.check_rule(
                        is_constrained and is_obeyed, f"the decoding is not constrained to FP32 at {layer.name}"
                    )
        return precision

    def create_plan(kind, body):
        """Like real ones, two builds of the same graph differ."""
        header = json.dumps([get_identity(), kind, len(body), uuid.uuid4().hex])
        return memoryview(MAGIC + header.encode() + b"\n" + body)

    def build_api_network(network, config):
        kind = "top_k" if network.inputs[0].name == "boxes" else "preprocess"
        gpu.check_rule(not config.flags, "a pre- or post-processing engine that is not plain FP32")
        for tensor in network.outputs:
            needs_type = is_weakly_typed and tensor.example.dtype.name == "uint8"
            gpu.check_rule(not needs_type or tensor.dtype is DataType.UINT8, "a UINT8 output whose type is not set")
        if kind in faults.unbuildable:
            return report_error(f"Could not find any implementation for {kind}")
        faults.auxiliary_builds.append(kind)
        _API_NETWORKS.append(network)
        return create_plan(kind, f"{os.getpid()} {len(_API_NETWORKS) - 1}".encode())

    class Builder:
        def __init__(self, logger):
            gpu.record_call("builder")
            register_logger(logger)

        def create_network(self, flags):
            network = (FakeNetwork if generation == 8 else CastingNetwork)(gpu, flags)
            if "layer" in faults.rejected_calls:
                network.add_gather = lambda *arguments: report_error("addGather: parameter check failed")
            return network

        create_builder_config = staticmethod(Config)

        def build_serialized_network(self, network, config):
            gpu.record_call("build")
            gpu.check_rule(config.tactics == 0b11000, "cuDNN or cuBLAS tactics are on, or TensorRT's own are off")
            gpu.check_rule(config.workspace < gpu.memory_bytes, "an uncapped workspace")
            if network.model is None:
                return build_api_network(network, config)
            precision, timing_cache = validate_build(network, config), config.timing_cache and config.timing_cache()
            monitor = getattr(config, "progress_monitor", None)
            if monitor:
                monitor.phase_start("Building engine", None, 2)
                should_continue = all(monitor.step_complete("Building engine", step) is True for step in range(2))
                monitor.phase_finish("Building engine")
                if not should_continue:
                    return report_error("the build was canceled")
            if "build" in faults.rejected_calls or precision in faults.unbuildable:
                return report_error("Could not find any implementation for node stem")
            used_timing_cache = bool(timing_cache and timing_cache.blob)
            faults.builds.append(
                SimpleNamespace(precision=precision, used_timing_cache=used_timing_cache, workspace=config.workspace)
            )
            if timing_cache:
                timing_cache.blob = f"timings {get_identity()}".encode()
            return create_plan(precision, network.model.SerializeToString())

    class Runtime:
        def __init__(self, logger):
            gpu.record_call("runtime")
            register_logger(logger)

        def deserialize_cuda_engine(self, plan):
            gpu.record_call("deserialize")
            if bytes(plan[:4]) != MAGIC:
                return report_error("Serialization assertion magicTagRead == kMAGIC_TAG failed")
            header, _, body = bytes(plan[4:]).partition(b"\n")
            built_on, kind, size, _ = json.loads(header)
            if built_on != get_identity() or size != len(body):
                return report_error(
                    "The engine plan file is not compatible with this version of TensorRT or this device"
                )
            if kind not in ("top_k", "preprocess"):
                return FakeEngine(gpu, faults, report_error, self, bytes(plan), OnnxProgram(body), kind)
            process_id, index = map(int, body.split())
            if process_id != os.getpid():
                return report_error("this fake loads a plan without ONNX only in the process that built it")
            return FakeEngine(gpu, faults, report_error, self, bytes(plan), NumpyProgram(_API_NETWORKS[index]), kind)

    def nptype(dtype):
        raise AttributeError("module 'numpy' has no attribute 'bool'")

    return create_module(
        "tensorrt",
        __version__=version,
        Builder=Builder,
        BuilderFlag=Flag,
        DataType=DataType,
        ILogger=ILogger,
        MemoryPoolType=Pool,
        NetworkDefinitionCreationFlag=create_enum("NetworkDefinitionCreationFlag", **creation_flags[generation]),
        OnnxParser=OnnxParser,
        ProfilingVerbosity=create_enum("ProfilingVerbosity", LAYER_NAMES_ONLY=0, NONE=1, DETAILED=2),
        LayerInformationFormat=create_enum("LayerInformationFormat", ONELINE=0, JSON=1),
        Weights=Weights,
        **ENUMS,
        Runtime=Runtime,
        TacticSource=TacticSource,
        nptype=nptype,
        **({"IProgressMonitor": IProgressMonitor} if generation > 8 else {}),
    )
