"""Square JPEG crops around a box, and those of the detections that differ from PyTorch's on the golden images."""

from __future__ import annotations

from base64 import b64encode
from typing import List, NamedTuple, Sequence

import cv2
import numpy as np

from flawline.bundle.gate_schema import Change
from flawline.core.boxes import box_iou
from flawline.core.image_io import encode_image
from flawline.core.postprocess import Selector, Thresholds
from flawline.core.schema import Record
from flawline.parity.golden import GoldenSet

THUMBNAIL_SIDE = 144  # pixels
_MIN_CROP_SIDE = 64  # source pixels
_CONTEXT_FACTOR = 1.6  # crop side relative to the box's longer side


class Thumbnail(Record, frozen=True):
    jpeg: str  # base64
    box: List[float]  # x, y, width and height in thumbnail pixels
    neighbors: List[List[float]]  # the other boxes in the crop


class ChangeThumbnail(NamedTuple):
    change: Change
    source: str
    thumbnail: Thumbnail


def make_thumbnail(image: np.ndarray, box: Sequence[float], other_boxes: np.ndarray) -> Thumbnail:
    """Crop around the xyxy `box`, which a faulty network may place outside the image."""
    image_size = np.array(image.shape[1::-1])
    clipped = np.array(box).clip(0, np.tile(image_size, 2))
    side = min(max(_MIN_CROP_SIDE, _CONTEXT_FACTOR * (clipped[2:] - clipped[:2]).max()), image_size.max())
    origin = ((clipped[:2] + clipped[2:] - side) / 2).clip(0, np.maximum(image_size - side, 0)).astype(int)
    scale, (left, top) = THUMBNAIL_SIDE / int(side), origin
    crop = image[top : top + int(side), left : left + int(side)]
    width, height = (max(round(length * scale), 1) for length in crop.shape[1::-1])
    canvas = np.full((THUMBNAIL_SIDE, THUMBNAIL_SIDE, *image.shape[2:]), 128, np.uint8)
    canvas[:height, :width] = cv2.resize(
        crop, (width, height), interpolation=cv2.INTER_AREA if scale < 1 else cv2.INTER_LINEAR
    )

    def to_thumbnail_box(xyxy: np.ndarray) -> list[float]:
        return (np.append(xyxy[:2] - origin, np.maximum(xyxy[2:] - xyxy[:2], 1)) * scale).round(1).tolist()

    crop_overlaps, box_overlaps = box_iou(np.stack([np.append(origin, origin + side), clipped]), other_boxes)
    neighbors = [to_thumbnail_box(other) for other in other_boxes[(crop_overlaps > 0) & (box_overlaps < 0.98)]]
    return Thumbnail(b64encode(encode_image(canvas, ".jpg")).decode(), to_thumbnail_box(clipped), neighbors)


def make_change_thumbnails(
    golden: GoldenSet, changes: Sequence[Change], thresholds: Thresholds, max_count: int
) -> list[ChangeThumbnail]:
    """Failures come before the changes within tolerance, each by descending score difference."""
    selector, thumbnails = Selector.from_thresholds(thresholds), []
    for change in sorted(changes, key=lambda item: (item.excused, -abs(item.score - item.reference_score)))[:max_count]:
        reference_boxes = selector.select_with_anchors(*golden.get_outputs(change.image))[1].boxes
        thumbnail = make_thumbnail(golden.read_image(change.image), change.box, reference_boxes)
        thumbnails.append(ChangeThumbnail(change, golden.names[change.image], thumbnail))
    return thumbnails
