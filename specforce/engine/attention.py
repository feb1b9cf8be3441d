"""Attention in the engine: the plan of one segment, and the call in each layer."""

import torch
from torch import Tensor

from ..ops.attention.registry import KERNELS, choose
from .layout import Layout
from .segments import OPS, AttentionPlan, Segment, on_device


def plan_attention(segment: Segment, layout: Layout) -> AttentionPlan:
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


def by_video(k: Tensor, counts: Tensor | None) -> tuple[int, int, int, int]:
    """The shape in which the attention operators take a segment's rows. With `counts` they stay packed."""
    B, _, H, D = k.shape
    return B if counts is None else 1, -1, H, D


def attend_rows(
    kernel: str,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out: Tensor | None,
    kv_len: Tensor | None = None,
    counts: Tensor | None = None,
    splits: int = 0,
    ranges: Tensor | None = None,
    block_lists: Tensor | None = None,
) -> Tensor:
    """From packed rows to packed rows [1, N, width], which are `out` if that is given."""
    videos, _, H, D = by_video(k, counts)
    if q.numel() == 0 and KERNELS[kernel].host_lengths:  # other libraries refuse an empty q
        return q.new_empty((1, 0, H * D))
    q = q.view(videos * max(splits, 1), -1, H, D)
    heads = None if out is None else out.view(videos, -1, H, D)
    result = OPS.segment_attention.default(q, k, v, kv_len, counts, splits, kernel, heads, ranges, block_lists)
    return result.view(1, -1, H * D) if out is None else out
