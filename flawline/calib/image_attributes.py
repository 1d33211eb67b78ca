"""The attributes by which calibration and golden images are selected, from labels or from FP32 detections."""

from __future__ import annotations

import os
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Mapping, NamedTuple, Sequence

import cv2
import numpy as np

from flawline.bundle.manifest import Manifest
from flawline.core.boxes import box_area
from flawline.core.detections import Detections, Labels
from flawline.core.errors import FlawlineError, InspectionError
from flawline.core.image_hash import hash_file_bytes, hash_pixels
from flawline.core.image_io import ImageFile, convert_to_frame
from flawline.core.image_statistics import ImageStatistics, measure_image
from flawline.core.input_spec import InputSpec
from flawline.core.postprocess import Selector
from flawline.core.progress import track_progress
from flawline.core.tiling import compute_tile_grid
from flawline.data.dataset import Sample
from flawline.runtime.backends.base import Backend
from flawline.runtime.batch_inference import predict_images

MAX_SIDE_BY_SIZE = {"tiny": 16, "small": 32, "medium": 96, "large": np.inf}  # in network pixels
_MAX_THREADS = 4  # each holds one decoded image


class ImageSummary(NamedTuple):
    """What export and calibration keep of a decoded image, so that they decode and hash it only once."""

    path: Path
    size_hw: tuple[int, int]
    image_hashes: frozenset[str]
    brightness: float  # mean gray level
    deviation: float  # standard deviation in gray levels, of the channel with the highest
    statistics: ImageStatistics | None = None  # for the image-quality limits, if requested


class ImageAttributes(NamedTuple):
    path: Path
    image_hashes: frozenset[str]
    class_ids: frozenset[int]
    sizes: frozenset[str]  # keys of MAX_SIDE_BY_SIZE
    brightness: float

    @classmethod
    def from_boxes(cls, image: ImageSummary, boxes: Labels | Detections, spec: InputSpec) -> ImageAttributes:
        sides = np.sqrt(box_area(boxes.boxes)) * compute_tile_grid(image.size_hw, spec).scale
        sizes = frozenset(next(name for name, limit in MAX_SIDE_BY_SIZE.items() if side <= limit) for side in sides)
        return cls(image.path, image.image_hashes, frozenset(boxes.class_ids.tolist()), sizes, image.brightness)


def summarize_images(paths: Sequence[Path], spec: InputSpec, with_statistics: bool = False) -> dict[Path, ImageSummary]:
    """Read each file once. Raises FlawlineError for one that is unreadable or deeper than `spec.bit_depth`."""

    def summarize_image(path: Path) -> ImageSummary:
        file = ImageFile.read(path)
        pixels = file.decode()
        frame = convert_to_frame(pixels, spec.bit_depth, path)
        means, deviations = cv2.meanStdDev(frame)
        return ImageSummary(
            path,
            frame.shape[:2],
            frozenset({hash_file_bytes(file.data), hash_pixels(frame)}),
            float(means.mean()),
            float(deviations.max()),
            measure_image(pixels, spec) if with_statistics else None,
        )

    try:
        with ThreadPoolExecutor(min(os.cpu_count() or 1, _MAX_THREADS)) as pool:
            return dict(zip(track_progress(paths, "Reading the images"), pool.map(summarize_image, paths)))
    except InspectionError as error:  # bad input (exit code 2), not a failed inspection
        raise FlawlineError(error.cause, error.remedy, error.path) from error


def describe_labelled_images(
    samples: Sequence[Sample], summaries: Mapping[Path, ImageSummary], spec: InputSpec
) -> list[ImageAttributes]:
    images = [summaries[sample.path] for sample in samples]
    return [
        ImageAttributes.from_boxes(image, sample.get_pixel_labels(image.size_hw), spec)
        for image, sample in zip(images, samples)
    ]


def describe_unlabelled_images(
    images: Sequence[ImageSummary], fp32: Backend, manifest: Manifest
) -> list[ImageAttributes]:
    selector, paths = Selector.from_thresholds(manifest.thresholds), [image.path for image in images]
    predictions = predict_images(fp32, manifest.input, selector, paths, "Detecting defects with FP32")
    return [
        ImageAttributes.from_boxes(image, prediction.detections, manifest.input)
        for prediction, image in zip(predictions, images)
    ]
