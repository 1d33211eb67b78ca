"""Protocol Buffers' wire format, for editing an ONNX graph on a device, where the onnx package cannot be installed."""

from __future__ import annotations

from typing import Iterable, Iterator, Tuple, Union

Value = Union[int, bytes, memoryview]  # a varint, or the content of a length-delimited field
Field = Tuple[int, Value]  # the field's number and its value
_VARINT, _LENGTH_DELIMITED = 0, 2


def _read_varint(data: memoryview, offset: int) -> tuple[int, int]:
    value = shift = 0
    while data[offset] & 0x80:
        value, shift, offset = value | (data[offset] & 0x7F) << shift, shift + 7, offset + 1
    return value | data[offset] << shift, offset + 1


def _encode_varint(value: int) -> bytes:
    encoded = bytearray()
    while value >= 0x80:
        encoded.append(value & 0x7F | 0x80)
        value >>= 7
    return bytes([*encoded, value])


def parse_fields(message: Value) -> Iterator[Field]:
    """Yield a message's fields in order, without copying them. Raises ValueError for a fixed-width field."""
    if isinstance(message, int):
        raise ValueError("a varint is not a message")
    data, offset = memoryview(message), 0
    while offset < len(data):
        key, offset = _read_varint(data, offset)
        if key & 7 not in (_VARINT, _LENGTH_DELIMITED):
            raise ValueError(f"field {key >> 3} has the unsupported wire type {key & 7}")
        value, offset = _read_varint(data, offset)
        if key & 7 == _VARINT:
            yield key >> 3, value
        else:
            yield key >> 3, data[offset : offset + value]
            offset += value


def get_field_values(message: Value, number: int) -> list[Value]:
    return [value for field_number, value in parse_fields(message) if field_number == number]


def encode_fields(fields: Iterable[Field]) -> bytes:
    chunks: list[bytes | memoryview] = []
    for number, value in fields:
        if isinstance(value, int):
            chunks += [_encode_varint(number << 3 | _VARINT), _encode_varint(value)]
        else:
            chunks += [_encode_varint(number << 3 | _LENGTH_DELIMITED), _encode_varint(len(value)), value]
    return b"".join(chunks)
