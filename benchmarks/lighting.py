"""Escapes and mAP of checkpoints when the validation images are dimmed.

    python -m benchmarks.lighting DATA WEIGHTS...

A defective image escapes if it has no detection at the default threshold. The image-quality check, which refuses frames
much darker than the data's, is not applied.
"""

from __future__ import annotations

from pathlib import Path

import click
import cv2

from benchmarks.tables import format_points, print_markdown
from flawline.core.image_io import read_image
from flawline.core.postprocess import DEFAULT_CONF, SCORING_CONF
from flawline.data.loader import load_dataset
from flawline.model.checkpoint import load_checkpoint
from flawline.quality.average_precision import compute_map
from flawline.train.validation import detect_frame

GAINS = (1.0, 0.5, 0.3)


@click.command(help=__doc__)
@click.argument("data", type=click.Path(exists=True, path_type=Path))
@click.argument("weights", type=click.Path(exists=True, path_type=Path), nargs=-1, required=True)
def main(data: Path, weights: tuple[Path, ...]) -> None:
    rows = []
    for path in weights:
        checkpoint = load_checkpoint(path)
        samples = [sample for sample in load_dataset(data, checkpoint.classes).val if len(sample.boxes)]
        frames = [read_image(sample.path, checkpoint.spec.bit_depth) for sample in samples]
        targets = [sample.get_pixel_labels(frame.shape) for sample, frame in zip(samples, frames)]
        for gain in GAINS:
            dimmed_frames = (cv2.convertScaleAbs(frame, alpha=gain) for frame in frames)
            detections = [
                detect_frame(checkpoint.network, frame, checkpoint.spec, SCORING_CONF, checkpoint.nms_iou)
                for frame in dimmed_frames
            ]
            escape_count = sum(not len(item.filter_by_score(DEFAULT_CONF)) for item in detections)
            accuracy = compute_map(detections, targets, len(checkpoint.classes))
            scores = map(format_points, (accuracy.map50, accuracy.map50_95))
            rows.append([str(path), f"{gain:.0%}", f"{escape_count} of {len(samples)}", *scores])
    print_markdown(["weights", "brightness", "escapes", "mAP50", "mAP50-95"], rows)


if __name__ == "__main__":
    main()
