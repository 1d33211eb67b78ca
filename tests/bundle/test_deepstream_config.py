import configparser

import msgspec
import pytest

from flawline.bundle.bundle import Bundle
from flawline.bundle.names import DEEPSTREAM_CONFIG
from flawline.bundle.writer import stage_copy
from flawline.core.errors import FlawlineError
from flawline.core.input_spec import Framing
from flawline.core.postprocess import Thresholds
from tests.bundle.writers import write_bundle, write_format_1_manifest


@pytest.fixture
def directory(tmp_path):
    return write_bundle(tmp_path / "bundle", extra_file="deepstream/model-0123.onnx", conf=(0.25, 0.4))


def read_config(directory):
    config = configparser.ConfigParser(interpolation=None)
    config.read(directory / DEEPSTREAM_CONFIG)
    return config


def read_thresholds(directory):
    sections = read_config(directory).items()
    return {name: float(section["pre-cluster-threshold"]) for name, section in sections if "class-attrs" in name}


def update_manifest(directory, **changes):
    with stage_copy(Bundle.open(directory)) as writer:
        writer.update_manifest(**changes)
        writer.save_manifest()


def test_config_follows_per_class_thresholds(directory):
    assert read_thresholds(directory) == {"class-attrs-all": 0.25, "class-attrs-0": 0.25, "class-attrs-1": 0.4}
    update_manifest(directory, thresholds=Thresholds([0.3, 0.08], 0.7, []))
    assert read_thresholds(directory) == {"class-attrs-all": 0.08, "class-attrs-0": 0.3, "class-attrs-1": 0.08}


def test_user_keys_survive_open_and_reexport(directory):
    path = directory / DEEPSTREAM_CONFIG
    path.write_text(path.read_text().replace("=libnvdsinfer_custom_impl_Yolo.so", "=/opt/100%/yolo.so\n  gpu-id=1"))
    Bundle.open(directory)
    write_bundle(directory, extra_file="deepstream/model-4567.onnx")
    properties = read_config(directory)["property"]
    assert properties["custom-lib-path"] == "/opt/100%/yolo.so"
    assert properties["onnx-file"] == "model-4567.onnx"
    assert properties["model-engine-file"] == "model-4567.onnx_b1_gpu1_fp32.engine"
    assert read_thresholds(directory).keys() == {"class-attrs-all", "class-attrs-0"}


def test_format_1_bundle_opens_with_edited_config(directory):
    with stage_copy(Bundle.open(directory)) as writer:
        writer.add_file(DEEPSTREAM_CONFIG, "[property]\n")
        writer.save_manifest()
    (write_format_1_manifest(directory) / DEEPSTREAM_CONFIG).write_text("[property]\ncustom-lib-path=/opt/yolo.so\n")
    update_manifest(directory)
    assert read_config(directory)["property"]["custom-lib-path"] == "/opt/yolo.so"


def test_unparsable_config_is_not_overwritten(directory):
    (directory / DEEPSTREAM_CONFIG).write_text("custom-lib-path")
    with pytest.raises(FlawlineError, match="cannot be parsed"):
        update_manifest(directory)
    assert (directory / DEEPSTREAM_CONFIG).read_text() == "custom-lib-path"


@pytest.mark.parametrize(("frame_hw", "expected_filter"), [((20, 20), "1"), ((20, 100), "3")])
def test_scaling_filter_is_bilinear_or_supersampling(directory, frame_hw, expected_filter):
    spec = Bundle.open(directory).manifest.input
    update_manifest(directory, input=msgspec.structs.replace(spec, framing=Framing(typical_hw=frame_hw)))
    assert read_config(directory)["property"]["scaling-filter"] == expected_filter
