import fcntl
import os
import shutil
from contextlib import contextmanager
from pathlib import Path

import pytest
from click.testing import CliRunner

from flawline.cli.main import main
from flawline.data.demo import generate_demo_dataset

pytest_plugins = ["tests.fixtures.backend", "tests.fixtures.frames", "tests.fixtures.gpu"]

SHARED = Path(__file__).resolve().parents[2] / "shared"


def pytest_configure():
    """Parallel workers get cores of their own, since torch's and OpenVINO's threads spin on a shared one."""
    os.environ["HF_HUB_OFFLINE"] = "1"  # no test may download ImageNet weights
    if worker := os.environ.get("PYTEST_XDIST_WORKER"):
        cores, workers = sorted(os.sched_getaffinity(0)), int(os.environ["PYTEST_XDIST_WORKER_COUNT"])
        os.sched_setaffinity(0, cores[int(worker[2:]) % len(cores) :: workers])


@pytest.fixture(scope="session", autouse=True)
def _session_cache(tmp_path_factory):
    """Keeps the fixtures below out of the user's own cache."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture(autouse=True)
def _test_cache(monkeypatch, tmp_path_factory):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.mktemp("cache")))


@pytest.fixture(scope="session")
def shared():
    """Real datasets and checkpoints, kept beside the checkout."""
    if not SHARED.is_dir():
        pytest.skip("the real data is not beside this checkout")
    return SHARED


@pytest.fixture(scope="session")
def cli():
    """Runs a command in this process. An exception that would reach the user as a traceback fails the test."""
    runner = CliRunner()
    runner.mix_stderr = False  # as click does by itself from 8.2 on
    return lambda *arguments: runner.invoke(main, list(map(str, arguments)), catch_exceptions=False)


@pytest.fixture(scope="session")
def demo(tmp_path_factory):
    return generate_demo_dataset(tmp_path_factory.mktemp("demo"), train=160, val=48, size=96)


@contextmanager
def lock_shared_path(name, tmp_path_factory):
    """A path that parallel workers share. It is beside FLAWLINE_TEST_BUNDLE, where a run without torch finds it."""
    default = tmp_path_factory.getbasetemp() / (".." if os.environ.get("PYTEST_XDIST_WORKER") else ".") / "demo-bundle"
    path = Path(f"{os.environ.get('FLAWLINE_TEST_BUNDLE') or default.resolve()}{name}")
    path.parent.mkdir(parents=True, exist_ok=True)
    with Path(f"{path}.pytest-lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        yield path


@pytest.fixture(scope="session")
def demo_weights(demo, tmp_path_factory):
    """A small trained network. Random weights give no detections, so the gate would have nothing to compare."""
    with lock_shared_path("-weights.pt", tmp_path_factory) as path:
        if not path.exists():
            from flawline.train.pipeline import train_model

            settings = {"epochs": 15, "width": 0.125, "levels": "3-4", "batch": 8, "lr": 0.01, "seed": 0}
            settings |= {"good_fraction": 0, "darken": 0, "mosaic": 0}
            shutil.copyfile(train_model(demo, tmp_path_factory.mktemp("run"), **settings).best_checkpoint, path)
    return path


@pytest.fixture(scope="session")
def export_shared_bundle(cli, request, tmp_path_factory):
    """The budget is wide, since mAP on 48 images moves by more than the default with any change at all."""

    def export_bundle(name, data, image_count):
        with lock_shared_path(name, tmp_path_factory) as directory:
            if not directory.exists():
                weights = request.getfixturevalue("demo_weights")
                options = "--data", data, "--out", directory, "--budget", 3, "--images", image_count
                result = cli("export", weights, *options)
                assert result.exit_code == 0, result.output
        return directory

    return export_bundle


@pytest.fixture(scope="session")
def demo_bundle(export_shared_bundle, demo):
    """Read-only."""
    return export_shared_bundle("", demo, image_count=48)


@pytest.fixture(scope="session")
def anomaly_demo(tmp_path_factory):
    """The `demo` dataset with 108 held-out good parts, enough for an anomaly head."""
    return generate_demo_dataset(tmp_path_factory.mktemp("demo"), train=160, val=96, size=96)


@pytest.fixture(scope="session")
def anomaly_bundle(export_shared_bundle, anomaly_demo):
    """Read-only. Like `demo_bundle`, with an anomaly head."""
    return export_shared_bundle("-anomaly", anomaly_demo, image_count=32)


@pytest.fixture
def bundle_copy(demo_bundle, tmp_path):
    return shutil.copytree(demo_bundle, tmp_path / "bundle")
