"""The host's side of a split attention launch: its grid, its lists of key blocks, and its partial results."""

import contextvars
from typing import Any, NamedTuple

import torch
import triton
from torch import Tensor

from .. import target
from ..common import LOG2_E, cdiv, dense, power_of_two, strides
from .merge import MERGE_ROWS, attention_merge_kernel
from .plan import MAX_SPLITS, MAX_WAVES, Tiles, split_capacity
from .ranges import EDGES, list_blocks_kernel

ALIGNED = 4  # int32 words in 16 bytes. Triton would compile another kernel for a pointer off such a bound


class LaunchSize(NamedTuple):
    """What the host knows of a launch, on which the lists of blocks and the attention kernel must agree."""

    videos: int
    most_tiles: int  # of rows
    lanes: int  # programs that are resident at once
    capacity: int  # the most jobs, if the keys are split; else 0
    constants: dict[str, int]


def launch_size(tiles: Tiles, q: Tensor, S: int, q_len: Tensor | None, packed: bool, has_ranges: bool) -> LaunchSize:
    _, N, H, _ = q.shape
    B = len(q if q_len is None else q_len)
    lanes = target.current().sms * tiles.resident
    most = cdiv(N, tiles.rows) + B - 1 if packed else cdiv(N, tiles.rows) * B
    fewest = most if q_len is None else cdiv(N, tiles.rows) if packed else 1
    capacity = split_capacity(fewest, most, H, S, tiles.keys, lanes, tiles.job_cost)
    if has_ranges:  # uneven heads need splits, though even ones fit
        capacity = max(capacity, min(2 * most * H, MAX_WAVES * lanes))
    constants = {"BM": tiles.rows, "BN": tiles.keys, "VIDEOS": max(2, power_of_two(B)), "OVERHEAD": tiles.job_cost}
    return LaunchSize(B, most, lanes, capacity, constants)


def _list_room(tiles: Tiles, S: int) -> int:
    """The entries of one head's list."""
    return EDGES.value + S // tiles.keys


def _parts_words(H: int) -> int:
    return cdiv(H + 1 + H * MAX_SPLITS.value, ALIGNED) * ALIGNED


def new_block_lists(tiles: Tiles, layers: int, B: int, H: int, k_cache: Tensor) -> Tensor:
    """Allocate int32 [layers, words]. A layer's words are the parts of `ranges.py`, and then each head's list."""
    list_words = B * H * 2 * _list_room(tiles, k_cache.shape[1])
    return k_cache.new_empty((layers, _parts_words(H) + cdiv(list_words, ALIGNED) * ALIGNED), dtype=torch.int32)


# fmt: off
def list_blocks(
    tiles: Tiles, q: Tensor, k_cache: Tensor, key_ranges: Tensor, block_lists: Tensor, *,
    kv_len: Tensor | None, q_len: Tensor | None, packed: bool, cache_index: Tensor | None = None,
) -> None:
    """Fill `block_lists` from the ranges [layers, B or 1, H or 1, R, 2] of calls that differ in nothing else."""
    _, N, H, _ = q.shape
    caches, S = k_cache.shape[:2]
    size = launch_size(tiles, q, S, q_len, packed, has_ranges=True)
    B = size.videos
    list_blocks_kernel[B * H + 1, len(key_ranges)](
        key_ranges, key_ranges.stride(0), strides(key_ranges[0].expand(B, H, -1, 2)), key_ranges.shape[3],
        block_lists[:, _parts_words(H) :], _list_room(tiles, S), block_lists, block_lists.stride(0),
        dense(q_len), dense(kv_len), dense(cache_index), caches, B, N, S, H, size.lanes, size.capacity,
        ALIGN=16 if k_cache.dtype == torch.int8 else 1,  # 8-bit values are stored in groups of 16
        HEADS=power_of_two(H + 1), **size.constants,
    )


def launch_jobs(
    kernel: Any, tiles: Tiles, own: dict[str, Any],
    q: Tensor, k_cache: Tensor, v_cache: Tensor, out: Tensor, scale: float, *,
    kv_len: Tensor | None = None, q_len: Tensor | None = None, index: Tensor | None = None, packed: bool = False,
    last_key_bias: Tensor | None = None, cache_index: Tensor | None = None, lse: Tensor | None = None,
    key_ranges: Tensor | None = None, block_lists: Tensor | None = None,
) -> None:
    """Write the attention of each video's first `q_len` rows to `out`, and leave its other rows alone.

    own:          the arguments that only this kernel takes
    index:        contiguous [B, N]; the rows are then those that it lists first
    packed:       q and out are [1, N, H, D] and hold the videos' rows one after another
    lse:          float32 [B, H, N], which gets the same rows' natural log-sum-exps
    block_lists:  what `list_blocks` has made of `key_ranges` for this call, if it has run already
    """
    if q.numel() == 0:
        return
    _, N, H, D = q.shape
    caches, S, kv_heads, _ = k_cache.shape
    q_len, kv_len, bias, cache_index = map(dense, (q_len, kv_len, last_key_bias, cache_index))
    B, most, lanes, capacity, constants = launch_size(tiles, q, S, q_len, packed, key_ranges is not None)
    if key_ranges is not None and block_lists is None:
        one_layer = new_block_lists(tiles, 1, B, H, k_cache)
        lengths: Any = {"kv_len": kv_len, "q_len": q_len, "packed": packed, "cache_index": cache_index}
        list_blocks(tiles, q, k_cache, key_ranges[None], one_layer, **lengths)
        block_lists = one_layer[0]
    parts = block_lists
    lists = None if block_lists is None else block_lists[_parts_words(H) :]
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
        q, strides(q), k_cache, strides(k_cache), v_cache, strides(v_cache), bias, cache_index, caches,
        lists, _list_room(tiles, S),
        max(abs(scale) * LOG2_E.value, 1e-30), *shared,  # a masked product is -inf, which a scale of 0 would make NaN
        NEGATE=scale < 0, GROUP=H // kv_heads, **constants, **own, num_warps=tiles.warps, enable_fp_fusion=True,
    )
    if capacity:
        units = min(most * H, capacity if parts is not None else capacity // 2)
        attention_merge_kernel[units, tiles.rows // MERGE_ROWS.value](*shared, **constants)
