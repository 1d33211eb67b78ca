import itertools
import json
import signal
from types import SimpleNamespace

import pytest

from flawline.core.errors import FlawlineError
from flawline.core.image_hash import compute_image_hashes
from flawline.core.image_io import list_images, read_image
from flawline.data.demo import generate_demo_dataset
from flawline.data.loader import load_dataset
from flawline.model.checkpoint import load_checkpoint
from flawline.train import hard_negatives, time_budget, trainer
from flawline.train.config import TrainingConfig
from flawline.train.dataloader import BatchDataset
from flawline.train.image_cache import CachedImageDataset
from flawline.train.pipeline import TrainingInterrupted
from flawline.train.run_directory import EpochRecord
from flawline.train.train_step import TrainStep
from flawline.train.validation import ValidationMetrics
from tests.train.helpers import TINY_FLAGS, have_same_weights, parse_config, read_metrics


class SimulatedKill(BaseException):
    """Simulates SIGKILL: no handler catches it."""


def run_at_step(monkeypatch, step_number, action):
    step, counter = TrainStep.step, itertools.count(1)

    def step_with_hook(*args):
        if next(counter) == step_number:
            action()
        return step(*args)

    monkeypatch.setattr(TrainStep, "step", step_with_hook)


def raise_simulated_kill():
    raise SimulatedKill


def test_command_writes_checkpoints_metrics_and_plots(cli, tiny_dataset, tmp_path):
    options = ["--out", tmp_path / "run", "--epochs", "2", "--good", tiny_dataset / "good", "--json"]
    result = cli("train", tiny_dataset, *options, *TINY_FLAGS)
    assert result.exit_code == 0, result.output
    names = {"best.pt", "last.pt", "settings.yaml", "metrics.csv", "curves.png", "batch.jpg", "predictions.jpg"}
    assert {path.name for path in (tmp_path / "run").iterdir()} == names
    assert list(json.loads(result.stdout)) == ["best", "last", "map50", "map50_95", "epochs", "seconds", "ending"]
    assert json.loads(result.stdout)["epochs"] == 2
    assert [row["epoch"] for row in read_metrics(tmp_path / "run")] == ["1", "2"]
    image_hashes = load_checkpoint(tmp_path / "run" / "best.pt").training_image_hashes
    for directory, trained_on in (("images/train", True), ("good", True), ("images/val", False)):
        assert all(
            (compute_image_hashes(path, read_image(path, 8)) <= image_hashes) == trained_on
            for path in list_images(tiny_dataset / directory)
        )


def test_demo_model_converges_and_metrics_detect_missed_class(demo, demo_weights):
    checkpoint = load_checkpoint(demo_weights)
    images = CachedImageDataset(load_dataset(demo).val, checkpoint.spec, 1e9, "validation")
    metrics = trainer.validate_network(checkpoint.network, images, TrainingConfig())
    assert min(metrics.map50, metrics.precision, metrics.recall) > 0.85
    for head in checkpoint.network.head.values():
        head.classes[-1].bias.data[1] = -30
    degraded = trainer.validate_network(checkpoint.network, images, TrainingConfig())
    assert degraded.recall < metrics.recall - 0.1 and degraded.precision > 0.85
    assert degraded.val_loss > metrics.val_loss + 1


def test_seed_determines_weights(train_tiny):
    first, repeated, other = (
        train_tiny("a", "epochs=1"),
        train_tiny("b", "epochs=1"),
        train_tiny("c", "epochs=1", "seed=1"),
    )
    assert have_same_weights(first.last_checkpoint, repeated.last_checkpoint) and not have_same_weights(
        first.last_checkpoint, other.last_checkpoint
    )


@pytest.mark.parametrize(
    "pairs",
    [
        ("epochs=4", "val_every=1", "mosaic=0.5", "mosaic_after=1", "flip_until=0.3"),
        ("epochs=2", "crop=32", "finish=0.5", "batch=16", "good_fraction=0.5", "mining=on", "paste=0.5"),
    ],
)
def test_resume_after_sigint_matches_uninterrupted_run(train_tiny, monkeypatch, tmp_path, pairs):
    monkeypatch.setattr(trainer, "MIN_USEFUL_STEPS", 2)
    monkeypatch.setattr(hard_negatives, "_MIN_SCORE", 1e-4)
    handler, uninterrupted = signal.getsignal(signal.SIGINT), train_tiny("uninterrupted", *pairs)
    run_at_step(monkeypatch, 5, lambda: signal.raise_signal(signal.SIGINT))
    with pytest.raises(TrainingInterrupted) as interrupt:
        train_tiny("resumed", *pairs)
    stopped = interrupt.value.result
    assert stopped.stop_reason == "interrupted" and load_checkpoint(stopped.best_checkpoint).classes
    resumed = train_tiny("resumed", *pairs, resume=True)
    assert have_same_weights(uninterrupted.last_checkpoint, resumed.last_checkpoint) and have_same_weights(
        uninterrupted.best_checkpoint, resumed.best_checkpoint
    )
    assert read_metrics(tmp_path / "uninterrupted") == read_metrics(tmp_path / "resumed")
    assert signal.getsignal(signal.SIGINT) is handler
    mining_state = load_checkpoint(resumed.last_checkpoint).resume["position"]["mining"]
    assert bool(mining_state["hard_negatives"]) == ("mining=on" in pairs)


def test_flips_end_at_flip_until(train_tiny, monkeypatch):
    flip_modes, sample_batch = [], BatchDataset.sample_batch

    def record_flip_mode(batches, start_index):
        if batches.augmentation.light:  # the validation loss has no augmentation
            flip_modes.append(batches.augmentation.flip)
        return sample_batch(batches, start_index)

    monkeypatch.setattr(BatchDataset, "sample_batch", record_flip_mode)
    train_tiny("run", "epochs=2", "batch=4", "flip=all", "flip_until=0.5", "good_fraction=0", "balance=off")
    assert flip_modes == ["all"] * 4 + ["none"] * 4


def test_final_phase_freezes_batch_norm_after_crops(train_tiny, monkeypatch):
    monkeypatch.setattr(trainer, "MIN_USEFUL_STEPS", 2)
    means, step = [], TrainStep.step

    def step_with_hook(train_step, batch, lr):
        terms = step(train_step, batch, lr)
        means.append((batch.images.shape[1], float(train_step.network.backbone["stem"].bn.running_mean.sum())))
        return terms

    monkeypatch.setattr(TrainStep, "step", step_with_hook)
    train_tiny("run", "epochs=1", "crop=32", "finish=0.5", "batch=16")
    assert [side for side, _ in means] == [32, 32, 64, 64]
    assert means[0] != means[1] and means[1][1] == means[2][1] == means[3][1]


@pytest.mark.parametrize("step", [1, 4])
def test_resume_after_kill_matches_uninterrupted_run(train_tiny, monkeypatch, step):
    uninterrupted = train_tiny("uninterrupted", "epochs=2")
    run_at_step(monkeypatch, step, raise_simulated_kill)
    with pytest.raises(SimulatedKill):
        train_tiny("killed", "epochs=2")
    assert have_same_weights(uninterrupted.last_checkpoint, train_tiny("killed", resume=True).last_checkpoint)


def test_existing_run_is_not_overwritten_or_resumed_with_other_inputs(train_tiny, tmp_path):
    finished = train_tiny("run", "epochs=1")
    original_bytes = finished.best_checkpoint.read_bytes(), finished.last_checkpoint.read_bytes()
    with pytest.raises(FlawlineError, match="Add --resume"):
        train_tiny("run", "epochs=1")
    with pytest.raises(FlawlineError, match="started with epochs=1"):
        train_tiny("run", "epochs=3", resume=True)
    with pytest.raises(FlawlineError, match="does not hold the images"):
        train_tiny("run", data=generate_demo_dataset(tmp_path / "other", train=16, val=4, size=64, seed=1), resume=True)
    with pytest.raises(FlawlineError, match="not an empty directory"):
        train_tiny("other", resume=True)
    assert train_tiny("run", resume=True).map50 == finished.map50
    assert original_bytes == (finished.best_checkpoint.read_bytes(), finished.last_checkpoint.read_bytes())


def test_resume_applies_or_refuses_settings_that_equal_their_defaults(train_tiny, tmp_path):
    train_tiny("run", "epochs=1", "seed=1", "cache_gb=1")
    with pytest.raises(FlawlineError, match="started with seed=1"):
        train_tiny("run", "seed=0", resume=True)
    train_tiny("run", "amp=on", "cache_gb=4", resume=True)
    config = parse_config([], tmp_path / "run" / "settings.yaml")
    assert (config.amp, config.cache_gb, config.seed) == (True, 4, 1)


def test_callbacks_receive_rows_of_metrics_csv(train_tiny, tmp_path):
    records = []
    result = train_tiny("run", epochs=3, val_every=2, callbacks=[records.append])
    assert [(record.epoch, record.recall is not None) for record in records] == [(1, False), (2, True), (3, True)]
    assert result.map50_95 == records[2 if records[2].is_better_than(records[1]) else 1].map50_95
    for key in ("box_loss", "precision", "recall", "val_loss"):
        assert float(read_metrics(tmp_path / "run")[-1][key]) == pytest.approx(getattr(records[-1], key), rel=1e-5)
    with pytest.raises(FlawlineError, match="callbacks cannot be"):
        train_tiny("other", callbacks="print")


def test_sigint_during_last_validation_is_raised(train_tiny, monkeypatch):
    def validate_with_signal(*_):
        signal.raise_signal(signal.SIGINT)
        return ValidationMetrics(1, 1, 1, 1, 0)

    monkeypatch.setattr(trainer, "validate_network", validate_with_signal)
    with pytest.raises(TrainingInterrupted) as interrupt:
        train_tiny("run", epochs=1)
    assert interrupt.value.result.stop_reason == "finished"


def test_early_stopping_keeps_best_checkpoint(train_tiny, monkeypatch):
    scores = iter([0.1, 0.5, 0.4, 0.3, 0.9])
    monkeypatch.setattr(trainer, "validate_network", lambda *_: ValidationMetrics(1, next(scores), 1, 1, 0))
    result = train_tiny("run", "epochs=9", "patience=2", "val_every=1")
    assert (result.stop_reason, result.epochs, result.map50_95) == ("no progress", 4, 0.5)
    assert not have_same_weights(result.best_checkpoint, result.last_checkpoint)


def test_best_checkpoint_trades_map_against_separation_from_good_parts(train_tiny, monkeypatch):
    metrics = iter([ValidationMetrics(1, 0.5, 1, 1, 0, 0.0, 1.0), ValidationMetrics(1, 0.52, 1, 1, 0, 0.4, 0.9)])
    monkeypatch.setattr(trainer, "validate_network", lambda *_: next(metrics))
    assert train_tiny("run", "epochs=2", "val_every=1").map50_95 == 0.5
    released_record = EpochRecord(*[0] * 6, map50_95=0.70)
    assert EpochRecord(*[0] * 6, map50_95=0.73, auroc=0.9).is_better_than(released_record)


def test_minutes_completes_schedule_within_limit(train_tiny, monkeypatch, tmp_path):
    now, step, validate = [time_budget.time.monotonic()], TrainStep.step, trainer.validate_network

    def set_duration(seconds, function):
        return lambda *args: (now.append(now[-1] + seconds), function(*args))[1]

    for module in (time_budget, trainer):
        monkeypatch.setattr(module, "time", SimpleNamespace(monotonic=lambda: now[-1]))
    monkeypatch.setattr(TrainStep, "step", set_duration(100, step))
    monkeypatch.setattr(trainer, "validate_network", set_duration(20, validate))
    result, rates = train_tiny("run", "minutes=30"), [float(row["lr"]) for row in read_metrics(tmp_path / "run")]
    assert result.stop_reason == "finished" and 1350 < now[-1] - now[0] < 1800
    assert rates[-1] < max(rates) / 20


def test_good_directory_must_be_disjoint_from_dataset(train_tiny, tiny_dataset, tmp_path):
    with pytest.raises(FlawlineError, match="already in the dataset"):
        train_tiny("run", f"good={tiny_dataset}")
    with pytest.raises(FlawlineError, match="not a directory with images"):
        train_tiny("run", f"good={tmp_path / 'missing'}")
    assert not (tmp_path / "run").exists()


def test_init_keeps_class_ids_and_logs_transferred_fraction(train_tiny, tiny_dataset, tmp_path, caplog):
    caplog.set_level("INFO", "flawline")
    initial = train_tiny("old", "epochs=1")
    data = generate_demo_dataset(tmp_path / "new", train=16, val=4, size=64, seed=1)
    (data / "data.yaml").write_text("train: images/train\nval: images/val\nnames: [dent, ink, rust, pit]\n")
    options = {"epochs": 1, "init": initial.best_checkpoint, "path": "fpn", "block": "ghost", "data": data}
    with pytest.raises(FlawlineError, match="no training box of scratch"):
        train_tiny("run", **options)
    fine_tuned = load_checkpoint(train_tiny("run", allow_absent_classes=True, **options).best_checkpoint)
    assert fine_tuned.classes == ["scratch", "pit", "rust", "ink", "dent"]
    assert fine_tuned.training_image_hashes > load_checkpoint(initial.best_checkpoint).training_image_hashes
    assert "100% of the backbone" in caplog.text and "100% of the neck" not in caplog.text
    assert "has a box of scratch" in caplog.text


def test_smoke_test_detects_incorrect_export(cli, tiny_dataset, monkeypatch):
    from flawline.workflows import smoke_test

    monkeypatch.setattr("flawline.train.pipeline._draw_plots", lambda *_: None)
    result = cli("train", tiny_dataset, "--smoke", "--json", *TINY_FLAGS)
    assert result.exit_code == 0 and json.loads(result.stdout)["box_error"] < 0.01

    def export_with_swapped_channels(checkpoint, export_onnx=smoke_test.export_onnx):
        graph, first = export_onnx(checkpoint), checkpoint.network.backbone["stem"].conv
        first.weight.data = first.weight.data.flip(1)
        return graph

    monkeypatch.setattr(smoke_test, "export_onnx", export_with_swapped_channels)
    assert cli("train", tiny_dataset, "--smoke", *TINY_FLAGS).exit_code == 1


def test_time_budget_ignores_slow_first_step():
    budget = time_budget.TimeBudget(time_budget.time.monotonic(), minutes=60, val_pixels=10**8)
    for seconds in [30, 0.1, 0.1, 0.1, 0.1, 0.1]:
        budget.record_step(seconds, 10**5)
        assert budget.advance_progress(0) < 0.5
