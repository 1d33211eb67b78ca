import pytest

from flawline.core.errors import FlawlineError
from flawline.core.image_io import read_image
from flawline.data.demo import generate_demo_dataset
from flawline.data.loader import load_dataset
from flawline.data.validation import validate_dataset


@pytest.mark.parametrize("size", [48, 96, 160])
def test_demo_dataset_has_no_issues_and_correct_class_colors(tmp_path, size):
    dataset = load_dataset(generate_demo_dataset(tmp_path, 16, 8, size))
    assert validate_dataset(tmp_path).issues == []
    assert (len(dataset.train), len(dataset.val), len(dataset.good)) == (16, 8, 8)
    assert [len(sample.boxes) for sample in dataset.train].count(0) == 2
    for sample in dataset.train:
        frame = read_image(sample.path, 8)
        for (x1, y1, x2, y2), class_id in zip(
            sample.get_pixel_labels(frame.shape).boxes.round().astype(int), sample.class_ids
        ):
            blue, _, red = frame[y1:y2, x1:x2].mean(axis=(0, 1))
            assert (red - blue > 30, blue - red > 30) == tuple(dataset.classes[class_id] == n for n in ("rust", "ink"))


def test_demo_generation_is_idempotent_and_preserves_other_files(tmp_path):
    generate_demo_dataset(tmp_path, 2, 1, 48)
    generate_demo_dataset(tmp_path, 2, 1, 48)
    (tmp_path / "data.yaml").write_text("mine")
    with pytest.raises(FlawlineError, match="already contains other files"):
        generate_demo_dataset(tmp_path, 2, 1, 48)
    assert (tmp_path / "data.yaml").read_text() == "mine"
