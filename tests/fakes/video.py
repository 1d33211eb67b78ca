"""Encoding of small test videos."""

from fractions import Fraction

import av
import numpy as np


def make_video_frames(count=36, side=96):
    """Frames that differ from each other: a textured background, and a square that moves."""
    background = np.kron(np.random.default_rng(0).integers(60, 200, (side // 4, side // 4, 3)), np.ones((4, 4, 1)))
    frames = [np.roll(background, index, axis=1).astype(np.uint8) for index in range(count)]
    for index, frame in enumerate(frames):
        top, left = 7 * index % (side - 16), 29 * index % (side - 16)
        frame[top : top + 16, left : left + 16] = 255 * (index % 2)
    return frames


def write_video(path, frames, codec="mjpeg", timestamps=None, audio_s=0, **options):
    """`timestamps` are in frame periods of 1/25 s. `audio_s` adds a silent audio stream of that duration."""
    with av.open(str(path), "w") as container:
        stream = container.add_stream(codec, 25, options={"g": "9", "b": "600k", **options})
        stream.codec_context.height, stream.codec_context.width = frames[0].shape[:2]
        stream.codec_context.pix_fmt = "yuvj420p" if codec == "mjpeg" else "yuv420p"
        audio = container.add_stream("mp2", 48000) if audio_s else None
        for timestamp, image in zip(timestamps or range(len(frames)), frames):
            frame = av.VideoFrame.from_ndarray(image, "bgr24")
            frame.pts, frame.time_base = timestamp, Fraction(1, 25)
            container.mux(stream.encode(frame))
        container.mux(stream.encode(None))
        if audio:
            silence = av.AudioFrame.from_ndarray(np.zeros((1, 96000 * audio_s), np.int16), "s16", "stereo")
            silence.sample_rate, silence.pts = 48000, 0
            container.mux([*audio.encode(silence), *audio.encode(None)])
    return path
