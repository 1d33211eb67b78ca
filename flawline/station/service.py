"""`serve_station`: opens a part for each trigger, collects its views, responds once, and swaps bundles."""

from __future__ import annotations

import ctypes
import gc
import logging
import signal
import threading
import time
from contextlib import ExitStack, closing, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any, Callable, NamedTuple

import msgspec
import numpy as np

from flawline.core.arguments import PathLike
from flawline.core.drift import STATISTICS
from flawline.core.errors import FlawlineError, GateError
from flawline.core.files import make_printable
from flawline.core.signals import defer_signals
from flawline.runtime.child_process import run_in_child_process
from flawline.runtime.outputs.logs import escape_control_characters
from flawline.runtime.result import StreamResult
from flawline.runtime.sources import SourceFrame
from flawline.station.camera import RESTART_TIMEOUT_S, Camera
from flawline.station.config import StationConfig, read_station_config
from flawline.station.monitoring import MetricsServer, StationMetrics, notify_systemd
from flawline.station.output_writer import OutputWriter
from flawline.station.parts import Part, PartVerdict, ReasonCode
from flawline.station.registers import RegisterMap, StatusFlag, Trigger
from flawline.station.session import InspectionSession, ViewId, gate_bundle

logger = logging.getLogger(__name__)

_POLL_INTERVAL_S = 0.01  # the resolution of a part's timeout
_MAX_UNMATCHED_PARTS = 32  # each holds its frames in memory
_HEARTBEAT_INTERVAL_S = 0.1
_HEARTBEATS_PER_WATCHDOG_PING = 10


def serve_station(
    station: PathLike,
    *,
    stop: threading.Event | None = None,
    on_part: Callable[[dict[str, Any]], None] | None = None,
) -> None:
    """Run the station that the YAML file describes, until SIGTERM, SIGINT or `stop`. SIGHUP swaps the bundle.

    `on_part` gets each part's log record, on a background thread. Signals are handled only on the main thread.
    """
    service = Station(Path(station), on_part)
    with ExitStack() as exit_stack:
        signal_received = exit_stack.enter_context(defer_signals(signal.SIGTERM, signal.SIGINT))
        if threading.current_thread() is threading.main_thread():
            previous_handler = signal.signal(signal.SIGHUP, lambda *_: service.request_swap())
            exit_stack.callback(signal.signal, signal.SIGHUP, previous_handler)
        service.run(lambda: signal_received.is_set() or (stop is not None and stop.is_set()))


class _OpenPart(NamedTuple):
    session: InspectionSession  # all of a part's views go to the same bundle
    trigger: Trigger | None


class Station:
    def __init__(self, config_path: Path, on_part: Callable[[dict[str, Any]], None] | None = None) -> None:
        self._config_path, self._on_part = config_path, on_part
        self._config = config = read_station_config(config_path)
        base_directory, has_plc = config_path.absolute().parent, config.modbus is not None
        self._cameras = {name: Camera(name, camera, base_directory, has_plc) for name, camera in config.cameras.items()}
        self._validate_cameras()
        free_running_names = [name for name, camera in self._cameras.items() if camera.kind == "free_running"]
        self._dropping_cameras = [] if has_plc else free_running_names
        self._metrics = StationMetrics(self._cameras)
        self._registers = config.modbus and RegisterMap(config.modbus.hold_ms / 1000, self._handle_trigger)
        self._lock = threading.Lock()  # guards `_session`, the two dictionaries of open parts, and those parts
        self._open_parts: dict[Part, _OpenPart] = {}
        self._parts_by_serial: dict[str, Part] = {}  # the latest open one with each serial; only without a PLC
        self._last_images: dict[str, np.ndarray] = {}  # by camera, the latest that got a verdict
        self._is_swap_requested = False
        self._swap_thread: threading.Thread | None = None
        self._swap_alarm: str | None = None
        self._logged_alarms: set[str] = set()
        self._stop = threading.Event()

    def request_swap(self) -> None:
        """Safe in a signal handler."""
        self._is_swap_requested = True

    def run(self, should_stop: Callable[[], bool]) -> None:
        config = self._config
        with ExitStack() as exit_stack:
            can_wait = all(camera.kind in ("directory", "file") for camera in self._cameras.values())
            self._outputs = OutputWriter(config, can_wait and not config.modbus, self._on_part)
            exit_stack.callback(self._outputs.close)
            self._activate_session(InspectionSession(config, self._dropping_cameras, self._handle_result))
            exit_stack.callback(self._close_sessions)
            if config.metrics:
                exit_stack.enter_context(
                    closing(MetricsServer(config.metrics, self._metrics.registry, self.get_health))
                )
            for name, camera in self._cameras.items():
                camera.start(self._session.detectors[name].input.framing.camera_hw, self._stop, self._handle_frame)
                exit_stack.callback(camera.join)
                exit_stack.callback(self._stop.set)
            if config.modbus and self._registers:
                from flawline.station.modbus_server import ModbusServer

                exit_stack.enter_context(closing(ModbusServer(config.modbus, self._registers)))
            self._supervise_station(should_stop)

    def get_health(self) -> dict[str, Any]:
        """`ready` is false during a camera or inference alarm. Verdicts continue during the other alarms."""
        alarms = {name: make_printable(alarm) for name, alarm in self._get_alarms().items() if alarm}
        is_ready = not self._stop.is_set() and all(name.startswith(("output", "swap", "drift:")) for name in alarms)
        return {"ready": is_ready, "bundle_id": self._session.bundle_id, "alarms": alarms}

    def _validate_cameras(self) -> None:
        output_directory = self._config.output_directory and Path(self._config.output_directory).resolve()
        if output_directory and output_directory.is_file():
            raise FlawlineError("is a file", "Give a directory as output_directory.", output_directory)
        for name, camera in self._cameras.items():
            if camera.delay_s >= self._config.timeout_s:
                cause = f"gives camera {name} a delay_ms of {camera.delay_s * 1000:g}, which is not below timeout_ms"
                raise FlawlineError(cause, "Lower delay_ms, or raise timeout_ms.", self._config_path)
            watched_directory = camera.directory and Path(camera.directory).resolve()
            if output_directory and watched_directory in (output_directory, *output_directory.parents):
                cause = f"is inside the directory of camera {name}, so the saved images would be inspected too"
                raise FlawlineError(cause, "Choose another output_directory.", output_directory)

    def _supervise_station(self, should_stop: Callable[[], bool]) -> None:
        """The main loop. The PLC's heartbeat and systemd's watchdog both stop if it does."""
        notify_systemd("READY=1")
        logger.info("Ready, with cameras %s.", ", ".join(self._cameras))
        heartbeat, next_heartbeat_time = 0, 0.0
        while not should_stop():
            self._close_parts(lambda part: part.is_late)
            if self._is_swap_requested and not (self._swap_thread and self._swap_thread.is_alive()):
                self._is_swap_requested = False
                self._swap_thread = threading.Thread(target=self._swap_bundle, name="flawline swap", daemon=True)
                self._swap_thread.start()
            if time.monotonic() >= next_heartbeat_time:
                next_heartbeat_time = time.monotonic() + _HEARTBEAT_INTERVAL_S
                if heartbeat % _HEARTBEATS_PER_WATCHDOG_PING == 0 and not self._needs_restart():
                    notify_systemd("WATCHDOG=1")
                heartbeat += 1
                self._publish_status(heartbeat)
            time.sleep(_POLL_INTERVAL_S)
        notify_systemd("STOPPING=1")

    def _is_stalled(self) -> bool:
        return self._session.get_stalled_s() > RESTART_TIMEOUT_S + self._config.timeout_s

    def _needs_restart(self) -> bool:
        return self._is_stalled() or any(camera.needs_restart() for camera in self._cameras.values())

    def _get_alarms(self) -> dict[str, str | None]:
        return {
            **{f"camera:{name}": camera.get_alarm() for name, camera in self._cameras.items()},
            **{f"drift:{name}": state.alarm for name, state in self._session.drift.items()},
            "inference": "Inference has stalled. Restart the station." if self._is_stalled() else None,
            "output": self._outputs.get_alarm(),
            "swap": self._swap_alarm,
        }

    def _publish_status(self, heartbeat: int) -> None:
        alarms = self.get_health()["alarms"]
        for name in self._get_alarms():
            self._metrics.alarms.labels(name).set(name in alarms)
        for camera_name, state in self._session.drift.items():
            for statistic in STATISTICS:
                self._metrics.drift.labels(camera_name, statistic).set(state.levels.get(statistic, 0))
        with suppress(OSError):  # stderr may go to a full disk
            for name in alarms.keys() - self._logged_alarms - {"swap"}:
                logger.error("ALARM %s: %s", name, escape_control_characters(alarms[name]))
            for name in self._logged_alarms - alarms.keys():
                logger.info("Alarm %s has cleared.", name)
        self._logged_alarms = set(alarms)
        if self._registers:
            flags = {
                StatusFlag.RUNNING: "inference" not in alarms,
                StatusFlag.CAMERA_ALARM: any(name.startswith("camera:") for name in alarms),
                StatusFlag.OUTPUT_ALARM: "output" in alarms,
                StatusFlag.SWAP_ALARM: "swap" in alarms,
                StatusFlag.DRIFT_ALARM: any(name.startswith("drift:") for name in alarms),
            }
            self._registers.status = StatusFlag(sum(flag for flag, is_set in flags.items() if is_set))
            self._registers.heartbeat = heartbeat

    def _open_part(self, serial: str, trigger: Trigger | None, camera_names: list[str]) -> Part:
        """The caller holds the lock."""
        part = Part(serial, trigger and trigger.number, camera_names, self._session.bundle_id, self._config.timeout_s)
        self._open_parts[part] = _OpenPart(self._session, trigger)
        return part

    def _handle_trigger(self, trigger: Trigger) -> None:
        self._close_parts(lambda _: True)
        with self._lock:
            part = self._open_part(trigger.serial, trigger, list(self._cameras))
        for camera in self._cameras.values():
            camera.trigger(part)

    def _handle_frame(self, camera: Camera, part: Part | None, frame: SourceFrame) -> None:
        while True:
            with self._lock:
                if part := part or self._match_part(camera, frame):
                    if part.is_closed:
                        return
                    part.frame_ids[camera.name] = make_printable(str(frame.id))
                    session = self._open_parts[part].session
                    break
            if self._stop.wait(_POLL_INTERVAL_S):
                return
        session.submit(camera.name, part, frame)

    def _match_part(self, camera: Camera, frame: SourceFrame) -> Part | None:
        """Without a PLC, frames with the same serial are one part's views. A free-running frame has no serial.

        Returns None if `camera` must wait, because too many parts still lack another camera's view.
        """
        names = [name for name, other in self._cameras.items() if other.kind != "free_running"]
        serial = camera.get_serial(frame)
        if camera.name not in names:
            return self._open_part(serial, None, [camera.name])
        part = self._parts_by_serial.get(serial)
        if part is None or camera.name in part.frame_ids:
            if len(self._parts_by_serial) >= _MAX_UNMATCHED_PARTS:
                return None
            part = self._parts_by_serial[serial] = self._open_part(serial, None, names)
        return part

    def _handle_result(self, camera_name: str, result: StreamResult) -> None:
        part = result.id.part if isinstance(result.id, ViewId) else None  # None for the stream's own read timeout
        if result.verdict != "error" and isinstance(result.id.frame.image, np.ndarray):
            self._last_images[camera_name] = result.id.frame.image
        with self._lock:
            is_awaited = part is not None and not part.is_closed
            if part is not None and is_awaited:
                part.views[camera_name] = result
        if is_awaited:
            self._close_parts(lambda other: len(other.views) == len(other.camera_names))
            return
        if part is None:
            self._metrics.count_frame(camera_name, None)
        self._outputs.write_view(camera_name, part, _mark_late(result))

    def _close_parts(self, should_close: Callable[[Part], bool]) -> None:
        """Give each selected part its one verdict. The PLC gets it first, and metrics and logs follow."""
        with self._lock:
            closed_parts = [(part, self._open_parts.pop(part)) for part in list(filter(should_close, self._open_parts))]
            for part, _ in closed_parts:
                part.is_closed = True
                if self._parts_by_serial.get(part.serial) is part:
                    del self._parts_by_serial[part.serial]
        for part, (_, trigger) in closed_parts:
            verdict = part.decide_verdict(list(self._cameras))
            is_withdrawn = trigger and self._registers and not self._registers.publish_response(trigger, verdict)
            if is_withdrawn and verdict.verdict == "pass":  # the PLC got no pass, so the log must not show one
                verdict = PartVerdict(
                    "error", ReasonCode.CANCELED, ["the PLC withdrew the trigger before the response"]
                )
            latency_s = time.monotonic() - part.start_time
            self._metrics.count_part(verdict.verdict, latency_s)
            for name in part.camera_names:
                self._metrics.count_frame(name, part.views.get(name))
                if name in part.views:
                    self._outputs.write_view(name, part, part.views[name])
                elif name not in part.frame_ids and part.is_late:
                    self._cameras[name].alarm = f"Camera {name} gave no frame for the last part within timeout_ms."
            self._outputs.write_part(part.build_record(verdict, latency_s))
            part.views.clear()  # they refer back to the part, and a cycle would keep the frames until a full collection

    def _activate_session(self, session: InspectionSession) -> None:
        with self._lock:
            self._session = session
        self._metrics.bundle.info({"id": session.bundle_id, "backend": session.backend, "precision": session.precision})
        logger.info("Inspecting with bundle %s: %s on %s.", session.bundle_id, session.precision, session.backend)

    def _swap_bundle(self) -> None:
        try:
            session = self._load_next_session()
        except Exception as error:  # whatever is wrong with the new bundle, the old one continues
            cause = str(error) if isinstance(error, FlawlineError) else f"{type(error).__name__}: {error}"
            self._swap_alarm = f"The swap failed, and bundle {self._session.bundle_id} continues. {cause}"
            self._metrics.swaps.labels("failed").inc()
            logger.error("ALARM swap: %s", self._swap_alarm)
            return
        previous_session = self._session
        self._activate_session(session)
        self._swap_alarm = None
        self._metrics.swaps.labels("ok").inc()
        self._wait_for_parts(previous_session)
        previous_session.close()
        del previous_session
        _release_free_memory()

    def _load_next_session(self) -> InspectionSession:
        """Load the bundle that the station file names, gate it if needed, and try it on each camera's last frame."""
        config = read_station_config(self._config_path)
        if _remove_model_keys(config) != _remove_model_keys(self._config):
            cause = "has changed in keys other than bundle, backend and precision"
            raise FlawlineError(cause, "Restart the station to apply them.", self._config_path)
        try:
            session = InspectionSession(config, self._dropping_cameras, self._handle_result)
        except GateError:
            if not config.strict:
                raise
            run_in_child_process(gate_bundle, config)  # a build's memory, or its crash, stays out of this process
            session = InspectionSession(config, self._dropping_cameras, self._handle_result)
        try:
            for name, detector in session.detectors.items():
                camera, size_hw = self._cameras[name], detector.input.framing.camera_hw
                if camera.kind in ("free_running", "function") and size_hw not in (None, camera.size_hw):
                    raise FlawlineError(f"It needs camera {name} at another size", "Set its frame_size, and restart.")
                if (image := self._last_images.get(name)) is not None:
                    detector(image)
        except BaseException:
            session.close()
            raise
        return session

    def _wait_for_parts(self, session: InspectionSession) -> None:
        """Wait until the parts that `session` inspects have their verdicts, at the latest by their timeout."""
        while True:
            self._close_parts(lambda part: part.is_late)
            with self._lock:
                if not any(open_part.session is session for open_part in self._open_parts.values()):
                    return
            time.sleep(_POLL_INTERVAL_S)

    def _close_sessions(self) -> None:
        """Parts that have all their frames get their verdicts; the others are canceled."""
        self._close_parts(lambda part: len(part.frame_ids) < len(part.camera_names))
        self._wait_for_parts(self._session)
        if self._swap_thread:
            self._swap_thread.join()
        self._session.close()


def _release_free_memory() -> None:
    """glibc keeps what an unloaded model freed, so without this resident memory grows with each swap."""
    gc.collect()
    with suppress(AttributeError):  # another C library
        ctypes.CDLL(None).malloc_trim(0)


def _mark_late(result: StreamResult) -> StreamResult:
    """The part's response was sent without this view, so its log record must not read "pass"."""
    if result.verdict != "pass":
        return result
    return replace(result, verdict="error", error="The verdict came after its part's response.", near_misses=None)


def _remove_model_keys(config: StationConfig) -> StationConfig:
    return msgspec.structs.replace(config, bundle="", backend=None, precision=None)
