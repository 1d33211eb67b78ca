import time

import pytest

from flawline.station.camera import Camera
from flawline.station.config import CameraConfig
from flawline.station.parts import Part


@pytest.mark.parametrize(
    "events, expected_indices",
    [
        ("trigger frame trigger frame", [0, 1]),
        ("trigger timeout frame trigger frame", [1]),
        ("trigger timeout trigger frame timeout trigger frame", [2]),
        ("trigger timeout trigger timeout frame trigger frame", []),
        ("trigger timeout trigger timeout frame frame trigger frame", [2]),
        ("trigger timeout trigger timeout trigger frame timeout trigger frame", [3]),
        ("trigger trigger frame trigger frame trigger frame", []),
        ("trigger trigger frame frame trigger frame", [2]),
    ],
)
def test_part_gets_no_frame_while_earlier_frame_is_outstanding(tmp_path, events, expected_indices):
    camera = Camera("top", CameraConfig("tests.fakes.sdk_camera:open_top"), tmp_path, has_plc=True)
    parts, claimed_indices = [], []
    for event in events.split():
        if event == "trigger":
            for part in parts:
                part.is_closed = True
            parts.append(Part("", len(parts) + 1, ["top"], "", timeout_s=600))
            camera.trigger(parts[-1])
        elif event == "timeout":
            parts[-1].is_closed, parts[-1].timeout_s = True, -1
        elif part := camera._claim_part(time.monotonic()):
            claimed_indices.append(parts.index(part))
    assert claimed_indices == expected_indices
