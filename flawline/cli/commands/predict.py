"""`flawline predict`: verdicts for images, videos and cameras."""

from __future__ import annotations

import logging
import signal
from collections import Counter
from contextlib import ExitStack, closing
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from flawline.cli.native_stdout import redirect_native_stdout
from flawline.cli.options import FractionType, NumberType, backend_option, force_option, precision_option, tile_option
from flawline.cli.output import PATH, is_json_requested, json_option, print_json
from flawline.core.errors import FlawlineError
from flawline.core.signals import defer_signals

if TYPE_CHECKING:
    from flawline.runtime.result import StreamResult

logger = logging.getLogger(__name__)

_DEFAULT_FRAME_OUTPUTS = {"files": "images", "video": "video", "burst": "video", "camera": "archive"}


def _parse_integers(ctx: click.Context, param: click.Parameter, text: str | None) -> list[int] | None:
    return None if text is None else [click.INT(part, param, ctx) for part in text.split(",")]


@click.command("predict")
@click.argument("bundle", type=PATH)
@click.argument("source")
@click.option("--out", "output_directory", type=PATH, help="A directory for logs and images.")
@click.option("--save", metavar="LIST", help="Of jsonl,csv,images,video,archive,passed,labels. Default: by source.")
@click.option("--archive-mb", type=NumberType(0), default=1000, show_default=True, help="Size cap of the archive.")
@click.option("--conf", type=FractionType(), help="One threshold for every class, instead of the bundle's.")
@tile_option
@click.option("--stretch/--no-stretch", default=None, help="Resize frames of the same view to the data's aspect ratio.")
@click.option("--frame-size", metavar="WxH", help="The size that a camera must deliver. Default: the data's.")
@click.option("--roi", metavar="LEFT,TOP,RIGHT,BOTTOM", callback=_parse_integers, help="Inspect only this region.")
@click.option("--require", multiple=True, metavar="CLASS", help="A part fails without this class. Repeatable.")
@click.option("--deadline-ms", type=float, help="A verdict that takes longer is an error.")
@click.option("--reconnect-s", type=float, default=10, show_default=True, help="How long a lost camera is retried.")
@click.option("--allow-repeats", is_flag=True, help="Do not treat equal frames as a frozen camera.")
@click.option("--drift/--no-drift", default=True, help="Whether to compare the frames' statistics with the data's.")
@precision_option
@backend_option
@click.option("--strict", is_flag=True, help="Never build an engine, and never fall back.")
@force_option
@json_option
def command(
    bundle: Path,
    source: str,
    output_directory: Path | None,
    save: str | None,
    archive_mb: float,
    deadline_ms: float | None,
    reconnect_s: float,
    allow_repeats: bool,
    drift: bool,
    **settings: Any,
) -> None:
    """Inspect an image, a directory, a video or a camera.

    A camera is its number, /dev/video0, csi://0, an rtsp:// address or a GStreamer pipeline.
    """
    from flawline.runtime.detector import Detector
    from flawline.runtime.outputs.recorder import Recorder
    from flawline.runtime.sources import resolve_source

    frame_source = resolve_source(source)
    is_camera, image_directory = frame_source.kind == "camera", None
    if save and not output_directory:
        raise click.UsageError("--save needs a directory. Add --out DIR.")
    if frame_source.kind != "files":
        redirect_native_stdout()
    elif output_directory:
        if Path(source).resolve() in (output_directory.resolve(), *output_directory.resolve().parents):
            cause = f"is inside {source}, so the saved images would be inspected too"
            raise FlawlineError(cause, "Choose another --out.", output_directory)
        image_directory = Path(source) if Path(source).is_dir() else Path(source).parent
    outputs = save.replace(",", " ").split() if save else ["jsonl", "csv", _DEFAULT_FRAME_OUTPUTS[frame_source.kind]]
    options = {"deadline_ms": deadline_ms, "reconnect_s": reconnect_s, "allow_repeats": allow_repeats, "drift": drift}
    print_record = print_json if is_json_requested() else _print_record
    verdict_counts: Counter[str] = Counter()
    drift_log = _DriftLog()
    with Detector(bundle, **settings) as detector, ExitStack() as exit_stack:
        stop = exit_stack.enter_context(defer_signals(signal.SIGTERM, signal.SIGINT))
        recorder = None
        if output_directory:  # closed while the signals are still deferred
            bit_depth = detector.input.bit_depth
            recorder = Recorder(
                output_directory, outputs, archive_mb, bit_depth, is_camera, image_directory=image_directory
            )
            options.update(exit_stack.enter_context(recorder).options)
        for result in exit_stack.enter_context(closing(detector.stream(frame_source, stop=stop, **options))):
            verdict_counts[result.verdict] += 1
            if recorder:
                recorder.write(result, on_record=print_record)  # prints first, since a reject gate may be waiting
            else:
                print_record(result.as_dict())
            drift_log.add_result(result)
    counts = (verdict_counts[verdict] for verdict in ("pass", "fail", "error"))
    logger.info("%d passed, %d failed, %d could not be inspected.", *counts)
    if is_unfinished := stop.is_set() and not is_camera:
        logger.warning("Stopped before the end of %s, so the rest has no verdict.", frame_source.name)
    if drift_log.frame_count:
        logger.error("The drift alarm was active for %d frames, so their verdicts are in doubt.", drift_log.frame_count)
    has_unsaved_output = recorder is not None and not recorder.complete
    has_problem = verdict_counts["error"] or has_unsaved_output or is_unfinished or drift_log.frame_count
    click.get_current_context().exit(1 if has_problem else 0)


class _DriftLog:
    """Logs when the drift alarm starts and clears, and counts the frames in between."""

    def __init__(self) -> None:
        self.frame_count, self._is_active = 0, False

    def add_result(self, result: StreamResult) -> None:
        from flawline.runtime.outputs.logs import escape_control_characters

        if result.drift_alarm and not self._is_active:
            logger.error("ALARM: drift at %s: %s.", escape_control_characters(result.source), result.drift_alarm)
        elif self._is_active and not result.drift_alarm:
            logger.info("The drift alarm has cleared at %s.", escape_control_characters(result.source))
        self._is_active = bool(result.drift_alarm)
        self.frame_count += self._is_active


def _print_record(record: dict[str, Any]) -> None:
    from flawline.runtime.outputs.logs import escape_control_characters

    detections = ", ".join(f"{detection['class']} {detection['score']:.2f}" for detection in record["detections"])
    reasons = f"({'; '.join(record['reasons'])})" if "reasons" in record else ""
    detail = record.get("error") or f"{detections} {reasons}".strip()
    click.echo(escape_control_characters(f"{record['verdict']:5}  {record['source']}  {detail}"))
