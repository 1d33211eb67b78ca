import onnx

from flawline.graph.qdq import read_quantization_params
from flawline.graph.quantization import CPU_SCHEME, TENSORRT_SCHEME, Int8Model


def read_int8_model(bundle):
    """Return a bundle's FP32 graph and the parameters of its INT8 graphs."""
    model, tensorrt, cpu = (onnx.load(bundle.get_path(f"{name}.onnx")) for name in ("fp32", "int8", "int8-cpu"))
    return model, Int8Model(
        read_quantization_params(model, tensorrt, TENSORRT_SCHEME, bundle.manifest.int8.float_layers),
        read_quantization_params(model, cpu, CPU_SCHEME),
    )
