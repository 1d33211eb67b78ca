"""The engine cache's key, and the independence of the gate results of bundles that share an engine."""

import os

import msgspec
import pytest

from flawline import Detector
from flawline.bundle.bundle import Bundle
from flawline.runtime import engine_cache, jetson, verification
from flawline.runtime.backends.tensorrt import TensorRTBackend
from flawline.runtime.engine_cache import EngineCache, get_cache_root
from flawline.runtime.tensorrt.builder import BUILDER_SETTINGS
from flawline.runtime.verification import CachedModel, verify_backend
from tests.fakes.tiny_bundle import create_tiny_bundle, open_writer


def set_conf(directory, conf):
    bundle = open_writer(directory)
    thresholds = bundle.manifest.thresholds
    bundle.update_manifest(thresholds=msgspec.structs.replace(thresholds, conf=[conf] * len(thresholds.conf)))
    bundle.save_manifest()
    return Bundle.open(directory)


@pytest.mark.parametrize("second_gate", ["pass", "fail", "rebuild"])
def test_gating_another_version_keeps_first_usable_in_strict_mode(
    fake_gpu, demo_bundle, bundle_copy, monkeypatch, second_gate
):
    faults = fake_gpu().faults
    monkeypatch.setattr(engine_cache, "_MIN_PRUNE_AGE_S", -1)
    assert verify_backend(Bundle.open(demo_bundle), TensorRTBackend, "fp32").status == "pass"
    if second_gate == "fail":
        faults.corrupt_outputs["fp32"] = lambda boxes, scores, **_: scores.fill(0)
    result = verify_backend(set_conf(bundle_copy, 0.3), TensorRTBackend, "fp32", rebuild=second_gate == "rebuild")
    assert (result.status == "fail") == (second_gate == "fail")
    faults.corrupt_outputs.clear()
    for directory in (demo_bundle, bundle_copy)[: 1 + (result.status == "pass")]:
        Detector(directory, precision="fp32", strict=True).close()
    assert len(faults.builds) == len(list(get_cache_root().rglob("*.plan"))) == 1 + (second_gate == "rebuild")


def test_engine_key_covers_model_device_and_builder(fake_gpu, demo_bundle, tmp_path, monkeypatch):
    passed_result = Bundle.open(demo_bundle).manifest.gate[0]
    monkeypatch.setattr(verification, "run_gate", lambda *_: passed_result)
    monkeypatch.setattr(jetson, "ROOT", tmp_path)

    def is_cache_miss(directory, precision="fp32", **graph):
        model = CachedModel(create_tiny_bundle(tmp_path / directory, **graph), TensorRTBackend, precision)
        backend, engine = model.load_or_compile()
        with backend:
            model.run_and_cache_gate(backend, engine)
        return engine is None

    fake_gpu()
    assert is_cache_miss("first") and not is_cache_miss("copy")
    assert is_cache_miss("weights", seed=1) and is_cache_miss("shape", side=64) and is_cache_miss("first", "fp16")
    for properties in (
        {"version": "10.7.0"},
        {"name": "Another GPU"},
        {"capability": (8, 6)},
        {"multiprocessor_count": 16},
        {"memory_bytes": 16 << 30},
    ):
        fake_gpu(**properties)
        assert is_cache_miss("first")
    fake_gpu(memory_bytes=(16 << 30) - 8192)  # after a reboot
    assert not is_cache_miss("first")
    for name, text in [
        ("etc/nv_tegra_release", "# R36 (release), REVISION: 4.0"),
        ("etc/nv_tegra_release", "# R36 (release), REVISION: 4.3"),
        ("proc/device-tree/model", "NVIDIA Jetson Orin NX"),
    ]:
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
        assert is_cache_miss("first")
    monkeypatch.setitem(BUILDER_SETTINGS, "tf32", True)
    assert is_cache_miss("first")
    monkeypatch.setattr(engine_cache, "__version__", "99")
    assert is_cache_miss("first")


def test_pruning_evicts_unreferenced_engines_and_least_recently_used_models(monkeypatch):
    monkeypatch.setattr(engine_cache, "MAX_CACHED_MODELS", 2)
    caches = [EngineCache("test", {"model": index}, "environment", {}, ".plan") for index in range(3)]
    hashes = [[cache.write_engine(content) for content in (b"old", b"new")] for cache in caches]
    for path in get_cache_root().rglob("*"):
        os.utime(path, (0, 0))
    assert caches[0].read_engine(hashes[0][0]).content == b"old"
    caches[2].prune_engines([hashes[2][1]])
    assert [len(list(cache.directory.glob("*.plan"))) for cache in caches] == [2, 0, 1]
    assert caches[2].read_newest_engine().content == b"new"
