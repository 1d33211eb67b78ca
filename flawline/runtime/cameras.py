"""USB, CSI and GStreamer cameras through OpenCV, and network cameras through PyAV."""

from __future__ import annotations

import itertools
import re
import time
from contextlib import closing, contextmanager, suppress
from functools import partial
from typing import Callable, Generator, Iterator, Optional, Tuple

import cv2
import numpy as np

from flawline.core.errors import FlawlineError
from flawline.runtime.sources import FrameSource, ReadOptions, SourceFrame, redact_url

RECONNECT_INTERVAL_S = 0.5
_CSI_PIPELINE = (
    "nvarguscamerasrc sensor-id={sensor_id} ! video/x-raw(memory:NVMM){size_caps} ! nvvidconv "
    "! video/x-raw,format=BGRx ! videoconvert ! video/x-raw,format=BGR ! appsink max-buffers=2"
)

_SizeHw = Optional[Tuple[int, int]]
# One connection to a camera, until it fails. The frames have no id yet.
_Connection = Generator[SourceFrame, None, None]


def resolve_camera(address: str) -> FrameSource | None:
    """Return None if `address` is not a camera's number, a device, `csi://N`, a URL or a GStreamer pipeline."""
    if address.isdecimal():
        return _make_camera(f"camera {address}", partial(_connect_device, (int(address),)))
    if address.startswith("/dev/"):
        return _make_camera(address, partial(_connect_device, (address, cv2.CAP_V4L2)))
    if csi := re.fullmatch(r"csi://(\d+)", address):
        _require_gstreamer()
        return _make_camera(address, partial(_connect_csi, csi[1]))
    if re.search(r"\s!\s|!\s*appsink", address):
        _require_gstreamer()
        name = address.split()[0]
        if re.match(r"\s*(multi)?filesrc\b", address):
            return FrameSource("video", name, lambda _: _read_file_pipeline(name, address))
        if burst := re.search(r"num-buffers\s*=\s*(\d+)", address):
            frame_count = 1 if "videorate" in address else int(burst[1])
            return FrameSource("burst", name, partial(_read_burst, name, address, frame_count))
        return _make_camera(name, lambda _: _connect_pipeline(address))
    if re.match(r"(rtsps?|rtmp|https?|udp|tcp)://", address, re.IGNORECASE):
        return _make_camera(redact_url(address), lambda _: _connect_url(address))
    return None


def check_frame_size(frame: SourceFrame, name: str, expected_hw: _SizeHw) -> SourceFrame:
    """Return `frame`, with an error if it is an array of another size than `expected_hw`."""
    if expected_hw is None or not isinstance(frame.image, np.ndarray) or frame.image.shape[:2] == tuple(expected_hw):
        return frame
    actual, expected = ("x".join(map(str, size_hw[1::-1])) for size_hw in (frame.image.shape, expected_hw))
    remedy = f"Set the camera to {expected}, or declare its size with --frame-size {actual} (frame_size)."
    return SourceFrame(frame.id, None, f"{name} delivers {actual} frames, not {expected}. {remedy}")


def _make_camera(name: str, connect: Callable[[_SizeHw], _Connection]) -> FrameSource:
    return FrameSource("camera", name, partial(_read_camera, name, connect))


def _require_gstreamer() -> None:
    if not re.search(r"GStreamer:\s*YES", cv2.getBuildInformation()):
        raise FlawlineError(
            "This OpenCV was built without GStreamer support, which CSI cameras and pipelines need",
            "Use the system's OpenCV instead of pip's; on a Jetson, `flawline doctor` gives the command.",
        )


@contextmanager
def _open_capture(address: int | str, *api: int) -> Iterator[cv2.VideoCapture]:
    capture = cv2.VideoCapture(address, *api)
    try:
        yield capture
    finally:
        capture.release()


def _read_capture(capture: cv2.VideoCapture) -> _Connection:
    with suppress(cv2.error):
        while capture.isOpened():
            succeeded, image = capture.read()
            if not succeeded or image is None:
                return
            yield SourceFrame(None, image)


def _connect_device(arguments: tuple, size_hw: _SizeHw) -> _Connection:
    with _open_capture(*arguments) as capture:
        if size_hw:
            capture.set(cv2.CAP_PROP_FRAME_WIDTH, size_hw[1])
            capture.set(cv2.CAP_PROP_FRAME_HEIGHT, size_hw[0])
        yield from _read_capture(capture)


def _connect_pipeline(pipeline: str) -> _Connection:
    with _open_capture(pipeline, cv2.CAP_GSTREAMER) as capture:
        yield from _read_capture(capture)


def _connect_csi(sensor_id: str, size_hw: _SizeHw) -> _Connection:
    """Argus fails if the sensor mode is slower than the requested rate, as full-resolution modes often are."""
    size_caps = f",width={size_hw[1]},height={size_hw[0]}" if size_hw else ""
    for rate_caps in ["", *(f",framerate={fps}/1" for fps in (20, 10) if size_hw)]:
        pipeline = _CSI_PIPELINE.format(sensor_id=sensor_id, size_caps=size_caps + rate_caps)
        with closing(_connect_pipeline(pipeline)) as frames:
            if first_frame := next(frames, None):
                yield first_frame
                yield from frames
                return


def _connect_url(url: str) -> _Connection:
    from flawline.runtime.video import decode_url

    with closing(decode_url(url)) as frames:
        for frame in frames:
            yield SourceFrame(None, frame.image, frame.error and f"{frame.error} Check the network.")


def _read_camera(name: str, connect: Callable[[_SizeHw], _Connection], options: ReadOptions) -> Iterator[SourceFrame]:
    """Yield one error for each failed connection.

    Ends if the camera never opens, delivers another frame size, or has been lost for `options.reconnect_s`.
    """
    frame_ids, last_frame_time = (f"{name}#{index}" for index in itertools.count()), None
    while True:
        with closing(connect(options.size_hw)) as frames:
            for frame in frames:
                checked_frame = check_frame_size(frame, name, options.size_hw)
                yield checked_frame._replace(id=next(frame_ids))
                if checked_frame is not frame:
                    return
                last_frame_time = time.monotonic()
        if last_frame_time is None or time.monotonic() - last_frame_time >= options.reconnect_s:
            yield SourceFrame(next(frame_ids), None, f"{name} gives no frames. Check its cable, power and address.")
            return
        yield SourceFrame(next(frame_ids), None, f"{name} gave no frame, and is being reconnected.")
        if options.stop.wait(RECONNECT_INTERVAL_S):
            return


def _read_burst(name: str, pipeline: str, expected_count: int, options: ReadOptions) -> Iterator[SourceFrame]:
    frame_count = 0
    with closing(_connect_pipeline(pipeline)) as frames:
        for frame in frames:
            yield check_frame_size(frame._replace(id=f"{name}#{frame_count}"), name, options.size_hw)
            frame_count += 1
    if frame_count < expected_count:
        error = f"{name} gave {frame_count} of its {expected_count} frames. Check the camera."
        yield SourceFrame(f"{name}#{frame_count}", None, error)


def _read_file_pipeline(name: str, pipeline: str) -> Iterator[SourceFrame]:
    """GStreamer reports no damage through OpenCV, so only an early end is detected."""
    with _open_capture(pipeline, cv2.CAP_GSTREAMER) as capture:
        declared_count, fps = capture.get(cv2.CAP_PROP_FRAME_COUNT), capture.get(cv2.CAP_PROP_FPS)
        frame_count, count_by_time = 0, 0.0  # the two differ if the frame rate varies
        for frame in _read_capture(capture):
            count_by_time = capture.get(cv2.CAP_PROP_POS_MSEC) / 1000 * fps + 1.5
            yield frame._replace(id=f"{name}#{frame_count}")
            frame_count += 1
    if not frame_count or max(frame_count, count_by_time) < declared_count:
        error = f"{name} is cut short or damaged: it ends after {frame_count} frames. Copy the file again."
        yield SourceFrame(f"{name}#{frame_count}", None, error)
