"""Image-level tags: CVAT's tags, Label Studio's choices, LabelMe's flags and a CSV row with a class but no box."""

from __future__ import annotations

import re
from typing import Iterable

from flawline.data.annotations import RawAnnotation

_GOOD_TAGS = frozenset({"good", "ok", "pass", "normal", "background", "none", "nodefect", "nodefects", "defectfree"})


def apply_image_tags(annotation: RawAnnotation, tags: Iterable[str]) -> RawAnnotation:
    """Exclude an image that has no box but has a tag that may name a defect, so that it is not a good part."""
    defect_tags = [tag for tag in tags if re.sub(r"[\W_]", "", tag.lower()) not in _GOOD_TAGS]
    if annotation.boxes or not defect_tags:
        return annotation
    reason = f"{annotation.label_path} tags it {defect_tags[0]!r} but gives it no box"
    return annotation.mark_excluded(reason, suggests_defect=True)
