"""The layers of a built TensorRT engine, and its execution time on the GPU with no copies."""

from __future__ import annotations

import json
import statistics
import time
from contextlib import ExitStack

from flawline.core.schema import Record
from flawline.runtime.tensorrt.compat import load_tensorrt
from flawline.runtime.tensorrt.cuda_bindings import find_device
from flawline.runtime.tensorrt.engine import Engine, Launcher

_MAX_RUN_COUNT, _MAX_DURATION_S = 300, 1.0


class LayerCounts(Record, frozen=True):
    layers: int
    reformats: int
    convolutions: int
    int8_convolutions: int  # those whose first input is INT8


class EngineProfile(Record, frozen=True):
    counts: LayerCounts
    plan_bytes: int
    engine_ms: float  # the median of launch and wait, as a CUDA graph where possible


def count_layers(layer_information: str) -> LayerCounts:
    """`layer_information` is the engine inspector's JSON, from an engine built with DETAILED verbosity."""
    layers = json.loads(layer_information)["Layers"]
    types = [f"{layer.get('LayerType')} {layer.get('ParameterType')}".lower() for layer in layers]
    convolutions = [layer for layer, name in zip(layers, types) if "conv" in name or "correlation" in name]
    input_formats = [json.dumps({**layer["Inputs"][0], "Name": ""}).lower() for layer in convolutions]
    return LayerCounts(
        layers=len(layers),
        reformats=sum("reformat" in name for name in types),
        convolutions=len(convolutions),
        int8_convolutions=sum("int8" in input_format for input_format in input_formats),
    )


def profile_engine(plan: bytes) -> tuple[EngineProfile, str]:
    """Return the profile of any plan with static shapes, and the engine inspector's JSON."""
    device = find_device()
    with device.activate_context(), ExitStack() as exit_stack:
        engine, stream = Engine(load_tensorrt(), device, plan, exit_stack), device.create_stream(exit_stack)
        addresses = {name: device.allocate_device(tensor.nbytes, exit_stack) for name, tensor in engine.tensors.items()}
        for name, tensor in engine.tensors.items():
            device.memset_async(addresses[name], 0, tensor.nbytes, stream)
        context = engine.create_context(addresses, stream, exit_stack)
        launcher = Launcher(device, stream, context.enqueue, [], [context], exit_stack)
        durations: list[float] = []
        while len(durations) < _MAX_RUN_COUNT and sum(durations) < _MAX_DURATION_S:
            start_time = time.perf_counter()
            launcher.execute()
            durations.append(time.perf_counter() - start_time)
        layer_information = engine.get_layer_information()
    profile = EngineProfile(count_layers(layer_information), len(plan), 1000 * statistics.median(durations))
    return profile, layer_information
