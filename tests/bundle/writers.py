"""Minimal bundles, whose graph files hold arbitrary bytes."""

import json

from flawline.bundle.manifest import FORMAT_1_KEYS, Manifest
from flawline.bundle.writer import stage_bundle
from flawline.core.input_spec import InputSpec
from flawline.core.postprocess import Thresholds


def write_bundle(directory, content=b"graph", extra_file="fp16.onnx", conf=(0.25,)):
    classes = [f"class {index}" for index in range(len(conf))]
    manifest = Manifest.create_initial(classes, InputSpec((32, 32), 114, 8), Thresholds(list(conf), 0.7, []))
    with stage_bundle(directory, manifest) as writer:
        writer.add_file("fp32.onnx", content)
        writer.add_file(extra_file, content)
        writer.save_manifest()
    return directory


def edit_manifest(directory, deleted_keys=(), **changes):
    """Edit the JSON as a text editor would, without updating its hash."""
    path = directory / "manifest.json"
    document = {**json.loads(path.read_bytes()), **changes}
    path.write_text(json.dumps({key: value for key, value in document.items() if key not in deleted_keys}))


def write_format_1_manifest(directory):
    keys = json.loads((directory / "manifest.json").read_bytes()).keys()
    edit_manifest(directory, keys - FORMAT_1_KEYS, format_version=1)
    return directory


def list_staging_paths(directory):
    """Return what is beside the bundle, except its lock file."""
    return [path for path in directory.parent.iterdir() if path != directory and path.suffix != ".lock"]
