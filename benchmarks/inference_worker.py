"""A process that runs one tool from frame to boxes: `inference_worker.py flawline|ultralytics SETTINGS_AS_JSON`.

It runs in either tool's environment. Each line on stdin is a request, and gets one line of JSON back.
"""

from __future__ import annotations

import json
import os
import sys
import time
from pathlib import Path
from typing import Any, Callable

import cv2

DetectFunction = Callable[[Any], "tuple[Any, Any, Any, float]"]  # boxes, scores, class ids, seconds in the network


def load_flawline(model: str, conf: float, **settings: Any) -> DetectFunction:
    from flawline import Detector

    detector = Detector(model, conf=conf, tile=False, **settings)

    def detect_frame(frame: Any) -> tuple[Any, Any, Any, float]:
        result = detector(frame)
        return result.boxes, result.scores, result.class_ids, result.ms.network / 1000

    return detect_frame


def load_ultralytics(model: str, conf: float, **settings: Any) -> DetectFunction:
    import torch
    from ultralytics import YOLO

    network = YOLO(model, task="detect")

    def detect_frame(frame: Any) -> tuple[Any, Any, Any, float]:
        result = network.predict(frame, conf=conf, rect=False, verbose=False, **settings)[0]
        rows = result.boxes.data.cpu().numpy()
        if torch.get_num_threads() != os.cpu_count():  # by default it leaves one core idle
            torch.set_num_threads(os.cpu_count())
        return rows[:, :4], rows[:, 4], rows[:, 5], result.speed["inference"] / 1000

    return detect_frame


def main() -> None:
    reply_stream = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)  # redirects what libraries print to stderr
    detect_frame = {"flawline": load_flawline, "ultralytics": load_ultralytics}[sys.argv[1]](**json.loads(sys.argv[2]))
    for line in sys.stdin:
        request, frames = json.loads(line), []
        for path in request["paths"]:
            frame = cv2.imread(path)
            frame = cv2.resize(frame, request["size"]) if request["size"] else frame
            start_time = time.perf_counter()
            *detections, network_seconds = detect_frame(frame)
            frames.append(
                {
                    "seconds": time.perf_counter() - start_time,
                    "network_seconds": network_seconds,
                    "detections": [array.tolist() for array in detections],
                }
            )
        peak = next(row for row in Path("/proc/self/status").read_text().splitlines() if row.startswith("VmHWM"))
        print(json.dumps({"frames": frames, "peak_mb": int(peak.split()[1]) / 1024}), file=reply_stream)


if __name__ == "__main__":
    main()
