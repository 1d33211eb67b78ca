"""The schema of `station.yaml`."""

from __future__ import annotations

import ipaddress
import re
from pathlib import Path
from typing import Any, Dict, List, Literal, Optional, Union

import msgspec

from flawline.core.arguments import parse_size_hw, suggest_choice, validate_choice, validate_integer, validate_number
from flawline.core.errors import FlawlineError
from flawline.core.schema import Record
from flawline.core.yaml_file import read_yaml_mapping

MAX_CAMERAS = 16
_REMEDY = "See docs/station.md for the keys."
_CAMERA_NAME = re.compile(r"[\w-]{1,64}")  # it names a directory and a metric label
_BOOLEANS = {"yes": "true", "on": "true", "no": "false", "off": "false"}


class CameraConfig(Record, frozen=True):
    source: str
    frame_size: Optional[str] = None
    software_trigger: bool = False  # request one frame after each trigger, instead of reading continuously
    delay_ms: Optional[float] = None  # from a trigger to the first frame that may show the part
    allow_repeats: bool = False
    drift: bool = True
    # Passed to the Detector.
    roi: Optional[List[int]] = None
    require: Union[str, List[str], None] = None
    tile: Optional[bool] = None
    stretch: Optional[bool] = None
    order: Literal["bgr", "rgb"] = "bgr"

    def get_detector_options(self) -> dict[str, Any]:
        options = {name: getattr(self, name) for name in ("frame_size", "roi", "require", "tile", "stretch", "order")}
        return {name: value for name, value in options.items() if value is not None}


class MetricsConfig(Record, frozen=True):
    port: int = 9100
    address: str = "127.0.0.1"


class ModbusConfig(Record, frozen=True):
    port: int = 5020
    address: str = "127.0.0.1"
    allowed_clients: List[str] = msgspec.field(default_factory=list)  # addresses or networks; default: loopback
    hold_ms: float = 2000  # how long a response stays readable


class StationConfig(Record, frozen=True):
    bundle: str
    cameras: Dict[str, CameraConfig]
    strict: bool = True
    backend: Optional[str] = None
    precision: Optional[str] = None
    timeout_ms: Optional[float] = None
    metrics: Optional[MetricsConfig] = None
    modbus: Optional[ModbusConfig] = None
    output_directory: Optional[str] = None
    archive_mb: float = 1000  # for each camera
    passed_mb: float = 0  # for each camera
    log_mb: float = 50

    @property
    def timeout_s(self) -> float:
        """From a trigger, or from a part's first frame, to its verdict."""
        return (self.timeout_ms or (1000 if self.modbus else 10_000)) / 1000


def read_station_config(path: Path) -> StationConfig:
    """Read and validate the file. `bundle` and `output_directory` are made absolute, relative to its directory."""
    document = read_yaml_mapping(path, _REMEDY)
    try:
        _validate_keys(document, StationConfig)
        cameras = document.get("cameras")
        for name, camera in cameras.items() if isinstance(cameras, dict) else ():
            cameras[name] = {"source": camera} if isinstance(camera, str) else camera  # type: ignore[index]
            _validate_keys(camera, CameraConfig)
        _validate_keys(document.get("metrics"), MetricsConfig)
        _validate_keys(document.get("modbus"), ModbusConfig)
        config = msgspec.convert(document, StationConfig, strict=False)
        _validate_values(config)
    except msgspec.ValidationError as error:
        raise FlawlineError(str(error).replace("`$.", "`"), _REMEDY, path) from error
    except FlawlineError as error:
        raise FlawlineError(f"is invalid: {error.cause}", error.remedy, path) from error
    directory, output_directory = path.absolute().parent, config.output_directory
    return msgspec.structs.replace(
        config,
        bundle=str(directory / Path(config.bundle).expanduser()),
        output_directory=output_directory and str(directory / Path(output_directory).expanduser()),
    )


def _validate_keys(section: object, schema: type[Record]) -> None:
    """Name the nearest key for a misspelled one, and accept YAML's other spellings of booleans."""
    if not isinstance(section, dict):
        return
    field_types = {field.name: field.type for field in msgspec.structs.fields(schema)}
    for key, value in section.items():
        if key not in field_types:
            raise FlawlineError(f"there is no key {key!r}", suggest_choice(key, field_types))
        if field_types[key] in (bool, Optional[bool]) and isinstance(value, str):
            section[key] = _BOOLEANS.get(value.lower(), value.lower())


def _validate_values(config: StationConfig) -> None:
    validate_integer("the number of cameras", len(config.cameras), 1, MAX_CAMERAS)
    if config.timeout_ms is not None:
        validate_number("timeout_ms", config.timeout_ms, 1, 600_000)
    for name, minimum in [("archive_mb", 0), ("passed_mb", 0), ("log_mb", 0.001)]:
        validate_number(name, getattr(config, name), minimum, 1e9)
    if config.backend is not None:
        validate_choice("backend", config.backend, ("tensorrt", "openvino", "onnxruntime"))
    for name, camera in config.cameras.items():
        if not _CAMERA_NAME.fullmatch(name):
            raise FlawlineError(f"{name!r} is not a valid camera name", "Use letters, digits, - and _.")
        validate_number(f"cameras.{name}.delay_ms", camera.delay_ms or 0, 0, 600_000)
        if camera.frame_size is not None:
            parse_size_hw(f"cameras.{name}.frame_size", camera.frame_size)
    for name, listener in [("metrics", config.metrics), ("modbus", config.modbus)]:
        if listener:
            validate_integer(f"{name}.port", listener.port, 1, 65535)
            _parse_network(f"{name}.address", listener.address, allow_prefix=False)
    if modbus := config.modbus:
        validate_number("modbus.hold_ms", modbus.hold_ms, 1, 600_000)
        if not parse_allowed_clients(modbus):
            cause = f"Modbus has no authentication, and modbus.address is {modbus.address}"
            raise FlawlineError(cause, "List the PLC's address under modbus.allowed_clients.")


def parse_allowed_clients(config: ModbusConfig) -> list[ipaddress.IPv4Network | ipaddress.IPv6Network]:
    """Without a list, only a loopback listener has allowed clients."""
    default = ["127.0.0.0/8", "::1"] if ipaddress.ip_address(config.address).is_loopback else []
    return [_parse_network("modbus.allowed_clients", client) for client in config.allowed_clients or default]


def _parse_network(key: str, text: str, allow_prefix: bool = True) -> ipaddress.IPv4Network | ipaddress.IPv6Network:
    try:
        return ipaddress.ip_network(text if allow_prefix else ipaddress.ip_address(text))
    except ValueError:
        raise FlawlineError(f"{key} cannot be {text!r}", "Give an IP address, such as 192.168.0.10.") from None
