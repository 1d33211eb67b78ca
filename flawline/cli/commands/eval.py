"""`flawline eval`: accuracy, escapes and false rejects."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING, Any, Sequence

import click

from flawline.cli.bundle_output import call_gated, exit_on_failure
from flawline.cli.options import backend_option, force_option, precision_option, unlabelled_option
from flawline.cli.output import PATH, is_json_requested, json_option, print_json, print_table
from flawline.data.part_groups import DEFAULT_GROUP

if TYPE_CHECKING:
    from flawline.evaluation.pipeline import EvaluationResult
    from flawline.evaluation.regression import Regression

_MAX_LISTED_FILES = 5
_MAX_CONFUSION_CLASSES = 20


@click.command("eval")
@click.argument("bundle", type=PATH)
@click.argument("data", type=PATH)
@click.option("--good", type=PATH, metavar="DIR", help="Images of good parts. Default: the dataset's good/ directory.")
@click.option("--split", type=click.Choice(["val", "test", "train", "all"]), default="val", show_default=True)
@click.option(
    "--group",
    is_flag=False,
    flag_value=DEFAULT_GROUP,
    metavar="[REGEX]",
    help="Images in whose names REGEX matches the same text are one part. Alone: the name up to its last _ or -.",
)
@click.option("--skip-seen", is_flag=True, help="Exclude the parts that trained or calibrated the model.")
@click.option(
    "--max-escape", metavar="1%", help="Select and save thresholds that bound the escapes of parts with one defect."
)
@click.option(
    "--max-false-reject", metavar="10%", help="Exit 1 and save nothing above this rate. With --max-escape: 10%."
)
@click.option("--rules", type=PATH, metavar="FILE", help="Save the acceptance rules in this YAML file.")
@click.option("--no-defect", multiple=True, metavar="CLASS", help="Save this class as no defect. Repeat for several.")
@click.option("--against", type=PATH, metavar="OLD", help="Compare escapes and false rejects with the bundle OLD.")
@click.option("--fail-on-regression", is_flag=True, help="Exit 1 if this bundle makes more of any error than OLD.")
@click.option("--report", type=PATH, metavar="FILE", help="Write an HTML report of this run, with crops of mistakes.")
@click.option("--conf", metavar="SCORE", help="Try this threshold for every class, without saving it.")
@unlabelled_option
@precision_option
@backend_option
@force_option
@json_option
def command(bundle: Path, data: Path, **options: Any) -> None:
    """Measure accuracy, escapes and false rejects, and set thresholds and rules.

    Only --max-escape, --rules and --no-defect change the bundle.
    """
    from msgspec.structs import asdict

    from flawline.evaluation.pipeline import evaluate_bundle

    result, failure = call_gated(lambda: evaluate_bundle(bundle, data, **options))
    if is_json_requested():
        print_json({**asdict(result), "refusal": str(failure) if failure else None})
    else:
        _print_accuracy(result)
        _print_rates(result)
        if result.against:
            _print_regression(result.against)
        click.echo(f"\n{result.headline}")
        if result.claim or not failure:
            click.echo(result.statement)
        if result.saved:
            click.echo(f"Saved the thresholds and rules in {bundle}, and updated its report.")
    exit_on_failure(failure, print_error=True)


def _print_accuracy(result: EvaluationResult) -> None:
    from flawline.quality.formatting import format_points

    click.echo(
        f"{result.precision} on {result.backend}, {result.images} images of {result.data}: "
        f"mAP50 {format_points(result.map50)}, mAP50-95 {format_points(result.map50_95)}, "
        f"defect recall {format_points(result.recall)}\n"
    )
    print_table(
        ["class", "boxes", "precision", "recall", "AP50", "AP50-95", "small", "medium", "large"],
        [
            [
                row.name,
                row.boxes,
                *map(format_points, [row.precision, row.recall, row.ap50, row.ap50_95, *row.ap_by_size.values()]),
            ]
            for row in result.classes
        ],
    )
    names = [row.name for row in result.classes]
    if len(names) <= _MAX_CONFUSION_CLASSES:
        click.echo()
        print_table(
            ["labelled \\ detected", *names, "(missed)"],
            [[name, *(count or "." for count in row)] for name, row in zip([*names, "(nothing)"], result.confusion)],
        )


def _print_rates(result: EvaluationResult) -> None:
    from flawline.core.acceptance_rules import describe_rule
    from flawline.quality.formatting import describe_rate, format_bound, format_count

    thresholds = result.thresholds
    click.echo()
    print_table(
        ["class", "threshold", "fails a part", "single-defect escapes", "95% bound", "false rejects"],
        [
            [
                row.name,
                f"{thresholds.conf[class_id]:g}",
                "never (no defect)" if class_id in thresholds.benign else describe_rule(class_id, thresholds.rules),
                format_count(row.single_defect_escape),
                format_bound(row.single_defect_escape),
                row.false_rejects if result.false_reject.parts else "-",
            ]
            for class_id, row in enumerate(result.classes)
        ],
    )
    click.echo()
    if result.single_defect_escape and result.single_defect_escape.parts:
        click.echo(f"Single-defect escapes: {describe_rate(result.single_defect_escape, 'defective')}")
    click.echo(f"Escapes: {describe_rate(result.escape, 'defective')}")
    _print_file_names(result.escaped)
    click.echo(f"False rejects: {describe_rate(result.false_reject, 'good')}")
    _print_file_names(result.rejected)
    if result.anomaly_rejects is not None:
        click.echo(
            f"Anomalies: in {result.anomaly_false_rejects} of {result.false_reject.parts} good parts, and in "
            f"{result.anomaly_rejects} of {result.escape.parts} defective ones. "
            "Good parts that set the threshold do not test it."
        )
    if result.refused_images:
        click.echo(f"Images refused before inference, as on the line: {result.refused_images}")
    if result.label_errors:
        click.echo(f"Possible label errors, most likely first: {len(result.label_errors)}")
        _print_file_names(list(dict.fromkeys(Path(mistake.source) for mistake in result.label_errors)))


def _print_file_names(paths: Sequence[Path]) -> None:
    from flawline.core.files import make_printable

    if paths:
        omitted = f" and {len(paths) - _MAX_LISTED_FILES} more (see --json)" if len(paths) > _MAX_LISTED_FILES else ""
        click.echo(f"  {', '.join(make_printable(path.name) for path in paths[:_MAX_LISTED_FILES])}{omitted}")


def _print_regression(regression: Regression) -> None:
    from flawline.quality.formatting import format_count

    click.echo()
    print_table(
        ["bundle", "single-defect escapes", "escapes", "false rejects", "missed defects"],
        [
            [
                name,
                *map(format_count, [rates.single_defect_escape, rates.escape, rates.false_reject]),
                rates.missed_defects,
            ]
            for name, rates in (("old", regression.old), ("new", regression.new))
        ],
    )
    click.echo(
        f"\nAgainst the old bundle: {len(regression.missed)} defects newly missed, {regression.gained} newly found."
    )
    if regression.missed:
        print_table(
            ["image", "class", "box", "the part now"],
            [
                [item.source, item.name, item.box, "PASSES" if item.part_passes else "fails"]
                for item in regression.missed
            ],
        )
