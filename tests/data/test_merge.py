"""Several formats in one directory, several datasets, and labels that a model wrote."""

import json

import pytest

from flawline.core.errors import FlawlineError, InspectionError
from flawline.core.label_review import get_marker_path, write_marker
from flawline.data.check import check_dataset
from flawline.data.loader import load_dataset
from tests.data import writers
from tests.data.writers import PARTS, get_boxes_by_stem, get_issue_kinds, write_file, write_image

ROW = "0 0.5 0.5 0.25 0.5\n"
RUST = ("rust", 30, 10, 50, 30)


def write_archive(root, with_markers=True):
    """Two rejects with the model's labels, and an error frame, which has no label file."""
    write_file(root / "classes.txt", "rust\ndent\n")
    for stem, label_text in {"e": ROW, "f": ROW, "g": ""}.items():
        write_image(root / f"images/{stem}.png")
        if with_markers:
            write_marker(get_marker_path(root, f"{stem}.png"), label_text)
        if label_text:
            write_file(root / f"labels/{stem}.txt", label_text)
    return root


@pytest.mark.parametrize("writer", [writers.write_labelme, writers.write_cvat, writers.write_masks])
def test_yolo_directory_inside_another_format_is_also_read(tmp_path, writer):
    write_archive(writer(tmp_path) / "archive", with_markers=False)
    assert get_boxes_by_stem(load_dataset(tmp_path)) == {**PARTS, "e": [RUST], "f": [RUST]}


def test_nested_class_list_that_contradicts_yaml_raises(tmp_path):
    write_file(writers.write_yolo(tmp_path) / "data.yaml", "names: [dent, scratch]")
    write_archive(tmp_path / "archive", with_markers=False)
    with pytest.raises(FlawlineError, match=r"archive/classes\.txt gives 'dent' the id 1"):
        load_dataset(tmp_path)


def test_outdated_export_is_named_and_does_not_block_dataset(tmp_path):
    document = writers.make_coco_document({**PARTS, "deleted": PARTS["b"]})
    document["annotations"][0]["category_id"] = 99
    write_file(writers.write_yolo_flat(tmp_path) / "old.json", json.dumps(document))
    assert get_boxes_by_stem(load_dataset(tmp_path)) == PARTS
    assert get_issue_kinds(tmp_path) == ["unread labels"]


def test_image_with_defects_in_later_format_is_not_good(tmp_path):
    write_file(writers.write_yolo_flat(tmp_path) / "d.xml", writers.make_voc_document("d", PARTS["b"]))
    assert "d" not in get_boxes_by_stem(load_dataset(tmp_path))


@pytest.mark.parametrize(
    "name, content",
    [
        ("via_export.json", '{"e.png123": {"filename": "e.png", "regions": [{"shape_attributes": {"x": 1}}]}}'),
        ("images/train/e.png.json", '{"objects": [{"classTitle": "dent"}]}'),
        ("output.manifest", '{"source-ref": "s3://line/e.png", "bounding-box": {}}'),
        ("boxes.txt", "images/train/e.png 10,5,30,15,0"),
        ("e.mat", b"MATLAB"),
    ],
)
@pytest.mark.parametrize("directory", ["images/train", "good"])
def test_unread_label_file_is_named_and_its_image_is_not_good(tmp_path, name, content, directory):
    write_image(writers.write_yolo(tmp_path) / directory / "e.png")
    path = write_file(tmp_path / name, content)
    assert [issue.path for issue in check_dataset(tmp_path).issues if issue.kind == "unread labels"] == [str(path)]
    assert {path.stem for path in load_dataset(tmp_path, unlabelled="good").paths} == set(PARTS)


def test_other_text_files_are_not_reported(tmp_path):
    write_file(writers.write_yolo(tmp_path) / "README.txt", "The labels are boxes. See a.png.")
    write_file(tmp_path / "images/val/a.json", '{"exposure": 12}')
    write_file(tmp_path / "notes.json", '{"categories": [], "info": {"contributor": "Label Studio"}}')
    write_file(tmp_path / "label-studio.xml", '<View><RectangleLabels><Label value="dent"/></RectangleLabels></View>')
    assert get_issue_kinds(tmp_path, exhaustive=True) == []


@pytest.mark.parametrize(
    "writer", [writers.write_yolo, writers.write_yolo_lists, writers.write_coco, writers.write_csv]
)
def test_labelled_gif_is_refused_for_its_format(tmp_path, writer):
    image_path = next(writer(tmp_path).rglob("b.png"))
    image_path.rename(image_path.with_suffix(".gif"))
    for path in (path for path in tmp_path.rglob("*") if path.suffix in (".txt", ".json", ".csv")):
        path.write_text(path.read_text().replace("b.png", "b.gif"))
    with pytest.raises(InspectionError, match=r"b\.gif is a GIF image"):
        load_dataset(tmp_path)


def test_datasets_are_joined_by_class_name_and_keep_their_splits(tmp_path):
    first, second = writers.write_yolo(tmp_path / "first"), write_archive(tmp_path / "second", with_markers=False)
    write_image(second / "images/copy.png", "b")
    write_file(second / "labels/copy.txt", "1 0.5 0.5 0.25 0.5")
    dataset = load_dataset([first, str(second), first / "data.yaml"])
    assert dataset.classes == ["dent", "scratch", "rust"] and dataset.roots == [first, second]
    boxes = get_boxes_by_stem(dataset)
    assert {stem: boxes[stem] for stem in "abcdef"} == {**PARTS, "e": [RUST], "f": [RUST]}
    val_stems = {sample.path.stem for sample in dataset.val}
    assert "a" in val_stems and not val_stems & {"b", "copy"}
    assert (dataset.val[0].size_hw, dataset.val[0].bit_depth) == (dataset.metadata[dataset.val[0].path].size_hw, 8)
    assert dataset.val[0].size_hw == (writers.HEIGHT, writers.WIDTH)


def test_directory_of_good_images_can_be_added(tmp_path, cli):
    paths = [writers.write_coco(tmp_path / "first"), write_image(tmp_path / "passed/e.png").parent]
    assert cli("check", *paths).exit_code == 2
    splits = json.loads(cli("check", *paths, "--unlabelled", "good", "--json").stdout)["splits"].values()
    assert sum(split["good"] for split in splits) == 2


def test_unreviewed_labels_are_excluded_until_edited_or_accepted(tmp_path):
    archive = write_archive(tmp_path / "archive")
    paths = [writers.write_voc(tmp_path / "first"), archive]
    write_file(archive / "labels/e.txt", ROW.replace("\n", "\r\n"))
    assert get_boxes_by_stem(load_dataset(paths, unlabelled="good")) == PARTS
    assert get_boxes_by_stem(load_dataset([paths[0], archive / "images"], unlabelled="good")) == PARTS
    assert sum(split.unreviewed for split in check_dataset(paths).splits.values()) == 3
    with pytest.raises(FlawlineError, match=r"no reviewed box.*deleting its marker"):
        load_dataset(archive)
    write_file(archive / "labels/e.txt", "")
    get_marker_path(archive, "f.png").unlink()
    assert get_boxes_by_stem(load_dataset(paths, unlabelled="good")) == {**PARTS, "e": [], "f": [RUST]}


def test_reviewed_export_replaces_unreviewed_labels(tmp_path):
    shapes = {"e": writers.format_cvat_boxes(PARTS["b"]), "g": ""}
    write_file(write_archive(tmp_path) / "reviewed.xml", writers.make_cvat_document(shapes))
    predicted = {"e": "", "f": writers.format_cvat_boxes([RUST])}
    write_file(
        tmp_path / "annotations.xml", writers.make_cvat_document(predicted, "<generator>flawline predict</generator>")
    )
    assert get_boxes_by_stem(load_dataset(tmp_path)) == {"e": PARTS["b"], "g": []}
    assert get_issue_kinds(tmp_path) == ["unreviewed"]


def test_single_class_checkpoint_accepts_every_class(tmp_path):
    dataset = load_dataset(writers.write_yolo(tmp_path), ["item"])
    assert dataset.classes == ["item"] and dataset.val[0].class_ids.tolist() == [0, 0]
