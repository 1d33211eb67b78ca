"""The real `tritonserver` of the nvidia-pytriton wheel, on loopback. FLAWLINE_TEST_TRITON is the unpacked wheel."""

import os
import signal
import socket
import subprocess
import sys
import sysconfig
import time
from contextlib import suppress
from pathlib import Path

import tritonclient.grpc as grpcclient
from tritonclient.utils import InferenceServerException, np_to_triton_dtype

import flawline

MODEL = "flawline_detector"
_STARTUP_TIMEOUT_S = 180


class TritonServer:
    def __init__(self, repository, directory, *options):
        root = Path(os.environ["FLAWLINE_TEST_TRITON"]) / "pytriton/tritonserver"
        backend = directory / "backends/python"
        backend.mkdir(parents=True)
        stub = root / "python_backend_stubs/{}.{}/triton_python_backend_stub".format(*sys.version_info)
        for path in (*(root / "backends/python").iterdir(), stub):
            (backend / path.name).symlink_to(path)
        with socket.socket() as probe:
            probe.bind(("127.0.0.1", 0))
            port = probe.getsockname()[1]
        environment = {  # the stub embeds this interpreter's libpython
            **os.environ,
            "LD_LIBRARY_PATH": sysconfig.get_config_var("LIBDIR"),
            "PATH": os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]]),  # locates the venv
            "PYTHONHOME": sys.base_prefix,
            "PYTHONPATH": os.pathsep.join([str(Path(flawline.__file__).parents[1]), *filter(None, sys.path)]),
        }
        self._shared_memory_prefix = f"flawline-test-{os.getpid()}-{port}-"
        command = [
            root / "bin/tritonserver",
            f"--model-repository={repository}",
            f"--backend-directory={backend.parent}",
            f"--backend-config=python,shm-region-prefix-name={self._shared_memory_prefix}",
            "--allow-http=false",
            "--allow-metrics=false",
            "--grpc-address=127.0.0.1",
            f"--grpc-port={port}",
            *options,
        ]
        self.log_path = directory / "server.log"
        with self.log_path.open("w") as log:
            self._process = subprocess.Popen(command, env=environment, stdout=log, stderr=log, start_new_session=True)
        self.client = grpcclient.InferenceServerClient(f"127.0.0.1:{port}")

    def wait_until_ready(self):
        deadline = time.monotonic() + _STARTUP_TIMEOUT_S
        while "Started GRPCInferenceService" not in (log := self.log_path.read_text()):
            assert self._process.poll() is None and time.monotonic() < deadline, log
            time.sleep(0.05)

    def kill(self):
        with suppress(ProcessLookupError):
            os.killpg(self._process.pid, signal.SIGKILL)
        self._process.wait()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.client.close()
        if self._process.returncode is None:
            self.kill()
        for path in Path("/dev/shm").glob(f"{self._shared_memory_prefix}*"):
            path.unlink()


def inspect_frame(clients, frame):
    """The client of docs/servers.md: return the first server's response, or None if no server responds."""
    tensor = grpcclient.InferInput("frame", frame.shape, np_to_triton_dtype(frame.dtype))
    tensor.set_data_from_numpy(frame)
    for client in clients:
        with suppress(InferenceServerException):
            return client.infer(MODEL, [tensor], client_timeout=120)
    return None
