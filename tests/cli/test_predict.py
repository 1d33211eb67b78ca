import csv
import errno
import json
import os
import signal
import subprocess
import sys
from pathlib import Path
from xml.etree import ElementTree

import cv2
import numpy as np
import pytest

from flawline.core.image_io import encode_image
from flawline.core.label_review import get_marker_path, is_unreviewed
from tests.fakes.camera import FakeCamera
from tests.fakes.video import write_video


@pytest.fixture
def predict(cli, demo_bundle):
    def run_predict(*arguments):
        result = cli("predict", demo_bundle, *arguments, "--precision", "fp32", "--json")
        return result.exit_code, [json.loads(line) for line in result.stdout.splitlines()]

    return run_predict


def write_image(path, frame):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(encode_image(frame))


def test_predict_isolates_unreadable_file(predict, good, defective, tmp_path):
    write_image(tmp_path / "in/1.png", good[0])
    (tmp_path / "in/2.png").write_bytes(encode_image(good[1])[:200])
    write_image(tmp_path / "in" / os.fsdecode(b"3 \xe9.png"), defective[0])
    exit_code, lines = predict(tmp_path / "in", "--out", tmp_path / "out")
    assert (exit_code, [line["verdict"] for line in lines]) == (1, ["pass", "error", "fail"])
    assert "2.png" in lines[1]["error"] and set(lines[2]["detections"][0]) == {"class", "class_id", "score", "box"}
    assert [json.loads(line) for line in (tmp_path / "out/results.jsonl").read_text().splitlines()] == lines


def test_predict_reports_every_image_and_video_in_directory(predict, good, defective, tmp_path):
    write_image(tmp_path / "1.png", good[0])
    (tmp_path / "2.heic").write_bytes(bytes(64))
    write_video(tmp_path / "3.avi", defective[:2])
    (tmp_path / "4.exr").write_bytes(b"v/1")
    (tmp_path / "Thumbs.db").write_bytes(bytes(64))
    (tmp_path / "notes.txt").write_text("night shift")
    exit_code, lines = predict(tmp_path)
    assert (exit_code, [Path(line["source"]).name for line in lines]) == (
        1,
        ["1.png", "2.heic", "3.avi#0", "3.avi#1", "4.exr"],
    )


def test_predict_never_overwrites_outputs(predict, good, defective, tmp_path):
    write_image(tmp_path / "in/a/傷.png", good[0])
    write_image(tmp_path / "in/b/傷.png", defective[0])
    for _ in range(2):
        assert predict(tmp_path / "in", "--out", tmp_path / "out")[0] == 0
    assert len(list(tmp_path.glob("out/annotated/傷*.jpg"))) == 4
    with (tmp_path / "out/results.csv").open(encoding="utf-8-sig") as file:
        assert [row["verdict"] for row in csv.DictReader(file)] == ["pass", "fail"] * 2
    assert predict(tmp_path / "in", "--out", tmp_path / "in/out")[0] == 2


def test_predict_writes_annotated_video(predict, frames, tmp_path):
    exit_code, lines = predict(write_video(tmp_path / "belt.avi", frames[:20]), "--out", tmp_path / "out")
    assert exit_code == 0 and [line["source"] for line in lines] == [f"{tmp_path}/belt.avi#{i}" for i in range(20)]
    assert cv2.VideoCapture(str(tmp_path / "out/annotated.avi")).get(cv2.CAP_PROP_FRAME_COUNT) == 20


def test_predict_reports_truncated_video(predict, frames, tmp_path):
    path = write_video(tmp_path / "belt.avi", frames)
    expected = [line["verdict"] for line in predict(path)[1]]
    path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])
    exit_code, (*records, last) = predict(path)
    assert exit_code == 1 and len(records) > 10
    assert [line["verdict"] for line in records[:-1]] == expected[: len(records) - 1]
    assert last["verdict"] == "error" and "cut short" in last["error"]
    path.write_bytes(b"")
    assert [line["verdict"] for line in predict(path)[1]] == ["error"]


def test_predict_reports_lost_camera(predict, good, monkeypatch):
    monkeypatch.setattr(cv2, "VideoCapture", FakeCamera(good[:5]))
    exit_code, lines = predict(0, "--reconnect-s", 0)
    assert (exit_code, [line["verdict"] for line in lines]) == (1, ["pass"] * 5 + ["error"])
    assert predict("no/such/directory")[0] == 2


def test_sigterm_flushes_outputs_and_stdout_holds_only_json(demo_bundle, demo, tmp_path):
    script = (
        "import ctypes, cv2, itertools, pathlib, sys; from tests.fakes.camera import FakeCamera;"
        "from flawline.cli.main import main;"
        "frames = [cv2.imread(str(path)) for path in pathlib.Path(sys.argv[1]).iterdir()];"
        "print_from_c = lambda frame: (ctypes.CDLL(None).puts(b'GST_ARGUS: Creating output stream'), frame)[1];"
        "cv2.VideoCapture = FakeCamera(map(print_from_c, itertools.cycle(frames)), period=0.1); main(sys.argv[2:])"
    )
    arguments = [demo / "images/val", "predict", demo_bundle, "0", "--json", "--out", tmp_path, "--save", "jsonl,video"]
    command, root = [sys.executable, "-c", script, *arguments], Path(__file__).parents[2]
    with subprocess.Popen(command, stdout=subprocess.PIPE, cwd=root) as process:
        printed = [process.stdout.readline() for _ in range(3)]
        process.send_signal(signal.SIGTERM)
        printed += process.stdout.readlines()
    assert process.returncode == 0 and (tmp_path / "results.jsonl").read_bytes() == b"".join(printed)
    assert cv2.VideoCapture(str(tmp_path / "annotated.avi")).get(cv2.CAP_PROP_FRAME_COUNT) == len(printed)


def test_full_disk_logs_alarm_and_keeps_verdicts(predict, demo, tmp_path, monkeypatch, caplog):
    def fail_with_full_disk(_):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(os, "fsync", fail_with_full_disk)
    exit_code, lines = predict(demo / "images/val", "--out", tmp_path, "--save", "images,jsonl")
    assert exit_code == 1 and len(lines) == 48 and {line["verdict"] for line in lines} == {"pass", "fail"}
    assert caplog.text.count("ALARM") == 1 and not list(tmp_path.glob("annotated/*"))
    assert len((tmp_path / "results.jsonl").read_text().splitlines()) == 48


def test_text_output_keeps_each_frame_on_one_line(cli, demo_bundle, defective, tmp_path):
    write_image(tmp_path / "a\npass   b.png", defective[0])
    (line,) = cli("predict", demo_bundle, tmp_path, "--precision", "fp32").stdout.splitlines()
    assert line.startswith("fail ") and r"a\npass" in line


def test_log_rows_show_overrides_reasons_and_saved_file(predict, defective, tmp_path):
    write_image(tmp_path / "in/a.png", defective[0])
    _, (record,) = predict(tmp_path / "in", "--conf", "0.1", "--out", tmp_path / "out")
    with (tmp_path / "out/results.csv").open(encoding="utf-8-sig") as file:
        (row,) = csv.DictReader(file)
    assert json.loads(row["overrides"]) == record["overrides"] == {"conf": 0.1}
    assert row["reasons"] == "; ".join(record["reasons"]) != ""
    assert row["saved"] == record["saved"]["images"] == "annotated/a.jpg" and (tmp_path / "out" / row["saved"]).exists()


def test_save_labels_writes_same_boxes_in_three_formats(predict, good, defective, tmp_path):
    write_image(tmp_path / "in/lot 1/a.1.png", defective[0])
    write_image(tmp_path / "in/z.png", good[0])
    output_directory = tmp_path / "out"
    exit_code, (record, _) = predict(tmp_path / "in", "--out", output_directory, "--save", "labels")
    expected, label_path = record["detections"][0], output_directory / "labels/lot 1/a.1.txt"
    assert exit_code == 0 and list(output_directory.glob("labels/**/*.txt")) == [label_path]
    class_id, x, y, width, height = np.loadtxt(label_path, ndmin=2)[0] * [1, 96, 96, 96, 96]
    yolo_box = [x - width / 2, y - height / 2, x + width / 2, y + height / 2]
    cvat_box = ElementTree.parse(output_directory / "annotations.xml").find("image[@name='lot 1/a.1.png']/box").attrib
    task = json.loads((output_directory / "label-studio.json").read_text())[0]
    value = task["predictions"][0]["result"][0]["value"]
    percentages = [value["x"], value["y"], value["x"] + value["width"], value["y"] + value["height"]]
    for box in yolo_box, [float(cvat_box[key]) for key in ("xtl", "ytl", "xbr", "ybr")], np.multiply(percentages, 0.96):
        assert np.allclose(box, expected["box"], atol=0.01)
    class_name = (output_directory / "classes.txt").read_text().splitlines()[int(class_id)]
    assert class_name == cvat_box["label"] == value["rectanglelabels"][0] == expected["class"]
    assert task["data"] == {"image": "/data/local-files/?d=in/lot%201/a.1.png"}
    assert is_unreviewed(get_marker_path(output_directory, "lot 1/a.1.png"), label_path)

    label_path.write_text("0 0.5 0.5 0.1 0.1\n")
    predict(tmp_path / "in", "--out", output_directory, "--save", "labels")
    assert label_path.read_text() == "0 0.5 0.5 0.1 0.1\n"
