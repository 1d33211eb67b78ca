"""Box validation and repair, shared by all label formats."""

from __future__ import annotations

import math

from flawline.data.annotations import NORMALIZED_SIZE, BoxAnnotation, Corners, RawAnnotation
from flawline.data.issues import IssueKind, IssueList

# As fractions of the image's side.
_MIN_BOX_SIZE = 1e-6  # float32 cannot distinguish a shorter length from zero
_ROUNDING_TOLERANCE = 1e-3  # a smaller overshoot is clipped without a warning
_MAX_OVERSHOOT = 0.5  # a larger overshoot indicates wrong units


def normalize_boxes(annotation: RawAnnotation, image_wh: tuple[int, int], issues: IssueList) -> list[BoxAnnotation]:
    """The annotation's boxes as fractions of the image: clipped, with ordered corners, non-empty and unique."""
    width, height = _get_reference_size(annotation, image_wh, issues)
    unique_boxes: dict[tuple[str, Corners], BoxAnnotation] = {}
    for box in annotation.boxes:
        x1, y1, x2, y2 = box.corners
        if annotation.size_wh != NORMALIZED_SIZE:
            if x2 <= 1 and y2 <= 1 and (x2 % 1 or y2 % 1):
                cause = f"has a {box.class_name!r} box in fractions of the image"
                issues.add("bad box", annotation.label_path, cause, "This format takes pixels.", box.line)
                continue
            x1, y1, x2, y2 = x1 / width, y1 / height, x2 / width, y2 / height
            normalized = BoxAnnotation(box.class_name, (x1, y1, x2, y2), box.line)
        else:
            normalized = box
        if not (0 <= x1 < x2 - _MIN_BOX_SIZE and 0 <= y1 < y2 - _MIN_BOX_SIZE and x2 <= 1 and y2 <= 1):
            repaired = _repair_box(normalized.corners, box, annotation, issues)
            if repaired is None:
                continue
            normalized = BoxAnnotation(box.class_name, repaired, box.line)
        key = box.class_name, normalized.corners
        if key in unique_boxes:
            cause = f"repeats a {box.class_name!r} box, which counts once"
            issues.add("duplicate box", annotation.label_path, cause, "Delete one.", box.line)
        else:
            unique_boxes[key] = normalized
    return list(unique_boxes.values())


def _get_reference_size(annotation: RawAnnotation, image_wh: tuple[int, int], issues: IssueList) -> tuple[float, float]:
    """The size that the boxes refer to. It differs from `image_wh` if the image was resized after labelling."""
    width, height = annotation.size_wh
    if annotation.size_wh == NORMALIZED_SIZE:
        return NORMALIZED_SIZE
    if annotation.size_wh == image_wh or not (width > 0 and height > 0 and annotation.boxes):
        return image_wh
    cause = f"was made for {width:g} x {height:g} pixels, but {annotation.image_path} has {image_wh[0]} x {image_wh[1]}"
    if math.isclose(width / height, image_wh[0] / image_wh[1], rel_tol=0.01):
        remedy = "Check them with `check --out`."
        issues.add("resized", annotation.label_path, f"{cause}, so its boxes are scaled", remedy)
    else:
        remedy = "Use the image as it was labelled: not cropped, stretched or rotated by its EXIF tag."
        issues.add("wrong size", annotation.label_path, cause, remedy)
    return annotation.size_wh


def _repair_box(corners: Corners, box: BoxAnnotation, annotation: RawAnnotation, issues: IssueList) -> Corners | None:
    """Clip and order `corners`, the normalized form of `box`. Returns None if no valid box remains."""

    def report_issue(kind: IssueKind, description: str, remedy: str = "Draw it again.") -> None:
        coordinates = ", ".join(f"{value:g}" for value in box.corners)
        cause = f"has a {box.class_name!r} box at ({coordinates}), which {description}"
        issues.add(kind, annotation.label_path, cause, remedy, box.line)

    if not all(-_MAX_OVERSHOOT <= value <= 1 + _MAX_OVERSHOOT for value in corners):
        remedy = "Draw it again."
        if annotation.label_path.lower().endswith(".txt"):
            remedy = "YOLO rows take fractions from 0 to 1: divide pixels by the image's width and height."
        report_issue("bad box", "is far outside the image", remedy)
        return None
    clipped = [min(max(value, 0.0), 1.0) for value in corners]
    (x1, x2), (y1, y2) = sorted(clipped[::2]), sorted(clipped[1::2])
    if min(x2 - x1, y2 - y1) <= _MIN_BOX_SIZE:
        report_issue("empty box", "has no area within the image, so it is excluded")
        return None
    if corners[0] > corners[2] or corners[1] > corners[3]:
        report_issue("reversed box", "has a negative size, so its corners are swapped")
    if min(corners) < -_ROUNDING_TOLERANCE or max(corners) > 1 + _ROUNDING_TOLERANCE:
        report_issue("clipped", "extends past the image's edge, so it is clipped")
    return x1, y1, x2, y2
