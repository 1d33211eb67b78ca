"""Times several tools from frame to boxes, each in its own process with every core.

They are interleaved, a few frames at a time, so that drift in the machine's speed affects them equally.
"""

from __future__ import annotations

import json
import subprocess
import time
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Sequence

import click
import numpy as np

from flawline.core.detections import Detections
from flawline.core.postprocess import DEFAULT_CONF, SCORING_CONF

_FRAMES_PER_TURN = 25


@dataclass(frozen=True)
class ToolConfig:
    python: str
    env: dict[str, str]
    tool: str
    settings: dict[str, Any]

    def start_process(self, conf: float) -> subprocess.Popen[str]:
        script, settings = Path(__file__).with_name("inference_worker.py"), json.dumps({**self.settings, "conf": conf})
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
        return subprocess.Popen([self.python, script, self.tool, settings], env=self.env, text=True, **pipes)


def request_detections(
    process: subprocess.Popen[str], paths: Sequence[Path], size: tuple[int, int] | None = None
) -> dict[str, Any]:
    print(json.dumps({"paths": list(map(str, paths)), "size": size}), file=process.stdin, flush=True)
    reply = process.stdout.readline()
    if not reply:
        raise click.ClickException(f"The worker exited; run it directly to see the error: {process.args}")
    return json.loads(reply)


def detect_images(tool_config: ToolConfig, paths: Sequence[Path]) -> list[Detections]:
    with tool_config.start_process(SCORING_CONF) as process:
        outputs = [frame["detections"] for frame in request_detections(process, paths)["frames"]]
    return [Detections(np.reshape(b, (-1, 4)), np.array(s), np.array(c, int)) for b, s, c in outputs]


def time_tool_configs(tool_configs: dict[str, ToolConfig], paths: Sequence[Path]) -> dict[str, dict[str, float]]:
    """Median milliseconds a frame. The first result is timed from the start of the process, with warm caches."""
    metrics: dict[str, dict[str, float]] = {name: {} for name in tool_configs}
    with ExitStack() as stack:
        processes = {}
        for name, tool_config in tool_configs.items():
            start = time.perf_counter()
            processes[name] = stack.enter_context(tool_config.start_process(DEFAULT_CONF))
            request_detections(processes[name], paths[:1])
            metrics[name]["first_s"] = time.perf_counter() - start
        for suffix, size, selected_paths in (
            ("", None, paths),
            ("_1080p", (1920, 1080), paths[: 2 * _FRAMES_PER_TURN]),
        ):
            frames: dict[str, list[dict[str, float]]] = {name: [] for name in tool_configs}
            for start in range(0, len(selected_paths), _FRAMES_PER_TURN):
                for name, process in processes.items():
                    time.sleep(0.25)  # lets the previous process's threads stop spinning
                    reply = request_detections(process, selected_paths[start : start + _FRAMES_PER_TURN], size)
                    frames[name] += reply["frames"]
                    metrics[name]["peak_mb" + suffix] = reply["peak_mb"]
            for name, timings in frames.items():
                metrics[name]["ms" + suffix] = 1000 * np.median([x["seconds"] for x in timings])
                metrics[name]["outside" + suffix] = 1000 * np.median(
                    [x["seconds"] - x["network_seconds"] for x in timings]
                )
    return metrics
