"""Detecting, at every call, that the caller's network has changed since it was copied and checked."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

# Attributes that each call reads anew, or that cannot affect a call on a KV cache. A change to any other counts.
IGNORED = frozenset({
    *vars(nn.Module()), "_compiled_call_impl", "_forward_inference", "_forward_train",
    "block_mask", "_block_mask_batch_size", "num_frame_per_block", "frame_seq_length", "rope_temporal_offset",
    "sink_size", "global_sink_size", "local_attn_size", "max_attention_size",
})  # fmt: skip


class Snapshot:
    """A network's modules, settings, hooks and weights.

    A write through `.data` leaves no version behind, and reading gigabytes at every call is too slow. So weights in
    host memory are marked copy-on-write, a mark that any write removes. The few on a GPU are compared with a copy.
    """

    def __init__(self, network: nn.Module) -> None:
        self._copies: dict[str, Tensor] = {}
        self._marked: dict[str, Tensor] = {}
        for name, weight in network.named_parameters():
            if type(weight) is not nn.Parameter:  # quantised, with tensors of its own inside
                continue
            if weight.is_cpu:
                _mark(weight)
                self._marked[name] = weight
            else:
                self._copies[name] = weight.detach().clone()
        self._held = list(_parts(network))  # keeps the objects alive, so that no id is reused
        self._description = _description(self._held)

    def change(self, network: nn.Module) -> str | None:
        """Name something that has changed; None if nothing has."""
        now = _description(list(_parts(network)))
        if now != self._description:
            return next(".".join(key) for key in now | self._description if now.get(key) != self._description.get(key))
        for name, weight in self._marked.items():
            if not torch._C._is_cow_tensor(weight):  # type: ignore[attr-defined]
                return name
        for name, copy in self._copies.items():  # last, as it waits for the GPU
            if not network.get_parameter(name).equal(copy):
                return name
        return None


def _mark(weight: Tensor) -> None:
    """Make the weight's storage copy-on-write. The clone is dropped at once, so no write ever copies it."""
    try:
        torch._lazy_clone(weight.detach())
    except RuntimeError:  # torch does not own the memory, which may be a mapped file
        weight.data = weight.detach().clone()
        torch._lazy_clone(weight.detach())


def _parts(network: nn.Module) -> Iterator[tuple[tuple[str, str], Any]]:
    for path, module in network.named_modules(prefix="model"):
        attributes = vars(module)
        yield (path, "class"), type(module)
        for name in attributes.keys() - IGNORED:
            if module is not network or name != "forward":  # a wrapper of the whole network still runs
                yield (path, name), attributes[name]
        for table in (module._parameters, module._buffers):
            for name, tensor in table.items():
                yield (path, name), tensor
        if module is not network and (module._forward_hooks or module._forward_pre_hooks):
            yield (path, "hooks"), True


def _description(parts: list[tuple[tuple[str, str], Any]]) -> dict[tuple[str, str], Any]:
    return {key: _described(value) for key, value in parts}


def _described(value: Any) -> Any:
    if isinstance(value, int | float | str):
        return repr(value)
    if isinstance(value, Tensor):
        return id(value), 0 if value.is_inference() else value._version, value.dtype, value.device
    if isinstance(value, dict):  # such as the scales of PEFT's adapters
        return {key: _described(each) for key, each in value.items()}
    if isinstance(value, list | tuple | set):
        return [_described(each) for each in value]
    return id(value)
