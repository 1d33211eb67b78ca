"""A trained bundle on TensorRT, through the gate, the cache and the Detector."""

import json
from concurrent.futures import ThreadPoolExecutor

import msgspec
import numpy as np
import pytest

from flawline import Detector
from flawline.core.errors import FlawlineError, GateError, InspectionError
from flawline.core.image_io import list_images
from flawline.runtime.build import build_engines
from flawline.runtime.engine_cache import get_cache_root
from tests.fakes.tiny_bundle import open_writer

CORRUPTIONS = {
    "zero": lambda boxes, scores, **_: scores.fill(0),
    "nan": lambda boxes, scores, **_: scores.fill(np.nan),
    "negative": lambda boxes, scores, **_: np.subtract(scores, 1, out=scores),
}


def list_plans():
    return sorted(get_cache_root().rglob("*.plan"))


def run_build(cli, *arguments):
    result = cli("build", *arguments, "--json")
    return result.exit_code, {gate["precision"]: gate["status"] for gate in json.loads(result.stdout)["gate"]}


def test_every_precision_passes_and_detector_loads_it_from_cache(any_gpu, cli, demo, demo_bundle, monkeypatch):
    assert run_build(cli, demo_bundle) == (0, {"fp32": "pass", "fp16": "pass", "int8": "pass"})
    assert [plan.read_bytes()[1:4] for plan in list_plans()] == [b"trt"] * 3

    monkeypatch.setattr("flawline.runtime.backends.tensorrt.build_plan", lambda *_, **__: pytest.fail("built again"))
    with Detector(demo_bundle) as detector:
        assert (detector.backend, detector.precision) == ("tensorrt", "int8")
    images = list_images(demo / "images")[:8]
    with Detector(demo_bundle, precision="fp32") as detector, ThreadPoolExecutor(3) as pool:
        results = list(pool.map(detector, images))
    with Detector(demo_bundle, precision="fp32", backend="onnxruntime") as reference:
        for actual, expected in zip(results, reference(images)):
            np.testing.assert_allclose(actual.boxes, expected.boxes, atol=0.1)
            np.testing.assert_allclose(actual.scores, expected.scores, atol=1e-3)
    assert any(len(result) for result in results)


@pytest.mark.parametrize("fault", CORRUPTIONS)
def test_engine_with_invalid_scores_fails_and_is_not_cached(fake_gpu, cli, demo_bundle, fault):
    fake_gpu().faults.corrupt_outputs["fp16"] = CORRUPTIONS[fault]
    assert run_build(cli, demo_bundle, "--precision", "fp16") == (1, {"fp16": "fail"})
    assert not list_plans()
    with pytest.raises(GateError):
        Detector(demo_bundle, precision="fp16")


@pytest.mark.parametrize("fault", CORRUPTIONS)
def test_invalid_scores_at_run_time_raise(fake_gpu, demo, demo_bundle, fault):
    faults = fake_gpu().faults
    with Detector(demo_bundle, precision="fp32") as detector:
        faults.corrupt_outputs["fp32"] = CORRUPTIONS[fault]
        with pytest.raises(InspectionError):
            detector(list_images(demo)[0])


@pytest.mark.parametrize("fault", ["weak scores", "no build"])
def test_detector_warns_and_uses_fp16_when_int8_fails(fake_gpu, demo_bundle, caplog, fault):
    faults = fake_gpu().faults
    if fault == "no build":
        faults.unbuildable.add("int8")
    else:
        faults.corrupt_outputs["int8"] = lambda boxes, scores, **_: np.multiply(scores, 0.5, out=scores)
    with Detector(demo_bundle) as detector:
        assert (detector.backend, detector.precision) == ("tensorrt", "fp16")
    assert any("int8" in record.getMessage() for record in caplog.records if record.levelname == "WARNING")
    assert len(list_plans()) == 1


def test_failed_build_of_one_precision_keeps_others(fake_gpu, cli, demo_bundle):
    fake_gpu().faults.unbuildable.add("fp16")
    assert run_build(cli, demo_bundle) == (1, {"fp32": "pass", "fp16": "fail", "int8": "pass"})


def test_rejected_int8_is_built_only_by_name(fake_gpu, cli, bundle_copy):
    fake_gpu()
    bundle = open_writer(bundle_copy)
    bundle.update_manifest(int8=msgspec.structs.replace(bundle.manifest.int8, accepted=False))
    bundle.save_manifest()
    assert run_build(cli, bundle_copy) == (0, {"fp32": "pass", "fp16": "pass"})
    assert run_build(cli, bundle_copy, "--precision", "int8") == (0, {"int8": "pass"})


def test_engine_of_another_device_is_rebuilt_with_warning(fake_gpu, demo_bundle, caplog):
    fake_gpu(8, version="8.6.2", name="T4", capability=(7, 5))
    Detector(demo_bundle, precision="fp32").close()
    builds = fake_gpu(8, name="Xavier", capability=(7, 2)).faults.builds
    Detector(demo_bundle, precision="fp32").close()
    assert len(builds) == 1 and len(list_plans()) == 2
    assert all(part in caplog.text for part in ("8.6.2", "7.5", "8.5.2", "7.2", "flawline build"))


def test_rebuild_replaces_engine_only_if_new_one_passes(fake_gpu, cli, demo_bundle):
    faults, arguments = fake_gpu().faults, (demo_bundle, "--precision", "fp32")
    for options, build_count in (((), 1), ((), 1), (("--rebuild",), 2)):
        assert run_build(cli, *arguments, *options) == (0, {"fp32": "pass"}) and len(faults.builds) == build_count
    faults.corrupt_outputs["fp32"] = CORRUPTIONS["zero"]
    assert run_build(cli, *arguments, "--rebuild") == (1, {"fp32": "fail"})
    faults.corrupt_outputs.clear()
    Detector(demo_bundle, precision="fp32", strict=True).close()


def test_build_engines_returns_result_and_raises_on_failed_gate(fake_gpu, demo_bundle):
    fake_gpu().faults.unbuildable.add("fp16")
    result = build_engines(str(demo_bundle), precision="fp32")
    assert repr(result).startswith("BuildResult(fp32='pass', environment='TensorRT 10")
    with pytest.raises(GateError, match="fp16") as raised:
        build_engines(demo_bundle, precision="fp16")
    assert "any implementation" in raised.value.result.gate[0].faults[0]
    with pytest.raises(FlawlineError, match="Did you mean 'fp16'"):
        build_engines(demo_bundle, precision="fp_16")


@pytest.mark.parametrize("state", ["unverified", "failed"])
def test_unverified_or_failed_bundle_is_refused_unless_forced(fake_gpu, cli, bundle_copy, state):
    fake_gpu()
    bundle = open_writer(bundle_copy)
    failure = msgspec.structs.replace(bundle.manifest.gate[0], precision="fp16", status="fail", faults=["differs"])
    bundle.update_manifest(**({"verified": False} if state == "unverified" else {"gate": [failure]}))
    bundle.save_manifest()
    assert run_build(cli, bundle_copy, "--precision", "fp32")[0] == 1
    for options in ({}, {"precision": "fp32"}, {"precision": "fp32", "strict": True}):
        with pytest.raises(GateError, match=state):
            Detector(bundle_copy, **options)
    Detector(bundle_copy, precision="fp32", force=True).close()
