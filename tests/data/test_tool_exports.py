"""The details of CVAT XML, Label Studio JSON and CSV."""

import numpy as np
import pytest

from flawline.core.errors import FlawlineError
from flawline.data.formats.label_studio_brush import decode_brush_mask
from flawline.data.loader import load_dataset
from tests.data import writers
from tests.data.writers import PARTS, get_boxes_by_stem, get_issue_kinds, write_file, write_image

DENT = ("dent", 10, 5, 30, 15)


def write_cvat_shapes(root, shapes):
    shapes_by_stem = {stem: writers.format_cvat_boxes(boxes) for stem, boxes in PARTS.items()}
    write_file(root / "annotations.xml", writers.make_cvat_document({**shapes_by_stem, "a": shapes}))
    return writers.write_images(root)


def write_label_studio_task(root, task):
    return writers.write_label_studio(root, [task, *writers.make_label_studio_tasks()[1:]])


def encode_brush_mask(mask):
    """Repeated runs only, with 8-bit values and 16-bit lengths."""
    values = np.repeat(mask.ravel() * 255, 4)
    runs = np.split(values, np.flatnonzero(np.diff(values)) + 1)
    bits = f"{len(values):032b}{7:05b}{'1' * 16}" + "".join(f"100{len(run) - 1:016b}{run[0]:08b}" for run in runs)
    return np.packbits(list(map(int, bits))).tolist()


@pytest.mark.parametrize(
    "shape",
    [
        '<box label="dent" xtl="15" ytl="0" xbr="25" ybr="20" rotation="90.00"><attribute name="a">b</attribute></box>',
        '<polygon label="dent" points="10.00,5.00;30.00,9.00;12.00,15.00"/>',
        '<polyline label="dent" points="10.5,5.5;29.5,14.5"/>',
        '<ellipse label="dent" cx="20" cy="10" rx="5" ry="10" rotation="90"/>',
        '<mask label="dent" rle="0, 200" left="10" top="5" width="20" height="10"/><tag label="night"/>',
    ],
)
def test_cvat_shapes_become_bounding_boxes(tmp_path, shape):
    assert get_boxes_by_stem(load_dataset(write_cvat_shapes(tmp_path, shape)))["a"] == [DENT]


@pytest.mark.parametrize(
    "shape, expected",
    [('<tag label="NG"/>', None), ('<points label="dent" points="5,5"/>', None), ('<tag label="No defect"/>', [])],
)
def test_cvat_image_without_box_is_good_only_without_defect_marks(tmp_path, shape, expected):
    assert get_boxes_by_stem(load_dataset(write_cvat_shapes(tmp_path, shape))).get("a") == expected


@pytest.mark.parametrize(
    "shape, message",
    [
        ('<box label="dent" xtl="a" ytl="0" xbr="25" ybr="20"/>', r"image 'a\.png': `xtl` of <box> is 'a'"),
        ('<cuboid label="dent"/>', "does not read <cuboid>"),
        ('</image><track label="dent"/><image name="a.png">', "video tracks"),
    ],
)
def test_cvat_errors_name_cause(tmp_path, shape, message):
    with pytest.raises(FlawlineError, match=message):
        load_dataset(write_cvat_shapes(tmp_path, shape))


def test_cvat_subsets_define_splits(tmp_path):
    path = writers.write_cvat(tmp_path) / "annotations.xml"
    path.write_text(path.read_text().replace('"c.png"', '"c.png" subset="Validation"'))
    assert [sample.path.stem for sample in load_dataset(tmp_path).val] == ["c"]


@pytest.mark.parametrize(
    "value",
    [
        {"x": 37.5, "y": 12.5, "width": 12.5, "height": 50, "rotation": 90, "rectanglelabels": ["dent"]},
        {"points": [[12.5, 12.5], [37.5, 20], [20, 37.5]], "polygonlabels": ["dent"]},
        {"x": 25, "y": 25, "radiusX": 12.5, "radiusY": 12.5, "rotation": 0, "ellipselabels": ["dent"]},
        {"rle": encode_brush_mask(np.pad(np.ones((10, 20), int), ((5, 25), (10, 50)))), "brushlabels": ["dent"]},
    ],
    ids=["rotated", "polygon", "ellipse", "brush"],
)
def test_label_studio_regions_become_bounding_boxes(tmp_path, value):
    write_label_studio_task(tmp_path, writers.make_label_studio_task("a", [value]))
    assert get_boxes_by_stem(load_dataset(tmp_path))["a"] == [DENT]


def test_label_studio_joins_rectangle_and_labels_of_one_region(tmp_path):
    geometry = {"x": 12.5, "y": 12.5, "width": 25, "height": 25}
    task = writers.make_label_studio_task("a", [geometry, {**geometry, "labels": ["dent"]}])
    for item in task["annotations"][0]["result"]:
        item["id"] = "region"
    assert get_boxes_by_stem(load_dataset(write_label_studio_task(tmp_path, task)))["a"] == [DENT]


@pytest.mark.parametrize(
    "submissions",
    [[], [{"result": [], "was_cancelled": True}], [{"result": [{"value": {"choices": ["Defective"]}}]}]],
    ids=["predictions only", "skipped", "choice only"],
)
def test_label_studio_task_without_submitted_regions_is_not_good(tmp_path, submissions):
    task = writers.make_label_studio_tasks()[0]
    write_label_studio_task(tmp_path, {**task, "predictions": task["annotations"], "annotations": submissions})
    assert "a" not in get_boxes_by_stem(load_dataset(tmp_path, unlabelled="good"))
    assert get_issue_kinds(tmp_path) == ["unlabelled"]


@pytest.mark.parametrize("choice, expected", [("NG", None), ("OK", [])])
def test_label_studio_minimal_choice_decides_whether_empty_task_is_good(tmp_path, choice, expected):
    tasks = [{**task, "quality": choice} for task in writers.make_label_studio_minimal_tasks()]
    assert get_boxes_by_stem(load_dataset(writers.write_label_studio(tmp_path, tasks))).get("d") == expected


def test_label_studio_prefers_submission_with_boxes_unless_another_is_ground_truth(tmp_path):
    task = writers.make_label_studio_tasks()[0]
    task["annotations"].append({"result": []})
    assert get_boxes_by_stem(load_dataset(write_label_studio_task(tmp_path, task)))["a"] == PARTS["a"]
    task["annotations"][1]["ground_truth"] = True
    assert get_boxes_by_stem(load_dataset(write_label_studio_task(tmp_path, task)))["a"] == []


@pytest.mark.parametrize("file_stem", ["part 1 (top)", "0a1b2c3d-part_1_top"])
def test_label_studio_finds_image_by_original_or_uploaded_name(tmp_path, file_stem):
    task = writers.make_label_studio_task("part_1_top", [writers.make_label_studio_value(*DENT)])
    write_image(write_label_studio_task(tmp_path, task) / f"images/{file_stem}.png")
    assert get_boxes_by_stem(load_dataset(tmp_path))[file_stem] == [DENT]


def test_brush_mask_with_wrong_size_or_length_raises():
    encoded = encode_brush_mask(np.eye(4, dtype=int))
    with pytest.raises(ValueError, match="does not match 5 x 4"):
        decode_brush_mask(encoded, 5, 4)
    with pytest.raises(ValueError, match="truncated"):
        decode_brush_mask(encoded[:-4], 4, 4)


@pytest.mark.parametrize(
    "content",
    [
        "label_name,bbox_x,bbox_y,bbox_width,bbox_height,image_name,image_width,image_height\ndent,10,5,20,10,a.png,80,40",
        "images/a.png,10,5,30,15,dent\nimages/d.png,,,,,",
        "\ufeffsep=;\r\nImage;Class;X1;Y1;X2;Y2\r\n\r\na.png;dent;10,0;5,0;30,0;15,0\r\n;;;;;\r\n",
        "file\tlabel\tx\ty\twidth\theight\nC:\\line 3\\a.png\tdent\t10\t5\t20\t10".encode("utf-16"),
        "ImageID,LabelName,XMin,XMax,YMin,YMax\na,dent,0.125,0.375,0.125,0.375",
        "image,class,x_center,y_center,width,height\na.png,dent,0.25,0.25,0.25,0.25",
        'image_id,width,height,bbox,category\na,80,40,"[10, 5, 20, 10]",dent',
        "Line 3 defects\n\nfilename,class,xmin,ymin,xmax,ymax\na.png,dent,10,5,30,15",
    ],
    ids=["makesense", "retinanet", "excel", "utf-16", "open images", "center", "bbox", "title"],
)
def test_csv_column_conventions(tmp_path, content):
    write_file(writers.write_images(tmp_path) / "labels.csv", content)
    assert get_boxes_by_stem(load_dataset(tmp_path))["a"] == [DENT]


@pytest.mark.parametrize(
    "row, message",
    [
        ("a.png,80,40,dent,10,5,x,15", "'x' where a number is expected"),
        ("a.png,80,40,dent,10,5,,15", "'' where a number is expected"),
        ("a.png,80,40,dent,10,5,5,30,15", "9 fields"),
        ("a.png,80,40", "3 fields"),
        ("a.png,80,40,,10,5,30,15", "invalid class name"),
    ],
)
def test_csv_invalid_row_raises_with_line(tmp_path, row, message):
    path = writers.write_csv(tmp_path) / "_annotations.csv"
    path.write_text(path.read_text() + row)
    with pytest.raises(FlawlineError, match=rf"\.csv:8 has .*{message}"):
        load_dataset(tmp_path)


def test_csv_with_normalized_bare_xy_raises(tmp_path):
    write_file(writers.write_images(tmp_path) / "labels.csv", "image,class,x,y,w,h\na.png,dent,0.25,0.25,0.25,0.25")
    with pytest.raises(FlawlineError, match="a corner or a center"):
        load_dataset(tmp_path)


def test_csv_row_with_class_but_no_box_is_not_good(tmp_path):
    path = writers.write_csv(tmp_path) / "_annotations.csv"
    path.write_text(path.read_text().replace("d.png,80,40,", "d.png,80,40,dent"))
    assert "d" not in get_boxes_by_stem(load_dataset(tmp_path))


def test_csv_of_predictions_is_named_but_not_read(tmp_path):
    write_file(writers.write_images(tmp_path) / "out.csv", "image,class,x1,y1,x2,y2,score\na.png,dent,10,5,30,15,0.9")
    with pytest.raises(FlawlineError, match=r"no labels.*out\.csv"):
        load_dataset(tmp_path)
