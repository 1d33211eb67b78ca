"""Images that must not be trained on as they are labelled."""

import numpy as np
import pytest

from flawline.core.errors import FlawlineError
from flawline.core.image_io import encode_image
from flawline.data.loader import load_dataset
from tests.data import writers
from tests.data.writers import PARTS, get_boxes_by_stem, write_file, write_image

MODEL_ROW = "0 0.500000 0.500000 0.250000 0.500000\n"
BOX = ("dent", 30, 10, 50, 30)


def write_frame(root, stem, label_text):
    write_file(root / "classes.txt", "dent\n")
    write_image(root / f"images/{stem}.png")
    if label_text is not None:
        write_file(root / f"labels/{stem}.txt", label_text)


@pytest.mark.parametrize(
    "stem, label_text, expected_boxes",
    [
        ("20260101T120000.000001Z_fail_1", MODEL_ROW, None),
        ("20260101T120000.000001Z_near_1", MODEL_ROW.replace("\n", "\r\n"), None),
        ("20260101T120000.000001Z_error_1", None, None),
        ("20260101T120000.000001Z_fail_1", "", []),
        ("20260101T120000.000001Z_fail_1", "0 0.5 0.5 0.25 0.5", [BOX]),
        ("reviewed_20260101T120000.000001Z_fail_1", MODEL_ROW, [BOX]),
        ("20260101T120000-000001Z_fail_1", MODEL_ROW, [BOX]),  # the current archive, after its marker was deleted
    ],
)
def test_archive_without_markers_is_excluded_until_reviewed(tmp_path, caplog, stem, label_text, expected_boxes):
    write_frame(tmp_path / "archive", stem, label_text)
    dataset = load_dataset([writers.write_voc(tmp_path / "first"), tmp_path / "archive"], unlabelled="good")
    assert get_boxes_by_stem(dataset).get(stem) == expected_boxes
    assert ("`reviewed_`" in caplog.text) == (expected_boxes is None)


@pytest.mark.parametrize("good_writer", [writers.write_yolo_flat, writers.write_voc, writers.write_cvat])
def test_defect_tag_excludes_image_that_another_file_labels_good(tmp_path, good_writer):
    write_file(good_writer(tmp_path) / "tags.xml", writers.make_cvat_document({"d": '<tag label="scratch"/>'}))
    assert get_boxes_by_stem(load_dataset(tmp_path)) == {stem: PARTS[stem] for stem in "abc"}


def test_third_format_does_not_make_conflicting_image_good(tmp_path):
    write_file(writers.write_yolo_flat(tmp_path) / "d.xml", writers.make_voc_document("d", PARTS["b"]))
    write_file(tmp_path / "boxes.csv", "filename,class,xmin,ymin,xmax,ymax\nd.png,,,,,\n")
    assert "d" not in get_boxes_by_stem(load_dataset(tmp_path))


def write_12_bit_dataset(root, shifts):
    for index, shift in enumerate(shifts):
        pixels = np.random.default_rng(index).integers(0, 4096, (40, 80), np.uint16) << shift
        write_file(root / f"images/{index}.png", encode_image(pixels))
        write_file(root / f"labels/{index}.txt", MODEL_ROW)
    return root


@pytest.mark.parametrize("shifts", [[0, 0, 0, 0, 4], [4, 4, 4, 0, 0]], ids=["one raises the depth", "many are dark"])
def test_misaligned_16_bit_files_are_refused(tmp_path, shifts):
    with pytest.raises(FlawlineError, match=r"4\.png is aligned unlike the others"):
        load_dataset(write_12_bit_dataset(tmp_path, shifts))


@pytest.mark.parametrize("shifts, bit_depth", [([0] * 5, 12), ([4] * 5, 16), ([4, 4, 4, 4, 0], 16)])
def test_16_bit_files_load_if_none_changes_the_others(tmp_path, shifts, bit_depth):
    assert load_dataset(write_12_bit_dataset(tmp_path, shifts)).bit_depth == bit_depth


def test_file_rescaled_to_16_bits_is_refused_but_bright_defect_is_not(tmp_path):
    root = write_12_bit_dataset(tmp_path, [0] * 5)
    pixels = np.random.default_rng(0).integers(0, 4096, (40, 80), np.uint16)
    write_file(root / "images/4.png", encode_image(pixels << 4 | pixels >> 8))
    with pytest.raises(FlawlineError, match=r"4\.png is aligned unlike the others"):
        load_dataset(root)
    pixels[:10, :10] = 65535
    write_file(root / "images/4.png", encode_image(pixels))
    assert load_dataset(root).bit_depth == 16


def test_copy_of_image_excluded_for_defect_tag_is_not_good(tmp_path, caplog):
    write_file(writers.write_yolo_flat(tmp_path) / "tags.xml", writers.make_cvat_document({"d": '<tag label="dent"/>'}))
    write_file(tmp_path / "good/copy.png", next(tmp_path.rglob("d.png")).read_bytes())
    assert not load_dataset(tmp_path).good
    assert "copy.png is excluded, since it has no box but its duplicate" in caplog.text
