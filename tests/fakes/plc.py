"""A fake PLC: the handshake of docs/station.md, on pymodbus's real client."""

import socket
import struct
import time
from typing import NamedTuple

from pymodbus.client import ModbusTcpClient

PASS, FAIL, ERROR = 1, 2, 3


class Outputs(NamedTuple):
    trigger: int
    verdict: int
    reason: int
    camera: int
    heartbeat: int
    status: int


def find_free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def wait_until(condition, timeout_s=30):
    """Return the first true value of `condition()`."""
    deadline = time.monotonic() + timeout_s
    while not (value := condition()):
        assert time.monotonic() < deadline, f"the condition was not met within {timeout_s} s"
        time.sleep(0.005)
    return value


class FakePlc:
    def __init__(self, port):
        self.client, self.trigger_number = ModbusTcpClient("127.0.0.1", port=port, timeout=30), 0
        assert self.client.connect()

    def send_trigger(self, serial=""):
        self.trigger_number = self.trigger_number % 65535 + 1
        values = [self.trigger_number, *struct.unpack(">16H", serial.encode().ljust(32, b"\0"))]
        assert not self.client.write_registers(0, values).isError()

    def read_outputs(self):
        return Outputs(*self.client.read_holding_registers(100, count=6).registers)

    def wait_for_response(self):
        """Return (verdict, reason, camera)."""
        return wait_until(lambda: (outputs := self.read_outputs()).trigger == self.trigger_number and outputs[1:4])
