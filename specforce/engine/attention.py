"""Attention in the engine: the choice of a kernel for each segment, and the call in each layer."""

import torch
from torch import Tensor

from ..ops.attention.call import AttentionCall
from ..ops.attention.choice import choose
from ..ops.attention.operators import attend_segment, segment_call
from ..ops.attention.registry import KERNELS
from .layout import Layout
from .segments import AttentionPlan, Segment, on_device


def plan_attention(segment: Segment, layout: Layout) -> AttentionPlan:
    """Choose a segment's attention kernel, once a pass. Put the lengths where that kernel reads them."""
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
    can_split = kernels.backend == "triton" and layout.history.has_fixed_lengths  # a Triton kernel combines splits
    splits = choice.splits or 0
    return AttentionPlan(name, keys, splits if can_split else min(splits, 1))


def by_video(k: Tensor, counts: Tensor | None) -> tuple[int, int, int, int]:
    """Return the shape in which the attention operators take a segment's rows. With `counts` they stay packed."""
    B, _, H, D = k.shape
    return B if counts is None else 1, -1, H, D


def attend(segment: Segment, layer: int, q: Tensor, k_cache: Tensor, v_cache: Tensor, out: Tensor | None) -> Tensor:
    """Attend from a segment's packed rows with its chosen kernel. Return [1, N, width], in `out` if that is given."""
    plan = segment.attention
    videos, _, H, D = shape = by_video(k_cache, segment.counts)
    if q.numel() == 0 and KERNELS[plan.kernel].host_lengths:  # other libraries refuse an empty q
        return q.new_empty((1, 0, H * D))
    key_ranges, block_lists = segment.key_ranges(layer, q) if segment.key_ranges else (None, None)
    q_copies = None
    if plan.splits:  # the cache's write has left q once for each split
        q_copies = q.view(videos * plan.splits, -1, H, D)
        q = q_copies[:videos]
    call = segment_call(
        q.view(shape),
        k_cache,
        v_cache,
        q_len=segment.counts,
        q_copies=q_copies,
        key_ranges=key_ranges,
        block_lists=block_lists,
        out=None if out is None else out.view(shape),
    )
    if isinstance(plan.kv_len, Tensor):
        result = attend_segment(plan.kernel, call._replace(kv_len=plan.kv_len))
    elif isinstance(plan.kv_len, int):
        live = slice(plan.kv_len)
        result = attend_segment(plan.kernel, call._replace(k_cache=k_cache[:, live], v_cache=v_cache[:, live]))
    else:
        result = _attend_each_video(plan, plan.kv_len, call)
    return result.view(1, -1, H * D) if out is None else out


def _attend_each_video(plan: AttentionPlan, kv_lens: tuple[int, ...], call: AttentionCall) -> Tensor:
    """Run a ragged batch on a kernel that takes its lengths from the shapes: one call for each video."""
    assert plan.video_rows is not None
    out = call.new_out()
    queries = call.q.flatten(0, 1)[None].split(plan.video_rows, 1)
    results = out.flatten(0, 1)[None].split(plan.video_rows, 1)
    for video, kv_len in enumerate(kv_lens):
        if plan.video_rows[video] == 0:
            continue
        one = slice(video, video + 1)
        own = segment_call(
            queries[video],
            call.k_cache[one, :kv_len],
            call.v_cache[one, :kv_len],
            key_ranges=None if call.key_ranges is None else call.key_ranges[one],
            out=results[video],
        )
        attend_segment(plan.kernel, own)
    return out
