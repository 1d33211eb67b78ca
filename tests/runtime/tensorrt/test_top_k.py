"""Candidate selection on the GPU gives the host's detections, or falls back to it."""

import numpy as np
import pytest

from flawline.core.errors import InspectionError
from flawline.core.letterbox import LetterboxTransform
from flawline.core.postprocess import Selector
from flawline.runtime.backends.tensorrt import TensorRTBackend
from tests.fakes.tiny_bundle import create_tiny_bundle

SIDE, K = 256, 128  # 1,024 anchors
TRANSFORM = LetterboxTransform.fit((SIDE, SIDE), (SIDE, SIDE))


@pytest.fixture
def bundle(tmp_path):
    return create_tiny_bundle(tmp_path, side=SIDE, classes=20)


def fill_input(backend):
    backend.images[...] = np.random.default_rng(0).integers(0, 256, backend.images.shape, np.uint8)


def run_frame(backend, frame):
    return backend.run_frame(frame, False, TRANSFORM, np.zeros(1, np.intp), 0.999)


def assert_selects_like_host(backend, candidate_count):
    fill_input(backend)
    boxes, scores = (output.copy() for output in backend.run())
    best_scores = np.sort(scores[0].max(axis=1))[::-1]
    min_score = float(best_scores[candidate_count - 1]) if candidate_count else 0.999
    selector, candidates = Selector(min_score, iou=1.0), backend.find_candidates(min_score)
    for index, (candidate_boxes, candidate_scores) in enumerate(candidates):
        actual, expected = selector(candidate_boxes, candidate_scores), selector(boxes[index], scores[index])
        assert np.array_equal(actual.boxes, expected.boxes) and np.array_equal(actual.scores, expected.scores)
    assert len(selector(*candidates[0])) == candidate_count
    return len(candidates[0][0])


def test_every_candidate_is_returned_even_beyond_k(any_gpu, bundle):
    with TensorRTBackend(bundle, "fp32") as backend:
        row_counts = [assert_selects_like_host(backend, count) for count in (0, 1, K - 1, K, K + 1, 700)]
    assert row_counts == [1, 1, K - 1, 1024, 1024, 1024]


def test_each_image_of_batch_has_its_own_candidates(any_gpu, tmp_path):
    with TensorRTBackend(create_tiny_bundle(tmp_path, side=SIDE, batch=3), "fp32") as backend:
        assert assert_selects_like_host(backend, 10) == 10


def test_frame_downloads_fraction_of_outputs(fake_gpu, bundle):
    copied_bytes = fake_gpu().gpu.copied_bytes
    with TensorRTBackend(bundle, "fp32") as backend:
        copied_bytes.clear()
        backend.find_candidates(0.999)
    assert copied_bytes["dtoh"] < 1.2 * K * (4 + 20) * 4


@pytest.mark.parametrize(("output", "value"), [("scores", np.nan), ("scores", -0.5), ("boxes", np.inf)])
def test_invalid_value_outside_top_k_is_error(fake_gpu, bundle, output, value):
    faults = fake_gpu().faults
    with TensorRTBackend(bundle, "fp32") as backend:
        fill_input(backend)
        worst_anchor = backend.run()[1][0].max(axis=1).argmin()
        faults.corrupt_outputs["fp32"] = lambda **outputs: outputs[output][0, worst_anchor, 1:2].fill(value)
        with pytest.raises(InspectionError):
            Selector(0.999)(*backend.find_candidates(0.999)[0])


@pytest.mark.parametrize("fault", ["unbuildable", "skipped", "top_best", "top_anchors", "top_rows", "checksums"])
def test_faulty_top_k_engine_falls_back_to_host(fake_gpu, bundle, fault, caplog):
    faults = fake_gpu().faults
    if fault in ("unbuildable", "skipped"):
        (faults.unbuildable if fault == "unbuildable" else faults.skipped_calls).add("top_k")
    else:
        faults.corrupt_outputs["top_k"] = lambda **outputs: outputs[fault][0, -1:].fill(0)
    with TensorRTBackend(bundle, "fp32") as backend:
        assert assert_selects_like_host(backend, 10) == 1024
    assert "selected on the host" in caplog.text


def test_loading_plan_builds_no_top_k_engine(fake_gpu, bundle, monkeypatch, tmp_path):
    faults = fake_gpu().faults
    with TensorRTBackend(bundle, "fp32") as backend:
        plan = backend.serialize()
    with TensorRTBackend(bundle, "fp32", plan) as backend:
        assert assert_selects_like_host(backend, 10) == 10
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "empty"))
    with TensorRTBackend(bundle, "fp32", plan) as backend:
        assert assert_selects_like_host(backend, 10) == 1024
    assert faults.auxiliary_builds == ["top_k"]


def test_rejected_layer_falls_back_to_host(fake_gpu, bundle, caplog):
    fake_gpu().faults.rejected_calls.add("layer")
    with TensorRTBackend(bundle, "fp32") as backend:
        assert assert_selects_like_host(backend, 10) == 1024
        assert "addGather" in backend.prepare_frames(TRANSFORM, 1, False).error
    assert "selected on the host" in caplog.text


def test_top_k_is_not_used_if_it_cannot_be_checked(fake_gpu, bundle):
    corrupt_outputs = fake_gpu().faults.corrupt_outputs
    corrupt_outputs["fp32"] = lambda boxes, scores, **_: boxes[0, 5].fill(np.inf)
    with TensorRTBackend(bundle, "fp32") as backend:
        corrupt_outputs.clear()
        assert assert_selects_like_host(backend, 10) == 1024


def test_mismatch_after_loading_disables_top_k_for_clones_and_later_starts(fake_gpu, bundle, caplog):
    corrupt_outputs = fake_gpu().faults.corrupt_outputs
    with TensorRTBackend(bundle, "fp32") as backend:
        backend.prepare_frames(TRANSFORM, 1, False)
        frame = backend.allocate_frame((SIDE, SIDE))
        assert len(run_frame(backend, frame).scores) == 1
        corrupt_outputs["top_k"] = lambda top_rows, **_: top_rows[0, -1].fill(0)
        with backend.clone() as clone:
            assert assert_selects_like_host(clone, 10) == 1024
        assert assert_selects_like_host(backend, 10) == 1024
        corrupt_outputs.clear()
        actual = run_frame(backend, frame).scores.copy()
        backend.images.fill(0)
        assert np.array_equal(actual, backend.run()[1][0])
    with TensorRTBackend(bundle, "fp32") as backend:
        assert assert_selects_like_host(backend, 10) == 1024
    assert "To try it again, delete" in caplog.text


def test_frames_use_top_k_that_is_loaded_after_their_pipeline(fake_gpu, bundle):
    unbuildable = fake_gpu().faults.unbuildable
    unbuildable.add("top_k")
    with TensorRTBackend(bundle, "fp32") as backend:
        backend.prepare_frames(TRANSFORM, 1, False)
        frame = backend.allocate_frame((SIDE, SIDE))
        expected = run_frame(backend, frame).scores.max()
        unbuildable.clear()
        backend.load_top_k(allow_build=True)
        assert run_frame(backend, frame).scores.max() == expected
