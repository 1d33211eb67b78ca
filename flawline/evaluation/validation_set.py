"""A dataset's validation split, with the predictions that the accuracy guard and the bundle's metrics share."""

from __future__ import annotations

from pathlib import Path
from typing import Mapping, Sequence

from flawline.bundle.bundle import Bundle
from flawline.core.detections import Detections, Labels
from flawline.core.inference import InferenceOutput
from flawline.data.dataset import Dataset, Sample
from flawline.evaluation.evaluation_set import ImageIdentity, describe_split, load_parts
from flawline.evaluation.evaluator import ImageResult, PrecisionEvaluator
from flawline.quality.parts import EvaluationImage, Parts
from flawline.runtime.backends.base import Backend
from flawline.runtime.verification import load_verified_backend


class ValidationSet:
    """Runs each backend and precision of one model at most once on each image."""

    def __init__(self, dataset: Dataset, identities: Mapping[Path, ImageIdentity] | None = None) -> None:
        """Images in `identities` are read only to run the network."""
        self.description = describe_split(dataset)
        self._dataset, self._identities = dataset, identities
        self.targets = list(map(self._get_labels, dataset.val))
        self._results: dict[tuple[str, str], dict[Path, ImageResult]] = {}  # by backend name and precision

    def predict(
        self, bundle: Bundle, backend: Backend, precision: str, samples: Sequence[Sample] | None = None
    ) -> list[Detections]:
        """Return the detections at SCORING_CONF of `samples`. Default: those of `targets`."""
        images = [
            EvaluationImage(sample.path, self._get_labels(sample), frozenset(), True)
            for sample in (self._dataset.val if samples is None else samples)
        ]
        return self._run_backend(bundle, backend, precision, Parts.from_images(images)).scoring_detections

    def get_outputs(self) -> dict[Path, InferenceOutput]:
        """Return an output of each image that has been run and was not refused."""
        results = (item for by_path in self._results.values() for item in by_path.items())
        return {path: result for path, result in results if isinstance(result, InferenceOutput)}

    def discard_predictions(self, precision: str) -> None:
        """Call this after replacing the graphs of `precision`."""
        self._results = {key: results for key, results in self._results.items() if key[1] != precision}

    def create_evaluator(
        self, bundle: Bundle, backend_class: type[Backend], precision: str, with_good_parts: bool
    ) -> PrecisionEvaluator:
        """Return an evaluator, even if `precision` failed the gate. `with_good_parts` adds the dataset's `good/`."""
        parts = load_parts(
            bundle, self._dataset, good_paths=None if with_good_parts else [], identities=self._identities
        )
        with load_verified_backend(bundle, backend_class, precision, force=True, allow_unverified=True) as backend:
            return self._run_backend(bundle, backend, precision, parts)

    def _get_labels(self, sample: Sample) -> Labels:
        return sample.get_pixel_labels(self._dataset.metadata[sample.path].size_hw)

    def _run_backend(self, bundle: Bundle, backend: Backend, precision: str, parts: Parts) -> PrecisionEvaluator:
        results = self._results.setdefault((backend.name, precision), {})
        return PrecisionEvaluator.from_backend(bundle, backend, precision, parts, cached_results=results)
