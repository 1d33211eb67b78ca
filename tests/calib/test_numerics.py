"""Activation scales, weight rounding and FP16 fallback, each against the plain method that it must beat."""

import numpy as np
import onnx
import pytest
from threadpoolctl import threadpool_limits

from flawline.bundle.bundle import Bundle
from flawline.calib import execution
from flawline.calib.activation_scales import ActivationHistograms
from flawline.calib.gptq import fit_layer
from flawline.calib.mixed_precision import (
    MIN_INT8_MAC_FRACTION,
    LatencyCostModel,
    find_fp16_fallback_layers,
    select_fp16_layers,
)
from flawline.calib.quantizer import quantize_model
from flawline.core.image_io import list_images, read_image
from flawline.graph.onnx_utils import get_body_nodes, get_initializers
from flawline.graph.qdq import build_int8_graphs
from flawline.graph.qdq_placement import plan_qdq_placement
from flawline.graph.quantization import CPU_SCHEME, TENSORRT_SCHEME, ConvParameters
from flawline.runtime.backends.onnxruntime import OnnxRuntimeBackend


@pytest.fixture(scope="module")
def model(demo_bundle):
    return onnx.load(demo_bundle / "fp32.onnx")


@pytest.fixture(scope="module")
def images(demo):
    return [read_image(path, 8) for path in list_images(demo / "images/train")[:16]]


@pytest.fixture(scope="module")
def histograms(model, images):
    histograms = ActivationHistograms(model)
    for image in images:
        histograms.add_image(image)
    return histograms


@pytest.mark.parametrize("weight_max", [127, 64])
def test_fit_layer_stays_on_grid_and_beats_nearest_rounding(weight_max):
    rng = np.random.default_rng(0)
    inputs = rng.normal(2, 1, (4000, 6)) @ rng.normal(size=(6, 144)) + rng.normal(0, 0.1, (4000, 144))
    patches = inputs.reshape(-1, 3, 3, 16).astype(np.float32)
    reference = ConvParameters(rng.normal(size=(8, 16, 3, 3)).astype(np.float32), np.ones(8, np.float32))

    def run_convolution(layer):
        return np.einsum("nhwc,ochw->no", patches, layer.weight) + layer.bias

    fitted = fit_layer(
        reference.weight, patches, run_convolution(reference), np.full(4000, 1 / 4000, np.float32), weight_max
    )
    quantized_values = fitted.weight / fitted.scales
    assert np.array_equal(quantized_values, np.rint(quantized_values)) and np.abs(quantized_values).max() == weight_max
    fitted_error, nearest_error = (
        np.mean((run_convolution(layer) - run_convolution(reference)) ** 2)
        for layer in (fitted, reference.round_to_nearest(weight_max))
    )
    assert fitted_error < nearest_error / 5


def test_zero_points_reduce_activation_error(model, images, histograms):
    groups = plan_qdq_placement(model.graph).groups
    session = execution.SubgraphSession(get_body_nodes(model.graph), get_initializers(model.graph), groups)
    tensors = session.run({"images": np.stack(images)})
    symmetric, asymmetric = (
        np.array(
            [np.mean((quantizers[group].fake_quantize(tensors[x]) - tensors[x]) ** 2) for x, group in groups.items()]
        )
        for quantizers in map(histograms.compute_quantizers, (TENSORRT_SCHEME, CPU_SCHEME))
    )
    assert np.median(asymmetric / symmetric) < 0.4


def test_quantization_is_identical_on_any_core_count(demo, demo_bundle, model, monkeypatch):
    bundle, results = Bundle.open(demo_bundle), []
    for core_count in (1, 3):
        monkeypatch.setattr(execution, "get_core_count", lambda count=core_count: count)
        with OnnxRuntimeBackend(bundle, "fp32") as fp32, threadpool_limits(core_count):
            paths = list_images(demo / "images/train")[:4]
            int8_model = quantize_model(model, fp32, bundle.manifest.input, paths, budget=0)
        results.append([graph.SerializeToString() for graph in build_int8_graphs(model, int8_model).values()])
    assert len(int8_model.tensorrt.placement.layers) < len(int8_model.cpu.placement.layers)
    assert results[0] == results[1]


def test_fallback_selects_layer_with_clipped_input(model, images, histograms):
    placement, quantizers = plan_qdq_placement(model.graph), histograms.compute_quantizers(TENSORRT_SCHEME)
    assert find_fp16_fallback_layers(model, quantizers, images, budget=0.03) == []
    clipped_layer = "backbone.p2.down"
    group = next(placement.groups[name] for node_name, name in placement.edges if node_name == clipped_layer)
    quantizers[group] = quantizers[group]._replace(scale=quantizers[group].scale / 30)
    assert find_fp16_fallback_layers(model, quantizers, images, budget=0.03) == [clipped_layer]


def test_fallback_stops_at_min_int8_mac_fraction(model):
    costs = LatencyCostModel(model)
    selected = select_fp16_layers({(name,): 1.0 for name in plan_qdq_placement(model.graph).layers}, 0.0, costs)
    assert len(selected) > 2 and costs.get_int8_mac_fraction(selected) >= MIN_INT8_MAC_FRACTION


def test_extending_fp16_subgraph_costs_less_than_starting_one(model):
    costs, first = LatencyCostModel(model), "backbone.p3.block.chain.0.first"
    second = ("backbone.p3.block.chain.0.second",)
    assert costs.get_added_latency({first}, second) < costs.get_added_latency(set(), second)
