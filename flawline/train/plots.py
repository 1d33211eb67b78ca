"""Plots of a run: metric curves, a training batch and validation predictions."""

from __future__ import annotations

import io
import math
import warnings
from pathlib import Path
from typing import NamedTuple, Sequence

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.patches import Rectangle

from flawline.core.detections import Detections, Labels
from flawline.core.files import write_atomic
from flawline.train.run_directory import EpochRecord

_PANELS = {
    "Loss": ("box_loss", "class_loss", "dfl_loss", "val_loss"),
    "Validation": ("map50", "map50_95", "precision", "recall", "false_reject"),
    "Learning rate": ("lr",),
}
_MAX_CAPTIONED_BOXES = 12  # in one image; more captions would occlude it


class AnnotatedImage(NamedTuple):
    image: np.ndarray  # (H, W) gray or (H, W, 3) BGR
    ground_truth: Labels
    detections: Detections | None = None


def save_figure(figure: Figure, path: Path) -> None:
    content = io.BytesIO()
    with warnings.catch_warnings():
        # The font lacks the glyphs of some class names. The class id is still drawn.
        warnings.filterwarnings("ignore", "Glyph .* missing")
        figure.savefig(content, format=path.suffix[1:], dpi=100)
    write_atomic(path, content.getbuffer())


def draw_curves(history: Sequence[EpochRecord], path: Path) -> None:
    figure = Figure((13, 4))
    figure.subplots_adjust(0.05, 0.13, 0.98, 0.92, wspace=0.25)
    for axes, (title, columns) in zip(figure.subplots(1, len(_PANELS)), _PANELS.items()):
        for column in columns:
            records = [record for record in history if getattr(record, column) is not None]
            epochs, values = [record.epoch for record in records], [getattr(record, column) for record in records]
            if records:
                axes.plot(epochs, values, ".-", label=column)
        axes.set(title=title, xlabel="epoch", ylim=(0, None))
        axes.grid(alpha=0.3)
        axes.legend()
    save_figure(figure, path)


def draw_annotated_images(images: Sequence[AnnotatedImage], classes: Sequence[str], path: Path) -> None:
    """Write a grid of `images` with ground truth in green and detections in red."""
    column_count = math.ceil(math.sqrt(len(images)))
    row_count = math.ceil(len(images) / column_count)
    figure = Figure((4 * column_count, 4 * row_count))
    figure.subplots_adjust(0, 0, 1, 1, wspace=0.02, hspace=0.02)
    for index, (image, ground_truth, detections) in enumerate(images):
        axes = figure.add_subplot(row_count, column_count, index + 1)
        pixels = image if image.ndim == 2 else image[..., ::-1]
        axes.imshow(pixels, cmap="gray", vmin=0, vmax=255, extent=(0, image.shape[1], image.shape[0], 0))
        axes.set_axis_off()
        captions = [f"{class_id} {classes[class_id]}" for class_id in ground_truth.class_ids]
        _draw_boxes(axes, ground_truth.boxes, captions, "lime", below=True)
        if detections is not None:
            captions = [
                f"{class_id} {classes[class_id]} {score:.2f}"
                for class_id, score in zip(detections.class_ids, detections.scores)
            ]
            _draw_boxes(axes, detections.boxes[:100], captions, "red", below=False)
    save_figure(figure, path)


def _draw_boxes(axes: Axes, boxes: np.ndarray, captions: Sequence[str], color: str, below: bool) -> None:
    for (left, top, right, bottom), caption in zip(boxes, captions):
        axes.add_artist(Rectangle((left, top), right - left, bottom - top, fill=False, color=color))
        if len(boxes) <= _MAX_CAPTIONED_BOXES:
            position = (left, bottom if below else top)
            alignment = "bottom" if below == (bottom - top > 40) else "top"  # inside a large box, outside a small one
            axes.text(*position, caption, color=color, fontsize=8, va=alignment, parse_math=False, clip_on=True)
