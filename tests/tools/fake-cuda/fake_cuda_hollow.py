"""A card for rehearsing memory at real size. Its allocator, graphs and pools are real, and its values mean nothing.

A large operator only allocates its result, no kernel is compiled, and a replay does nothing.
"""

from typing import Any

import fake_cuda
import torch
import triton
from fake_cuda import ALLOCATIONS, PRODUCTS, FakeCard, Tape, card_like, describe, each, on_host, store, tensors
from torch import Tensor
from torch._C import DispatchKey, DispatchKeySet
from torch._ops import OpOverload

LARGE = 400_000  # values. Smaller operators are computed, since the host's decisions depend on some of them
ALWAYS_HOLLOW = ("convolution", "zeros", "full")  # their arguments do not show how much work they are
TRUE_IF_HOLLOW = ("all", "any", "bitwise_not")  # so that checks for finite values pass


def on_meta(x: Any) -> Any:
    if isinstance(x, Tensor):
        return torch.empty_strided(x.shape, x.stride(), dtype=x.dtype, device="meta")
    return torch.device("meta") if isinstance(x, torch.device) else x


class HollowCard(FakeCard):
    def __torch_dispatch__(self, op: OpOverload, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        names, writes, composite, plain = describe(op)
        given = dict(zip(names, args, strict=False)) | kwargs
        inputs = tensors(list(given.values()))
        devices = [x for x in given.values() if isinstance(x, torch.device)]
        types_met = {x.type for x in devices} | {x.device.type for x in inputs}
        if "cuda" not in types_met or "meta" in types_met or composite or plain or op._opname in ALLOCATIONS:
            return super().__torch_dispatch__(op, types, args, kwargs)

        is_large = any(x.numel() > LARGE for x in inputs) or torch.cuda.is_current_stream_capturing()
        if op.namespace == "specforce":
            if not is_large:
                return by_definition(op, given)
            with self:
                return op.redispatch(DispatchKeySet(DispatchKey.CUDA), *args, **kwargs)
        if not (is_large or op._opname in ALWAYS_HOLLOW) or op._opname == "_local_scalar_dense":
            return super().__torch_dispatch__(op, types, args, kwargs)
        if op._opname in PRODUCTS:
            torch.cuda.current_blas_handle()  # torch makes the stream's workspace
        if writes:
            return given[writes[0]]
        return allocated(op, args, kwargs, devices[0] if devices else torch.device("cuda"))


def by_definition(op: OpOverload, given: dict[str, Any]) -> Any:
    aliases = {name: each(on_host, x) for name, x in given.items()}
    values = op(**aliases | ({"backend": "torch"} if "backend" in given else {}))
    result = each(card_like, values)
    store([on_host(x) for x in tensors(result)], values)
    return result


def allocated(op: OpOverload, args: Any, kwargs: Any, device: torch.device) -> Any:
    """Return results of the right shapes and strides."""
    outlines = op(*each(on_meta, list(args)), **{name: each(on_meta, x) for name, x in kwargs.items()})
    if op._opname == "convolution":  # as cuDNN gives it for inputs whose channels are last
        layout = torch.channels_last_3d if outlines.ndim == 5 else torch.channels_last
        outlines = torch.empty_like(outlines, memory_format=layout)

    def allocate(outline: Any) -> Any:
        if not isinstance(outline, Tensor):
            return outline
        x = torch.empty_strided(outline.shape, outline.stride(), dtype=outline.dtype, device=device)
        if x.numel() <= LARGE:
            on_host(x).fill_(args[1] if op._opname == "full" else op._opname in TRUE_IF_HOLLOW)
        return x

    return each(allocate, outlines)


def install() -> None:
    triton.runtime.jit.JITFunction.run = lambda *args, **kwargs: None
    Tape.writes = Tape.reads = Tape.replay = lambda *args, **kwargs: None
    fake_cuda.install(HollowCard)
