"""The choice of the kernels that a rollout may use."""

from typing import NamedTuple

import torch

from ..ops.attention.builtin import CUDNN, HOPPER, TORCH, TRITON
from ..ops.attention.choice import check_kernel
from ..ops.attention.int8 import takes_kernel
from ..ops.attention.registry import AttentionKernel, find_kernel
from ..ops.backends import pick_backend
from ..ops.tuning import BUCKET, tuning_for
from .generator import Generator, traits_of


class Kernels(NamedTuple):
    """The kernels that one rollout runs on."""

    backend: str  # of the row-wise ops: "triton" or "torch"
    attention: AttentionKernel
    alternatives: tuple[AttentionKernel, ...]  # they take the shapes on which they are faster than `attention`
    text_attention: AttentionKernel  # "triton" or "torch": its name is the backend of `cross_attention`
    cache_dtype: torch.dtype
    cache_backend: str  # the backend of the cache's own ops: `backend`, or "torch" for an 8-bit cache with no kernel


def resolve_kernels(model: Generator, backend: str = "auto", attention: str = "auto") -> Kernels:
    """Resolve `backend` and `attention` for this model. Raise if a kernel that was named cannot run."""
    head_dim = model.config.head_dim
    row_backend = pick_backend(backend, model.device)
    if backend == "triton" and not TRITON.takes_head_dim(head_dim):
        raise ValueError(f"backend='triton' takes heads of {TRITON.head_dims_text}; the model's are {head_dim}")
    default = TRITON if row_backend == "triton" and TRITON.takes_head_dim(head_dim) else TORCH
    if default is TRITON and (problem := tuning_for(model.device).problem("triton")):
        if backend == "triton":
            raise RuntimeError(f"backend='triton' cannot run its attention: {problem}")
        default = TORCH
    chosen = default if attention == "auto" else find_kernel(attention, "attention")
    if chosen.cache != "float" and traits_of(model).rope_split:
        raise ValueError(f"{type(model).__name__} takes no attention={attention!r}, whose scales follow Wan's RoPE")

    cache_dtype = chosen.cache_dtype or model.dtype
    sample = torch.empty((1, BUCKET, model.config.num_heads, head_dim), dtype=cache_dtype, device=model.device)
    cache_backend = row_backend
    if chosen.on_gpu is not None:
        if takes_kernel(backend, model.device):
            chosen = chosen.on_gpu
        else:
            cache_backend = "torch"
    if chosen is not default:
        check_kernel(chosen, "attention", sample, sample, sample)
    others = (HOPPER, CUDNN) if backend == attention == "auto" and chosen is TRITON else ()
    alternatives = tuple(kernel for kernel in others if kernel.takes(sample, sample, sample))
    return Kernels(row_backend, chosen, alternatives, default, cache_dtype, cache_backend)
