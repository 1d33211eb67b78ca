"""The parity gate: whether a backend, at one precision, reproduces PyTorch's outputs on the golden images."""

from __future__ import annotations

import time
from collections import Counter
from typing import Callable

import numpy as np

from flawline.bundle.bundle import Bundle
from flawline.bundle.gate_schema import Change, ClassParity, GateResult, GateStatus
from flawline.core.postprocess import Selector, describe_invalid_outputs
from flawline.parity.anchor_metrics import CANDIDATE_SCORE, AnchorSamples, check_anchors, compute_class_parity
from flawline.parity.anomaly_parity import check_anomaly_outputs, describe_invalid_output
from flawline.parity.detection_diff import RawOutputs, find_changes
from flawline.parity.golden import GoldenSet
from flawline.parity.probe_anchors import check_probes, compute_probe_errors
from flawline.parity.tolerances import TOLERANCES, Check, Tolerances

_MAX_OVERALL_SHIFT_SCALE = 2.5  # so that a 2 px shift of all classes fails even on one image
_REEXPORT = "Export the bundle again."
_REMEDIES = {
    "fp32": "Export the bundle again; if that fails too, use another --backend or another version of its library.",
    "fp16": "Use --precision fp32.",
    "int8": "Use --precision fp16, or improve INT8 with `flawline calibrate` on more images or with `flawline qat`.",
}


def make_failed_result(precision: str, backend: str, failure: str) -> GateResult:
    """The result for a model that gave no outputs to compare."""
    return GateResult(precision, backend, "fail", faults=[failure], classes=[], changes=[], ms=0.0)


def run_gate(
    bundle: Bundle,
    infer: Callable[[np.ndarray], RawOutputs],
    precision: str,
    backend: str,
    get_anomaly_output: Callable[[], np.ndarray | None] | None = None,
    best_class_only: bool = False,
) -> GateResult:
    """`infer` takes one letterboxed image; its exceptions propagate.

    `get_anomaly_output` returns the anomaly head's output for that image; it is None for a graph without the head.
    With `best_class_only`, `infer` returns a score of 0 for all but the best class of each anchor.
    """
    manifest, golden, tolerances = bundle.manifest, GoldenSet.load(bundle), TOLERANCES[precision]
    remedy = _REMEDIES[precision]
    if mismatch := golden.describe_manifest_mismatch():
        return make_failed_result(precision, backend, f"{mismatch}. {_REEXPORT}")
    if not len(golden):  # there is no reference, but the network must at least run
        padding = np.full((*manifest.input.size_hw, 3), manifest.input.pad_value, np.uint8)
        if invalid := describe_invalid_outputs(*infer(padding)):
            return make_failed_result(precision, backend, f"the network gave {invalid}. {remedy}")
        return GateResult(precision, backend, "unverified", faults=[], classes=[], changes=[], ms=0.0)

    selector = Selector.from_thresholds(manifest.thresholds)
    min_scores = np.minimum(selector.conf, CANDIDATE_SCORE)
    changes: list[Change] = []
    detection_counts: Counter[int] = Counter()
    samples, probe_errors, durations, anomaly_outputs = [], [], [], []
    for index in range(len(golden)):
        image, (boxes, scores) = golden.read_image(index), golden.get_outputs(index)
        if best_class_only:
            scores = scores * (scores.argmax(axis=1)[:, None] == np.arange(scores.shape[1]))
        reference, start_time = (boxes, scores), time.perf_counter()
        actual = infer(image)
        durations.append(time.perf_counter() - start_time)
        if invalid := _describe_shape_mismatch(reference, actual) or describe_invalid_outputs(*actual):
            return make_failed_result(precision, backend, f"the network gave {invalid}. {remedy}")
        if manifest.anomaly and get_anomaly_output:
            if invalid := describe_invalid_output(golden.anomaly_outputs.shape[1], get_anomaly_output()):
                return make_failed_result(precision, backend, f"the network gave {invalid}. {remedy}")
            anomaly_outputs.append(np.array(get_anomaly_output()))
        detection_counts.update(selector.select_with_anchors(*reference)[1].class_ids.tolist())
        changes += find_changes(index, reference, actual, selector, tolerances.margin)
        samples.append(AnchorSamples.from_outputs(index, reference, actual, min_scores))
        probe_errors.append(compute_probe_errors(reference, actual, image.shape[:2]))

    all_samples = AnchorSamples(*map(np.concatenate, zip(*samples)))
    classes, checks = _check_classes(manifest.classes, all_samples, detection_counts, changes, tolerances)
    checks += check_probes(probe_errors, tolerances)
    if manifest.anomaly and anomaly_outputs:
        checks += check_anomaly_outputs(
            manifest.anomaly, precision, golden.anomaly_outputs, anomaly_outputs, tolerances
        )
    failures = [f"{check.description}. {remedy}" for check in checks if check.tolerance_used > 1]
    has_defects = not set(detection_counts) <= set(manifest.thresholds.benign)
    if manifest.verified and not has_defects:
        failures.append(
            "PyTorch detects no defect on the golden images at these thresholds, so there is nothing to compare. "
            "Lower the thresholds, or export again with images of defects that the model detects."
        )
    status: GateStatus = "fail" if failures else "pass" if has_defects else "unverified"
    tolerance_used = {check.metric: round(check.tolerance_used, 3) for check in sorted(checks)}  # keeps each maximum
    median_ms = float(np.median(durations)) * 1000
    return GateResult(precision, backend, status, failures, classes, changes, median_ms, tolerance_used)


def _describe_shape_mismatch(reference: RawOutputs, actual: RawOutputs) -> str | None:
    actual_shapes, expected_shapes = ([output.shape for output in outputs] for outputs in (actual, reference))
    if actual_shapes == expected_shapes:
        return None
    return f"outputs of shapes {actual_shapes}, where PyTorch's have {expected_shapes}"


def _check_classes(
    names: list[str],
    samples: AnchorSamples,
    detection_counts: Counter[int],
    changes: list[Change],
    tolerances: Tolerances,
) -> tuple[list[ClassParity], list[Check]]:
    """The metrics of each class, and the checks of each class and of all together."""
    classes, checks_by_scope = [], []
    for class_id, name in enumerate(names):
        class_samples = AnchorSamples(*(column[samples.class_ids == class_id] for column in samples))
        kinds = Counter(change.kind for change in changes if change.class_id == class_id and not change.excused)
        classes.append(compute_class_parity(class_samples, detection_counts[class_id], kinds))
        checks_by_scope.append((name, check_anchors(classes[-1], class_samples, tolerances)))
    overall = compute_class_parity(samples, 0, Counter())
    checks_by_scope.append(("all classes", check_anchors(overall, samples, tolerances, _MAX_OVERALL_SHIFT_SCALE)))
    return classes, [
        check._replace(description=f"{scope}: {check.description}")
        for scope, checks in checks_by_scope
        for check in checks
    ]
