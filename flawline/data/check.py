"""`check_dataset`, the Python API of `flawline check`."""

from __future__ import annotations

import logging
from pathlib import Path

from flawline.core.arguments import PathLike, parse_size_hw
from flawline.data.contact_sheet import write_contact_sheet
from flawline.data.outliers import report_outliers
from flawline.data.statistics import DatasetSummary, summarize_dataset
from flawline.data.validation import DatasetPaths, UnlabelledPolicy, validate_dataset

logger = logging.getLogger(__name__)


def check_dataset(
    data: DatasetPaths,
    *,
    unlabelled: UnlabelledPolicy = None,
    imgsz: int | str | tuple[int, int] | None = None,
    out: PathLike | None = None,
) -> DatasetSummary:
    """Count a dataset's images and boxes, decode every image, and list the issues in `errors` and `warnings`.

    `data` is one dataset or a list of them. `unlabelled="good"` counts images without labels as good parts.
    `imgsz` (640, "WxH" or (width, height)) is the input size at which boxes are measured. `out` is an image file or a
    directory for a contact sheet. Raises FlawlineError only for an invalid argument or if there is nothing to check.
    """
    input_hw = None if imgsz is None else parse_size_hw("imgsz", imgsz)
    validation = validate_dataset(data, unlabelled, exhaustive=True)
    report_outliers(validation)
    if out is not None:
        logger.info("Wrote the contact sheet %s", write_contact_sheet(validation, Path(out)))
    return summarize_dataset(validation, input_hw)
