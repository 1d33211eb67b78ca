"""The fake detects each fault that it is meant to detect, and uses the names of the real TensorRT 8.5."""

import enum
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext

import pytest

from flawline.core.errors import FlawlineError, InspectionError
from flawline.runtime.backends.tensorrt import TensorRTBackend
from flawline.runtime.tensorrt import compat, cuda_bindings, engine, precision_constraints
from tests.fakes import FakeMachine
from tests.fakes.engine import FakeEngine, FakeExecutionContext
from tests.fakes.gpu import ApiMisuseError
from tests.fakes.network import FakeNetwork, ParsedLayer, find_parser_errors
from tests.fakes.tiny_bundle import create_tiny_graph


def assert_misuse_detected(machine, rule, function, *arguments):
    with pytest.raises(ApiMisuseError, match=rule):
        function(*arguments)
    machine.gpu.misuses.clear()


def test_fake_lacks_names_that_real_api_lacks():
    version_8, version_10, version_11 = (FakeMachine(generation).trt for generation in (8, 10, 11))
    for trt, owner, name in [
        (version_8, "NetworkDefinitionCreationFlag", "STRONGLY_TYPED"),
        (version_11, "NetworkDefinitionCreationFlag", "EXPLICIT_BATCH"),
        *((version_11, "BuilderFlag", name) for name in ("FP16", "INT8", "OBEY_PRECISION_CONSTRAINTS")),
    ]:
        assert hasattr(getattr(version_10, owner), name) and not hasattr(getattr(trt, owner), name)
    assert not hasattr(version_8, "IProgressMonitor")
    with pytest.raises(AttributeError):
        version_8.Builder.create_builder_config().progress_monitor = None
    with pytest.raises(AttributeError):
        ParsedLayer("strongly typed", [], [], True).precision = version_11.DataType.FLOAT
    with pytest.raises(AttributeError):
        version_8.nptype(version_8.DataType.FLOAT)


def test_fake_8_matches_real_module():
    """Runs wherever JetPack 5.1's TensorRT is installed. It needs no GPU."""
    real, fake = pytest.importorskip("tensorrt"), FakeMachine(8).trt
    if real.__version__ != fake.__version__:
        pytest.skip(f"the installed TensorRT is {real.__version__}")
    for name, member in vars(fake).items():
        assert name.startswith("_") or hasattr(real, name), name
        if isinstance(member, enum.EnumMeta):
            real_members = getattr(real, name).__members__
            assert {item.name: item.value for item in member} == {
                item.name: int(real_members[item.name]) for item in member
            }
    for fake_class, real_class, helpers in [
        (fake.Builder, real.Builder, ()),
        (fake.Runtime, real.Runtime, ()),
        (fake.OnnxParser, real.OnnxParser, ()),
        (fake.Builder.create_builder_config, real.IBuilderConfig, ("tactics", "timing_cache", "workspace")),
        (FakeNetwork, real.INetworkDefinition, ("add_onnx_layers",)),
        (FakeEngine, real.ICudaEngine, ()),
        (FakeExecutionContext, real.IExecutionContext, ()),
    ]:
        assert {name for name in dir(fake_class) if not name.startswith("_")} - set(dir(real_class)) == set(helpers)
    absent_names = [(real, "IProgressMonitor"), (real.INetworkDefinition, "add_cast")]
    assert not any(hasattr(owner, name) for owner, name in absent_names)
    for owner, names in [
        (real.IExecutionContext, ["nvtx_verbosity"]),
        (real.IShuffleLayer, ["first_transpose", "reshape_dims"]),
        (real.IResizeLayer, ["shape", "resize_mode", "coordinate_transformation"]),
        (real.IPoolingLayer, ["stride_nd"]),
        (real.IConcatenationLayer, ["axis"]),
    ]:
        assert set(names) <= set(dir(owner))


def test_fake_detects_tf32(machine, tiny_bundle, monkeypatch):
    monkeypatch.setattr(machine.trt.Builder.create_builder_config, "clear_flag", lambda self, flag: None)
    assert_misuse_detected(machine, "TF32", TensorRTBackend, tiny_bundle, "fp32")


def test_fake_8_detects_cudnn_and_cublas_tactics(fake_gpu, tiny_bundle, monkeypatch):
    monkeypatch.setattr(compat.TensorRTApi, "disable_external_tactics", lambda self, config: None)
    assert_misuse_detected(fake_gpu(8), "cuDNN", TensorRTBackend, tiny_bundle, "fp32")


def test_fake_detects_uncapped_workspace(machine, tiny_bundle, monkeypatch):
    monkeypatch.setattr(machine.trt.Builder.create_builder_config, "set_memory_pool_limit", lambda *_: None)
    assert_misuse_detected(machine, "workspace", TensorRTBackend, tiny_bundle, "fp32")


@pytest.mark.parametrize(
    ("select_layers", "rule"),
    [
        (lambda layers, correct: [layer for layer in correct if layer.name.startswith("decode/")], "not constrained"),
        (lambda layers, correct: [layer for layer in correct if "Constant" not in layer.name], "not constrained"),
        (lambda layers, correct: [layer for layer in layers if layer.is_decode], "integer layer"),
        (lambda layers, correct: [layers[0], *correct], "does not decode"),
    ],
)
def test_fake_detects_wrong_precision_constraints(fake_gpu, tiny_bundle, monkeypatch, select_layers, rule):
    machine, correct = fake_gpu(), precision_constraints.find_decode_layers
    TensorRTBackend(tiny_bundle, "fp16").close()
    monkeypatch.setattr(
        precision_constraints,
        "find_decode_layers",
        lambda network, dtype: select_layers(network.layers, correct(network, dtype)),
    )
    assert_misuse_detected(machine, rule, TensorRTBackend, tiny_bundle, "fp16")


def test_fake_detects_constraints_without_obey_flag(fake_gpu, tiny_bundle, monkeypatch):
    machine = fake_gpu()
    monkeypatch.setattr(compat.TensorRTApi, "get_precision_flags", lambda self, precision: [self.api.BuilderFlag.FP16])
    assert_misuse_detected(machine, "not constrained", TensorRTBackend, tiny_bundle, "fp16")


def test_fake_8_rejects_implicit_batch(fake_gpu, tiny_bundle, monkeypatch):
    fake_gpu(8)
    monkeypatch.setattr(compat.TensorRTApi, "get_network_flags", lambda self: 0)
    with pytest.raises(FlawlineError, match="explicit batch"):
        TensorRTBackend(tiny_bundle, "fp32")


def test_fake_parser_rejects_unsupported_graphs():
    graph = create_tiny_graph()
    assert not list(find_parser_errors(graph, 17))
    graph.opset_import[0].version = 19
    graph.graph.node[1].input[0] = "images"
    assert list(find_parser_errors(graph, 17)) == ["opset 19 is newer than 17", "planes: uint8 must be cast first"]


def test_fake_detects_unbound_addresses(machine, tiny_bundle, monkeypatch):
    monkeypatch.setattr("tests.fakes.engine.FakeExecutionContext.set_tensor_address", lambda *_: True)
    with pytest.raises(InspectionError, match="no address"):
        TensorRTBackend(tiny_bundle, "fp32")


def test_fake_detects_misaligned_addresses(machine, tiny_bundle, monkeypatch):
    monkeypatch.setattr(engine, "ADDRESS_ALIGNMENT", 4)
    with pytest.raises(FlawlineError, match="misaligned"):
        TensorRTBackend(tiny_bundle, "fp32")


def test_fake_detects_missing_synchronization(machine, tiny_bundle, monkeypatch):
    with TensorRTBackend(tiny_bundle, "fp32") as backend:
        with monkeypatch.context() as patch, pytest.raises(InspectionError, match="did not run"):
            patch.setattr(cuda_bindings.find_device(), "synchronize_stream", lambda stream: None)
            backend.run()
        address = next(key for key, (kind, _) in machine.gpu.live.items() if kind == "device")
        with cuda_bindings.find_device().activate_context():
            assert_misuse_detected(
                machine, "before a stream was synchronized", machine.gpu.release_resource, "device", address
            )
        backend.run()


def test_fake_detects_missing_context(machine, tiny_bundle, monkeypatch):
    with TensorRTBackend(tiny_bundle, "fp32") as backend, monkeypatch.context() as patch, ThreadPoolExecutor(1) as pool:
        patch.setattr(cuda_bindings.find_device(), "activate_context", nullcontext)
        assert_misuse_detected(machine, "without a current context", pool.submit(backend.run).result)


def test_fake_detects_capture_without_first_run(fake_gpu, tiny_bundle, monkeypatch):
    fake_gpu()
    monkeypatch.setattr(
        engine.Launcher,
        "__init__",
        lambda self, device, stream, enqueue, blocks, contexts, stack: device.capture_graph(enqueue, stream, stack),
    )
    with pytest.raises(InspectionError, match="CaptureInvalidated"):
        TensorRTBackend(tiny_bundle, "fp32")


def test_fake_lists_leaked_resources(machine, tiny_bundle):
    with TensorRTBackend(tiny_bundle, "fp32"), cuda_bindings.find_device().activate_context():
        extra = "executable" if machine.has_graphs else "pushed context"
        assert set(machine.gpu.list_leaks()) == {"device", "pinned", "stream", "engine", "execution context", extra}
