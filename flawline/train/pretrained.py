"""ImageNet weights for the backbone: whether a run uses them, and reading them from the hub or the user's directory."""

from __future__ import annotations

import logging
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from msgspec.structs import replace

from flawline.core.errors import FlawlineError
from flawline.core.lazy_imports import import_huggingface_hub
from flawline.model.imagenet_backbone import ImageNetBackbone
from flawline.model.network import BACKBONES
from flawline.train.config import TrainingConfig
from flawline.train.distributed import DistributedContext

logger = logging.getLogger(__name__)

_WEIGHTS_FILE = "model.safetensors"
_DEFAULT_BACKBONE = "mobilenetv4"
# The neck and head start at random, and a light pair converges sooner. These go only with the default backbone.
_DEFAULT_NETWORK = {"backbone": _DEFAULT_BACKBONE, "path": "fpn", "head": "coupled", "max_channels": 384}
_MAX_IMAGE_COUNT = 5000  # of a training split that gets _DEFAULT_BACKBONE
_BACKBONE_KEYS = frozenset({"backbone", "family", "width", "depth", "max_channels", "nested_blocks"})


class WeightsFile(NamedTuple):
    path: Path
    content: bytes


def select_backbone(
    config: TrainingConfig, image_count: int, context: DistributedContext
) -> tuple[TrainingConfig, WeightsFile | None]:
    """Return `config` with its backbone, and that backbone's ImageNet weights if the run starts from them.

    Weights that cannot be downloaded are an error if `config` names the backbone, and otherwise a warning.
    """
    if config.init:
        return config, None
    is_default = not config.model and _BACKBONE_KEYS.isdisjoint(config.network) and image_count <= _MAX_IMAGE_COUNT
    name = config.network.get("backbone", _DEFAULT_BACKBONE if is_default or config.imagenet_weights else "csp")
    backbone_class = BACKBONES[name]
    if not issubclass(backbone_class, ImageNetBackbone):
        if config.imagenet_weights:
            raise FlawlineError(f"backbone={name} has no ImageNet weights", "Omit backbone or imagenet_weights.")
        return config, None

    result: WeightsFile | FlawlineError | None = None
    if context.is_main_process:  # every rank must build the same network, whatever its own connection
        try:
            result = _read_weights(backbone_class, config.imagenet_weights)
        except FlawlineError as error:
            result = error
    result = context.broadcast_object(result)
    if isinstance(result, FlawlineError):
        if "backbone" in config.network or config.imagenet_weights:
            raise result
        logger.warning("%s This run trains YOLOv8n from scratch, which is less accurate with few images.", result)
        return config, None
    if "backbone" not in config.network:
        logger.info(
            "backbone=%s: ImageNet weights help with %d images; --model n trains from scratch", name, image_count
        )
    defaults = _DEFAULT_NETWORK if is_default else {"backbone": name}
    return replace(config, network={**defaults, **config.network}), result


def load_backbone_weights(backbone: ImageNetBackbone, weights_file: WeightsFile, lr_divisor: float) -> None:
    from safetensors import SafetensorError
    from safetensors.torch import load

    try:
        backbone.load_timm_weights(load(weights_file.content), lr_divisor)
    except (SafetensorError, KeyError, RuntimeError) as error:
        reason = " ".join(f"{type(error).__name__}: {error}".split())[:200]
        raise FlawlineError(
            f"does not hold the weights of {backbone.repository} ({reason})",
            f"Download that model's {_WEIGHTS_FILE} from the Hugging Face hub again.",
            weights_file.path,
        ) from error


def _read_weights(backbone_class: type[ImageNetBackbone], location: str | None) -> WeightsFile:
    """`location` is the file or its directory. Without it, the file comes from the hub's cache or the hub."""
    path = Path(location or _download_weights(backbone_class.repository, backbone_class.revision))
    path = path / _WEIGHTS_FILE if path.is_dir() else path
    try:
        return WeightsFile(path, path.read_bytes())
    except OSError as error:
        remedy = f"Set imagenet_weights to a directory with the {_WEIGHTS_FILE} of {backbone_class.repository}."
        raise FlawlineError(f"cannot be read ({error.strerror})", remedy, path) from error


def _download_weights(repository: str, revision: str) -> str:
    try:
        hub = import_huggingface_hub()
        with suppress(FileNotFoundError):  # a cached file needs no request
            return hub.hf_hub_download(repository, _WEIGHTS_FILE, revision=revision, local_files_only=True)
        logger.info("Downloading %s from the Hugging Face hub", repository)
        url = hub.hf_hub_url(repository, _WEIGHTS_FILE, revision=revision)
        # This request fails at once when offline. The download would retry for 25 seconds.
        hub.get_hf_file_metadata(url, timeout=hub.constants.HF_HUB_ETAG_TIMEOUT)
        return hub.hf_hub_download(repository, _WEIGHTS_FILE, revision=revision)
    except Exception as error:  # the hub client's transport errors have no common base class
        reason = str(error).partition(". ")[0].partition("\n")[0][:200] or type(error).__name__
        raise FlawlineError(
            f"The ImageNet weights {repository} cannot be downloaded ({reason})",
            f"Connect to the internet once, or set imagenet_weights to a directory with its {_WEIGHTS_FILE}.",
        ) from error
