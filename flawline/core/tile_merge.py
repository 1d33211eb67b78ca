"""Merging the detections of overlapping tiles: the views of one defect become one box, and neighbors stay separate.

Time and memory are linear in the number of tiles. A detection is removed only in favor of a matching one.
"""

from __future__ import annotations

from typing import Iterator, Sequence

import numpy as np

from flawline.core.boxes import box_area, box_intersection, box_iou, clip_boxes, is_contained
from flawline.core.detections import Detections

_BORDER_MARGIN = 4  # network pixels; a box that ends this close to a tile border may continue beyond it
_MIN_COVERED_FRACTION = 0.5  # of a truncated box, for another tile's detection to replace it
_MIN_IOU = 0.5  # of two views of one defect, within the area that both tiles contain
_MIN_LONG_DEFECT_IOU = 0.05  # if each view extends beyond the other's tile: a diagonal scratch's share only a corner
_MAX_BOXES_PER_BORDER = 300  # of one tile, by score; any more, as from an untrained network, are kept unmerged
_MIN_RELATIVE_SCORE = 0.25  # of a group's best score; a view with a lower score does not extend the box


def merge_tile_detections(tile_detections: Sequence[Detections], windows: np.ndarray, scale: float) -> Detections:
    """Return detections in frame pixels, by descending score, from each window's detections in its own pixels.

    `windows` is a (T, 4) grid, row by row, and `scale` is network pixels per frame pixel.
    """
    tile_ids = np.repeat(np.arange(len(tile_detections)), [len(tile) for tile in tile_detections])
    detections = Detections(
        np.concatenate([tile.boxes for tile in tile_detections]) + windows[tile_ids][:, [0, 1, 0, 1]],
        np.concatenate([tile.scores for tile in tile_detections]),
        np.concatenate([tile.class_ids for tile in tile_detections]),
    )
    interiors, tile_pairs = _get_interiors(windows, _BORDER_MARGIN / scale), _find_overlapping_tiles(windows)
    indices = np.flatnonzero(~_find_replaced_boxes(detections, tile_ids, interiors, tile_pairs))
    order = indices[np.argsort(-detections.scores[indices], kind="stable")]
    detections, tile_ids = detections.take(order), tile_ids[order]

    groups = _group_views(detections, tile_ids, _generate_links(detections, tile_ids, windows, tile_pairs))
    boxes, scores = detections.boxes.copy(), detections.scores
    for best, *others in groups:
        if confident := [index for index in others if scores[index] >= _MIN_RELATIVE_SCORE * scores[best]]:
            views = detections.boxes[[best, *confident]]
            union = np.append(views[:, :2].min(axis=0), views[:, 2:].max(axis=0))
            is_complete_view = is_contained(union, interiors[tile_ids[[best, *confident]]])
            boxes[best] = views[is_complete_view.argmax()] if is_complete_view.any() else union
    return Detections(boxes, scores, detections.class_ids).take(np.array([group[0] for group in groups], np.intp))


def _get_interiors(windows: np.ndarray, margin: float) -> np.ndarray:
    """Return each window without a margin along its borders with other windows."""
    bounds = np.append(windows[:, :2].min(axis=0), windows[:, 2:].max(axis=0))
    return windows + np.where(windows == bounds, -1, margin) * (1, 1, -1, -1)


def _find_overlapping_tiles(windows: np.ndarray) -> list[tuple[int, int]]:
    """Return the index pairs of overlapping windows, the lower index first."""
    column_count = int((windows[:, 1] == windows[0, 1]).sum())
    row_ranges, column_ranges = (
        list(map(range, ends.searchsorted(starts, "right").tolist(), starts.searchsorted(ends).tolist()))
        for starts, ends in (windows[::column_count, 1::2].T, windows[:column_count, ::2].T)
    )
    return [
        (tile_id, row * column_count + column)
        for tile_id in range(len(windows))
        for row in row_ranges[tile_id // column_count]
        for column in column_ranges[tile_id % column_count]
        if row * column_count + column > tile_id
    ]


def _index_by_tile(tile_ids: np.ndarray, tile_count: int) -> list[np.ndarray]:
    """Return the ascending indices of each tile's detections."""
    return np.split(np.argsort(tile_ids, kind="stable"), np.bincount(tile_ids, minlength=tile_count).cumsum()[:-1])


def _find_replaced_boxes(
    detections: Detections, tile_ids: np.ndarray, interiors: np.ndarray, tile_pairs: list[tuple[int, int]]
) -> np.ndarray:
    """Return the mask of boxes that a tile border truncates, and that another tile contains and has detected too."""
    boxes, class_ids = detections.boxes, detections.class_ids
    is_truncated = ~is_contained(boxes, interiors[tile_ids])
    tile_indices = _index_by_tile(tile_ids, len(interiors))
    is_replaceable, is_replaced = np.zeros((2, len(boxes)), bool)
    comparisons = []
    for tile_id, other_id in [*tile_pairs, *(pair[::-1] for pair in tile_pairs)]:
        if len(indices := tile_indices[tile_id][is_truncated[tile_indices[tile_id]]]):
            indices = indices[is_contained(boxes[indices], interiors[other_id])]
            is_replaceable[indices] = True
            comparisons.append((indices, tile_indices[other_id]))
    for indices, other_indices in comparisons:
        other_indices = other_indices[~is_replaceable[other_indices]]  # so two boxes never replace each other
        intersections = box_intersection(boxes[indices], boxes[other_indices])
        is_covered = intersections > _MIN_COVERED_FRACTION * box_area(boxes[indices])[:, None]
        is_replaced[indices] |= (is_covered & (class_ids[indices, None] == class_ids[other_indices])).any(axis=1)
    return is_replaced


def _generate_links(
    detections: Detections, tile_ids: np.ndarray, windows: np.ndarray, tile_pairs: list[tuple[int, int]]
) -> Iterator[tuple[float, int, int]]:
    """Yield (strength, index, index) for the pairs of detections that may be views of one defect."""
    boxes, scores, class_ids = detections.boxes, detections.scores, detections.class_ids
    tile_indices = _index_by_tile(tile_ids, len(windows))

    def select_in_overlap(tile_id: int, other_id: int) -> np.ndarray:
        indices = tile_indices[tile_id]
        return indices[box_intersection(windows[[other_id]], boxes[indices])[0] > 0][:_MAX_BOXES_PER_BORDER]

    for first_id, second_id in tile_pairs:
        if not (len(tile_indices[first_id]) and len(tile_indices[second_id])):
            continue
        first, second = select_in_overlap(first_id, second_id), select_in_overlap(second_id, first_id)
        if not (len(first) and len(second)):
            continue
        overlaps = box_iou(clip_boxes(boxes[first], windows[second_id]), clip_boxes(boxes[second], windows[first_id]))
        is_long = ~is_contained(boxes[first], windows[second_id])[:, None] & ~is_contained(
            boxes[second], windows[first_id]
        )
        is_match = overlaps > np.where(is_long, _MIN_LONG_DEFECT_IOU, _MIN_IOU)
        for row, column in zip(*np.nonzero(is_match & (class_ids[first, None] == class_ids[second]))):
            yield overlaps[row, column] * min(scores[first[row]], scores[second[column]]), first[row], second[column]


def _group_views(
    detections: Detections, tile_ids: np.ndarray, links: Iterator[tuple[float, int, int]]
) -> list[list[int]]:
    """Return each defect's ascending indices, merging first one view from each tile, and then duplicate boxes."""
    groups, tile_id_list = [[index] for index in range(len(detections))], tile_ids.tolist()
    sorted_links = sorted(links, reverse=True)

    def has_distinct_tiles(indices: list[int]) -> bool:
        return len({tile_id_list[index] for index in indices}) == len(indices)

    def has_single_best_view(indices: list[int]) -> bool:
        """Without this, a defect would keep the duplicate boxes of every tile that contains it.

        Two disjoint boxes cannot both match the best one at `_MIN_IOU`, so neighbors stay separate.
        """
        best, *others = indices
        if any(tile_id_list[index] == tile_id_list[best] for index in others):
            return False
        return bool((box_iou(detections.boxes[[best]], detections.boxes[others]) > _MIN_IOU).all())

    for is_one_defect in (has_distinct_tiles, has_single_best_view):
        for _, first, second in sorted_links:
            if groups[first] is not groups[second] and is_one_defect(merged := sorted(groups[first] + groups[second])):
                for index in merged:
                    groups[index] = merged
    return [group for index, group in enumerate(groups) if group[0] == index]
