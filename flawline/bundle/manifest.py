"""The records in a bundle's `manifest.json`."""

from __future__ import annotations

import hashlib
import json
from typing import Any, Dict, List, Optional

import msgspec

from flawline.bundle.anomaly_schema import AnomalyHead
from flawline.bundle.gate_schema import GateResult
from flawline.bundle.int8_schema import Int8Record
from flawline.bundle.metrics_schema import Claim, Evaluation, LargeFrames
from flawline.bundle.names import PRECISIONS, Precision, get_measured_graph
from flawline.core.drift import DriftReference
from flawline.core.files import sha256_text
from flawline.core.image_quality import ImageQualityLimits
from flawline.core.input_spec import Framing, InputSpec
from flawline.core.postprocess import Thresholds
from flawline.core.schema import Record

FORMAT_VERSION = 2
HASH_KEY = "manifest_sha256"  # in the JSON only, from format 2 on
FORMAT_1_KEYS = frozenset(
    {"format_version", "classes", "input", "thresholds", "files", "verified", "gate", "accuracy", "int8", "claim"}
    | {"batch", "capture"}
)
# The fields that format 1 hashed into `bundle_id` and its claims, in that order.
_FORMAT_1_FIELDS: dict[type, tuple[str, ...]] = {
    InputSpec: ("size_hw", "pad_value", "bit_depth", "framing"),
    Framing: ("tiled", "typical_hw", "largest", "tile"),
    Thresholds: ("conf", "iou", "benign"),
}


class Provenance(Record, frozen=True):
    """What a bundle was exported from, when, and by which version."""

    checkpoint: str  # file name, without its directory
    checkpoint_sha256: str
    exported_at: str  # ISO 8601, UTC
    flawline_version: str


class Manifest(Record, frozen=True):
    format_version: int
    classes: List[str]
    input: InputSpec
    thresholds: Thresholds
    files: Dict[str, str]  # SHA-256 by path within the bundle
    verified: bool  # False if the golden outputs have no defect detection, so the gate has nothing to compare
    gate: List[GateResult]  # as run on the machine that wrote the bundle
    accuracy: Dict[str, Evaluation]  # by precision; empty without labelled validation images
    int8: Optional[Int8Record]
    claim: Optional[Claim]
    batch: int = 1  # batch size of every graph
    capture: Optional[ImageQualityLimits] = None  # None without data
    provenance: Optional[Provenance] = None  # None if exported in format 1
    anomaly: Optional[AnomalyHead] = None  # None without data, and if exported in format 1
    drift: Optional[DriftReference] = None  # None with too few images, or without `anomaly`

    def __post_init__(self) -> None:
        if len(self.thresholds.conf) != len(self.classes):
            raise ValueError("there must be one threshold for each class")
        if len(set(self.thresholds.benign)) == len(self.classes):
            raise ValueError("benign must leave at least one class as a defect")

    @classmethod
    def create_initial(cls, classes: list[str], spec: InputSpec, thresholds: Thresholds) -> Manifest:
        """Return an unverified manifest with no files."""
        return cls(
            FORMAT_VERSION,
            classes,
            spec,
            thresholds,
            files={},
            verified=False,
            gate=[],
            accuracy={},
            int8=None,
            claim=None,
        )

    @property
    def precisions(self) -> list[Precision]:
        return [precision for precision in PRECISIONS if f"{precision}.onnx" in self.files]

    def get_file_hashes(self, prefix: str) -> list[tuple[str, str]]:
        """Return (name, SHA-256) of the files whose names start with `prefix`, such as the graphs of one precision."""
        return sorted((name, digest) for name, digest in self.files.items() if name.startswith(prefix))

    def claim_applies(
        self, precision: str, thresholds: Thresholds, backend: str = "tensorrt", large_frames: LargeFrames | None = None
    ) -> bool:
        """`backend` matters only for INT8, since CPU backends run a graph of their own. `large_frames` are a run's."""
        if self.claim is None or (precision == "int8" and backend != "tensorrt" and not self.claim.covers_cpu_int8):
            return False
        claimed_frames = self.claim.large_frames.get(get_measured_graph(precision, backend))
        if claimed_frames and large_frames and not claimed_frames.covers(large_frames):
            return False
        return self.claim.keys.get(precision) == self.compute_settings_key(precision, thresholds)

    def compute_settings_key(self, precision: str, thresholds: Thresholds) -> str:
        """Return a hash of everything that decides a verdict at `precision`."""
        settings = [self.classes, _get_hashed_values(self.input), _get_hashed_values(thresholds)]
        return sha256_text(self.get_file_hashes(precision), msgspec.json.encode(settings))


def encode_manifest(manifest: Manifest) -> bytes:
    """Return the content of `manifest.json`, including its hash."""
    document = json.loads(msgspec.json.encode(manifest))
    return msgspec.json.format(msgspec.json.encode({**document, HASH_KEY: compute_manifest_hash(document)})) + b"\n"


def compute_manifest_hash(document: dict[str, Any]) -> str:
    """Hash parsed JSON, so that whitespace, key order and fields added to the schema later have no effect."""
    return hashlib.sha256(json.dumps(document, sort_keys=True, separators=(",", ":")).encode()).hexdigest()


def _get_hashed_values(value: object) -> object:
    """Convert a record to built-in types. Fields added since format 1 are omitted at their defaults."""
    if not isinstance(value, Record):
        return value
    names = list(_FORMAT_1_FIELDS.get(type(value), ()))
    for field in sorted(msgspec.structs.fields(value), key=lambda field: field.name):
        default = field.default if field.default_factory is msgspec.NODEFAULT else field.default_factory()
        if field.name not in names and getattr(value, field.name) != default:
            names.append(field.name)
    return {name: _get_hashed_values(getattr(value, name)) for name in names}
