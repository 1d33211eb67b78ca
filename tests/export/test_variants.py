"""Any combination of variants exports, quantizes, fine-tunes and builds."""

import numpy as np
import torch
from hypothesis import example, given, settings
from hypothesis import strategies as st

from flawline.bundle.graph_shape import is_fully_convolutional
from flawline.bundle.manifest import Manifest
from flawline.bundle.writer import BundleWriter
from flawline.calib.activation_scales import ActivationHistograms
from flawline.calib.layer_reconstruction import ReconstructionTarget, reconstruct_layers
from flawline.calib.qat.fake_quant import FakeQuantModel
from flawline.core.input_spec import InputSpec
from flawline.core.postprocess import Thresholds
from flawline.export.onnx_export import export_onnx
from flawline.graph.batch_size import set_batch_size
from flawline.graph.fp16 import convert_to_fp16
from flawline.graph.onnx_utils import count_macs, get_convolutions, get_initializers
from flawline.graph.qdq import build_int8_graphs
from flawline.graph.qdq_placement import plan_qdq_placement
from flawline.graph.quantization import CPU_SCHEME, TENSORRT_SCHEME, Int8Model
from flawline.model.architecture import Architecture
from flawline.model.checkpoint import Checkpoint
from flawline.model.layer_summary import list_layers
from flawline.model.network import Network, normalize_images
from flawline.runtime.backends.openvino import OpenVINOGraph
from flawline.runtime.tensorrt import compat
from flawline.runtime.tensorrt.builder import build_plan, create_build_task

SPEC = InputSpec((64, 96), 114, 8)
ARCHITECTURES = st.builds(
    Architecture,
    class_count=st.sampled_from([3, 1]),
    depth=st.sampled_from([0.2, 0.5]),
    width=st.sampled_from([0.0625, 0.1]),
    levels=st.tuples(st.integers(2, 5), st.integers(2, 5)).map(lambda pair: tuple(sorted(pair))),
    fusion=st.sampled_from(["concat", "add"]),
    path=st.sampled_from(["pan", "fpn"]),
    project=st.booleans(),
    upsample=st.sampled_from(["nearest", "bilinear"]),
    block=st.sampled_from(["c2f", "ghost", "depthwise"]),
    head=st.sampled_from(["decoupled", "stem", "coupled"]),
    reg_max=st.sampled_from([16, 1, 5]),
    activation=st.sampled_from(["silu", "relu"]),
)


def make_calibrated_network(architecture, images):
    """Untrained, but with BatchNorm's statistics fitted, so that every layer's output depends on the image."""
    torch.manual_seed(0)
    network = Network(architecture)
    for module in network.modules():
        if isinstance(module, torch.nn.BatchNorm2d):
            module.momentum = 1.0
            module.bias.data.fill_(1.0)
    for head in network.head.values():
        head.box[-1].bias.data[0] = -1.0  # so that signed and absolute distances differ
    network(normalize_images(torch.from_numpy(images)))
    return network.eval()


@settings(derandomize=True, max_examples=2, deadline=None, database=None)
@given(ARCHITECTURES)
@example(Architecture(2, 0.2, 0.0625, levels=(2, 4), fusion="add", upsample="bilinear", block="ghost", reg_max=1))
@example(Architecture(20, 0.2, 0.0625, project=True, block="depthwise", head="coupled", activation="relu"))
@example(Architecture(2, 0.2, 0.0625, levels=(2, 3), backbone="resnet18"))
@example(Architecture(2, 0.2, 0.0625, levels=(3, 4), backbone="mobilenetv4", path="fpn"))
@example(Architecture(2, 0.2, 0.0625, levels=(4, 5), reg_max=1, family="yolo26"))
def test_variant_exports_quantizes_and_builds(tmp_path_factory, architecture):
    images = np.random.default_rng(0).integers(0, 255, (8, *SPEC.size_hw, 3), np.uint8)
    network = make_calibrated_network(architecture, images)
    names = [str(index) for index in range(architecture.class_count)]
    model = export_onnx(Checkpoint(network, names, SPEC))
    weights = get_initializers(model.graph)
    for node in get_convolutions(model.graph):
        module = network.get_submodule(node.name)
        assert getattr(module, "conv", module).weight.shape == weights[node.input[1]].shape

    histograms, placement = ActivationHistograms(model), plan_qdq_placement(model.graph)
    samples = [histograms.add_image(image) for image in images]
    targets = [
        ReconstructionTarget(x, placement, histograms.compute_quantizers(x)) for x in (TENSORRT_SCHEME, CPU_SCHEME)
    ]
    int8_model = Int8Model(*reconstruct_layers(model, targets, samples))
    graphs = {"fp32.onnx": model, "fp16.onnx": convert_to_fp16(model), **build_int8_graphs(model, int8_model)}
    boxes, scores = (output[0] for output in network.predict_raw(images[:1]))
    fp32_outputs, int8_outputs = (
        OpenVINOGraph(graphs[name].SerializeToString()).infer(images[0]) for name in ("fp32.onnx", "int8-cpu.onnx")
    )
    np.testing.assert_allclose(fp32_outputs[0], boxes, atol=0.1)
    np.testing.assert_allclose(fp32_outputs[1], scores, rtol=1e-2)
    assert np.abs(int8_outputs[0] - boxes).mean() < 4 and np.abs(int8_outputs[1] / scores - 1).mean() < 0.3
    np.testing.assert_allclose(FakeQuantModel(model)(torch.from_numpy(images[:1]))[0][0].detach(), boxes, atol=0.1)

    batched_backend = OpenVINOGraph(set_batch_size(model, 2).SerializeToString())
    batched_backend.images[:] = images[1::-1]
    np.testing.assert_allclose(batched_backend.run()[0][1], boxes, atol=0.1)
    layers = list_layers(architecture, SPEC.size_hw)
    assert sum(count_macs(model).values()) == sum(layer.multiply_adds for layer in layers)

    thresholds = Thresholds([0.25] * len(names), 0.7, [])
    bundle = BundleWriter(tmp_path_factory.mktemp("variant"), Manifest.create_initial(names, SPEC, thresholds))
    for name, graph in graphs.items():
        bundle.add_file(name, graph.SerializeToString())
    assert is_fully_convolutional(bundle) != architecture.has_attention
    for precision in ("fp32", "fp16", "int8"):
        rtx = compat.load_tensorrt([compat.RTX])
        assert len(build_plan(rtx, create_build_task(rtx, bundle, precision, target="sm86"))) > 10_000
