"""Post-processing on the GPU: a TopK engine selects the best anchors, so that only a few KB are downloaded."""

from __future__ import annotations

import math
from contextlib import ExitStack
from typing import Any

import numpy as np

from flawline.runtime.tensorrt.compat import TensorRTApi
from flawline.runtime.tensorrt.engine import Engine, OutputBlock
from flawline.runtime.tensorrt.layers import NetworkBuilder

_MIN_K, _MAX_K, _ANCHORS_PER_K = 128, 1024, 64
_OUTPUT_NAMES = ("top_best", "top_anchors", "top_rows", "checksums")


def build_top_k_plan(library: TensorRTApi, scores_shape: tuple[int, ...], target: str | None = None) -> bytes:
    """Build an engine from `boxes` (B, A, 4) and `scores` (B, A, classes) to these outputs:

    - `top_best` (B, K): the largest per-anchor best scores, descending;
    - `top_anchors` (B, K): their anchors, as indices into the B * A rows;
    - `top_rows` (B, K, 4 + classes): their boxes and scores;
    - `checksums` (B, 2): the sum of all boxes and scores, which propagates NaN and infinity, and the minimum score.
    """
    batch, anchor_count, class_count = scores_shape
    count = min(anchor_count, max(_MIN_K, min(anchor_count // _ANCHORS_PER_K, _MAX_K)))
    network = NetworkBuilder(library)
    boxes, scores = network.add_input("boxes", (batch, anchor_count, 4)), network.add_input("scores", scores_shape)
    best, anchors = network.add_top_k(network.add_reduce("MAX", scores, [2]), count, axis=1)
    if batch > 1:
        row_offsets = np.arange(batch, dtype=np.int32)[:, None] * np.int32(anchor_count)
        anchors = network.add_elementwise("SUM", anchors, network.add_constant(row_offsets))
    rows = [
        network.add_gather(network.add_reshape(tensor, (batch * anchor_count, width)), anchors, axis=0)
        for tensor, width in ((boxes, 4), (scores, class_count))
    ]
    sums = [network.add_reduce("SUM", tensor, [2]) for tensor in (boxes, scores)]
    total = network.add_reduce("SUM", network.add_elementwise("SUM", *sums), [1], keep_dims=True)
    minimum = network.add_reduce("MIN", network.add_reduce("MIN", scores, [2]), [1], keep_dims=True)
    network.mark_output(best, "top_best")
    network.mark_output(anchors, "top_anchors", "INT32")
    network.mark_output(network.add_concatenation(rows, axis=2), "top_rows")
    network.mark_output(network.add_concatenation([total, minimum], axis=1), "checksums")
    return network.build_plan("TopK", target)


class TopKStage:
    """An execution context of the TopK engine that reads the network's `outputs` on the device."""

    def __init__(self, engine: Engine, outputs: OutputBlock, stream: Any, exit_stack: ExitStack) -> None:
        self.engine = engine
        self.block = OutputBlock(
            engine.device, {name: engine.tensors[name] for name in _OUTPUT_NAMES}, stream, exit_stack
        )
        self.context = engine.create_context({**outputs.addresses, **self.block.addresses}, stream, exit_stack)
        self._images = list(zip(*(self.block.arrays[name] for name in _OUTPUT_NAMES)))

    def enqueue(self) -> None:
        self.block.enqueue_sentinel()
        self.context.enqueue()
        self.block.enqueue_download()

    def get_candidates(self, min_score: float) -> list[tuple[np.ndarray, np.ndarray]] | None:
        """Return each image's boxes and scores that reach `min_score`, in anchor order, or else its best anchor.

        Returns None if all anchors must be downloaded: more than K may reach `min_score`, or a value is invalid.
        """
        candidates = []
        for best, anchors, rows, checksums in self._images:
            total, minimum = checksums.tolist()
            count = np.count_nonzero(best >= np.float32(min_score))
            if count == len(best) or not (math.isfinite(total) and minimum >= 0):
                return None
            rows = rows.take(anchors[: count or 1].argsort(), axis=0)
            candidates.append((rows[:, :4], rows[:, 4:]))
        return candidates

    def matches_host(self, boxes: np.ndarray, scores: np.ndarray) -> bool:
        """Whether the last outputs equal what numpy computes from all of the same `boxes` and `scores`."""
        best, anchors, rows, checksums = (self.block.arrays[name] for name in _OUTPUT_NAMES)
        all_rows = np.concatenate([boxes, scores], axis=2)
        if anchors.min() < 0 or anchors.max() >= scores[..., 0].size or len(np.unique(anchors)) < anchors.size:
            return False
        magnitudes = np.abs(all_rows).sum(axis=(1, 2), dtype=np.float64)
        return bool(
            np.array_equal(best, -np.sort(-scores.max(axis=2))[:, : best.shape[1]])
            and np.array_equal(rows, all_rows.reshape(-1, rows.shape[2])[anchors])
            and np.array_equal(rows[..., 4:].max(axis=2), best)
            and (np.abs(checksums[:, 0] - all_rows.sum(axis=(1, 2), dtype=np.float64)) <= 0.01 * magnitudes).all()
            and np.allclose(checksums[:, 1], scores.min(axis=(1, 2)), rtol=0, atol=1e-30)  # denormals may be flushed
        )
