"""The TensorRT backend's buffers, threads and failures. Tests that take `any_gpu` also run on a real GPU."""

import gc
import inspect
import subprocess
import sys
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

from flawline.core.errors import FlawlineError, InspectionError
from flawline.runtime.backends.onnxruntime import OnnxRuntimeBackend
from flawline.runtime.backends.tensorrt import TensorRTBackend
from flawline.runtime.tensorrt.cuda_bindings import CudaPython, find_device
from tests.fakes import FakeMachine
from tests.fakes.tiny_bundle import create_tiny_bundle


def create_noise(seed):
    return np.random.default_rng(seed).integers(0, 256, (32, 32, 3), np.uint8)


def assert_matches_reference(backend, bundle, seeds=(1, 2, 1)):
    with OnnxRuntimeBackend(bundle, "fp32") as reference:
        for seed in seeds:
            for actual, expected in zip(backend.infer(create_noise(seed)), reference.infer(create_noise(seed))):
                np.testing.assert_allclose(actual, expected, atol=1e-4)


def test_backend_returns_each_frames_outputs(any_gpu, tiny_bundle, caplog):
    with TensorRTBackend(tiny_bundle, "fp32") as backend:
        assert_matches_reference(backend, tiny_bundle)
    assert "cannot be captured" not in caplog.text


def test_serialized_plan_gives_equal_outputs(any_gpu, tiny_bundle):
    with TensorRTBackend(tiny_bundle, "fp32") as backend:
        plan = backend.serialize()
    assert plan[1:4] == b"trt"  # TensorRT's own magic number, with no header before it
    with TensorRTBackend(tiny_bundle, "fp32", plan) as backend:
        assert_matches_reference(backend, tiny_bundle)


def test_corrupt_and_mismatched_plans_are_rejected(any_gpu, tiny_bundle, tmp_path):
    with TensorRTBackend(tiny_bundle, "fp32") as backend:
        plan = backend.serialize()
    for invalid_plan in (plan[: len(plan) // 2], b"\x02\0\0\0{}" + plan):
        with pytest.raises(FlawlineError, match=r"cannot load the engine.*flawline build"):
            TensorRTBackend(tiny_bundle, "fp32", invalid_plan)
    for other in (create_tiny_bundle(tmp_path / "wider", side=64), create_tiny_bundle(tmp_path / "more", classes=5)):
        with pytest.raises(FlawlineError, match="this bundle needs"):
            TensorRTBackend(other, "fp32", plan)


def test_any_thread_can_build_run_and_close(any_gpu, tiny_bundle):
    def call_in_new_thread(function, *arguments):
        with ThreadPoolExecutor(1) as pool:
            return pool.submit(function, *arguments).result()

    for backend in (TensorRTBackend(tiny_bundle, "fp32"), call_in_new_thread(TensorRTBackend, tiny_bundle, "fp32")):
        call_in_new_thread(assert_matches_reference, backend, tiny_bundle)
        assert_matches_reference(backend, tiny_bundle)
        call_in_new_thread(backend.close)


def test_two_engines_run_concurrently(any_gpu, tiny_bundle, tmp_path):
    other = create_tiny_bundle(tmp_path / "other", seed=1)
    with TensorRTBackend(tiny_bundle, "fp32") as first, TensorRTBackend(
        other, "fp32"
    ) as second, ThreadPoolExecutor() as pool:
        list(pool.map(assert_matches_reference, [first, second], [tiny_bundle, other], [range(30)] * 2))


def test_clone_shares_engines_and_outlives_original(any_gpu, tiny_bundle):
    with TensorRTBackend(tiny_bundle, "fp32") as original, original.clone() as clone:
        with ThreadPoolExecutor() as pool:
            list(pool.map(assert_matches_reference, [original, clone], [tiny_bundle] * 2, [range(10), range(10, 20)]))
        with original.lock_session() as first, clone.lock_session() as second:
            assert first.engine is second.engine and first.top_k.engine is second.top_k.engine
        original.close()
        assert_matches_reference(clone, tiny_bundle)


def test_closed_backend_raises_and_keeps_returned_arrays_readable(any_gpu, tiny_bundle):
    backend = TensorRTBackend(tiny_bundle, "fp32")
    canvas, (_, scores) = backend.images[0], backend.infer(create_noise(1))
    saved_scores = scores.copy()
    backend.close()
    backend.close()
    assert (scores == saved_scores).all() and (canvas == create_noise(1)).all()
    with pytest.raises(InspectionError, match="closed"):
        backend.infer(create_noise(1))


def test_pinned_memory_is_freed_with_its_last_view(machine, tiny_bundle):
    with TensorRTBackend(tiny_bundle, "fp32") as backend:
        canvas = backend.images[0]
    assert machine.gpu.list_leaks() == ["pinned"]
    del canvas
    assert machine.gpu.list_leaks() == []


def test_unclosed_backend_is_freed_on_collection(machine, tiny_bundle):
    TensorRTBackend(tiny_bundle, "fp32").run()
    assert machine.gpu.list_leaks() == []


@pytest.mark.parametrize("binding", ["cuda.bindings.runtime", "pycuda.driver", pytest.param("", marks=pytest.mark.gpu)])
def test_exit_is_clean_with_running_thread(binding, tiny_bundle, request):
    script = """
import atexit, sys, threading
if sys.argv[2]:  # registered first, so it runs last
    atexit.register(lambda: print(set(machine.gpu.list_leaks()) - {"pinned"}, machine.gpu.misuses))
    from tests.fakes import FakeMachine
    machine = FakeMachine(10, sys.argv[2])
    sys.modules.update(machine.modules)
from flawline.bundle.bundle import Bundle
from flawline.core.errors import InspectionError
from flawline.runtime.backends.tensorrt import TensorRTBackend
backend, running = TensorRTBackend(Bundle.open(sys.argv[1]), "fp32"), threading.Event()
def run_frames():
    try:
        while backend.run():
            running.set()
    except InspectionError:
        pass
threading.Thread(target=run_frames, daemon=True).start()
running.wait()
"""
    if not binding:
        request.getfixturevalue("real_gpu")
    command = [sys.executable, "-c", script, tiny_bundle.directory, binding]
    process = subprocess.run(command, capture_output=True, text=True, cwd=Path(__file__).parents[3], timeout=300)
    assert process.returncode == 0 and "Traceback" not in process.stderr, process.stderr
    assert process.stdout == ("set() []\n" if binding else "")


def test_frame_takes_one_launch_and_one_synchronization(machine, tiny_bundle):
    with TensorRTBackend(tiny_bundle, "fp32") as backend:
        machine.gpu.calls.clear()
        backend.find_candidates(0.99)
        steps = {"launch": 1} if machine.has_graphs else {"copy": 2, "memset": 2, "execute": 2, "kernels": 2}
        assert machine.gpu.calls == {**steps, "synchronize": 1}


def test_memory_is_constant_over_many_frames(fake_gpu, tiny_bundle):
    gpu = fake_gpu().gpu
    with TensorRTBackend(tiny_bundle, "fp32") as backend:
        resources, allocation_count = set(gpu.live), gpu.calls["create device"] + gpu.calls["create pinned"]
        for _ in range(300):
            backend.find_candidates(0.99)
        tracemalloc.start()
        for _ in range(400):
            backend.find_candidates(0.99)
        gc.collect()  # uncollected cycles and free lists are not leaks
        growth_bytes = tracemalloc.get_traced_memory()[0]
        tracemalloc.stop()
        assert (
            set(gpu.live) == resources and gpu.calls["create device"] + gpu.calls["create pinned"] == allocation_count
        )
        assert growth_bytes < 16_000  # bytes: less than one small object per frame


def test_callers_current_device_is_restored(fake_gpu, tiny_bundle):
    cuda = fake_gpu().cuda
    cuda.cudaSetDevice(1)
    with TensorRTBackend(tiny_bundle, "fp32") as backend:
        assert_matches_reference(backend, tiny_bundle)
    assert cuda.cudaGetDevice()[1] == 1


@pytest.mark.parametrize(
    "fault", ["rejected_calls", "skipped_calls", "begin capture", "end capture", "create executable"]
)
def test_failed_capture_falls_back_to_plain_enqueue(fake_gpu, tiny_bundle, fault, caplog):
    machine = fake_gpu()
    if fault in ("rejected_calls", "skipped_calls"):
        getattr(machine.faults, fault).add("capture")
    else:
        machine.gpu.failing_calls[fault] = "cudaErrorStreamCaptureUnsupported"
    with TensorRTBackend(tiny_bundle, "fp32") as backend:
        assert_matches_reference(backend, tiny_bundle)
    assert "CUDA graph" in caplog.text


@pytest.mark.parametrize("fault", ["rejected_calls", "skipped_calls"])
def test_skipped_enqueue_never_returns_stale_outputs(fake_gpu, tiny_bundle, fault):
    faults = fake_gpu(binding="pycuda.driver").faults
    with TensorRTBackend(tiny_bundle, "fp32") as backend:
        backend.infer(create_noise(1))
        getattr(faults, fault).add("enqueue")
        with pytest.raises(InspectionError, match="did not run"):
            backend.infer(create_noise(2))
        getattr(faults, fault).clear()
        assert_matches_reference(backend, tiny_bundle)


def test_empty_graph_never_returns_stale_outputs(fake_gpu, tiny_bundle):
    cuda = fake_gpu().cuda
    with TensorRTBackend(tiny_bundle, "fp32") as backend:
        backend.infer(create_noise(1))
        cuda.cudaGraphLaunch = lambda graph, stream: (cuda.cudaError_t.cudaSuccess,)
        with pytest.raises(InspectionError, match="did not run"):
            backend.infer(create_noise(2))


def test_device_error_raises_inspection_error(machine, tiny_bundle):
    with TensorRTBackend(tiny_bundle, "fp32") as backend:
        machine.gpu.failing_calls["synchronize"] = "cudaErrorIllegalAddress"
        with pytest.raises(InspectionError, match="IllegalAddress"):
            backend.run()


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ("build", "could not build the fp32 engine.*any implementation"),
        ("context", "out of memory"),
        ("address", "rejected the buffer"),
        ("enqueue", "enqueue rejected"),
        ("create stream", "MemoryAllocation"),
        ("create pinned", "MemoryAllocation"),
        ("create device", "MemoryAllocation"),
    ],
)
def test_failed_start_reports_cause_and_leaks_nothing(machine, tiny_bundle, fault, message):
    if fault.startswith("create"):
        machine.gpu.failing_calls[fault] = "cudaErrorMemoryAllocation"
    else:
        machine.faults.rejected_calls.add(fault)
    with pytest.raises(FlawlineError, match=message):
        TensorRTBackend(tiny_bundle, "fp32")
    assert set(machine.gpu.list_leaks()) <= {"pinned"}  # which the traceback may still reference


def test_environment_names_library_and_gpu(fake_gpu):
    fake_gpu(8, name="Xavier", capability=(7, 2))
    assert TensorRTBackend.describe_environment() == "TensorRT 8.5.2.2 on Xavier (compute capability 7.2, 8 SMs, 4 GiB)"


def test_tensorrt_is_not_imported_without_device(machine, monkeypatch):
    machine.gpu.present = False
    monkeypatch.setattr("flawline.runtime.tensorrt.environment.load_tensorrt", lambda: pytest.fail("imported"))
    with pytest.raises(FlawlineError, match=r"no usable CUDA device.*flawline doctor"):
        TensorRTBackend.describe_environment()


def test_cuda_python_is_preferred_over_pycuda(fake_gpu, monkeypatch):
    pycuda = fake_gpu(binding="pycuda.driver").cuda
    for present, binding in ((True, "cuda-python"), (False, "pycuda")):
        fake_gpu().gpu.present = present
        monkeypatch.setitem(sys.modules, "pycuda.driver", pycuda)
        assert find_device().binding == binding


def test_real_cuda_python_accepts_our_arguments():
    """Without a driver it still converts each argument, and raises TypeError for a wrong one."""
    real = pytest.importorskip("cuda.bindings.runtime")
    if real.cudaGetDeviceCount()[0] != real.cudaError_t.cudaErrorInsufficientDriver:
        pytest.skip("a driver would act on the placeholder addresses")
    placeholders = {
        "cudaGetDeviceProperties": real.cudaDeviceProp(),
        "cudaStreamCreateWithFlags": real.cudaStream_t(7),
        "cudaStreamEndCapture": real.cudaGraph_t(8),
        "cudaGraphInstantiateWithFlags": real.cudaGraphExec_t(9),
        "cudaPointerGetAttributes": real.cudaPointerAttributes(),
    }
    called = set()

    def wrap_as_successful(name):
        def call(*arguments):
            _, *values = getattr(real, name)(*arguments)
            called.add(name)
            return (real.cudaError_t.cudaSuccess, *(placeholders.get(name, 256) for _ in values))

        return call

    calls = {
        name for name in vars(FakeMachine().cuda) if name.startswith("cuda") and inspect.isroutine(getattr(real, name))
    }
    device = CudaPython(SimpleNamespace(**{**vars(real), **{name: wrap_as_successful(name) for name in calls}}))
    with device.activate_context(), ExitStack() as exit_stack:
        stream, address, host = (
            device.create_stream(exit_stack),
            device.allocate_device(4, exit_stack),
            np.zeros(4, np.uint8),
        )
        device._allocate_host(4, exit_stack)
        device.memcpy_htod_async(address, host, stream)
        device.memcpy_dtoh_async(host, address, stream)
        device.capture_graph(lambda: device.memset_async(address, 0xFF, 4, stream), stream, exit_stack)()
        device.memcpy_dtoh(host, address)
        device.memcpy_dtod_async(address, address, 4, stream)
        device.synchronize_external_stream(address, 1)
        device.synchronize_external_stream(address, None)
        device.synchronize_stream(stream)
    assert device.get_stream_handle(stream) == 7 and called == calls - {"cudaGetLastError"}
