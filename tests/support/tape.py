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

    @property
    def names(self):
        return [operator._opname for operator, *_ in self.calls]

    def replay(self):
        for operator, args, kwargs, result in self.calls:
            for old, new in zip(tree_leaves(result), tree_leaves(operator(*args, **kwargs)), strict=True):
                if torch.is_tensor(old) and old.data_ptr() != new.data_ptr():
                    old.copy_(new)


class Capture(Tape):
    """A real capture executes nothing, so this one takes back every write."""

    def __init__(self):
        super().__init__()
        self.before = []

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        arguments = operator._schema.arguments
        given = dict(zip((argument.name for argument in arguments), args, strict=False)) | (kwargs or {})
        written = [given[argument.name] for argument in arguments if argument.is_write]
        self.before += [(x, x.clone()) for x in written if x is not None]
        return super().__torch_dispatch__(operator, types, args, kwargs)

    def take_back(self):
        while self.before:
            x, values = self.before.pop()
            x.copy_(values)


class Recorder:
    def __init__(self, device):
        pass

    def record(self, function):
        with Capture() as tape:
            function()
        tape.take_back()
        assert not set(tape.names) & set(HOST_TRAFFIC)
        return tape
