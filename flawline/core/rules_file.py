"""Parsing `rules.yaml` into a bundle's thresholds and acceptance rules."""

from __future__ import annotations

import unicodedata
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from msgspec.structs import replace

from flawline.core.acceptance_rules import NO_RULES, AcceptanceRules, ClassRule
from flawline.core.arguments import PathLike, parse_fraction, suggest_choice
from flawline.core.errors import FlawlineError
from flawline.core.postprocess import Thresholds
from flawline.core.yaml_file import read_yaml_mapping

_FILE_KEYS = ("classes", "mm_per_pixel")
_RULE_KEYS = ("conf", "min_size_mm", "min_size_px", "max_count")
_EXAMPLE = "Write a line `classes:`, and below it indented lines such as `scratch: {min_size_px: 12}`."
_MAX_VALUE = 1e6


def apply_rules_file(path: PathLike, classes: Sequence[str], thresholds: Thresholds) -> Thresholds:
    """`thresholds` with the rules in the file at `path` in place of its own. Raises FlawlineError for a bad file."""
    document = read_yaml_mapping(Path(path), _EXAMPLE)
    try:
        return _apply_rules(document, classes, thresholds)
    except FlawlineError as error:
        raise FlawlineError(f"is invalid: {error.cause}", error.remedy, path) from error


def _apply_rules(document: dict[str, Any], classes: Sequence[str], thresholds: Thresholds) -> Thresholds:
    _validate_keys("key", document, _FILE_KEYS)
    if not isinstance(document.get("classes"), dict):
        raise FlawlineError("`classes` is not a mapping of class names to rules", _EXAMPLE)
    mm_per_pixel = _parse_positive("mm_per_pixel", document["mm_per_pixel"]) if "mm_per_pixel" in document else None
    class_ids = {_normalize_name(name): class_id for class_id, name in enumerate(classes)}
    conf = list(thresholds.conf)
    for rule in (thresholds.rules or NO_RULES).classes:
        conf[rule.class_id] = rule.replaced_conf or conf[rule.class_id]
    rules: dict[int, ClassRule] = {}
    for name, entry in document["classes"].items():
        _validate_keys("class", [_normalize_name(name)], class_ids)
        class_id = class_ids[_normalize_name(name)]
        if class_id in rules:
            raise FlawlineError(f"the class {name!r} has two rules", "Merge them into one.")
        rules[class_id] = rule = _parse_rule(name, class_id, entry, mm_per_pixel)
        if rule.has_tolerance and class_id in thresholds.benign:
            raise FlawlineError(f"{name!r} is a no-defect class, so it never fails a part", "Remove its size or count.")
        if "conf" in entry:
            rules[class_id] = replace(rule, replaced_conf=conf[class_id])
            conf[class_id] = parse_conf(f"conf of {name!r}", entry["conf"])
    effective = [rule for class_id, rule in sorted(rules.items()) if rule != ClassRule(class_id)]
    return replace(thresholds, conf=conf, rules=AcceptanceRules(effective, mm_per_pixel) if effective else None)


def _parse_rule(name: str, class_id: int, entry: object, mm_per_pixel: float | None) -> ClassRule:
    if not isinstance(entry, dict):
        raise FlawlineError(f"the rule of {name!r} is {entry!r:.40}, not a mapping", f"Write `{name}: {{conf: 0.2}}`.")
    _validate_keys(f"key of {name!r}", entry, _RULE_KEYS)
    min_size_px = _parse_positive(f"min_size_px of {name!r}", entry["min_size_px"]) if "min_size_px" in entry else 0.0
    if "min_size_mm" in entry:
        if min_size_px:
            raise FlawlineError(f"{name!r} has both min_size_mm and min_size_px", "Keep one.")
        if mm_per_pixel is None:
            raise FlawlineError(f"min_size_mm of {name!r} has no scale", "Add `mm_per_pixel`, or use min_size_px.")
        min_size_px = round(_parse_positive(f"min_size_mm of {name!r}", entry["min_size_mm"]) / mm_per_pixel, 6)
    max_count = entry.get("max_count", "0")
    if not (isinstance(max_count, str) and max_count.isdecimal() and float(max_count) <= _MAX_VALUE):
        raise FlawlineError(f"max_count of {name!r} cannot be {max_count!r:.40}", "Give an integer such as 2.")
    return ClassRule(class_id, min_size_px, int(max_count))


def _validate_keys(kind: str, keys: Collection[str], choices: Collection[str]) -> None:
    for key in keys:
        if key not in choices:
            raise FlawlineError(f"{key!r} is not a known {kind}", suggest_choice(key, choices))


def _parse_positive(parameter: str, text: object) -> float:
    try:
        value = float(text) if isinstance(text, str) else 0
    except ValueError:
        value = 0
    if not 1 / _MAX_VALUE <= value <= _MAX_VALUE:
        raise FlawlineError(
            f"{parameter} cannot be {text!r:.40}", "Give a number above 0 with a decimal point and no unit, as 0.3."
        )
    return value


def parse_conf(parameter: str, value: object) -> float:
    """A score threshold. 1 is refused, since no score reaches it and it is probably meant as 1%."""
    conf = 1 if isinstance(value, (dict, list)) else parse_fraction(parameter, value)
    if np.float32(conf) == 1:
        raise FlawlineError(f"{parameter} cannot be {value!r:.40}", "Give a score below 1, as 0.2 or 20%.")
    return conf


def _normalize_name(name: str) -> str:
    return unicodedata.normalize("NFC", name.strip())
