"""Decoding of video files and network streams with PyAV. Lost, concealed and truncated frames become errors."""

from __future__ import annotations

import re
import statistics
from collections import deque
from pathlib import Path
from typing import Any, Generator, Iterable, Iterator, NamedTuple

import av
import numpy as np
from av.video.reformatter import VideoReformatter

from flawline.core.image_io import MAX_PIXELS
from flawline.core.jpeg_integrity import find_jpeg_end

NETWORK_TIMEOUT_S = 5.0
_DECODER_OPTIONS = {"err_detect": "crccheck+bitstream+buffer+explode", "max_pixels": str(MAX_PIXELS)}
_NETWORK_OPTIONS = {"rtsp_flags": "prefer_tcp", "allowed_media_types": "video", "analyzeduration": "500000"}
_AVI_OPTIONS = {"fflags": "+sortdts"}  # read by the index, since the default silently skips a damaged chunk
_GAP_FACTOR = 1.6  # a timestamp step this many times the usual one means lost frames
_MAX_ERRORS_PER_GAP = 250  # a longer gap is more likely a damaged timestamp, and gets one error
_MAX_PACKET_OVERHEAD = 64  # bytes between two consecutive packets in Matroska and FLV
_JPEG_SCAN_HEADER = re.compile(rb"\xff\xda\0[\x08\x0c]")
_ZEROS_IN_NAL_UNIT = re.compile(b"\0" * 8 + rb"[^\0\1]")  # three zeros are valid only before a start code
_ERASED_FLASH = b"\xff" * 128
_FILLER_HEADER_BYTES = b"\x01\x03\x05\x0c"  # precede the valid runs of 0xFF, in filler units and SEI messages
_B_FRAME = (3, "B")  # `pict_type` from PyAV 14 on, and before

_LOST = "The frame was lost: the video data is damaged."
_CONCEALED = "The frame is damaged, or is predicted from a damaged or lost frame."
_TRUNCATED = "The video is cut short: it ends before its declared duration."


class DecodedFrame(NamedTuple):
    image: np.ndarray | None  # BGR
    error: str | None = None
    is_b_frame: bool = False


def decode_file(path: Path) -> Iterator[DecodedFrame]:
    """Yield every frame in presentation order. Damage yields at least one error, and never raises."""
    frame_count = 0
    try:
        options = _AVI_OPTIONS if path.suffix.lower() == ".avi" else {}
        with _open_container(str(path.absolute()), options=options) as container:
            frames = _VideoDecoder(container, is_live=False).decode_frames() if container.streams.video else ()
            for frame in _mark_frames_before_loss(frames):
                frame_count += 1
                yield frame
            if sum(bool(stream.average_rate) for stream in container.streams.video) > 1:  # cover art has no rate
                yield DecodedFrame(None, "The file has several video streams, and only the first was inspected.")
    except av.FFmpegError as error:
        yield DecodedFrame(None, f"The video is cut short or damaged: {error.strerror}.")
    else:
        if not frame_count:
            yield DecodedFrame(None, "The file has no video frame that can be decoded: it is cut short or damaged.")


def decode_url(url: str) -> Generator[DecodedFrame, None, None]:
    """Yield frames from the first keyframe until a read fails. Drops FFmpeg's errors, which quote `url`."""
    try:
        with _open_container(url, options=_NETWORK_OPTIONS, timeout=NETWORK_TIMEOUT_S) as container:
            if container.streams.video:
                yield from _VideoDecoder(container, is_live=True).decode_frames()
    except av.FFmpegError:
        return


def _mark_frames_before_loss(frames: Iterable[DecodedFrame]) -> Iterator[DecodedFrame]:
    """Damage that destroys a packet's header often starts in the previous packet, where no decoder may notice it."""
    delayed: list[DecodedFrame] = []  # the last reference frame, after the B-frames that are predicted from it
    try:
        for frame in frames:
            if frame.error == _LOST:
                delayed = [previous._replace(error=previous.error or _CONCEALED) for previous in delayed]
            if delayed and not delayed[-1].is_b_frame:
                yield from delayed
                delayed = []
            delayed.append(frame)
    except av.FFmpegError:
        yield from (previous._replace(error=previous.error or _CONCEALED) for previous in delayed)
        raise
    yield from delayed


def _open_container(address: str, **options: Any) -> Any:
    try:
        return av.open(address, **options)
    except UnicodeDecodeError:  # from metadata that is not UTF-8, in the PyAV versions that have this keyword
        options["metadata_errors"] = "ignore"
        return av.open(address, **options)


class _VideoDecoder:
    """Marks every frame from the damage to the next intact keyframe, since they are predicted from damaged data."""

    def __init__(self, container: Any, is_live: bool) -> None:
        self._container, self._is_live = container, is_live
        self._format = container.format.name.partition(",")[0]
        self._stream = stream = container.streams.video[0]
        stream.codec_context.options = dict(_DECODER_OPTIONS)
        stream.codec_context.thread_count = 1  # with threads, errors come late and concealment may go unflagged
        self._reformatter = VideoReformatter()
        self._is_damaged = False
        self._has_unreported_damage = False
        self._has_skipped_bytes = False
        self._intact_keyframes: set[int | None] = set()  # timestamps of those decoded since the last damaged packet
        self._b_frames: list[np.ndarray] = []  # delayed until their later reference frame is known to be intact
        self._previous_time_s: float | None = None
        self._intervals_s: deque[float] = deque([1 / float(stream.guessed_rate or 25)], maxlen=15)

    def decode_frames(self) -> Iterator[DecodedFrame]:
        has_keyframe, end_time_s, end_offset, packet_count = False, 0.0, None, 0
        for packet in self._container.demux():
            if packet.size and packet.pos is not None:
                self._has_skipped_bytes |= end_offset is not None and packet.pos - end_offset > _MAX_PACKET_OVERHEAD
                end_offset = packet.pos + packet.size
            if (timestamp := packet.dts if packet.pts is None else packet.pts) is not None:
                end_time_s = max(end_time_s, float((timestamp + (packet.duration or 0)) * packet.time_base))
            if packet.stream.index != self._stream.index or not packet.size:
                continue
            packet_count += 1
            has_keyframe = has_keyframe or packet.is_keyframe
            if has_keyframe:
                yield from self._decode_packet(packet)
            elif not self._is_live:
                self._mark_packet_damaged()
        is_truncated = self._is_truncated(end_time_s)
        if is_truncated:
            self._mark_packet_damaged()
        yield from self._decode_packet(None)
        yield from self._flush_b_frames()
        if packet_count and (is_truncated or self._has_unreported_damage):
            yield DecodedFrame(None, _TRUNCATED if is_truncated else _LOST)

    def _mark_packet_damaged(self) -> None:
        self._is_damaged = self._has_unreported_damage = True
        self._intact_keyframes.clear()

    def _decode_packet(self, packet: Any) -> Iterator[DecodedFrame]:
        """`packet` is None to drain the decoder."""
        if packet is not None and (packet.is_corrupt or self._has_invalid_bytes(packet)):
            self._mark_packet_damaged()
        elif packet is not None and packet.is_keyframe:
            self._intact_keyframes.add(packet.pts)
        try:
            frames = self._stream.codec_context.decode(packet)
        except av.FFmpegError:
            self._mark_packet_damaged()
            return
        for frame in frames:
            if lost_count := self._count_lost_frames(frame):
                self._is_damaged = True
                yield from self._flush_b_frames()
                yield from [self._make_frame(None, _LOST)] * lost_count
            self._is_damaged |= frame.is_corrupt
            if frame.pict_type in _B_FRAME:
                self._b_frames.append(self._convert_to_bgr(frame))
                continue
            yield from self._flush_b_frames()
            if frame.key_frame and frame.pts in self._intact_keyframes and not frame.is_corrupt:
                if self._has_unreported_damage:
                    yield self._make_frame(None, _LOST)
                self._is_damaged = False
            self._intact_keyframes.discard(frame.pts)
            yield self._make_frame(self._convert_to_bgr(frame), _CONCEALED)

    def _has_invalid_bytes(self, packet: Any) -> bool:
        """Damage that FFmpeg decodes without an error, above all the constant bytes of a lost disk sector."""
        codec, data = self._stream.codec_context.name, bytes(packet)
        if codec == "mjpeg":
            scan_header = _JPEG_SCAN_HEADER.search(data) if data.startswith(b"\xff\xd8") else None
            return scan_header is None or find_jpeg_end(data, scan_header.start() + 4) is None
        if codec not in ("h264", "hevc"):
            return False
        ones_offset = data.find(_ERASED_FLASH)
        has_erased_sector = ones_offset >= 0 and data[ones_offset - 1] not in _FILLER_HEADER_BYTES
        return has_erased_sector or _ZEROS_IN_NAL_UNIT.search(data) is not None

    def _flush_b_frames(self) -> list[DecodedFrame]:
        images, self._b_frames = self._b_frames, []
        return [self._make_frame(image, _CONCEALED)._replace(is_b_frame=True) for image in images]

    def _make_frame(self, image: np.ndarray | None, error_if_damaged: str) -> DecodedFrame:
        if not self._is_damaged:
            return DecodedFrame(image)
        self._has_unreported_damage = False
        return DecodedFrame(image, error_if_damaged)

    def _count_lost_frames(self, frame: Any) -> int:
        """The frames missing before `frame`, from its timestamp."""
        previous_time_s = self._previous_time_s
        self._previous_time_s = time_s = None if frame.pts is None else float(frame.pts * self._stream.time_base)
        if time_s is None or previous_time_s is None or time_s <= previous_time_s:
            return 0
        usual_interval_s = statistics.median_low(self._intervals_s)
        self._intervals_s.append(time_s - previous_time_s)
        step_count = (time_s - previous_time_s) / usual_interval_s
        # MP4 and AVI index every frame, and Matroska and FLV lose frames only by skipping bytes. Other gaps in these
        # formats are a variable frame rate.
        if self._format in ("matroska", "flv"):
            can_lose_frames = self._has_skipped_bytes
        else:
            can_lose_frames = self._format not in ("mov", "avi")
        if step_count < _GAP_FACTOR or not (can_lose_frames or self._is_damaged):
            return 0
        return round(step_count) - 1 if step_count <= _MAX_ERRORS_PER_GAP else 1

    def _is_truncated(self, end_time_s: float) -> bool:
        """Whether the packets of all streams end before the duration in the header. MPEG-TS declares none."""
        if self._format == "avi":  # whose `duration` FFmpeg scales by the file's size
            declared_s = float(self._stream.frames * self._stream.time_base)
        elif self._format in ("mov", "matroska", "flv"):
            declared_s = (self._container.duration or 0) / av.time_base
        else:
            return False
        return end_time_s < declared_s - (0.5 if self._format == "avi" else 1.5) * max(self._intervals_s)

    def _convert_to_bgr(self, frame: Any) -> np.ndarray:
        image = self._reformatter.reformat(frame, format="bgr24").to_ndarray()
        # The display matrix is on the frame from PyAV 14.1 on, and on the stream before.
        degrees = frame.rotation if hasattr(frame, "rotation") else self._stream.side_data.get("DISPLAYMATRIX", 0)
        return np.ascontiguousarray(np.rot90(image, round(degrees / 90)))
