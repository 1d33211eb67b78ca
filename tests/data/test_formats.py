import json

import pytest

from flawline.core.errors import FlawlineError
from flawline.core.image_io import decode_image, encode_image
from flawline.data.loader import is_dataset, load_dataset
from tests.data import writers
from tests.data.writers import (
    CLASSES,
    FORMATS,
    PARTS,
    get_boxes_by_stem,
    get_issue_kinds,
    write_file,
    write_image,
    write_mask,
)


@pytest.mark.parametrize("writer", FORMATS)
def test_formats_load_identical_boxes_without_modifying_files(tmp_path, writer):
    root = writer(tmp_path / "検査 ライン")
    original_mtimes = {path: path.stat().st_mtime_ns for path in tmp_path.rglob("*")}
    dataset = load_dataset(root)
    assert is_dataset(root)
    assert dataset.classes == CLASSES
    assert get_boxes_by_stem(dataset) == PARTS
    assert dataset.train and dataset.val
    assert get_issue_kinds(root) == []
    assert original_mtimes == {path: path.stat().st_mtime_ns for path in tmp_path.rglob("*")}


@pytest.mark.parametrize("writer", FORMATS)
def test_class_ids_follow_model_class_names(tmp_path, writer):
    dataset = load_dataset(writer(tmp_path), ["rust", "scratch", "dent"])
    assert dataset.classes == ["rust", "scratch", "dent"]
    assert get_boxes_by_stem(dataset) == PARTS
    with pytest.raises(FlawlineError, match=r"\['dent'\], but the model's classes are \['Dent', 'scratch'\]"):
        load_dataset(tmp_path, ["Dent", "scratch"])


@pytest.mark.parametrize(
    "writer",
    [writers.write_coco, writers.write_voc, writers.write_labelme, writers.write_cvat, writers.write_label_studio],
)
def test_truncated_label_file_raises(tmp_path, writer):
    file = min(path for path in writer(tmp_path).rglob("*") if path.suffix in (".json", ".xml"))
    file.write_bytes(file.read_bytes()[:70])
    with pytest.raises(FlawlineError, match=f"{file.name} cannot be parsed"):
        load_dataset(tmp_path)


def test_is_dataset_rejects_image_directories(tmp_path):
    writers.write_yolo(tmp_path)
    write_image(tmp_path / "good/a.png", "the same part, repaired")
    write_file(tmp_path / "good/a.json", '{"exposure": 12}')
    write_file(tmp_path / "good/notes.txt", "from line 3")
    assert not any(is_dataset(tmp_path / name) for name in ["good", "images", "images/train", "images/val/a.png"])
    assert load_dataset(tmp_path).good == [tmp_path / "good/a.png"]


def test_coco_splits_may_reuse_file_names(tmp_path):
    for split, boxes in [("train", PARTS["a"]), ("val", PARTS["c"])]:
        write_image(tmp_path / f"{split}2017/1.png", split)
        write_file(
            tmp_path / f"annotations/instances_{split}2017.json", json.dumps(writers.make_coco_document({"1": boxes}))
        )
    dataset = load_dataset(tmp_path)
    assert [(sample.path.parent.name, sample.class_ids.tolist()) for sample in dataset.train + dataset.val] == [
        ("train2017", [0, 1]),
        ("val2017", [0, 0]),
    ]


@pytest.mark.parametrize(
    "change, message",
    [
        (lambda document: document["annotations"][1].update(category_id=0), r"annotations\[1\]: its category_id 0"),
        (lambda document: document["annotations"][1].update(image_id=77), "image_id 77"),
        (lambda document: document["annotations"][1].update(bbox=[0.1, 0.1, 0.5, 0.5]), "in fractions"),
        (lambda document: document["images"][1].update(id=0), "image id 0 is used twice"),
        (lambda document: document["images"][0].update(width=40, height=80), "made for 40 x 80 pixels.*EXIF"),
    ],
)
def test_coco_errors_name_invalid_field(tmp_path, change, message):
    document = writers.make_coco_document(PARTS)
    change(document)
    write_file(writers.write_coco(tmp_path) / "annotations/instances.json", json.dumps(document))
    with pytest.raises(FlawlineError, match=message):
        load_dataset(tmp_path)


def test_coco_uses_polygon_without_bbox(tmp_path):
    document = writers.make_coco_document(PARTS)
    document["annotations"][0].update(bbox=[], segmentation=[[10, 5, 12, 9, 11, 9], [30, 15, 28, 14, 29, 12]])
    write_file(writers.write_coco(tmp_path) / "annotations/instances.json", json.dumps(document))
    assert get_boxes_by_stem(load_dataset(tmp_path)) == PARTS


def test_image_names_do_not_resolve_outside_dataset(tmp_path):
    write_image(tmp_path / "secret.png")
    document = writers.make_coco_document({**PARTS, "../../secret": [], str(tmp_path / "secret"): []})
    root = writers.write_coco(tmp_path / "dataset")
    write_file(root / "annotations/instances.json", json.dumps(document))
    assert get_boxes_by_stem(load_dataset(root)) == PARTS
    assert get_issue_kinds(root) == ["orphan", "orphan"]


def test_voc_image_sets_define_splits(tmp_path):
    writers.write_voc(tmp_path)
    for name, stems in {"train": "b\nc\n", "val": "a\n", "trainval": "a\nb\nc\n", "dent_val": "a 1\n"}.items():
        write_file(tmp_path / f"ImageSets/Main/{name}.txt", stems)
    dataset = load_dataset(tmp_path)
    assert [[sample.path.stem for sample in split] for split in (dataset.train, dataset.val)] == [["b", "c"], ["a"]]
    assert get_issue_kinds(tmp_path) == ["unlisted"]


@pytest.mark.parametrize("scale, size, expected_kinds", [(1, (0, 0), []), (3, (240, 120), ["resized"])])
def test_voc_handles_stale_filename_and_size(tmp_path, scale, size, expected_kinds):
    boxes = [(name, *(scale * value for value in corners)) for name, *corners in PARTS["a"]]
    write_file(writers.write_voc(tmp_path) / "Annotations/a.xml", writers.make_voc_document("b", boxes, size))
    assert get_boxes_by_stem(load_dataset(tmp_path)) == PARTS
    assert get_issue_kinds(tmp_path) == expected_kinds


def test_xml_entities_raise(tmp_path):
    write_file(
        writers.write_voc(tmp_path) / "Annotations/a.xml", '<!DOCTYPE a [<!ENTITY x "y">]><annotation>&x;</annotation>'
    )
    with pytest.raises(FlawlineError, match="entities"):
        load_dataset(tmp_path)


def test_ambiguous_image_stem_raises(tmp_path):
    write_image(writers.write_voc(tmp_path) / "other/a.png", "another image")
    with pytest.raises(FlawlineError, match=r"a\.xml could describe"):
        load_dataset(tmp_path)


def test_labelme_converts_shapes_to_bounding_boxes(tmp_path):
    shapes = [
        {"label": "dent", "points": [[20, 20], [23, 24]], "shape_type": "circle"},
        {"label": "scratch", "points": [[5, 9], [70, 9]], "shape_type": "line"},
        {"label": "dent", "points": [[40, 1], [42, 3], [41, 4]], "group_id": 0},
        {"label": "dent", "points": [[50, 5], [52, 7], [51, 8]], "group_id": 0},
    ]
    write_file(writers.write_labelme(tmp_path) / "a.json", json.dumps(writers.make_labelme_document("a", shapes)))
    expected = [("dent", 15, 15, 25, 25), ("dent", 40, 1, 52, 8), ("scratch", 4.5, 8.5, 70.5, 9.5)]
    assert get_boxes_by_stem(load_dataset(tmp_path))["a"] == expected


def test_image_with_only_point_label_is_excluded(tmp_path):
    shapes = [{"label": "dent", "points": [[20, 20]], "shape_type": "point"}]
    write_file(writers.write_labelme(tmp_path) / "a.json", json.dumps(writers.make_labelme_document("a", shapes)))
    assert "a" not in get_boxes_by_stem(load_dataset(tmp_path))
    assert get_issue_kinds(tmp_path) == ["empty box"]


def test_mvtec_layout_resolves_repeated_stems_and_pools_splits(tmp_path):
    for directory in ["train/good", "test/good", "test/dent", "test/scratch"]:
        for index in range(3):
            write_image(tmp_path / directory / f"00{index}.png", (directory, index))
    for index in range(3):
        write_mask(tmp_path / f"ground_truth/dent/00{index}_mask.png", PARTS["c"])
        write_mask(tmp_path / f"ground_truth/scratch/00{index}_mask.png", PARTS["b"] if index else [])
    dataset = load_dataset(tmp_path)
    for split in (dataset.train, dataset.val):
        directory_classes = {(sample.path.parent.name, *sample.class_ids) for sample in split}
        assert directory_classes == {("good",), ("dent", 0, 0), ("scratch", 1)}
    assert len(dataset.train + dataset.val) == 11  # the scratch with a blank mask is left out


def test_cvat_rotation_attribute_gives_bounding_box(tmp_path):
    document = writers.make_coco_document(PARTS)
    document["annotations"][0]["attributes"] = {"occluded": False, "rotation": 90.0}
    write_file(writers.write_coco(tmp_path / "coco") / "annotations/instances.json", json.dumps(document))
    angle = "<attributes><attribute><name>rotation</name><value>270.0</value></attribute></attributes>"
    text = writers.make_voc_document("a", PARTS["a"]).replace("</object>", f"{angle}</object>", 1)
    write_file(writers.write_voc(tmp_path / "voc") / "Annotations/a.xml", text)
    for name in ("coco", "voc"):
        assert get_boxes_by_stem(load_dataset(tmp_path / name))["a"] == [("dent", 15, 0, 25, 20), PARTS["a"][1]]


def test_inverted_masks_raise(tmp_path):
    for mask in writers.write_masks(tmp_path).rglob("*_mask.png"):
        write_file(mask, encode_image(255 - decode_image(mask)))
    write_mask(tmp_path / "ground_truth/scratch/b_mask.png", [("scratch", 0, 0, 80, 40)])
    with pytest.raises(FlawlineError, match="background black"):
        load_dataset(tmp_path)
