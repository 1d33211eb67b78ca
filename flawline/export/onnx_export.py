"""Export of a checkpoint to the FP32 ONNX graph, from which all other graphs are derived."""

from __future__ import annotations

import copy
import io
import warnings
from collections import Counter

import onnx
import torch
from torch import Tensor, nn

from flawline.bundle.names import BOXES_TENSOR, DECODE_PREFIX, INPUT_TENSOR, SCORES_TENSOR
from flawline.core.lazy_imports import import_onnxruntime
from flawline.graph.onnx_utils import OPSET, build_model, get_body_nodes, get_initializers, replace_inputs
from flawline.model.blocks import Conv
from flawline.model.checkpoint import Checkpoint
from flawline.model.decoder import decode_head_output
from flawline.model.network import Network


class _ExportNetwork(nn.Module):
    """The network for uint8 BGR NHWC input: the channel order and 1/255 are folded into the first convolution."""

    def __init__(self, network: Network) -> None:
        super().__init__()
        self.network = copy.deepcopy(network).cpu().eval()
        layers = [module for module in self.network.modules() if isinstance(module, Conv)]
        layers[0].conv.weight.data = layers[0].conv.weight.data.flip(1) / 255

    def forward(self, images: Tensor) -> tuple[Tensor, Tensor]:
        # TensorRT accepts a uint8 input only if its first consumer is a Cast.
        return decode_head_output(self.network(images.float().permute(0, 3, 1, 2)))


def export_onnx(checkpoint: Checkpoint) -> onnx.ModelProto:
    """`images` (1, H, W, 3) uint8 BGR in; `boxes` (1, A, 4) and `scores` (1, A, classes) out."""
    import_onnxruntime()  # disables telemetry before onnxsim imports it
    import onnxsim

    buffer = io.BytesIO()
    with warnings.catch_warnings():
        # The tracing exporter writes opset 17 itself, where the newer one converts down from 18 and takes ten times
        # as long. It warns that shapes become constants, which is intended in a static graph.
        warnings.filterwarnings("ignore", category=DeprecationWarning)
        warnings.filterwarnings("ignore", category=torch.jit.TracerWarning)
        torch.onnx.export(
            _ExportNetwork(checkpoint.network).eval(),
            (torch.zeros((1, *checkpoint.spec.size_hw, 3), dtype=torch.uint8),),
            buffer,  # type: ignore[arg-type]
            input_names=[INPUT_TENSOR],
            output_names=[BOXES_TENSOR, SCORES_TENSOR],
            opset_version=OPSET,
            dynamo=False,
        )
    simplified, _ = onnxsim.simplify(onnx.load_from_string(buffer.getvalue()))
    model = _rename_nodes(simplified, _get_convolution_names(checkpoint.network))
    onnx.checker.check_model(model, full_check=True)
    return model


def _get_convolution_names(network: Network) -> list[str]:
    """Return the module name of each convolution. Definition order equals execution order."""
    names = [name for name, module in network.named_modules() if isinstance(module, nn.Conv2d)]
    return [name.removesuffix(".conv") for name in names]


def _rename_nodes(model: onnx.ModelProto, convolution_names: list[str]) -> onnx.ModelProto:
    """Name each convolution after its module, and prefix the decoding nodes so a builder can constrain them to FP32."""
    initializers = get_initializers(model.graph)
    body_tensors = {node.output[0] for node in get_body_nodes(model.graph)}
    tensor_names = {value.name: value.name for value in model.graph.output}
    remaining_names, layer = iter(convolution_names), "input"
    name_counts: Counter[str] = Counter()
    nodes = []
    for node in model.graph.node:
        if node.op_type == "Constant":
            initializers[node.output[0]] = onnx.numpy_helper.to_array(node.attribute[0].t)
            continue
        inputs = [tensor_names.get(tensor, tensor) for tensor in node.input]
        if node.op_type == "Conv":  # restore per-layer weights and biases that onnxsim deduplicated or dropped
            name = layer = next(remaining_names)
            weight = initializers[inputs[1]]
            bias = initializers[inputs[2]] if len(inputs) > 2 else weight[:, 0, 0, 0] * 0
            inputs[1:] = [f"{name}.weight", f"{name}.bias"]
            initializers.update({inputs[1]: weight, inputs[2]: bias})
        else:
            name = f"{layer}/{node.op_type}" if node.output[0] in body_tensors else DECODE_PREFIX + node.op_type
            name_counts[name] += 1
            name += f"_{name_counts[name]}" if name_counts[name] > 1 else ""
        node = replace_inputs(node, inputs)
        node.name = name
        node.output[0] = tensor_names.setdefault(node.output[0], f"{name}:0")
        nodes.append(node)
    return build_model(model, nodes, initializers)
