import numpy as np

from flawline.runtime.frame_pool import FramePool


def make_pool():
    buffers = []

    def allocate_frame(shape):
        buffers.append(np.zeros(shape, np.uint8))
        return buffers[-1]

    return FramePool(allocate_frame, (4, 6)), buffers


def test_buffer_is_reused_only_after_its_last_view_is_dropped():
    pool, buffers = make_pool()
    view = pool.copy_frame(np.full((4, 6, 3), 1, np.uint8))[1:, :, 0]
    for value in range(2, 10):
        assert (pool.copy_frame(np.full((4, 6, 3), value, np.uint8)) == value).all()
    assert len(buffers) == 2 and (view == 1).all() and np.shares_memory(view, buffers[0])


def test_other_frames_are_copied_without_pool():
    pool, buffers = make_pool()
    for frame in (np.ones((4, 7), np.uint8), np.full((4, 6), 999, np.uint16)):
        copy = pool.copy_frame(frame)
        assert np.array_equal(copy, frame) and not np.shares_memory(copy, frame)
    assert not buffers
