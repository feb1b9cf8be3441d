"""The attention kernels by name, each with what it can do."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .call import AttentionCall


class AttentionKernel(NamedTuple):
    """An entry of the registry: an attention kernel's function, and what it can do."""

    name: str
    function: Callable[[AttentionCall], Tensor]  # returns the call's `out`, if it has one
    problem: Callable[[Tensor, Tensor, Tensor], str | None] = lambda *_: None  # why it cannot take such q, k and v
    host_lengths: bool = False  # it needs each video's row and key counts on the host
    reads_back: bool = False  # it reads those counts from the device itself, which no CUDA graph can capture
    head_dims: Sequence[int] | None = None  # None takes any
    cache_dtype: torch.dtype | None = None  # None is the model's
    plans_by_shape: bool = False  # each new shape needs a cuDNN plan, so the engine rounds row counts up
    custom: bool = False  # it comes from `register_attention`
    # The kind of KV cache that it reads. Any other kind runs attention itself, through no public op.
    cache: str = "float"
    capturable: bool = True
    # If this is a reference implementation, the kernel that replaces it on a GPU.
    on_gpu: "AttentionKernel | None" = None
    takes_ranges: bool = False  # it takes `key_ranges`; on a cache of floats, also `lse`, `cache_index` and GQA
    tiles: Callable[[Tensor], Any] | None = None  # the `Tiles` that it runs such a q in, if it reads `block_lists`

    @property
    def head_dims_text(self) -> str:
        dims = self.head_dims
        return f"({dims[0]}, {dims[1]}, ..., {dims[-1]})" if isinstance(dims, range) else str(dims)

    def takes_head_dim(self, head_dim: int) -> bool:
        return self.head_dims is None or head_dim in self.head_dims

    def takes(self, q: Tensor, k: Tensor, v: Tensor) -> bool:
        return self.takes_head_dim(q.shape[3]) and self.problem(q, k, v) is None


KERNELS: dict[str, AttentionKernel] = {}


def add_kernel(kernel: AttentionKernel) -> AttentionKernel:
    KERNELS[kernel.name] = kernel
    return kernel


def find_kernel(name: str, argument: str) -> AttentionKernel:
    """Return the registered kernel of this name. `argument` is the keyword by which the caller named it."""
    if not isinstance(name, str) or name not in KERNELS:
        raise ValueError(f"{argument} must be one of auto, {', '.join(KERNELS)}; got {name!r}")
    return KERNELS[name]


def deliver(result: Tensor, out: Tensor | None) -> Tensor:
    """Copy a result that a kernel allocated itself into `out`, if there is one, and return it."""
    return result if out is None else out.copy_(result)
