"""The host's side of a split attention launch: its grid, its partial results and their merge."""

import contextvars
from typing import Any

import torch
import triton
from torch import Tensor

from .. import target
from ..common import LOG2_E, cdiv, dense, power_of_two, strides
from .merge import MERGE_ROWS, attention_merge_kernel
from .plan import Tiles, split_capacity


# fmt: off
def launch_jobs(
    kernel: Any, tiles: Tiles, own: dict[str, Any],
    q: Tensor, k_cache: Tensor, v_cache: Tensor, out: Tensor, scale: float, *,
    kv_len: Tensor | None = None, q_len: Tensor | None = None, index: Tensor | None = None, packed: bool = False,
    last_key_bias: Tensor | None = None, cache_index: Tensor | None = None, lse: Tensor | None = None,
) -> None:
    """Write the attention of each video's first `q_len` rows to `out`, and leave its other rows alone.

    own:     the arguments that only this kernel takes
    index:   contiguous [B, N]; the rows are then those that it lists first
    packed:  q and out are [1, N, H, D] and hold the videos' rows one after another
    lse:     float32 [B, H, N], which gets the same rows' natural log-sum-exps
    """
    if q.numel() == 0:
        return
    _, N, H, D = q.shape
    B = len(q if q_len is None else q_len)
    caches, S, kv_heads, _ = k_cache.shape
    q_len, kv_len, bias, cache_index = map(dense, (q_len, kv_len, last_key_bias, cache_index))
    lanes = target.current().sms * tiles.resident
    most = cdiv(N, tiles.rows) + B - 1 if packed else cdiv(N, tiles.rows) * B
    fewest = most if q_len is None else cdiv(N, tiles.rows) if packed else 1
    capacity = split_capacity(fewest, most, H, S, tiles.keys, lanes, tiles.job_cost)
    partial = q.new_empty((capacity, tiles.rows, D), dtype=torch.float32)
    partial_lse = q.new_empty((capacity, tiles.rows), dtype=torch.float32)

    results = out, strides(out), q_len, kv_len, index, partial, partial_lse, lse, strides(lse)
    shared = *results, B, N, S, H, lanes, capacity
    constants = {"PACKED": packed, "D": D, "BM": tiles.rows, "BN": tiles.keys, "OVERHEAD": tiles.job_cost}
    constants |= {"BD": max(16, power_of_two(D)), "VIDEOS": max(2, power_of_two(B))}  # tensor cores need 16 columns

    # Descriptors need scratch memory. Triton keeps its allocator in a context variable: a copy spares the caller's.
    context = contextvars.copy_context()
    context.run(triton.set_allocator, lambda size, alignment, stream: q.new_empty(size, dtype=torch.int8))
    context.run(
        kernel[(max(most * H, capacity),)],
        q, strides(q), k_cache, strides(k_cache), v_cache, strides(v_cache), bias, cache_index, caches,
        abs(scale) * LOG2_E.value, *shared,
        NEGATE=scale < 0, GROUP=H // kv_heads, **constants, **own, num_warps=tiles.warps, enable_fp_fusion=True,
    )
    if capacity:
        attention_merge_kernel[min(most * H, capacity // 2), tiles.rows // MERGE_ROWS.value](*shared, **constants)
