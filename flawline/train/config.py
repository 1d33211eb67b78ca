"""The settings of a training run, from keywords, `key=value` pairs or a YAML file."""

from __future__ import annotations

import os
import re
from pathlib import Path
from typing import Annotated, Any, Literal, Mapping, Sequence, get_args, get_origin

import msgspec
import yaml
from msgspec import Meta

from flawline.core.arguments import suggest_choice, validate_choice
from flawline.core.errors import FlawlineError
from flawline.core.input_spec import MAX_SIDE, SIZE_STEP, parse_size
from flawline.core.schema import Record
from flawline.core.yaml_file import read_yaml_mapping
from flawline.model.architecture import MODEL_NAMES, Architecture, get_model_fields

PositiveInt = Annotated[int, Meta(ge=1, le=1_000_000)]
NonNegativeInt = Annotated[int, Meta(ge=0, lt=2**32)]
Weight = Annotated[float, Meta(ge=0, le=100)]
Fraction = Annotated[float, Meta(ge=0, le=1)]
Jitter = Annotated[float, Meta(ge=0, le=0.9)]
FlipMode = Literal["none", "horizontal", "both", "all"]  # "all" adds 90-degree rotations

NETWORK_KEYS = tuple(name for name in Architecture.__struct_fields__ if name not in ("class_count", "linear_sppf"))

DEFAULT_CLASS_WEIGHT = 0.5


class TrainingConfig(Record, frozen=True, kw_only=True):
    """The user's settings. `flawline.train.auto_config` derives those that are None from the data."""

    model: str | None = None  # one of MODEL_NAMES
    network: dict[str, Any] = msgspec.field(default_factory=dict)  # Architecture fields; they override `model`
    init: str | None = None  # the path of the initial checkpoint
    good: str | None = None  # a directory of defect-free images, used as negatives
    good_fraction: Fraction | None = None  # of the dataset's `good/` images, used as negatives
    imagenet_weights: str | None = None  # a directory with the backbone's weights, instead of the hub
    nms_iou: Annotated[float, Meta(gt=0, le=1)] | None = None  # for validation, and the default of `export`
    unlabelled: Literal["good"] | None = None  # treat images without a label file as defect-free
    allow_absent_classes: bool = False  # train although a known class has no training box
    imgsz: tuple[int, int] | None = None  # height, width
    tile: bool | None = None  # keep the native resolution, with `imgsz` as the tile size

    epochs: PositiveInt | None = None
    minutes: Annotated[float, Meta(gt=0, le=1e6)] | None = None
    patience: NonNegativeInt | None = None  # epochs without improvement before early stopping; 0 disables it
    val_every: PositiveInt | None = None  # epochs
    seed: NonNegativeInt = 0

    batch: Annotated[int, Meta(ge=1, le=4096)] | None = None  # per process
    lr: Annotated[float, Meta(gt=0, le=1)] | None = None
    imagenet_lr_divisor: Annotated[float, Meta(ge=1, le=100)] | None = None  # for the layers with ImageNet weights
    freeze: Annotated[int, Meta(ge=0, le=5)] | None = None  # the backbone keeps its weights up to this level
    weight_decay: Weight = 0.05
    box_weight: Weight = 7.5
    class_weight: Weight | None = None
    dfl_weight: Weight = 1.5
    alpha: Weight = 0.5  # the assigner ranks anchors by score ** alpha * IoU ** beta
    beta: Weight = 6.0

    crop: Annotated[int, Meta(ge=0, le=MAX_SIDE, multiple_of=SIZE_STEP)] | None = None  # side; 0 disables cropping
    finish: Fraction = 0.1  # the length of the final phase, which has no crops or mosaics
    mosaic: Fraction | None = None  # the probability of a 2x2 mosaic
    mosaic_after: NonNegativeInt | None = None  # passes over the images without mosaics
    zoom: Jitter | None = None
    shift: Fraction = 0.1
    flip: FlipMode | None = None
    flip_until: Fraction | None = None  # the progress at which flips end; None keeps them to the end
    light: Jitter | None = None  # brightness and contrast; hue is never changed
    balance: bool = True  # oversample images with rare classes
    # These three and `good_fraction` stay None, which means off, in a run that version 0.1.0 started.
    darken: Fraction | None = None  # the probability of a further loss of brightness
    mining: bool | None = None  # oversample the false detections on defect-free images
    paste: Fraction | None = None  # the probability of trying to paste a defect onto a defect-free image

    device: Literal["auto", "cpu", "cuda"] = "auto"
    amp: bool = True  # mixed precision where the hardware supports it
    cuda_graph: bool = True  # replay each step as one CUDA graph
    cache_gb: Annotated[float, Meta(ge=0, le=1e6)] = 4.0  # for decoded images

    @classmethod
    def from_settings(cls, settings: Mapping[str, Any]) -> TrainingConfig:
        """`settings` is a result of `validate_settings`."""
        network = {key: value for key, value in settings.items() if key in NETWORK_KEYS}
        return cls(network=network, **{key: value for key, value in settings.items() if key not in network})

    def to_settings(self) -> dict[str, Any]:
        """Return each setting that is not None, with the keys of `network` at the top level."""
        values = {**msgspec.structs.asdict(self), **self.network}
        return {key: values[key] for key in _SETTING_TYPES if values.get(key) is not None}

    def to_yaml(self) -> str:
        """Return the content of a file from which `validate_settings` reads these settings."""
        settings = self.to_settings()
        if self.imgsz:
            settings["imgsz"] = "{1}x{0}".format(*self.imgsz)
        if "levels" in settings:
            settings["levels"] = "{}-{}".format(*settings["levels"])
        return yaml.safe_dump(settings, sort_keys=False, allow_unicode=True)


class ResolvedConfig(TrainingConfig, frozen=True, kw_only=True):
    """A TrainingConfig after auto-configuration. `network` holds every key of NETWORK_KEYS."""

    imgsz: tuple[int, int]
    tile: bool
    batch: int
    lr: float
    crop: int
    mosaic: float
    zoom: float
    flip: FlipMode
    light: float

    @classmethod
    def from_config(cls, config: TrainingConfig) -> ResolvedConfig:
        """Raises msgspec.ValidationError if a required setting is None."""
        return msgspec.convert(config, cls, from_attributes=True)


_SETTING_TYPES: Mapping[str, Any] = {
    field.name: field.type
    for field in (*msgspec.structs.fields(TrainingConfig), *msgspec.structs.fields(Architecture))
    if field.name in NETWORK_KEYS or (field.name in TrainingConfig.__struct_fields__ and field.name != "network")
}
_PATH_KEYS = ("init", "good", "imagenet_weights")
_BOOLEAN_ALIASES = {"on": "true", "yes": "true", "off": "false", "no": "false"}


def parse_setting_pairs(pairs: Sequence[str]) -> dict[str, str]:
    """Split strings such as "epochs=20" into known keys and unparsed values."""
    settings = {}
    for pair in pairs:
        key, separator, text = pair.partition("=")
        if not separator:
            raise FlawlineError(f"{pair!r} is not a setting", "Write key=value, such as fusion=add.")
        settings[_normalize_key(key)] = text
    return settings


def validate_settings(values: Mapping[str, object], config_path: Path | None = None) -> dict[str, Any]:
    """Return the typed values of exactly the settings that `values` or the file give. `values` takes precedence."""
    values = {_normalize_key(key): value for key, value in values.items()}
    settings = {key: _parse_value(key, value) for key, value in values.items() if value is not None}
    if config_path is None:
        return settings
    excluded_keys = {*settings, *_get_superseded_keys(settings)}
    document = read_yaml_mapping(config_path, "Write one `key: value` line for each setting.")
    try:
        file_values = {key: value for key, value in document.items() if _normalize_key(key) not in excluded_keys}
        return {**validate_settings(file_values), **settings}
    except FlawlineError as error:
        raise FlawlineError(error.cause, error.remedy, config_path) from error


def _get_superseded_keys(settings: Mapping[str, Any]) -> list[str]:
    """Return the keys of a config file that would otherwise take precedence over `settings`."""
    keys = list(get_model_fields(settings["model"])) if "model" in settings else []
    return [*keys, "epochs", "minutes"] if "epochs" in settings or "minutes" in settings else keys


def _normalize_key(key: str) -> str:
    key = key.strip().lower().replace("-", "_")
    if key not in _SETTING_TYPES:
        raise FlawlineError(f"There is no setting {key!r}", suggest_choice(key, _SETTING_TYPES))
    return key


def _parse_value(key: str, value: object) -> Any:
    """Python values are parsed from their text, so that keywords are validated exactly as the command line is."""
    is_sequence = isinstance(value, (tuple, list))
    if key in _PATH_KEYS and isinstance(value, (str, os.PathLike)):  # absolute, so a run resumes from anywhere
        return str(Path(value).expanduser().absolute()) if value else None
    text = ("x" if key == "imgsz" else ",").join(map(str, value)) if is_sequence else str(value).strip()  # type: ignore[call-overload]
    if key == "imgsz":
        return parse_size(text)
    if key == "model":
        return validate_choice("The setting model", text.lower(), MODEL_NAMES)
    try:
        if key == "levels":
            parsed_value: Any = _parse_levels(text)
        elif is_sequence or key in _PATH_KEYS:
            raise ValueError("expected a single value")
        else:
            parsed_value = _parse_scalar(text.lower(), _SETTING_TYPES[key])
        if key in NETWORK_KEYS:
            Architecture(1, **{key: parsed_value})
    except ValueError as error:
        annotation = _SETTING_TYPES[key]
        literals = [member for member in (annotation, *get_args(annotation)) if get_origin(member) is Literal]
        reason = str(error).replace(" | null", "")
        remedy = suggest_choice(text, get_args(literals[0])) if literals else f"{reason[:1].upper()}{reason[1:]}."
        raise FlawlineError(f"The setting {key} cannot be {text!r}", remedy) from error
    return parsed_value


def _parse_scalar(text: str, annotation: Any) -> Any:
    text = re.sub(r"^\.", "0.", text)
    is_boolean = bool in (annotation, *get_args(annotation))
    return msgspec.convert(_BOOLEAN_ALIASES.get(text, text) if is_boolean else text, annotation, strict=False)


def _parse_levels(text: str) -> tuple[int, int]:
    """Parse 3-5, P3-P5, 3,4,5 or 4."""
    levels = [int(digits) for digits in re.findall(r"\d+", text)]
    if not levels or (len(levels) > 2 and levels != list(range(levels[0], levels[0] + len(levels)))):
        raise ValueError("write a range without gaps, such as 2-5")
    return levels[0], levels[-1]
