import json

import cv2
import numpy as np
import pytest

from flawline import Detector
from flawline.bundle.bundle import Bundle
from flawline.core.input_spec import Framing, InputSpec
from flawline.data.dataset import Sample
from flawline.data.loader import load_dataset
from flawline.export.input_statistics import record_defect_side
from flawline.model.checkpoint import load_checkpoint
from flawline.train.auto_config import resolve_config
from flawline.train.config import TrainingConfig
from flawline.train.dataset_statistics import DatasetStatistics


@pytest.fixture(scope="module")
def wide_dataset(demo, tmp_path_factory):
    """The demo dataset, with 6 x 2 images concatenated into each frame."""
    directory, dataset = tmp_path_factory.mktemp("wide"), load_dataset(demo)
    for split, samples in (("train", dataset.train[:72]), ("val", dataset.val[:24])):
        for kind in ("images", "labels"):
            (directory / kind / split).mkdir(parents=True)
        for start in range(0, len(samples), 12):
            frame, labels = np.empty((192, 576, 3), np.uint8), []
            for (y, x), sample in zip(np.ndindex(2, 6), samples[start:]):
                frame[96 * y : 96 * y + 96, 96 * x : 96 * x + 96] = cv2.imread(str(sample.path))
                for class_id, box in zip(sample.class_ids, (sample.boxes + np.array([x, y] * 2)) / ([6, 2] * 2)):
                    labels.append([class_id, *(box[:2] + box[2:]) / 2, *box[2:] - box[:2]])
            cv2.imwrite(str(directory / f"images/{split}/{start}.png"), frame)
            np.savetxt(directory / f"labels/{split}/{start}.txt", labels, "%g")
    (directory / "data.yaml").write_text(
        json.dumps({"train": "images/train", "val": "images/val", "names": dataset.classes})
    )
    return directory


def test_large_images_are_tiled_in_training_export_and_detector(cli, wide_dataset, demo_weights, tmp_path):
    run_directory, bundle = tmp_path / "run", tmp_path / "bundle"
    trained = cli(
        "train", wide_dataset, "--out", run_directory, "--init", demo_weights, "--imgsz", 96, "--epochs", 2, "--json"
    )
    assert load_checkpoint(run_directory / "best.pt").spec.framing == Framing.from_sizes([(192, 576)], tiled=True)
    exported = cli(
        "export",
        run_directory / "best.pt",
        "--data",
        wide_dataset,
        "--out",
        bundle,
        "--budget",
        20,
        "--batch",
        2,
        "--json",
    )
    training, summary = json.loads(trained.stdout), json.loads(exported.stdout)
    assert summary["passed"] and training["map50"] > 0.8 and summary["accuracy"]["int8"]["map50"] > 0.8
    assert summary["accuracy"]["fp32"]["map50"] == pytest.approx(training["map50"], abs=0.02)
    sample = load_dataset(wide_dataset).val[0]
    assert len(Detector(bundle)(sample.path)) >= 0.8 * len(sample.boxes)


def test_export_requires_and_stores_tile_option(run_export, wide_dataset, tmp_path):
    assert "tile=True" in run_export(tmp_path, data=wide_dataset).stderr
    assert run_export(tmp_path, "--tile", data=wide_dataset).exit_code == 0
    assert Bundle.open(tmp_path).manifest.accuracy["fp32"].map50 > 0.7
    assert Detector(tmp_path)(load_dataset(wide_dataset).val[0].path).verdict == "fail"


def test_five_megapixel_boards_are_tiled_by_default(shared):
    config = resolve_config(
        TrainingConfig(), DatasetStatistics(load_dataset(shared / "data/formats/large-voc").train, 8), None
    )
    assert (config.tile, config.imgsz) == (True, (640, 640))


@pytest.mark.parametrize(("tiled", "expected_side"), [(True, 100), (False, 50)])
def test_defect_side_is_recorded_in_network_pixels(tiled, expected_side):
    boxes = np.array([[0, 0, 0.0625, 0.125]] * 200 + [[0, 0, 1, 1]], np.float32)  # one outlier
    sample = Sample("a.png", boxes, np.zeros(len(boxes), int), size_hw=(800, 1280))
    spec = InputSpec((640, 640), 114, 8, Framing.from_sizes([sample.size_hw], tiled))
    assert record_defect_side(spec, [sample]).framing.long_defect_side == expected_side
    assert record_defect_side(spec, []) == spec
