import numpy as np
import pytest

from flawline.parity.probe_anchors import compute_probe_errors


def test_error_of_degenerate_box_is_relative_to_its_stride():
    boxes, scores = np.tile([10.0, 10, 9, 9], (16 + 4, 1)), np.full((16 + 4, 1), 0.01)
    errors = compute_probe_errors((boxes, scores), (boxes + 1, scores), (64, 64))
    assert set(errors.strides) == {16, 32}
    assert errors.box_errors == pytest.approx(1 / (2 * errors.strides))
