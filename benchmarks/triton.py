"""Compare a real Triton server's results with the Detector's, and time both.

python -m benchmarks.triton BUNDLE IMAGES, for a bundle exported with `--for triton`. docs/servers.md has the setup.
"""

import json
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

from flawline import Detector
from flawline.core.image_io import decode_image, list_images
from tests.export.triton_server import TritonServer, inspect_frame


def compare_with_detector(bundle: Path, image_directory: Path) -> dict:
    frames = [np.atleast_3d(decode_image(path)) for path in list_images(image_directory)]
    equal_count = detection_count = 0
    detector_ms, triton_ms = [], []
    with tempfile.TemporaryDirectory() as directory, Detector(bundle) as detector:
        server = TritonServer(bundle / "triton-detector", Path(directory))
        with server:
            server.wait_until_ready()
            for frame in frames:
                start_time = time.perf_counter()
                expected = detector(frame)
                detector_ms.append(1000 * (time.perf_counter() - start_time))
                start_time = time.perf_counter()
                response = inspect_frame([server.client], frame)
                triton_ms.append(1000 * (time.perf_counter() - start_time))
                is_equal = json.loads(response.as_numpy("json").tobytes())["verdict"] == expected.verdict
                for name in ("boxes", "scores", "class_ids"):
                    is_equal &= np.array_equal(response.as_numpy(name), getattr(expected, name))
                equal_count += is_equal
                detection_count += len(expected)
    return {
        "backend": detector.backend,
        "precision": detector.precision,
        "images": len(frames),
        "images with identical results": equal_count,
        "detections": detection_count,
        "Detector median ms": round(float(np.median(detector_ms)), 2),
        "Triton median ms": round(float(np.median(triton_ms)), 2),
    }


if __name__ == "__main__":
    print(json.dumps(compare_with_detector(Path(sys.argv[1]).resolve(), Path(sys.argv[2])), indent=2))
