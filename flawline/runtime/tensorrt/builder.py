"""Building a TensorRT plan (a serialized engine) from an ONNX graph."""

from __future__ import annotations

import logging
from pathlib import Path
from typing import Any, Optional, Tuple

from flawline.bundle.bundle import Bundle
from flawline.bundle.graph_shape import read_graph
from flawline.core.errors import FlawlineError
from flawline.core.files import write_atomic
from flawline.core.progress import show_progress_bar
from flawline.core.schema import Record
from flawline.runtime.child_process import run_in_child_process
from flawline.runtime.tensorrt.compat import EXTERNAL_TACTIC_SOURCES, TensorRTApi, load_tensorrt
from flawline.runtime.tensorrt.cuda_bindings import find_device
from flawline.runtime.tensorrt.precision_constraints import constrain_decode_precision
from flawline.runtime.tensorrt.progress_monitor import monitor_build

logger = logging.getLogger(__name__)

MAX_WORKSPACE_BYTES = 2 << 30  # TensorRT's default is all device memory, which on a Jetson is all the RAM
# Part of every engine's cache key. `create_builder_config` applies them.
BUILDER_SETTINGS = {"max_workspace": MAX_WORKSPACE_BYTES, "tf32": False, "disabled_tactics": EXTERNAL_TACTIC_SOURCES}


class BuildTask(Record, frozen=True):
    graph: bytes
    graph_path: str  # for messages
    precision: str
    input_hw: Optional[Tuple[int, int]] = None  # for messages, if it is not the bundle's input size
    workspace_bytes: int = MAX_WORKSPACE_BYTES
    timing_cache: Optional[str] = None
    target: Optional[str] = None  # for TensorRT-RTX, such as "sm86"; None builds for the current GPU
    constrain_decoding: bool = True  # False for a graph that flawline did not export


def create_build_task(library: TensorRTApi, bundle: Bundle, precision: str, **settings: Any) -> BuildTask:
    name = library.get_graph_name(precision)
    graph = read_graph(bundle, name, settings.get("input_hw"))
    return BuildTask(graph, str(bundle.get_path(name)), precision, **settings)


def build_plan(library: TensorRTApi, task: BuildTask) -> bytes:
    """Where the parser would leak, with the network and the builder's GPU memory, the build runs in a child process."""
    if library.leaks_parser and library.api.__spec__ is not None:  # without a spec, a child cannot import the module
        with show_progress_bar(_describe_build(library, task), None):
            return run_in_child_process(_build_on_device, task)
    return _parse_and_build(library, task)


def _build_on_device(task: BuildTask) -> bytes:
    with find_device().activate_context():
        return _parse_and_build(load_tensorrt(), task)


def _describe_build(library: TensorRTApi, task: BuildTask) -> str:
    size = f" for {task.input_hw[1]}x{task.input_hw[0]} inputs" if task.input_hw else ""
    return f"Building the {task.precision} engine{size} with {library.name}"


def create_builder_config(library: TensorRTApi, builder: Any, workspace_bytes: int, target: str | None) -> Any:
    api, config = library.api, builder.create_builder_config()
    config.set_memory_pool_limit(api.MemoryPoolType.WORKSPACE, min(workspace_bytes, MAX_WORKSPACE_BYTES))
    config.clear_flag(api.BuilderFlag.TF32)  # on by default, it reduces FP32 layers to a 10-bit mantissa
    library.disable_external_tactics(config)
    config.profiling_verbosity = api.ProfilingVerbosity.DETAILED  # so that the inspector shows each layer's precision
    if target is not None:
        _set_compute_capability(library, config, target)
    return config


def _parse_and_build(library: TensorRTApi, task: BuildTask) -> bytes:
    builder = library.create_builder()
    network = builder.create_network(library.get_network_flags())
    parser = library.api.OnnxParser(network, library.logger)  # owns the weights, so it must outlive the build
    if not parser.parse(task.graph):
        parser_errors = "; ".join(str(parser.get_error(index)) for index in range(parser.num_errors))
        logged_errors = library.pop_error_log()
        cause = f"{library.name} cannot parse it: {parser_errors or logged_errors}"
        raise FlawlineError(cause, "Export the bundle again.", task.graph_path)

    config = create_builder_config(library, builder, task.workspace_bytes, task.target)
    flags = library.get_precision_flags(task.precision)
    for flag in flags:
        config.set_flag(flag)
    if flags and task.constrain_decoding and not constrain_decode_precision(network, library.api.DataType.FLOAT):
        cause = "has no named decoding nodes, so decoding cannot be kept in FP32"
        raise FlawlineError(cause, "Export the bundle again.", task.graph_path)
    cache_path = Path(task.timing_cache) if task.timing_cache and library.uses_timing_cache else None
    timing_cache = _load_timing_cache(config, cache_path) if cache_path else None

    library.pop_error_log()  # discards earlier errors, such as a rejected timing cache
    with monitor_build(library, config, _describe_build(library, task)):
        plan = builder.build_serialized_network(network, config)
    if plan is None:
        raise FlawlineError(
            f"{library.name} could not build the {task.precision} engine: {library.pop_error_log()}",
            "Close other programs if memory is short, or choose another precision.",
            task.graph_path,
        )
    if cache_path and timing_cache is not None:
        _save_timing_cache(timing_cache, cache_path)
    return bytes(plan)


def _set_compute_capability(library: TensorRTApi, config: Any, target: str) -> None:
    if target not in library.targets:
        raise FlawlineError(
            f"{library.name} has no target {target!r}",
            f"Choose from {', '.join(library.targets)}. "
            "For any other GPU, a Jetson's included, run `flawline build` without --target on that machine.",
        )
    config.num_compute_capabilities = 1
    if not config.set_compute_capability(library.targets[target], 0):
        raise FlawlineError(
            f"{library.name} rejected the target {target}: {library.pop_error_log()}", "Choose another."
        )


def _load_timing_cache(config: Any, path: Path) -> Any:
    """Attach the kernel timings of earlier builds, or an empty cache if they are missing, corrupt or another GPU's."""
    try:
        saved_content = path.read_bytes()
    except OSError:
        saved_content = b""
    for content in (saved_content, b""):
        timing_cache = config.create_timing_cache(content)
        if timing_cache is not None and config.set_timing_cache(timing_cache, ignore_mismatch=False):
            return timing_cache
    return None


def _save_timing_cache(timing_cache: Any, path: Path) -> None:
    content = timing_cache.serialize()
    try:
        if content is not None:
            write_atomic(path, bytes(content))
    except OSError as error:
        logger.warning(
            "%s cannot be written (%s), so the next build will time its kernels again.", path, error.strerror
        )
