import dataclasses
import json
import math
from types import SimpleNamespace

import numpy as np
import pytest

from flawline.bundle.metrics_schema import Comparison, Interval
from flawline.core.errors import FlawlineError, GateError
from flawline.core.input_spec import Framing, InputSpec
from flawline.data.loader import load_dataset
from flawline.model.architecture import Architecture
from flawline.model.checkpoint import load_checkpoint
from flawline.train import pipeline, reconstruction
from flawline.train.dataset_statistics import DatasetStatistics
from flawline.workflows.shrink import latency, search
from flawline.workflows.shrink.accuracy import AccuracyDelta, BaselineComparator, count_false_rejects
from flawline.workflows.shrink.holdout import (
    exclude_training_images,
    split_good_paths,
    split_search_and_holdout,
    validate_class_coverage,
)
from flawline.workflows.shrink.latency import LatencyProfiler
from flawline.workflows.shrink.search_space import CandidateArchitecture, generate_candidates

COLLAPSE = "collapse"  # no mAP drop, but one class has lost its recall


@pytest.fixture(scope="module")
def dataset(demo):
    return load_dataset(demo)


@pytest.fixture
def run_fake_search(monkeypatch, demo, dataset, demo_weights, tmp_path):
    """Runs the search with fake training, timing and evaluation. Candidate n is n times as fast as the original."""
    original = load_checkpoint(demo_weights)
    candidates = [CandidateArchitecture(original.network.architecture, (32 * side, 32)) for side in range(1, 9)]

    def run_search(map_drops, training_error=None):
        remaining_drops = iter(map_drops)

        def train_candidate(self, parent, candidate, directory, seconds):
            original.save(directory / "best.pt")
            if training_error:
                raise training_error

        def compare_checkpoint(_):
            if isinstance(points := next(remaining_drops), BaseException):
                raise points
            map50_95, collapsed = (0.5, ["dent"]) if points == COLLAPSE else (0.5 - points / 100, [])
            return AccuracyDelta(Comparison(9, (0.5, 0.5), (0.5, map50_95), Interval(0, 0, 0), []), collapsed)

        profiler = SimpleNamespace(
            measure_speedup=lambda candidate: candidate.size_hw[0] / 32, original_ms=1.0, backend="fake"
        )
        comparator = SimpleNamespace(
            samples=dataset.val[:1], count_detected_boxes=lambda: 99, compare_checkpoint=compare_checkpoint
        )
        monkeypatch.setattr(search, "load_dataset", lambda *_, **__: dataset)
        monkeypatch.setattr(search, "generate_candidates", lambda *_: candidates)
        monkeypatch.setattr(search, "LatencyProfiler", lambda *_: profiler)
        monkeypatch.setattr(search, "BaselineComparator", lambda *_: comparator)
        monkeypatch.setattr(search, "predict_samples", lambda *_: [])
        monkeypatch.setattr(search._ArchitectureSearch, "_train_candidate", train_candidate)
        try:
            result = search.shrink_model(str(demo_weights), str(demo), str(tmp_path / "run"))
            assert result.best_checkpoint.is_file() and len(repr(result)) < 400
        except GateError as error:
            result = error.result
            assert not (tmp_path / "run" / "best.pt").exists()
        assert next(remaining_drops, None) is None
        return [attempt.speedup for attempt in result.attempts], result.selected and result.selected.speedup

    return run_search


@pytest.mark.parametrize(
    ("map_drops", "expected_attempts", "expected_speedup"),
    [
        ([0, 0, 0, 0.9], [5, 7, 8], 8),
        ([2, 0, 0.9, 0], [5, 5, 7], 5),  # an attempt within half the budget comes first
        ([9, 0, 9, 0], [5, 2, 3], 2),
        ([3, 2, 0, 0], [5, 5, 2], 2),  # the last round is not spent on a candidate that is unlikely to recover
        ([0, 0, COLLAPSE, 1.1, 0], [5, 7, 8], 5),  # the holdout split rejects 7
        ([0, KeyboardInterrupt(), 0], [5], 5),
        ([9, 9, 0, COLLAPSE], [5, 2, 2], None),
    ],
)
def test_search_selects_candidates_by_map_drop(run_fake_search, map_drops, expected_attempts, expected_speedup):
    assert run_fake_search(map_drops) == (expected_attempts, expected_speedup)


def test_interrupt_in_last_validation_of_round_ends_search(run_fake_search):
    interrupt = pipeline.TrainingInterrupted(SimpleNamespace(stop_reason="finished"))
    assert run_fake_search([0, 0], interrupt) == ([5], 5)


def test_command_writes_smaller_checkpoint(cli, demo, demo_weights, tmp_path, monkeypatch):
    """The limit allows few training steps, so the accuracy criteria are disabled."""
    monkeypatch.setattr(AccuracyDelta, "is_within", lambda *_: True)
    monkeypatch.setattr(pipeline, "_draw_plots", lambda *_: None)
    monkeypatch.setattr(reconstruction, "_SAMPLE_PIXELS", 1 << 17)
    monkeypatch.setattr(search, "generate_candidates", lambda *arguments: list(generate_candidates(*arguments))[-2:])
    result = cli("shrink", demo_weights, demo, "--out", tmp_path, "--minutes", 0.05, "--backend", "openvino", "--json")
    document = json.loads(result.stdout)
    assert (result.exit_code, document["best"]) == (0, str(tmp_path / "best.pt"))
    assert document == json.loads((tmp_path / "shrink.json").read_text())
    original, smaller = load_checkpoint(demo_weights), load_checkpoint(tmp_path / "best.pt")
    assert smaller.network.parameter_count == document["chosen"]["parameters"] < original.network.parameter_count
    assert (smaller.classes, smaller.training_image_hashes) == (original.classes, original.training_image_hashes)
    assert [document["chosen"][split]["comparison"]["images"] for split in ("search", "verdict")] == [24, 24]
    assert 0 < document["false_rejects"]["images"] <= 24


def test_search_and_holdout_splits_are_disjoint_and_stratified(dataset):
    splits = split_search_and_holdout(dataset)
    assert sorted(sample.path for split in splits for sample in split) == sorted(sample.path for sample in dataset.val)
    assert [len({class_id for sample in split for class_id in sample.class_ids}) for split in splits] == [4, 4]


def test_training_images_are_excluded_from_holdout(dataset, demo_weights):
    leaked_dataset = dataclasses.replace(dataset, val=[*dataset.train[:5], *dataset.val])
    assert exclude_training_images(leaked_dataset, load_checkpoint(demo_weights)).val == dataset.val


def test_good_images_are_split_by_whether_they_trained_model(dataset, demo_weights):
    trained_path, unseen_path = dataset.train[0].path, dataset.val[0].path
    actual = split_good_paths([unseen_path, trained_path], load_checkpoint(demo_weights))
    assert actual == ([trained_path], [unseen_path])


def test_false_rejects_are_counted_for_both_models(dataset, demo_weights):
    original, degraded = load_checkpoint(demo_weights), load_checkpoint(demo_weights)
    for head in degraded.network.head.values():
        head.classes[-1].bias.data[0] = 100
    counts = count_false_rejects(original, degraded, dataset.good[:4])
    assert counts.before < counts.after == counts.images == 4


def test_mobilenet_is_replaced_only_by_last_candidates(dataset):
    statistics, spec = DatasetStatistics(dataset.train, 8), InputSpec((320, 320), 114, 8)
    candidates = list(generate_candidates(Architecture(4, backbone="mobilenetv4"), spec, statistics))
    backbones = [candidate.architecture.backbone for candidate in candidates]
    assert set(backbones[:-2]) == {"mobilenetv4"} and backbones[-2:] == ["csp", "csp"]


def test_absent_class_is_refused_unless_unused(dataset):
    extended_dataset = dataclasses.replace(dataset, classes=[*dataset.classes, "burr"])
    with pytest.raises(FlawlineError, match="show no burr"):
        validate_class_coverage(extended_dataset, [])
    validate_class_coverage(extended_dataset, ["burr"])


def test_undetected_class_fails_at_any_budget(dataset, demo_weights):
    original, degraded = load_checkpoint(demo_weights), load_checkpoint(demo_weights)
    for head in degraded.network.head.values():
        head.classes[-1].bias.data[1] = -30
    comparator = BaselineComparator(original, dataset.val)
    assert comparator.compare_checkpoint(original).is_within(0)
    delta = comparator.compare_checkpoint(degraded)
    assert delta.collapsed == [original.classes[1]] and not delta.is_within(1)


@pytest.mark.parametrize("tiled", [False, True])
def test_candidates_preserve_tile_size_and_small_defects(dataset, tiled):
    statistics = DatasetStatistics(dataset.train, 8).with_tiling(tiled)
    spec = InputSpec((320, 320), 114, 8, Framing(tiled))
    candidates = list(generate_candidates(Architecture(4, width=0.5), spec, statistics))
    sizes = {candidate.size_hw for candidate in candidates}
    assert (len(sizes) == 1) == tiled and candidates[-1].architecture.width < 0.1
    assert tiled or min(map(statistics.get_small_defect_size, sizes)) >= 12


@pytest.mark.parametrize(
    ("arguments", "expected_message"),
    [
        (["--set", "width=0.1"], "selects width"),
        (["--set", "minutes=1"], "--minutes"),
        (["--minutes", "nan"], "not a number"),
        (["--unused", "scrach"], "Did you mean 'scratch'"),
    ],
)
def test_command_rejects_invalid_usage(cli, demo, demo_weights, tmp_path, arguments, expected_message):
    result = cli("shrink", demo_weights, demo, "--out", tmp_path, *arguments)
    assert result.exit_code == 2 and expected_message in result.stderr


def make_profiler(backend=None):
    original = CandidateArchitecture(Architecture(2, width=0.0625, levels=(3, 3)), (64, 64))
    return LatencyProfiler(original, InputSpec((64, 64), 114, 8), np.zeros((64, 64), np.uint8), backend), original


@pytest.mark.parametrize("any_gpu", [(8,), (11,), pytest.param(None, marks=pytest.mark.gpu)], indirect=True)
def test_latency_is_measured_on_tensorrt_where_there_is_gpu(any_gpu):
    profiler, original = make_profiler()
    speedup = profiler.measure_speedup(original._replace(size_hw=(32, 32)))
    assert profiler.backend == "tensorrt" and 0 < speedup < math.inf and profiler.original_ms > 0


def test_failed_tensorrt_build_falls_back_to_cpu_unless_requested(fake_gpu, monkeypatch):
    def fail_build(task):
        raise FlawlineError("The build failed")

    fake_gpu()
    monkeypatch.setattr(latency, "build_device_plan", fail_build)
    assert make_profiler()[0].backend == "openvino"
    with pytest.raises(FlawlineError, match="build failed"):
        make_profiler("tensorrt")
