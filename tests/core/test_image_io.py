import io
import re
import struct
import zlib

import cv2
import numpy as np
import pytest
from PIL import Image, ImageOps

from flawline.core.errors import InspectionError
from flawline.core.image_hash import compute_image_hashes
from flawline.core.image_io import ImageFile, convert_to_frame, decode_image, encode_image, list_images, read_image

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:PIL")  # Pillow warns of damaged TIFF tags

SUFFIXES = [".jpg", ".png", ".bmp", ".tif", ".webp"]
NOISE = np.random.default_rng(0).integers(0, 256, (96, 128, 3), np.uint8)
# BGR quarters: red and green above blue and white.
QUARTERS = np.kron([[(0, 0, 255), (0, 255, 0)], [(255, 0, 0), (255, 255, 255)]], np.ones((32, 48, 1))).astype(np.uint8)


def convert_to_pillow(bgr):
    return Image.fromarray(np.ascontiguousarray(bgr[..., ::-1]))


def write_file(directory, name, content):
    (directory / name).write_bytes(content)
    return directory / name


def assert_reads_as(path, expected):
    frame = read_image(path, 8)
    assert ImageFile.read(path).header[:2] == expected.shape[1::-1] == frame.shape[1::-1]
    assert np.abs(np.atleast_3d(frame).astype(int) - expected).mean() < 4


@pytest.mark.parametrize(
    "name, mode, options",
    [
        ("baseline.jpg", "RGB", {}),
        ("progressive.jpg", "RGB", {"progressive": True}),
        ("cmyk.jpg", "CMYK", {}),
        ("gray.jpg", "L", {}),
        ("really-png.jpg", "RGB", {"format": "PNG"}),
        ("palette.png", "P", {}),
        ("alpha.png", "RGBA", {}),
        ("gray-alpha.png", "LA", {}),
        ("palette.bmp", "P", {}),
        ("alpha.bmp", "RGBA", {}),
        ("lzw.tif", "RGB", {"compression": "tiff_lzw"}),
        ("cmyk.tif", "CMYK", {}),
        ("palette.tif", "P", {}),
        ("alpha.tif", "RGBA", {}),
        ("big.tif", "RGB", {"big_tiff": True}),
        ("lossy.webp", "RGB", {"quality": 95}),
        ("lossless.webp", "RGB", {"lossless": True}),
    ],
)
def test_read_image_matches_pillow_for_color_modes(tmp_path, name, mode, options):
    pillow_image = convert_to_pillow(QUARTERS).convert(mode)
    pillow_image.save(tmp_path / name, **options)
    assert_reads_as(tmp_path / name, np.array(pillow_image.convert("RGB"))[..., ::-1])


@pytest.mark.parametrize("suffix", [".png", ".bmp", ".tif"])
def test_read_image_scales_one_bit_images(tmp_path, suffix):
    convert_to_pillow(QUARTERS[..., [0, 0, 0]]).convert("1").save(tmp_path / f"a{suffix}")
    assert_reads_as(tmp_path / f"a{suffix}", QUARTERS[..., :1])


@pytest.mark.parametrize("suffix", [".jpg", ".png", ".tif"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_read_image_applies_exif_orientation(tmp_path, suffix, orientation):
    pillow_image = convert_to_pillow(QUARTERS)
    exif = pillow_image.getexif()
    exif[274] = orientation
    pillow_image.save(tmp_path / f"a{suffix}", exif=exif.tobytes())
    assert_reads_as(tmp_path / f"a{suffix}", np.array(ImageOps.exif_transpose(pillow_image))[..., ::-1])


@pytest.mark.parametrize("suffix", [".png", ".tif"])
@pytest.mark.parametrize("channels", [1, 3, 4])
def test_read_image_scales_12_bit_ramp(tmp_path, suffix, channels):
    ramp = np.repeat(np.arange(4096, dtype=np.uint16).reshape(64, 64, 1), channels, axis=2)
    path = write_file(tmp_path, f"ramp{suffix}", encode_image(ramp, suffix))
    assert np.array_equal(np.atleast_3d(read_image(path, 12)), np.rint(ramp[..., :3] * (255 / 4095)))
    for other_depth in (8, 10):
        with pytest.raises(InspectionError, match=f"ramp.*{other_depth}-bit"):
            read_image(path, other_depth)


def test_decode_image_reads_big_endian_16_bit_tiff(tmp_path):
    ramp = np.arange(4096, dtype=">u2").reshape(64, 64)
    Image.frombytes("I;16B", (64, 64), ramp.tobytes()).save(tmp_path / "a.tif")
    assert np.array_equal(decode_image(tmp_path / "a.tif"), ramp)


def test_convert_to_frame_rejects_floats():
    with pytest.raises(InspectionError, match="float32"):
        convert_to_frame(np.zeros((4, 4), np.float32), 8)


@pytest.mark.parametrize("suffix", SUFFIXES)
@pytest.mark.parametrize("fraction", [0, 0.001, 0.3, 0.98])
def test_decode_image_rejects_truncated_file(tmp_path, suffix, fraction):
    data = encode_image(NOISE, suffix)
    with pytest.raises(InspectionError, match=f"cut{suffix} is damaged"):
        decode_image(write_file(tmp_path, f"cut{suffix}", data[: int(len(data) * fraction)]))


@pytest.mark.parametrize("compression", ["raw", "tiff_lzw", "tiff_adobe_deflate", "packbits"])
@pytest.mark.parametrize("mode", ["RGB", "L"])
def test_decode_image_rejects_truncated_tiff(tmp_path, compression, mode):
    stream = io.BytesIO()
    convert_to_pillow(NOISE).convert(mode).save(stream, "TIFF", compression=compression)
    with pytest.raises(InspectionError, match="damaged"):
        decode_image(write_file(tmp_path, "cut.tif", stream.getvalue()[:-3000]))


@pytest.mark.parametrize("tail", [b"\xff\xd9", bytes(9000)], ids=["end marker", "zeros"])
@pytest.mark.parametrize("restarts", [0, 4])
@pytest.mark.parametrize("byte_count", [3000, 5000, 7001, 9000])
def test_decode_image_rejects_truncated_jpeg_with_any_tail(tmp_path, tail, restarts, byte_count):
    data = cv2.imencode(".jpg", NOISE, [cv2.IMWRITE_JPEG_RST_INTERVAL, restarts])[1].tobytes()
    with pytest.raises(InspectionError, match="damaged"):
        decode_image(write_file(tmp_path, "cut.jpg", data[:byte_count] + tail))


def test_decode_image_rejects_jpeg_truncated_in_escaped_byte(tmp_path):
    data = encode_image(NOISE, ".jpg")
    with pytest.raises(InspectionError, match="part of the image is missing"):
        decode_image(write_file(tmp_path, "cut.jpg", data[: data.index(b"\xff\x00", 3000) + 1] + b"\xff\xd9"))


def test_decode_image_ignores_thumbnail_end_marker(tmp_path):
    thumbnail, data = encode_image(NOISE[:8, :8], ".jpg"), encode_image(NOISE, ".jpg")
    intact = data[:2] + b"\xff\xe2" + struct.pack(">H", len(thumbnail) + 2) + thumbnail + data[2:]
    assert decode_image(write_file(tmp_path, "whole.jpg", intact)).shape == NOISE.shape
    with pytest.raises(InspectionError, match="truncated"):
        decode_image(write_file(tmp_path, "cut.jpg", intact[:-2000]))


@pytest.mark.parametrize("progressive", [0, 1])
def test_decode_image_reads_gray_jpeg_with_trailer(tmp_path, progressive):
    image = NOISE.copy()
    image[48:] = 128
    data = cv2.imencode(".jpg", image, [cv2.IMWRITE_JPEG_PROGRESSIVE, progressive])[1].tobytes()
    with_trailer = write_file(tmp_path, "motion.jpg", data + b"a phone's video clip" * 50)
    assert np.array_equal(decode_image(with_trailer), decode_image(write_file(tmp_path, "plain.jpg", data)))


@pytest.mark.parametrize("suffix", [".jpg", ".png", ".bmp", ".tif"])
def test_pixel_limit_applies_before_decoding(tmp_path, monkeypatch, suffix):
    data = encode_image(np.zeros((0x123, 0x123), np.uint8), suffix)
    side = struct.Struct(">H" if suffix in (".jpg", ".png") else "<H")
    data = data.replace(side.pack(0x123), side.pack(20_000))
    if suffix == ".png":
        data = data[:29] + struct.pack(">I", zlib.crc32(data[12:29])) + data[33:]
    monkeypatch.delattr(cv2, "imdecode")
    with pytest.raises(InspectionError, match=r"20000 x 20000.*250 megapixels"):
        decode_image(write_file(tmp_path, f"huge{suffix}", data))


@pytest.mark.parametrize("suffix", SUFFIXES)
def test_mutated_files_decode_or_raise_inspection_error(tmp_path, monkeypatch, suffix):
    monkeypatch.setattr("flawline.core.image_io.MAX_PIXELS", 1_000_000)
    rng, refused = np.random.default_rng(0), 0
    for _ in range(150):
        data = np.frombuffer(encode_image(NOISE[:9, :12], suffix), np.uint8).copy()
        data[rng.integers(0, len(data), 3)] = rng.integers(0, 256, 3)
        try:
            assert decode_image(write_file(tmp_path, "a", data.tobytes())).size
        except InspectionError:
            refused += 1
    assert refused


def test_list_images_follows_links_once_and_skips_hidden_files(tmp_path):
    for name in ["set/検査 ライン/傷_é01.PNG", "set/._a.jpg", "set/.cache/a.jpg", "set/a.txt", "elsewhere/b.jpg"]:
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).touch()
    (tmp_path / "set/linked").symlink_to(tmp_path / "elsewhere")
    (tmp_path / "set/loop").symlink_to(tmp_path / "set")
    assert list_images(tmp_path / "set") == [tmp_path / "set/linked/b.jpg", tmp_path / "set/検査 ライン/傷_é01.PNG"]


def test_image_hashes_ignore_encoding(tmp_path):
    def hash_image(name, image):
        path = write_file(tmp_path, name, encode_image(image, name[-4:]))
        return compute_image_hashes(path, read_image(path, 8))

    assert hash_image("a.png", NOISE[..., 0]) & hash_image("b.bmp", NOISE[..., [0, 0, 0]])
    assert not hash_image("c.png", NOISE) & hash_image("d.png", NOISE[..., ::-1])


@pytest.mark.parametrize(
    "name, width", [("a.tif", 127), ("a.tif", 16), ("a.png", 128), ("a.webp", 128), ("a.mpo", 128)]
)
def test_decode_image_rejects_file_with_several_images(tmp_path, name, width):
    second = convert_to_pillow(NOISE[::-1, :width])
    convert_to_pillow(NOISE).save(tmp_path / name, save_all=True, append_images=[second])
    with pytest.raises(InspectionError, match="several pages") as raised:
        decode_image(tmp_path / name)
    assert raised.value.path == tmp_path / name and raised.value.remedy and name not in raised.value.cause


def test_decode_image_rejects_concatenated_jpegs(tmp_path):
    with pytest.raises(InspectionError, match="several pages"):
        decode_image(write_file(tmp_path, "a.jpg", encode_image(NOISE, ".jpg") * 2))


@pytest.mark.parametrize("name, options", [("a.tif", {"tiffinfo": {254: 1}}), ("a.mpo", {})])
def test_decode_image_ignores_embedded_preview(tmp_path, name, options):
    preview = convert_to_pillow(QUARTERS[::4, ::4])
    convert_to_pillow(QUARTERS).save(tmp_path / name, save_all=True, append_images=[preview], **options)
    assert_reads_as(tmp_path / name, QUARTERS)


JPEG_OPTIONS = [{}, {"optimize": True}, {"progressive": True}, {"restart_marker_rows": 1}]


def encode_jpeg(image, options):
    stream = io.BytesIO()
    convert_to_pillow(image).save(stream, "JPEG", **options)
    return stream.getvalue()


@pytest.mark.parametrize("options", JPEG_OPTIONS)
def test_decode_image_reads_jpeg_that_lacks_only_end_marker(tmp_path, options):
    data = encode_jpeg(NOISE, options)
    expected = decode_image(write_file(tmp_path, "a.jpg", data))
    assert np.array_equal(decode_image(write_file(tmp_path, "a.jpg", data[:-2])), expected)
    for end in [len(data) - 20, *(match.start() for match in re.finditer(rb"\xff[\xd0-\xd7]", data))]:
        with pytest.raises(InspectionError, match="damaged"):
            ImageFile.read(write_file(tmp_path, "a.jpg", data[:end]))


@pytest.mark.parametrize("options", [options for options in JPEG_OPTIONS if "progressive" not in options])
def test_image_file_rejects_zeroed_jpeg_sector(tmp_path, options):
    data = encode_jpeg(NOISE, options)
    for offset in range(1024, len(data) - 600, 512):
        with pytest.raises(InspectionError, match="damaged"):
            decode_image(write_file(tmp_path, "a.jpg", data[:offset] + bytes(512) + data[offset + 512 :]))


@pytest.mark.parametrize("options", JPEG_OPTIONS[1:3])
@pytest.mark.parametrize("background", [0, 200, 255])
@pytest.mark.parametrize("top", [0, 200, 472])
def test_decode_image_reads_jpeg_whose_uniform_area_encodes_as_zeros(tmp_path, options, background, top):
    image = np.full((512, 512, 3), background, np.uint8)
    image[top : top + 40, -60:] = 255 - background
    data = encode_jpeg(image, options)
    assert bytes(64) in data
    assert_reads_as(write_file(tmp_path, "a.jpg", data), image)


def test_read_header_bypasses_pillow_pixel_limit(tmp_path, monkeypatch):
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 100)
    for suffix in SUFFIXES[:4]:
        assert decode_image(write_file(tmp_path, f"a{suffix}", encode_image(NOISE, suffix))).shape == NOISE.shape
    assert Image.MAX_IMAGE_PIXELS == 100


@pytest.mark.parametrize("progressive", [0, 1])
def test_image_file_rejects_misplaced_jpeg_markers(tmp_path, progressive):
    options = [cv2.IMWRITE_JPEG_RST_INTERVAL, 2, cv2.IMWRITE_JPEG_PROGRESSIVE, progressive]
    data = cv2.imencode(".jpg", NOISE, options)[1].tobytes()
    assert decode_image(write_file(tmp_path, "whole.jpg", data)).shape == NOISE.shape
    start, end = data.index(b"\xff\xd2"), data.index(b"\xff\xd4")
    for corrupted in (data[:start] + data[end:], data[:start] + b"\xff\x37" + data[start:]):
        with pytest.raises(InspectionError, match=r"broken\.jpg is damaged"):
            ImageFile.read(write_file(tmp_path, "broken.jpg", corrupted))


@pytest.mark.parametrize("is_big_tiff", [False, True])
def test_decode_image_ignores_tiff_alpha(tmp_path, is_big_tiff):
    pillow_image = convert_to_pillow(NOISE)
    pillow_image.putalpha(0)
    pillow_image.save(tmp_path / "a.tif", big_tiff=is_big_tiff)
    assert np.array_equal(decode_image(tmp_path / "a.tif"), NOISE)


@pytest.mark.parametrize(
    "tag, old_value, new_value, cause", [(284, 1, 2, "separate planes"), (277, 3, 2, "reduces to 8 bits")]
)
def test_decode_image_rejects_unsupported_16_bit_tiffs(tmp_path, tag, old_value, new_value, cause):
    original_entry, modified_entry = (struct.pack("<HHIH", tag, 3, 1, value) for value in (old_value, new_value))
    with pytest.raises(InspectionError, match=cause):
        decode_image(
            write_file(
                tmp_path, "a.tif", encode_image(NOISE.astype(np.uint16), ".tif").replace(original_entry, modified_entry)
            )
        )


@pytest.mark.parametrize(
    "name, options",
    [("a.tif", {"compression": "tiff_adobe_deflate"}), ("a.tif", {"compression": "tiff_lzw"}), ("a.webp", {})],
)
def test_decode_image_rejects_zeroed_data_that_opencv_decodes(tmp_path, name, options):
    convert_to_pillow(NOISE).save(tmp_path / name, **options)
    data = (tmp_path / name).read_bytes()
    with pytest.raises(InspectionError, match="damaged"):
        decode_image(write_file(tmp_path, name, data[:3000] + bytes(2048) + data[5048:]))
