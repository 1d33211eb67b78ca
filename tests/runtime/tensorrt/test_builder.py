"""Building: settings and the timing cache on the fake, and real engines with TensorRT-RTX."""

import json
import os
import signal
import sys
from contextlib import nullcontext

import pytest

from flawline.core.errors import FlawlineError
from flawline.runtime.backend_selection import find_backend
from flawline.runtime.backends.tensorrt import TensorRTBackend
from flawline.runtime.diagnostics import run_diagnostics
from flawline.runtime.engine_cache import get_cache_root
from flawline.runtime.tensorrt import compat, progress_monitor
from flawline.runtime.tensorrt.builder import build_plan, create_build_task
from flawline.runtime.tensorrt.precision_constraints import find_decode_layers
from flawline.runtime.tensorrt.top_k import build_top_k_plan
from tests.fakes import BINDINGS
from tests.fakes.tiny_bundle import create_tiny_bundle, create_tiny_graph


def redirect_progress(monkeypatch, update):
    monkeypatch.setattr(progress_monitor, "show_progress_bar", lambda description, total: nullcontext(update))


def test_timing_cache_is_reused_and_replaced_if_invalid(fake_gpu, tiny_bundle):
    builds = fake_gpu().faults.builds
    for corrupt_content in (None, None, b"invalid", b"timings of another GPU", None):
        if corrupt_content:
            next(get_cache_root().rglob("*.cache")).write_bytes(corrupt_content)
        TensorRTBackend(tiny_bundle, "fp32").close()
    assert [build.used_timing_cache for build in builds] == [False, True, False, False, True]


def test_unwritable_cache_does_not_stop_build(fake_gpu, tiny_bundle, monkeypatch, caplog):
    fake_gpu()
    monkeypatch.setenv("XDG_CACHE_HOME", str(tiny_bundle.directory / "fp32.onnx"))
    TensorRTBackend(tiny_bundle, "fp32").close()
    assert "cannot be written" in caplog.text


@pytest.mark.parametrize(("memory", "workspace"), [(4 << 30, 1 << 30), (64 << 30, 2 << 30)])
def test_workspace_is_fraction_of_device_memory(fake_gpu, tiny_bundle, memory, workspace):
    machine = fake_gpu()
    machine.gpu.memory_bytes = memory
    TensorRTBackend(tiny_bundle, "fp32").close()
    assert machine.faults.builds[0].workspace == workspace


def test_graph_without_decoding_names_is_rejected_in_fp16(fake_gpu, tmp_path):
    fake_gpu()
    with pytest.raises(FlawlineError, match="cannot be kept in FP32"):
        TensorRTBackend(create_tiny_bundle(tmp_path, prefix=""), "fp16")


def test_tensorrt_without_uint8_is_rejected(fake_gpu):
    fake_gpu(8, version="8.2.1").trt.DataType = object()
    with pytest.raises(FlawlineError, match=r"8\.2\.1 is too old"):
        TensorRTBackend.describe_environment()


def test_tensorrt_8_builds_in_child_process(fake_gpu_in_children, tiny_bundle):
    machine = fake_gpu_in_children(8, "cuda.cudart")
    machine.trt.__spec__ = os.__spec__  # as an installed module has
    with TensorRTBackend(tiny_bundle, "fp32") as backend:
        assert backend.run()[1].shape == (1, 16, 3)
    assert machine.faults.builds == [] and list(get_cache_root().rglob("*.cache"))


@pytest.mark.parametrize("scores_shape", [(1, 8400, 6), (4, 180, 80)])
def test_rtx_builds_top_k_engine(rtx, scores_shape):
    assert build_top_k_plan(rtx, scores_shape, target="sm86")[1:4] == b"trt"


def test_rtx_builds_every_precision(rtx, cli, demo_bundle, tmp_path):
    result = cli("build", demo_bundle, "--target", "sm86", "--out", tmp_path / "plans", "--json")
    assert result.exit_code == 0, result.stderr
    document = json.loads(result.stdout)
    assert document["verified"] is False and "unverified" in result.stderr
    assert [plan["precision"] for plan in document["plans"]] == ["fp32", "fp16", "int8"]
    plans = [next((tmp_path / "plans").glob(f"{precision}-*")).read_bytes() for precision in ("fp32", "fp16", "int8")]
    assert len(set(plans)) == 3 and all(plan[1:4] == b"trt" for plan in plans)
    assert not get_cache_root().exists()


@pytest.mark.parametrize("name", ["fp32.onnx", "int8.onnx"])
def test_decode_layers_are_found_in_parsed_network(rtx, demo_bundle, name):
    builder = rtx.api.Builder(rtx.logger)
    network = builder.create_network(rtx.get_network_flags())
    parser = rtx.api.OnnxParser(network, rtx.logger)
    assert parser.parse((demo_bundle / name).read_bytes())
    layers = find_decode_layers(network, rtx.api.DataType.FLOAT)
    kinds = {layer.type.name for layer in layers}
    assert {"SOFTMAX", "ACTIVATION", "CONSTANT"} <= kinds and not kinds & {"QUANTIZE", "DEQUANTIZE"}
    assert {"boxes", "scores"} <= {layer.get_output(0).name for layer in layers}
    assert all(layer.name.startswith("decode/") for layer in layers if layer.type.name == "CONVOLUTION")


def test_rtx_reports_progress(rtx, tiny_bundle, monkeypatch):
    fractions = []
    redirect_progress(monkeypatch, lambda completed: fractions.append(completed))
    build_plan(rtx, create_build_task(rtx, tiny_bundle, "fp32", target="sm86"))
    assert 0 < fractions[0] < 0.5 < fractions[-1] <= 1


def test_ctrl_c_cancels_real_build(rtx, tiny_bundle, monkeypatch):
    redirect_progress(monkeypatch, lambda completed: signal.raise_signal(signal.SIGINT))
    previous_handler = signal.signal(signal.SIGINT, signal.default_int_handler)  # ignored in a background job
    try:
        with pytest.raises(KeyboardInterrupt):
            build_plan(rtx, create_build_task(rtx, tiny_bundle, "fp32", target="sm86"))
        assert signal.getsignal(signal.SIGINT) is signal.default_int_handler
    finally:
        signal.signal(signal.SIGINT, previous_handler)


def test_graph_that_rtx_rejects_is_named(rtx, cli, tiny_bundle, tmp_path):
    graph = create_tiny_graph()
    graph.graph.node[-1].op_type = "UnknownOperator"
    tiny_bundle.add_file("fp32.onnx", graph.SerializeToString())
    tiny_bundle.save_manifest()
    result = cli("build", tiny_bundle.directory, "--target", "sm86", "--out", tmp_path / "plans")
    assert result.exit_code == 2 and "fp32.onnx" in result.stderr and "UnknownOperator" in result.stderr
    assert not (tmp_path / "plans").exists()


def test_plan_of_another_model_is_not_replaced(rtx, cli, tiny_bundle, tmp_path):
    for bundle in (tiny_bundle, create_tiny_bundle(tmp_path / "other", seed=1)):
        assert cli("build", bundle.directory, "--target", "SM_86", "--out", tmp_path / "plans").exit_code == 0
    assert len(list((tmp_path / "plans").iterdir())) == 2


def test_bad_usage_exits_2_with_remedy(rtx, cli, tiny_bundle, tmp_path, monkeypatch):
    def get_error_message(*arguments):
        result = cli("build", *arguments)
        assert result.exit_code == 2
        return result.stderr

    ultralytics_engine = tmp_path / "best.engine"
    ultralytics_engine.write_bytes(b"\x02\0\0\0{}ftrt")
    assert "flawline export" in get_error_message(ultralytics_engine)
    assert "go together" in get_error_message(tiny_bundle.directory, "--target", "sm86")
    assert "sm86" in get_error_message(tiny_bundle.directory, "--target", "sm87", "--out", tmp_path / "plans")
    assert "calibrate" in get_error_message(
        tiny_bundle.directory, "--precision", "int8", "--target", "sm86", "--out", tmp_path / "plans"
    )
    for name in (*BINDINGS, "tensorrt_rtx"):
        monkeypatch.setitem(sys.modules, name, None)
    assert "--target" in get_error_message(tiny_bundle.directory)
    assert "pip install tensorrt-rtx" in get_error_message(
        tiny_bundle.directory, "--target", "sm86", "--out", tmp_path / "plans"
    )


@pytest.mark.parametrize(("capability", "runs"), [((8, 6), True), ((13, 0), True), ((9, 0), False), ((8, 7), False)])
def test_rtx_is_default_only_on_gpu_that_loads_its_plans(rtx, fake_gpu, monkeypatch, capability, runs):
    fake_gpu(capability=capability)
    monkeypatch.setitem(sys.modules, "tensorrt", None)
    monkeypatch.setitem(sys.modules, compat.RTX, rtx.api)
    assert (find_backend().name == "tensorrt") == runs
    diagnostic = next(result for result in run_diagnostics() if result.name == "TensorRT")
    assert diagnostic.status == ("ok" if runs else "missing")
    assert runs or "pip install tensorrt" in diagnostic.fix
