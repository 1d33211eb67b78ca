"""The interface that the Detector and the parity gate need from a backend."""

from __future__ import annotations

import copy
from abc import ABC, abstractmethod
from typing import ClassVar, Mapping, Sequence, TypeVar

import numpy as np

from flawline.bundle.bundle import Bundle
from flawline.core.errors import InspectionError
from flawline.core.letterbox import LetterboxTransform

BackendType = TypeVar("BackendType", bound="Backend")


class Backend(ABC):
    """One precision of one bundle, ready to run. Any thread may use it, but only one at a time.

    The constructor compiles the bundle's graph, unless `compiled` is what `serialize` returned in the same environment.
    `input_hw` is the input size, if it is not the bundle's. On failure it raises FlawlineError and holds no resources.
    """

    name: ClassVar[str]
    compiled_suffix: ClassVar[str] = ".blob"  # of its files in the engine cache
    compiles_quickly: ClassVar[bool] = True  # whether a frame can wait for another input size to be compiled
    images: np.ndarray  # the (B, H, W, 3) uint8 input buffer, allocated once; callers write into it
    anomaly_outputs: np.ndarray | None = None  # (B, N) from the anomaly head, if any; valid until the next run
    _batch_index = -1  # the one that `infer` used last

    @abstractmethod
    def __init__(
        self, bundle: Bundle, precision: str, compiled: bytes | None = None, input_hw: tuple[int, int] | None = None
    ) -> None: ...

    @classmethod
    @abstractmethod
    def describe_environment(cls) -> str:
        """Return the library version and the device, which are part of the engine cache's key.

        Raises FlawlineError, naming what is missing, if this backend cannot run here.
        """

    @classmethod
    def get_cache_key_values(cls) -> Mapping[str, object]:
        """Return the compiler settings that the engine cache's key must also cover, as plain data."""
        return {}

    @abstractmethod
    def run(self) -> tuple[np.ndarray, np.ndarray]:
        """Return boxes (B, A, 4) and scores (B, A, classes) for `images`. They are valid until the next call.

        Raises InspectionError if the network did not run.
        """

    def find_candidates(self, min_score: float) -> Sequence[tuple[np.ndarray, np.ndarray]]:
        """Like `run`, as each image's boxes and scores. Anchors with no score of `min_score` may be omitted."""
        return list(zip(*self.run()))

    def prepare_frames(self, transform: LetterboxTransform, channels: int, rgb: bool) -> object:
        """Build and cache whatever speeds up frames of this layout. Only a backend that preprocesses has any."""
        return None

    def allocate_frame(self, shape: tuple[int, ...]) -> np.ndarray:
        """Return a zeroed uint8 array in the memory that this backend reads fastest. It outlives the backend."""
        return np.zeros(shape, np.uint8)

    def clone(self: BackendType) -> BackendType:
        """Return a backend for the same compiled model with separate buffers. The two can run concurrently."""
        clone = copy.copy(self)
        clone._allocate_buffers()
        return clone

    def _allocate_buffers(self) -> None:
        self.images = np.zeros_like(self.images)

    def serialize(self) -> bytes:
        """Return the compiled model for the engine cache, or empty bytes if the library cannot serialize it."""
        return b""

    @abstractmethod
    def close(self) -> None:
        """Free all resources. A second call does nothing."""

    def infer(self, image: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return boxes (A, 4) and scores (A, classes) for one letterboxed (H, W, 3) image.

        Successive calls use successive batch indices, so that the gate covers all of them.
        """
        if image.shape != self.images.shape[1:]:
            cause = f"The graph's input shape is {self.images.shape[1:]}, but the image's is {image.shape}"
            raise InspectionError(cause, "Export the bundle again.")
        index = self._batch_index = (self._batch_index + 1) % len(self.images)
        self.images[index] = image
        boxes, scores = self.run()
        return boxes[index], scores[index]

    def get_anomaly_output(self) -> np.ndarray | None:
        """Return the anomaly head's output for the image of the last `infer`."""
        return None if self.anomaly_outputs is None else self.anomaly_outputs[self._batch_index]

    def __enter__(self: BackendType) -> BackendType:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
