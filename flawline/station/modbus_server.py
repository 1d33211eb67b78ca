"""A Modbus TCP server for a `RegisterMap`, on pymodbus 3.6 (Python 3.8 to 3.10) and 3.17, whose datastores differ."""

from __future__ import annotations

import asyncio
import ipaddress
import logging
import threading
from typing import Any

import pymodbus
from pymodbus.server import ModbusTcpServer

from flawline.core.errors import FlawlineError
from flawline.station.config import ModbusConfig, parse_allowed_clients
from flawline.station.registers import STATUS, RegisterMap

logger = logging.getLogger(__name__)

_READ_FUNCTIONS, _WRITE_FUNCTIONS = (3, 4), (6, 16)  # holding and input registers; one register and several


def _is_valid_request(function_code: int, address: int, count: int) -> bool:
    if function_code in _WRITE_FUNCTIONS:
        return RegisterMap.is_writable(address, count)
    return function_code in _READ_FUNCTIONS and RegisterMap.is_readable(address, count)


def _create_datastore(registers: RegisterMap) -> Any:
    """Every unit id reaches the same registers."""
    if pymodbus.__version__.startswith("3.6."):
        from pymodbus.datastore import ModbusServerContext

        return ModbusServerContext(_SlaveContext(registers), True)  # type: ignore[arg-type, call-arg, unused-ignore]
    from pymodbus.constants import ExcCodes
    from pymodbus.simulator import DataType, SimData, SimDevice

    async def handle_access(
        function_code: int, _start: int, address: int, count: int, memory: list[int], values: Any
    ) -> ExcCodes | None:
        if not _is_valid_request(function_code, address, count):
            return ExcCodes.ILLEGAL_ADDRESS
        if values:
            registers.write(address, values)
        memory[address : address + count] = registers.read(address, count)
        return None

    return SimDevice(0, SimData(0, STATUS + 1, datatype=DataType.REGISTERS), action=handle_access)


class _SlaveContext:
    """The datastore interface of pymodbus 3.6."""

    validate = staticmethod(_is_valid_request)

    def __init__(self, registers: RegisterMap) -> None:
        self._registers = registers

    async def async_getValues(self, _function_code: int, address: int, count: int = 1) -> list[int]:
        return self._registers.read(address, count)

    async def async_setValues(self, _function_code: int, address: int, values: list[int]) -> None:
        self._registers.write(address, values)


class _AllowListServer(ModbusTcpServer):
    def __init__(self, config: ModbusConfig, registers: RegisterMap) -> None:
        super().__init__(_create_datastore(registers), address=(config.address, config.port))
        self._allowed_networks = parse_allowed_clients(config)
        self._last_refused_host: str | None = None

    def callback_new_connection(self) -> Any:
        """Close a connection from any other address before reading from it."""
        handler: Any = super().callback_new_connection()
        accept_connection = handler.connection_made

        def check_connection(transport: asyncio.Transport) -> None:
            accept_connection(transport)
            host = (transport.get_extra_info("peername") or ["0.0.0.0"])[0]
            if not any(ipaddress.ip_address(host.partition("%")[0]) in network for network in self._allowed_networks):
                if host != self._last_refused_host:
                    logger.warning("Refused a Modbus connection from %s, which is not in modbus.allowed_clients.", host)
                self._last_refused_host = host
                transport.abort()

        handler.connection_made = check_connection
        return handler


class ModbusServer:
    """Listens from construction to `close`, on a thread of its own."""

    def __init__(self, config: ModbusConfig, registers: RegisterMap) -> None:
        async def listen() -> _AllowListServer | None:
            server = _AllowListServer(config, registers)
            return server if await server.listen() else None

        self._loop = asyncio.new_event_loop()
        self._thread = threading.Thread(target=self._loop.run_forever, name="flawline modbus", daemon=True)
        self._thread.start()
        self._server = asyncio.run_coroutine_threadsafe(listen(), self._loop).result()
        if self._server is None:
            self.close()
            cause = f"The Modbus server cannot listen on {config.address} port {config.port}"
            raise FlawlineError(cause, "Check modbus.address, and choose a free modbus.port above 1023.")

    def close(self) -> None:
        if self._server is not None:
            asyncio.run_coroutine_threadsafe(self._server.shutdown(), self._loop).result()
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()
        self._loop.close()
