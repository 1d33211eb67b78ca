"""Good demo parts that no bundle has seen, and a defect of no trained class."""

import numpy as np

from flawline import Detector
from flawline.data.demo import _render_part


def make_good_parts(count, seed=1):
    rng = np.random.default_rng(seed)
    return [_render_part(rng, 96, np.zeros(0, int))[0] for _ in range(count)]


def add_stripes(frame, left=32, top=48, side=24, amplitude=45):
    """Return a copy with a square of vertical stripes, whose mean brightness is the surface's."""
    frame = frame.astype(int)
    frame[top : top + side, left : left + side] += amplitude * np.resize([1, 1, -1, -1], side)[:, None]
    return frame.clip(0, 255).astype(np.uint8)


def find_undetected_defects(bundle, count):
    """Return striped parts that have an anomaly and no detection, which depends on the trained weights."""
    frames = [add_stripes(part, amplitude=x) for part in make_good_parts(6, seed=2) for x in range(20, 60, 4)]
    with Detector(bundle, backend="onnxruntime", precision="fp32") as detector:
        return [x for x, result in zip(frames, detector(frames)) if result.verdict == "fail" and not len(result)][
            :count
        ]
