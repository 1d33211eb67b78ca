import numpy as np

from flawline.core.boxes import match_overlaps


def test_match_overlaps_is_one_to_one_in_priority_order():
    overlaps = np.array([[0.6, 0.9], [0.55, 0.95], [0.7, 0.7]])
    assert match_overlaps(overlaps, 0.5).tolist() == [1, 0, -1]
    assert match_overlaps(overlaps, np.array([0.5, 0.92])).tolist() == [[1, 0, -1], [-1, 1, -1]]
    assert match_overlaps(np.zeros((2, 0)), 0.5).tolist() == [-1, -1]
