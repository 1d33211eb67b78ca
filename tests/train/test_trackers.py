import os
import signal
import sys

import pytest

from flawline.core.lazy_imports import import_mlflow
from tests.train.helpers import read_metrics


def train_with_interruption(train_tiny, tracker):
    """Train 3 epochs as a run that is interrupted after the first, and then resumed."""
    with pytest.raises(KeyboardInterrupt):
        train_tiny("run", epochs=3, tracker=tracker, callbacks=[lambda _: signal.raise_signal(signal.SIGINT)])
    train_tiny("run", resume=True, tracker=tracker)


def test_tensorboard_reads_every_epoch_of_resumed_run(train_tiny, tmp_path):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    train_with_interruption(train_tiny, "tensorboard")
    events, rows = EventAccumulator(str(tmp_path / "run" / "tensorboard")).Reload(), read_metrics(tmp_path / "run")
    expected = {int(row["epoch"]): float(row["class_loss"]) for row in rows}
    assert {event.step: event.value for event in events.Scalars("class_loss")} == pytest.approx(expected, rel=1e-4)
    assert [event.step for event in events.Scalars("val_loss")] == [3]


def test_mlflow_records_resumed_run_as_one_run(train_tiny, tmp_path, monkeypatch):
    monkeypatch.setattr(os, "environ", {key: value for key, value in os.environ.items() if "MLFLOW" not in key})
    # The file store avoids the schema migrations of the default SQLite store, which take seconds.
    os.environ.update(MLFLOW_TRACKING_URI=(tmp_path / "mlruns").as_uri(), MLFLOW_ALLOW_FILE_STORE="true")
    train_with_interruption(train_tiny, "mlflow")
    mlflow = import_mlflow()
    client, rows = mlflow.MlflowClient(), read_metrics(tmp_path / "run")
    (run,) = client.search_runs(["0"])
    expected = {int(row["epoch"]): float(row["class_loss"]) for row in rows}
    actual = {metric.step: metric.value for metric in client.get_metric_history(run.info.run_id, "class_loss")}
    assert actual == pytest.approx(expected, rel=1e-4)
    assert (run.info.status, run.data.params["epochs"]) == ("FINISHED", "3")
    assert "best.pt" in [artifact.path for artifact in client.list_artifacts(run.info.run_id)]
    assert os.environ["MLFLOW_DISABLE_TELEMETRY"] == "true" and mlflow.telemetry.get_telemetry_client() is None


def test_missing_tracker_names_its_extra_before_reading_data(cli, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "tensorboard", None)
    result = cli("train", tmp_path / "missing", "--out", tmp_path / "run", "--tracker", "tensorboard")
    assert result.exit_code == 2 and "flawline[tensorboard]" in result.stderr
