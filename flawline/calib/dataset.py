"""The images given for calibration, a labelled dataset or an unlabelled directory, and which of them may calibrate."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path
from typing import Mapping, NamedTuple

from flawline.bundle.manifest import Manifest
from flawline.calib.image_attributes import (
    ImageAttributes,
    ImageSummary,
    describe_labelled_images,
    describe_unlabelled_images,
)
from flawline.core.errors import FlawlineError, InspectionError
from flawline.core.files import sha256_text
from flawline.core.image_io import list_images, read_image_size
from flawline.data.dataset import Dataset
from flawline.data.loader import is_dataset, load_dataset
from flawline.data.validation import DatasetPaths, UnlabelledPolicy, parse_dataset_paths
from flawline.evaluation.evaluation_set import ImageIdentity
from flawline.evaluation.validation_set import ValidationSet
from flawline.runtime.backends.base import Backend

_MIN_DEVIATION = 1.0  # gray levels; below the sensor noise in any image of a real part


class ImageCollection(NamedTuple):
    """The `data` argument of export, calibration and QAT."""

    root: Path  # the first directory, for messages
    dataset: Dataset | None  # None if no directory has labels
    paths: list[Path]  # of every image

    @classmethod
    def load(cls, data: DatasetPaths, classes: list[str], unlabelled: UnlabelledPolicy = None) -> ImageCollection:
        roots = parse_dataset_paths(data)
        if any(map(is_dataset, roots)):
            dataset = load_dataset(roots, classes, unlabelled=unlabelled)
            return cls(roots[0], dataset, dataset.paths)
        return cls(roots[0], None, [path for root in roots for path in _list_unlabelled_images(root)])

    def read_sizes(self) -> dict[Path, tuple[int, int]]:
        """Return each image's (height, width), from the dataset scan if there was one."""
        if self.dataset:
            return {path: self.dataset.metadata[path].size_hw for path in self.paths}
        try:
            return {path: read_image_size(path) for path in self.paths}
        except InspectionError as error:  # bad input (exit code 2), not a failed inspection
            raise FlawlineError(error.cause, error.remedy, error.path) from error


@dataclass(frozen=True)
class CalibrationDataset:
    path: Path
    dataset: Dataset | None  # None for an unlabelled directory
    summaries: Mapping[Path, ImageSummary]  # of every image
    candidates: list[ImageAttributes]  # the training split, or all of an unlabelled directory
    validation: ValidationSet | None  # None without labelled validation images

    @classmethod
    def load(
        cls,
        collection: ImageCollection,
        summaries: Mapping[Path, ImageSummary],
        manifest: Manifest,
        fp32: Backend,
    ) -> CalibrationDataset:
        """Flat images are no candidates. Raises FlawlineError if all are flat."""
        path, dataset = collection.root, collection.dataset
        if dataset is None:
            images = describe_unlabelled_images(list(summaries.values()), fp32, manifest)
        else:
            images = describe_labelled_images(dataset.train, summaries, manifest.input)
        candidates = [image for image in images if summaries[image.path].deviation >= _MIN_DEVIATION]
        if images and not candidates:
            raise FlawlineError(
                f"All {len(images)} calibration images are flat, with a pixel standard deviation below "
                f"{_MIN_DEVIATION:g}, so the INT8 activation scales would be too small",
                "Use images of real parts, including defective ones.",
                path,
            )
        identities = {image.path: ImageIdentity(image.size_hw, image.image_hashes) for image in summaries.values()}
        validation = ValidationSet(dataset, identities) if dataset and dataset.val else None
        return cls(path, dataset, summaries, candidates, validation)

    def exclude_holdout_images(self, manifest: Manifest, holdout_hashes: set[str]) -> list[ImageAttributes]:
        """Return the candidates with none of `holdout_hashes`, plus those of a class that has no other image."""
        if not self.candidates:
            raise FlawlineError(
                "has no train split to calibrate with", "Add one, or give a directory of images.", self.path
            )
        images = [image for image in self.candidates if holdout_hashes.isdisjoint(image.image_hashes)]
        covered_class_ids = set().union(*(image.class_ids for image in images))
        images += [image for image in self.candidates if not image.class_ids <= covered_class_ids]
        if all(image.class_ids <= set(manifest.thresholds.benign) for image in images):
            raise FlawlineError(
                f"{'The labels show' if self.dataset else 'The FP32 model finds'} no defect in the "
                f"{len(self.candidates)} calibration images. Activation scales from good parts alone would clip the "
                "activations of a defect",
                "Add images of every class.",
                self.path,
            )
        return images

    def compute_key(self) -> str:
        """Return a hash of the calibration and validation images and their labels."""
        train, val = (self.dataset.train, self.dataset.val) if self.dataset else ([], [])
        return sha256_text(
            [sorted(image.image_hashes) for image in self.candidates],
            [sha256_text(sample.boxes.tobytes(), sample.class_ids.tolist()) for sample in (*train, *val)],
            [sorted(self.summaries[sample.path].image_hashes) for sample in val],
        )


def _list_unlabelled_images(directory: Path) -> list[Path]:
    if directory.is_dir() and (paths := list_images(directory)):
        return paths
    cause = "has no images" if directory.is_dir() else "is not a directory" if directory.exists() else "does not exist"
    raise FlawlineError(cause, "Give a dataset's directory, its data.yaml, or a directory of images.", directory)
