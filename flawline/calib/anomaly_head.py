"""Adding the anomaly head to a bundle's graphs: fitting it, and setting its threshold for each precision."""

from __future__ import annotations

import logging
from functools import partial
from pathlib import Path
from typing import Mapping, NamedTuple, Sequence

import cv2
import numpy as np
import onnx
from msgspec.structs import replace
from threadpoolctl import threadpool_limits

from flawline.bundle.anomaly_schema import FALSE_ALARM_RATE, MIN_GOOD_PARTS, AnomalyCalibration, AnomalyHead, GoodInput
from flawline.bundle.names import (
    FP16_GRAPH,
    FP32_GRAPH,
    INPUT_TENSOR,
    INT8_CPU_GRAPH,
    INT8_FP16_GRAPH,
    INT8_GRAPH,
    get_head_name,
)
from flawline.bundle.writer import BundleWriter
from flawline.calib.anomaly_fit import Gains, count_outliers, find_peaks, fit_head
from flawline.calib.anomaly_images import AnomalyImages, select_evenly
from flawline.calib.execution import SubgraphSession, map_concurrently
from flawline.core.anomaly import BOX_MARGIN, AnomalyScorer, get_cell_slices, get_scored_cells
from flawline.core.boxes import box_area
from flawline.core.files import make_printable
from flawline.core.image_io import encode_image, read_image
from flawline.core.input_spec import InputSpec
from flawline.core.progress import track_progress
from flawline.core.tiling import Window, compute_tile_grid, crop_tile, render_tile
from flawline.data.dataset import Sample
from flawline.graph.anomaly_head import (
    FEATURES_TENSOR,
    STRIDE,
    FeatureLayer,
    HeadParameters,
    build_head,
    find_feature_layers,
    read_head_parameters,
)
from flawline.graph.batch_size import set_batch_size
from flawline.graph.onnx_utils import count_macs, get_ancestors, get_initializers

logger = logging.getLogger(__name__)

_MAC_FRACTION = 0.023  # of the network's, for the head
_MAX_FIT_PIXELS = 64 * 640 * 640
_MAX_FIT_TILES = 2  # of one frame
_MIN_FIT_IMAGES, _MIN_FIT_CELLS = 32, 1000
_MAX_GOOD_PARTS = 299
_STORED_INPUT_COUNT = 16
_THRESHOLD_MARGIN = 1.03  # for FP16's rounding, and for that of another device's kernels
_TAIL_FRACTION = 0.1  # of the good images, whose scores give the exponential tail


class FeatureExtractor:
    """Runs a graph of batch size 1 only as far as the head's features. Threads may share one."""

    def __init__(self, model: onnx.ModelProto, layers: Mapping[str, FeatureLayer]) -> None:
        head = build_head(model, layers, None).graph
        nodes = get_ancestors(onnx.GraphProto(node=[*model.graph.node, *head.node]), [FEATURES_TENSOR])
        initializers = get_initializers(model.graph) | get_initializers(head)
        self._session = SubgraphSession(nodes, initializers, [FEATURES_TENSOR], arena=True)

    def extract_features(self, image: np.ndarray) -> np.ndarray:
        """Return (rows, columns, channels) for one network input."""
        return self._session.run({INPUT_TENSOR: image[None]})[FEATURES_TENSOR][0].transpose(1, 2, 0)

    def compute_peaks(self, image: np.ndarray, cells: Window, parameters: HeadParameters) -> np.ndarray:
        """Return `find_peaks` of the maps within the xyxy range `cells`."""
        features = crop_tile(self.extract_features(image), cells)
        scores = parameters.compute_scores(features.reshape(-1, features.shape[2]))
        return find_peaks(scores.reshape(-1, *features.shape[:2]))


class FittedHead(NamedTuple):
    extractor: FeatureExtractor
    parameters: HeadParameters
    has_padding: bool  # in most of `samples`
    samples: list[Sample]  # those that were used


class _GoodTile(NamedTuple):
    peaks: np.ndarray
    path: Path
    window: Window
    cells: Window


def add_float_heads(bundle: BundleWriter, model: onnx.ModelProto, images: AnomalyImages | str) -> None:
    """Add the heads of the FP32 `model` and of its FP16 graph. `images` may be the reason for features only."""
    layers, parameters = find_feature_layers(model), None
    head = AnomalyHead(sum(layer.channel_count for layer in layers.values()))
    if isinstance(images, str):
        head = replace(head, note=images)
    elif (good_count := len(images.good_parts)) < MIN_GOOD_PARTS:
        note = (
            f"The anomaly head needs {MIN_GOOD_PARTS} good parts that did not train the model, and the data has "
            f"{good_count}. Add {MIN_GOOD_PARTS - good_count} to its `good` directory, and export again."
        )
        head = replace(head, note=note)
    else:
        with threadpool_limits(1):
            head, parameters = _fit_and_calibrate(bundle, model, images, head)
    bundle.update_manifest(anomaly=head)
    for name in (FP32_GRAPH, FP16_GRAPH):
        graph = onnx.load_from_string(bundle.read_file(name))
        bundle.add_file(get_head_name(name), build_head(graph, layers, parameters).SerializeToString())


def fit_to_samples(model: onnx.ModelProto, spec: InputSpec, samples: Sequence[Sample]) -> FittedHead | None:
    """Fit to the regions outside the boxes of some of `samples`. None if those regions are too small."""
    layers = find_feature_layers(model)
    extractor, input_pixels = FeatureExtractor(model, layers), spec.size_hw[0] * spec.size_hw[1]
    samples = _select_fit_samples(samples, max(_MAX_FIT_PIXELS // input_pixels, _MIN_FIT_IMAGES))
    extract_cells = partial(_extract_normal_cells, extractor, spec)
    results = list(map_concurrently(extract_cells, track_progress(samples, "Fitting the anomaly head")))
    if sum(len(features) for features, _ in results) < _MIN_FIT_CELLS:
        return None
    macs_per_cell = _MAC_FRACTION * sum(count_macs(model).values()) * STRIDE**2 / input_pixels
    fine_channel_count = next(iter(layers.values())).channel_count
    parameters = fit_head(np.concatenate([features for features, _ in results]), fine_channel_count, macs_per_cell)
    return FittedHead(extractor, parameters, 2 * sum(is_padded for _, is_padded in results) >= len(results), samples)


def _fit_and_calibrate(
    bundle: BundleWriter, model: onnx.ModelProto, images: AnomalyImages, head: AnomalyHead
) -> tuple[AnomalyHead, HeadParameters | None]:
    spec = bundle.manifest.input
    if (fitted := fit_to_samples(model, spec, images.fit)) is None:
        note = "The anomaly head needs good parts, or regions outside the boxes, in the train split. Add some."
        return replace(head, note=note), None
    extractor, parameters, has_padding, samples = fitted
    # Good images among them would otherwise count as independent in a false-reject rate.
    bundle.add_training_hashes(set().union(*(images.hashes[sample.path] for sample in samples)))

    parts = select_evenly(images.good_parts, _MAX_GOOD_PARTS)
    paths = track_progress([path for part in parts for path in part], "Setting the anomaly threshold")
    frames = list(map_concurrently(partial(_score_good_image, extractor, spec, parameters, has_padding), paths))
    gains = Gains.from_good_peaks(np.array([np.max([tile.peaks for tile in tiles], axis=0) for tiles in frames]))

    def get_score(tile: _GoodTile) -> float:
        return gains.get_score(tile.peaks)

    best_tiles = {tiles[0].path: max(tiles, key=get_score) for tiles in frames}
    part_tiles = [max((best_tiles[path] for path in part), key=get_score) for part in parts]
    part_tiles.sort(key=get_score, reverse=True)
    outliers = part_tiles[: count_outliers(list(map(get_score, part_tiles)))]
    if outliers:
        logger.warning(
            "These good parts are far more unusual than the others, so they do not set the anomaly threshold, and they "
            "fail. Check that they are good: %s.",
            ", ".join(make_printable(str(tile.path)) for tile in outliers),
        )
    highest = part_tiles[len(outliers) :][:_STORED_INPUT_COUNT]
    rank = max(1, int(FALSE_ALARM_RATE * (len(parts) + 1) + 1e-9) - len(outliers))
    threshold = _THRESHOLD_MARGIN * get_score(highest[rank - 1])
    for index, item in enumerate(highest):
        frame = read_image(item.path, spec.bit_depth)
        image = render_tile(frame, spec, compute_tile_grid(frame.shape[:2], spec), item.window)
        bundle.add_file(_get_input_name(index), encode_image(image))
    scores = np.sort([min(get_score(tile) / threshold, 1) for tile in best_tiles.values()])
    tail = scores[-int(_TAIL_FRACTION * len(scores)) - 1 :]
    scorer = AnomalyScorer(
        STRIDE,
        has_padding,
        cell_count=max(int(box_area(np.array([tile.cells for tile in tiles])).sum()) for tiles in frames),
        tail_scale=round(float(np.mean(tail[1:] - tail[0])), 4),
        border_gain=gains.border,
        normal_class_ids=tuple(bundle.manifest.thresholds.benign),
    )
    inputs = [GoodInput(make_printable(item.path.name), item.cells) for item in highest]
    calibration = AnomalyCalibration(len(samples), len(frames), len(parts), rank, inputs, outlier_count=len(outliers))
    return replace(head, scorer=scorer, calibration=calibration), parameters.scale(gains.branches / threshold)


def _select_fit_samples(samples: Sequence[Sample], count: int) -> list[Sample]:
    """Good parts come first, since labelled images can have unlabelled defects. A quarter stays for the latter."""
    good, defective = ([x for x in samples if bool(len(x.boxes)) == has_boxes] for has_boxes in (False, True))
    good = select_evenly(good, count - min(count // 4, len(defective)))
    return good + select_evenly(defective, count - len(good))


def _extract_normal_cells(extractor: FeatureExtractor, spec: InputSpec, sample: Sample) -> tuple[np.ndarray, bool]:
    """Return the (N, channels) features of the cells away from the boxes, and whether the input is padded."""
    frame = read_image(sample.path, spec.bit_depth)
    grid, boxes, selected = compute_tile_grid(frame.shape[:2], spec), sample.get_pixel_labels(frame.shape).boxes, []
    rng = np.random.default_rng(int(frame[::16, ::16].sum()))
    for window in (grid.windows[index] for index in rng.permutation(len(grid.windows))[:_MAX_FIT_TILES]):
        features = extractor.extract_features(render_tile(frame, spec, grid, window))
        is_normal = np.ones(features.shape[:2], bool)
        for box in grid.transform.to_network(boxes - window[:2] * 2):
            is_normal[get_cell_slices(box / STRIDE, BOX_MARGIN / STRIDE)] = False
        cells = get_scored_cells(grid, window, None, STRIDE, has_padding=True)
        selected.append(crop_tile(features, cells)[crop_tile(is_normal, cells)])
    return np.concatenate(selected), (grid.transform.height, grid.transform.width) != spec.size_hw


def _score_good_image(
    extractor: FeatureExtractor, spec: InputSpec, parameters: HeadParameters, has_padding: bool, path: Path
) -> list[_GoodTile]:
    frame, tiles = read_image(path, spec.bit_depth), []
    grid = compute_tile_grid(frame.shape[:2], spec)
    for window in grid.windows:
        image, cells = render_tile(frame, spec, grid, window), get_scored_cells(grid, window, None, STRIDE, has_padding)
        tiles.append(_GoodTile(extractor.compute_peaks(image, cells, parameters), path, window, cells))
    return tiles


def add_int8_heads(bundle: BundleWriter) -> None:
    """Call this after writing the INT8 graphs. Their rounding raises the scores of good parts, and so the threshold.

    It needs no data: the good parts that decide the threshold are stored in the bundle.
    """
    if (head := bundle.manifest.anomaly) is None:
        return
    models = {
        name: set_batch_size(onnx.load_from_string(bundle.read_file(name)), 1)
        for name in (FP32_GRAPH, INT8_GRAPH, INT8_FP16_GRAPH, INT8_CPU_GRAPH)
        if name in bundle.manifest.files
    }
    layers = find_feature_layers(models.pop(FP32_GRAPH))
    parameters = read_head_parameters(onnx.load_from_string(bundle.read_file(get_head_name(FP32_GRAPH))))
    if parameters and head.scorer and (calibration := head.calibration):
        extractors = [FeatureExtractor(models[name], layers) for name in (INT8_GRAPH, INT8_CPU_GRAPH)]
        factors = _compute_int8_factors(bundle, extractors, parameters, head.scorer, calibration)
        bundle.update_manifest(anomaly=replace(head, calibration=replace(calibration, int8_factors=factors)))
        parameters = parameters.scale(1 / np.array(factors))
    for name, model in models.items():
        bundle.add_file(get_head_name(name), build_head(model, layers, parameters).SerializeToString())


def _compute_int8_factors(
    bundle: BundleWriter,
    extractors: Sequence[FeatureExtractor],
    parameters: HeadParameters,
    scorer: AnomalyScorer,
    calibration: AnomalyCalibration,
) -> tuple[float, ...]:
    """Return each branch's factor, at which no graph has more false alarms on the stored inputs than FP32."""

    def score_input(index: int) -> list[np.ndarray]:
        content, cells = bundle.read_file(_get_input_name(index)), calibration.inputs[index].cells
        image = np.asarray(cv2.imdecode(np.frombuffer(content, np.uint8), cv2.IMREAD_COLOR))
        return [(x.compute_peaks(image, cells, parameters) * (1, scorer.border_gain)).max(axis=1) for x in extractors]

    with threadpool_limits(1):
        scores = np.array(list(map_concurrently(score_input, range(len(calibration.inputs)))))
    scores = scores.max(axis=1)  # (inputs, branches)
    passing_scores = scores[np.argsort(-scores.max(axis=1))[calibration.rank - 1 :]]
    return tuple((_THRESHOLD_MARGIN * passing_scores.max(axis=0)).clip(1).round(4).tolist())


def _get_input_name(index: int) -> str:
    return f"anomaly/{index:03}.png"
