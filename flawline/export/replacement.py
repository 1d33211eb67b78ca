"""Exporting over an existing bundle: what the new one inherits, and when the existing one is kept."""

from __future__ import annotations

import hashlib
import logging
from dataclasses import dataclass
from pathlib import Path

import onnx
from msgspec.structs import replace

from flawline.bundle.bundle import Bundle, read_manifest_document
from flawline.bundle.int8_schema import Int8Record
from flawline.bundle.manifest import Manifest
from flawline.bundle.names import FP32_GRAPH
from flawline.bundle.precision_policy import has_passed_gate
from flawline.bundle.staging import list_bundle_files
from flawline.bundle.summary import describe_gate_failure
from flawline.bundle.writer import BundleWriter
from flawline.calib.anomaly_head import add_int8_heads
from flawline.calib.pipeline import has_same_validation_data, is_int8_better
from flawline.core.errors import FlawlineError, GateError
from flawline.core.postprocess import DEFAULT_CONF
from flawline.graph.batch_size import set_batch_size
from flawline.parity.gate import run_gate
from flawline.runtime.backends.onnxruntime import SimulatedInt8Backend

logger = logging.getLogger(__name__)

MAX_MAP50_DROP = 0.1  # of a different model on the same validation data; well above the spread between seeds
_REMEDY = "Export to another --out, or replace it with --force."


@dataclass(frozen=True)
class PreviousBundle:
    """What is in the output directory before an export. Load it under the write lock."""

    directory: Path
    bundle: Bundle | None  # None if it is absent or does not open
    has_passed: bool

    @classmethod
    def load(cls, directory: Path) -> PreviousBundle:
        if not list_bundle_files(directory):
            return cls(directory, None, False)
        try:
            bundle = Bundle.open(directory)
        except FlawlineError:  # one edited or missing file is repairable, so the bundle is protected like any other
            return cls(directory, None, bool(read_manifest_document(directory).get("verified", True)))
        return cls(directory, bundle, has_passed_gate(bundle.manifest))

    def has_same_model(self, classes: list[str], graph: onnx.ModelProto) -> bool:
        """Return whether it has these `classes`, and this FP32 `graph` at any batch size."""
        if self.bundle is None:
            return False
        stored = self.bundle.manifest
        digest = hashlib.sha256(set_batch_size(graph, stored.batch).SerializeToString()).hexdigest()
        return (digest, classes) == (stored.files[FP32_GRAPH], stored.classes)

    def copy_thresholds(self, writer: BundleWriter, exactly: bool) -> None:
        """Inherit the thresholds of a claim or of rules: `exactly`, or else only those below the new ones."""
        stored = self.bundle.manifest if self.bundle else None
        if stored is None or not (stored.claim or stored.thresholds.rules or len(set(stored.thresholds.conf)) > 1):
            return
        thresholds, spec = stored.thresholds, writer.manifest.input
        framing = replace(spec.framing, long_defect_side=stored.input.framing.long_defect_side)
        if exactly and replace(spec, framing=framing) == stored.input:  # further labels alone do not end a claim
            writer.update_manifest(input=stored.input)
        if not exactly or stored.input != writer.manifest.input:
            stored_conf = dict(zip(stored.classes, stored.thresholds.conf))
            new_conf = zip(writer.manifest.classes, writer.manifest.thresholds.conf)
            conf = [  # a threshold that the new rules set is not overridden
                min(value, stored_conf.get(name, value)) if value == DEFAULT_CONF else value for name, value in new_conf
            ]
            thresholds = replace(writer.manifest.thresholds, conf=conf)
        if thresholds != writer.manifest.thresholds:
            settings = (
                "thresholds, rules and no-defect classes" if thresholds is stored.thresholds else "low thresholds"
            )
            logger.warning(
                "Keeping the previous bundle's %s (conf %s). Give --conf to reset them.", settings, thresholds.conf
            )
            writer.update_manifest(thresholds=thresholds)

    def copy_better_int8(self, writer: BundleWriter) -> bool:
        """Restore the previous INT8 model if it is better, as after QAT. The FP32 models must be equal."""
        if self.bundle is None or not is_int8_better(self.bundle.manifest, writer.manifest):
            return False
        stored, record = self.bundle.manifest, writer.manifest.int8
        if stored.int8 and record and not _is_acceptance_valid(stored.int8, record):
            return False
        logger.warning("The previous bundle's INT8 model is better, so it is kept. Add --force to replace it.")
        for name, _ in stored.get_file_hashes("int8"):
            writer.add_file(name, self.bundle.read_file(name))
        add_int8_heads(writer)
        writer.add_training_hashes(self.bundle.read_training_hashes())
        gate = [result for result in writer.manifest.gate if result.precision != "int8"]
        if writer.manifest.get_file_hashes("int8") == stored.get_file_hashes("int8"):
            gate += [result for result in stored.gate if result.precision == "int8"]
        else:  # it has another anomaly head
            with SimulatedInt8Backend(writer) as simulated:
                gate.append(run_gate(writer, simulated.infer, "int8", simulated.name, simulated.get_anomaly_output))
        writer.update_manifest(int8=stored.int8, gate=gate)
        return True

    def copy_claim(self, writer: BundleWriter) -> None:
        """Keep the previous claim if it covers a precision of the new bundle."""
        if self.bundle is None or self.bundle.manifest.claim is None:
            return
        manifest = replace(writer.manifest, claim=self.bundle.manifest.claim)
        if any(manifest.claim_applies(precision, manifest.thresholds) for precision in manifest.precisions):
            writer.update_manifest(claim=manifest.claim)
            writer.add_training_hashes(self.bundle.read_training_hashes())
        else:
            logger.warning(
                "The previous escape-rate claim does not cover this export. Run `flawline eval --max-escape`."
            )

    def validate_export_without_data(self) -> None:
        if self.has_passed:
            raise FlawlineError(
                "is verified, and an export without --data is not",
                "Add --data, export to another --out, or replace it with --force.",
                self.directory,
            )

    def validate_replacement(self, manifest: Manifest) -> None:
        """Raise GateError if the new bundle is worse: it does not pass the gate, or is far less accurate."""
        if not self.has_passed:
            return
        if not has_passed_gate(manifest):
            cause = f"is unchanged, since the new bundle does not pass the gate: {describe_gate_failure(manifest)}"
            raise GateError(cause, _REMEDY, self.directory)
        if self.bundle is None:
            return
        stored = self.bundle.manifest
        reference, candidate = stored.accuracy.get("fp32"), manifest.accuracy.get("fp32")
        if reference and candidate and stored.input.size_hw == manifest.input.size_hw:
            box_counts = [[(row.name, row.boxes) for row in result.classes] for result in (reference, candidate)]
            if box_counts[0] == box_counts[1] and reference.map50 - candidate.map50 > MAX_MAP50_DROP:
                raise GateError(
                    f"is unchanged, since the new model's mAP50 is {100 * candidate.map50:.1f} against its "
                    f"{100 * reference.map50:.1f} on the same validation data",
                    _REMEDY,
                    self.directory,
                )
        if stored.anomaly and stored.anomaly.scorer and manifest.anomaly and not manifest.anomaly.scorer:
            logger.warning("The previous bundle had an anomaly head, and this one has none. %s", manifest.anomaly.note)
        no_defect = [{side.classes[class_id] for class_id in side.thresholds.benign} for side in (stored, manifest)]
        if names := sorted(no_defect[0] - no_defect[1]):
            logger.warning("These no-defect classes of the previous bundle now fail a part: %s.", ", ".join(names))


def _is_acceptance_valid(stored: Int8Record, current: Int8Record) -> bool:
    """Return whether the accuracy guard's `stored` acceptance holds for the budget and data of the `current` export.

    If other data rejects the new INT8 model, the previous one may lose the same defects, and has not been run on them.
    """
    comparisons = [result.comparison for result in (stored, stored.cpu) if result and result.accepted]
    if any(comparison.loss.value > current.budget for comparison in comparisons if comparison):
        return False
    is_rejected = any(result.is_conclusive and not result.accepted for result in (current, current.cpu) if result)
    return not is_rejected or has_same_validation_data(stored.comparison, current.comparison)
