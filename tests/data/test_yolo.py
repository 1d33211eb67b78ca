import shutil
from pathlib import Path

import numpy as np
import pytest

from flawline.core.errors import FlawlineError, InspectionError
from flawline.core.image_io import encode_image, read_image
from flawline.data.loader import load_dataset
from flawline.data.statistics import summarize_dataset
from flawline.data.validation import validate_dataset
from tests.data.writers import (
    PARTS,
    get_boxes_by_stem,
    make_image,
    make_voc_document,
    write_file,
    write_image,
    write_yolo,
    write_yolo_flat,
)

ROW = "0 0.5 0.5 0.25 0.5\n"
BOX = ("dent", 30, 10, 50, 30)


def write_yolo_with_rows(root, rows):
    write_file(write_yolo(root) / "labels/train/b.txt", rows)
    return root


@pytest.mark.parametrize(
    "rows",
    [
        "\ufeff0 0.5 0.5 0.25 0.5\r\n\r\n",
        "  0.0\t.5  5e-1 0.25 0.5",
        "# from line 3\n0 0.5 0.5 0.25 0.5 # checked",
        "0 0,5 0,5 0,25 0,5",
        "0,0.5,0.5,0.25,0.5",
        "0, 0.5, 0.5, 0.25, 0.5",
        "0;0,5;0,5;0,25;0,5",
    ],
)
def test_row_parser_accepts_separator_variants(tmp_path, rows):
    assert get_boxes_by_stem(load_dataset(write_yolo_with_rows(tmp_path, rows)))["b"] == [BOX]


@pytest.mark.parametrize(
    "row, kind, added",
    [
        ("0 1.002 0.5 0.05 0.1", "clipped", [("dent", pytest.approx(78.16), 18, 80, 22)]),
        ("1 0.5 0.5 -0.25 0.5", "reversed box", [("scratch", *BOX[1:])]),
        ("1 0.5 0.5 0 0.5", "empty box", []),
        (ROW, "duplicate box", []),
    ],
)
def test_repairable_row_warns_and_keeps_image(tmp_path, caplog, row, kind, added):
    assert get_boxes_by_stem(load_dataset(write_yolo_with_rows(tmp_path, ROW + row)))["b"] == [BOX, *added]
    assert [(issue.kind, issue.line) for issue in validate_dataset(tmp_path).issues if issue.line] == [(kind, 2)]
    assert "b.txt:2" in caplog.text


@pytest.mark.parametrize(
    "row, message",
    [
        ("0 320 240 50 50", "divide pixels"),
        ("2 0.5 0.5 0.1 0.1", "class id 2. Valid ids are 0 to 1. Ids count from 0"),
        ("-1 0.5 0.5 0.1 0.1", "class id -1"),
        ("0.5 0.5 0.5 0.1 0.1", "class id 0.5"),
        ("0 0.5 0.5 0.1", "4 values"),
        ("0 0.5 0.5 0.1 0.1 0.93", "6 values"),
        ("0 nan 0.5 0.1 0.1", "outside the image"),
        ("0 0.1 0.1 nan 0.2 0.3 0.3", "not a row of numbers"),
        ("dent 0.5 0.5 0.1 0.1", "not a row of numbers"),
    ],
)
def test_invalid_row_raises_with_file_and_line(tmp_path, row, message):
    with pytest.raises(FlawlineError, match=rf"b\.txt:2 .*{message}"):
        load_dataset(write_yolo_with_rows(tmp_path, ROW + row))


def write_ten_images(root):
    """Six labelled, two with empty label files and two with none."""
    for index, rows in enumerate([ROW] * 6 + [""] * 2 + [None] * 2):
        write_image(root / f"images/{index}.png")
        if rows is not None:
            write_file(root / f"labels/{index}.txt", rows)
    write_file(root / "classes.txt", "dent")
    return root


def test_unlabelled_images_are_excluded(tmp_path):
    splits = summarize_dataset(validate_dataset(write_ten_images(tmp_path))).splits.values()
    assert np.sum([(split.labelled, split.good, split.unlabelled) for split in splits], axis=0).tolist() == [6, 2, 2]
    assert get_boxes_by_stem(load_dataset(tmp_path)) == {str(index): [BOX] * (index < 6) for index in range(8)}


def test_unlabelled_images_can_be_declared_good(tmp_path):
    write_file(write_ten_images(tmp_path) / "data.yaml", "unlabelled: good")
    assert get_boxes_by_stem(load_dataset(tmp_path))["9"] == []
    (tmp_path / "labels/0.txt").rename(tmp_path / "labels/O.txt")
    with pytest.raises(FlawlineError, match=r"O\.txt has labels for 'O', but there is no such image"):
        load_dataset(tmp_path)


def test_nested_good_directory_belongs_to_its_split(tmp_path):
    write_image(write_yolo(tmp_path) / "images/val/good/e.png")
    assert [(sample.path.stem, len(sample.boxes)) for sample in load_dataset(tmp_path).val] == [("a", 2), ("e", 0)]


@pytest.mark.parametrize("extra", ["", "unlabelled: good"])
@pytest.mark.parametrize("directory", ["labels", "labels/train", "labels/val"])
def test_misnamed_label_directory_raises(tmp_path, directory, extra):
    write_file(tmp_path / "data.yaml", (write_yolo(tmp_path) / "data.yaml").read_text() + extra)
    (tmp_path / directory).rename(tmp_path / f"{directory}x")
    with pytest.raises(FlawlineError, match="no label"):
        load_dataset(tmp_path)


def test_dataset_without_boxes_loads_only_with_model_classes(tmp_path):
    for file in write_yolo(tmp_path).rglob("*.txt"):
        write_file(file, "")
    assert len(load_dataset(tmp_path, ["dent"]).val) == 1
    with pytest.raises(FlawlineError, match="no box"):
        load_dataset(tmp_path)


def test_labels_and_class_names_are_not_cached(tmp_path):
    assert get_boxes_by_stem(load_dataset(write_yolo_with_rows(tmp_path, ROW)))["b"][0][0] == "dent"
    write_file(tmp_path / "labels/train/b.txt", "1" + ROW[1:])
    assert get_boxes_by_stem(load_dataset(tmp_path))["b"][0][0] == "scratch"
    write_file(tmp_path / "data.yaml", "names: [dent]")
    with pytest.raises(FlawlineError, match="Valid ids are 0 to 0"):
        load_dataset(tmp_path)


@pytest.mark.parametrize(
    "paths, moved",
    [
        ("path: .\ntrain: images/train\nval: [images/val]\ntest:", False),
        ("path: ../dataset/images\nTrain: train\nValidation: val\ntest: null", False),
        ("train: .\\images\\train\\\nval: images\\val", False),
        ("path: /home/someone/dataset\ntrain: images/train\nval: images/val", True),
        ("train: C:\\My Data\\images\\train\nval: ../images/val", True),
    ],
)
def test_split_paths_are_relative_to_yaml_file(tmp_path, monkeypatch, caplog, paths, moved):
    write_file(write_yolo(tmp_path / "dataset") / "data.yaml", paths + "\nnames: {0: dent, 1: scratch}")
    monkeypatch.chdir(write_yolo(tmp_path / "another"))
    dataset = load_dataset(Path("../dataset/data.yaml"))
    assert [sample.path for sample in dataset.val] == [tmp_path / "dataset/images/val/a.png"]
    assert get_boxes_by_stem(dataset) == PARTS
    assert (f"{tmp_path}/dataset/images/train is used" in caplog.text) == moved


def test_missing_directory_error_lists_candidate_paths(tmp_path):
    shutil.rmtree(write_yolo(tmp_path) / "images/val")
    with pytest.raises(FlawlineError, match=f"tried {tmp_path}/images/val, {tmp_path}/val"):
        load_dataset(tmp_path)


def test_yaml_class_names_load_as_strings(tmp_path):
    write_file(write_yolo(tmp_path) / "data.yaml", "names: [no, 007, 1e3, null]")
    assert load_dataset(tmp_path).classes == ["no", "007", "1e3", "null"]


@pytest.mark.parametrize(
    "text, message",
    [
        ("names: {0: dent, 0: scratch}", "repeated"),
        ("names: [dent, dent]", "named twice"),
        ("nc: 3\nnames: [dent, scratch]", "`nc` is 3"),
        ("names: [dent, scratch]\nkpt_shape: [2, 3]", "keypoint"),
        ("names: [dent", "line 1"),
        ("[" * 5000, "recursion"),
    ],
    ids=lambda value: value[:20],
)
def test_invalid_yaml_raises(tmp_path, text, message):
    write_file(write_yolo(tmp_path) / "data.yaml", text)
    with pytest.raises(FlawlineError, match=rf"data\.yaml cannot be parsed.*{message}"):
        load_dataset(tmp_path)


def test_unnamed_classes_are_named_by_id(tmp_path):
    (write_yolo_flat(tmp_path) / "classes.txt").unlink()
    assert load_dataset(tmp_path).classes == ["class0", "class1"]


def test_file_names_match_across_unicode_normalization_forms(tmp_path):
    image = write_image(write_yolo(tmp_path) / "images/train/検査 ライン/傷_\u00e901.png")
    write_file(tmp_path / "labels/train/検査 ライン/傷_e\u030101.txt", ROW)
    assert get_boxes_by_stem(load_dataset(tmp_path))[image.stem] == [BOX]


@pytest.mark.parametrize("max_value, bit_depth", [(200, 10), (2000, 12), (4095, 12), (4096, 14), (65535, 16)])
def test_bit_depth_covers_maximum_pixel_value(tmp_path, max_value, bit_depth):
    assert load_dataset(write_yolo(tmp_path)).bit_depth == 8
    ramp = np.linspace(0, max_value, 3200).astype(np.uint16).reshape(40, 80)
    path = write_file(tmp_path / "images/val/a.png", encode_image(ramp))
    assert load_dataset(tmp_path).bit_depth == bit_depth
    assert read_image(path, bit_depth).max() == round(max_value * 255 / (2**bit_depth - 1))


@pytest.mark.parametrize("suffix", [".jpg", ".png"])
def test_truncated_image_raises_at_load(tmp_path, suffix):
    for image in list(write_yolo(tmp_path).rglob("*.png")):
        image.unlink()
        write_image(image.with_suffix(suffix))
    write_file(tmp_path / f"images/train/c{suffix}", encode_image(make_image("c"), suffix)[:-500])
    with pytest.raises(InspectionError, match=f"c{suffix} is damaged"):
        load_dataset(tmp_path)


def test_image_labelled_in_second_format_is_not_good(tmp_path):
    write_file(write_ten_images(tmp_path) / "data.yaml", "unlabelled: good")
    write_file(tmp_path / "images/9.xml", make_voc_document("9", [BOX]))
    assert get_boxes_by_stem(load_dataset(tmp_path))["9"] == [BOX]


def test_misnamed_label_files_raise_when_unlabelled_are_good(tmp_path):
    write_file(write_ten_images(tmp_path) / "data.yaml", "unlabelled: good")
    write_image(tmp_path / "preview.png")
    assert "lost labels" not in {issue.kind for issue in validate_dataset(tmp_path).issues}
    write_image(tmp_path / "images/night/e.png")
    write_file(tmp_path / "labels/night/e.png.txt", ROW)
    with pytest.raises(FlawlineError, match=r"e\.png\.txt has labels"):
        load_dataset(tmp_path)


def test_label_file_matching_two_images_raises(tmp_path):
    write_image(write_yolo(tmp_path) / "images/train/b.jpg", "another part")
    with pytest.raises(FlawlineError, match=r"b\.txt could describe .*b\.jpg or .*b\.png"):
        load_dataset(tmp_path)


def test_yaml_may_rename_but_not_reorder_classes(tmp_path):
    for names in ("Delle\nscratch\n", "凹痕\n划痕\n".encode("gbk")):
        write_file(write_yolo(tmp_path) / "labels/train/classes.txt", names)
        assert get_boxes_by_stem(load_dataset(tmp_path)) == PARTS
    write_file(tmp_path / "labels/train/classes.txt", "scratch\ndent\n")
    with pytest.raises(FlawlineError, match=r"classes\.txt gives 'scratch' the id 0, but .*data\.yaml gives it 1"):
        load_dataset(tmp_path)


def test_multiple_keys_for_one_split_are_merged(tmp_path):
    write_file(tmp_path / "data.yaml", (write_yolo(tmp_path) / "data.yaml").read_text() + "train2: images/more")
    write_image(tmp_path / "images/more/e.png")
    write_file(tmp_path / "labels/more/e.txt", ROW)
    assert get_boxes_by_stem(load_dataset(tmp_path)) == {**PARTS, "e": [BOX]}
