from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

from flawline.core.detections import Detections, Labels
from flawline.core.image_hash import hash_file_bytes
from flawline.core.image_io import list_images
from flawline.data.dataset import Dataset
from flawline.data.demo import generate_demo_dataset
from flawline.model.checkpoint import load_checkpoint
from flawline.train import hard_negatives
from flawline.train.defect_paste import DefectPaster, paste_defect
from flawline.train.good_parts import select_good_fraction, split_good_images
from flawline.train.hard_negatives import HardNegative, MiningState, mine_hard_negatives, oversample_hard_negatives
from flawline.train.validation import compute_auroc
from tests.train.helpers import read_metrics

NO_LABELS = Labels(np.empty((0, 4), np.float32), np.empty(0, int))


def make_labels(*boxes):
    return Labels(np.array(boxes, np.float32), np.arange(len(boxes)) + 2)


def make_detections(scores, box=(0, 0, 9, 9)):
    return Detections(np.tile(np.float32(box), (len(scores), 1)), np.float32(scores), np.zeros(len(scores), int))


def make_broken_trace():
    """A white image with a horizontal black trace, whose gap is labelled."""
    image = np.full((64, 64), 255, np.uint8)
    image[30:36] = 0
    image[30:36, 30:34] = 255
    return image, make_labels((26, 26, 38, 40))


def make_dataset(good_paths, train_count=50, classes=("dent", "pit"), class_ids=((0,), (1,))):
    samples = [SimpleNamespace(class_ids=np.array(class_ids[index % len(class_ids)])) for index in range(train_count)]
    return Dataset(Path(), list(classes), samples, [], [], good_paths)


@pytest.mark.parametrize(
    ("good_count", "train_count", "expected_count"),
    [(0, 50, 0), (59, 50, 0), (80, 50, 21), (110, 50, 10), (250, 1000, 150), (5000, 50, 200), (5000, 1000, 500)],
)
def test_default_fraction_leaves_a_reserve(good_count, train_count, expected_count):
    paths = [Path(f"good_{index}.png") for index in range(good_count)]
    train, val, reserve = split_good_images(paths, select_good_fraction(make_dataset(paths, train_count)), set())
    assert len(train + val) == expected_count and len(val) == expected_count // 6
    assert sorted(train + val + reserve) == sorted(paths)


@pytest.mark.parametrize("pattern", ["part{0:03}_view{1}.png", "part{0:03}/{1}.png", "exp{1}_part{0:03}.png"])
def test_views_of_a_part_stay_together(pattern):
    part_indices = {Path(pattern.format(part, view)): part for part in range(200) for view in (1, 2, 3)}
    paths = list(part_indices)
    splits = split_good_images(paths, select_good_fraction(make_dataset(paths, 1000)), set())
    train, val, reserve = ({part_indices[path] for path in split} for split in splits)
    assert (len(train), len(val), len(reserve)) == (84, 16, 100)
    assert {part // 20 for part in train} == {part // 20 for part in reserve} == set(range(10))


def test_reserve_and_good_validation_images_suffice_for_the_anomaly_threshold():
    dataset = make_dataset([Path(f"{index}.png") for index in range(96)])
    dataset.val.extend([SimpleNamespace(boxes=[])] * 12)
    assert len(split_good_images(dataset.good, select_good_fraction(dataset), set()).reserve) == 88


def test_good_parts_do_not_train_if_they_show_a_class():
    paths = [Path(f"{index}.png") for index in range(250)]
    assert select_good_fraction(make_dataset(paths, classes=("Good Weld", "Bad Weld"))) == 0
    assert select_good_fraction(make_dataset(paths, classes=("part", "pit"), class_ids=((0,), (0, 1)))) == 0
    assert select_good_fraction(make_dataset(paths, classes=("defect",), class_ids=((0,),))) == 0.6


def test_parts_that_train_or_validate_are_recorded_and_reused(train_tiny, tmp_path):
    data = generate_demo_dataset(tmp_path / "data", train=8, val=8, size=64)
    paths = list_images(data / "good")
    result = train_tiny("run", "epochs=1", "good_fraction=0.75", data=data)
    hashes = load_checkpoint(result.best_checkpoint).training_image_hashes
    unseen_paths = [path for path in paths if hash_file_bytes(path.read_bytes()) not in hashes]
    assert unseen_paths == split_good_images(paths, 0.75, set()).reserve and len(unseen_paths) == 2
    assert read_metrics(tmp_path / "run")[-1]["auroc"]
    assert split_good_images(paths, 0.125, {hash_file_bytes(paths[3].read_bytes())}).train == [paths[3]]


@pytest.fixture
def mine_images(monkeypatch):
    """Mines `image_count` images, of which the odd ones are labelled, with a fake network of fixed detections."""

    def predict_dataset(network, image_dataset, indices, conf):
        mine.visited.append(indices)
        return [make_detections([0.2, 0.9, 0.3, 0.4]) for _ in indices]

    def mine(state, image_count, trained_image_count):
        samples = [SimpleNamespace(boxes=[0] * (index % 2), path=f"{index}.png") for index in range(image_count)]
        return mine_hard_negatives(state, None, SimpleNamespace(samples=samples), trained_image_count, ["cap"])

    mine.visited = []
    monkeypatch.setattr(hard_negatives, "predict_dataset", predict_dataset)
    return mine


def test_mining_visits_only_good_images_within_its_budget(mine_images, caplog):
    state = mine_images(mine_images(MiningState(), 12, 14), 12, 21)
    first, second = mine_images.visited
    assert (len(first), len(second)) == (4, 2) and sorted(first + second) == [0, 2, 4, 6, 8, 10]
    assert [item.score for item in state.hard_negatives] == pytest.approx([0.9, 0.4, 0.3] * 6)
    assert "train again" not in caplog.text
    mine_images(MiningState(round_count=4), 4, 100)
    assert "train again: 0.png, 2.png" in caplog.text


def test_class_that_most_good_images_show_is_not_mined(mine_images, caplog):
    assert not mine_images(MiningState(), 40, 100).hard_negatives
    assert "cap is detected in 20 of 20 good images" in caplog.text


def test_oversampling_follows_scores_and_is_bounded():
    items = [HardNegative(3, 0.9, (0, 0, 5, 5)), HardNegative(3, 0.1, (9, 9, 20, 20)), HardNegative(7, 0.5, (1,) * 4)]
    indices, focus_boxes = oversample_hard_negatives(np.arange(20), items)
    assert np.bincount(indices)[[3, 7, 8]].tolist() == [5, 3, 1]
    assert focus_boxes.keys() == {3, 7} and focus_boxes[3][:, 0].tolist() == [0] * 9 + [9]
    assert len(oversample_hard_negatives(np.arange(10_000), items * 5)[0]) == 10_024


@pytest.mark.parametrize("channel_shape", [(), (3,)])
def test_broken_trace_is_pasted_onto_a_trace(channel_shape):
    (source, labels), target = make_broken_trace(), np.full((90, 120), 255, np.uint8)
    target[60:66] = 0
    source, target = (np.stack([image] * 3, -1) if channel_shape else image for image in (source, target))
    original = target.copy()
    image, pasted = paste_defect(source, labels, 0, target, np.random.default_rng(0))
    left, top, _, bottom = pasted.boxes[0].astype(int)
    expected = original.copy()
    expected[60:66, left + 4 : left + 8] = 255
    assert (top, bottom, pasted.class_ids.tolist()) == (56, 70, [2])
    assert np.array_equal(image, expected) and np.array_equal(target, original)


def test_defect_is_not_pasted_where_it_does_not_fit():
    (source, labels), rng = make_broken_trace(), np.random.default_rng(0)
    assert paste_defect(source, labels, 0, np.full((64, 64), 255, np.uint8), rng) is None  # no trace
    assert paste_defect(source, labels, 0, source[20:40, :20], rng) is None  # too small
    target = np.repeat(source[:, :1], 64, axis=1)
    assert paste_defect(source, labels, 0, target, rng)
    assert paste_defect(source, make_labels(labels.boxes[0], (40, 30, 50, 36)), 0, target, rng) is None  # a neighbor
    pin_hole = np.zeros((64, 64), np.uint8)
    pin_hole[30:34, 30:34] = 255
    assert paste_defect(pin_hole, labels, 0, np.full((64, 64), 255, np.uint8), rng) is None  # it would be invisible


def test_paster_edits_only_images_without_labels():
    source, labels = make_broken_trace()

    class FakeImageDataset(list):
        samples = (labels,)

    paster, rng = DefectPaster(FakeImageDataset([(source, labels)]), 1), np.random.default_rng(0)
    target = np.repeat(source[:, :1], 64, axis=1)
    assert paster(0, target, labels, rng)[0] is target and len(paster(0, target, NO_LABELS, rng)[1]) == 1


def test_auroc_compares_each_box_with_each_good_image():
    labels = make_labels((0, 0, 9, 9), (50, 50, 60, 60))  # the second is not detected
    auroc = compute_auroc([make_detections([0.3, 0.6])], [labels], np.array([0.0, 0.5, 0.7]))
    assert auroc == pytest.approx((2 + 0.5) / 6)
