"""What resizing does to a model's accuracy: the averaging downscale against bilinear, and `stretch`.

python -m benchmarks.resizing BUNDLE DATA

The validation images are enlarged (bicubic) to stand for a finer camera. They then hold no detail that bilinear
resizing would skip, so the comparison shows the cost of averaging and none of its benefit.
"""

from __future__ import annotations

import math
from pathlib import Path

import click
import cv2
from msgspec.structs import replace

from benchmarks.tables import format_points, print_markdown
from flawline.bundle.bundle import Bundle
from flawline.core.image_io import read_image
from flawline.core.inference import InferenceRunner, make_request
from flawline.core.postprocess import SCORING_CONF, Selector
from flawline.data.loader import load_dataset
from flawline.quality.average_precision import compute_map
from flawline.runtime.backend_selection import load_backend

PATH = click.Path(exists=True, path_type=Path)
FACTORS = (1.8, 3, 3.75)  # of the network's input side


@click.command(help=__doc__)
@click.argument("directory", metavar="BUNDLE", type=PATH)
@click.argument("data", type=PATH)
@click.option("--images", "max_image_count", default=250, show_default=True)
def main(directory: Path, data: Path, max_image_count: int) -> None:
    bundle = Bundle.open(directory)
    manifest, (backend, precision) = bundle.manifest, load_backend(bundle, precision="fp32")
    samples = load_dataset(data, manifest.classes).val
    samples = samples[:: math.ceil(len(samples) / max_image_count)]
    averaging_spec = manifest.input
    bilinear_spec = replace(averaging_spec, framing=replace(averaging_spec.framing, smallest=None))  # as in format 1
    height, width = averaging_spec.framing.typical_hw
    wide_size = round(height * 16 / 9), height
    cases = [("as the data", (width, height), averaging_spec)]
    for factor in FACTORS:
        scale = factor * max(averaging_spec.size_hw) / max(height, width)
        size = 4 * round(width * scale / 4), 4 * round(height * scale / 4)
        cases += [(f"{factor}x, bilinear", size, bilinear_spec), (f"{factor}x, averaging", size, averaging_spec)]
    cases += [
        ("16:9, tile=False", wide_size, averaging_spec),
        ("16:9, stretch", wide_size, averaging_spec.with_tile(None, True)),
    ]
    runner, rows = InferenceRunner(backend, averaging_spec), []
    scoring_selector, selector = Selector(SCORING_CONF), Selector.from_thresholds(manifest.thresholds)
    for name, size, spec in cases:
        frames = (
            cv2.resize(read_image(sample.path, spec.bit_depth), size, interpolation=cv2.INTER_CUBIC)
            for sample in samples
        )
        outputs = [runner.run([make_request(frame, spec, SCORING_CONF)])[0] for frame in frames]
        targets = [sample.get_pixel_labels(size[::-1]) for sample in samples]
        accuracy = compute_map([output.select(scoring_selector) for output in outputs], targets, len(manifest.classes))
        escape_count = sum(
            len(labels) > 0 and not len(output.select(selector)) for output, labels in zip(outputs, targets)
        )
        rows.append(
            [name, format_points(accuracy.map50), format_points(accuracy.map50_95), f"{escape_count} of {len(samples)}"]
        )
    click.echo(f"{precision} on {backend.name}\n")
    print_markdown(["frames", "mAP50", "mAP50-95", "escapes"], rows)


if __name__ == "__main__":
    main()
