"""8-bit attention on the inputs of an `active_attention` case, so that it is timed and checked beside the others."""

from collections.abc import Callable

import torch
from torch import Tensor

from ..engine.int8_cache import Int8Cache
from ..engine.segments import AttentionPlan, Segment

INT8_TOLERANCE = 0.05  # against float64 on Gaussian data, where rounding alone costs 0.04


def filled_cache(k_cache: Tensor, v_cache: Tensor, backend: str) -> tuple[Int8Cache, Segment]:
    """A cache of one layer that holds these keys and values [B, S, H, D], and a segment that attends to them all."""
    B, S, H, D = k_cache.shape
    cache = Int8Cache(1, (B, S, H, D), k_cache.dtype, k_cache.device)
    cache.begin_video()
    slots = torch.arange(B * S, device=k_cache.device)[None]
    cos = k_cache.new_ones((1, B * S, D // 2), dtype=torch.float32)
    plan = AttentionPlan("int8", slots.new_full((B,), S, dtype=torch.int32))
    segment = Segment(
        slots, cos, torch.zeros_like(cos), attention=plan, sets_scales=torch.arange(B, device=slots.device)
    )
    k, v = (x.reshape(1, B * S, H, D) for x in (k_cache, v_cache))
    cache.write(0, segment, (k, k, v), (None, None, 0.0), backend)
    return cache, segment


def int8_call(q: Tensor, k_cache: Tensor, v_cache: Tensor, backend: str) -> Callable[[], Tensor]:
    """Attention alone: the cache is written beforehand. "triton" is the Hopper kernel, and "torch" its definition."""
    cache, segment = filled_cache(k_cache, v_cache, backend)
    return lambda: cache.attend(0, segment, q.flatten(0, 1)[None], None, backend).view(q.shape)
