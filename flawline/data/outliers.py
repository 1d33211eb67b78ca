"""Detection of a dataset's images whose quality, size or bit alignment is far from the rest."""

from __future__ import annotations

import logging
import math

from flawline.core.image_io import ImageFile
from flawline.core.image_statistics import ImageStatistics, find_outliers, measure_image
from flawline.core.input_spec import PAD_GRAY, InputSpec, round_up_to_stride
from flawline.data.image_scan import map_images
from flawline.data.statistics import get_default_input_size
from flawline.data.validation import DatasetValidation

logger = logging.getLogger(__name__)

MAX_MEASURED_IMAGES = 10_000


def report_outliers(validation: DatasetValidation) -> None:
    """Decode every sample, and add its outliers and its undecodable files to `validation.issues`."""
    side = round_up_to_stride(max(get_default_input_size(validation)))
    spec = InputSpec((side, side), PAD_GRAY, validation.bit_depth)

    paths = list({sample.annotation.image_path: None for sample in validation.samples})
    # One misaligned 16-bit file changes the bit depth of the whole dataset, so all of those are measured.
    step = 1 if spec.bit_depth > 8 else max(1, math.ceil(len(paths) / MAX_MEASURED_IMAGES))
    measured_paths = set(paths[::step])
    if step > 1:
        logger.info("Searching %d of the %d images for outliers", len(measured_paths), len(paths))

    def measure_file(path: str) -> ImageStatistics | None:
        pixels = ImageFile.read(path).decode()
        return measure_image(pixels, spec) if path in measured_paths else None

    results = map_images(measure_file, paths, validation.issues, "Measuring image quality")
    statistics_by_path = {path: statistics for path, statistics in results.items() if statistics}
    paths = list(statistics_by_path)
    for index, description in sorted(find_outliers(list(statistics_by_path.values())).items()):
        remedy = "A bundle takes no limit from it and refuses such a frame. Remove it, or add more images like it."
        validation.issues.add("outlier", paths[index], f"is {description}", remedy)
