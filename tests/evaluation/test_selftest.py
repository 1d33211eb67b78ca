import json

from flawline.runtime.benchmark.engine_profile import LayerCounts, count_layers

# FP32 crashes as a driver fault would, FP16 does not build, and INT8 works.
FAULTS = """
machine.faults.corrupt_outputs["fp32"] = lambda **outputs: os.kill(os.getpid(), 9)
machine.faults.unbuildable.add("fp16")
"""


def test_selftest_reports_every_step_despite_crash(fake_gpu_in_children, cli, demo, demo_bundle, tmp_path):
    fake_gpu_in_children(setup_code=FAULTS)
    result = cli("selftest", demo_bundle, "--data", demo, "--out", tmp_path / "report", "--frames", 3)
    assert result.exit_code == 1 and result.stdout == (tmp_path / "report/selftest.txt").read_text()
    report = json.loads((tmp_path / "report/selftest.json").read_text())
    fp32, fp16, int8 = report["models"]
    assert not report["passed"] and "was killed" in fp32["errors"]["build"] and "was killed" in result.stdout
    assert fp16["gate"]["status"] == "fail" and "any implementation" in result.stdout
    assert (int8["gate"]["status"], int8["errors"]) == ("pass", {})
    assert int8["profile"]["counts"]["int8_convolutions"] > 10 and int8["profile"]["engine_ms"] > 0
    assert int8["accuracy"]["images"] == 48 and int8["accuracy"]["map50"] > 0.5
    assert int8["frames"][0]["frame_hw"] == [96, 96] and int8["frames"][0]["timing"]["network"]["p50"] > 0
    assert int8["frames"][0]["timing"]["pinned_frame"]["p50"] > 0
    assert [tuning["frame"] for tuning in report["preprocessing"]] == ["96x96 BGR", "96x96 RGB", "96x96 gray"]


def test_selftest_rejects_bad_input_before_building(fake_gpu, cli, demo_bundle, tmp_path):
    fake_gpu()
    for options in (["--data", tmp_path / "missing"], ["--onnx", tmp_path / "missing"], ["--size", "wide"]):
        assert cli("selftest", demo_bundle, "--out", tmp_path / "report", *options).exit_code == 2
    assert not (tmp_path / "report").exists()


def test_layer_counts_use_types_and_formats_but_not_names():
    layers = [
        {"LayerType": layer_type, "Inputs": [{"Name": "int8/conv", "Format/Datatype": input_format}]}
        for layer_type, input_format in [
            ("Reformat", "Row major linear FP32"),
            ("CaskConvolution", "Thirty-two wide channel vectorized row major Int8 format"),
            ("CaskConvolution", "Channel major FP16 format where channel % 8 == 0"),
            ("PointWiseV2", "Row major Int8 format"),
        ]
    ]
    assert count_layers(json.dumps({"Layers": layers})) == LayerCounts(4, 1, 2, 1)
