"""One module for each library that can run a bundle's graphs. Each imports its library on first use."""

from __future__ import annotations

from flawline.runtime.backends.base import Backend
from flawline.runtime.backends.onnxruntime import OnnxRuntimeBackend
from flawline.runtime.backends.openvino import OpenVINOBackend
from flawline.runtime.backends.tensorrt import TensorRTBackend

# In order of preference.
BACKENDS: dict[str, type[Backend]] = {
    backend.name: backend for backend in (TensorRTBackend, OpenVINOBackend, OnnxRuntimeBackend)
}
