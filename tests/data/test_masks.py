import cv2
import numpy as np
import pytest

from flawline.core.errors import FlawlineError
from flawline.core.image_io import encode_image
from flawline.data.loader import is_dataset, load_dataset
from flawline.data.mask_pixels import find_region_bounds, read_mask_intensity
from tests.data import writers
from tests.data.writers import PARTS, get_boxes_by_stem, get_issue_kinds, write_file, write_image, write_mask

SINGLE_CLASS_PARTS = {stem: sorted(("defect", *box[1:]) for box in boxes) for stem, boxes in PARTS.items()}


@pytest.mark.parametrize(
    "image_name, mask_name",
    [
        ("{}.jpg", "{}.png"),
        ("images/train/{}.jpg", "annotations/train/{}.png"),
        ("imgs/{}.bmp", "imgs/{}.png"),
        ("{}.png", "{}_GT.png"),
        ("kos01/{}.jpg", "kos01/{}_label.bmp"),
        ("part_{0}/{0}.png", "part_{0}/mask.png"),
        ("images/{}.jpg", "masks/{}/instance_1.png"),
        ("{0}/images/{0}.png", "{0}/masks/07a9bf1d75.png"),
    ],
)
def test_mask_layouts_without_class_names(tmp_path, image_name, mask_name):
    for stem, boxes in PARTS.items():
        write_image(tmp_path / image_name.format(stem))
        write_mask(tmp_path / mask_name.format(stem), boxes)
    assert get_boxes_by_stem(load_dataset(tmp_path)) == SINGLE_CLASS_PARTS
    assert get_issue_kinds(tmp_path) == []


@pytest.mark.parametrize(
    "directories, expected_classes",
    [(["crack", "pit", "free"], ["crack", "pit"]), (["lot1", "lot2", "lot3"], ["defect"])],
)
def test_directories_name_classes_of_masks_beside_images(tmp_path, directories, expected_classes):
    for directory, boxes in zip(directories, [PARTS["b"], PARTS["c"], []]):
        for index in range(3):
            write_image(tmp_path / directory / f"Imgs/{index}.jpg", (directory, index))
            write_mask(tmp_path / directory / f"Imgs/{index}.png", boxes if index else [])
    dataset = load_dataset(tmp_path)
    assert dataset.classes == expected_classes
    good_count = sum(not len(sample.boxes) for sample in dataset.train + dataset.val)
    assert good_count == (5 if expected_classes == ["defect"] else 3)  # a blank mask in a class directory is excluded


@pytest.mark.parametrize("is_binary", [False, True])
def test_png_copy_of_jpeg_is_not_mask(tmp_path, is_binary):
    image = (
        np.kron(np.eye(4, dtype=np.uint8) * 255, np.ones((10, 20), np.uint8)) if is_binary else writers.make_image(0)
    )
    for suffix in (".jpg", ".png"):
        write_file(tmp_path / f"a{suffix}", encode_image(image, suffix))
    assert not is_dataset(tmp_path)


@pytest.mark.parametrize("stroke, background", [(0, 0), (255, 0), (0, 255), (255, 255)])
def test_mask_in_alpha_channel(tmp_path, stroke, background):
    mask = np.full((40, 80, 4), (background,) * 3 + (0,), np.uint8)
    path = tmp_path / "mask.png"
    assert find_region_bounds(read_mask_intensity(str(write_file(path, encode_image(mask))))) == []
    mask[5:15, 10:30] = (stroke,) * 3 + (128,)
    assert find_region_bounds(read_mask_intensity(str(write_file(path, encode_image(mask))))) == [(10, 5, 30, 15)]


def test_opaque_alpha_channel_is_ignored(tmp_path):
    mask = np.full((40, 80, 4), (0, 0, 0, 255), np.uint8)
    mask[5:15, 10:30, 2] = 255
    path = write_file(tmp_path / "mask.png", encode_image(mask))
    assert find_region_bounds(read_mask_intensity(str(path))) == [(10, 5, 30, 15)]


@pytest.mark.parametrize("quality", [30, 75, 95, 100])
@pytest.mark.parametrize("value", [76, 255])
def test_jpeg_artifacts_add_no_boxes(quality, value):
    mask = cv2.ellipse(np.zeros((120, 200), np.uint8), (80, 60), (30, 12), 30, 0, 360, value, -1)
    cv2.line(mask, (130, 10), (190, 70), value, 2)
    compressed = cv2.imdecode(cv2.imencode(".jpg", mask, [cv2.IMWRITE_JPEG_QUALITY, quality])[1], 0)
    expected = find_region_bounds(mask)
    assert len(expected) == 2
    np.testing.assert_allclose(find_region_bounds(compressed), expected, atol=1)


@pytest.mark.parametrize("values", [(1, 1), (1, 3), (1, 255), (38, 255)])
def test_dark_region_beside_bright_region_is_kept(values):
    mask = np.zeros((40, 80), np.uint8)
    mask[5:8, 10:13], mask[5:15, 15:30] = values
    assert sorted(find_region_bounds(mask)) == [(10, 5, 13, 8), (15, 5, 30, 15)]


def test_voc_export_joins_rectangles_and_polygons(tmp_path):
    assert get_boxes_by_stem(load_dataset(writers.write_voc_segmentation(tmp_path, rectangle_count=1))) == PARTS


def test_voc_mask_of_xml_object_adds_no_box(tmp_path):
    writers.write_voc_segmentation(tmp_path)
    write_file(tmp_path / "Annotations/a.xml", writers.make_voc_document("a", [("dent", 9, 4, 31, 16)]))
    assert get_boxes_by_stem(load_dataset(tmp_path))["a"] == [("dent", 9, 4, 31, 16), PARTS["a"][1]]


def test_voc_masks_without_label_map_have_one_class(tmp_path):
    (writers.write_voc_segmentation(tmp_path) / "labelmap.txt").unlink()
    assert get_boxes_by_stem(load_dataset(tmp_path)) == SINGLE_CLASS_PARTS


def test_voc_label_map_without_colors_uses_standard_palette(tmp_path):
    mask = np.zeros((40, 80, 3), np.uint8)
    mask[5:15, 10:30], mask[20:24, 40:78] = (0, 0, 128), (0, 128, 0)
    write_file(tmp_path / "labelmap.txt", "background:::\ndent:::\nscratch:::\n")
    write_file(tmp_path / "SegmentationClass/a.png", encode_image(mask))
    write_image(tmp_path / "JPEGImages/a.png")
    assert get_boxes_by_stem(load_dataset(tmp_path)) == {"a": PARTS["a"]}


def test_voc_mask_with_unknown_color_raises(tmp_path):
    write_file(writers.write_voc_segmentation(tmp_path) / "labelmap.txt", "dent:250,50,83::")
    with pytest.raises(FlawlineError, match=r"\(51, 221, 255\) is not in labelmap.txt"):
        load_dataset(tmp_path)


def test_segmented_voc_file_is_not_good_part_without_its_mask(tmp_path):
    text = writers.make_voc_document("a", []).replace("<size>", "<segmented>1</segmented><size>")
    write_file(writers.write_voc_segmentation(tmp_path) / "Annotations/a.xml", text)
    assert get_boxes_by_stem(load_dataset(tmp_path)) == PARTS
    (tmp_path / "SegmentationClass/a.png").unlink()
    assert "a" not in get_boxes_by_stem(load_dataset(tmp_path))


def test_damaged_voc_mask_does_not_leave_good_part(tmp_path):
    for path in writers.write_voc_segmentation(tmp_path, rectangle_count=1).glob("SegmentationClass/*"):
        path.write_bytes(path.read_bytes()[:60])
    with pytest.raises(FlawlineError, match=r"SegmentationClass/a\.png"):
        load_dataset(tmp_path)
