"""A fake backend whose scores are read from the pixels, with bundles and datasets for it.

An image has four squares. Each is one anchor, whose blue and green levels out of 250 are the two classes' scores.
"""

import cv2
import numpy as np

from flawline.bundle.int8_schema import Coverage, Int8Record
from flawline.bundle.manifest import Manifest
from flawline.bundle.names import PRECISIONS, TRAINING_HASHES
from flawline.bundle.writer import BundleWriter
from flawline.core.image_hash import compute_image_hashes
from flawline.core.image_io import read_image
from flawline.core.input_spec import InputSpec
from flawline.core.postprocess import Thresholds
from flawline.parity.golden import GoldenSample, write_golden
from flawline.runtime.backends.base import Backend

CLASSES = ["crack", "seam"]
SQUARES = np.array([[0, 0, 32, 32], [32, 0, 64, 32], [0, 32, 32, 64], [32, 32, 64, 64]], np.float32)


def make_image(scores, serial=0):
    """`scores` is a (crack, seam) pair for each of the first squares. `serial` makes the image unique."""
    image = np.zeros((64, 64, 3), np.uint8)
    for (left, top, right, bottom), pair in zip(SQUARES.astype(int), scores):
        image[top:bottom, left:right, :2] = np.round(np.multiply(pair, 250))
    image[0, :2, 1] = divmod(serial, 256)
    return image


def compute_reference_outputs(image):
    return SQUARES, np.maximum(image[16::32, 16::32, :2].reshape(4, 2) / np.float32(250), 1e-5)


class FakeBackend(Backend):
    """A precision's "graph" is the text of a gain on the scores and the blue-green order of the classes."""

    name = "fake"

    def __init__(self, bundle, precision, compiled=None):
        gain, *order = bundle.get_path(f"{precision}.onnx").read_text().split()
        self._gain, self._order = np.float32(gain), list(map(int, order))
        self.images = np.zeros((1, 64, 64, 3), np.uint8)

    @classmethod
    def describe_environment(cls):
        return "fake"

    def run(self):
        boxes, scores = compute_reference_outputs(self.images[0])
        return boxes[None], scores[None][..., self._order] * self._gain

    def close(self):
        pass


def make_bundle(
    directory, classes=CLASSES, conf=0.25, int8_gain=0.96, training_images=(), golden=((0.9, 0), (0.256, 0), (0, 0.8))
):
    coverage = Coverage(8, 20, True, {"crack": (5, 12), "seam": (0, 0)}, {"small": (5, 12)}, {"dark": (8, 20)}, (3, 8))
    int8 = Int8Record(
        key="",
        method="calibration",
        coverage=coverage,
        float_layers=["stem.conv"],
        int8_mac_fraction=0.95,
        budget=0.005,
        changed=0.01,
        comparison=None,
        is_conclusive=True,
        accepted=True,
        reason="INT8 is within its budget.",
    )
    manifest = Manifest.create_initial(classes, InputSpec((64, 64), 114, 8), Thresholds([conf] * 2, 0.7, []))
    bundle, order = BundleWriter(directory, manifest), [1, 0] if classes == CLASSES[::-1] else [0, 1]
    bundle.update_manifest(verified=bool(golden), int8=int8)
    for precision in PRECISIONS:
        bundle.add_file(f"{precision}.onnx", f"{int8_gain if precision == 'int8' else 1} {order[0]} {order[1]}")
    boxes, scores = compute_reference_outputs(make_image(golden))
    write_golden(bundle, [GoldenSample("golden.png", set(), make_image(golden), boxes, scores[:, order])])
    bundle.add_file(
        TRAINING_HASHES,
        "\n".join(
            image_hash for path in training_images for image_hash in compute_image_hashes(path, read_image(path, 8))
        ),
    )
    bundle.save_manifest()
    return bundle


def write_images(directory, images, first_serial):
    directory.mkdir(parents=True, exist_ok=True)
    for serial, (name, scores) in enumerate(images.items(), first_serial):
        cv2.imwrite(str(directory / f"{name}.png"), make_image(scores, serial))
    return directory


def make_dataset(directory, images, first_serial=1):
    """Each image's first square is labelled with whichever class scores higher there."""
    for split, split_images, serial in (("train", {"train": [(0.9, 0)]}, 0), ("val", images, first_serial)):
        write_images(directory / "images" / split, split_images, serial)
        (directory / "labels" / split).mkdir(parents=True)
        for name, scores in split_images.items():
            (directory / "labels" / split / f"{name}.txt").write_text(f"{np.argmax(scores[0])} 0.25 0.25 0.5 0.5\n")
    (directory / "data.yaml").write_text(f"train: images/train\nval: images/val\nnames: {CLASSES}\n")
    return directory


def make_crack_scores(scores):
    return {f"part{index // 2:02}_{index % 2}": [(score, 0)] for index, score in enumerate(scores)}
