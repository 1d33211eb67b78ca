"""Preprocessing on the GPU gives the host's network input, or falls back to the host."""

from contextlib import ExitStack
from functools import partial
from types import SimpleNamespace

import numpy as np
import pytest

from flawline.core.errors import InspectionError
from flawline.core.input_spec import InputSpec
from flawline.core.letterbox import Letterbox, LetterboxTransform
from flawline.runtime.backends.tensorrt import TensorRTBackend
from flawline.runtime.engine_cache import get_cache_root
from flawline.runtime.tensorrt import frame_pipeline_cache
from flawline.runtime.tensorrt.cuda_bindings import find_device
from flawline.runtime.tensorrt.cuda_frame import CudaFrame, load_cuda_array
from flawline.runtime.tensorrt.preprocess import FrameLayout, build_preprocess_plan
from tests.fakes.tiny_bundle import create_tiny_bundle
from tests.fixtures.gpu import upload_array

SPEC = InputSpec((64, 64), 114, 8)
SAMPLE_INDICES = np.arange(64 * 64 * 3)[::5]
LAYOUTS = {
    "identity": (LetterboxTransform.fit((64, 64), (64, 64)), 3, False),
    "padded gray": (LetterboxTransform.fit((45, 61), (64, 64), 1.0), 1, False),
    "pooled RGB": (LetterboxTransform.fit((108, 192), (64, 64)), 3, True),
    "pooled exactly": (LetterboxTransform.fit((256, 128), (64, 64)), 1, False),
    "stretched": (LetterboxTransform((40, 400), 0, 0, 64, 64), 3, False),
    "bilinear of format 1": (LetterboxTransform.fit((201, 333), (64, 64))._replace(average=False), 3, False),
}


@pytest.fixture
def bundle(tmp_path):
    return create_tiny_bundle(tmp_path, side=64)


@pytest.fixture
def set_fastest(monkeypatch):
    """Call it with "copied", "mapped" or "host" to decide the outcome of the next timing."""

    def set_durations(fastest):
        durations = iter([1.0 if name == fastest else 2.0 for name in ("copied", "mapped", "host")] * 9)
        monkeypatch.setattr(frame_pipeline_cache, "measure_duration_ms", lambda function: next(durations))

    return set_durations


def create_frame(transform, channels, seed=1):
    shape = transform.source_hw + (3,) * (channels == 3)
    return np.random.default_rng(seed).integers(0, 256, shape, np.uint8)


def assert_matches_host(backend, frame, pixels, rgb, transform):
    """`frame` holds `pixels`, in any kind of memory."""
    outputs = backend.run_frame(frame, rgb, transform, SAMPLE_INDICES, 1e-6)
    samples, scores = outputs.samples.astype(int), outputs.scores.copy()
    Letterbox(SPEC, backend.images[0]).draw_frame(pixels, rgb, transform)
    assert np.abs(samples - backend.images.take(SAMPLE_INDICES)).max() <= 2
    np.testing.assert_allclose(scores, backend.run()[1][0], atol=0.01)
    return outputs


@pytest.mark.parametrize("name", LAYOUTS)
def test_gpu_preprocessing_matches_host(one_gpu, bundle, name):
    transform, channels, rgb = LAYOUTS[name]
    with TensorRTBackend(bundle, "fp32") as backend:
        tuning = backend.prepare_frames(transform, channels, rgb)
        assert tuning.error is None and (tuning.mapped_ms is None) == (name == "identity")
        frame = backend.allocate_frame(create_frame(transform, channels).shape)
        for seed in (1, 2):
            frame[...] = create_frame(transform, channels, seed)
            assert_matches_host(backend, frame, frame, rgb, transform)


@pytest.mark.parametrize("fastest", ["copied", "mapped"])
def test_each_kind_of_memory_gives_its_own_frames_outputs(any_gpu, bundle, set_fastest, fastest):
    transform, channels, rgb = LAYOUTS["pooled RGB"]
    set_fastest(fastest)
    with TensorRTBackend(bundle, "fp32") as backend, backend.clone() as clone, ExitStack() as exit_stack:
        assert backend.prepare_frames(transform, channels, rgb).uses_mapped_memory == (fastest == "mapped")
        pixels = [create_frame(transform, channels, seed) for seed in range(5)]
        pinned_frame, unaligned = backend.allocate_frame(pixels[0].shape), backend.allocate_frame((109, 192, 3))[1:]
        pinned_frame[...], unaligned[...] = pixels[2:4]
        cuda_frame = load_cuda_array(upload_array(pixels[4], exit_stack))
        frames = [pixels[0], np.asfortranarray(pixels[1]), pinned_frame, unaligned, cuda_frame]
        for runner in (backend, clone):
            outputs = [assert_matches_host(runner, *pair, rgb, transform) for pair in zip(frames, pixels)]
            assert [output.copy_seconds > 0 for output in outputs] == [True, True, False, False, False]


@pytest.mark.parametrize(("fastest", "uploaded_frame_count"), [("copied", 1), ("mapped", 0), ("host", 1)])
def test_timing_selects_how_frames_reach_gpu(fake_gpu, bundle, set_fastest, fastest, uploaded_frame_count):
    gpu, (transform, channels, rgb) = fake_gpu().gpu, LAYOUTS["pooled RGB"]
    set_fastest(fastest)
    with TensorRTBackend(bundle, "fp32") as backend:
        backend.prepare_frames(transform, channels, rgb)
        frame = create_frame(transform, channels)
        assert (backend.run_frame(frame, rgb, transform, SAMPLE_INDICES, 0.99) is None) == (fastest == "host")
        pinned_frame = backend.allocate_frame(frame.shape)
        for _ in range(2):
            gpu.calls.clear(), gpu.copied_bytes.clear()
            backend.run_frame(pinned_frame, rgb, transform, SAMPLE_INDICES, 0.99)
        assert gpu.copied_bytes["htod"] == uploaded_frame_count * frame.nbytes
        assert gpu.calls["launch"] == gpu.calls["synchronize"] == 1 and gpu.calls["create device"] == 0


FAULTS = {
    "unbuildable": lambda faults: faults.unbuildable.add("preprocess"),
    "skipped": lambda faults: faults.skipped_calls.add("preprocess"),
    "shifted": lambda faults: faults.corrupt_outputs.update(
        preprocess=lambda images, **_: np.copyto(images, np.roll(images, 3))
    ),
    "wrong samples": lambda faults: faults.corrupt_outputs.update(preprocess=lambda samples, **_: samples[9:].fill(0)),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_faulty_preprocessing_engine_falls_back_to_host(fake_gpu, bundle, fault, caplog):
    faults, (transform, channels, rgb) = fake_gpu().faults, LAYOUTS["pooled RGB"]
    FAULTS[fault](faults)
    with TensorRTBackend(bundle, "fp32") as backend:
        assert backend.prepare_frames(transform, channels, rgb).error and "on the host" in caplog.text
        frame = backend.allocate_frame((*transform.source_hw, 3))
        assert backend.run_frame(frame, rgb, transform, SAMPLE_INDICES, 0.5) is None
        faults.unbuildable.clear(), faults.skipped_calls.clear(), faults.corrupt_outputs.clear()
        assert backend.prepare_frames(transform, channels, rgb).error
        assert backend.prepare_frames(transform, channels, rgb, retry=True).error is None


def test_no_memory_for_second_context_falls_back_to_host(fake_gpu, bundle, caplog):
    rejected_calls = fake_gpu().faults.rejected_calls
    with TensorRTBackend(bundle, "fp32") as backend:
        rejected_calls.add("context")
        assert "out of memory" in backend.prepare_frames(*LAYOUTS["identity"]).error and "on the host" in caplog.text
        rejected_calls.clear()
        assert backend.prepare_frames(*LAYOUTS["identity"]).error is None


def test_cached_engine_is_checked_again_when_it_is_loaded(fake_gpu, bundle, caplog):
    faults, (transform, channels, rgb) = fake_gpu().faults, LAYOUTS["pooled RGB"]
    with TensorRTBackend(bundle, "fp32") as backend:
        backend.prepare_frames(transform, channels, rgb)
        FAULTS["shifted"](faults)
        frame = backend.allocate_frame((*transform.source_hw, 3))
        assert backend.run_frame(frame, rgb, transform, SAMPLE_INDICES, 0.5) is None
    assert "differs from the host's" in caplog.text


def test_corrupt_cached_engine_is_built_again(fake_gpu, bundle):
    faults = fake_gpu().faults
    with TensorRTBackend(bundle, "fp32") as backend:
        for _ in range(2):
            backend.prepare_frames(*LAYOUTS["identity"])
        for path in get_cache_root().rglob("*.engine"):
            path.write_bytes(b"")
        backend.prepare_frames(*LAYOUTS["identity"])
    assert faults.auxiliary_builds.count("preprocess") == 2


def test_skipped_preprocessing_never_returns_stale_outputs(fake_gpu, bundle):
    faults, (transform, channels, rgb) = fake_gpu(binding="pycuda.driver").faults, LAYOUTS["pooled RGB"]
    with TensorRTBackend(bundle, "fp32") as backend:
        backend.prepare_frames(transform, channels, rgb)
        frame = backend.allocate_frame((*transform.source_hw, 3))
        assert backend.run_frame(frame, rgb, transform, SAMPLE_INDICES, 0.5)
        FAULTS["skipped"](faults)
        with pytest.raises(InspectionError, match="sentinel"):
            backend.run_frame(frame, rgb, transform, SAMPLE_INDICES, 0.5)


def test_unprepared_or_indivisible_frames_build_nothing(fake_gpu, bundle):
    faults, transform = fake_gpu().faults, LetterboxTransform.fit((201, 333), (64, 64))
    with TensorRTBackend(bundle, "fp32") as backend:
        frame = backend.allocate_frame((201, 333, 3))
        assert backend.run_frame(frame, False, transform, SAMPLE_INDICES, 0.5) is None
        assert "pooling size" in backend.prepare_frames(transform, 3, False).error
    assert faults.auxiliary_builds == ["top_k"]


@pytest.mark.parametrize(
    ("select", "stays_on_gpu"),
    [
        (lambda array: array[0], True),
        (lambda array: array.reshape(12, 24, 1), True),
        (lambda array: array[0, :, 1:7], False),
        (lambda array: array[0, ::-1, :, ::-1], False),
        (lambda array: array.reshape(12, 24).view(np.uint16), False),
    ],
)
def test_cuda_array_of_any_layout_gives_its_pixels(any_cuda, select, stays_on_gpu):
    memory = np.random.default_rng(0).integers(0, 256, (2, 6, 8, 3), np.uint8)
    view = select(memory)
    with ExitStack() as exit_stack:
        address = upload_array(memory, exit_stack).__cuda_array_interface__["data"][0]
        interface = {**view.__array_interface__, "data": (address + view.ctypes.data - memory.ctypes.data, False)}
        frame = load_cuda_array(SimpleNamespace(__cuda_array_interface__=interface))
        assert isinstance(frame, CudaFrame) == stays_on_gpu
        for key in (np.s_[:, :], np.s_[2:5, :], np.s_[1:3, 2:4]):
            assert np.array_equal(np.asarray(frame[key]), view[key].squeeze())


def test_cuda_array_is_read_only_after_its_producer_has_finished(fake_gpu):
    gpu = fake_gpu().gpu
    with ExitStack() as exit_stack:
        array = upload_array(np.zeros((4, 4), np.uint8), exit_stack)
        memory = gpu.get_view(["device"], array.__cuda_array_interface__["data"][0], 16)
        stream = int(find_device().create_stream(exit_stack))
        for value, interface in ((7, {}), (9, {"stream": stream})):
            array.__cuda_array_interface__.update(interface)
            gpu.get_resource("stream", stream).pending.append(partial(memory.fill, value))
            assert np.asarray(load_cuda_array(array)).min() == value
    with pytest.raises(InspectionError, match="invalid"):
        load_cuda_array(SimpleNamespace(__cuda_array_interface__={}))


@pytest.mark.parametrize("binding", ["cuda.bindings.runtime", "pycuda.driver"])
def test_cuda_array_on_second_gpu_is_never_read_early(fake_gpu, binding):
    gpu = fake_gpu(binding=binding).gpu
    with ExitStack() as exit_stack:
        array = upload_array(np.zeros((4, 4), np.uint8), exit_stack)
        address = array.__cuda_array_interface__["data"][0]
        gpu.peer_work[address] = partial(gpu.get_view(["device"], address, 16).fill, 7)
        if binding == "pycuda.driver":
            with pytest.raises(InspectionError, match="Install cuda-python"):
                load_cuda_array(array)
        else:
            assert np.asarray(load_cuda_array(array)).min() == 7


@pytest.mark.parametrize("name", LAYOUTS)
def test_rtx_builds_preprocessing_engine(rtx, name):
    layout = FrameLayout(*LAYOUTS[name], SPEC.size_hw, SPEC.pad_value)
    assert build_preprocess_plan(rtx, layout, target="sm86")[1:4] == b"trt"
