"""Attention in the engine: which kernels a rollout may use, the plan of one segment, and the call in each layer."""

from typing import TYPE_CHECKING, NamedTuple

import torch
from torch import Tensor

from ..ops.attention.builtin import CUDNN, HOPPER, TORCH, TRITON, check_kernel
from ..ops.attention.registry import KERNELS, AttentionKernel, choose, find_kernel
from ..ops.backends import pick_backend
from ..ops.tuning import BUCKET
from .generator import Generator, traits_of
from .segments import OPS, AttentionPlan, Segment, on_device

if TYPE_CHECKING:
    from .layout import Layout


class Kernels(NamedTuple):
    backend: str  # of the row-wise ops: "triton" or "torch"
    attention: AttentionKernel
    alternatives: tuple[AttentionKernel, ...]  # they take the shapes on which they are faster than `attention`
    text_attention: AttentionKernel  # takes lengths on the device and a bias
    cache_dtype: torch.dtype
    cache_backend: str  # of the cache's own ops: `backend`, unless an 8-bit cache runs on its definition


def resolve_kernels(model: Generator, backend: str = "auto", attention: str = "auto") -> Kernels:
    """A kernel that was named is checked here, so that it runs or the call raises."""
    head_dim = model.config.head_dim
    row_backend = pick_backend(backend, model.device)
    if backend == "triton" and not TRITON.takes_head_dim(head_dim):
        raise ValueError(f"backend='triton' takes heads of {TRITON.head_dims_text}; the model's are {head_dim}")
    default = TRITON if row_backend == "triton" and TRITON.takes_head_dim(head_dim) else TORCH
    chosen = default if attention == "auto" else find_kernel(attention, "attention")
    if chosen.cache != "float" and traits_of(model).rope_split:
        raise ValueError(f"{type(model).__name__} takes no attention={attention!r}, whose scales follow Wan's RoPE")

    cache_dtype = chosen.cache_dtype or model.dtype
    sample = torch.empty((1, BUCKET, model.config.num_heads, head_dim), dtype=cache_dtype, device=model.device)
    cache_backend = row_backend
    if chosen.on_card is not None:
        if backend == "triton" or (row_backend == "triton" and chosen.on_card.takes(sample, sample, sample)):
            chosen = chosen.on_card
        else:
            cache_backend = "torch"
    if chosen is not default:
        check_kernel(chosen, "attention", sample, sample, sample)
    others = (HOPPER, CUDNN) if backend == attention == "auto" and chosen is TRITON else ()
    alternatives = tuple(kernel for kernel in others if kernel.takes(sample, sample, sample))
    return Kernels(row_backend, chosen, alternatives, default, cache_dtype, cache_backend)


def plan_attention(segment: Segment, layout: "Layout") -> AttentionPlan:
    """Once a pass. A kernel gets its lengths where its entry in the registry says that it reads them."""
    kernels = layout.kernels
    keys = segment.kv_lens[0]
    is_ragged = layout.batch > 1 and (segment.active is not None or len(set(segment.kv_lens)) > 1)
    is_whole = segment.ages is None or not layout.policies(segment.clean)
    is_recurring = is_whole and not is_ragged and layout.is_worth_a_plan(keys, is_dense=segment.active is None)
    offered = [kernels.attention, *(other for other in kernels.alternatives if is_recurring or not other.host_lengths)]

    shape = layout.batch, segment.rows // layout.batch, layout.heads, 2 * segment.cos.shape[2]
    choice = choose(layout.device, kernels.cache_dtype, shape, keys, tuple(kernel.name for kernel in offered))
    name = choice.backend
    if not KERNELS[name].host_lengths:
        return AttentionPlan(name, on_device(segment.kv_lens, layout.device, torch.int32))
    if is_ragged:
        return AttentionPlan(name, segment.kv_lens, video_rows=segment.video_rows())
    can_split = kernels.backend == "triton" and layout.history.has_fixed_lengths  # a Triton kernel joins the splits
    splits = choice.splits or 0
    return AttentionPlan(name, keys, splits if can_split else min(splits, 1))


def attend_rows(
    kernel: str,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out: Tensor | None,
    kv_len: Tensor | None = None,
    counts: Tensor | None = None,
    bias: Tensor | None = None,
    splits: int = 0,
    ranges: Tensor | None = None,
) -> Tensor:
    """From packed rows to packed rows [1, N, width], which are `out` if that is given."""
    B, _, H, D = k.shape
    videos = B if counts is None else 1
    if q.numel() == 0 and KERNELS[kernel].host_lengths:  # other libraries refuse an empty q
        return q.new_empty((1, 0, H * D))
    q = q.view(videos * max(splits, 1), -1, H, D)
    heads = None if out is None else out.view(videos, -1, H, D)
    result = OPS.segment_attention.default(q, k, v, kv_len, counts, bias, splits, kernel, heads, ranges)
    return result.view(1, -1, H * D) if out is None else out
