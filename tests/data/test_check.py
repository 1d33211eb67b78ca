import json
import os
import sys

import cv2
import numpy as np
import pytest

from flawline.core.errors import FlawlineError
from flawline.core.image_io import decode_image, encode_image
from flawline.data.check import check_dataset
from tests.data.writers import write_file, write_image, write_yolo


@pytest.mark.parametrize(
    "directory, images, boxes, splits",
    [
        ("deeppcb", 1250, 8454, [(1000, 6873), (250, 1581)]),
        ("neu-det", 1800, 4189, [(1620, 3743), (180, 446)]),
        ("lpbf", 455, 13556, [(281, 6530), (87, 3067), (87, 3959)]),
        ("formats/roboflow-polygons", 24, 24, None),
        ("formats/moved-yaml", 24, 76, None),
        ("formats/labelme", 28, 22, None),
        ("formats/voc", 24, 68, None),
        ("formats/large-voc", 3, 9, None),
    ],
)
def test_check_reports_published_counts(cli, shared, directory, images, boxes, splits):
    result = cli("check", shared / "data" / directory, "--json")
    report = json.loads(result.stdout)
    assert result.exit_code == 0
    assert list(report)[:3] == ["images", "boxes", "classes"]
    assert (report["images"], report["boxes"]) == (images, boxes)
    assert splits in (None, [(split["images"], split["boxes"]) for split in report["splits"].values()])


def test_check_reports_file_line_and_remedy(cli, tmp_path):
    write_file(write_yolo(tmp_path) / "labels/val/a.txt", "0 0.5 0.5 0.1 0.1\n0 320 240 50 50")
    write_file(tmp_path / "labels/train/lost.txt", "")
    write_file(tmp_path / "images/train/d.png", "not an image")
    write_image(tmp_path / "images/val/again.png", "b")
    write_file(tmp_path / "labels/val/again.txt", "1 0.5 0.5 0.1 0.1")
    result = cli("check", tmp_path, "--json")
    issues = json.loads(result.stdout)["problems"]
    assert result.exit_code == 2
    assert [
        (issue["severity"], issue["kind"], os.path.relpath(issue["file"], tmp_path), issue["line"]) for issue in issues
    ] == [
        ("error", "unreadable image", "images/train/d.png", None),
        ("error", "bad box", "labels/val/a.txt", 2),
        ("warning", "orphan", "labels/train/lost.txt", None),
        ("warning", "duplicate picture", "images/val/again.png", None),
        ("warning", "missing class", ".", None),
    ]
    text = cli("check", tmp_path).stdout
    assert all(issue["remedy"] in text and issue["cause"] in text for issue in issues)


def test_check_exits_1_for_unreadable_image(cli, tmp_path):
    write_file(write_yolo(tmp_path) / "images/train/d.png", "")
    assert cli("check", tmp_path).exit_code == 1


def test_check_measures_boxes_at_input_size(cli, tmp_path):
    scratches = json.loads(cli("check", write_yolo(tmp_path), "--imgsz", "160", "--json").stdout)["by_class"][1]
    assert scratches["median_side"] == 12  # 4 and 8 pixels, at twice the size
    assert scratches["below_stride"] == {"4": 0, "8": 0, "16": 1, "32": 2}


def test_check_escapes_control_characters(cli, tmp_path):
    names = ["[bold]=傷", "../a\n\x1b[2J"]
    write_file(write_yolo(tmp_path / "dataset") / "data.yaml", f"names: {json.dumps(names)}")
    write_image(tmp_path / "dataset/images/train" / os.fsdecode(b"latin-\xe9.png"))
    text = cli("check", tmp_path / "dataset", "--out", tmp_path / "out").stdout
    assert "[bold]=傷" in text and r"../a\n\x1b[2J" in text and "latin-" in text
    assert json.loads(cli("check", tmp_path / "dataset", "--json").stdout)["classes"] == names


def test_contact_sheet_draws_boxes_at_label_coordinates(cli, tmp_path):
    root = write_yolo(tmp_path / "dataset")
    write_file(root / "images/train/b.png", encode_image(np.zeros((40, 80), np.uint8)))
    write_file(root / "labels/train/b.txt", "0 0.5 0.5 0.25 0.5")
    assert cli("check", root, "--out", tmp_path / "sheet.png").exit_code == 0
    cell = decode_image(tmp_path / "sheet.png")[:368, 324:644]  # after the good part
    image, caption = cell[80:240], cell[320:]
    assert np.flatnonzero(image[80].any(axis=1)).tolist() == [117, 202]  # 3 px outside the box from 120 to 199
    assert not image[40:120, 120:200].any()
    assert np.count_nonzero(image.any(axis=2)) == 4 * 85  # the outline alone, and no text
    assert caption[:16].any()


def test_contact_sheet_caption_shows_file_name(tmp_path):
    sheets = []
    for stem in ("first", "other"):
        write_image(tmp_path / stem / f"images/{stem}.png", "same pixels")
        write_file(tmp_path / stem / f"labels/{stem}.txt", "0 0.5 0.5 0.01 0.02")
        check_dataset(str(tmp_path / stem), out=str(tmp_path / f"{stem}.png"))
        sheets.append(decode_image(tmp_path / f"{stem}.png"))
    assert np.array_equal(sheets[0][:320], sheets[1][:320]) and not np.array_equal(*sheets)


def test_check_dataset_returns_errors_and_validates_keywords(tmp_path):
    write_file(write_yolo(tmp_path) / "labels/val/a.txt", "0 320 240 50 50")
    summary = check_dataset(str(tmp_path), imgsz=(160, 80))
    assert [(issue.kind, issue.line) for issue in summary.errors] == [("bad box", 1)]
    assert summary.input_hw == (80, 160) and len(repr(summary)) < 120
    for keywords in ({"imgsz": 0}, {"unlabelled": "bad"}, {"data": []}, {"data": 3}):
        with pytest.raises(FlawlineError, match=f"{next(iter(keywords))} cannot be"):
            check_dataset(**{"data": tmp_path, **keywords})


def test_contact_sheet_does_not_overwrite_dataset_image(cli, tmp_path):
    image = write_yolo(tmp_path) / "images/val/a.png"
    original_bytes = image.read_bytes()
    assert cli("check", tmp_path, "--out", image).exit_code == 2
    assert image.read_bytes() == original_bytes


def test_missing_extra_prints_pip_command(cli, tmp_path, monkeypatch):
    def raise_missing_torch(*arguments, **options):
        raise ModuleNotFoundError(name="torch")

    monkeypatch.setattr("flawline.data.check.validate_dataset", raise_missing_torch)
    result = cli("check", tmp_path)
    assert result.exit_code == 2
    assert sys.executable in result.stderr and '-m pip install "flawline[train]"' in result.stderr


def make_surface(seed):
    """A textured image with values from about 60 to 200."""
    return cv2.resize(np.random.default_rng(seed).uniform(60, 200, (10, 20)), (80, 40))


@pytest.mark.parametrize(
    "normal_scale, dtype, outlier, expected_cause",
    [
        (1, np.uint8, np.random.default_rng(0).integers(0, 4, (40, 80)), "is dark"),
        (256, np.uint16, make_surface(99) * 16, "aligned unlike the others"),
    ],
    ids=["lens cap", "low bits among high"],
)
def test_check_names_outliers(tmp_path, normal_scale, dtype, outlier, expected_cause):
    images = [(make_surface(index) * 16).astype(int) * normal_scale // 16 for index in range(12)]
    for index, image in enumerate([*images, outlier]):
        write_file(tmp_path / f"images/{index}.png", encode_image(image.astype(dtype)))
        write_file(tmp_path / f"labels/{index}.txt", "0 0.5 0.5 0.25 0.5")
    (issue,) = (issue for issue in check_dataset(tmp_path).warnings if issue.kind == "outlier")
    assert issue.path == str(tmp_path / "images/12.png") and expected_cause in issue.cause


def test_check_decodes_jpegs_and_skips_undecodable_ones_on_contact_sheet(tmp_path, cli):
    for stem in "ab":
        path = write_image(tmp_path / f"data/{stem}.jpg")
        write_file(path.with_suffix(".txt"), "0 0.5 0.5 0.25 0.5")
    path.write_bytes(path.read_bytes()[:-1500] + b"\xff\xd9")
    result = cli("check", tmp_path / "data", "--out", tmp_path / "sheet.png")
    assert result.exit_code == 1 and "b.jpg is damaged" in result.stdout
    assert (tmp_path / "sheet.png").exists()
