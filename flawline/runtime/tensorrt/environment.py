"""What identifies the GPU and the software that a TensorRT plan is valid for."""

from __future__ import annotations

from flawline.runtime.jetson import find_jetson
from flawline.runtime.tensorrt.compat import load_tensorrt
from flawline.runtime.tensorrt.cuda_bindings import find_device


def describe_environment() -> str:
    """Every Orin reports the same name and compute capability, and several JetPacks share a TensorRT version."""
    device = find_device()  # first, since TensorRT is slow to import
    library, (major, minor) = load_tensorrt(), device.capability
    library.validate_capability(device.capability)
    properties = [
        f"compute capability {major}.{minor}",
        f"{device.multiprocessor_count} SMs",
        f"{device.memory_bytes / 2**30:.0f} GiB",  # rounded, since a Jetson's total varies slightly between boots
    ]
    if jetson := find_jetson():
        properties += [jetson.board, f"L4T {jetson.l4t_version}"]
    return f"{library.name} on {device.name} ({', '.join(properties)})"
