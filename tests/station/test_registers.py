import socket
import struct
from contextlib import closing

import pytest

from flawline import FlawlineError
from flawline.station.config import ModbusConfig
from flawline.station.modbus_server import ModbusServer
from flawline.station.parts import PartVerdict, ReasonCode
from flawline.station.registers import RegisterMap
from tests.fakes.plc import FakePlc, find_free_port

PASSED = PartVerdict("pass", ReasonCode.NONE, [])


@pytest.mark.parametrize("address, values", [(0, [8]), (0, [0]), (1, [0x4142])], ids=["trigger", "reset", "serial"])
@pytest.mark.parametrize("is_late", [False, True])
def test_any_input_change_clears_response(address, values, is_late):
    registers = RegisterMap(60, (triggers := []).append)
    registers.write(0, [7])
    if not is_late:
        registers.publish_response(triggers[0], PASSED)
        registers.write(0, [7, 0])
        assert registers.read(100, 2) == [7, 1] and len(triggers) == 1
    registers.write(address, values)
    if is_late:
        registers.publish_response(triggers[0], PASSED)
    assert registers.read(100, 4) == [0] * 4


def test_response_expires_and_reused_trigger_number_gets_no_old_response():
    registers = RegisterMap(0, (triggers := []).append)
    registers.write(0, [1])
    registers.publish_response(triggers[0], PASSED)
    assert registers.read(100, 2) == [0, 0]
    registers = RegisterMap(60, (triggers := []).append)
    for number in (1, 0, 1):
        registers.write(0, [number])
    registers.publish_response(triggers[0], PASSED)
    assert registers.read(100, 2) == [0, 0] and len(triggers) == 2


def test_server_passes_trigger_and_serial_and_keeps_outputs_read_only():
    config, registers = ModbusConfig(find_free_port()), RegisterMap(60, (triggers := []).append)
    with closing(ModbusServer(config, registers)):
        plc = FakePlc(config.port)
        plc.send_trigger("LOT7/SN 1")
        assert not plc.client.write_register(0, 9).isError()
        assert [trigger[:2] for trigger in triggers] == [(1, "LOT7/SN 1"), (9, "LOT7/SN 1")]
        assert plc.client.write_registers(100, [9, 1]).isError() and plc.client.write_coil(0, True).isError()
        assert plc.client.read_holding_registers(104, count=3).isError() and plc.read_outputs()[:2] == (0, 0)
        registers.publish_response(triggers[1], PASSED)
        assert plc.client.read_input_registers(100, count=2).registers == [9, 1]
        plc.client.close()
        with pytest.raises(FlawlineError, match="cannot listen"):
            ModbusServer(config, registers)


@pytest.mark.parametrize("allowed_client, expected_count", [("127.0.0.1", 1), ("192.0.2.0/24", 0)])
def test_server_serves_only_allowed_clients(allowed_client, expected_count):
    config = ModbusConfig(find_free_port(), allowed_clients=[allowed_client])
    with closing(ModbusServer(config, RegisterMap(60, (triggers := []).append))):
        try:
            with socket.create_connection(("127.0.0.1", config.port), 30) as connection:
                connection.sendall(struct.pack(">HHHBBHH", 1, 0, 6, 255, 6, 0, 5))  # write 5 to register 0 of unit 255
                response = connection.recv(64)
        except ConnectionError:
            response = b""
    assert (len(triggers), len(response)) == (expected_count, 12 * expected_count)
