"""Constant propagation for meta tensors, so that the real sampler can run without weights.

A meta tensor has a shape and no values. The sampler's control flow needs some: lengths, token lists, key ranges.
None of their sizes depends on the weights under a step plan, so they are computed on the CPU beside the meta run.
"""

from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from .dispatch import INDEX_DTYPES, named_arguments, new_tensors, tensors_in, touches_no_values

MAX_KNOWN_FLOATS = 1 << 22  # in one tensor: enough for a padded prompt, and far less than a KV cache

# The CPU copy of each meta storage. The copies outlive a run,
# because a verifier or a context policy may keep its tensors for the next.
_copies: WeakKeyDictionary[torch.UntypedStorage, torch.UntypedStorage] = WeakKeyDictionary()


class KnownValues(TorchDispatchMode):
    """Keeps a CPU copy of each meta storage whose values can be told.

    Integers and booleans always have values. Where they come from unknown floats, those floats count as zero.
    Floats have values only if everything that they were made from has.
    """

    def value(self, tensor: Tensor) -> Tensor:
        """Return a CPU tensor with a meta tensor's values, or with zeros if it has none."""
        if not tensor.is_meta:
            return tensor
        if self._is_known(tensor):
            return self._copy(tensor)
        return torch.zeros((), dtype=tensor.dtype).expand(tensor.shape)

    def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        arguments = [*args, *kwargs.values()]
        inputs = tensors_in(arguments)
        if not any(tensor.is_meta for tensor in inputs) and not any(map(_is_meta, arguments)):
            return operator(*args, **kwargs)
        if _reads_back(operator, args, kwargs):
            return self._on_cpu(operator, args, kwargs)

        if _has_dynamic_shape(operator, inputs):
            result = torch.empty_like(self._on_cpu(operator, args, kwargs), device="meta")
        else:
            result = operator(*args, **kwargs)
        written = _written(operator, args, kwargs)
        outputs = written + new_tensors(result, inputs)
        if not outputs or touches_no_values(operator):
            return result

        are_indices = all(tensor.dtype in INDEX_DTYPES for tensor in outputs)
        are_small = all(tensor.numel() <= MAX_KNOWN_FLOATS for tensor in outputs)
        if are_indices or (are_small and all(map(self._is_known, inputs))):
            values = tensors_in(self._on_cpu(operator, args, kwargs))
            if not written:  # else the call has written to the copies itself
                for tensor, value in zip(tensors_in(result), values, strict=True):
                    self._copy(tensor).copy_(value)
        else:
            for tensor in written:
                _copies.pop(tensor.untyped_storage(), None)
        return result

    def _is_known(self, tensor: Tensor) -> bool:
        return not tensor.is_meta or tensor.dtype in INDEX_DTYPES or tensor.untyped_storage() in _copies

    def _copy(self, tensor: Tensor) -> Tensor:
        """Return the same view of its storage's copy, which begins as zeros."""
        storage = tensor.untyped_storage()
        if storage not in _copies:
            _copies[storage] = torch.zeros(storage.nbytes(), dtype=torch.uint8).untyped_storage()
        view = torch.empty(0, dtype=tensor.dtype)
        return view.set_(_copies[storage], tensor.storage_offset(), tensor.shape, tensor.stride())

    def _on_cpu(self, operator: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        def moved(argument: Any) -> Any:
            if isinstance(argument, Tensor):
                return self.value(argument)
            if isinstance(argument, list | tuple):
                return [moved(part) for part in argument]
            if _is_meta(argument):
                return torch.device("cpu")
            return "torch" if argument == "triton" else argument  # a backend

        return operator(*map(moved, args), **{name: moved(argument) for name, argument in kwargs.items()})


def _is_meta(device: Any) -> bool:
    return isinstance(device, torch.device) and device.type == "meta"


def _reads_back(operator: Any, args: Any, kwargs: dict[str, Any]) -> bool:
    """Whether the call returns a Python number, or copies to the host."""
    if operator._opname in ("item", "_local_scalar_dense", "is_nonzero", "equal"):
        return True
    targets = [x for x in (*args, *kwargs.values()) if isinstance(x, torch.device)]
    return operator._opname in ("to", "_to_copy") and any(device.type == "cpu" for device in targets)


def _has_dynamic_shape(operator: Any, inputs: list[Tensor]) -> bool:
    """Whether the result's shape depends on a mask's values."""
    return torch.Tag.dynamic_output_shape in operator.tags and any(tensor.dtype == torch.bool for tensor in inputs)


def _written(operator: Any, args: Any, kwargs: dict[str, Any]) -> list[Tensor]:
    if not operator._schema.is_mutable:
        return []
    given = named_arguments(operator, args, kwargs)
    return tensors_in([given.get(argument.name) for argument in operator._schema.arguments if argument.is_write])
