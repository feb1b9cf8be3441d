"""The host side of a split-K attention launch: its grid, its lists of key blocks, and its partial results."""

import contextvars
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
import triton
from torch import Tensor

from .. import target
from ..common import LOG2_E, cdiv, dense, power_of_two, strides
from .merge import MERGE_ROWS, attention_merge_kernel
from .plan import MAX_SPLITS, MAX_WAVES, Tiles, split_capacity
from .ranges import EDGES, list_blocks_kernel

if TYPE_CHECKING:
    from specforce.ops.attention.call import AttentionCall

ALIGNED = 4  # int32 words in 16 bytes. Triton would compile another kernel for a pointer off such a bound


class LaunchSize(NamedTuple):
    """The launch's bounds as the host knows them. `list_blocks_kernel` and the attention kernel must share them."""

    videos: int
    most_tiles: int  # an upper bound on the tiles of rows
    resident_ctas: int  # the programs that fit on the GPU at once
    capacity: int  # the most jobs, if the keys are split; else 0
    constants: dict[str, int]


def launch_size(call: "AttentionCall", tiles: Tiles, has_ranges: bool) -> LaunchSize:
    """Bound a call's tiles and jobs from its shapes alone, without reading the lengths on the device."""
    _, N, H, _ = call.q.shape
    S = call.k_cache.shape[1]
    B = len(call.q if call.q_len is None else call.q_len)
    resident_ctas = target.current().sms * tiles.resident

    # The fewest and the most tiles of rows that the counts on the device can make.
    full = cdiv(N, tiles.rows)
    if call.packed:
        fewest, most = full, full + B - 1
    elif call.q_len is None:
        fewest, most = full * B, full * B
    else:
        fewest, most = 1, full * B
    capacity = split_capacity(fewest, most, H, S, tiles.keys, resident_ctas, tiles.job_cost)
    if has_ranges:  # heads with unequal key counts may need splits where equal ones would not
        capacity = max(capacity, min(2 * most * H, MAX_WAVES * resident_ctas))
    constants = {"BM": tiles.rows, "BN": tiles.keys, "VIDEOS": max(2, power_of_two(B)), "OVERHEAD": tiles.job_cost}
    return LaunchSize(B, most, resident_ctas, capacity, constants)


def _list_size(tiles: Tiles, S: int) -> int:
    """Return how many entries one head's list of key blocks can hold."""
    return EDGES.value + S // tiles.keys


def _parts_words(H: int) -> int:
    """Return the int32 words in the table `parts` of `ranges.py`, padded for alignment."""
    return cdiv(H + 1 + H * MAX_SPLITS.value, ALIGNED) * ALIGNED


def new_block_lists(tiles: Tiles, layers: int, B: int, H: int, k_cache: Tensor) -> Tensor:
    """Allocate int32 [layers, words]: for each layer, the table `parts` of `ranges.py`, then each head's list."""
    list_words = B * H * 2 * _list_size(tiles, k_cache.shape[1])
    return k_cache.new_empty((layers, _parts_words(H) + cdiv(list_words, ALIGNED) * ALIGNED), dtype=torch.int32)


# fmt: off
def list_blocks(call: "AttentionCall", tiles: Tiles, key_ranges: Tensor, block_lists: Tensor) -> None:
    """Fill `block_lists` from the ranges [layers, B or 1, H or 1, R, 2] of calls that differ in nothing else."""
    _, N, H, _ = call.q.shape
    cache_entries, S = call.k_cache.shape[:2]
    size = launch_size(call, tiles, has_ranges=True)
    B = size.videos
    list_blocks_kernel[B * H + 1, len(key_ranges)](
        key_ranges, key_ranges.stride(0), strides(key_ranges[0].expand(B, H, -1, 2)), key_ranges.shape[3],
        block_lists[:, _parts_words(H) :], _list_size(tiles, S), block_lists, block_lists.stride(0),
        dense(call.q_len), dense(call.kv_len), dense(call.cache_index), cache_entries,
        B, N, S, H, size.resident_ctas, size.capacity,
        ALIGN=16 if call.k_cache.dtype == torch.int8 else 1,  # 8-bit values are stored in groups of 16
        HEADS=power_of_two(H + 1), **size.constants,
    )


def launch_jobs(kernel: Any, call: "AttentionCall", out: Tensor, tiles: Tiles, **own: Any) -> Tensor:
    """Launch an attention kernel, then combine its partial results if the keys may be split. Return `out`.

    `own` holds the arguments that only this kernel takes.
    """
    q = call.q
    if q.numel() == 0:
        return out
    _, N, H, D = q.shape
    cache_entries, S, kv_heads, _ = call.k_cache.shape
    B, most, resident_ctas, capacity, constants = launch_size(call, tiles, call.key_ranges is not None)
    parts = call.block_lists
    if call.key_ranges is not None and parts is None:
        one_layer = new_block_lists(tiles, 1, B, H, call.k_cache)
        list_blocks(call, tiles, call.key_ranges[None], one_layer)
        parts = one_layer[0]
    lists = None if parts is None else parts[_parts_words(H) :]
    partial = q.new_empty((capacity, tiles.rows, D), dtype=torch.float32)
    partial_lse = q.new_empty((capacity, tiles.rows), dtype=torch.float32)
    shared: Any = (  # the arguments that both kernels take
        out, strides(out), dense(call.q_len), dense(call.kv_len), call.row_index,
        partial, partial_lse, call.lse, strides(call.lse), parts,
        B, N, S, H, resident_ctas, capacity,
    )
    constants |= {"PACKED": call.packed, "D": D, "BD": max(16, power_of_two(D))}  # tensor cores need 16 columns
    scale = max(abs(call.scale) * LOG2_E.value, 1e-30)  # a masked product is -inf, which a scale of 0 would make NaN

    # Descriptors need scratch memory. Triton keeps its allocator in a context variable: a copy spares the caller's.
    context = contextvars.copy_context()
    context.run(triton.set_allocator, lambda size, alignment, stream: q.new_empty(size, dtype=torch.int8))
    context.run(
        kernel[(max(most * H, capacity),)],
        q, strides(q), call.k_cache, strides(call.k_cache), call.v_cache, strides(call.v_cache),
        dense(call.last_key_bias), dense(call.cache_index), cache_entries, lists, _list_size(tiles, S), scale, *shared,
        NEGATE=call.scale < 0, GROUP=H // kv_heads, **constants, **own, num_warps=tiles.warps, enable_fp_fusion=True,
    )
    if capacity:
        units = min(most * H, capacity if parts is not None else capacity // 2)
        attention_merge_kernel[units, tiles.rows // MERGE_ROWS.value](*shared, **constants)
    return out
