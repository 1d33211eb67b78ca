import numpy as np
import pytest

from flawline.core.acceptance_rules import describe_violation, find_violations
from flawline.core.errors import FlawlineError
from flawline.core.postprocess import Selector, Thresholds
from flawline.core.rules_file import apply_rules_file

CLASSES = ["open", "pin-hole", "mousebite", "no", "label"]
THRESHOLDS = Thresholds([0.25] * 5, 0.7, [4])
SPECIFICATION = """\
mm_per_pixel: 0.02
classes:
  open: {conf: 0.2}
  pin-hole: {min_size_mm: 0.3}
  mousebite: {max_count: 2}
"""


@pytest.fixture
def parse_rules(tmp_path):
    def parse_text(text, thresholds=THRESHOLDS, encoding="utf-8"):
        (tmp_path / "rules.yaml").write_text(text, encoding=encoding)
        return apply_rules_file(tmp_path / "rules.yaml", CLASSES, thresholds)

    return parse_text


def get_reasons(thresholds, class_sizes):
    boxes = np.float32([[5, 5, 7, 5 + size] for _, size in class_sizes]).reshape(-1, 4)
    class_ids = np.array([CLASSES.index(name) for name, _ in class_sizes], np.intp)
    violations = find_violations(boxes, class_ids, thresholds.benign, thresholds.rules)
    return [describe_violation(violation, CLASSES, thresholds.rules) for violation in violations]


@pytest.mark.parametrize(
    ("class_sizes", "expected"),
    [
        ([], []),
        ([("pin-hole", 14.9), ("mousebite", 30), ("mousebite", 30), ("label", 50)], []),
        ([("pin-hole", 14.9999)], ["pin-hole: 1 found of 0.3 mm or more (largest 0.3 mm), none allowed"]),
        (
            [("mousebite", 3)] * 3 + [("open", 3)],
            ["open: 1 found, none allowed", "mousebite: 3 found, at most 2 allowed"],
        ),
        ([("no", 3)], ["no: 1 found, none allowed"]),
    ],
)
def test_violations_give_one_reason_per_broken_rule(parse_rules, class_sizes, expected):
    assert get_reasons(parse_rules(SPECIFICATION), class_sizes) == expected


def test_max_count_counts_only_boxes_of_min_size(parse_rules):
    thresholds = parse_rules("classes:\n  no: {min_size_px: 10, max_count: 1}")
    assert not get_reasons(thresholds, [("no", 9), ("no", 9), ("no", 20)])
    assert get_reasons(thresholds, [("no", 10), ("no", 20)])


def test_new_rules_replace_previous_rules_and_their_thresholds(parse_rules):
    thresholds = parse_rules(SPECIFICATION)
    assert thresholds.conf == [0.2, 0.25, 0.25, 0.25, 0.25]
    assert parse_rules(SPECIFICATION, thresholds, "utf-16") == thresholds
    assert parse_rules("classes: {}", thresholds) == THRESHOLDS


@pytest.mark.parametrize(
    ("text", "expected_message"),
    [
        ("classes: {pinhole: {conf: 0.2}}", "Did you mean 'pin-hole'"),
        ("classes: {open: {max_cuont: 2}}", "Did you mean 'max_count'"),
        ("clases: {open: {conf: 0.2}}", "Did you mean 'classes'"),
        ("classes: {open: {min_size_mm: 0.3}}", "mm_per_pixel"),
        ("classes: {open: {min_size_px: 3 px}}", "no unit"),
        ("classes: {open: {min_size_px: .nan}}", "min_size_px of 'open'"),
        ("classes: {open: {max_count: -1}}", "max_count of 'open'"),
        ("classes: {open: {conf: 1}}", "below 1"),
        ("classes: {open: {conf: 20}}", "conf of 'open'"),
        ("classes: {open: 0.2}", "not a mapping"),
        ("classes: {label: {max_count: 1}}", "no-defect class"),
        ("classes:\n  open: {conf: 0.2}\n  open: {max_count: 1}", "'open' is repeated on line 3"),
        ("", "no `key: value` lines"),
    ],
)
def test_invalid_rules_file_names_file_and_cause(parse_rules, text, expected_message):
    with pytest.raises(FlawlineError, match=expected_message) as error:
        parse_rules(text)
    assert error.value.path.name == "rules.yaml"


def test_tolerated_class_does_not_hide_failing_class_at_same_anchor(parse_rules):
    selector = Selector.from_thresholds(parse_rules(SPECIFICATION))
    scores = np.float32([[0.21, 0.9, 0, 0, 0], [0.19, 0.3, 0.4, 0, 0.99]])
    assert selector(np.float32([[0, 0, 5, 5], [9, 9, 15, 15]]), scores).class_ids.tolist() == [2, 0]
