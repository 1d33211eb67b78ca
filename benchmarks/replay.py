"""The host's time per frame on the TensorRT path, beside Ultralytics' pre- and post-processing. It needs no GPU.

    python -m benchmarks.replay BUNDLE WEIGHTS

The real Detector and TensorRT backend run on the fake GPU of `tests/fakes`. After one frame has been computed, every
CUDA call returns at once and a graph launch replays the recorded outputs, so what remains is the host's own work. The
driver's time for its six calls is not included. WEIGHTS is the Ultralytics checkpoint that BUNDLE was exported from;
its network's output is replayed too.
"""

from __future__ import annotations

import json
import os
import statistics
import sys
import tempfile
import time
from pathlib import Path
from unittest import mock

import click
import numpy as np

from benchmarks.peer import Peer, peer_option
from benchmarks.tables import print_markdown
from flawline import Detector
from flawline.bundle.bundle import Bundle
from flawline.cli.output import PATH
from flawline.core.cpu_info import get_cpu_name
from flawline.runtime.benchmark.frames import generate_golden_frames
from flawline.runtime.tensorrt import frame_pipeline_cache
from tests.fakes import FakeMachine

SIZES_HW = {"640 x 640": (640, 640), "1080p": (1080, 1920), "5 MP": (2048, 2448)}
_RUN_COUNT = 200
_ROTATION_BYTES = 128 << 20  # of distinct frame buffers, so that a frame is not already in the CPU's cache
_MAX_OUTPUT_BYTES = 64 << 10
_PEER_SCRIPT = """
import json, statistics, sys
import numpy as np
from ultralytics import YOLO
network, conf, medians = YOLO(sys.argv[1]), float(sys.argv[3]), []
predict = lambda frame: network.predict(frame.copy(), conf=conf, rect=False, verbose=False)[0]
predict(np.load(sys.argv[4]))
run_network = network.predictor.inference
for frame in map(np.load, sys.argv[4:]):
    outputs = []
    def replay_outputs(*arguments, **keywords):
        if not outputs:
            output = run_network(*arguments, **keywords)
            outputs.append(output[0] if isinstance(output, (list, tuple)) else output)
        return outputs[0].clone()
    network.predictor.inference = replay_outputs
    speeds = [predict(frame).speed for _ in range(100)]
    medians.append(statistics.median(speed["preprocess"] + speed["postprocess"] for speed in speeds))
json.dump(medians, open(sys.argv[2], "w"))
"""


def measure_host_ms(machine: FakeMachine, detector: Detector, frame: np.ndarray, is_pinned: bool) -> float:
    channels, frame_size = 1 if frame.ndim == 2 else 3, (frame.shape[1], frame.shape[0])
    frames = [
        detector.allocate_frame(frame_size, channels) if is_pinned else np.empty_like(frame)
        for _ in range(min(16, _ROTATION_BYTES // frame.nbytes))
    ]
    for buffer in frames:
        buffer[...] = frame
    expected = detector(frames[0])
    blocks = [block for kind, block in machine.gpu.live.values() if kind == "pinned" and block.size < _MAX_OUTPUT_BYTES]
    sentinels = [(block.data, block[:4].tobytes()) for block in blocks]  # the rest of each output is still in place
    success = (machine.cuda.cudaError_t.cudaSuccess,)

    def replay_outputs(*_: object) -> tuple[object, ...]:
        for memory, content in sentinels:
            memory[:4] = content
        return success

    calls = dict.fromkeys(("cudaSetDevice", "cudaMemcpyAsync", "cudaStreamSynchronize"), lambda *_: success)
    durations = []
    with mock.patch.multiple(
        machine.cuda, cudaGraphLaunch=replay_outputs, cudaGetDevice=lambda: (*success, 0), **calls
    ):
        for index in range(_RUN_COUNT):
            start_time = time.perf_counter()
            result = detector(frames[index % len(frames)])
            durations.append(time.perf_counter() - start_time)
    if not (len(expected) and np.array_equal(result.boxes, expected.boxes)):
        raise click.ClickException("The replayed frame does not give the recorded detections, or has none.")
    return 1000 * statistics.median(durations)


@click.command(help=__doc__)
@click.argument("bundle_directory", metavar="BUNDLE", type=PATH)
@click.argument("weights", type=PATH)
@peer_option
def main(bundle_directory: Path, weights: Path, peer: str | None) -> None:
    bundle, machine = Bundle.open(bundle_directory), FakeMachine()
    spec = bundle.manifest.input.with_tile(False)
    frames = [next(generate_golden_frames(bundle, spec, size_hw)) for size_hw in SIZES_HW.values()]
    sys.modules.update(machine.modules)
    # The fake's timings mean nothing, so these select an upload from page-locked memory.
    tuning = mock.patch.multiple(frame_pipeline_cache.PipelineTuning, is_host_faster=False, uses_mapped_memory=False)
    no_timing = mock.patch.object(frame_pipeline_cache, "measure_duration_ms", lambda function: 0.0)
    with tempfile.TemporaryDirectory() as directory, tuning, no_timing:
        os.environ["XDG_CACHE_HOME"] = directory
        paths = [Path(directory, f"{index}.npy") for index in range(len(frames))]
        for path, frame in zip(paths, frames):
            np.save(path, frame)
        peer_path, conf = Path(directory, "peer.json"), min(bundle.manifest.thresholds.conf)
        Peer(peer, Path(directory)).run(_PEER_SCRIPT, weights, peer_path, conf, *paths)
        rows = []
        with Detector(bundle_directory, backend="tensorrt", precision="fp32", tile=False) as detector:
            for name, color_frame, peer_ms in zip(SIZES_HW, frames, json.loads(peer_path.read_text())):
                for kind, frame in (("BGR", color_frame), ("gray", color_frame[..., 1])):
                    pinned_ms, copied_ms = (
                        measure_host_ms(machine, detector, frame, is_pinned) for is_pinned in (True, False)
                    )
                    cells = (f"{host_ms:.3f} ({peer_ms / host_ms:.1f}x)" for host_ms in (copied_ms, pinned_ms))
                    rows.append([f"{name} {kind}", f"{peer_ms:.2f}", *cells])
    click.echo(f"{get_cpu_name()}; median ms. Ultralytics is given BGR frames in both rows of a size.\n")
    print_markdown(["frame", "Ultralytics", "flawline, any array", "flawline, page-locked buffer"], rows)


if __name__ == "__main__":
    main()
