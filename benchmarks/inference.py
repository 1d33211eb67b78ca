"""flawline beside Ultralytics, from frame to boxes: with the same weights, and after `flawline shrink`.

    python -m benchmarks.inference WEIGHTS DATA [WEIGHTS DATA ...]

Exports and the shrunk model are kept in --work, under each checkpoint's name, and used again.
"""

from __future__ import annotations

import dataclasses
import os
import shutil
import subprocess
import sys
from pathlib import Path
from typing import Sequence

import click
import numpy as np

from benchmarks.coco import compute_coco_metrics
from benchmarks.copies import copy_as_yolo
from benchmarks.inference_timing import ToolConfig, detect_images, time_tool_configs
from benchmarks.peer import Peer, peer_option
from benchmarks.tables import format_points, print_markdown
from flawline.bundle.bundle import Bundle
from flawline.bundle.names import MANIFEST
from flawline.cli.output import PATH
from flawline.core.boxes import box_iou
from flawline.core.detections import Detections
from flawline.core.files import sha256_file
from flawline.core.image_io import read_image_size
from flawline.core.postprocess import DEFAULT_CONF
from flawline.data.loader import load_dataset
from flawline.parity.detection_diff import count_changed
from flawline.runtime.backend_selection import find_backend
from flawline.workflows.shrink.result import RESULT_FILE

SAME_WEIGHTS, SHRUNK, FP32, REFERENCE = "flawline", "flawline, after `shrink`", "flawline, FP32", "Ultralytics, `.pt`"
_PEER_FORMATS = {  # its name in the tables, and the suffix of its export
    "pt": ("`.pt`", ".pt"),
    "onnx": ("ONNX", ".onnx"),
    "openvino": ("OpenVINO", "_openvino_model"),
    "openvino-int8": ("OpenVINO INT8", "_int8_openvino_model"),
}
Metrics = dict[str, float]
_PEER_EXPORT = """
import sys
from ultralytics import YOLO
weights, data, size = sys.argv[1], sys.argv[2], int(sys.argv[3])
YOLO(weights).export(format="onnx", imgsz=size)
YOLO(weights).export(format="openvino", imgsz=size)
YOLO(weights).export(format="openvino", imgsz=size, int8=True, data=data)
"""


def run_command(command: str, output_directory: Path, *arguments: object) -> Path:
    """Run a flawline command, unless `output_directory` already holds its result."""
    record = output_directory / (RESULT_FILE if command == "shrink" else MANIFEST)
    if not record.exists():
        shutil.rmtree(output_directory, ignore_errors=True)
        command_line = [sys.executable, "-m", "flawline", command, *map(str, arguments), "--out", str(output_directory)]
        subprocess.run(command_line, check=False, stdout=sys.stderr)
        if not record.exists():
            raise click.ClickException(f"flawline {command} failed.")
    return output_directory


def prepare_flawline(weights: Path, data: Path, work_directory: Path, minutes: float) -> dict[str, ToolConfig]:
    options = "--data", data, "--no-anomaly"  # the peer has no anomaly head
    bundle = str(run_command("export", work_directory / "bundle", weights, *options))
    tool_configs = {SAME_WEIGHTS: {"model": bundle}, FP32: {"model": bundle, "precision": "fp32"}}
    if find_backend().name == "tensorrt":
        tool_configs["flawline, FP16"] = {"model": bundle, "precision": "fp16"}
    best = work_directory / f"shrunk-{minutes:g}" / "best.pt"
    if minutes:
        run_command("shrink", best.parent, weights, data, "--minutes", minutes)
    if best.exists():
        tool_configs[SHRUNK] = {
            "model": str(run_command("export", work_directory / f"shrunk-{minutes:g}-bundle", best, *options))
        }
    return {
        name: ToolConfig(sys.executable, dict(os.environ), "flawline", settings)
        for name, settings in tool_configs.items()
    }


def prepare_ultralytics(
    weights: Path, data: Path, work_directory: Path, peer: Peer, formats: Sequence[str]
) -> dict[str, ToolConfig]:
    size = max(Bundle.open(work_directory / "bundle").manifest.input.size_hw)
    if not (work_directory / "model_int8_openvino_model").exists():
        # It calibrates on `val`, so it gets the training split there: neither tool calibrates on the test images.
        dataset = load_dataset(data)
        config = copy_as_yolo(dataclasses.replace(dataset, val=dataset.train), work_directory / "data")
        peer.run(_PEER_EXPORT, shutil.copyfile(weights, work_directory / "model.pt"), config, size)
    return {
        f"Ultralytics, {name}": ToolConfig(
            peer.python, peer.env, "ultralytics", {"model": f"{work_directory}/model{suffix}", "imgsz": size}
        )
        for key, (name, suffix) in _PEER_FORMATS.items()
        if key in ("pt", *formats)
    }


def filter_by_default_conf(detections: Sequence[Detections]) -> list[Detections]:
    return [entry.filter_by_score(DEFAULT_CONF) for entry in detections]


def describe_agreement(peer_result: Sequence[Detections], flawline_result: Sequence[Detections]) -> str:
    boxes, scores = [0.0], [0.0]
    for first, second in zip(peer_result, flawline_result):
        if len(first) and len(second):
            nearest = (box_iou(first.boxes, second.boxes) * (first.class_ids[:, None] == second.class_ids)).argmax(
                axis=1
            )
            boxes.append(np.abs(first.boxes - second.boxes[nearest]).max())
            scores.append(np.abs(first.scores - second.scores[nearest]).max())
    return (
        f"Our FP32 against its .pt: {sum(map(len, flawline_result))} and {sum(map(len, peer_result))} "
        "detections; boxes within "
        f"{max(boxes):.4f} px and scores within {max(scores):.1e}."
    )


def measure_tool_configs(tool_configs: dict[str, ToolConfig], data: Path) -> dict[str, Metrics]:
    dataset = load_dataset(data)
    paths = [sample.path for sample in dataset.val]
    targets = [sample.get_pixel_labels(read_image_size(sample.path)) for sample in dataset.val]
    detections = {name: detect_images(tool_config, paths) for name, tool_config in tool_configs.items()}
    reference = filter_by_default_conf(detections[REFERENCE])
    metrics = time_tool_configs(tool_configs, paths)
    for name, entry in metrics.items():
        entry.update(compute_coco_metrics(detections[name], targets, len(dataset.classes)))
        entry["changed"] = sum(map(count_changed, reference, filter_by_default_conf(detections[name]))) / sum(
            map(len, reference)
        )
    click.echo(
        f"\n{len(paths)} images of {data.name}. "
        f"{describe_agreement(reference, filter_by_default_conf(detections[FP32]))}\n"
    )
    return metrics


def format_accuracy(metrics: Metrics) -> str:
    return f"{format_points(metrics['map50'])} / {format_points(metrics['map50_95'])}"


def print_tool_configs(metrics: dict[str, Metrics]) -> None:
    rows = [
        [
            name,
            f"{entry['ms']:.2f}",
            format_accuracy(entry),
            f"{entry['changed']:.1%}",
            f"{entry['outside']:.2f}, {entry['outside_1080p']:.2f}",
            f"{entry['first_s']:.2f} s",
            f"{entry['peak_mb']:.0f} MB",
        ]
        for name, entry in metrics.items()
    ]
    print_markdown(
        [
            "tool and format",
            "ms",
            "mAP50 / mAP50-95",
            "changed",
            "ms outside the network: as is, 1080p",
            "first result",
            "memory",
        ],
        rows,
    )


def compute_ratios(metrics: dict[str, Metrics]) -> dict[str, str]:
    """Against Ultralytics' fastest format."""
    peer = min((entry for name, entry in metrics.items() if name.startswith("Ultralytics")), key=lambda x: x["ms"])
    same, shrunk = metrics[SAME_WEIGHTS], metrics.get(SHRUNK)

    def format_reduction(key: str) -> str:
        return f"{peer[key] / same[key]:.1f}x less"

    return {
        "frames a second after `shrink`": f"{peer['ms'] / shrunk['ms']:.1f}x" if shrunk else "no model",
        "mAP50 / mAP50-95 then (its own)": (
            f"{format_accuracy(shrunk) if shrunk else 'none'} ({format_accuracy(peer)})"
        ),
        "frames a second with the same weights": f"{peer['ms'] / same['ms']:.2f}x",
        "time outside the network": format_reduction("outside"),
        "the same at 1080p": format_reduction("outside_1080p"),
        "share of our frame outside the network": f"{same['outside'] / same['ms']:.0%}",
        "time from process start to the first result": format_reduction("first_s"),
        "peak memory": format_reduction("peak_mb"),
    }


@click.command(help=__doc__)
@click.argument("inputs", metavar="WEIGHTS DATA...", nargs=-1, required=True, type=PATH)
@click.option("--minutes", default=30.0, show_default=True, help="For `shrink`; 0 skips it.")
@click.option("--work", "work_directory", type=PATH, default="out/benchmark", show_default=True)
@click.option(
    "--format",
    "formats",
    type=click.Choice(list(_PEER_FORMATS)),
    multiple=True,
    default=list(_PEER_FORMATS),
    help="An Ultralytics format to time besides `pt`. Default: all.",
)
@peer_option
def main(
    inputs: tuple[Path, ...], minutes: float, work_directory: Path, formats: Sequence[str], peer: str | None
) -> None:
    if len(inputs) % 2:
        raise click.UsageError("Give each checkpoint its dataset.")
    peer_environment, columns = Peer(peer, work_directory), {}
    for weights, data in zip(inputs[::2], inputs[1::2]):
        directory = work_directory.resolve() / f"{weights.stem}-{sha256_file(weights)[:8]}"
        flawline_result = prepare_flawline(weights, data, directory, minutes)
        metrics = measure_tool_configs(
            prepare_ultralytics(weights, data, directory, peer_environment, formats) | flawline_result, data
        )
        print_tool_configs(metrics)
        columns[f"{data.resolve().name}, {weights.name}"] = compute_ratios(metrics)
    click.echo(f"\n{os.cpu_count()} cores; {find_backend().describe_environment()}\n")
    rows = [[label, *(column[label] for column in columns.values())] for label in compute_ratios(metrics)]
    print_markdown(["against Ultralytics' fastest format", *columns], rows)


if __name__ == "__main__":
    main()
