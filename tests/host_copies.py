"""Detect host-to-device copies without a GPU."""

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves


class HostCopyRecorder(TorchDispatchMode):
    """Records each operation that makes a `meta` tensor from a CPU tensor."""

    def __init__(self):
        super().__init__()
        self.operations = []

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        if "cpu" in get_device_types((args, kwargs)) and "meta" in get_device_types(result):
            self.operations.append(str(function))
        return result


def get_device_types(tree):
    return {leaf.device.type for leaf in tree_leaves(tree) if isinstance(leaf, torch.Tensor)}
