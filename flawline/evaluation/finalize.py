"""The last steps for a new or changed bundle: the parity gate, the metrics, the manifest and the report."""

from __future__ import annotations

from collections.abc import Sequence

from flawline.bundle.names import PRECISIONS
from flawline.bundle.precision_policy import get_default_precision
from flawline.bundle.writer import BundleWriter
from flawline.evaluation.validation_set import ValidationSet
from flawline.quality.report.render import write_report
from flawline.runtime.backend_selection import find_backend
from flawline.runtime.verification import verify_backend


def measure_bundle(
    bundle: BundleWriter, precisions: Sequence[str], validation: ValidationSet | None, is_export: bool = False
) -> None:
    """Gate and measure `precisions` on the best backend here, which builds their engines if that is TensorRT.

    With `is_export`, the validation split is recorded as the one that selected the checkpoint.
    """
    backend_class = find_backend()
    results = [verify_backend(bundle, backend_class, precision) for precision in precisions]
    gated = {(result.precision, result.backend) for result in results}
    other_results = [result for result in bundle.manifest.gate if (result.precision, result.backend) not in gated]
    bundle.update_manifest(gate=[*other_results, *results])
    if validation is not None:
        default, is_gpu = get_default_precision(bundle.manifest), backend_class.name == "tensorrt"
        measured = {result.precision for result in results if result.status != "fail"}
        if not is_gpu:  # a CPU runs the FP16 graph in FP32, which repeats that run and says little about a GPU
            measured.discard("fp16")
        if default and default not in bundle.manifest.accuracy:
            measured.add(default)
        for precision in (name for name in PRECISIONS if name in measured):
            is_reference_only = not is_gpu and precision == "fp32" and default == "int8"
            evaluator = validation.create_evaluator(bundle, backend_class, precision, not is_reference_only)
            evaluator.record_evaluation(bundle, validation.description, selected_model=is_export)


def save_bundle(bundle: BundleWriter) -> None:
    bundle.save_manifest()
    write_report(bundle)
