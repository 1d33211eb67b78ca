"""How much of each gate tolerance correct bundles use, and how far injected faults exceed the tolerances.

    python -m benchmarks.gate_tolerances BUNDLE [BUNDLE ...]

Each precision of each bundle is gated on each --backend. The exit code is 1 if a correct bundle fails.
"""

from __future__ import annotations

import shutil
import sys
import tempfile
from collections import defaultdict
from pathlib import Path

import click

from benchmarks.tables import print_markdown
from flawline.bundle.bundle import Bundle
from flawline.bundle.gate_schema import GateResult
from flawline.bundle.names import PRECISIONS
from flawline.cli.output import PATH
from flawline.parity.gate import run_gate
from flawline.runtime.backend_selection import find_backend
from flawline.runtime.backends.onnxruntime import SimulatedInt8Backend
from flawline.runtime.verification import verify_backend
from tests.parity import fault_injection as faults


def gate_bundle(bundle: Bundle, backend_names: tuple[str, ...]) -> list[GateResult]:
    with SimulatedInt8Backend(bundle) as backend:
        results = [run_gate(bundle, backend.infer, "int8", backend.name)]
    for name in backend_names:
        results += [verify_backend(bundle, find_backend(name), precision) for precision in bundle.manifest.precisions]
    return results


def gate_injected_faults(directory: Path, backend_name: str) -> dict[str, GateResult]:
    """INT8 only: it has the widest tolerances."""
    class_count = len(Bundle.open(directory).manifest.classes)
    injected = {
        "2 px shift": faults.shift_boxes(2),
        "wrong stride at 16": faults.double_stride(16),
        "classes reordered": faults.reorder_classes([*range(1, class_count), 0]),
        "shuffled backbone layer": faults.shuffle_weights("backbone.p3.down"),
        "shuffled box layer at stride 16": faults.shuffle_weights("head.p4.box.0"),
        "activation scales x 20": faults.multiply_activation_scales(20),
        "activation scales / 20": faults.multiply_activation_scales(1 / 20),
    }
    results = {}
    for name, fault in injected.items():
        with tempfile.TemporaryDirectory() as scratch:
            copy = Path(shutil.copytree(directory, Path(scratch, "bundle")))
            faults.inject_fault(copy, "int8", fault)
            bundle = Bundle.open(copy)
            with find_backend(backend_name)(bundle, "int8") as backend:
                results[name] = run_gate(bundle, backend.infer, "int8", backend_name)
    return results


@click.command(help=__doc__)
@click.argument("directories", metavar="BUNDLE...", nargs=-1, required=True, type=PATH)
@click.option("--backend", "backend_names", multiple=True, default=("openvino",), show_default=True)
@click.option("--faults/--no-faults", "with_faults", default=True, help="Whether to inject faults too.")
def main(directories: tuple[Path, ...], backend_names: tuple[str, ...], with_faults: bool) -> None:
    max_used: dict[str, dict[str, float]] = defaultdict(lambda: dict.fromkeys(PRECISIONS, 0.0))
    fault_results: dict[str, list[GateResult]] = defaultdict(list)
    false_alarm_count = 0
    for directory in directories:
        for result in gate_bundle(Bundle.open(directory), backend_names):
            click.echo(f"{directory.name} {result.precision} {result.backend}: {result.tolerance_used}", err=True)
            false_alarm_count += result.status != "pass"
            for metric, used in result.tolerance_used.items():
                max_used[metric][result.precision] = max(max_used[metric][result.precision], used)
        for name, result in gate_injected_faults(directory, backend_names[0]).items() if with_faults else ():
            click.echo(f"{directory.name} {name}: {result.tolerance_used}", err=True)
            fault_results[name].append(result)

    click.echo(f"{len(directories)} bundles, {false_alarm_count} false alarms\n")
    rows = [[metric, *(f"{used:.0%}" for used in by_precision.values())] for metric, by_precision in max_used.items()]
    print_markdown(["largest fraction of the tolerance used", *PRECISIONS], rows)
    rows = [
        [name, f"{sum(result.status == 'fail' for result in results)} of {len(results)}"]
        for name, results in fault_results.items()
    ]
    click.echo()
    print_markdown(["injected fault", "bundles that fail"], rows)
    sys.exit(1 if false_alarm_count else 0)


if __name__ == "__main__":
    main()
