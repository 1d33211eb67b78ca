"""CudaDevice by itself, on a real GPU too. It needs no TensorRT, so it also runs on GPUs that TensorRT lacks."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import numpy as np
import pytest

from flawline.core.errors import InspectionError
from flawline.runtime.tensorrt.cuda_bindings import find_device

SIZE = 1 << 20


@pytest.fixture
def device(any_cuda):
    return find_device()


@pytest.fixture
def round_trip(device):
    """Upload bytes, overwrite the first four, and download them, as for a frame."""
    with device.activate_context(), ExitStack() as exit_stack:
        stream, address = device.create_stream(exit_stack), device.allocate_device(SIZE, exit_stack)
        sent, received = device.allocate_pinned(SIZE), device.allocate_pinned(SIZE)

        def enqueue():
            device.memcpy_htod_async(address, sent, stream)
            device.memset_async(address, 0xFF, 4, stream)
            device.memcpy_dtoh_async(received, address, stream)

        def check_round_trip(launch, seed):
            sent[:] = np.random.default_rng(seed).integers(0, 255, SIZE, np.uint8)
            with device.activate_context():
                launch()
                device.synchronize_stream(stream)
            assert received[:4].tolist() == [255] * 4
            assert np.array_equal(received[4:], sent[4:])

        assert address % 256 == 0
        check_round_trip(enqueue, 0)
        yield enqueue, check_round_trip, lambda work: device.capture_graph(work, stream, exit_stack)


def test_graph_transfers_each_new_frame_in_any_thread(device, round_trip):
    enqueue, check_round_trip, capture = round_trip
    graph = capture(enqueue)
    assert (graph is None) == (device.binding == "pycuda")
    launch = graph or enqueue
    check_round_trip(launch, 1)
    with ThreadPoolExecutor(1) as pool:
        pool.submit(check_round_trip, launch, 2).result()


def test_stream_works_after_failed_capture(device, round_trip):
    if device.binding == "pycuda":
        pytest.skip("pycuda has no graphs")
    enqueue, check_round_trip, capture = round_trip

    def enqueue_and_raise():
        enqueue()
        raise InspectionError("refused")

    with pytest.raises(InspectionError, match="refused"):
        capture(enqueue_and_raise)
    check_round_trip(enqueue, 1)
