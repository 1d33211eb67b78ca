"""Auto-configuration: settings derived from dataset statistics, each logged with its reason."""

from __future__ import annotations

import logging
import math
from typing import Any

import msgspec
import numpy as np

from flawline.core.errors import FlawlineError
from flawline.core.input_spec import SIZE_STEP
from flawline.core.postprocess import DEFAULT_IOU
from flawline.model.architecture import Architecture, get_model_fields
from flawline.train.assigner import compute_max_box_side
from flawline.train.config import DEFAULT_CLASS_WEIGHT, NETWORK_KEYS, ResolvedConfig, TrainingConfig
from flawline.train.dataset_statistics import DatasetStatistics

logger = logging.getLogger(__name__)

_DEFAULT_SIDE, _MAX_DEFAULT_SIDE = 640, 1280
SMALL_DEFECT_SIZE = 12  # pixels; below it, images are downscaled less and the stride-4 level is added
_MIN_DOWNSCALED_DEFECT_SIZE = 20  # pixels, after downscaling by more than 2x
_MIN_CROP_SIDE = 128
_MAX_CROP_SIDE_WITHOUT_P5 = 256
_MIN_GOOD_IMAGE_COUNT = 50  # for mining and pasting, which would overfit fewer
_MIN_NMS_IOU = 0.5
_NMS_IOU_MARGIN = 0.1  # above the overlap of labels, for the localization error of detections
_BATCH_PIXELS = 16 * 224**2


def resolve_config(
    config: TrainingConfig,
    statistics: DatasetStatistics,
    initial_architecture: Architecture | None,
    on_gpu: bool = False,
    has_imagenet_weights: bool = False,
    initial_nms_iou: float = 0.0,
) -> ResolvedConfig:
    """Derive the settings that `config` leaves None. The `initial_` values are the `init` checkpoint's."""

    def set_default(key: str, value: Any, reason: str) -> Any:
        """Set `key` unless it has a value, and return its value."""
        nonlocal config
        if getattr(config, key) is None:
            config = msgspec.structs.replace(config, **{key: value})
            logger.info("%s=%s: %s", key, f"{value[1]}x{value[0]}" if key == "imgsz" else value, reason)
        return getattr(config, key)

    statistics = statistics.with_tiling(set_default("tile", *_select_tiling(statistics, config.imgsz)))
    input_hw = set_default("imgsz", *_select_input_size(statistics))
    crop = set_default("crop", *_select_crop_size(statistics, input_hw))
    if crop and statistics.is_binary:
        set_default("zoom", 0.0, "resampling would blur the binary edges that distinguish small defects")
    if crop:
        set_default("zoom", 0.15, "small defects are localized best near their native scale")
    set_default("zoom", 0.25, "large defects vary in size")
    if crop and not statistics.has_oriented_class():
        set_default("flip", "all", "no class has a dominant orientation; set flip=none if a class depends on one")
    set_default("flip", "both", "mirroring preserves the class; set flip=none if a class depends on orientation")
    if crop:
        set_default("flip_until", 0.8, "flips hide a constant offset of the labels, which matters for small boxes")
    if crop or statistics.tiled:
        set_default("mosaic", 0.0, "crops already vary the surroundings of a defect")
    elif config.mosaic is None:
        set_default("mosaic", 0.5, "a long run overfits whole images")
        set_default("mosaic_after", 10, "mosaics slow the first epochs")
    if statistics.is_binary:
        set_default("light", 0.0, "the images are binary")
    if set_default("light", 0.25, "brightness and contrast vary; hue does not, since classes may differ only in color"):
        set_default("darken", 0.3, "a line's lighting dims with age and dirt")
    set_default("darken", 0.0, "light is 0")
    has_good_images = statistics.good_image_count >= _MIN_GOOD_IMAGE_COUNT
    reason = f"{statistics.good_image_count} training images are defect-free"
    set_default("mining", has_good_images, reason)
    set_default("paste", 0.3 if has_good_images else 0.0, reason)
    if crop and has_good_images:
        set_default("class_weight", 1.5, "normal features of good parts resemble small defects")
    set_default("class_weight", DEFAULT_CLASS_WEIGHT, "the usual weight beside the box terms")
    if config.nms_iou is None:
        set_default("nms_iou", *_select_nms_iou(statistics, initial_nms_iou))

    input_pixels = math.prod(input_hw)
    sample_pixels = crop**2 or input_pixels
    is_mobilenet = config.network.get("backbone") == "mobilenetv4" and not initial_architecture
    max_batch_size = int(np.clip(_BATCH_PIXELS * (8 if on_gpu else 1) // sample_pixels, 4, 24 if crop else 16))
    if is_mobilenet and not on_gpu:  # its optimizer step is cheap
        max_batch_size = max(4, max_batch_size // 2)
    samples_per_epoch = max(2, statistics.image_count * input_pixels // sample_pixels)
    batch_size = set_default("batch", min(max_batch_size, samples_per_epoch), "small batches give more steps")
    if batch_size == 1 and min(sample_pixels, input_pixels) <= SIZE_STEP**2:
        raise FlawlineError("BatchNorm has no variance with batch=1 and a 32 px input", "Raise batch, imgsz or crop.")
    if is_mobilenet and has_imagenet_weights:
        set_default("imagenet_lr_divisor", 6.0 if crop else 3.0, "pretrained layers need a lower learning rate")
    if initial_architecture:
        set_default("lr", 0.001, "fine-tuning a checkpoint")
    set_default("lr", 0.004, "the neck and head start at random")
    if config.minutes is None:
        epochs = int(np.clip(100_000 // statistics.image_count, 30, 300))
        if crop:
            set_default("epochs", epochs // 4, f"there are {statistics.image_count} images, and crops repeat defects")
        set_default("epochs", epochs, f"there are {statistics.image_count} images")
    if config.epochs:
        set_default("patience", max(50, config.epochs // 2), "mAP often plateaus until the learning rate has decayed")
    resolved = ResolvedConfig.from_config(config)
    return msgspec.structs.replace(resolved, network=_resolve_network(resolved, statistics, initial_architecture))


def compute_reg_max(side: float, stride: int) -> int:
    """Return the smallest `reg_max` with which a level of this `stride` can regress a box of this `side`."""
    return min(256, math.ceil((side / stride + 3) / 2))


def round_up_to_stride(side: float) -> int:
    return math.ceil(side / SIZE_STEP - 1e-6) * SIZE_STEP


def _select_tiling(statistics: DatasetStatistics, input_hw: tuple[int, int] | None) -> tuple[bool, str]:
    """An explicit `input_hw` becomes a tile size only if it would downscale the images by more than 2x."""
    max_hw = input_hw or (_MAX_DEFAULT_SIDE, _MAX_DEFAULT_SIDE)
    scale, defect_size = min(np.divide(max_hw, statistics.size_hw)), statistics.get_small_defect_size(max_hw)
    if (scale < 0.5 and defect_size < _MIN_DOWNSCALED_DEFECT_SIZE) or (
        scale < 1 and defect_size < SMALL_DEFECT_SIZE and not input_hw
    ):
        return True, f"downscaling to {max(max_hw)} px would reduce the smaller defects to {defect_size:.0f} px"
    return False, "defects remain large enough in whole images"


def _select_input_size(statistics: DatasetStatistics) -> tuple[tuple[int, int], str]:
    height, width = statistics.size_hw
    description = f"the images, typically {width:.0f}x{height:.0f},"
    if statistics.tiled:
        tile_hw = min(round_up_to_stride(height), _DEFAULT_SIDE), min(round_up_to_stride(width), _DEFAULT_SIDE)
        return tile_hw, f"{description} are tiled at native resolution"
    native_side = max(height, width)
    side, reason = native_side, "keep their native size"
    if native_side > _DEFAULT_SIDE:
        required_side = native_side * SMALL_DEFECT_SIZE / max(statistics.get_small_defect_size((height, width)), 1e-3)
        side = min(round_up_to_stride(np.clip(required_side, _DEFAULT_SIDE, _MAX_DEFAULT_SIDE)), native_side)
        defect_size = statistics.get_small_defect_size((side, side))
        reason = f"are scaled by {side / native_side:.2f}, which makes the smaller defects {defect_size:.0f} px"
    size_hw = round_up_to_stride(height * side / native_side), round_up_to_stride(width * side / native_side)
    return size_hw, f"{description} {reason}"


def _select_crop_size(statistics: DatasetStatistics, input_hw: tuple[int, int]) -> tuple[int, str]:
    defect_side = np.quantile(statistics.get_box_sizes(input_hw).max(axis=1), 0.95)
    context_side = max(_MIN_CROP_SIDE, round_up_to_stride(2 * defect_side))
    if context_side > min(input_hw) or context_side**2 > math.prod(input_hw) / 2:
        return 0, f"defects of up to {defect_side:.0f} px need whole images"
    side = max(_MIN_CROP_SIDE, round_up_to_stride(1.5 * defect_side))
    return side, f"95% of the defects are under {defect_side:.0f} px, so most of the run trains on crops around them"


def _select_nms_iou(statistics: DatasetStatistics, initial_nms_iou: float) -> tuple[float, str]:
    """A lower threshold suppresses more duplicates, but it must not suppress one of two labelled defects."""
    overlap = statistics.compute_label_overlap(0.995)
    iou = round(min(max(overlap + _NMS_IOU_MARGIN, _MIN_NMS_IOU), DEFAULT_IOU), 2)
    if iou < initial_nms_iou:
        return initial_nms_iou, "the initial checkpoint's, whose data may have overlapping defects"
    return iou, f"in each class, 99.5% of the labels overlap another by an IoU of at most {overlap:.2f}"


def _resolve_network(
    config: ResolvedConfig, statistics: DatasetStatistics, initial_architecture: Architecture | None
) -> dict[str, Any]:
    fields = {key: getattr(initial_architecture or Architecture(1), key) for key in NETWORK_KEYS}
    if config.model:
        fields.update(get_model_fields(config.model, config.network.get("family", fields["family"])))
    fields.update(config.network)

    small_size = statistics.get_small_defect_size(config.imgsz)
    max_side = min(statistics.get_max_defect_side(config.imgsz) * (1 + config.zoom), max(config.imgsz))
    if not initial_architecture and "levels" not in config.network:
        finest, coarsest = fields["levels"]
        reasons = []
        if small_size < SMALL_DEFECT_SIZE:
            finest = 2
            reasons.append(f"a quarter of the defects are at most {small_size:.0f} px, which needs stride 4")
        is_p5_optional = 0 < config.crop <= _MAX_CROP_SIDE_WITHOUT_P5 and not Architecture(1, **fields).has_attention
        if is_p5_optional and max_side <= compute_max_box_side(fields["reg_max"], 8):
            coarsest = 4
            reasons.append(f"the longest defect is {max_side:.0f} px, which does not need stride 32")
        if reasons:
            fields["levels"] = finest, coarsest
            logger.info("levels=%d-%d: %s", finest, coarsest, "; ".join(reasons))

    stride = 2 ** fields["levels"][1]
    regression_range = compute_max_box_side(fields["reg_max"], stride)
    if max_side > regression_range:
        reg_max = compute_reg_max(max_side, stride)
        reason = (
            f"augmented defects reach {max_side:.0f} px, and {fields['reg_max']} bins at stride {stride} span "
            f"{regression_range:.0f} px"
        )
        if "reg_max" in config.network:
            logger.warning("Long boxes will be truncated: %s. Set reg_max=%d.", reason, reg_max)
        else:
            fields["reg_max"] = reg_max
            logger.info("reg_max=%d: %s", reg_max, reason)
    return fields
