"""`flawline doctor`: the components of this machine, with an install command for each missing one."""

from __future__ import annotations

import ctypes
import platform
import re
import shlex
import sys
from importlib import import_module, metadata
from pathlib import Path
from typing import Iterator, Literal, Optional

from flawline import __version__
from flawline.core.errors import FlawlineError
from flawline.core.schema import Record
from flawline.runtime.jetson import Jetson, find_jetson


class DiagnosticResult(Record, frozen=True):
    name: str
    status: Literal["ok", "missing", "absent"]  # "absent" is for an optional component
    detail: str
    fix: Optional[str] = None  # a shell command


def _format_pip_command(*arguments: str) -> str:
    return shlex.join([sys.executable, "-m", "pip", *arguments])


def _find_distribution(*distributions: str) -> str | None:
    """Return the name and version of the first installed distribution. Nothing is imported."""
    for name in distributions:
        try:
            return f"{name} {metadata.version(name)}"
        except metadata.PackageNotFoundError:
            continue
    return None


def get_driver_cuda_version() -> tuple[int, int] | None:
    """Return the newest CUDA version that the NVIDIA driver supports, or None without a driver."""
    version = ctypes.c_int()
    try:
        driver = ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")
        driver.cuDriverGetVersion(ctypes.byref(version))
    except OSError:
        return None
    return (version.value // 1000, version.value % 1000 // 10) if version.value else None


def _check_board(jetson: Jetson) -> Iterator[DiagnosticResult]:
    yield DiagnosticResult("board", "ok", jetson.board)
    release = f"JetPack {jetson.jetpack or 'unknown'}, L4T {jetson.l4t_version}"
    if jetson.l4t and jetson.l4t < (35, 2):
        yield DiagnosticResult("JetPack", "missing", f"{release}. Flash JetPack 5.1 or later.")
    else:
        yield DiagnosticResult("JetPack", "ok", release)
    if jetson.power_mode:
        yield DiagnosticResult("power mode", "ok", jetson.power_mode)
    else:
        yield DiagnosticResult("power mode", "absent", "not readable", "sudo nvpmodel -q")


def _format_install_command(jetson: Jetson | None, apt_package: str, pip_package: str) -> str:
    """On a Jetson, numpy, OpenCV and TensorRT come from apt, and a virtual environment must include system packages."""
    if jetson is None:
        return _format_pip_command("install", pip_package)
    install, config = f"sudo apt install {apt_package}", Path(sys.prefix, "pyvenv.cfg")
    if config.is_file() and not re.search(r"include-system-site-packages\s*=\s*true", config.read_text(), re.I):
        return f"{install} && /usr/bin/python3 -m venv --system-site-packages {shlex.quote(sys.prefix)}"
    return install


def _check_image_libraries(jetson: Jetson | None) -> Iterator[DiagnosticResult]:
    try:
        numpy = import_module("numpy")
    except ImportError as error:
        yield DiagnosticResult(
            "numpy", "missing", str(error), _format_install_command(jetson, "python3-numpy", "numpy")
        )
        return
    yield DiagnosticResult("numpy", "ok", numpy.__version__)
    try:
        cv2 = import_module("cv2")
    except ImportError as error:
        if jetson and not isinstance(error, ModuleNotFoundError) and not numpy.__version__.startswith("1."):
            yield DiagnosticResult(
                "OpenCV", "missing", f"JetPack's needs numpy 1 ({error})", _format_pip_command("install", "numpy<2")
            )
        else:
            fix = _format_install_command(jetson, "nvidia-opencv", "opencv-python-headless")
            yield DiagnosticResult("OpenCV", "missing", str(error), fix)
        return
    has_gstreamer = re.search(r"GStreamer:\s*YES", cv2.getBuildInformation()) is not None
    detail = f"{cv2.__version__}, {'with' if has_gstreamer else 'without'} GStreamer"
    wheel = _find_distribution("opencv-python", "opencv-python-headless", "opencv-contrib-python")
    if jetson and wheel and not has_gstreamer:
        detail += f": {wheel} shadows JetPack's, so CSI cameras do not open"
        yield DiagnosticResult("OpenCV", "missing", detail, _format_pip_command("uninstall", wheel.split()[0]))
    else:
        yield DiagnosticResult("OpenCV", "ok", detail)


def _check_gpu(jetson: Jetson | None) -> Iterator[DiagnosticResult]:
    from flawline.runtime.tensorrt.compat import load_tensorrt
    from flawline.runtime.tensorrt.cuda_bindings import NoDeviceError, find_device

    cuda = get_driver_cuda_version()
    if cuda:
        yield DiagnosticResult("NVIDIA driver", "ok", f"CUDA {cuda[0]}.{cuda[1]}")
    elif jetson:
        detail = "libcuda does not load; a container needs --runtime nvidia"
        yield DiagnosticResult("NVIDIA driver", "missing", detail, "sudo apt install nvidia-l4t-cuda")
    else:
        yield DiagnosticResult("NVIDIA driver", "absent", "none, so models run on the CPU")
    device = None
    try:
        device = find_device()
    except NoDeviceError as error:
        if cuda or jetson:
            driver_binding = f"cuda-python=={cuda[0]}.*" if cuda else "cuda-python"
            fix = _format_pip_command("install", (jetson and jetson.binding) or driver_binding)
            if error.has_binding:
                yield DiagnosticResult(
                    "GPU", "missing", "none is visible; check CUDA_VISIBLE_DEVICES and access to the device"
                )
            else:
                yield DiagnosticResult("CUDA binding", "missing", error.detail, fix)
    else:
        major, minor = device.capability
        yield DiagnosticResult(
            "GPU", "ok", f"{device.name}, compute capability {major}.{minor}, {device.memory_bytes / 2**30:.1f} GiB"
        )
        packages = ("pycuda",) if device.binding == "pycuda" else ("cuda-bindings", "cuda-python")
        yield DiagnosticResult("CUDA binding", "ok", _find_distribution(*packages) or device.binding)
    try:
        library = load_tensorrt()
        if device:
            library.validate_capability(device.capability)
        yield DiagnosticResult("TensorRT", "ok", library.name)
    except FlawlineError as error:
        if cuda or jetson or device:
            fix = _format_install_command(jetson, "python3-libnvinfer", f"tensorrt-cu{cuda[0]}" if cuda else "tensorrt")
            yield DiagnosticResult("TensorRT", "missing", error.cause, fix)
        else:
            detail = "not installed; TensorRT-RTX builds plans without a GPU"
            yield DiagnosticResult("TensorRT", "absent", detail, _format_pip_command("install", "tensorrt-rtx"))


def _check_backends(jetson: Jetson | None) -> Iterator[DiagnosticResult]:
    from flawline.runtime.backends import BACKENDS

    usable_backends = []
    for name, backend in BACKENDS.items():
        try:
            environment = backend.describe_environment()
        except FlawlineError:
            if name != "tensorrt":  # whose components are listed separately
                yield DiagnosticResult(
                    f"{name} backend",
                    "absent",
                    "not available",
                    None if jetson else _format_pip_command("install", name),
                )
        else:
            usable_backends.append(name)
            yield DiagnosticResult(f"{name} backend", "ok", environment)
    yield DiagnosticResult(
        "default backend",
        "ok" if usable_backends else "missing",
        usable_backends[0] if usable_backends else "none can run",
    )


def run_diagnostics() -> list[DiagnosticResult]:
    jetson = find_jetson()
    python = f"Python {platform.python_version()} on {platform.system()} {platform.machine()}"
    results = [
        DiagnosticResult("flawline", "ok", f"{__version__}, {python}"),
        *(_check_board(jetson) if jetson else ()),
    ]
    results += _check_image_libraries(jetson)
    try:
        results += _check_gpu(jetson)
        results += _check_backends(jetson)
    except ImportError as error:
        results.append(DiagnosticResult("backends", "missing", f"cannot be checked until the above is fixed ({error})"))
    if not jetson:
        distributions = [_find_distribution(name) for name in ("torch", "onnxsim", "matplotlib")]
        if all(distributions):
            results.append(DiagnosticResult("train and export", "ok", ", ".join(map(str, distributions))))
        else:
            results.append(
                DiagnosticResult(
                    "train and export", "absent", "not installed", _format_pip_command("install", "flawline[train]")
                )
            )
    return results
