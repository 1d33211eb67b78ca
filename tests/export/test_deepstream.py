import configparser
import shutil

import cv2
import numpy as np
import onnx
import pytest

from flawline import Detector
from flawline.bundle.bundle import Bundle
from flawline.core.image_io import list_images
from flawline.export.deepstream import convert_for_deepstream
from flawline.export.servers import add_server_files
from flawline.runtime.backends.onnxruntime import open_session
from tests.fakes.tiny_bundle import open_writer


@pytest.fixture(scope="module")
def padded_bundle(run_export, tmp_path_factory):
    """The square demo images in a 160 x 96 input, so 32 columns on each side are padding."""
    directory = tmp_path_factory.mktemp("deepstream") / "bundle"
    result = run_export(directory, "--for", "deepstream", "--imgsz", "160x96", "--conf", 0.5)
    assert result.exit_code == 0, result.output
    return directory


def read_config(bundle):
    config = configparser.ConfigParser()
    config.read(bundle / "deepstream/config_infer_primary.txt")
    return config


def test_graph_with_black_padding_matches_detector(padded_bundle, small_demo):
    properties, detector = read_config(padded_bundle)["property"], Detector(padded_bundle, precision="fp32")
    directory = padded_bundle / "deepstream"
    assert (directory / properties["labelfile-path"]).read_text().splitlines() == detector.classes
    session = open_session((directory / properties["onnx-file"]).read_bytes())
    paths = [path for path in list_images(small_demo / "images/val") if len(detector(path))]
    assert len(paths) > 3
    for path in paths:
        image = cv2.copyMakeBorder(cv2.imread(str(path)), 0, 0, 32, 32, cv2.BORDER_CONSTANT, value=0)
        planes = cv2.dnn.blobFromImage(image, properties.getfloat("net-scale-factor"), swapRB=True)
        ((rows,),), expected = session.run(None, {"input": planes}), detector(path)
        best = rows[rows[:, 4].argmax()]
        np.testing.assert_allclose((best[:4] - (32, 0, 32, 0)).clip(0, 96), expected.boxes[0], atol=0.01)
        np.testing.assert_allclose(best[4:], [expected.scores[0], expected.class_ids[0]], atol=1e-4)


def swap_score_and_class(model, pad_value):
    converted = convert_for_deepstream(model, pad_value)
    converted.graph.node[-1].input[:] = ["boxes", "class", "best"]
    return converted


def keep_black_padding(model, pad_value):
    return convert_for_deepstream(model, None)


@pytest.mark.parametrize("convert_graph", [swap_score_and_class, keep_black_padding])
def test_incorrect_graph_fails_gate(padded_bundle, tmp_path, monkeypatch, convert_graph):
    monkeypatch.setattr("flawline.export.deepstream.convert_for_deepstream", convert_graph)
    writer = open_writer(shutil.copytree(padded_bundle, tmp_path / "bundle"))
    add_server_files(writer, "deepstream")
    assert (writer.manifest.gate[-1].backend, writer.manifest.gate[-1].status) == ("deepstream graph", "fail")


def test_unpadded_data_gets_plain_graph_named_by_hash(bundle_copy):
    writer = open_writer(bundle_copy)
    add_server_files(writer, "deepstream")
    [(name, digest)] = writer.manifest.get_file_hashes("deepstream/model")
    assert name == f"deepstream/model-{digest[:12]}.onnx" and writer.manifest.gate[-1].status == "pass"
    assert onnx.load(writer.get_path(name)).graph.node[0].op_type == "Conv"


def test_config_follows_eval_max_escape_and_keeps_edit(cli, padded_bundle, demo, tmp_path):
    bundle = shutil.copytree(padded_bundle, tmp_path / "bundle")
    path = bundle / "deepstream/config_infer_primary.txt"
    path.write_text(path.read_text().replace("=libnvdsinfer", "=/opt/libnvdsinfer"))
    result = cli("eval", bundle, demo, "--max-escape", "10%")
    assert result.exit_code == 0, result.output
    config, conf = read_config(bundle), Bundle.open(bundle).manifest.thresholds.conf
    assert [config.getfloat(f"class-attrs-{index}", "pre-cluster-threshold") for index in range(4)] == conf != [0.5] * 4
    assert config["property"]["custom-lib-path"].startswith("/opt/")


def test_export_without_server_option_keeps_edited_config(run_export, padded_bundle, tmp_path):
    bundle = shutil.copytree(padded_bundle, tmp_path / "bundle")
    path = bundle / "deepstream/config_infer_primary.txt"
    path.write_text(path.read_text().replace("=libnvdsinfer", "=/opt/libnvdsinfer"))
    result = run_export(bundle, "--imgsz", "160x96")
    assert result.exit_code == 0, result.output
    assert read_config(bundle)["property"]["custom-lib-path"].startswith("/opt/")


@pytest.mark.parametrize("option", ["--tile", "--stretch"])
def test_preprocessing_that_nvinfer_lacks_is_refused(run_export, tmp_path, option):
    result = run_export(tmp_path / "bundle", "--for", "deepstream", option)
    assert result.exit_code == 2 and "needs tiles" in result.stderr


def test_tensorrt_rtx_parses_padding_nodes(padded_bundle):
    tensorrt = pytest.importorskip("tensorrt_rtx")
    logger = tensorrt.Logger(tensorrt.Logger.ERROR)
    builder = tensorrt.Builder(logger)
    network = builder.create_network(0)
    [path] = padded_bundle.glob("deepstream/*.onnx")
    assert tensorrt.OnnxParser(network, logger).parse(path.read_bytes())
