"""Prometheus metrics, the `/health` endpoint and systemd notifications."""

from __future__ import annotations

import os
import socket
import threading
from contextlib import suppress
from socketserver import ThreadingTCPServer
from typing import Any, Callable, Iterable, get_args

import msgspec
from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, Info, MetricsHandler, ProcessCollector

from flawline.core.errors import FlawlineError
from flawline.runtime.result import StreamResult, Verdict
from flawline.station.config import MetricsConfig

_LATENCY_BUCKETS_S = (0.002, 0.005, 0.01, 0.02, 0.05, 0.1, 0.2, 0.5, 1, 2, 5)


class StationMetrics:
    def __init__(self, camera_names: Iterable[str]) -> None:
        self.registry = registry = CollectorRegistry()
        ProcessCollector(registry=registry)
        common: dict[str, Any] = {"namespace": "flawline", "registry": registry}
        self._frames = Counter("frames", "Frames by camera and verdict.", ["camera", "verdict"], **common)
        self._parts = Counter("parts", "Parts by verdict.", ["verdict"], **common)
        self._frame_latency = Histogram(
            "frame_latency_seconds", "From a frame to its verdict.", ["camera"], buckets=_LATENCY_BUCKETS_S, **common
        )
        self._part_latency = Histogram(
            "part_latency_seconds", "From a trigger to its response.", buckets=_LATENCY_BUCKETS_S, **common
        )
        self.swaps = Counter("swaps", "Bundle swaps by result.", ["result"], **common)
        self.alarms = Gauge("alarm", "1 while the alarm is active.", ["name"], **common)
        self.drift = Gauge("drift_level", "Evidence of drift; 1 raises the alarm.", ["camera", "statistic"], **common)
        self._anomalies = Counter("anomalies", "Frames with an anomaly.", ["camera"], **common)
        self.bundle = Info("bundle", "The bundle that inspects new parts.", **common)
        # Series that start at zero let `rate` see their first increment.
        for verdict in get_args(Verdict):
            self._parts.labels(verdict)
            for camera_name in camera_names:
                self._frames.labels(camera_name, verdict)
        for camera_name in camera_names:
            self._anomalies.labels(camera_name)
        for result in ("ok", "failed"):
            self.swaps.labels(result)

    def count_frame(self, camera_name: str, result: StreamResult | None) -> None:
        """`result` is None for a view that had no verdict in time."""
        self._frames.labels(camera_name, "error" if result is None else result.verdict).inc()
        if result is not None:
            self._frame_latency.labels(camera_name).observe(result.latency_ms / 1000)
            if (result.anomaly_score or 0) >= 1:
                self._anomalies.labels(camera_name).inc()

    def count_part(self, verdict: Verdict, latency_s: float) -> None:
        self._parts.labels(verdict).inc()
        self._part_latency.observe(latency_s)


class MetricsServer(ThreadingTCPServer):
    """Serves `/metrics` and `/health` from construction to `close`."""

    allow_reuse_address = daemon_threads = True

    def __init__(
        self, config: MetricsConfig, registry: CollectorRegistry, get_health: Callable[[], dict[str, Any]]
    ) -> None:
        self.address_family = socket.AF_INET6 if ":" in config.address else socket.AF_INET
        self.get_health = get_health
        try:
            super().__init__((config.address, config.port), _RequestHandler.factory(registry))
        except OSError as error:
            cause = f"The metrics server cannot listen on {config.address} port {config.port}: {error.strerror}"
            raise FlawlineError(cause, "Check metrics.address, and choose a free metrics.port above 1023.") from error
        threading.Thread(target=self.serve_forever, args=(0.1,), name="flawline metrics", daemon=True).start()

    def close(self) -> None:
        self.shutdown()
        self.server_close()


class _RequestHandler(MetricsHandler):
    server: MetricsServer
    timeout = 10  # seconds for a client to send its request

    def do_GET(self) -> None:
        path = self.path.partition("?")[0]
        if path == "/metrics":
            super().do_GET()
        elif path == "/health":
            health = self.server.get_health()
            self.send_response(200 if health["ready"] else 503)
            self.send_header("Content-Type", "application/json")
            self.end_headers()
            self.wfile.write(msgspec.json.encode(health) + b"\n")
        else:
            self.send_error(404)


def notify_systemd(message: str) -> None:
    """Send an sd_notify message, if systemd started this process with `Type=notify`."""
    if address := os.environ.get("NOTIFY_SOCKET"):
        with suppress(OSError), socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as connection:
            connection.setblocking(False)
            connection.sendto(message.encode(), "\0" + address[1:] if address.startswith("@") else address)
