"""What every JetPack requires of the exported graphs."""

import numpy as np
import onnx
import pytest
from onnx import TensorProto

from flawline.bundle.names import DECODE_PREFIX
from flawline.graph.onnx_utils import (
    get_attributes,
    get_body_nodes,
    get_convolutions,
    get_initializers,
    get_output_convolutions,
)
from flawline.graph.qdq_placement import plan_qdq_placement

GRAPHS = ["fp32", "fp16", "int8", "int8-fp16", "int8-cpu"]


def load_typed_model(bundle, name):
    model = onnx.shape_inference.infer_shapes(onnx.load(bundle / f"{name}.onnx"), strict_mode=True, check_type=True)
    values = [*model.graph.input, *model.graph.value_info, *model.graph.output]
    return model, {value.name: value.type.tensor_type for value in values}


@pytest.mark.parametrize("name", GRAPHS)
def test_inputs_outputs_and_versions(demo_bundle, name):
    model, tensors = load_typed_model(demo_bundle, name)
    assert (model.opset_import[0].version, model.ir_version) == ((19, 9) if name == "int8-fp16" else (17, 8))
    io_types = {
        value.name: (tensors[value.name].elem_type, [dim.dim_value for dim in tensors[value.name].shape.dim])
        for value in [*model.graph.input, *model.graph.output]
    }
    assert io_types == {
        "images": (TensorProto.UINT8, [1, 96, 96, 3]),
        "boxes": (TensorProto.FLOAT, [1, 180, 4]),
        "scores": (TensorProto.FLOAT, [1, 180, 4]),
    }
    operators = {node.op_type for node in model.graph.node}
    assert operators.isdisjoint({"BatchNormalization", "Split", "Slice", "NonMaxSuppression", "TopK", "If", "Shape"})
    assert name == "int8-cpu" or model.graph.node[0].op_type == "Cast"


@pytest.mark.parametrize("name", GRAPHS)
def test_decoding_is_named_and_in_fp32(demo_bundle, name):
    model, tensors = load_typed_model(demo_bundle, name)
    body_names = {node.name for node in get_body_nodes(model.graph)}
    decoding = [node for node in model.graph.node if node.name not in body_names]
    assert decoding and all(node.name.startswith(DECODE_PREFIX) for node in decoding)
    assert {tensors[node.output[0]].elem_type for node in decoding} == {TensorProto.FLOAT}
    expected = TensorProto.FLOAT16 if "fp16" in name else TensorProto.FLOAT
    assert {tensors[node.output[0]].elem_type for node in get_convolutions(model.graph)} == {expected}


def test_qdq_meets_tensorrt_requirements(demo_bundle):
    graph = onnx.load(demo_bundle / "int8.onnx").graph
    initializers, producers = get_initializers(graph), {node.output[0]: node for node in graph.node}
    pairs = [node for node in graph.node if node.op_type == "DequantizeLinear"]
    assert len(pairs) > 50
    for node in pairs:
        quantize, (scale, zero_point) = producers[node.input[0]], (initializers[name] for name in node.input[1:])
        assert quantize.op_type == "QuantizeLinear" and quantize.input[1:] == node.input[1:]
        assert (
            (scale > 0).all()
            and zero_point.dtype == np.int8
            and zero_point.shape == scale.shape
            and not zero_point.any()
        )
        if quantize.input[0] in initializers:
            assert get_attributes(node) == {"axis": 0} and initializers[quantize.input[0]].dtype == np.float32
        else:
            assert scale.ndim == 0 and producers[quantize.input[0]].op_type not in ("Conv", "Sigmoid")

    def get_scale(name):
        return float(initializers[producers[name].input[1]]) if producers[name].op_type == "DequantizeLinear" else None

    for node in graph.node:
        if node.op_type in ("Concat", "MaxPool", "Resize") and f"{node.output[0]}/scale" in initializers:
            sources = [name for name in node.input if name in producers]
            assert set(map(get_scale, sources)) == {float(initializers[f"{node.output[0]}/scale"])}
        if node.op_type == "Add" and not node.name.startswith(DECODE_PREFIX):
            assert get_scale(node.input[1]) is None
    assert all(initializers[node.input[2]].dtype == np.float32 for node in get_convolutions(graph))
    assert all(
        node.input[1] in initializers and not get_scale(node.input[0]) for node in get_output_convolutions(graph)
    )


def test_no_qdq_pair_is_redundant(demo_bundle):
    """Each tensor is quantized once, and only for a layer that runs in INT8."""
    graph = onnx.load(demo_bundle / "int8.onnx").graph
    initializers, producers = get_initializers(graph), {node.output[0]: node for node in graph.node}
    quantized_names = [
        node.input[0] for node in graph.node if node.op_type == "QuantizeLinear" and node.input[0] not in initializers
    ]
    assert len(quantized_names) == len(set(quantized_names)) > 20
    assert all(producers[name].op_type != "DequantizeLinear" for name in quantized_names)

    def has_int8_consumer(name):
        consumers = [node for node in graph.node if f"{name}/dq" in node.input]
        return any(
            node.input[1].endswith("/dq") if node.op_type == "Conv" else has_int8_consumer(node.output[0])
            for node in consumers
            if node.op_type != "Add"
        )

    assert [name for name in quantized_names if not has_int8_consumer(name)] == []


def test_tensorrt_graphs_share_scales_and_use_eight_bits(demo_bundle):
    fp32, fp16 = (get_initializers(onnx.load(demo_bundle / f"{name}.onnx").graph) for name in ("int8", "int8-fp16"))
    scale_names = [name for name in fp32 if name.endswith("/scale")]
    assert len(scale_names) > 50
    for name in scale_names:
        assert np.array_equal(fp32[name], fp16[f"{name}/fp16"])
        if name.endswith(".weight/scale"):
            assert 64 < np.abs(fp32[name.removesuffix("/scale")] / fp32[name].reshape(-1, 1, 1, 1)).max() <= 127


def test_cpu_graph_weight_pairs_fit_in_int16(demo_bundle):
    initializers = get_initializers(onnx.load(demo_bundle / "int8-cpu.onnx").graph).values()
    weights = [value.astype(int) for value in initializers if value.dtype == np.int8 and value.ndim == 4]
    assert len(weights) > 20 and 2 * 255 * max(np.abs(weight).max() for weight in weights) < 2**15


def test_float_layer_reads_unquantized_concat(demo_bundle):
    graph = onnx.load(demo_bundle / "fp32.onnx").graph
    merge = next(node for node in graph.node if node.name == "backbone.p2.block.merge")
    concat = next(node for node in graph.node if node.output[0] == merge.input[0])
    all_int8, with_float = ({name for name, _ in plan_qdq_placement(graph, x).edges} for x in ([], [merge.name]))
    assert {merge.name, concat.name} <= all_int8 - with_float
