"""CUDA graphs, simulated on a CPU.

Like a real graph, a simulated one repeats the recorded kernels on the recorded buffers with the
recorded scalars, and runs no Python. A frozen value or a moved buffer thus gives wrong results.
"""

import sys

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from backdrift.runtime import cuda_graphs, devices

SYNCHRONIZING_TAGS = {torch.Tag.data_dependent_output}
SYNCHRONIZING_OPERATIONS = {torch.ops.aten.nonzero.default, torch.ops.aten.masked_select.default}


class KernelRecorder(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.kernels = []

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        if function in SYNCHRONIZING_OPERATIONS or SYNCHRONIZING_TAGS & set(function.tags):
            raise RuntimeError(f"{function} is a synchronizing operation")
        result = function(*args, **(kwargs or {}))
        if not function.is_view and torch.Tag.inplace_view not in function.tags:
            operands = args, kwargs or {}, result
            self.kernels.append((function, *tree_map_only(torch.Tensor, torch.detach, operands)))
        return result

    @torch.no_grad()
    def replay(self):
        for function, args, kwargs, outputs in self.kernels:
            results = tree_leaves(function(*args, **kwargs))
            for output, result in zip(tree_leaves(outputs), results, strict=True):
                if isinstance(output, torch.Tensor) and output.data_ptr() != result.data_ptr():
                    output.data.copy_(result)


class SimulatedBackend:
    replay_count = 0

    def warm_up(self, function):
        function()

    def capture(self, function):
        with KernelRecorder() as recorder:
            output = function()

        def replay():
            SimulatedBackend.replay_count += 1
            recorder.replay()

        return replay, output

    get_rng_state = staticmethod(torch.get_rng_state)
    set_rng_state = staticmethod(torch.set_rng_state)


def simulate_cuda(monkeypatch, has_graphs=True):
    """Make the CPU take the code paths of CUDA."""
    import backdrift.api.training  # noqa: F401

    replacements = {
        devices.is_asynchronous: lambda device: True,
        devices.is_eager_on_cpu: lambda tensor: False,
    }
    modules = [module for name, module in sys.modules.items() if name.startswith("backdrift.")]
    for original, replacement in replacements.items():
        for module in modules:
            if vars(module).get(original.__name__) is original:
                monkeypatch.setattr(module, original.__name__, replacement)
    if has_graphs:
        monkeypatch.setattr(SimulatedBackend, "replay_count", 0)
        monkeypatch.setattr(cuda_graphs, "create_graph_backend", lambda device: SimulatedBackend())
