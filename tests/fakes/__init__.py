"""A strict fake for TensorRT, cuda-python and pycuda, for machines without a GPU."""

from tests.fakes.bindings import create_cuda_python, create_pycuda
from tests.fakes.gpu import FakeGpu
from tests.fakes.tensorrt import Faults, create_tensorrt

BINDINGS = ("cuda.bindings.runtime", "cuda.cudart", "pycuda.driver")


class FakeMachine:
    """One machine: a GPU, one generation of TensorRT (8, 10 or 11) and one CUDA binding."""

    def __init__(self, generation=10, binding=BINDINGS[0], version=None, **gpu_properties):
        self.gpu, self.faults = FakeGpu(**gpu_properties), Faults()
        self.trt = create_tensorrt(self.gpu, self.faults, generation, version)
        self.cuda = create_pycuda(self.gpu) if binding == "pycuda.driver" else create_cuda_python(self.gpu, binding)
        self.has_graphs = binding != "pycuda.driver"
        # For `sys.modules`, where None makes an import fail.
        self.modules = {**dict.fromkeys([*BINDINGS, "tensorrt_rtx"]), binding: self.cuda, "tensorrt": self.trt}
