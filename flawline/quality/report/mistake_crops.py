"""Crops of an evaluation's mistakes. The bundle stores them, since its report is rewritten without the dataset."""

from __future__ import annotations

from pathlib import PurePath
from typing import List

import msgspec

from flawline.bundle.bundle import Bundle
from flawline.bundle.writer import BundleWriter
from flawline.core.files import make_printable
from flawline.core.image_io import read_image
from flawline.core.schema import Record
from flawline.quality.mistakes import Mistake, Mistakes
from flawline.quality.parts import Parts
from flawline.quality.report.thumbnails import Thumbnail, make_thumbnail

MAX_MISTAKE_CROPS = 12  # in each group


class MistakeCrop(Record, frozen=True):
    mistake: Mistake  # its `source` is the file name only
    thumbnail: Thumbnail  # its neighbors are the image's labels


class MistakeGroup(Record, frozen=True):
    total: int
    crops: List[MistakeCrop]


class MistakeCrops(Record, frozen=True):
    missed_defects: MistakeGroup
    false_rejects: MistakeGroup
    label_errors: MistakeGroup


def make_mistake_crops(mistakes: Mistakes, parts: Parts, bit_depth: int) -> MistakeCrops:
    images = {make_printable(str(image.path)): image for image in parts.images}

    def make_crop(mistake: Mistake) -> MistakeCrop:
        image = images[mistake.source]
        frame = read_image(image.path, bit_depth)
        thumbnail = make_thumbnail(frame, mistake.box or (0, 0, *frame.shape[1::-1]), image.ground_truth.boxes)
        return MistakeCrop(msgspec.structs.replace(mistake, source=PurePath(mistake.source).name), thumbnail)

    def make_group(group: list[Mistake]) -> MistakeGroup:
        return MistakeGroup(len(group), list(map(make_crop, group[:MAX_MISTAKE_CROPS])))

    return MistakeCrops(*map(make_group, (mistakes.missed_defects, mistakes.false_rejects, mistakes.label_errors)))


def write_mistake_crops(writer: BundleWriter, precision: str, mistakes: Mistakes, parts: Parts) -> None:
    crops = make_mistake_crops(mistakes, parts, writer.manifest.input.bit_depth)
    writer.add_file(_get_file_name(precision), msgspec.json.encode(crops))


def read_mistake_crops(bundle: Bundle, precision: str) -> MistakeCrops | None:
    """None if the bundle's evaluation at `precision` predates the crops."""
    name = _get_file_name(precision)
    return msgspec.json.decode(bundle.read_file(name), type=MistakeCrops) if name in bundle.manifest.files else None


def _get_file_name(precision: str) -> str:
    return f"mistakes-{precision}.json"
