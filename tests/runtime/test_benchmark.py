import json

import numpy as np
import pytest

from flawline import Detector
from flawline.bundle.bundle import Bundle
from flawline.core.image_io import encode_image
from flawline.runtime.benchmark.frames import generate_golden_frames

FAST_OPTIONS = ["--backend", "onnxruntime", "--precision", "fp32", "--frames", 5]


def test_bench_reports_timings_and_max_ms_decides_exit_code(cli, demo_bundle):
    result = cli("bench", demo_bundle, *FAST_OPTIONS, "--size", "160x120", "--no-tile", "--max-ms", 1e6, "--json")
    report = json.loads(result.stdout)
    assert (result.exit_code, report["passed"], report["frame_hw"]) == (0, True, [120, 160])
    assert any("ONNX Runtime" in component["detail"] for component in report["machine"])
    [backend_result] = report["routes"]
    timing = backend_result["timing"]
    assert backend_result["default"] and min(timing[key] for key in ("stream_fps", "startup_ms", "memory_mb")) > 0
    for stage in ("prepare", "network", "select"):
        assert 0 < timing[stage]["p50"] <= timing[stage]["p99"] < timing["frame"]["p99"]

    result = cli("bench", demo_bundle, *FAST_OPTIONS, "--max-ms", 1e-6)
    assert result.exit_code == 1 and "over the 1e-06 allowed" in result.stdout


def test_uninspectable_frames_give_no_timing(cli, demo_bundle, tmp_path):
    (tmp_path / "black.bmp").write_bytes(encode_image(np.zeros((96, 96), np.uint8), ".bmp"))
    result = cli("bench", demo_bundle, *FAST_OPTIONS, "--source", tmp_path)
    assert result.exit_code == 1 and "dark" in result.stdout


@pytest.mark.parametrize(
    ("size", "expected_message"), [("2000x2000", "--tile"), ("wide", "--size"), ("30000", "megapixels")]
)
def test_invalid_size_is_refused(cli, demo_bundle, size, expected_message):
    result = cli("bench", demo_bundle, *FAST_OPTIONS, "--size", size)
    assert result.exit_code == 2 and expected_message in result.stderr


@pytest.mark.parametrize("tile", [True, False])
def test_generated_frames_keep_golden_defects(demo_bundle, tile):
    bundle = Bundle.open(demo_bundle)
    frames = list(generate_golden_frames(bundle, bundle.manifest.input.with_tile(tile), (300, 400)))
    with Detector(demo_bundle, backend="onnxruntime", tile=tile) as detector:
        assert [result.verdict for result in detector(frames[:4])].count("fail") >= 2
    assert {frame.shape for frame in frames} == {(300, 400, 3)}
