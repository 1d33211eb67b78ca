"""The Detector: the runtime's public entry point."""

from __future__ import annotations

import os
from contextlib import suppress
from numbers import Integral
from typing import TYPE_CHECKING, Any, Callable, Generator, Literal, Mapping, Sequence, TypeVar, Union, overload

import numpy as np
from msgspec.structs import replace

from flawline.bundle.bundle import Bundle
from flawline.bundle.manifest import Manifest
from flawline.bundle.metrics_schema import Claim
from flawline.core.arguments import PathLike, parse_class_ids, parse_size_hw, validate_choice
from flawline.core.errors import FlawlineError, InspectionError
from flawline.core.image_io import MAX_PIXELS
from flawline.core.input_contract import validate_frame_size
from flawline.core.input_spec import InputSpec
from flawline.core.postprocess import Thresholds
from flawline.core.rules_file import parse_conf
from flawline.core.tiling import Window, compute_tile_grid
from flawline.runtime.backend_selection import load_backend, load_cached_backend
from flawline.runtime.claim_check import ClaimCheck
from flawline.runtime.frame_processor import FramePreprocessor, FrameProcessor, attach_path_to_errors
from flawline.runtime.input_sizes import ResizedBackendLoader
from flawline.runtime.result import Result, StreamResult
from flawline.runtime.runner import RunnerPool

if TYPE_CHECKING:
    from flawline.runtime.sources import StreamSource

T = TypeVar("T")
Image = Union[np.ndarray, PathLike]


class Detector:
    """Detects defects in frames with a bundle from `flawline export`. Threads may share one.

    By default it uses the best available backend, and the fastest precision that passes the gate on it. `conf` replaces
    the bundle's thresholds: one for all classes, or some by class name. `order` is the channel order of arrays. `tile`
    declares what a frame of another size than the data's is: True, another view at the same pixel scale; False, the
    same view at another resolution. `stretch` declares the same view, and resizes it to the data's aspect ratio.
    `frame_size` is the camera's, as "WxH" or (width, height). `roi` limits the inspection to (left, top, right,
    bottom). A part fails unless each class in `require` is detected. `strict` never builds an engine or falls back.
    `force` allows a bundle or a named precision that failed the gate or the accuracy guard.
    """

    def __init__(
        self,
        bundle: PathLike,
        *,
        precision: str | None = None,
        backend: str | None = None,
        conf: float | Mapping[str, float] | None = None,
        order: Literal["bgr", "rgb"] = "bgr",
        tile: bool | None = None,
        stretch: bool | None = None,
        frame_size: int | str | tuple[int, int] | None = None,
        roi: Sequence[int] | None = None,
        require: str | Sequence[str] = (),
        strict: bool = False,
        force: bool = False,
    ) -> None:
        validate_choice("order", order, ("bgr", "rgb"))
        if strict and force:
            raise FlawlineError("strict runs only a model that passed the gate, so it excludes force", "Remove one.")
        opened_bundle = Bundle.open(bundle)
        manifest, region = opened_bundle.manifest, None if roi is None else _parse_roi(roi)
        required_class_ids = parse_class_ids("require", require, manifest.classes)
        conf_by_class = _parse_conf(conf, manifest.classes)
        thresholds = _override_thresholds(manifest, conf_by_class, required_class_ids)
        frame_hw = None if frame_size is None else parse_size_hw("frame_size", frame_size)
        spec = manifest.input.with_tile(tile, stretch, frame_hw)
        if frame_hw:
            _validate_frame_size_option(frame_hw, spec, region)
        self._backend, self.precision = (
            load_cached_backend(opened_bundle, backend, precision)
            if strict
            else load_backend(opened_bundle, backend, precision, force)
        )
        self.backend = self._backend.name
        self.bundle_id = opened_bundle.id
        self.classes = manifest.classes
        self.input = spec
        overridden = replace(manifest, input=manifest.input.with_tile(tile, stretch))
        self._claim_check = ClaimCheck(overridden, self.precision, thresholds, self.backend, has_roi=bool(region))
        overrides = {
            "conf": conf_by_class or None if conf is None or isinstance(conf, Mapping) else thresholds.conf[0],
            "roi": region and list(region),
            "require": [self.classes[class_id] for class_id in required_class_ids] or None,
            "tile": tile,
            "stretch": stretch,
            "force": bool(force) or None,
        }
        self.overrides = {name: value for name, value in overrides.items() if value is not None}
        loader = ResizedBackendLoader(opened_bundle, type(self._backend), self.precision, strict)
        self._runner_pool = RunnerPool(self._backend, spec, loader)
        self._preprocessor, self._strict = FramePreprocessor(opened_bundle, spec, self._runner_pool, region), strict
        self._preprocessor.on_new_grid = self._claim_check.check_grid
        self._frame_processor = FrameProcessor(
            self._preprocessor, self.classes, thresholds, required_class_ids, order == "rgb", self.overrides
        )
        if spec.framing.camera_hw:  # so that the first frame does not wait for a compilation
            with suppress(InspectionError):  # such frames are refused when they arrive
                self._prepare_frames(spec.framing.camera_hw, channel_counts=(1, 3))

    @property
    def claim(self) -> Claim | None:
        """The bound on the escape rate. None unless it covers these settings, and how large frames are inspected."""
        return self._claim_check.claim

    def _prepare_frames(self, frame_hw: tuple[int, int], channel_counts: Sequence[int]) -> None:
        grid, _ = self._preprocessor.plan_frame_size(frame_hw)
        backend = self._runner_pool.get_backend(grid.input_hw)
        for channels in () if self._strict else channel_counts:
            backend.prepare_frames(grid.transform, channels, self._frame_processor.rgb)

    def allocate_frame(self, frame_size: int | str | tuple[int, int] | None = None, channels: int = 3) -> np.ndarray:
        """Return a uint8 (H, W, 3) or, for one channel, (H, W) buffer for a camera to write into.

        On TensorRT it is page-locked, so inspecting it needs no copy on the host. The default size is the camera's.
        """
        channels = validate_choice("channels", channels, (1, 3))
        frame_hw = self.input.framing.camera_hw if frame_size is None else parse_size_hw("frame_size", frame_size)
        if frame_hw is None:
            raise FlawlineError("The camera's frame size is unknown", 'Pass frame_size, such as "2448x2048".')
        if frame_hw[0] * frame_hw[1] > MAX_PIXELS:
            raise FlawlineError(f"frame_size is over {MAX_PIXELS // 10**6} megapixels", "Give the camera's size.")
        _validate_frame_size_option(frame_hw, self.input, self._preprocessor.roi)
        self._prepare_frames(frame_hw, [channels])
        return self._backend.allocate_frame(frame_hw if channels == 1 else (*frame_hw, 3))

    def __repr__(self) -> str:
        settings = {"bundle_id": self.bundle_id, "backend": self.backend, "precision": self.precision, **self.overrides}
        return f"Detector({', '.join(f'{name}={value!r}' for name, value in settings.items())})"

    @overload
    def __call__(self, image: Image) -> Result: ...
    @overload
    def __call__(self, image: list[Image] | tuple[Image, ...]) -> list[Result]: ...
    def __call__(self, image: Image | list[Image] | tuple[Image, ...]) -> Result | list[Result]:
        """Inspect an array, a CUDA array or an image file, or a list. Raises InspectionError for a refused frame."""
        if not isinstance(image, (list, tuple)):
            return self._inspect_batch([image])[0]
        batch_size = self._runner_pool.batch_size
        batches = (image[offset : offset + batch_size] for offset in range(0, len(image), batch_size))
        return [result for batch in batches for result in self._inspect_batch(batch)]

    def _inspect_batch(self, images: Sequence[Image]) -> list[Result]:
        processor = self._frame_processor
        requests = [_call_for_image(image, processor.preprocess_frame, image, processor.rgb) for image in images]
        outputs = self._runner_pool.run(requests)
        return [
            _call_for_image(image, processor.build_result, request, output)
            for image, request, output in zip(images, requests, outputs)
        ]

    def stream(self, source: StreamSource, **options: Any) -> Generator[StreamResult, None, None]:
        """Yield a result for every frame of a file, directory, video, camera or iterable of `(id, frame)`, in order.

        A frame that cannot be inspected gets the verdict "error". `options` are those of `stream.StreamOptions`.
        """
        from flawline.runtime.stream import StreamOptions, StreamPipeline

        return StreamPipeline(
            source, StreamOptions(**options), self._frame_processor, self._runner_pool, self.bundle_id
        ).iterate_results()

    def close(self) -> None:
        """Wait for the frames in flight, and free the model."""
        self._runner_pool.close()
        self._backend.close()

    def __enter__(self) -> Detector:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def _call_for_image(image: Image, function: Callable[..., T], *arguments: object) -> T:
    """Call `function`, and name the image in its errors if it is a file."""
    if isinstance(image, np.ndarray) or not isinstance(image, (str, os.PathLike)):  # the second test is slow
        return function(*arguments)
    with attach_path_to_errors(image):
        return function(*arguments)


def _validate_frame_size_option(frame_hw: tuple[int, int], spec: InputSpec, roi: Window | None) -> None:
    """A `frame_size` at which every frame would be refused is a usage error."""
    try:
        validate_frame_size(frame_hw, spec)
        compute_tile_grid(frame_hw, spec, roi)
    except InspectionError as error:
        raise FlawlineError(error.cause, error.remedy) from error


def _parse_roi(roi: Sequence[int]) -> Window:
    if np.shape(roi) == (4,) and all(isinstance(coordinate, Integral) for coordinate in roi):
        left, top, right, bottom = map(int, roi)
        if 0 <= left < right and 0 <= top < bottom:
            return left, top, right, bottom
    raise FlawlineError(
        f"roi cannot be {roi!r}", "Give left, top, right and bottom as integer pixels, such as (0, 100, 2448, 900)."
    )


def _parse_conf(conf: float | Mapping[str, float] | None, classes: Sequence[str]) -> dict[str, float]:
    """Return the overridden thresholds by class name."""
    values = {} if conf is None else conf if isinstance(conf, Mapping) else dict.fromkeys(classes, conf)
    return {
        validate_choice("A class in conf", name, classes): parse_conf("conf", value) for name, value in values.items()
    }


def _override_thresholds(
    manifest: Manifest, conf_by_class: Mapping[str, float], required_class_ids: list[int]
) -> Thresholds:
    """A required class is not a defect."""
    stored = manifest.thresholds
    conf = [conf_by_class.get(name, stored_conf) for name, stored_conf in zip(manifest.classes, stored.conf)]
    return replace(stored, conf=conf, benign=list(dict.fromkeys([*stored.benign, *required_class_ids])))
