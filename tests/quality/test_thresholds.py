import math
from fractions import Fraction

import numpy as np
import pytest

from benchmarks.claim_simulation import simulate_claims
from flawline.core.errors import FlawlineError, GateError
from flawline.quality.confidence_bounds import compute_max_events, compute_min_trials, compute_upper_bound
from flawline.quality.defects import SampleIndices
from flawline.quality.formatting import format_percent
from flawline.quality.threshold_selection import ThresholdSelector, parse_no_defect_classes


def make_selections(defects, good_scores=(), max_escape=0.1, fixed_conf=None):
    """`defects` has (count, class id, score of each class) entries. Each defect is a part."""
    class_ids = np.array([class_id for count, class_id, _ in defects for _ in range(count)])
    scores = np.float32([scores for count, _, scores in defects for _ in range(count)])
    indices = np.arange(len(class_ids))
    sample = SampleIndices.from_random_keys(indices, class_ids, indices)
    selector = ThresholdSelector(scores[None], sample, np.float32(good_scores).reshape(-1, 2), fixed_conf or {})
    return list(selector.generate_selections(max_escape))


@pytest.mark.parametrize(("count", "trials"), [(0, 1), (0, 299), (3, 250), (40, 90), (9, 10)])
def test_upper_bound_leaves_five_percent_in_binomial_tail(count, trials):
    rate = Fraction(compute_upper_bound(count, trials))
    tail = sum(math.comb(trials, k) * rate**k * (1 - rate) ** (trials - k) for k in range(count + 1))
    assert float(tail) == pytest.approx(0.05)


@pytest.mark.parametrize(("trials", "limit"), [(299, 0.01), (250, 0.05), (100_000, 0.01), (40, 0.9)])
def test_max_events_is_last_count_within_limit(trials, limit):
    count = compute_max_events(trials, limit)
    assert compute_upper_bound(count, trials) <= limit < compute_upper_bound(count + 1, trials)


@pytest.mark.parametrize(("limit", "part_count"), [(0.05, 59), (0.01, 299), (0.001, 2995)])
def test_small_sample_error_names_required_part_count(limit, part_count):
    assert compute_min_trials(limit) == part_count
    with pytest.raises(GateError, match=f"{part_count} defective parts are needed"):
        make_selections([(part_count - 1, 0, (0.9, 0))], max_escape=limit)
    assert make_selections([(part_count, 0, (0.9, 0))], max_escape=limit)[0].overall.bound <= limit


def test_formatted_bound_is_rounded_up():
    assert [format_percent(0.009961, round_up=True), format_percent(0.07, round_up=True)] == ["0.997%", "7%"]
    assert [format_percent(rate) for rate in (0.009961, 0, 1, 0.1)] == ["0.996%", "0%", "100%", "10%"]


@pytest.mark.parametrize(
    ("good_scores", "expected_conf"),
    [([], 0.25), ([(0.1, 0), (0.24, 0)], 0.25), ([(0.5, 0)], 0.55), ([(0.375, 0), (0.95, 0)], 0.425)],
)
def test_threshold_rises_only_to_pass_good_parts(good_scores, expected_conf):
    (selection,) = make_selections([(100, 0, (0.875, 0))], good_scores)
    assert selection.conf == [pytest.approx(expected_conf, abs=0.0011), 0.25]


def test_threshold_of_class_without_samples_is_never_raised():
    assert make_selections([(100, 0, (0.9, 0)), (9, 1, (0, 0.9))], [(0, 0.5)])[0].conf == [0.25, 0.25]


def test_weak_class_gets_lower_threshold_or_wider_bound():
    defects = [(300, 0, (0.9, 0)), (36, 1, (0, 0.9)), (4, 1, (0, 0.125))]
    strict, relaxed = make_selections(defects, [(0.5, 0), (0, 0.2)])
    assert (strict.conf, strict.classes[1].bound) == ([0.55, 0.125], 0.1)
    assert (relaxed.conf, relaxed.classes[0].bound) == ([0.55, 0.25], 0.1)
    assert compute_upper_bound(4, 40) < relaxed.classes[1].bound < 0.5


def test_rare_class_is_never_traded_for_fewer_false_rejects():
    selections = make_selections([(1000, 0, (0.9, 0)), (30, 1, (0, 0.5))], [(0, 0.6)])
    assert [selection.conf for selection in selections] == [[0.25, 0.25]]


def test_confident_detection_of_other_class_catches_defect():
    (selection,) = make_selections([(50, 0, (0.9, 0)), (50, 1, (0.9, 0))])
    assert (selection.conf, selection.classes[1].bound) == ([0.25, 0.25], 0.1)


def test_fixed_threshold_is_never_changed():
    defects = [(100, 0, (0.125, 0)), (50, 1, (0, 0.5))]
    assert make_selections(defects, [(0, 0.45)], fixed_conf={1: 0.4})[0].conf == [0.125, 0.4]
    with pytest.raises(GateError, match="50 of 150 sampled defects escape at any threshold"):
        make_selections(defects, fixed_conf={1: 0.6})


@pytest.mark.parametrize("scenario", [(125, 6, 0.8, 0.1, 2), (60, 6, 1.0, 0.05, 1)])
def test_bounds_hold_after_selection_with_correlated_defects(scenario):
    coverage = simulate_claims(*scenario, round_count=300)
    assert min(coverage.overall, coverage.worst_class, coverage.false_reject) >= 0.93  # 95%, less sampling error
    assert coverage.all_boxes < 0.9


def test_no_defect_classes_are_parsed_by_name():
    classes = ["Bad Weld", "Good Weld", "Defect"]
    assert parse_no_defect_classes(["Good Weld", "Good Weld"], classes) == [1]
    assert parse_no_defect_classes([], classes) == []
    with pytest.raises(FlawlineError, match="Did you mean 'Good Weld'"):
        parse_no_defect_classes(["good wld"], classes)
    with pytest.raises(FlawlineError, match="no part could ever fail"):
        parse_no_defect_classes(classes, classes)
