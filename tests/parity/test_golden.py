import shutil

import pytest

from flawline.bundle.bundle import Bundle
from flawline.core.errors import FlawlineError
from flawline.runtime.backends.openvino import OpenVINOBackend
from flawline.runtime.verification import CachedModel, load_verified_backend


@pytest.mark.parametrize("name", ["golden/000.png", "golden/answers.npz"])
def test_golden_file_replaced_after_open_caches_no_gate_result(bundle_copy, tmp_path, monkeypatch, name):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "empty-cache"))
    bundle = Bundle.open(bundle_copy)
    shutil.copy(bundle_copy / "golden/001.png", bundle_copy / name)
    with pytest.raises(FlawlineError, match="changed after the bundle was opened"):
        load_verified_backend(bundle, OpenVINOBackend, "fp32")
    assert CachedModel(bundle, OpenVINOBackend, "fp32").record is None
