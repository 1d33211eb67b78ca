"""Rewriting an OpenVINO model so that it regresses boxes only where a score reaches `min_score`.

A decoupled head's box branch is a fifth of YOLOv8n's MACs, and nearly all of its boxes are discarded. Each level is
divided into blocks of anchors. The blocks that contain a candidate are gathered, with a margin for the receptive field,
into a batch on which the branch runs without padding, and only their logits are decoded. Their boxes equal the dense
model's; other boxes are arbitrary. With `min_score` 0 the same nodes compute every box, which the parity gate checks.
"""

from __future__ import annotations

from importlib import import_module
from typing import Any, NamedTuple

import numpy as np

from flawline.bundle.names import BOXES_TENSOR, SCORES_TENSOR

# OpenVINO's classes, which are imported on first use.
Node = Any
Output = Any

_BLOCK_SIZE = 4  # anchors on a side
_BATCH_MULTIPLE = 4  # of the block count, since each new batch size compiles kernels
_TYPICAL_POSITION_COUNT = 700  # in the windows of one level's blocks, on a frame with a few defects
_MIN_SAVED_MACS = 20_000_000  # below it, dynamic shapes cost more time than they save
_CONVOLUTION_TYPES = ("Convolution", "GroupConvolution")
_DEQUANTIZE_TYPES = ("Multiply", "Subtract", "Convert")
_ELEMENTWISE_TYPES = (*_DEQUANTIZE_TYPES, "Add", "Sigmoid", "Relu", "FakeQuantize")


class _BlockGrid(NamedTuple):
    """The blocks of one level's feature map, over all images of the batch."""

    batch_size: int
    height: int
    width: int

    def get_windows(self, margin: int) -> tuple[np.ndarray, np.ndarray]:
        """Return each block's (size, size) positions in the flattened map, and a mask that is 0 outside the map."""
        offsets = np.arange(-margin, _BLOCK_SIZE + margin)
        rows = (np.arange(0, self.height, _BLOCK_SIZE)[:, None] + offsets)[:, None, :, None]
        columns = (np.arange(0, self.width, _BLOCK_SIZE)[:, None] + offsets)[None, :, None, :]
        image_indices = np.arange(self.batch_size).reshape(-1, 1, 1, 1, 1)
        positions = np.ravel_multi_index((image_indices, rows, columns), self, mode="clip")
        is_inside = (rows >= 0) & (rows < self.height) & (columns >= 0) & (columns < self.width)
        mask = np.broadcast_to(is_inside, positions.shape)
        shape = (-1, len(offsets), len(offsets))
        return positions.reshape(shape).astype(np.int32), mask.reshape(shape).astype(np.float32)

    def locate_anchors(self) -> tuple[np.ndarray, np.ndarray]:
        """Return each anchor's block index and its offset within that block, both (batch, height, width)."""
        positions, mask = self.get_windows(0)
        indices = np.flatnonzero(mask)[np.argsort(positions[mask > 0])].astype(np.int32).reshape(self)
        return indices // _BLOCK_SIZE**2, indices % _BLOCK_SIZE**2


def sparsify_box_head(model: Any) -> None:
    """Rewrite the box branches that are large enough. If there is one, the model gains a scalar input `min_score`."""
    ops = import_module("openvino.opset13")
    boxes, scores = (model.output(name).get_node().input_value(0) for name in (BOXES_TENSOR, SCORES_TENSOR))
    shared = _get_ancestors(scores)
    # The decoding starts by transposing each level's logits to NHWC, and orders anchors from the finest level.
    transposes = [
        x for name, x in _get_ancestors(boxes).items() if name not in shared and x.get_type_name() == "Transpose"
    ]
    transposes.sort(key=lambda node: -node.get_output_shape(0)[1])
    min_score, max_scores = ops.parameter([], np.float32, name="min_score"), ops.reduce_max(scores, [2])
    start, row_indices = 0, []
    for transpose in transposes:
        grid = _BlockGrid(*list(transpose.get_output_shape(0))[:3])
        anchors = np.arange(start, start + grid.height * grid.width, dtype=np.int32)
        start += len(anchors)
        branch = _trace_branch(transpose, shared)
        weight_count = sum(np.prod(x.get_input_shape(1)) for x in branch if x.get_type_name() in _CONVOLUTION_TYPES)
        if weight_count * (len(anchors) - _TYPICAL_POSITION_COUNT) >= _MIN_SAVED_MACS:
            level_scores = ops.reshape(ops.gather(max_scores, anchors, 1), [-1], False)
            blocks = _select_blocks(ops, grid, level_scores, min_score)
            _rewrite_branch(ops, [*branch, transpose], grid, blocks)
            row_indices.append(_locate_rows(ops, grid, blocks))
        else:
            row_indices.append(np.arange(np.prod(grid), dtype=np.int32).reshape(grid.batch_size, -1))
    if min_score.output(0).get_target_inputs():
        _rewrite_decoding(ops, transposes, row_indices, boxes)
        model.add_parameters([min_score])
        model.validate_nodes_and_infer_types()


def _get_ancestors(output: Output) -> dict[str, Node]:
    """Return the node of `output` and all that it depends on, by unique name."""
    ancestors, pending = {}, [output.get_node()]
    while pending:
        node = pending.pop()
        if node.get_name() not in ancestors:
            ancestors[node.get_name()] = node
            pending += [source.get_node() for source in node.input_values()]
    return ancestors


def _get_padding(node: Node) -> int:
    return node.get_attributes()["pads_begin"][0] if node.get_type_name() in _CONVOLUTION_TYPES else 0


def _trace_branch(transpose: Node, shared: dict[str, Node]) -> list[Node]:
    """Return the nodes between the `shared` ones and `transpose`, or none unless they are a chain of convolutions."""
    branch, node = [], transpose.input_value(0).get_node()
    while node.get_name() not in shared:
        operands = [source.get_node() for source in node.input_values()[1:]]
        sigmoids = [operand for operand in operands if operand.get_type_name() == "Sigmoid"]  # of a SiLU
        if node.get_type_name() in _CONVOLUTION_TYPES:
            is_supported = list(node.get_input_shape(0))[2:] == list(node.get_output_shape(0))[2:]
        else:  # no operand may have spatial dimensions, as a residual connection does
            has_no_map = all(np.prod(list(x.get_output_shape(0))[2:]) == 1 for x in operands[len(sigmoids) :])
            is_supported = node.get_type_name() in _ELEMENTWISE_TYPES and has_no_map
        if not is_supported:
            return []
        branch += [node, *sigmoids]
        node = node.input_value(0).get_node()
    return branch[::-1]


def _select_blocks(ops: Any, grid: _BlockGrid, level_scores: Node, min_score: Node) -> Node:
    """Return the indices of the highest-scoring blocks: at least all those that reach `min_score`."""
    positions, _ = grid.get_windows(0)
    block_scores = ops.reduce_max(ops.gather(level_scores, positions, 0), [1, 2])
    count = ops.reduce_sum(ops.convert(ops.greater_equal(block_scores, min_score), "i32"), [0])
    padded_counts = -(-np.arange(len(positions) + 1).clip(1) // _BATCH_MULTIPLE) * _BATCH_MULTIPLE
    padded_count = ops.gather(padded_counts.clip(max=len(positions)).astype(np.int32), count, 0)
    return ops.topk(block_scores, padded_count, 0, "max", "none", "i32").output(1)


def _rewrite_branch(ops: Any, branch: list[Node], grid: _BlockGrid, blocks: Node) -> None:
    """Run `branch`, which ends with the Transpose to NHWC, on the windows of `blocks`."""
    features, margin = branch[0].input_value(0), sum(map(_get_padding, branch))
    rows = ops.reshape(ops.transpose(features, [0, 2, 3, 1]), [-1, features.get_shape()[1]], False)
    windows = ops.transpose(ops.gather(rows, ops.gather(grid.get_windows(margin)[0], blocks, 0), 0), [0, 3, 1, 2])
    branch[0].input(0).replace_source_output(windows.output(0))
    for node in branch:
        if padding := _get_padding(node):
            # Zeroing the positions outside the map replaces the padding. Quantizing after that keeps integer kernels.
            is_first, source = node is branch[0], node.input_value(0)
            quantizer = _find_quantizer(features if is_first else source)
            source = source if is_first or quantizer is None else quantizer.input_value(0)
            masked = ops.multiply(source, ops.gather(grid.get_windows(margin)[1][:, None], blocks, 0))
            if quantizer is not None:
                value_range = quantizer.input_values()[1:3]
                masked = ops.fake_quantize(masked, *value_range, *value_range, 256)
            node.input(0).replace_source_output(masked.output(0))
            node.set_attribute("pads_begin", [0, 0])
            node.set_attribute("pads_end", [0, 0])
            margin -= padding
        node.validate_and_infer_types()


def _locate_rows(ops: Any, grid: _BlockGrid, blocks: Node) -> Node:
    """Return each anchor's row in the logits of `blocks`, as (batch, anchors). Other anchors get the first block's."""
    block_indices, offsets = (indices.reshape(grid.batch_size, -1) for indices in grid.locate_anchors())
    batch_indices = ops.range(np.int32(0), ops.squeeze(ops.shape_of(blocks, "i32"), [0]), np.int32(1), "i32")
    batch_index_by_block = ops.scatter_update(np.zeros(block_indices.max() + 1, np.int32), blocks, batch_indices, 0)
    return ops.add(ops.gather(ops.multiply(batch_index_by_block, np.int32(_BLOCK_SIZE**2)), block_indices, 0), offsets)


def _rewrite_decoding(ops: Any, transposes: list[Node], row_indices: list[Any], boxes: Output) -> None:
    """Decode the distances of the rows that `transposes` output, and gather each anchor's by its `row_indices`."""
    level_indices, row_count = [], np.zeros(1, np.int32)
    for transpose, indices in zip(transposes, row_indices):
        [consumer] = transpose.output(0).get_target_inputs()
        reshape, bin_count = consumer.get_node(), transpose.get_output_partial_shape(0)[3].get_length() // 4
        reshape.input(1).replace_source_output(ops.constant(np.array([1, -1, 4, bin_count])).output(0))
        reshape.validate_and_infer_types()
        level_indices.append(ops.add(indices, row_count))
        row_count = ops.add(row_count, ops.gather(ops.shape_of(reshape, "i32"), [1], 0))
    scaling = boxes.get_node().input_value(0).get_node()  # of `boxes = distances * strides + points`
    distances = ops.reshape(scaling.input_value(0), [-1, 4], False)
    scaling.input(0).replace_source_output(ops.gather(distances, ops.concat(level_indices, 1), 0).output(0))


def _find_quantizer(output: Output) -> Node | None:
    """Return the FakeQuantize of the Q/DQ pair that ends in `output`, if there is one."""
    node = output.get_node()
    while node.get_type_name() in _DEQUANTIZE_TYPES:
        node = node.input_value(0).get_node()
    return node if node.get_type_name() == "FakeQuantize" else None
