"""RTSP against a real mediamtx server on loopback."""

import itertools
import shutil
import socket
import subprocess
import threading
import time
from contextlib import closing, contextmanager

import av
import pytest
import yaml

from flawline.runtime.sources import ReadOptions, resolve_source
from tests.fakes.video import make_video_frames

pytestmark = pytest.mark.skipif(not shutil.which("mediamtx"), reason="needs mediamtx on PATH (conda-forge)")

FRAMES = make_video_frames(10, 96)
KEYFRAME_INTERVAL = 10


@pytest.fixture(scope="module")
def url(tmp_path_factory):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        address = "{}:{}".format(*probe.getsockname())
    user = {"user": "line", "pass": "s3cret", "permissions": [{"action": "publish"}, {"action": "read"}]}
    config = {"rtspAddress": address, "rtspTransports": ["tcp"], "paths": {"top": {}}, "authInternalUsers": [user]}
    config.update(dict.fromkeys(["rtmp", "hls", "webrtc", "srt"], False))
    config_path = tmp_path_factory.mktemp("mediamtx") / "mediamtx.yml"
    config_path.write_text(yaml.safe_dump(config))
    with subprocess.Popen(["mediamtx", config_path], stdout=subprocess.PIPE, cwd=config_path.parent) as server:
        try:
            assert any(b"[RTSP]" in line for line in server.stdout), "mediamtx did not start"
            yield f"rtsp://line:s3cret@{address}/top"
        finally:
            server.terminate()


@contextmanager
def publish_stream(url, edit_packet=lambda index, packet: packet):
    """Publish FRAMES in a loop as H.264. `edit_packet` may replace a packet, or return None to drop it."""
    started, stop = threading.Event(), threading.Event()

    def send_frames():
        with av.open(url, "w", format="rtsp", options={"rtsp_transport": "tcp"}) as container:
            options = {"g": str(KEYFRAME_INTERVAL), "sc_threshold": "0", "tune": "zerolatency", "threads": "1"}
            stream = container.add_stream("libx264", 25, options=options)
            stream.codec_context.width = stream.codec_context.height = 96
            for index, image in enumerate(itertools.cycle(FRAMES)):
                frame = av.VideoFrame.from_ndarray(image, "bgr24")
                frame.pts = index
                for packet in stream.encode(frame):
                    if (packet := edit_packet(index, packet)) is not None:
                        container.mux(packet)
                started.set()
                if stop.wait(0.01):
                    return

    publisher = threading.Thread(target=send_frames)
    publisher.start()
    try:
        assert started.wait(30)
        yield
    finally:
        stop.set()
        publisher.join()


def read_frames(url, count):
    with closing(resolve_source(url).read_frames(ReadOptions((96, 96)))) as frames:
        return list(itertools.islice(frames, count))


def truncate_packet(packet):
    truncated = av.Packet(bytes(packet)[: packet.size // 2])
    truncated.stream, truncated.time_base = packet.stream, packet.time_base
    truncated.pts, truncated.dts = packet.pts, packet.dts
    return truncated


def test_rtsp_stream_has_no_errors_and_no_password_in_ids(url):
    with publish_stream(url):
        frames = read_frames(url, 25)
    assert [frame.error for frame in frames] == [None] * 25
    assert frames[3].id == url.replace("line:s3cret@", "") + "#3"


@pytest.mark.parametrize("damage", [lambda packet: None, truncate_packet], ids=["lost", "concealed"])
def test_rtsp_reports_damage_until_next_keyframe(url, damage):
    with publish_stream(url, lambda index, packet: damage(packet) if index % KEYFRAME_INTERVAL == 6 else packet):
        frames = read_frames(url, 30)
    assert [bool(frame.error) for frame in frames] == ([False] * 6 + [True] * 4) * 3


def test_rtsp_reconnects_after_publisher_restart(url):
    with closing(resolve_source(url).read_frames(ReadOptions())) as frames:
        with publish_stream(url):
            assert next(frames).error is None
        error = next(frame.error for frame in frames if frame.image is None)
        assert "s3cret" not in error
        with publish_stream(url):
            deadline = time.monotonic() + 30
            assert any(
                frame.error is None for frame in itertools.takewhile(lambda _: time.monotonic() < deadline, frames)
            )
