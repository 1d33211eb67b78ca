"""A bundle of one convolution and a decoding, for tests of buffers and caches. It is untrained and unverified."""

import numpy as np
from onnx import TensorProto, helper, numpy_helper

from flawline.bundle.bundle import Bundle
from flawline.bundle.manifest import Manifest
from flawline.bundle.writer import BundleWriter
from flawline.core.input_spec import InputSpec
from flawline.core.postprocess import Thresholds


def create_tiny_graph(seed=0, side=32, classes=3, prefix="decode/", batch=1):
    anchors = (side // 8) ** 2
    constants = {
        "weight": np.random.default_rng(seed).normal(0, 5e-4, (4 + classes, 3, 8, 8)).astype(np.float32),
        "rows": np.int64([batch, 4 + classes, anchors]),
        "split_sizes": np.int64([4, classes]),
        "stride": np.float32([8]),
    }
    nodes = [
        helper.make_node("Cast", ["images"], ["floats"], "cast", to=TensorProto.FLOAT),
        helper.make_node("Transpose", ["floats"], ["planes"], "planes", perm=[0, 3, 1, 2]),
        helper.make_node("Conv", ["planes", "weight"], ["map"], "stem", strides=[8, 8]),
        helper.make_node("Reshape", ["map", "rows"], ["flat"], prefix + "flatten"),
        helper.make_node("Transpose", ["flat"], ["logits"], prefix + "transpose", perm=[0, 2, 1]),
        helper.make_node("Split", ["logits", "split_sizes"], ["sides", "classes"], prefix + "split", axis=2),
        helper.make_node("Softmax", ["sides"], ["probabilities"], prefix + "softmax", axis=2),
        helper.make_node("Mul", ["probabilities", "stride"], ["boxes"], prefix + "scale"),
        helper.make_node("Sigmoid", ["classes"], ["scores"], prefix + "sigmoid"),
    ]
    graph = helper.make_graph(
        nodes,
        "tiny",
        [helper.make_tensor_value_info("images", TensorProto.UINT8, [batch, side, side, 3])],
        [
            helper.make_tensor_value_info("boxes", TensorProto.FLOAT, [batch, anchors, 4]),
            helper.make_tensor_value_info("scores", TensorProto.FLOAT, [batch, anchors, classes]),
        ],
        [numpy_helper.from_array(value, name) for name, value in constants.items()],
    )
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8)


def create_tiny_bundle(directory, side=32, classes=3, batch=1, **graph):
    names = [f"class {index}" for index in range(classes)]
    manifest = Manifest.create_initial(names, InputSpec((side, side), 114, 8), Thresholds([0.25] * classes, 0.7, []))
    bundle = BundleWriter(directory, manifest)
    bundle.update_manifest(batch=batch)
    bundle.add_file(
        "fp32.onnx", create_tiny_graph(side=side, classes=classes, batch=batch, **graph).SerializeToString()
    )
    bundle.save_manifest()
    return bundle


def open_writer(directory):
    """A writer that edits the bundle in place, without staging."""
    return BundleWriter(directory, Bundle.open(directory).manifest)
