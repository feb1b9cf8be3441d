"""8-bit attention on the inputs of an `active_attention` case, so that it is timed and checked beside the others."""

from collections.abc import Callable

import torch
from torch import Tensor

from ..ops.int8_cache import Int8Store

INT8_TOLERANCE = 0.05  # against float64 on Gaussian data, where rounding alone costs 0.04


def filled_store(k_cache: Tensor, v_cache: Tensor, backend: str) -> Int8Store:
    """One layer that holds these keys and values [B, S, H, D]."""
    B, S, H, D = k_cache.shape
    store = Int8Store(1, (B, S, H, D), k_cache.dtype, k_cache.device)
    store.begin_video()
    slots = torch.arange(B * S, device=k_cache.device)[None]
    cos = k_cache.new_ones((1, B * S, D // 2), dtype=torch.float32)
    k, v = (x.reshape(1, B * S, H, D) for x in (k_cache, v_cache))
    store.store(0, (k, k, v), (slots, cos, torch.zeros_like(cos)), (None, None, 0.0), backend, sets_scales=slots[0, :B])
    return store


def int8_call(q: Tensor, k_cache: Tensor, v_cache: Tensor, backend: str) -> Callable[[], Tensor]:
    """Attention alone: the cache is written beforehand. "triton" is the Hopper kernel, and "torch" its definition."""
    store = filled_store(k_cache, v_cache, backend)
    kv_len = q.new_full((len(q),), k_cache.shape[1], dtype=torch.int32)
    return lambda: store.attention(0, q.flatten(0, 1)[None], kv_len, None, None, backend).view(q.shape)
