"""The register map that the PLC accesses, independent of the transport. docs/station.md specifies it."""

from __future__ import annotations

import struct
import threading
import time
from enum import IntFlag
from typing import Callable, NamedTuple, Sequence

from flawline.station.parts import PartVerdict

TRIGGER, SERIAL, INPUT_COUNT = 0, 1, 17
RESPONSE_TRIGGER, VERDICT, REASON, CAMERA, HEARTBEAT, STATUS = range(100, 106)
OUTPUT_COUNT = 6
VERDICT_CODES = {"pass": 1, "fail": 2, "error": 3}  # 0 is "no response", so a cleared register never reads as "pass"
_NO_RESPONSE = (0, 0, 0, 0)


class StatusFlag(IntFlag):
    RUNNING = 1
    CAMERA_ALARM = 2
    OUTPUT_ALARM = 4
    SWAP_ALARM = 8
    DRIFT_ALARM = 16


class Trigger(NamedTuple):
    number: int
    serial: str
    generation: int  # unlike `number`, never repeats


class RegisterMap:
    """Thread-safe. `write` is called from one thread, on which it calls `on_trigger`."""

    def __init__(self, hold_s: float, on_trigger: Callable[[Trigger], None]) -> None:
        self._hold_s, self._on_trigger = hold_s, on_trigger
        self._lock = threading.Lock()
        self._inputs = [0] * INPUT_COUNT
        self._generation = 0
        self._response, self._expiry_time = _NO_RESPONSE, 0.0
        self.heartbeat, self.status = 0, StatusFlag(0)

    @staticmethod
    def is_readable(address: int, count: int) -> bool:
        return address + count <= INPUT_COUNT or RESPONSE_TRIGGER <= address <= RESPONSE_TRIGGER + OUTPUT_COUNT - count

    @staticmethod
    def is_writable(address: int, count: int) -> bool:
        return address + count <= INPUT_COUNT

    def read(self, address: int, count: int) -> list[int]:
        with self._lock:
            if address < INPUT_COUNT:
                return self._inputs[address : address + count]
            response = self._response if time.monotonic() < self._expiry_time else _NO_RESPONSE
        return [*response, self.heartbeat & 0xFFFF, int(self.status)][address - RESPONSE_TRIGGER :][:count]

    def write(self, address: int, values: Sequence[int]) -> None:
        """Any change clears the response, published or not. A PLC may rewrite the same values in each scan."""
        with self._lock:
            previous_inputs = self._inputs.copy()
            self._inputs[address : address + len(values)] = values
            if self._inputs == previous_inputs:
                return
            self._generation, self._response = self._generation + 1, _NO_RESPONSE
            serial = struct.pack(f">{INPUT_COUNT - SERIAL}H", *self._inputs[SERIAL:]).partition(b"\0")[0].strip()
            trigger = Trigger(self._inputs[TRIGGER], serial.decode(errors="backslashreplace"), self._generation)
        if trigger.number not in (0, previous_inputs[TRIGGER]):
            self._on_trigger(trigger)

    def publish_response(self, trigger: Trigger, verdict: PartVerdict) -> bool:
        """Return False, and publish nothing, if the PLC has changed its inputs since `trigger`."""
        with self._lock:
            if trigger.generation != self._generation:
                return False
            code = VERDICT_CODES[verdict.verdict]
            self._response = trigger.number, code, int(verdict.reason_code), verdict.camera_number
            self._expiry_time = time.monotonic() + self._hold_s
        return True
