"""Capture of the training step in a CUDA graph, its check against the eager step, and the fallback to the latter."""

from __future__ import annotations

import logging
import warnings
from contextlib import contextmanager
from typing import Callable, Hashable, Iterator, Mapping, NamedTuple, Sequence

import torch
from torch import Tensor

from flawline.train.dataloader import Batch
from flawline.train.distributed import DistributedContext

logger = logging.getLogger(__name__)

_MIN_BOX_CAPACITY = 64
_UPDATE_TOLERANCE = 0.02  # of the norm of the eager step's change to each kind of state
_NOISE_TOLERANCE = 3  # times the difference between two eager steps, since kernels with atomics are not deterministic

StepFunction = Callable[[Batch], Tensor]  # it updates the state in place, and returns False if it skipped the update
State = Mapping[str, Sequence[Tensor]]


class _Capture(NamedTuple):
    graph: torch.cuda.CUDAGraph
    inputs: Batch  # the tensors that `graph` reads
    mode: Hashable


class StepGraph:
    """Runs a step function by replaying a graph of it, or eagerly unless `is_enabled`.

    The ranks capture, replay and fall back together: NCCL requires a collective to be captured on all of them or none.
    """

    def __init__(self, context: DistributedContext, state: State, is_enabled: bool) -> None:
        self.is_enabled = is_enabled
        self.capture_count = 0
        self._context, self._state = context, state
        self._capture: _Capture | None = None

    def run(self, step: StepFunction, batch: Batch, mode: Hashable) -> None:
        """Run `step` once. A new image shape or `mode`, or more boxes than the graph holds, causes a new capture."""
        if not self.is_enabled:
            step(batch)
            return
        box_count = self._context.get_maximum(len(batch.boxes))
        if not self._replay(batch, box_count, mode):
            self.release()
            inputs = batch.pad_targets(max(_MIN_BOX_CAPACITY, 2 * box_count))._replace(images=batch.images.clone())
            with _use_side_stream():
                self._run_and_capture(step, inputs, mode)

    def release(self) -> None:
        """Free the graph and its memory. A process group cannot be destroyed while a graph holds its collectives."""
        if self._capture:
            torch.cuda.synchronize()
            self._capture.graph.reset()
            self._capture = None

    def _replay(self, batch: Batch, box_count: int, mode: Hashable) -> bool:
        """Return False if there is no graph for these arguments."""
        if not self._capture:
            return False
        graph, inputs, captured_mode = self._capture
        if (batch.images.shape, mode) != (inputs.images.shape, captured_mode) or box_count > len(inputs.boxes):
            return False
        for destination, source in zip(inputs, batch.pad_targets(len(inputs.boxes))):
            destination.copy_(source)
        graph.replay()
        return True

    def _run_and_capture(self, step: StepFunction, inputs: Batch, mode: Hashable) -> None:
        """Leave the state as one eager step does. The eager steps also initialize cuDNN, cuBLAS and NCCL."""
        initial = self._copy_state()
        if not step(inputs):
            return  # a skipped step would not exercise the optimizer, so the next one is checked instead
        expected = self._copy_state()
        self._restore_state(initial)
        step(inputs)
        repeated = self._copy_state()
        try:
            graph, failure = _capture_graph(lambda: step(inputs)), ""
            self._capture = _Capture(graph, inputs, mode)
        except RuntimeError as error:
            logger.debug("The traceback of the failed capture:", exc_info=True)
            failure = f"its capture failed ({' '.join(str(error).split())[:300]})"
        if not (failure := self._share_failure(failure)):
            self._restore_state(initial)
            graph.replay()
            failure = self._share_failure(_describe_mismatch(initial, expected, repeated, self._copy_state()))
        self._restore_state(expected)
        if failure:
            logger.warning("Training continues without a CUDA graph, which is slower: %s.", failure)
            self.is_enabled = False
            self.release()
        else:
            self.capture_count += 1
            logger.debug("Captured a CUDA graph for images of %s and %d boxes", inputs.images.shape, len(inputs.boxes))

    def _share_failure(self, failure: str) -> str:
        """Return "" only if `failure` is empty on every rank."""
        has_any_failed = self._context.get_maximum(len(failure))
        return failure or ("it failed on another rank" if has_any_failed else "")

    def _copy_state(self) -> State:
        return {name: [tensor.detach().clone() for tensor in tensors] for name, tensors in self._state.items()}

    @torch.no_grad()
    def _restore_state(self, snapshot: State) -> None:
        for name, tensors in self._state.items():
            for tensor, value in zip(tensors, snapshot[name]):
                tensor.copy_(value)


def _describe_mismatch(initial: State, expected: State, repeated: State, actual: State) -> str:
    """Return "" if `actual`, the state after a replay, matches `expected` and `repeated`, those after eager steps."""
    for name in expected:
        reference, *others = (
            torch.cat([tensor.flatten() for tensor in state[name]]).double()
            for state in (expected, initial, repeated, actual)
        )
        update, noise, error = (float((other - reference).norm()) for other in others)
        logger.debug("CUDA graph check of %s: update %.3g, eager noise %.3g, error %.3g", name, update, noise, error)
        if not error <= _UPDATE_TOLERANCE * update + _NOISE_TOLERANCE * noise:
            return f"it differs from an eager step in the {name} by {error:.3g}, for an update of {update:.3g}"
    return ""


@contextmanager
def _use_side_stream() -> Iterator[None]:
    """The default stream cannot be captured, and cuBLAS allocates its workspace on first use of each stream."""
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        yield
    torch.cuda.synchronize()


def _capture_graph(function: Callable[[], object]) -> torch.cuda.CUDAGraph:
    graph, debug_mode = torch.cuda.CUDAGraph(), torch.cuda.get_sync_debug_mode()
    # "thread_local" permits CUDA calls by other threads, such as NCCL's watchdog.
    with torch.cuda.graph(graph, stream=torch.cuda.current_stream(), capture_error_mode="thread_local"):
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Synchronization debug mode is a prototype")
            # PyTorch then raises before a synchronization invalidates the capture, from which it does not recover.
            torch.cuda.set_sync_debug_mode("error")
        try:
            function()
        finally:
            torch.cuda.set_sync_debug_mode(debug_mode)
    return graph
