"""Whether stratified selection of calibration images beats random selection, for a rare class.

    python -m benchmarks.rare_class BUNDLE DATA CLASS [--images 32]

The training split is reduced until CLASS is in 1% of its images. There are no FP16 fallback layers, so that only the
images differ. INT8 is TensorRT's arithmetic.
"""

from __future__ import annotations

from pathlib import Path

import click
import numpy as np

from flawline.bundle.bundle import Bundle
from flawline.calib.image_attributes import describe_labelled_images, summarize_images
from flawline.calib.image_selection import select_images
from flawline.calib.ptq import load_fp32_model
from flawline.calib.quantizer import quantize_model
from flawline.cli.output import PATH, print_table
from flawline.core.postprocess import DEFAULT_CONF, SCORING_CONF, Selector
from flawline.data.loader import load_dataset
from flawline.graph.qdq import build_qdq_graph
from flawline.parity.anchor_metrics import AnchorSamples
from flawline.quality.average_precision import compute_map
from flawline.runtime.backends.openvino import OpenVINOBackend, OpenVINOGraph
from flawline.runtime.batch_inference import predict_images, read_request


@click.command(help=__doc__)
@click.argument("directory", metavar="BUNDLE", type=PATH)
@click.argument("data", type=PATH)
@click.argument("class_name", metavar="CLASS")
@click.option("--images", default=32, show_default=True)
@click.option("--draws", default=3, show_default=True, help="Random selections to try.")
def main(directory: Path, data: Path, class_name: str, images: int, draws: int) -> None:
    bundle = Bundle.open(directory)
    classes, spec, model = bundle.manifest.classes, bundle.manifest.input, load_fp32_model(bundle)
    dataset, class_id, fp32 = load_dataset(data, classes), classes.index(class_name), OpenVINOBackend(bundle, "fp32")
    summaries = summarize_images([sample.path for sample in dataset.train], spec)
    training_images = describe_labelled_images(dataset.train, summaries, spec)
    candidates = [image for image in training_images if class_id not in image.class_ids]
    candidates += [image for image in training_images if class_id in image.class_ids][: round(len(candidates) / 99)]
    selections = {"stratified": select_images(candidates, images, classes, labelled=True)[0]}
    for seed in range(draws):
        indices = np.random.default_rng(seed).permutation(len(candidates))[:images]
        selections[f"random {seed}"] = [candidates[index] for index in indices]

    rows, selector, paths = [], Selector(SCORING_CONF), [sample.path for sample in dataset.val]
    for label, selected in selections.items():
        params = quantize_model(model, fp32, spec, [image.path for image in selected], budget=1.0).tensorrt
        int8 = OpenVINOGraph(build_qdq_graph(model, params).SerializeToString(), "emulated int8")
        detections, targets, drifts = [], [], []
        for sample, prediction in zip(dataset.val, predict_images(int8, spec, selector, paths, label)):
            detections.append(prediction.detections)
            targets.append(sample.get_pixel_labels(prediction.frame.shape))
        for sample in dataset.val:
            if class_id in sample.class_ids:
                request = read_request(sample.path, spec, selector)
                image, min_scores = request.render_tile(request.grid.windows[0])[0], np.full(len(classes), DEFAULT_CONF)
                pairs = AnchorSamples.from_outputs(0, fp32.infer(image), int8.infer(image), min_scores)
                drifts += np.abs(pairs.actual_scores - pairs.reference_scores)[pairs.class_ids == class_id].tolist()
        ap = compute_map(detections, targets, len(classes)).ap[class_id]
        image_count = sum(class_id in image.class_ids for image in selected)
        rows.append([label, image_count, f"{np.mean(drifts):.4f}", f"{100 * ap[0]:.1f}", f"{100 * ap.mean():.1f}"])
    print_table(["selection", f"images of {class_name}", "its score drift", "its AP50", "its AP50-95"], rows)


if __name__ == "__main__":
    main()
