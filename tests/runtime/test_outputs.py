import csv
import errno
import json
import os
import shutil
import threading
from dataclasses import replace

import cv2
import numpy as np
import pytest

from flawline import Detector
from flawline.core.detections import make_empty_detections
from flawline.core.image_io import encode_image
from flawline.runtime.outputs.file_names import find_unused_path
from flawline.runtime.outputs.recorder import Recorder


def test_find_unused_path_uses_bisection(tmp_path, monkeypatch):
    tested_paths = []
    monkeypatch.setattr(os.path, "lexists", lambda path: tested_paths.append(path) or int(path.stem[4:] or 1) <= 5000)
    assert find_unused_path(tmp_path, "top", ".jpg").name == "top-5001.jpg" and len(tested_paths) < 30


def record_stream(detector, pairs, directory, *settings):
    with Recorder(directory, *settings) as recorder:
        results = list(detector.stream(pairs, **recorder.options))
        assert not any(recorder.write(result) for result in results)
    return results


def test_archive_keeps_rejects_errors_and_near_misses(demo_bundle, good, defective, tmp_path):
    scores = [result.scores.max() for result in Detector(demo_bundle, precision="fp32")(defective)]
    weak, strong = defective[np.argmin(scores)], defective[np.argmax(scores)]
    detector = Detector(demo_bundle, precision="fp32", conf=min(scores) + 0.01, order="rgb")
    pairs = {"good": good[0], "../weak": weak, "strong": strong, "dark": weak // 50}
    results = record_stream(detector, [(name, frame[..., ::-1]) for name, frame in pairs.items()], tmp_path)
    images, labels = (sorted(tmp_path.glob(f"archive/{kind}/*")) for kind in ("images", "labels"))
    assert [path.stem.partition("_")[2] for path in images] == ["near_weak", "fail_strong", "error_dark"]
    assert [path.stem for path in labels] == [path.stem for path in images[:2]]
    assert np.array_equal(cv2.imread(str(images[1])), strong)
    class_id, x, y, width, height = np.loadtxt(labels[1], ndmin=2)[0]
    box = np.array([x - width / 2, y - height / 2, x + width / 2, y + height / 2]) * 96
    assert class_id == results[2].class_ids[0] and np.allclose(box, results[2].boxes[0], atol=0.01)


def test_archive_respects_cap_and_keeps_user_files(detector, defective, tmp_path):
    cap = 3.9 * len(encode_image(defective[0]))
    record_stream(detector, [("corrected", defective[0])], tmp_path, ["archive"])
    (label,) = tmp_path.glob("archive/labels/*")
    label.write_text("0 0.5 0.5 0.1 0.1\n")
    (tmp_path / "archive/images/mine.png").write_bytes(encode_image(defective[0]))
    for run in range(2):
        record_stream(
            detector, [(f"{run}-{i}", frame) for i, frame in enumerate(defective[:8])], tmp_path, ["archive"], cap / 1e6
        )
    frame_ids = sorted(path.stem.rpartition("_")[2] for path in tmp_path.glob("archive/images/*"))
    assert frame_ids[-3:] == ["1-7", "corrected", "mine"] and label.exists()
    assert 0 < sum(path.stat().st_size for path in tmp_path.glob("archive/[il]*/*_fail_[01]-*")) <= cap


def test_csv_escapes_formulas(detector, good, tmp_path):
    record_stream(detector, [('=HYPERLINK("x"),\n', good[0])], tmp_path, ["csv"])
    with (tmp_path / "results.csv").open(encoding="utf-8-sig", newline="") as file:
        assert [row["source"] for row in csv.DictReader(file)] == ['\'=HYPERLINK("x"),\n']


@pytest.fixture
def reject(detector, defective):
    (result,) = detector.stream(defective[:1], keep_frames=True)
    return result


def test_live_recorder_does_not_block_on_slow_disk(reject, tmp_path, monkeypatch):
    disk_ready = threading.Event()
    monkeypatch.setattr(os, "fsync", lambda _: disk_ready.wait(5))
    with Recorder(tmp_path, live=True) as recorder:
        alarms = [recorder.write(reject) for _ in range(10)]
        assert len((tmp_path / "results.jsonl").read_text().splitlines()) == 10
        disk_ready.set()
    assert alarms[:8] == [None] * 8 and "left out" in alarms[8] and not recorder.complete
    assert len(list(tmp_path.glob("archive/images/*"))) == 8


def test_alarm_repeats_and_survives_stderr_failure(reject, tmp_path, monkeypatch):
    def fail_with_full_disk(*arguments):
        logged.append(arguments)
        raise OSError(errno.ENOSPC, "No space left on device")

    logged = []
    (tmp_path / "results.csv").mkdir()
    monkeypatch.setattr("flawline.runtime.outputs.recorder.logger.error", fail_with_full_disk)
    monkeypatch.setattr("flawline.runtime.outputs.recorder._ALARM_INTERVAL_S", 0)
    with Recorder(tmp_path, ["csv"]) as recorder:
        assert recorder.write(reject) and recorder.write(reject) and len(logged) == 2


def test_archive_separates_class_lists(reject, tmp_path):
    other = replace(reject, classes=reject.classes[::-1])
    for result in (reject, other, reject):
        with Recorder(tmp_path) as recorder:
            recorder.write(result)
    for name, result, count in [("archive", reject, 2), ("archive-2", other, 1)]:
        assert (tmp_path / name / "classes.txt").read_text().splitlines() == result.classes
        assert len(list(tmp_path.glob(f"{name}/labels/*"))) == count


def test_recorder_saves_png_above_jpeg_size_limit(reject, tmp_path):
    with Recorder(tmp_path, ["images"]) as recorder:
        assert recorder.write(replace(reject, frame=np.zeros((8, 70000), np.uint8))) is None
    assert [path.suffix for path in tmp_path.glob("annotated/*")] == [".png"]


def test_archive_keeps_edited_labels_after_copy(reject, tmp_path):
    with Recorder(tmp_path / "old", ["archive"]) as recorder:
        for result in (reject, reject, replace(reject, verdict="error", **vars(make_empty_detections()))):
            recorder.write(result)
    error_image, edited_image, unedited_image = sorted(tmp_path.glob("old/archive/images/*"))
    (tmp_path / "old/archive/labels" / f"{edited_image.stem}.txt").write_text("1 0.5 0.5 0.2 0.2\n")
    (tmp_path / "old/archive/labels" / f"{error_image.stem}.txt").write_text("")  # reviewed as a good part
    shutil.copytree(tmp_path / "old", tmp_path / "new", copy_function=shutil.copyfile)
    with Recorder(tmp_path / "new", ["archive"], 1.5e-6 * edited_image.stat().st_size) as recorder:
        recorder.write(replace(reject, id="next"))
    for directory in ("images", "labels", "unreviewed"):
        stems = {path.stem for path in tmp_path.glob(f"new/archive/{directory}/*")}
        assert len(stems) == 3 and {error_image.stem, edited_image.stem} < stems and unedited_image.stem not in stems


@pytest.mark.parametrize("live", [False, True])
def test_each_log_row_names_its_own_saved_file(reject, tmp_path, live):
    frame_ids = ["SN.001", "SN.002", "LOT7/SN 1", "LOT8/SN 1", "LOT8/SN_1"]
    with Recorder(tmp_path, ["jsonl", "archive"], live=live) as recorder:
        for index, frame_id in enumerate(frame_ids):
            recorder.write(replace(reject, id=frame_id, frame=np.full((8, 8), index, np.uint8)))
    paths = [json.loads(line)["saved"]["archive"] for line in (tmp_path / "results.jsonl").read_text().splitlines()]
    assert [cv2.imread(str(tmp_path / path))[0, 0, 0] for path in paths] == list(range(5))
    names = [path.partition("_fail_")[2] for path in paths]
    assert names == ["SN_001.png", "SN_002.png", "LOT7_SN_1.png", "LOT8_SN_1.png", "LOT8_SN_1-2.png"]


def test_newline_in_class_name_shifts_no_class_id(reject, tmp_path):
    with Recorder(tmp_path) as recorder:
        recorder.write(replace(reject, classes=["a\nb", *reject.classes[1:]]))
    assert (tmp_path / "archive/classes.txt").read_text().splitlines() == [r"a\nb", *reject.classes[1:]]


def test_logs_rotate_and_each_csv_file_has_header(reject, tmp_path):
    with Recorder(tmp_path, ["csv"], log_mb=0.0005) as recorder:
        for _ in range(40):
            recorder.write(reject)
    backups = sorted(tmp_path.glob("results.csv.*"))
    assert len(backups) == 5 and all(path.read_text("utf-8-sig").startswith("time,source") for path in backups)


def test_csv_of_release_0_1_gains_new_columns(reject, tmp_path):
    old_log = "time,source,verdict,detections,classes,best_score,missing,error,bundle_id\r\nt,a,pass,0,,,,,b\r\n"
    (tmp_path / "results.csv").write_bytes(old_log.encode("utf-8-sig"))
    with Recorder(tmp_path, ["csv"]) as recorder:
        recorder.write(reject)
    with (tmp_path / "results.csv").open(encoding="utf-8-sig") as file:
        assert [row["reasons"] for row in csv.DictReader(file)] == [None, "; ".join(reject.reasons)]
