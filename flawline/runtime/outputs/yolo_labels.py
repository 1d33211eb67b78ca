"""Detections as YOLO label files, marked as unreviewed."""

from __future__ import annotations

from pathlib import Path
from typing import Sequence

import numpy as np

from flawline.core.detections import Detections
from flawline.core.files import write_atomic
from flawline.core.label_review import write_marker
from flawline.runtime.outputs.logs import escape_control_characters


def format_class_list(classes: Sequence[str]) -> str:
    return "".join(f"{escape_control_characters(name)}\n" for name in classes)


def is_class_list_compatible(path: Path, class_list: str) -> bool:
    """Whether `path` is missing, or gives the same ids to the same names. A labelling tool may have appended more."""
    return not path.exists() or f"{path.read_text('utf-8-sig', 'replace')}\n".startswith(class_list)


def format_yolo_labels(detections: Detections, frame_shape: tuple[int, ...]) -> str:
    boxes = detections.boxes / np.array(frame_shape[1::-1] * 2)
    rows = np.hstack([(boxes[:, :2] + boxes[:, 2:]) / 2, boxes[:, 2:] - boxes[:, :2]])
    return "".join(
        "{} {:.6f} {:.6f} {:.6f} {:.6f}\n".format(class_id, *row) for class_id, row in zip(detections.class_ids, rows)
    )


def write_unreviewed_labels(marker_path: Path, label_path: Path, labels: str) -> None:
    """Empty `labels` give no label file, since an empty file declares a good part."""
    write_marker(marker_path, labels)
    if labels:
        write_atomic(label_path, labels)
