import numpy as np
import pytest

from flawline.bundle.bundle import Bundle
from flawline.parity.golden import GoldenSet
from flawline.runtime.backends import sparse_box_head
from flawline.runtime.backends.openvino import OpenVINOGraph

pytestmark = pytest.mark.workstation


@pytest.mark.parametrize(("batch_size", "is_cached", "position_count"), [(1, True, 0), (3, False, 0), (3, False, 100)])
def test_sparse_boxes_equal_dense_boxes_at_candidates(demo_bundle, monkeypatch, batch_size, is_cached, position_count):
    """The demo's levels have 12 x 12 and 6 x 6 anchors, so blocks touch and cross the borders.

    With a `position_count` of 100, the coarser level stays dense.
    """
    import onnx

    from flawline.graph.batch_size import set_batch_size

    graph = set_batch_size(onnx.load(demo_bundle / "int8-cpu.onnx"), batch_size).SerializeToString()
    dense = OpenVINOGraph(graph, "int8")
    monkeypatch.setattr(sparse_box_head, "_MIN_SAVED_MACS", 1)
    monkeypatch.setattr(sparse_box_head, "_TYPICAL_POSITION_COUNT", position_count)
    monkeypatch.setattr(sparse_box_head, "_BATCH_MULTIPLE", 1)
    sparse = OpenVINOGraph(graph, "int8")
    if is_cached:
        sparse = OpenVINOGraph(sparse.serialize(), "int8", is_compiled=True).clone()
    golden, candidate_count, skipped_count = GoldenSet.load(Bundle.open(demo_bundle)), 0, 0
    for start in range(0, 12, batch_size):
        dense.images[:] = sparse.images[:] = [golden.read_image(start + index) for index in range(batch_size)]
        expected_boxes, expected_scores = dense.run()
        boxes, scores = map(np.stack, zip(*sparse.find_candidates(0.25)))
        is_candidate = expected_scores.max(axis=2) >= 0.25
        np.testing.assert_allclose(scores, expected_scores, atol=0.01)  # bf16 layers need these tolerances
        np.testing.assert_allclose(boxes[is_candidate], expected_boxes[is_candidate], atol=0.5)
        candidate_count += is_candidate.sum()
        skipped_count += (np.abs(boxes - expected_boxes).max(axis=2) > 1).sum()
        assert np.abs(sparse.run()[0] - expected_boxes).mean() < 0.1
    assert candidate_count > 50 and skipped_count > 500
