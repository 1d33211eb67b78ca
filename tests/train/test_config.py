import numpy as np
import pytest

from flawline.core.errors import FlawlineError
from flawline.core.image_io import encode_image
from flawline.data.dataset import Sample
from flawline.model.architecture import Architecture
from flawline.train.assigner import compute_max_box_side
from flawline.train.auto_config import resolve_config
from flawline.train.config import TrainingConfig, validate_settings
from flawline.train.dataset_statistics import DatasetStatistics
from tests.train.helpers import parse_config


def test_parse_sets_training_and_network_keys():
    parsed = parse_config(["epochs=20", "imgsz=200x96", "levels=P2-P4", "project=on", " Reg-Max = 8", "lr=1e-3"])
    assert (parsed.epochs, parsed.imgsz, parsed.lr) == (20, (96, 224), 0.001)
    assert parsed.network == {"levels": (2, 4), "project": True, "reg_max": 8}


@pytest.mark.parametrize(
    ("pair", "message"),
    [
        ("fusoin=add", "Did you mean 'fusion'"),
        ("model=yolo11n.pt", "Did you mean 'yolo11n'"),
        ("zzz=1", "Choose from model"),
        ("fusion=sum", "Choose from concat, add"),
        ("epochs", "key=value"),
        ("epochs=0", "epochs cannot be '0'"),
        ("minutes=nan", "minutes cannot be"),
        ("levels=2,3,5", "without gaps"),
        ("levels=1-5", "within 2 to 5"),
        ("width=100", "at most 4"),
        ("crop=100", "multiple of 32"),
    ],
)
def test_invalid_setting_error_names_valid_values(pair, message):
    with pytest.raises(FlawlineError, match=message):
        parse_config([pair])


def test_keywords_parse_like_command_line_text(tmp_path):
    keywords = {"imgsz": (200, 96), "levels": [2, 3, 4], "tile": False, "lr": 1e-5, "good": tmp_path, "epochs": None}
    texts = {"imgsz": "200x96", "levels": "2-4", "tile": "off", "lr": ".00001", "good": str(tmp_path)}
    assert validate_settings(keywords) == validate_settings(texts)


@pytest.mark.parametrize(
    "values", [{"epochs": -1}, {"epochs": True}, {"epochs": [1, 2]}, {"init": 3}, {"imgsz": 0}, {"seed": 0.5}]
)
def test_invalid_keyword_is_refused(values):
    with pytest.raises(FlawlineError):
        validate_settings(values)


def test_settings_override_config_file(tmp_path):
    path = tmp_path / "neck.yaml"
    path.write_bytes("\ufeff# a narrow neck\r\nmodel: n\r\nlevels: [2, 4]\r\nproject: yes\r\nepochs: 5\r\n".encode())
    parsed = parse_config(["epochs=7", "imgsz=96x64", "good=a: #b"], path)
    assert parsed == parse_config(["model=n", "levels=2-4", "project=on", "epochs=7", "imgsz=96x64", "good=a: #b"])
    path.write_text(parsed.to_yaml())
    assert parse_config([], path) == parsed
    path.write_text("width: 0.25\nepochs: 5")
    assert parse_config(["model=s", "minutes=3"], path) == TrainingConfig(model="s", minutes=3)


@pytest.mark.parametrize("text", ["- epochs", "epochs: [1, 2]", "epochs: {", "epoks: 3"])
def test_invalid_config_file_error_names_path(tmp_path, text):
    (tmp_path / "neck.yaml").write_text(text)
    with pytest.raises(FlawlineError, match=r"neck\.yaml"):
        parse_config([], tmp_path / "neck.yaml")


@pytest.fixture
def resolve_for_image(tmp_path, caplog):
    """Resolves the configuration for uniform images of one size, each with one box of one size."""
    caplog.set_level("INFO", "flawline")

    def resolve_for_sizes(image_wh, box_wh, *pairs, gray_level=128):
        (tmp_path / "a.png").write_bytes(encode_image(np.full(image_wh[::-1], gray_level, np.uint8)))
        sample = Sample(tmp_path / "a.png", np.float32([[0, 0, *np.divide(box_wh, image_wh)]]), np.array([0]))
        return resolve_config(parse_config(pairs), DatasetStatistics([sample] * 2, 8), None)

    return resolve_for_sizes


@pytest.mark.parametrize(
    ("image", "box", "size_hw"),
    [
        ((200, 200), (90, 90), (224, 224)),
        ((1920, 1080), (200, 200), (384, 640)),
        ((1920, 1080), (24, 24), (544, 960)),
        ((4000, 3000), (10, 10), (640, 640)),  # in tiles
    ],
)
def test_input_size_preserves_aspect_ratio_and_defect_size(resolve_for_image, caplog, image, box, size_hw):
    assert resolve_for_image(image, box).imgsz == size_hw
    assert f"imgsz={size_hw[1]}x{size_hw[0]}: the images" in caplog.text


@pytest.mark.parametrize(
    ("second_box", "second_class_id", "expected_iou"),
    [
        ([0.5, 0.5, 1, 1], 0, 0.5),
        ([0, 0, 0.5, 0.25], 0, 0.6),  # an IoU of 0.5, plus the margin
        ([0, 0, 0.5, 0.45], 0, 0.7),
        ([0, 0, 0.5, 0.45], 1, 0.5),  # NMS never compares two classes
    ],
)
def test_nms_iou_stays_above_overlap_of_labels(tmp_path, second_box, second_class_id, expected_iou):
    (tmp_path / "a.png").write_bytes(encode_image(np.full((64, 64), 128, np.uint8)))
    sample = Sample(tmp_path / "a.png", np.float32([[0, 0, 0.5, 0.5], second_box]), np.array([0, second_class_id]))
    frequent_class_sample = Sample(sample.path, sample.boxes[:1], np.array([2]))
    statistics = DatasetStatistics([sample, Sample.from_good_image(sample.path), *[frequent_class_sample] * 1000], 8)
    assert resolve_config(parse_config([]), statistics, None).nms_iou == expected_iou
    assert resolve_config(parse_config([]), statistics, None, initial_nms_iou=0.65).nms_iou == max(0.65, expected_iou)
    assert resolve_config(parse_config(["nms_iou=0.45"]), statistics, None).nms_iou == 0.45


def test_crops_end_flips_early_and_whole_images_get_late_mosaics(resolve_for_image):
    cropped, whole = resolve_for_image((640, 640), (8, 8)), resolve_for_image((640, 640), (300, 300))
    assert (cropped.flip_until, cropped.mosaic) == (0.8, 0)
    assert (whole.flip_until, whole.mosaic, whole.mosaic_after) == (None, 0.5, 10)
    assert resolve_for_image((640, 640), (300, 300), "mosaic=0.3").mosaic_after is None


def test_small_defects_default_to_p2_and_crops(resolve_for_image):
    tiny, large, explicit = (
        resolve_for_image((640, 640), (8, 8)),
        resolve_for_image((640, 640), (300, 300)),
        resolve_for_image((640, 640), (8, 8), "levels=3-5", "crop=0"),
    )
    assert (tiny.network["levels"], tiny.crop) == ((2, 4), 128)
    assert (large.network["levels"], large.crop) == (explicit.network["levels"], explicit.crop) == ((3, 5), 0)


def test_reg_max_covers_longest_box_or_warns(resolve_for_image, caplog):
    assert compute_max_box_side(resolve_for_image((1280, 1280), (1200, 6), "imgsz=1280").network["reg_max"], 32) >= 1280
    assert resolve_for_image((640, 640), (600, 6)).network["reg_max"] == 16
    assert "truncated" not in caplog.text
    assert resolve_for_image((1280, 1280), (1200, 6), "imgsz=1280", "reg_max=16").network["reg_max"] == 16
    assert "truncated" in caplog.text


def test_model_name_selects_family_and_keeps_attention(resolve_for_image):
    network = resolve_for_image((640, 640), (20, 20), "model=YOLO26m").network
    assert Architecture(1, **network) == Architecture(1, 0.5, 1, 512, reg_max=1, family="yolo26", nested_blocks=True)
    assert resolve_for_image((640, 640), (20, 20), "model=x", "family=yolo11").network["width"] == 1.5


def test_rotation_is_disabled_for_oriented_classes(resolve_for_image):
    assert [resolve_for_image((640, 640), box).flip for box in ((20, 24), (8, 30), (300, 300))] == [
        "all",
        "both",
        "both",
    ]


def test_binary_images_disable_photometric_and_scale_jitter(resolve_for_image):
    assert (
        resolve_for_image((640, 640), (20, 20), gray_level=255).zoom == 0 < resolve_for_image((640, 640), (20, 20)).zoom
    )
    assert (
        resolve_for_image((64, 64), (20, 20), gray_level=255).light == 0 < resolve_for_image((64, 64), (20, 20)).light
    )
