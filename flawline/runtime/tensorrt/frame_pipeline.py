"""A whole frame on the GPU: preprocessing, the network and TopK, with at most one copy on the host."""

from __future__ import annotations

import math
from contextlib import ExitStack
from time import perf_counter
from typing import Any

import numpy as np

from flawline.core.errors import InspectionError
from flawline.core.inference import FrameOutputs
from flawline.runtime.tensorrt.cuda_frame import CudaFrame
from flawline.runtime.tensorrt.engine import ADDRESS_ALIGNMENT, Engine, OutputBlock
from flawline.runtime.tensorrt.preprocess import FrameLayout
from flawline.runtime.tensorrt.session import InferenceSession, InputStage

# In gray levels. OpenCV rounds to uint8 after each halving and after the bilinear step; the GPU rounds once.
_MAX_RESIZE_ERROR, _MAX_MEAN_RESIZE_ERROR = 3, 1.0


class FramePipeline:
    """Runs frames of one layout through `session`. Use it with the CUDA context active.

    With `mapped`, the preprocessing engine reads page-locked host memory directly. Its input address then changes from
    frame to frame, so it is enqueued before the CUDA graph. Otherwise the frame is uploaded, and it is in the graph.
    """

    def __init__(
        self, session: InferenceSession, engine: Engine, layout: FrameLayout, mapped: bool, exit_stack: ExitStack
    ) -> None:
        device, stream, frame_bytes = session.device, session.stream, math.prod(layout.frame_shape)
        self._session, self._device, self._stream, self._layout, self._mapped = session, device, stream, layout, mapped
        self._staging = device.allocate_pinned(frame_bytes).reshape(layout.frame_shape)
        self._frame_address = (
            session.input_address if layout.is_identity else device.allocate_device(frame_bytes, exit_stack)
        )
        self._index_buffer = device.allocate_pinned(4 * layout.max_sample_count).view(np.int32)
        self._index_address = device.allocate_device(self._index_buffer.nbytes, exit_stack)
        outputs = {name: engine.tensors[name] for name in ("first_sample", "samples")}
        block = OutputBlock(device, outputs, stream, exit_stack)
        addresses = {"frame": self._frame_address, "sample_indices": self._index_address, **block.addresses}
        if not layout.is_identity:
            addresses["images"] = session.input_address
        context = engine.create_context(addresses, stream, exit_stack)

        def enqueue_preprocessing() -> None:
            block.enqueue_sentinel()
            context.enqueue()
            block.enqueue_download()

        self._block, self._context = block, context
        device.memset_async(self._frame_address, 0, frame_bytes, stream)
        self._upload_indices(np.zeros(1, np.int32))
        try:
            self._enqueue_mapped(self._frame_address)
        finally:
            device.synchronize_stream(stream)
        stage = InputStage(block.enqueue_download if mapped else enqueue_preprocessing, block, context)
        self._launcher = session.create_launcher(stage, exit_stack)

    def _upload_indices(self, sample_indices: np.ndarray) -> None:
        self._index_buffer.fill(0)
        self._index_buffer[: len(sample_indices)] = self._sample_indices = sample_indices
        self._device.memcpy_htod_async(self._index_address, self._index_buffer, self._stream)

    def _enqueue_mapped(self, frame_address: int) -> None:
        self._context.set_address("frame", frame_address)
        self._block.enqueue_sentinel()
        self._context.enqueue()

    def run_frame(self, frame: Any, sample_indices: np.ndarray, min_score: float) -> FrameOutputs:
        """`frame` is an array or a CudaFrame of the layout's shape. A page-locked buffer is not copied on the host."""
        device, stream, address, copy_seconds = self._device, self._stream, self._frame_address, 0.0
        if not isinstance(frame, CudaFrame) and not device.is_pinned(frame):
            start_time = perf_counter()
            np.copyto(self._staging, frame)
            frame, copy_seconds = self._staging, perf_counter() - start_time
        try:
            if sample_indices is not self._sample_indices:
                self._upload_indices(sample_indices)
            if isinstance(frame, CudaFrame):
                device.memcpy_dtod_async(address, frame.address, frame.size, stream)
            elif self._mapped and frame.ctypes.data % ADDRESS_ALIGNMENT == 0:
                address = frame.ctypes.data
            else:
                device.memcpy_htod_async(address, frame, stream)
            if self._mapped:
                self._enqueue_mapped(address)
        except InspectionError:
            device.synchronize_stream(stream)  # the caller may free the frame
            raise
        self._launcher.execute()
        [(boxes, scores)] = self._session.get_candidates(min_score)
        return FrameOutputs(boxes, scores, self._block.arrays["samples"][: len(sample_indices)], copy_seconds)

    def validate_against_host(self, frame: np.ndarray, expected: np.ndarray) -> None:
        """Raise InspectionError unless `frame` gives the host's network input, `expected`, and true samples of it."""
        layout, session = self._layout, self._session
        sample_indices = np.random.default_rng(0).integers(0, expected.size, layout.max_sample_count)
        self._device.memset_async(session.input_address, 0, expected.size, self._stream)
        samples = self.run_frame(frame, sample_indices, 1.0).samples
        actual = np.empty_like(expected)
        self._device.memcpy_dtoh(actual, session.input_address)
        errors = np.maximum(actual, expected) - np.minimum(actual, expected)
        if errors.max() > _MAX_RESIZE_ERROR * layout.is_resized or errors.mean() > _MAX_MEAN_RESIZE_ERROR:
            raise InspectionError(f"Its network input differs from the host's by up to {errors.max()} gray levels")
        if not np.array_equal(samples, actual.take(sample_indices)):
            raise InspectionError("Its image-quality samples differ from its network input")
