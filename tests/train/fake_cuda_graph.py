"""A fake CUDA graph for CPU tensors. Like a real one, it fixes every address and Python value at capture."""

from contextlib import nullcontext

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from flawline.train import assigner, step_graph


class FakeCudaGraph(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        if operator is torch.ops.aten._local_scalar_dense.default:
            raise RuntimeError("called a synchronizing CUDA operation")
        outputs = operator(*args, **kwargs or {})
        if not operator.is_view:
            self.calls.append((operator, args, kwargs or {}, outputs))
        return outputs

    @torch.no_grad()
    def replay(self):
        for operator, args, kwargs, outputs in self.calls:
            for output, value in zip(tree_leaves(outputs), tree_leaves(operator(*args, **kwargs))):
                if isinstance(value, torch.ScriptObject):  # the handle of a collective
                    value.wait()
                elif value is not output:
                    output.copy_(value)

    def reset(self):
        self.calls = None


def capture_fake_graph(function):
    with FakeCudaGraph() as graph:
        function()
    return graph


def install_fake_graph(monkeypatch):
    monkeypatch.setattr(step_graph, "_capture_graph", capture_fake_graph)
    monkeypatch.setattr(step_graph, "_use_side_stream", nullcontext)
    monkeypatch.setattr(torch.cuda, "synchronize", lambda: None)
    monkeypatch.setattr(assigner, "_shrink_window", lambda window_side, *_: window_side)  # as on a GPU
