import gc
import itertools
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import cv2
import numpy as np
import pytest

from flawline import Detector, FlawlineError
from flawline.core.inference import InferenceRunner
from flawline.parity.golden import write_golden
from flawline.runtime import cameras
from flawline.runtime.sources import resolve_source
from tests.fakes.camera import FakeCamera


@pytest.fixture
def install_fake_camera(monkeypatch):
    def install_connections(*connections, **keywords):
        monkeypatch.setattr(cv2, "VideoCapture", camera := FakeCamera(*connections, **keywords))
        return camera

    monkeypatch.setattr(cameras, "RECONNECT_INTERVAL_S", 0.01)
    return install_connections


def get_verdicts(results):
    return [result.verdict for result in results]


def test_stream_matches_direct_calls_in_order(detector, frames):
    start_time = time.time()
    results = list(detector.stream((f"part {i}", frame) for i, frame in enumerate(frames)))
    assert [result.id for result in results] == [f"part {i}" for i in range(len(frames))]
    for actual, expected in zip(results, detector(frames)):
        assert actual.verdict == expected.verdict and np.array_equal(actual.boxes, expected.boxes)
        assert (
            start_time <= actual.time <= time.time() and actual.bundle_id == detector.bundle_id and actual.frame is None
        )


def test_stream_copies_reused_camera_buffer(detector, frames):
    def read_camera():
        buffer = np.empty_like(frames[0])
        for number, frame in enumerate(frames):
            buffer[:] = frame
            yield number, buffer

    assert get_verdicts(detector.stream(read_camera())) == get_verdicts(detector(frames))


def test_stream_isolates_invalid_frames_and_source_exception(detector, good):
    def read_camera():
        yield from enumerate([good[0], None, good[1] / 255, good[2]])
        raise TimeoutError("no trigger")

    results = list(detector.stream(read_camera()))
    assert get_verdicts(results) == ["pass", "error", "error", "pass", "error"]
    assert "failed camera read" in results[1].error and "no trigger" in results[-1].error


def test_stream_reports_system_exit_in_source(detector, good):
    def read_camera():
        yield 0, good[0]
        sys.exit("no license")

    assert get_verdicts(detector.stream(read_camera())) == ["pass", "error"]


def test_kept_frame_has_no_alpha_channel(detector, good):
    bgrx = np.dstack([good[0], np.zeros((96, 96), np.uint8)])
    color, gray = detector.stream([bgrx, good[0][..., :1]], keep_frames=True)
    assert np.array_equal(color.frame, good[0]) and np.array_equal(gray.frame, good[0][..., 0])


def test_stream_reports_camera_read_timeout(detector, good, install_fake_camera, monkeypatch):
    def block_after_one_frame():
        yield good[0]
        unblocked.wait(30)

    unblocked = threading.Event()
    install_fake_camera(block_after_one_frame())
    stream = detector.stream(0, reconnect_s=0.03)
    results = [next(stream)]
    monkeypatch.setattr("flawline.runtime.stream.READ_TIMEOUT_S", 0.02)
    results += stream
    unblocked.set()
    assert get_verdicts(results) == ["pass", "error", "error"] and "camera 0 has given no frame" in results[2].error


def test_stream_reports_incomplete_num_buffers_pipeline(detector, good, install_fake_camera, monkeypatch):
    monkeypatch.setattr(cv2, "getBuildInformation", lambda: "GStreamer: YES")
    for count, expected in [(2, ["pass", "pass"]), (3, ["pass", "pass", "error"])]:
        install_fake_camera(good[:2])
        assert get_verdicts(detector.stream(f"v4l2src num-buffers={count} ! appsink")) == expected


def test_stream_inspects_frame_read_just_before_stop(detector, good):
    triggered, yielded = threading.Event(), threading.Event()

    class Stop(threading.Event):
        def is_set(self):
            """The frame and the stop arrive exactly when the caller's thread polls."""
            if threading.current_thread() is threading.main_thread():
                triggered.set()
                return yielded.wait(30)
            return False

    def read_camera():
        triggered.wait(30)
        yield 0, good[0]
        yielded.set()

    assert get_verdicts(detector.stream(read_camera(), stop=Stop())) == ["pass"]


def test_stream_reports_frozen_camera(detector, good):
    pairs = list(enumerate([good[0], good[1], good[1], good[1], good[2]]))
    assert get_verdicts(detector.stream(pairs)) == ["pass", "pass", "error", "error", "pass"]
    assert get_verdicts(detector.stream(pairs, allow_repeats=True)) == ["pass"] * 5


def test_stream_reports_lost_camera(detector, good, install_fake_camera):
    camera = install_fake_camera(good[:5])
    results = get_verdicts(detector.stream(0, reconnect_s=0.05))
    assert results[:5] == ["pass"] * 5 and set(results[5:]) == {"error"}
    assert camera.released == len(camera.opened)


def test_stream_reconnects_lost_camera(detector, good, install_fake_camera):
    install_fake_camera(good[:2], None, good[2:4])
    results = itertools.islice(detector.stream(0), 6)
    assert get_verdicts(results) == ["pass", "pass", "error", "error", "pass", "pass"]


def test_source_name_has_no_credentials():
    assert resolve_source("rtsp://line:s3@cret@camera.invalid/main?key=cret").name == "rtsp://camera.invalid/main"


def test_stream_reports_frozen_num_buffers_pipeline(detector, good, install_fake_camera, monkeypatch):
    monkeypatch.setattr(cv2, "getBuildInformation", lambda: "GStreamer: YES")
    install_fake_camera([good[0], good[1], good[1]])
    assert get_verdicts(detector.stream("v4l2src num-buffers=3 ! appsink")) == ["pass", "pass", "error"]


def test_stream_rejects_pairs_of_frames(detector, good, defective):
    results = list(detector.stream(zip(defective[:2], good[:2])))
    assert [(result.id, result.verdict) for result in results] == [(0, "error"), (1, "error")]


def test_camera_opens_at_data_size_and_is_refused_at_another(detector, good, install_fake_camera):
    camera = install_fake_camera([cv2.resize(frame, (128, 128)) for frame in good[:3]])
    (result,) = detector.stream(0)
    assert camera.properties == {cv2.CAP_PROP_FRAME_WIDTH: 96, cv2.CAP_PROP_FRAME_HEIGHT: 96}
    assert result.verdict == "error" and "--frame-size 128x128" in result.error


def test_csi_camera_opens_at_frame_size_and_lowers_frame_rate(demo_bundle, good, install_fake_camera, monkeypatch):
    monkeypatch.setattr(cv2, "getBuildInformation", lambda: "GStreamer: YES")
    camera = install_fake_camera(None, [cv2.resize(good[0], (104, 104))])
    with Detector(demo_bundle, precision="fp32", frame_size="104x104") as detector:
        assert next(detector.stream("csi://1", reconnect_s=0)).error is None
    assert "width=104,height=104 !" in camera.opened[0][0] and "height=104,framerate=20/1" in camera.opened[1][0]


def test_stream_reports_dropped_frames_in_order(detector, good, install_fake_camera):
    camera = install_fake_camera(good[:2] * 20)
    stream = detector.stream(0, reconnect_s=0)
    results = [next(stream)]
    while not camera.released:  # the caller stalls, and the camera does not
        time.sleep(0.01)
    results += stream
    assert [result.id for result in results] == [f"camera 0#{number}" for number in range(41)]
    assert get_verdicts(results[:6]) == ["pass"] * 6
    assert sum("dropped" in (result.error or "") for result in results) >= 30


def test_stream_bounds_read_ahead(detector, good):
    numbers = itertools.count()
    stream = detector.stream((number, good[number % 2]) for number in numbers)
    next(stream)
    time.sleep(0.1)
    stream.close()
    assert next(numbers) <= 8
    assert not [thread for thread in threading.enumerate() if thread.name in ("flawline reader", "flawline worker")]


def test_stream_reports_missed_deadline_without_waiting(detector, good, monkeypatch):
    released, run = threading.Event(), InferenceRunner.run
    monkeypatch.setattr(InferenceRunner, "run", lambda *arguments: released.wait(30) and run(*arguments))
    stream = detector.stream(enumerate(good[:1]), deadline_ms=20)
    late = next(stream)
    released.set()
    assert (late.verdict, list(stream)) == ("error", []) and "deadline" in late.error
    assert get_verdicts(detector.stream(enumerate(good[:3]), deadline_ms=60_000)) == ["pass"] * 3


def test_stop_ends_stream_with_blocked_source(detector, good):
    stop, trigger = threading.Event(), threading.Event()

    def read_camera():
        yield 0, good[0]
        stop.set()
        trigger.wait(30)

    threading.Timer(0.5, trigger.set).start()
    assert get_verdicts(detector.stream(read_camera(), stop=stop)) == ["pass"]


def test_stream_runs_two_frames_in_separate_buffers(detector, good, monkeypatch):
    barrier, run, buffers = threading.Barrier(2, timeout=30), InferenceRunner.run, set()

    def run_after_barrier(runner, requests):
        buffers.add(runner.backend.images.ctypes.data)
        barrier.wait()
        return run(runner, requests)

    monkeypatch.setattr(InferenceRunner, "run", run_after_barrier)
    assert get_verdicts(detector.stream(enumerate(good[:2]))) == ["pass"] * 2 and len(buffers) == 2


def test_streams_and_calls_share_gpu_detector(any_gpu, demo_bundle, detector, frames):
    expected = get_verdicts(detector(frames[:6]))
    with Detector(demo_bundle, precision="fp32") as shared, ThreadPoolExecutor(3) as pool:
        work = [shared.stream(frames[:6]), shared.stream(frames[:6]), map(shared, frames[:6])]
        assert shared.backend == "tensorrt" and list(pool.map(get_verdicts, work)) == [expected] * 3


@pytest.mark.parametrize("source", ["csi://0", "v4l2src ! videoconvert ! appsink"])
def test_stream_rejects_opencv_without_gstreamer(detector, good, install_fake_camera, monkeypatch, source):
    camera = install_fake_camera(good[:1])
    monkeypatch.setattr(cv2, "getBuildInformation", lambda: "    GStreamer:     NO")
    with pytest.raises(FlawlineError, match="without GStreamer"):
        detector.stream(source)
    monkeypatch.setattr(cv2, "getBuildInformation", lambda: "    GStreamer:     YES (1.20.3)")
    assert get_verdicts(detector.stream(source, reconnect_s=0)) == ["pass", "error"]
    assert "appsink" in camera.opened[0][0] and camera.opened[0][1] == cv2.CAP_GSTREAMER


@pytest.mark.skipif(not Path("/proc/self").exists(), reason="reads Linux's accounts")
@pytest.mark.workstation
def test_stream_leaks_no_memory_or_handles_in_20000_frames(fake_gpu, tiny_bundle):
    gpu, snapshots = fake_gpu().gpu, []
    write_golden(tiny_bundle, [])
    tiny_bundle.save_manifest()
    noise = np.random.default_rng(0).integers(0, 256, (7, 32, 32, 3), np.uint8)
    with Detector(tiny_bundle.directory, force=True) as detector:
        for result in detector.stream((number, noise[number % 7]) for number in itertools.count()):
            assert result.error is None
            if result.id in (500, 20_500):
                gc.collect()
                blocks = sys.getallocatedblocks()  # resident size would count what other tests left in this process
                allocations = {call: count for call, count in gpu.calls.items() if call.startswith("make")}
                snapshots.append(
                    (blocks, allocations, len(list(Path("/proc/self/fd").iterdir())), threading.active_count())
                )
            if len(snapshots) == 2:
                break
    assert snapshots[1][0] - snapshots[0][0] < 2000 and snapshots[1][1:] == snapshots[0][1:]
