"""`flawline doctor`, on simulated machines."""

import json
import subprocess
import sys

import pytest

from flawline.runtime import diagnostics, jetson
from tests.fakes import BINDINGS

POWER_MODES = """# < POWER_MODEL ID=2 NAME=example >
< POWER_MODEL ID=0 NAME=15W >
< POWER_MODEL ID=1 NAME=25W >
< POWER_MODEL ID=2 NAME=MAXN_SUPER >
"""


@pytest.fixture
def write_system_files(tmp_path, monkeypatch):
    """Call it with the files of a machine that has no NVIDIA software."""
    monkeypatch.setattr(jetson, "ROOT", tmp_path)
    monkeypatch.setattr(diagnostics, "get_driver_cuda_version", lambda: None)
    for name in (*BINDINGS, "tensorrt", "tensorrt_rtx"):
        monkeypatch.setitem(sys.modules, name, None)

    def write_files(files):
        for name, text in files.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(text)

    return write_files


def get_orin_files(major, revision):
    return {
        "proc/device-tree/compatible": "nvidia,p3768-0000\0nvidia,tegra234\0",
        "sys/firmware/devicetree/base/model": "NVIDIA Jetson Orin Nano Developer Kit\0",
        "etc/nv_tegra_release": f"# R{major} (release), REVISION: {revision}, GCID: 38968081, BOARD: generic\n",
        "var/lib/nvpmodel/status": "pmode:0002 fmode:quiet",
        "etc/nvpmodel.conf": POWER_MODES,
    }


def run_doctor(cli):
    result = cli("doctor", "--json")
    assert result.exit_code == 0
    document = json.loads(result.stdout)
    return document["ready"], {component["name"]: component for component in document["findings"]}


@pytest.mark.workstation
def test_cpu_machine_is_ready(write_system_files, cli):
    ready, results = run_doctor(cli)
    assert ready and "board" not in results
    assert results["NVIDIA driver"]["status"] == "absent"
    assert results["default backend"]["detail"] == "openvino"


@pytest.mark.parametrize(
    ("release", "jetpack", "binding"),
    [
        ((35, "4.1"), "JetPack 5, L4T 35.4.1", "cuda-python==11.8.2"),
        ((36, "3.0"), "JetPack 6, L4T 36.3.0", "'cuda-python==12.2.*'"),
        ((36, "4.3"), "JetPack 6, L4T 36.4.3", "'cuda-python==12.6.*'"),
        ((38, "2.0"), "JetPack 7, L4T 38.2.0", "'cuda-bindings==13.0.*'"),
        ((39, "2.0"), "JetPack 7, L4T 39.2.0", "'cuda-bindings==13.2.*'"),
    ],
)
def test_bare_jetson_gets_commands_for_its_jetpack(write_system_files, cli, release, jetpack, binding):
    write_system_files(get_orin_files(*release))
    ready, results = run_doctor(cli)
    assert not ready
    assert results["board"]["detail"] == "NVIDIA Jetson Orin Nano Developer Kit"
    assert results["JetPack"]["detail"] == jetpack
    assert results["power mode"]["detail"] == "MAXN_SUPER"
    assert results["CUDA binding"]["fix"].endswith(f"-m pip install {binding}")
    assert results["TensorRT"]["fix"].startswith("sudo apt install python3-libnvinfer")
    assert results["CUDA binding"]["fix"] in cli("doctor").stdout


def test_jetpack_4_is_too_old(write_system_files, cli):
    write_system_files(get_orin_files(32, "7.4"))
    assert run_doctor(cli)[1]["JetPack"]["status"] == "missing"


def test_l4t_release_is_read_from_package_list(write_system_files):
    files = get_orin_files(36, "4.3")
    del files["etc/nv_tegra_release"], files["var/lib/nvpmodel/status"]
    packages = "Package: a\nVersion: 1.2\n\nPackage: nvidia-l4t-core\nStatus: installed\nVersion: 36.4.4-2025\n"
    write_system_files({**files, "var/lib/dpkg/status": packages})
    assert jetson.find_jetson()[1:] == ((36, 4, 4), None)


@pytest.mark.parametrize("includes_system", [True, False])
def test_isolated_virtual_environment_gets_system_site_packages(
    write_system_files, cli, tmp_path, monkeypatch, includes_system
):
    write_system_files(
        {**get_orin_files(36, "4.3"), "pyvenv.cfg": f"include-system-site-packages = {str(includes_system).lower()}\n"}
    )
    monkeypatch.setattr(sys, "prefix", str(tmp_path))
    assert ("--system-site-packages" in run_doctor(cli)[1]["TensorRT"]["fix"]) != includes_system


def test_opencv_wheel_on_jetson_is_reported(write_system_files, cli):
    write_system_files(get_orin_files(36, "4.3"))
    assert "pip uninstall opencv-python" in run_doctor(cli)[1]["OpenCV"]["fix"]


def test_desktop_gpu_gets_packages_that_match_its_driver(write_system_files, cli, monkeypatch):
    monkeypatch.setattr(diagnostics, "get_driver_cuda_version", lambda: (12, 4))
    ready, results = run_doctor(cli)
    assert not ready
    assert results["CUDA binding"]["fix"].endswith("'cuda-python==12.*'")
    assert results["TensorRT"]["fix"].endswith("tensorrt-cu12")


@pytest.mark.parametrize("binding", BINDINGS)
def test_visible_gpu_is_default_and_hidden_one_is_reported(write_system_files, cli, fake_gpu, monkeypatch, binding):
    monkeypatch.setattr(diagnostics, "get_driver_cuda_version", lambda: (12, 6))
    fake_gpu(binding=binding, name="Orin")
    ready, results = run_doctor(cli)
    assert ready and results["default backend"]["detail"] == "tensorrt"
    assert results["GPU"]["detail"] == "Orin, compute capability 8.7, 4.0 GiB"
    fake_gpu(binding=binding).gpu.present = False
    ready, results = run_doctor(cli)
    assert not ready and "CUDA_VISIBLE_DEVICES" in results["GPU"]["detail"]


@pytest.mark.parametrize(("module", "name"), [("cv2", "OpenCV"), ("numpy", "numpy")])
def test_doctor_runs_without_numpy_or_opencv(module, name):
    script = (
        f"import sys; sys.modules['{module}'] = None; from flawline.cli.main import main; main(['doctor', '--json'])"
    )
    document = json.loads(subprocess.run([sys.executable, "-c", script], capture_output=True, check=True).stdout)
    component = next(component for component in document["findings"] if component["name"] == name)
    assert component["status"] == "missing" and component["fix"]
