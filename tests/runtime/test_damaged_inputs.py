"""Seeded property tests: damage to a defective part's file or video never gives "pass"."""

import io

import numpy as np
import pytest
from PIL import Image

from tests.fakes.video import write_video

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:PIL")

SECTOR = 512
IMAGE_FORMATS = [
    ("jpg", {"format": "JPEG", "quality": 95}),
    ("jpg", {"format": "JPEG", "quality": 95, "progressive": True}),
    ("png", {"format": "PNG"}),
    ("bmp", {"format": "BMP"}),
    ("tif", {"format": "TIFF", "compression": "tiff_adobe_deflate"}),
    ("tif", {"format": "TIFF", "compression": "tiff_lzw"}),
    ("webp", {"format": "WEBP", "quality": 95}),
]


def generate_damaged_copies(content, rng):
    """Yield `content` with one sector zeroed, erased, randomized, deleted or doubled, and with its end lost."""
    for replace_sector in (
        lambda _: bytes(SECTOR),
        lambda _: b"\xff" * SECTOR,
        lambda _: rng.bytes(SECTOR),
        lambda _: b"",
        lambda sector: sector * 2,
    ):
        offset = int(rng.integers(len(content) // 5, len(content) - SECTOR))
        yield content[:offset] + replace_sector(content[offset : offset + SECTOR]) + content[offset + SECTOR :]
    yield content[:offset]
    yield content[: len(content) // 2].ljust(len(content), b"\0")


@pytest.mark.parametrize("suffix, options", IMAGE_FORMATS)
def test_damaged_image_of_defective_part_never_passes(detector, defective, tmp_path, suffix, options):
    rng = np.random.default_rng(0)
    for frame_index, frame in enumerate(select_clear_defects(detector, defective)):
        Image.fromarray(frame[..., ::-1].copy()).save(stream := io.BytesIO(), **options)
        (tmp_path / f"intact-{frame_index}.{suffix}").write_bytes(stream.getvalue())
        for copy_index, content in enumerate(generate_damaged_copies(stream.getvalue(), rng)):
            (tmp_path / f"damaged-{frame_index}-{copy_index}.{suffix}").write_bytes(content)
    results = list(detector.stream(tmp_path))
    assert [result.id for result in results if result.verdict == "pass"] == []
    assert {result.verdict for result in results if "intact-" in result.id} == {"fail"}


@pytest.mark.parametrize("suffix, codec", [("avi", "mjpeg"), ("mp4", "mpeg4"), ("mkv", "libx264"), ("ts", "libx264")])
def test_damaged_video_of_defective_parts_never_passes(detector, defective, tmp_path, suffix, codec):
    path = write_video(tmp_path / f"a.{suffix}", select_clear_defects(detector, defective) * 3, codec, b="2M")
    assert {result.verdict for result in detector.stream(path)} == {"fail"}
    for content in generate_damaged_copies(path.read_bytes(), np.random.default_rng(0)):
        path.write_bytes(content)
        assert "pass" not in [result.verdict for result in detector.stream(path)]


def select_clear_defects(detector, defective):
    """The three frames with the highest scores, which lossy compression alone does not turn into a pass."""
    order = np.argsort([-result.scores.max() for result in detector(defective)])
    return [defective[index] for index in order[:3]]
