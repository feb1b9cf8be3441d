"""A CPU stand-in for a CUDA graph: the operators of one run, with their tensors and Python values frozen."""

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

HOST_TRAFFIC = ("_local_scalar_dense", "item", "is_nonzero", "nonzero", "lift_fresh")


class Tape(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        result = operator(*args, **(kwargs or {}))
        self.calls.append((operator, args, kwargs or {}, result))
        return result

    def replay(self):
        for operator, args, kwargs, result in self.calls:
            for old, new in zip(tree_leaves(result), tree_leaves(operator(*args, **kwargs)), strict=True):
                if torch.is_tensor(old) and old.data_ptr() != new.data_ptr():
                    old.copy_(new)


class Recorder:
    def __init__(self, device):
        self.outputs = []

    def record(self, function):
        function()
        with Tape() as tape:
            outputs = function()
        assert not [operator for operator, *_ in tape.calls if operator._opname in HOST_TRAFFIC]
        self.outputs += outputs
        return Graph(tape, self.outputs), outputs


class Graph:
    def __init__(self, tape, pool):
        self.tape, self.pool = tape, pool

    def replay(self):
        for output in self.pool:  # graphs share their memory
            output.fill_(torch.nan)
        self.tape.replay()
