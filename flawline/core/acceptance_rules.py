"""Acceptance rules, and the one function that turns boxes into a verdict, for detections and labels alike."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from typing import List, NamedTuple, Optional

import numpy as np

from flawline.core.schema import Record

# Labels are stored as rounded fractions and millimeters divide inexactly, so a box at the limit must not measure less.
_SIZE_EPSILON_PX = 0.01


class ClassRule(Record, frozen=True, omit_defaults=True):
    """A part fails with more than `max_count` boxes of the class whose longer side is at least `min_size_px`."""

    class_id: int
    min_size_px: float = 0.0
    max_count: int = 0
    # Set if the rule fixes the class's threshold in `Thresholds.conf`: the value to restore when the rule is removed.
    replaced_conf: Optional[float] = None

    @property
    def has_tolerance(self) -> bool:
        """Whether a part can pass with a box of this class."""
        return self.min_size_px > 0 or self.max_count > 0


class AcceptanceRules(Record, frozen=True):
    """Any box of a defect class with no rule fails the part."""

    classes: List[ClassRule]  # sorted by class id
    mm_per_pixel: Optional[float] = None

    @property
    def tolerated_class_ids(self) -> list[int]:
        """The classes with a minimum size or a maximum count."""
        return [rule.class_id for rule in self.classes if rule.has_tolerance]

    def get_rule(self, class_id: int) -> ClassRule:
        return next((rule for rule in self.classes if rule.class_id == class_id), None) or ClassRule(class_id)

    def format_size(self, size_px: float) -> str:
        return f"{size_px * self.mm_per_pixel:.4g} mm" if self.mm_per_pixel else f"{size_px:.4g} px"


NO_RULES = AcceptanceRules([])


class RuleViolation(NamedTuple):
    rule: ClassRule
    indices: list[int]  # of the boxes that count against the rule
    largest_size_px: float


def find_violations(
    boxes: np.ndarray, class_ids: np.ndarray, benign: Collection[int], rules: AcceptanceRules | None
) -> list[RuleViolation]:
    """The rules that one frame's (N, 4) xyxy `boxes` break, by ascending class id. The part fails if there is any.

    Detections must already have reached their class's threshold.
    """
    boxes_by_class: dict[int, list[tuple[int, float]]] = {}
    for index, ((left, top, right, bottom), class_id) in enumerate(zip(boxes.tolist(), class_ids.tolist())):
        if class_id not in benign:
            boxes_by_class.setdefault(class_id, []).append((index, max(right - left, bottom - top)))
    violations = []
    for class_id, sizes in sorted(boxes_by_class.items()):
        rule = (rules or NO_RULES).get_rule(class_id)
        indices = [
            index for index, size in sizes if not rule.min_size_px or size >= rule.min_size_px - _SIZE_EPSILON_PX
        ]
        if len(indices) > rule.max_count:
            violations.append(RuleViolation(rule, indices, max(size for _, size in sizes)))
    return violations


def describe_violation(violation: RuleViolation, classes: Sequence[str], rules: AcceptanceRules | None) -> str:
    """An entry of `Result.reasons`, as `mousebite: 3 found, at most 2 allowed`."""
    rule, format_size = violation.rule, (rules or NO_RULES).format_size
    size = f" of {format_size(rule.min_size_px)} or more (largest {format_size(violation.largest_size_px)})"
    allowed = f"at most {rule.max_count}" if rule.max_count else "none"
    return (
        f"{classes[rule.class_id]}: {len(violation.indices)} found{size if rule.min_size_px else ''}, {allowed} allowed"
    )


def describe_rule(class_id: int, rules: AcceptanceRules | None) -> str:
    """What fails a part for this defect class, as `more than 2 of 0.3 mm or more`."""
    rules = rules or NO_RULES
    rule = rules.get_rule(class_id)
    count = f"more than {rule.max_count}" if rule.max_count else "any"
    return f"{count} of {rules.format_size(rule.min_size_px)} or more" if rule.min_size_px else count
