"""`golden/`: lossless network inputs, and PyTorch's outputs for them before NMS."""

from __future__ import annotations

import io
from typing import NamedTuple, Sequence, cast

import cv2
import numpy as np

from flawline.bundle.bundle import Bundle
from flawline.bundle.manifest import Manifest
from flawline.bundle.writer import BundleWriter
from flawline.core.errors import FlawlineError
from flawline.core.image_io import encode_image
from flawline.core.postprocess import SCORING_CONF
from flawline.parity.probe_anchors import select_probe_anchors

GOLDEN_OUTPUTS = "golden/answers.npz"
# Only the probe anchors and the anchors that reach this score are stored.
_MIN_STORED_SCORE = SCORING_CONF / 2


def _get_image_name(index: int) -> str:
    return f"golden/{index:03}.png"


def _get_input_values(manifest: Manifest) -> list[int]:
    return [*manifest.input.size_hw, manifest.input.pad_value, manifest.input.bit_depth]


class GoldenSample(NamedTuple):
    name: str  # of the source file
    image_hashes: set[str]  # of the source file
    image: np.ndarray  # letterboxed
    boxes: np.ndarray  # (A, 4)
    scores: np.ndarray  # (A, classes)
    anomaly_output: np.ndarray | None = None  # what the FP32 anomaly head must give


def write_golden(bundle: BundleWriter, samples: Sequence[GoldenSample]) -> None:
    manifest = bundle.manifest
    arrays = {
        "classes": np.array(manifest.classes, str),
        "input": np.array(_get_input_values(manifest)),
        "names": np.array([sample.name for sample in samples], str),
        "marks": np.array(sorted(mark for sample in samples for mark in sample.image_hashes), str),
        "anchor_count": np.array(len(samples[0].boxes) if samples else 0),
    }
    for index, (_, _, image, boxes, scores, _) in enumerate(samples):
        best_scores = scores.max(axis=1)
        anchors = np.union1d(np.flatnonzero(best_scores >= _MIN_STORED_SCORE), select_probe_anchors(len(best_scores)))
        arrays.update({f"anchors{index}": anchors, f"boxes{index}": boxes[anchors], f"scores{index}": scores[anchors]})
        bundle.add_file(_get_image_name(index), encode_image(image))
    if manifest.anomaly and samples:
        arrays["anomaly"] = np.array([sample.anomaly_output for sample in samples], np.float32)
    buffer = io.BytesIO()
    np.savez_compressed(buffer, **arrays)  # type: ignore[arg-type]
    bundle.add_file(GOLDEN_OUTPUTS, buffer.getvalue())


class GoldenSet:
    """The golden images of a bundle, and PyTorch's outputs for each."""

    def __init__(self, bundle: Bundle, arrays: dict[str, np.ndarray]) -> None:
        self._bundle = bundle
        self._arrays = arrays
        self.names: list[str] = arrays["names"].tolist()  # of the source files
        self.image_hashes: set[str] = set(arrays["marks"].tolist())  # of the source files
        self.anomaly_outputs = arrays.get("anomaly", np.empty((0, 0)))  # a row for each image, if there is a head
        self.paths = [bundle.get_path(_get_image_name(index)) for index in range(len(self.names))]

    @classmethod
    def load(cls, bundle: Bundle) -> GoldenSet:
        path, content = bundle.get_path(GOLDEN_OUTPUTS), bundle.read_file(GOLDEN_OUTPUTS)
        try:
            with np.load(io.BytesIO(content), allow_pickle=False) as arrays:
                return cls(bundle, dict(arrays))
        except Exception as error:  # numpy propagates the exceptions of zipfile and zlib
            raise FlawlineError(f"is damaged ({error})", "Export the bundle again.", path) from error

    def __len__(self) -> int:
        return len(self.names)

    def describe_manifest_mismatch(self) -> str | None:
        """How the manifest differs from the one that the outputs were recorded with, or None."""
        manifest = self._bundle.manifest
        values = {"classes": manifest.classes, "input": _get_input_values(manifest)}
        for key, actual in values.items():
            if actual != (expected := self._arrays[key].tolist()):
                return f"the manifest has {key} {actual}, but the model was exported with {expected}"
        return None

    def read_image(self, index: int) -> np.ndarray:
        """The (H, W, 3) BGR network input."""
        content = self._bundle.read_file(_get_image_name(index))
        return cast(np.ndarray, cv2.imdecode(np.frombuffer(content, np.uint8), cv2.IMREAD_COLOR))

    def get_outputs(self, index: int) -> tuple[np.ndarray, np.ndarray]:
        """PyTorch's boxes (A, 4) and scores (A, classes). Both are 0 at anchors that scored too low to be stored."""
        anchors, anchor_count = self._arrays[f"anchors{index}"], int(self._arrays["anchor_count"])
        boxes = np.zeros((anchor_count, 4), np.float32)
        scores = np.zeros((anchor_count, len(self._bundle.manifest.classes)), np.float32)
        boxes[anchors], scores[anchors] = self._arrays[f"boxes{index}"], self._arrays[f"scores{index}"]
        return boxes, scores
