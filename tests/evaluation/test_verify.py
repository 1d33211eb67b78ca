import pytest

from flawline.bundle.gate_schema import GateResult
from flawline.core.errors import FlawlineError, GateError
from flawline.evaluation.verify import verify_bundle
from tests.fakes.tiny_bundle import open_writer


def test_verify_bundle_returns_parity_and_recall(demo_bundle, demo):
    result = verify_bundle(str(demo_bundle), precision="FP32", data=str(demo), min_recall="80%")
    assert (result.passed, result.parity, result.accuracy) == (True, "pass", "pass") and len(repr(result)) < 100
    assert result.recall[0].recall > 0.9


def test_verify_bundle_raises_with_result_below_min_recall(bundle_copy, demo):
    writer = open_writer(bundle_copy)
    writer.manifest.thresholds.conf[0] = 0.999
    writer.save_manifest()
    with pytest.raises(GateError, match="recall of scratch") as error:
        verify_bundle(bundle_copy, precision="fp32", data=demo, min_recall=0.5)
    assert (error.value.result.parity, error.value.result.accuracy) == ("pass", "fail")


def test_verify_bundle_skips_int8_that_backend_does_not_use(bundle_copy):
    writer = open_writer(bundle_copy)
    writer.update_manifest(gate=[GateResult("int8", "onnxruntime", "fail", ["overflow"], [], [], 0.0)])
    writer.save_manifest()
    assert [result.precision for result in verify_bundle(bundle_copy, backend="onnxruntime").gate] == ["fp32", "fp16"]


@pytest.mark.parametrize("keyword", [{"precision": "int4"}, {"min_recall": 90}, {"min_recall": 0.9}])
def test_verify_bundle_validates_keywords(keyword):
    with pytest.raises(FlawlineError, match=r"precision cannot|min.recall"):
        verify_bundle("bundle", **keyword)


@pytest.mark.parametrize(
    ("changes", "expected_parity"),
    [
        ({"gate": [GateResult("fp16", "tensorrt", "fail", ["overflow"], [], [], 0.0)]}, "fail"),
        ({"verified": False}, "unverified"),
    ],
)
def test_verify_bundle_fails_bundle_that_detector_refuses(bundle_copy, changes, expected_parity):
    writer = open_writer(bundle_copy)
    writer.update_manifest(**changes)
    writer.save_manifest()
    with pytest.raises(GateError, match="Export it") as error:
        verify_bundle(bundle_copy, precision="fp32")
    assert (error.value.result.gate[0].status, error.value.result.parity) == ("pass", expected_parity)
