import errno
import http.client
import json
import os
import queue
import shutil
import signal
import socket
import subprocess
import sys
import threading
import time
from contextlib import ExitStack, closing
from datetime import datetime
from pathlib import Path

import cv2
import pytest
import yaml
from prometheus_client.parser import text_string_to_metric_families

from flawline import Detector, GateError
from flawline.bundle.bundle import Bundle
from flawline.core.image_io import encode_image
from flawline.core.postprocess import Thresholds
from flawline.station.parts import ReasonCode
from flawline.station.registers import StatusFlag
from flawline.station.service import Station, serve_station
from tests.fakes import sdk_camera
from tests.fakes.camera import FakeCamera
from tests.fakes.parts import find_undetected_defects, make_good_parts
from tests.fakes.plc import ERROR, FAIL, PASS, FakePlc, find_free_port, wait_until
from tests.fakes.tiny_bundle import open_writer

SDK_CAMERAS = {name: {"source": f"tests.fakes.sdk_camera:open_{name}"} for name in ("top", "side")}


class RunningStation:
    """A station's file and its clients."""

    def __init__(self, directory, bundle, cameras, has_plc=True, **keys):
        self.path, self.parts = directory / "station.yaml", []
        self.config = {"bundle": str(bundle), "cameras": cameras, "backend": "onnxruntime", "precision": "fp32"}
        self.config.update({"strict": False, "timeout_ms": 30_000, "metrics": {"port": find_free_port()}, **keys})
        if has_plc:
            self.config["modbus"] = {"port": find_free_port(), "hold_ms": 30_000}
        self.write_config()

    def write_config(self, **keys):
        self.path.write_text(yaml.safe_dump({**self.config, **keys}, sort_keys=False))

    def get_page(self, path):
        with closing(http.client.HTTPConnection("127.0.0.1", self.config["metrics"]["port"], timeout=30)) as connection:
            connection.request("GET", path)
            response = connection.getresponse()
            return response.status, response.read().decode()

    def get_health(self):
        return json.loads(self.get_page("/health")[1])

    def get_metric(self, name, /, **labels):
        families = text_string_to_metric_families(self.get_page("/metrics")[1])
        samples = [sample for family in families for sample in family.samples if sample.name == name]
        return sum(sample.value for sample in samples if labels.items() <= sample.labels.items())

    def inspect_part(self, serial="", **frames):
        self.plc.send_trigger(serial)
        for name, frame in frames.items():
            sdk_camera.FRAME_QUEUES[name].put(frame)
        return self.plc.wait_for_response()


@pytest.fixture
def start_station(demo_bundle, tmp_path, monkeypatch):
    def start(cameras=SDK_CAMERAS, bundle=demo_bundle, **keys):
        station = RunningStation(tmp_path, bundle, cameras, **keys)
        station.service = Station(station.path, station.parts.append)
        thread = threading.Thread(target=station.service.run, args=[lambda: started.set() or stop.is_set()])
        thread.start()
        exit_stack.callback(thread.join)
        assert started.wait(60)
        if "modbus" in station.config:
            station.plc = FakePlc(station.config["modbus"]["port"])
            exit_stack.callback(station.plc.client.close)
        return station

    monkeypatch.setattr(sdk_camera, "FRAME_QUEUES", {name: queue.SimpleQueue() for name in SDK_CAMERAS})
    monkeypatch.setattr("flawline.runtime.cameras.RECONNECT_INTERVAL_S", 0.01)
    started, stop = threading.Event(), threading.Event()
    with ExitStack() as exit_stack:
        yield start
        stop.set()
        for frames in sdk_camera.FRAME_QUEUES.values():
            frames.put(None)


def copy_with_other_thresholds(bundle, directory):
    writer = open_writer(shutil.copytree(bundle, directory))
    thresholds = writer.manifest.thresholds
    writer.update_manifest(thresholds=Thresholds([0.3] * len(thresholds.conf), thresholds.iou, thresholds.benign))
    writer.save_manifest()
    return Bundle.open(directory).id


def test_anomaly_and_drift_reach_the_plc_and_the_metrics(start_station, anomaly_bundle, defective):
    station, parts = start_station(bundle=anomaly_bundle), make_good_parts(64)
    unknown = find_undetected_defects(anomaly_bundle, 2)
    assert station.inspect_part(top=parts[0], side=unknown[0]) == (FAIL, ReasonCode.ANOMALY, 2)
    assert station.inspect_part(top=unknown[1], side=defective[0]) == (FAIL, ReasonCode.DEFECT, 2)
    assert station.get_metric("flawline_anomalies_total", camera="top") == 1
    for top, side in zip(parts[4::2], parts[5::2]):
        station.inspect_part(top=top, side=(0.6 * side).astype("uint8"))
    wait_until(lambda: StatusFlag.DRIFT_ALARM in station.service._registers.status)
    health = station.get_health()
    assert health["ready"] and list(health["alarms"]) == ["drift:side"] and "brightness" in str(health["alarms"])
    levels = [station.get_metric("flawline_drift_level", camera=name, statistic="brightness") for name in SDK_CAMERAS]
    assert levels[0] < 1 <= levels[1] and station.get_metric("flawline_alarm", name="drift:side") == 1


def test_part_passes_only_if_all_views_pass(start_station, good, defective, tmp_path):
    station = start_station(output_directory="out", passed_mb=1)
    assert station.inspect_part("SN 1", top=good[0], side=good[1]) == (PASS, 0, 0)
    assert station.inspect_part("SN 2", top=good[1], side=defective[0]) == (FAIL, ReasonCode.DEFECT, 2)
    assert station.inspect_part("SN 3", top=good[1], side=good[0]) == (ERROR, ReasonCode.INSPECTION_ERROR, 1)  # frozen
    wait_until(lambda: len(station.parts) == 3 and len(list(tmp_path.glob("out/*/passed/images/*.png"))) == 4)
    assert [(part["trigger"], part["serial"]) for part in station.parts] == [(1, "SN 1"), (2, "SN 2"), (3, "SN 3")]
    assert list(map(json.loads, (tmp_path / "out/parts.jsonl").read_text().splitlines())) == station.parts
    record = json.loads((tmp_path / "out/side/results.jsonl").read_text().splitlines()[1])
    assert record["serial"] == "SN 2" and record["saved"]["archive"].endswith("_fail_SN_2.png")
    assert station.parts[1]["reasons"] == [f"side: {reason}" for reason in record["reasons"]]
    assert station.get_metric("flawline_frames_total", camera="side", verdict="pass") == 2
    assert station.get_metric("flawline_bundle_info", id=record["bundle_id"]) == 1
    heartbeat = station.plc.read_outputs().heartbeat
    wait_until(lambda: station.plc.read_outputs().heartbeat > heartbeat)


def test_lost_camera_gives_error_and_alarm_and_recovers(start_station, good):
    station = start_station()
    assert station.inspect_part(top=good[0], side=OSError("cable")) == (ERROR, ReasonCode.INSPECTION_ERROR, 2)
    wait_until(lambda: station.plc.read_outputs().status & StatusFlag.CAMERA_ALARM)
    assert station.get_page("/health")[0] == 503 and "cable" in station.get_health()["alarms"]["camera:side"]
    assert station.inspect_part(top=good[1], side=good[1])[0] == PASS and station.get_page("/health")[0] == 200


def test_frame_before_trigger_or_late_for_previous_part_never_passes(start_station, good):
    station = start_station({"top": SDK_CAMERAS["top"]}, timeout_ms=300)
    sdk_camera.FRAME_QUEUES["top"].put(good[0])
    wait_until(sdk_camera.FRAME_QUEUES["top"].empty)
    time.sleep(0.05)
    assert station.inspect_part() == (ERROR, ReasonCode.TIMEOUT, 1)
    assert station.inspect_part(top=good[1]) == (ERROR, ReasonCode.TIMEOUT, 1)  # it may be the previous part's frame
    station.inspect_part(top=good[2])  # its verdict depends on this machine's load, but its frame is used
    wait_until(lambda: station.get_health()["ready"])


def test_next_trigger_cancels_open_part(start_station, good, defective):
    station = start_station({"top": {**SDK_CAMERAS["top"], "software_trigger": True}})
    station.plc.send_trigger("first")
    time.sleep(0.1)
    station.plc.send_trigger("second")
    for frame in (good[0], defective[0]):  # the first satisfies the first trigger's request
        sdk_camera.FRAME_QUEUES["top"].put(frame)
    assert station.plc.wait_for_response()[0] == FAIL
    wait_until(lambda: len(station.parts) == 2)
    assert (station.parts[0]["verdict"], station.parts[0]["reason_code"]) == ("error", ReasonCode.CANCELED)


def test_withdrawn_trigger_is_not_logged_as_pass(start_station, good):
    station = start_station({"top": {**SDK_CAMERAS["top"], "software_trigger": True}})
    station.plc.send_trigger("first")
    station.plc.client.write_register(0, 0)
    sdk_camera.FRAME_QUEUES["top"].put(good[0])
    wait_until(lambda: station.parts)
    assert (station.parts[0]["verdict"], station.parts[0]["reason_code"]) == ("error", ReasonCode.CANCELED)


def test_free_running_camera_gives_frame_after_delay(start_station, good, defective, monkeypatch):
    def generate_frames():
        for index in range(10_000):
            is_stale = time.monotonic() < trigger_times[-1] + 0.1
            yield (good if is_stale else defective)[index % 2]

    trigger_times = [time.monotonic() + 1000]
    monkeypatch.setattr(cv2, "VideoCapture", FakeCamera(generate_frames(), period=0.01))
    station = start_station({"top": {"source": "0"}})
    trigger_times.append(time.monotonic())
    assert station.inspect_part()[0] == FAIL


def test_full_disk_sets_alarm_and_keeps_verdicts(start_station, defective, monkeypatch):
    def fail_with_full_disk(_):
        raise OSError(errno.ENOSPC, "No space left on device")

    station = start_station({"top": SDK_CAMERAS["top"]}, output_directory="out")
    monkeypatch.setattr(os, "fsync", fail_with_full_disk)
    for index in range(100):
        assert station.inspect_part(top=defective[index % 2])[0] == FAIL
        if station.plc.read_outputs().status & StatusFlag.OUTPUT_ALARM:
            break
        time.sleep(0.02)
    assert "output" in station.get_health()["alarms"] and station.get_health()["ready"]


def test_watched_directories_wait_for_complete_files_and_join_views_by_name(start_station, good, defective, tmp_path):
    for name in ("top", "side"):
        (tmp_path / name).mkdir()
        (tmp_path / name / "SN1.png").write_bytes(encode_image(good[0]))
    station = start_station({"top": "top", "side": "side"}, has_plc=False)
    content = encode_image(defective[0], ".bmp")
    (tmp_path / "top/SN2.png").write_bytes(encode_image(good[1]))
    with (tmp_path / "side/SN2.bmp").open("wb", buffering=0) as file:
        file.write(content[:5000])
        wait_until(lambda: station.parts)
        time.sleep(0.2)
        assert len(station.parts) == 1
        file.write(content[5000:])
    wait_until(lambda: len(station.parts) == 2)
    assert [(part["serial"], part["verdict"]) for part in station.parts] == [("SN1", "pass"), ("SN2", "fail")]


def test_camera_far_ahead_of_another_waits_for_it(start_station, good, tmp_path, monkeypatch):
    def write_views(camera_name):
        for index in range(6):
            (tmp_path / camera_name / f"{index}.png").write_bytes(encode_image(good[index]))

    monkeypatch.setattr("flawline.station.service._MAX_UNMATCHED_PARTS", 2)
    for name in ("top", "side"):
        (tmp_path / name).mkdir()
    write_views("top")
    station = start_station({"top": "top", "side": "side"}, has_plc=False)
    time.sleep(0.2)
    side_time = time.time()
    write_views("side")
    wait_until(lambda: len(station.parts) == 6)
    assert {part["verdict"] for part in station.parts} == {"pass"}
    opened_times = [datetime.fromisoformat(part["time"]).timestamp() for part in station.parts]
    assert sum(opened_time < side_time - 0.01 for opened_time in opened_times) <= 2


def test_triggered_directory_ignores_existing_files(start_station, good, defective, tmp_path):
    (tmp_path / "top").mkdir()
    (tmp_path / "top/latest.png").write_bytes(encode_image(good[0]))
    station = start_station({"top": "top"})
    (tmp_path / "top/early.png").write_bytes(encode_image(good[1]))
    station.plc.send_trigger()
    time.sleep(0.15)
    assert station.plc.read_outputs().verdict == 0
    (tmp_path / "top/latest.png").write_bytes(encode_image(defective[0]))
    assert station.plc.wait_for_response()[0] == FAIL


def test_swap_takes_over_between_parts_and_failed_swap_keeps_old_bundle(start_station, demo_bundle, good, tmp_path):
    station, old_id = start_station(), Bundle.open(demo_bundle).id
    new_id = copy_with_other_thresholds(demo_bundle, tmp_path / "v2")
    station.plc.send_trigger()
    sdk_camera.FRAME_QUEUES["top"].put(good[0])
    station.write_config(bundle="v2")
    station.service.request_swap()
    wait_until(lambda: station.get_health()["bundle_id"] == new_id)
    sdk_camera.FRAME_QUEUES["side"].put(good[0])
    assert station.plc.wait_for_response()[0] == PASS

    (shutil.copytree(demo_bundle, tmp_path / "broken") / "fp32.onnx").write_bytes(b"")
    for keys, expected_message in [({"bundle": "broken"}, "fp32.onnx"), ({"timeout_ms": 5}, "Restart the station")]:
        station.write_config(**keys)
        station.service.request_swap()
        wait_until(lambda: expected_message in station.get_health()["alarms"].get("swap", ""))  # noqa: B023
    assert station.inspect_part(top=good[1], side=good[1])[0] == PASS
    wait_until(lambda: len(station.parts) == 2)
    assert [part["bundle_id"] for part in station.parts] == [old_id, new_id]


def test_watchdog_stops_when_camera_read_is_blocked(start_station, monkeypatch):
    monkeypatch.setattr("flawline.station.service.notify_systemd", (messages := []).append)
    monkeypatch.setattr("flawline.station.service._HEARTBEATS_PER_WATCHDOG_PING", 1)
    station = start_station({"top": {**SDK_CAMERAS["top"], "software_trigger": True}})
    wait_until(lambda: "WATCHDOG=1" in messages)
    monkeypatch.setattr("flawline.station.camera.RESTART_TIMEOUT_S", 0)
    station.plc.send_trigger()
    time.sleep(0.15)
    message_count, heartbeat = len(messages), station.plc.read_outputs().heartbeat
    wait_until(lambda: station.plc.read_outputs().heartbeat > heartbeat + 1)
    assert len(messages) == message_count


def test_strict_process_notifies_systemd_gates_on_sighup_and_stops_on_sigterm(demo_bundle, good, tmp_path):
    (tmp_path / "top").mkdir()
    (tmp_path / "current").symlink_to(demo_bundle)
    station = RunningStation(tmp_path, "current", {"top": "top"}, has_plc=False, strict=True)
    with pytest.raises(GateError, match="strict"):
        serve_station(station.path)
    Detector(demo_bundle, backend="onnxruntime", precision="fp32").close()  # gates it
    new_id = copy_with_other_thresholds(demo_bundle, tmp_path / "v2")
    with ExitStack() as exit_stack:
        systemd = exit_stack.enter_context(socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM))
        systemd.bind(f"\0flawline-test-{os.getpid()}")
        systemd.settimeout(60)
        environment = {**os.environ, "NOTIFY_SOCKET": f"@flawline-test-{os.getpid()}"}
        command = [sys.executable, "-m", "flawline", "serve", station.path, "--json"]
        process = subprocess.Popen(command, stdout=subprocess.PIPE, env=environment, cwd=Path(__file__).parents[2])
        exit_stack.enter_context(process)
        exit_stack.callback(process.kill)
        assert [systemd.recv(64), systemd.recv(64)] == [b"READY=1", b"WATCHDOG=1"]
        (tmp_path / "current").unlink()
        (tmp_path / "current").symlink_to("v2")
        process.send_signal(signal.SIGHUP)
        wait_until(lambda: time.sleep(0.1) or station.get_health()["bundle_id"] == new_id, 120)
        (tmp_path / "top/a.png").write_bytes(encode_image(good[0]))
        record = json.loads(process.stdout.readline())
        process.terminate()
        assert (record["verdict"], record["bundle_id"], process.wait(30)) == ("pass", new_id, 0)
