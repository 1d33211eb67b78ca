"""Drawing detections and a verdict on a frame."""

from __future__ import annotations

from typing import Sequence

import cv2
import numpy as np

from flawline.core.anomaly import AnomalyMap
from flawline.core.detections import Detections

_VERDICT_COLORS = {"pass": (60, 180, 60), "fail": (40, 40, 230), "error": (0, 170, 255)}  # BGR
_ANOMALY_COLOR = (230, 40, 230)
_HEAT_RANGE = (0.7, 1.3)  # anomaly scores, from transparent to the hottest color
_MAX_OPACITY = 0.6
_HEAT_ROWS = 1024  # drawn at a time, which bounds memory and keeps within warpAffine's size limit
_FONT = cv2.FONT_HERSHEY_SIMPLEX


def draw_detections(
    frame: np.ndarray,
    detections: Detections,
    classes: Sequence[str],
    verdict: str,
    anomaly_map: AnomalyMap | None = None,
) -> np.ndarray:
    """Return an annotated BGR copy of a uint8 gray or BGR frame."""
    image = cv2.cvtColor(frame, cv2.COLOR_GRAY2BGR) if frame.ndim == 2 else frame.copy()
    font_scale, color = max(0.4, min(image.shape[:2]) / 1200), _VERDICT_COLORS[verdict]
    thickness = max(1, round(2 * font_scale))

    def draw_text(text: str, left: int, bottom: int) -> None:
        left = min(left, image.shape[1] - cv2.getTextSize(text, _FONT, font_scale, thickness)[0][0])
        cv2.putText(image, text, (left, max(bottom, round(28 * font_scale))), _FONT, font_scale, color, thickness)

    if anomaly_map and anomaly_map.score >= 1:
        _draw_heat_map(image, anomaly_map)
        for left, top, right, bottom in anomaly_map.find_regions().round().astype(int).tolist():
            cv2.rectangle(image, (left, top), (right, bottom), _ANOMALY_COLOR, thickness)
        verdict = f"{verdict}  anomaly {anomaly_map.score:.2f}"
    boxes = detections.boxes.round().astype(int).tolist()
    for (left, top, right, bottom), class_id, score in zip(boxes, detections.class_ids.tolist(), detections.scores):
        cv2.rectangle(image, (left, top), (right, bottom), color, thickness)
        label = classes[class_id] if classes[class_id].isascii() else class_id  # the font has only ASCII glyphs
        draw_text(f"{label} {score:.2f}", left, top - 2 * thickness)
    draw_text(verdict.upper(), 2 * thickness, 0)
    return image


def _draw_heat_map(image: np.ndarray, anomaly_map: AnomalyMap) -> None:
    """Blend the map into `image` in place, from yellow to red."""
    (rows, columns), (map_left, map_top, map_right, map_bottom) = anomaly_map.values.shape, anomaly_map.box
    cell_width, cell_height = (map_right - map_left) / columns, (map_bottom - map_top) / rows
    levels = np.interp(anomaly_map.values, (_HEAT_RANGE[0], max(_HEAT_RANGE[1], anomaly_map.score / 2)), (0, 1)).astype(
        np.float32
    )
    left, top, right, bottom = anomaly_map.region
    for start in range(top, bottom, _HEAT_ROWS):
        view = image[start : min(start + _HEAT_ROWS, bottom), left:right]
        if not view.size:  # `image` is smaller than the inspected frame
            return
        to_cells = np.array(
            [
                [1 / cell_width, 0, (left + 0.5 - map_left) / cell_width - 0.5],
                [0, 1 / cell_height, (start + 0.5 - map_top) / cell_height - 0.5],
            ]
        )
        flags = cv2.INTER_LINEAR | cv2.WARP_INVERSE_MAP
        heat = cv2.warpAffine(levels, to_cells, view.shape[1::-1], flags=flags, borderMode=cv2.BORDER_REPLICATE)
        colors = cv2.applyColorMap((255 - 255 * heat).astype(np.uint8), cv2.COLORMAP_AUTUMN)
        view[...] = cv2.blendLinear(view, colors, 1 - _MAX_OPACITY * heat, _MAX_OPACITY * heat)
