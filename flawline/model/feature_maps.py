"""The neck's feature maps for one image, as a grid for each level."""

from __future__ import annotations

import math
from pathlib import Path

import cv2
import msgspec
import numpy as np
import torch

from flawline.core.files import write_atomic
from flawline.core.image_io import encode_image
from flawline.core.letterbox import letterbox
from flawline.core.schema import Record
from flawline.model.checkpoint import Checkpoint
from flawline.model.decoder import decode_head_output
from flawline.model.network import normalize_images

_GRID_SIDE = 8  # feature maps in each row and column
_CELL_SIZE = 128  # pixels along a map's longer side
_MIN_RELATIVE_CONTRAST = 0.05  # of the highest level's contrast


class FeatureLevel(Record, frozen=True):
    name: str
    image_path: Path = msgspec.field(name="picture")
    contrast: float  # a channel's standard deviation over the image, averaged over the channels
    top_score: float  # the maximum class score of this level's head
    is_inactive: bool = msgspec.field(name="dark")  # contrast is at most _MIN_RELATIVE_CONTRAST of the highest


@torch.inference_mode()
def draw_feature_maps(checkpoint: Checkpoint, frame: np.ndarray, output_directory: Path) -> list[FeatureLevel]:
    """Write `p3.png` and so on: each level's highest-variance channels, with one color scale for all levels."""
    network = checkpoint.network
    x = normalize_images(torch.from_numpy(letterbox(frame, checkpoint.spec)[0][None]))
    feature_maps = [level[0].numpy() for level in network.neck(network.backbone(x))]
    head_output = network(x)
    scores = decode_head_output(head_output)[1][0]
    contrasts = [level.std(axis=(1, 2)) for level in feature_maps]
    max_contrast = max(float(contrast.mean()) for contrast in contrasts)
    white_level = max(1e-3, *(float(np.quantile(level, 0.995)) for level in feature_maps))
    levels = []
    for level_index, level, contrast in zip(network.architecture.level_range, feature_maps, contrasts):
        path = output_directory / f"p{level_index}.png"
        write_atomic(path, encode_image(_draw_grid(level[np.argsort(-contrast)[: _GRID_SIDE**2]] / white_level)))
        top_score = float(scores[head_output.strides[:, 0] == 2**level_index].max())
        is_inactive = level[0].size > 1 and bool(contrast.mean() <= max(_MIN_RELATIVE_CONTRAST * max_contrast, 1e-4))
        levels.append(FeatureLevel(f"P{level_index}", path, float(contrast.mean()), top_score, is_inactive))
    return levels


def _draw_grid(feature_maps: np.ndarray) -> np.ndarray:
    """Draw (N, H, W) values from 0 to 1 as one BGR image, with a border around each feature map."""
    height, width = (max(1, side * _CELL_SIZE // max(feature_maps.shape[1:])) for side in feature_maps.shape[1:])
    cells = np.full((math.ceil(len(feature_maps) / _GRID_SIDE) * _GRID_SIDE, height + 2, width + 2, 3), 96, np.uint8)
    for cell, values in zip(cells, (feature_maps.clip(0, 1) * 255).astype(np.uint8)):
        enlarged = cv2.resize(values, (width, height), interpolation=cv2.INTER_NEAREST)
        cell[1:-1, 1:-1] = cv2.applyColorMap(enlarged, cv2.COLORMAP_INFERNO)
    return np.vstack([np.hstack(list(row)) for row in cells.reshape(-1, _GRID_SIDE, *cells.shape[1:])])
