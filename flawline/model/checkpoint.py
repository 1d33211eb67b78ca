"""The checkpoint format: tensors and plain data, with a format version."""

from __future__ import annotations

import io
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Any

import msgspec
import torch

from flawline.core.errors import FlawlineError
from flawline.core.files import write_atomic
from flawline.core.input_spec import InputSpec
from flawline.core.postprocess import DEFAULT_IOU
from flawline.model.architecture import Architecture
from flawline.model.network import Network
from flawline.model.safe_unpickler import read_archive
from flawline.model.ultralytics_import import import_ultralytics

FORMAT_VERSION = 1


@dataclass
class Checkpoint:
    network: Network
    classes: list[str]
    spec: InputSpec
    training_image_hashes: set[str] = field(default_factory=set)  # empty if unknown
    resume: dict[str, Any] | None = None  # the trainer state of an unfinished run
    nms_iou: float = DEFAULT_IOU

    def save(self, path: Path) -> None:
        content = {
            "format": "flawline",
            "format_version": FORMAT_VERSION,
            "architecture": msgspec.to_builtins(self.network.architecture),
            "classes": self.classes,
            "input": msgspec.to_builtins(self.spec),
            "seen": sorted(self.training_image_hashes),
            "weights": {name: tensor.cpu() for name, tensor in self.network.state_dict().items()},
            "resume": self.resume,
            "nms_iou": self.nms_iou,
        }
        buffer = io.BytesIO()
        torch.save(content, buffer)
        write_atomic(path, buffer.getbuffer())


def load_checkpoint(path: Path) -> Checkpoint:
    """Load a flawline or Ultralytics checkpoint. Its network is on the CPU, in evaluation mode."""
    content = read_archive(path)
    try:
        if isinstance(content, dict) and content.get("format") == "flawline":
            checkpoint = _parse_flawline_checkpoint(content, path)
        else:
            checkpoint = Checkpoint(*import_ultralytics(content, path))
    except (ArithmeticError, AttributeError, LookupError, RuntimeError, TypeError, ValueError) as error:
        reason = " ".join(f"{type(error).__name__}: {error}".split())[:300]
        remedy = "Copy it again, or train with `flawline train`."
        raise FlawlineError(f"does not hold a complete detector ({reason})", remedy, path) from error
    if len(checkpoint.classes) != checkpoint.network.architecture.class_count:
        raise FlawlineError("does not name each of its network's classes", "Copy it again, or retrain.", path)
    if not all(tensor.isfinite().all() for tensor in checkpoint.network.state_dict().values()):
        raise FlawlineError("holds NaN or infinite weights", "Use an earlier checkpoint, or retrain.", path)
    checkpoint.network.eval()
    return checkpoint


def _parse_flawline_checkpoint(content: dict[str, Any], path: Path) -> Checkpoint:
    if content["format_version"] != FORMAT_VERSION:
        raise FlawlineError(
            f"has format version {content['format_version']}, and this flawline reads {FORMAT_VERSION}",
            "Upgrade flawline.",
            path,
        )
    network = Network(msgspec.convert(content["architecture"], Architecture))
    network.load_state_dict(content["weights"])
    classes, hashes = msgspec.convert(content["classes"], list[str]), msgspec.convert(content["seen"], set[str])
    nms_iou = msgspec.convert(content.get("nms_iou", DEFAULT_IOU), Annotated[float, msgspec.Meta(gt=0, le=1)])
    spec = msgspec.convert(content["input"], InputSpec)
    return Checkpoint(network, classes, spec, hashes, content["resume"], nms_iou)
