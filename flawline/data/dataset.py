"""The records that every label format is loaded into."""

from __future__ import annotations

from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from flawline.core.detections import Labels
from flawline.data.image_scan import ImageMetadata


@dataclass(frozen=True, eq=False)
class Sample:
    """One labelled image. A sample without boxes is a good part."""

    path: Path
    boxes: np.ndarray  # (N, 4) float32 xyxy, as fractions of the image's width and height
    class_ids: np.ndarray  # (N,) integers
    # The loader sets these two from its image scan. They are None in a sample that was built from a path alone.
    size_hw: tuple[int, int] | None = None  # after EXIF rotation
    bit_depth: int | None = None  # 8, or the least of 10, 12, 14 and 16 that holds the image's maximum value

    @classmethod
    def from_good_image(cls, path: Path) -> Sample:
        return cls(path, np.empty((0, 4), np.float32), np.empty(0, np.intp))

    def get_pixel_labels(self, size_hw: tuple[int, ...]) -> Labels:
        """The boxes in pixels, given the shape of this image's frame."""
        return Labels(self.boxes * np.array(size_hw[1::-1] * 2, np.float32), self.class_ids)


@dataclass(frozen=True, eq=False)
class Dataset:
    root: Path
    classes: list[str]
    train: list[Sample]
    val: list[Sample]
    test: list[Sample]
    good: list[Path] = field(default_factory=list)  # defect-free images in no split, for false-reject rates
    bit_depth: int = 8  # the maximum over its images
    made_split: bool = False  # whether flawline selected the validation images
    metadata: dict[Path, ImageMetadata] = field(default_factory=dict, repr=False)  # of every image, good parts included
    other_roots: list[Path] = field(default_factory=list)  # of the datasets that were joined to the first

    @property
    def roots(self) -> list[Path]:
        return [self.root, *self.other_roots]

    @property
    def paths(self) -> list[Path]:
        """The path of every image, good parts included."""
        return [*(sample.path for sample in (*self.train, *self.val, *self.test)), *self.good]
