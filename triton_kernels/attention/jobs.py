"""The host's side of a split attention launch: its grid, its partial results and their merge."""

import contextvars
from typing import Any

import torch
import triton
from torch import Tensor

from .. import target
from ..common import LOG2_E, cdiv, dense, power_of_two, strides
from .merge import MERGE_ROWS, attention_merge_kernel
from .plan import MAX_SPLITS, MAX_WAVES, Tiles, split_capacity
from .ranges import EDGES, list_blocks_kernel


# fmt: off
def launch_jobs(
    kernel: Any, tiles: Tiles, own: dict[str, Any],
    q: Tensor, k_cache: Tensor, v_cache: Tensor, out: Tensor, scale: float, *,
    kv_len: Tensor | None = None, q_len: Tensor | None = None, index: Tensor | None = None, packed: bool = False,
    last_key_bias: Tensor | None = None, cache_index: Tensor | None = None, lse: Tensor | None = None,
    key_ranges: Tensor | None = None,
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
    constants = {"BM": tiles.rows, "BN": tiles.keys, "VIDEOS": max(2, power_of_two(B)), "OVERHEAD": tiles.job_cost}
    lists = parts = None
    room = EDGES.value + S // tiles.keys
    if key_ranges is not None:
        capacity = max(capacity, min(2 * most * H, MAX_WAVES * lanes))  # uneven heads need splits, though even ones fit
        lists = q.new_empty((B, H, room, 2), dtype=torch.int32)
        parts = q.new_empty(H + 1 + H * MAX_SPLITS.value, dtype=torch.int32)
        list_blocks_kernel[(B * H + 1,)](
            key_ranges, strides(key_ranges.expand(B, H, -1, 2)), key_ranges.shape[2], lists, room, parts,
            q_len, kv_len, cache_index, caches, B, N, S, H, lanes, capacity, HEADS=power_of_two(H + 1),
            ALIGN=16 if k_cache.dtype == torch.int8 else 1, **constants,  # 8-bit values are stored in groups of 16
        )
    partial = q.new_empty((capacity, tiles.rows, D), dtype=torch.float32)
    partial_lse = q.new_empty((capacity, tiles.rows), dtype=torch.float32)
    results = out, strides(out), q_len, kv_len, index, partial, partial_lse, lse, strides(lse), parts
    shared: Any = (*results, B, N, S, H, lanes, capacity)
    constants |= {"PACKED": packed, "D": D, "BD": max(16, power_of_two(D))}  # tensor cores need 16 columns

    # Descriptors need scratch memory. Triton keeps its allocator in a context variable: a copy spares the caller's.
    context = contextvars.copy_context()
    context.run(triton.set_allocator, lambda size, alignment, stream: q.new_empty(size, dtype=torch.int8))
    context.run(
        kernel[(max(most * H, capacity),)],
        q, strides(q), k_cache, strides(k_cache), v_cache, strides(v_cache), bias, cache_index, caches, lists, room,
        max(abs(scale) * LOG2_E.value, 1e-30), *shared,  # a masked product is -inf, which a scale of 0 would make NaN
        NEGATE=scale < 0, GROUP=H // kv_heads, **constants, **own, num_warps=tiles.warps, enable_fp_fusion=True,
    )
    if capacity:
        units = min(most * H, capacity if parts is not None else capacity // 2)
        attention_merge_kernel[units, tiles.rows // MERGE_ROWS.value](*shared, **constants)
