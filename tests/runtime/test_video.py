import struct

import av
import numpy as np
import pytest

from flawline.runtime.video import decode_file
from tests.fakes.video import make_video_frames, write_video

FRAMES = make_video_frames(27, 64)
FORMATS = [("avi", "mjpeg"), ("avi", "mpeg4"), ("mp4", "libx264"), ("mkv", "libx264"), ("ts", "mpeg2video")]
VARIABLE_TIMESTAMPS = [index + 5 * (index > 10) + 2 * (index > 20) for index in range(27)]


def get_errors(path):
    return [frame.error for frame in decode_file(path)]


@pytest.mark.parametrize(
    "suffix, codec, options",
    [
        *[(suffix, codec, {}) for suffix, codec in [*FORMATS, ("h264", "libx264"), ("flv", "libx264")]],
        *[(suffix, "libx264", {"audio_s": 2}) for suffix in ("mp4", "mkv", "ts")],
        *[(suffix, "libx264", {"timestamps": VARIABLE_TIMESTAMPS}) for suffix in ("mp4", "mkv")],
    ],
)
def test_intact_video_gives_every_frame_in_order(tmp_path, suffix, codec, options):
    decoded = list(decode_file(write_video(tmp_path / f"a.{suffix}", FRAMES, codec, **options)))
    assert [frame.error for frame in decoded] == [None] * len(FRAMES)
    distances = [np.abs(np.int16(FRAMES) - frame.image).sum(axis=(1, 2, 3)) for frame in decoded]
    assert np.argmin(distances, axis=1).tolist() == list(range(len(FRAMES)))


def test_edit_list_is_not_damage(tmp_path):
    path = write_video(tmp_path / "a.mp4", FRAMES, "mpeg4")
    content = bytearray(path.read_bytes())
    (timescale,) = struct.unpack_from(">I", content, content.rindex(b"mdhd") + 16)
    struct.pack_into(">II", content, content.rindex(b"elst") + 12, 10 * 40, timescale * 12 // 25)
    path.write_bytes(content)
    assert get_errors(path) == [None] * 10


def test_display_matrix_rotates_frames(tmp_path):
    path = write_video(tmp_path / "a.mp4", [frame[:32] for frame in FRAMES], "mpeg4")
    stored = next(decode_file(path)).image
    content = bytearray(path.read_bytes())
    struct.pack_into(">5i", content, content.rindex(b"tkhd") + 44, 0, 1 << 16, 0, -1 << 16, 0)  # 90 degrees clockwise
    path.write_bytes(content)
    assert np.array_equal(next(decode_file(path)).image, np.rot90(stored, -1))


def test_lost_frame_and_frames_predicted_from_it_are_errors(tmp_path):
    path = write_video(tmp_path / "a.ts", FRAMES, "libx264", bf="0", sc_threshold="0")
    with av.open(str(path)) as container:
        offsets = [packet.pos for packet in container.demux()]
    content = path.read_bytes()
    path.write_bytes(content[: offsets[13]] + content[offsets[14] :])
    error_indices = [index for index, error in enumerate(get_errors(path)) if error]
    assert set(range(13, 18)) <= set(error_indices) <= set(range(10, 18)) and len(get_errors(path)) == len(FRAMES)


@pytest.mark.parametrize("suffix, codec", FORMATS[:4])
def test_video_truncated_between_packets_ends_with_error(tmp_path, suffix, codec):
    path = write_video(tmp_path / f"a.{suffix}", FRAMES, codec)
    with av.open(str(path)) as container:
        packet = list(container.demux())[15]
    path.write_bytes(path.read_bytes()[: packet.pos + packet.size])
    assert "cut short" in get_errors(path)[-1]


@pytest.mark.parametrize("suffix, codec", FORMATS)
def test_seeded_sector_damage_never_gives_wrong_frame_without_error(tmp_path, suffix, codec):
    path, rng = write_video(tmp_path / f"a.{suffix}", FRAMES, codec), np.random.default_rng(0)
    content, intact_images = path.read_bytes(), {frame.image.tobytes() for frame in decode_file(path)}
    error_count = 0
    for filler in (b"\0", b"\xff") * 4:
        offset = int(rng.integers(len(content) // 3, len(content) * 2 // 3))
        path.write_bytes(content[:offset] + filler * 512 + content[offset + 512 :])
        decoded = list(decode_file(path))
        has_error = any(frame.error for frame in decoded)
        assert all(frame.error or frame.image.tobytes() in intact_images for frame in decoded)
        assert has_error or len(decoded) == len(FRAMES)
        error_count += has_error
    assert error_count >= 6
