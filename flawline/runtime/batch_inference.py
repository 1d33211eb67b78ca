"""Running a backend over many image files, for evaluation and calibration."""

from __future__ import annotations

from collections import deque
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing
from itertools import islice
from pathlib import Path
from typing import Callable, Collection, Iterator, NamedTuple, TypeVar

import numpy as np

from flawline.bundle.bundle import Bundle
from flawline.core.detections import Detections
from flawline.core.errors import InspectionError
from flawline.core.image_io import read_image
from flawline.core.inference import InferenceOutput, InferenceRequest, make_request
from flawline.core.input_contract import is_oversized, validate_frame_size
from flawline.core.input_spec import InputSpec
from flawline.core.postprocess import Selector
from flawline.core.progress import track_progress
from flawline.runtime.backends.base import Backend
from flawline.runtime.frame_processor import FramePreprocessor, attach_path_to_errors
from flawline.runtime.input_sizes import ResizedBackendLoader
from flawline.runtime.runner import RunnerPool

T = TypeVar("T")
_MIN_DOUBLE_BUFFERED_FILES = 100  # for fewer, creating a second runner costs more time than it saves


class ImagePrediction(NamedTuple):
    path: Path
    frame: np.ndarray  # do not keep it for every image, or memory grows with the image count
    detections: Detections  # in frame pixels


class ImageInspection(NamedTuple):
    """Either `output` or `error` is None."""

    path: Path
    frame: np.ndarray | None  # None if the file was refused before inference
    output: InferenceOutput | None  # `output.select(selector)` gives the Detector's detections at any thresholds
    error: InspectionError | None  # where a stream gives the verdict "error"


def read_request(path: Path, spec: InputSpec, selector: Selector) -> InferenceRequest:
    frame = read_image(path, spec.bit_depth)
    with attach_path_to_errors(path):
        if is_oversized(frame.shape[:2], spec):
            validate_frame_size(frame.shape[:2], spec)
        return make_request(frame, spec, selector.min_score)


def predict_images(
    backend: Backend, spec: InputSpec, selector: Selector, paths: Collection[Path], description: str
) -> Iterator[ImagePrediction]:
    """Yield each file's detections in order, with no image-quality check. Raises for an unreadable file."""

    def predict_batch(batch: list[Path]) -> list[ImagePrediction]:
        requests = [read_request(path, spec, selector) for path in batch]
        return [
            ImagePrediction(path, request.frame, output.select(selector))
            for path, request, output in zip(batch, requests, pool.run(requests))
        ]

    with closing(RunnerPool(backend, spec)) as pool:
        yield from _map_batches(predict_batch, pool, paths, description)


def inspect_images(
    bundle: Bundle, backend: Backend, precision: str, min_score: float, paths: Collection[Path], description: str
) -> Iterator[ImageInspection]:
    """Yield each file's candidates of at least `min_score` in order, with all the checks of the Detector."""

    def inspect_batch(batch: list[Path]) -> list[ImageInspection]:
        inspections, requests = {}, {}
        for path in batch:
            try:
                with attach_path_to_errors(path):
                    requests[path] = preprocessor.build_request(path, min_score)
            except InspectionError as error:
                inspections[path] = ImageInspection(path, None, None, error.with_traceback(None))
        for (path, request), output in zip(requests.items(), pool.run(list(requests.values()))):
            try:
                with attach_path_to_errors(path):
                    preprocessor.validate_quality(request, output)
                inspections[path] = ImageInspection(path, request.frame, output, None)
            except InspectionError as error:
                inspections[path] = ImageInspection(path, request.frame, None, error.with_traceback(None))
        return [inspections[path] for path in batch]

    loader = ResizedBackendLoader(bundle, type(backend), precision)
    with closing(RunnerPool(backend, bundle.manifest.input, loader)) as pool:
        preprocessor = FramePreprocessor(bundle, bundle.manifest.input, pool)
        yield from _map_batches(inspect_batch, pool, paths, description)


def _map_batches(
    process_batch: Callable[[list[Path]], list[T]], pool: RunnerPool, paths: Collection[Path], description: str
) -> Iterator[T]:
    """Yield the results in order, with a progress bar. With many files, two batches are in flight."""
    thread_count = 2 if len(paths) >= _MIN_DOUBLE_BUFFERED_FILES else 1
    if thread_count > 1:
        pool.enable_double_buffering()
    pending_paths = track_progress(paths, description)
    futures: deque[Future[list[T]]] = deque()
    with ThreadPoolExecutor(thread_count) as executor:
        while batch := list(islice(pending_paths, pool.batch_size)):
            results = futures.popleft().result() if len(futures) == thread_count else []
            futures.append(executor.submit(process_batch, batch))
            yield from results
        for future in futures:
            yield from future.result()
