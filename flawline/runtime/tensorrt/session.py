"""One set of buffers, one stream and one execution context of a detection engine."""

from __future__ import annotations

import math
from contextlib import ExitStack
from typing import Callable, NamedTuple, Sequence

import numpy as np

from flawline.bundle.names import ANOMALY_TENSOR
from flawline.core.errors import FlawlineError, InspectionError
from flawline.runtime.tensorrt.engine import REBUILD_REMEDY, Engine, ExecutionContext, Launcher, OutputBlock, TensorSpec
from flawline.runtime.tensorrt.top_k import TopKStage


class InputStage(NamedTuple):
    """A step that fills the network's input on the device, and downloads `block`."""

    enqueue: Callable[[], None]
    block: OutputBlock
    context: ExecutionContext


class TopKMismatchError(InspectionError):
    def __init__(self) -> None:
        super().__init__("The TopK engine's outputs differ from the host's selection")


def _validate_tensors(engine: Engine, input_shape: tuple[int, ...], class_count: int, anomaly_size: int) -> None:
    batch, boxes = input_shape[0], engine.tensors.get("boxes")
    anchor_count = math.prod(boxes.shape) // (4 * batch) if boxes else 0
    expected = {
        "images": TensorSpec(input_shape, "uint8"),
        "boxes": TensorSpec((batch, anchor_count, 4), "float32"),
        "scores": TensorSpec((batch, anchor_count, class_count), "float32"),
    }
    if anomaly_size:
        expected[ANOMALY_TENSOR] = TensorSpec((batch, anomaly_size), "float32")
    if engine.tensors != expected or anchor_count < 1:
        actual, required = ({name: tuple(spec) for name, spec in specs.items()} for specs in (engine.tensors, expected))
        raise FlawlineError(f"The engine has the tensors {actual}, but this bundle needs {required}", REBUILD_REMEDY)


def _are_finite(boxes: np.ndarray, scores: np.ndarray) -> bool:
    return math.isfinite(boxes.sum() + scores.sum())


class InferenceSession:
    """A batch takes one CUDA graph launch (upload, network, TopK, download) and one wait.

    Call every method with the CUDA context active. `exit_stack` owns all resources.
    """

    def __init__(
        self,
        engine: Engine,
        input_shape: tuple[int, ...],
        class_count: int,
        exit_stack: ExitStack,
        anomaly_size: int = 0,
    ) -> None:
        """`anomaly_size` is the length of the anomaly head's output for one image, or 0 without a head."""
        _validate_tensors(engine, input_shape, class_count, anomaly_size)
        device = self.device = engine.device
        self.engine, self.exit_stack = engine, exit_stack
        self.stream = device.create_stream(exit_stack)
        self.images = device.allocate_pinned(math.prod(input_shape)).reshape(input_shape)
        self.images.fill(0)
        self.input_address = device.allocate_device(self.images.nbytes, exit_stack)
        outputs = {name: engine.tensors[name] for name in ("scores", "boxes")}
        self._outputs = OutputBlock(device, outputs, self.stream, exit_stack)
        addresses = {"images": self.input_address, **self._outputs.addresses}
        self._anomaly_block: OutputBlock | None = None
        self.anomaly_outputs: np.ndarray | None = None
        if anomaly_size:  # in a block of its own, since every launch downloads it, with or without TopK
            block = OutputBlock(device, {ANOMALY_TENSOR: engine.tensors[ANOMALY_TENSOR]}, self.stream, exit_stack)
            self._anomaly_block, self.anomaly_outputs = block, block.arrays[ANOMALY_TENSOR]
            addresses.update(block.addresses)
        self._context = engine.create_context(addresses, self.stream, exit_stack)
        self.top_k: TopKStage | None = None
        self._launcher = self._dense_launcher = self.create_launcher()

    def enable_top_k(self, engine: Engine) -> None:
        """Raises FlawlineError, and keeps downloading all anchors, unless the TopK engine matches the host.

        It overwrites `images`, and invalidates the results of earlier `create_launcher` calls.
        """
        try:
            self.top_k = TopKStage(engine, self._outputs, self.stream, self.exit_stack)
            self._launcher = self.create_launcher()
            rng = np.random.default_rng(0)
            self.images[...] = rng.integers(0, 256, (*self.images.shape[:2], 1, 3), np.uint8)
            self.images ^= rng.integers(0, 256, (len(self.images), 1, *self.images.shape[2:]), np.uint8)
            if not _are_finite(*self.run()):
                raise InspectionError("The network's outputs for noise are not finite, so TopK cannot be checked")
        except FlawlineError:
            self.disable_top_k()
            raise

    def disable_top_k(self) -> None:
        """It invalidates the results of earlier `create_launcher` calls."""
        self.top_k, self._launcher = None, self._dense_launcher

    def create_launcher(self, input_stage: InputStage | None = None, exit_stack: ExitStack | None = None) -> Launcher:
        """Return a launcher for the network and TopK, after `input_stage` or else after an upload of `images`."""
        device, stream, images, address = self.device, self.stream, self.images, self.input_address
        outputs, context, top_k = self._outputs, self._context, self.top_k  # no reference cycle through `self`
        anomaly_block = self._anomaly_block

        def enqueue() -> None:
            if input_stage:
                input_stage.enqueue()
            else:
                device.memcpy_htod_async(address, images, stream)
            outputs.enqueue_sentinel()
            if anomaly_block:
                anomaly_block.enqueue_sentinel()
            context.enqueue()
            if anomaly_block:
                anomaly_block.enqueue_download()
            if top_k:
                top_k.enqueue()
            else:
                outputs.enqueue_download()

        blocks, contexts = ([top_k.block], [context, top_k.context]) if top_k else ([outputs], [context])
        if anomaly_block:
            blocks.append(anomaly_block)
        if input_stage:
            blocks, contexts = [*blocks, input_stage.block], [*contexts, input_stage.context]
        return Launcher(device, stream, enqueue, blocks, contexts, exit_stack or self.exit_stack)

    def run(self) -> tuple[np.ndarray, np.ndarray]:
        """Return every anchor. The gate uses this, so it also checks TopK on every golden image."""
        self._launcher.execute()
        boxes, scores = self._get_all_outputs()
        if self.top_k and _are_finite(boxes, scores) and not self.top_k.matches_host(boxes, scores):
            raise TopKMismatchError
        return boxes, scores

    def find_candidates(self, min_score: float) -> Sequence[tuple[np.ndarray, np.ndarray]]:
        self._launcher.execute()
        return self.get_candidates(min_score)

    def get_candidates(self, min_score: float) -> Sequence[tuple[np.ndarray, np.ndarray]]:
        """Return the last execution's candidates. All anchors are downloaded if TopK may not hold every candidate."""
        return (self.top_k and self.top_k.get_candidates(min_score)) or list(zip(*self._get_all_outputs()))

    def _get_all_outputs(self) -> tuple[np.ndarray, np.ndarray]:
        if self.top_k:
            self._outputs.reset_sentinel()
            self._outputs.enqueue_download()
            self.device.synchronize_stream(self.stream)
            self._outputs.validate_sentinel()
        return self._outputs.arrays["boxes"], self._outputs.arrays["scores"]
