"""Strict mode, and builds that are killed, run out of disk space or run concurrently."""

import errno
import os
import subprocess
import sys
from pathlib import Path

import pytest

from flawline import Detector, FlawlineError, GateError
from flawline.runtime.engine_cache import get_cache_root

ROOT = Path(__file__).parents[2]
# `build` on the fake, which exits abruptly just before it renames its n-th cache file of the network engine.
BUILD_SCRIPT = """
import itertools, os, sys
from flawline.cli.main import main
from tests.fakes import FakeMachine
sys.modules.update(FakeMachine().modules)
steps, fsync = itertools.count(1), os.fsync
is_counted = lambda file: "/flawline/tensorrt/" in os.readlink(f"/proc/self/fd/{file}")
os.fsync = lambda file: os._exit(9) if is_counted(file) and next(steps) == int(sys.argv[1]) else fsync(file)
main(["build", sys.argv[2], "--precision", "fp32"])
"""


def start_build(bundle, kill_at=0):
    return subprocess.Popen(
        [sys.executable, "-c", BUILD_SCRIPT, str(kill_at), bundle], cwd=ROOT, stdout=subprocess.DEVNULL
    )


def test_strict_mode_runs_only_cached_engines(fake_gpu, cli, demo_bundle, good):
    builds = fake_gpu().faults.builds
    with pytest.raises(GateError, match="flawline build"):
        Detector(demo_bundle, strict=True)
    assert not builds and cli("build", demo_bundle, "--precision", "int8").exit_code == 0
    with Detector(demo_bundle, strict=True) as detector:
        assert [result.verdict for result in detector.stream(good[:1])] == ["pass"]
    (plan,) = get_cache_root().rglob("*.plan")
    plan.write_bytes(plan.read_bytes()[:-1])
    assert cli("predict", demo_bundle, ROOT / "README.md", "--strict").exit_code == 1 and len(builds) == 1


def test_strict_mode_never_falls_back_to_another_precision_or_cpu(fake_gpu, cli, demo_bundle):
    machine = fake_gpu()
    machine.faults.corrupt_outputs["int8"] = lambda boxes, scores, **_: scores.fill(0)
    assert cli("build", demo_bundle).exit_code == 1
    with pytest.raises(GateError, match="int8 has not passed"):
        Detector(demo_bundle, strict=True)
    Detector(demo_bundle, strict=True, precision="fp16").close()
    fake_gpu().gpu.present = False
    with pytest.raises(FlawlineError, match="no usable CUDA device"):
        Detector(demo_bundle, strict=True)


def test_concurrent_builds_both_succeed(fake_gpu, demo_bundle):
    assert [process.wait() for process in [start_build(demo_bundle), start_build(demo_bundle)]] == [0, 0]
    fake_gpu()
    Detector(demo_bundle, precision="fp32", strict=True).close()


def test_killed_build_leaves_no_partial_entry(fake_gpu, cli, demo_bundle):
    fake_gpu()
    for step in (1, 3):  # the engine; then, after the environment file, the gate result
        assert start_build(demo_bundle, kill_at=step).wait() == 9
        with pytest.raises(GateError, match="has not been built"):
            Detector(demo_bundle, precision="fp32", strict=True)
    assert cli("build", demo_bundle, "--precision", "fp32").exit_code == 0
    assert start_build(demo_bundle, kill_at=1).wait() == 9  # the gate result of the cached engine
    Detector(demo_bundle, precision="fp32", strict=True).close()


def test_build_on_full_disk_fails_and_keeps_cached_engine(fake_gpu, cli, demo_bundle, monkeypatch):
    def raise_disk_full(_):
        raise OSError(errno.ENOSPC, "No space left on device")

    fake_gpu()
    assert cli("build", demo_bundle, "--precision", "fp32").exit_code == 0
    monkeypatch.setattr(os, "fsync", raise_disk_full)
    result = cli("build", demo_bundle, "--precision", "fp16")
    assert result.exit_code == 2 and "No space left" in result.stderr
    Detector(demo_bundle, precision="fp32", strict=True).close()


def test_verify_measures_parity_and_recall_on_device(fake_gpu, cli, demo_bundle, demo):
    fake_gpu(8, "cuda.cudart")
    result = cli("verify", demo_bundle, "--precision", "fp16", "--data", demo, "--min-recall", "80%")
    assert result.exit_code == 0 and "Parity: pass. Accuracy: pass." in result.stdout
