"""The config for DeepStream's nvinfer. It is derived from the manifest whenever the bundle is written."""

from __future__ import annotations

import configparser
import io
from pathlib import Path

from flawline.bundle.bundle import Bundle
from flawline.bundle.manifest import Manifest
from flawline.bundle.names import DEEPSTREAM_CONFIG, DEEPSTREAM_LABELS, DEEPSTREAM_MODEL_PREFIX
from flawline.core.errors import FlawlineError
from flawline.core.files import write_atomic

_HEADER = """\
# Set custom-lib-path to your build of DeepStream-Yolo's parser. When flawline rewrites this file, it keeps that key,
# gie-unique-id and the keys that you add. It resets the others from the bundle, and drops comments.
"""
_USER_DEFAULTS = {"gie-unique-id": "1", "custom-lib-path": "libnvdsinfer_custom_impl_Yolo.so"}
_BILINEAR, _SUPERSAMPLING = 1, 3  # values of NvBufSurfTransform_Inter; the default is nearest neighbor
_COMPUTE_GPU = 1  # the filter values have other meanings on a Jetson's VIC


def write_deepstream_config(bundle: Bundle, previous_directory: Path) -> None:
    """Write the config of a bundle that has a DeepStream graph, keeping the user's keys from `previous_directory`."""
    manifest = bundle.manifest
    models = manifest.get_file_hashes(DEEPSTREAM_MODEL_PREFIX)
    if not models:
        return
    config = configparser.ConfigParser(interpolation=None, strict=False, delimiters="=")
    config.optionxform = str  # type: ignore[assignment, method-assign]
    config["property"] = _USER_DEFAULTS
    previous_path = previous_directory / DEEPSTREAM_CONFIG
    try:
        if previous_path.is_file():  # nvinfer ignores indentation, which configparser reads as a continuation line
            config.read_file(map(str.strip, previous_path.read_text("utf-8-sig").splitlines()), previous_path.name)
    except (configparser.Error, UnicodeDecodeError) as error:
        raise FlawlineError(f"cannot be parsed: {error}", "Correct it or delete it.", previous_path) from error
    thresholds = manifest.thresholds
    conf_by_section = {"class-attrs-all": min(thresholds.conf)}
    conf_by_section.update({f"class-attrs-{class_id}": conf for class_id, conf in enumerate(thresholds.conf)})
    for section in config.sections():
        if section.startswith("class-attrs-") and section not in conf_by_section:
            config.remove_section(section)
    config.read_dict({"property": _get_properties(manifest, Path(models[0][0]).name, config["property"].get("gpu-id"))})
    for section, conf in conf_by_section.items():
        config.read_dict({section: {"pre-cluster-threshold": conf, "nms-iou-threshold": thresholds.iou}})
    text = io.StringIO()
    config.write(text, space_around_delimiters=False)
    write_atomic(bundle.directory / DEEPSTREAM_CONFIG, _HEADER + text.getvalue())


def _get_properties(manifest: Manifest, model_name: str, gpu_id: str | None) -> dict[str, object]:
    size_hw = manifest.input.size_hw
    frame_hw = manifest.input.framing.typical_hw or size_hw
    is_downscaled = frame_hw[0] > size_hw[0] or frame_hw[1] > size_hw[1]
    return {
        "onnx-file": model_name,
        # nvinfer saves its engine under this name and reuses it by name, so the name contains the graph's hash.
        "model-engine-file": f"{model_name}_b{manifest.batch}_gpu{gpu_id or 0}_fp32.engine",
        "labelfile-path": Path(DEEPSTREAM_LABELS).name,
        "batch-size": manifest.batch,
        "num-detected-classes": len(manifest.classes),
        "network-type": 0,  # detector
        "network-mode": 0,  # FP32, as the gate checked it
        "net-scale-factor": 1 / 255,
        "model-color-format": 0,  # RGB
        "maintain-aspect-ratio": 1,
        "symmetric-padding": 1,
        "scaling-filter": _SUPERSAMPLING if is_downscaled else _BILINEAR,
        "scaling-compute-hw": _COMPUTE_GPU,
        "cluster-mode": 2,  # NMS
        "parse-bbox-func-name": "NvDsInferParseYolo",
    }
