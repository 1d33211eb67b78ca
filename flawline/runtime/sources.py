"""The sources of a stream's frames. A failure in a source becomes a frame with an error, never a gap."""

from __future__ import annotations

import math
import os
import re
import threading
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any, Callable, Iterable, Iterator, Literal, NamedTuple, Union

import numpy as np

from flawline.core.errors import FlawlineError
from flawline.core.files import walk_files
from flawline.core.image_io import IMAGE_SUFFIXES
from flawline.runtime.frame_processor import load_pixels

# "burst" is a camera pipeline that ends after `num-buffers` frames. Only a "camera" cannot wait for the detector.
SourceKind = Literal["files", "video", "camera", "burst", "iterable"]

VIDEO_SUFFIXES = frozenset(
    {".3gp", ".asf", ".avi", ".flv", ".h264", ".h265", ".hevc", ".m2ts", ".m4v", ".mjpeg", ".mjpg", ".mkv", ".mov"}
    | {".mp4", ".mpeg", ".mpg", ".mts", ".mxf", ".ogv", ".ts", ".webm", ".wmv", ".y4m"}
)
# Every other file in a directory may show a part, so it gets a verdict: "error" unless it can be decoded.
_IGNORED_SUFFIXES = frozenset(
    {".cfg", ".csv", ".htm", ".html", ".ini", ".json", ".jsonl", ".log", ".md", ".names", ".toml", ".tsv", ".txt"}
    | {".xml", ".xmp", ".yaml", ".yml", ".doc", ".docx", ".ods", ".odt", ".pdf", ".pptx", ".xls", ".xlsx"}
    | {".bat", ".cache", ".db", ".ipynb", ".lnk", ".md5", ".onnx", ".pt", ".py", ".sh", ".sha256", ".url"}
)
_IGNORED_NAMES = frozenset({"license", "readme"})
_FROZEN = "The frame is an exact copy of the previous one, so the camera is frozen. Restart it."


class SourceFrame(NamedTuple):
    id: Any
    image: object  # an array or a path; may be None if there is an error
    error: str | None = None


@dataclass(frozen=True)
class ReadOptions:
    """The settings that apply to cameras, and to the caller's iterables."""

    size_hw: tuple[int, int] | None = None  # requested from the camera, which is refused if it delivers another
    reconnect_s: float = math.inf
    stop: threading.Event = field(default_factory=threading.Event)
    copy_frame: Callable[[np.ndarray], np.ndarray] = np.ndarray.copy


@dataclass(frozen=True)
class FrameSource:
    kind: SourceKind
    name: str | None  # without credentials; None for an iterable
    read_frames: Callable[[ReadOptions], Iterator[SourceFrame]]


StreamSource = Union[int, str, "os.PathLike[str]", Iterable[Any], FrameSource]


def resolve_source(source: StreamSource) -> FrameSource:
    """Classify `source` and list a directory, without reading a frame. Raises FlawlineError for an invalid source."""
    if isinstance(source, FrameSource):
        return source
    if not isinstance(source, (int, str, os.PathLike)):
        if isinstance(source, np.ndarray) or not isinstance(source, Iterable):
            remedy = "Give a path, a camera or an iterable of (id, frame) pairs."
            raise FlawlineError(f"source cannot be a {type(source).__name__}", remedy)
        return FrameSource("iterable", None, partial(_read_iterable, source))
    address = str(source) if isinstance(source, int) else os.fspath(source)
    # os.path accepts a GStreamer pipeline that is too long for a file name; pathlib raises.
    if not isinstance(source, int) and os.path.isdir(address):  # noqa: PTH112
        if not (paths := sorted(map(Path, filter(is_media_file, walk_files(address))))):
            remedy = "Give a directory of images, an image, a video or a camera."
            raise FlawlineError("holds no images", remedy, address)
        return FrameSource("files", address, lambda _: (frame for path in paths for frame in read_file(str(path))))
    if not isinstance(source, int) and os.path.isfile(address):  # noqa: PTH113
        return FrameSource("video" if is_video_file(address) else "files", address, lambda _: read_file(address))
    from flawline.runtime.cameras import resolve_camera

    if camera := resolve_camera(address):
        return camera
    remedy = (
        f"Give an image ({', '.join(sorted(IMAGE_SUFFIXES))}), a directory, a video, a camera's number, csi://0, an "
        "rtsp:// address or a GStreamer pipeline."
    )
    raise FlawlineError("does not exist", remedy, redact_url(address))


def is_media_file(path: str) -> bool:
    """Whether a file in a directory needs a verdict."""
    name = Path(path)
    return name.suffix.lower() not in _IGNORED_SUFFIXES and name.name.lower() not in _IGNORED_NAMES


def is_video_file(path: str) -> bool:
    return Path(path).suffix.lower() in VIDEO_SUFFIXES


def redact_url(address: str) -> str:
    """Remove the user, the password and the query of a URL."""
    return re.sub(r"(?<=://).*@", "", address).partition("?")[0] if "://" in address else address


def read_file(path: str) -> Iterator[SourceFrame]:
    """Yield an image's path, which a worker thread decodes, or a video's frames."""
    if not is_video_file(path):
        yield SourceFrame(path, path)
        return
    from flawline.runtime.video import decode_file

    for index, frame in enumerate(decode_file(Path(path))):
        yield SourceFrame(f"{path}#{index}", frame.image, frame.error and f"{path}: {frame.error} Copy the file again.")


def _read_iterable(items: Iterable[Any], options: ReadOptions) -> Iterator[SourceFrame]:
    for index, item in enumerate(items):
        if isinstance(item, (tuple, list)) and len(item) == 2:
            frame_id, image = item
        else:
            frame_id, image = item if isinstance(item, (str, os.PathLike)) else index, item
        if getattr(frame_id, "ndim", 0) >= 2:
            error = "The item is a pair of frames, not (id, frame). Yield each frame with an id of its own."
            yield SourceFrame(index, None, error)
        elif hasattr(image, "__cuda_array_interface__"):  # downloaded, for the same reason as below
            yield SourceFrame(frame_id, np.asarray(load_pixels(image)))
        else:  # copied, since a camera's SDK reuses its buffer while the frame is still in flight
            yield SourceFrame(frame_id, options.copy_frame(image) if isinstance(image, np.ndarray) else image)


class FrozenFrameCheck:
    """Marks each array that equals the previous one as an error: a working sensor has noise."""

    def __init__(self) -> None:
        self._previous = np.empty(0)

    def __call__(self, frame: SourceFrame) -> SourceFrame:
        if not isinstance(frame.image, np.ndarray) or frame.image.ndim < 2:
            return frame
        previous, self._previous = self._previous, frame.image
        # Every 64th row decides it for nearly all frames.
        is_frozen = np.array_equal(frame.image[::64], previous[::64]) and np.array_equal(frame.image, previous)
        return frame._replace(error=frame.error or _FROZEN) if is_frozen else frame
