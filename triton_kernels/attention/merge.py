"""Combine partial results of attention over disjoint keys, weighted by their log-sum-exps.

`attention_merge_kernel` reads them from the scratch of a split-K launch. `merge_parts_kernel` reads them from separate
tensors: cuDNN's, or a caller's.
"""

from collections.abc import Sequence

import triton
import triton.language as tl
from torch import Tensor

from ..common import LOG2_E, at, loop, my_rows, row_launch, store, strides
from .plan import find_rows, read_lengths, split_k_schedule
from .ranges import head_parts

MERGE_ROWS = tl.constexpr(16)
EMPTY_MAX = tl.constexpr(-1e38)  # the maximum of a row without keys: finite, so that the row gives 0 and not NaN


@triton.jit
def in_head(exists, D: tl.constexpr, BD: tl.constexpr):
    """Extend a row mask [rows, 1] to a tile of BD columns, of which a head fills the first D."""
    if D < BD:
        return exists & (tl.arange(0, BD)[None, :] < D)
    else:
        return exists


@triton.jit
def store_lse(ptr, stride, video, head, rows, lse, exists):
    """Convert base-2 log-sum-exps to natural ones, and store them in [B, H, N]."""
    natural = tl.where(lse < EMPTY_MAX / 2, float("-inf"), lse / LOG2_E)
    tl.store(at(ptr, stride, video, head, rows), natural, exists)


@triton.jit
def merge_step(part, lse, row_max, row_sum, acc):
    """Add one part [rows, D], whose log-sum-exp [rows, 1] is in base 2, to a running weighted sum."""
    new_max = tl.maximum(row_max, lse)
    rescale = tl.exp2(row_max - new_max)
    weight = tl.exp2(lse - new_max)
    return new_max, row_sum * rescale + weight, acc * rescale + part * weight


# fmt: off
@triton.jit(do_not_specialize=["B", "N", "S", "H", "resident_ctas", "capacity"])
def attention_merge_kernel(
    out_ptr, out_stride, q_len_ptr, kv_len_ptr, index_ptr, partial_ptr, lse_ptr, out_lse_ptr, out_lse_stride,
    parts_ptr, B, N, S, H, resident_ctas, capacity,
    PACKED: tl.constexpr, D: tl.constexpr, BD: tl.constexpr, BM: tl.constexpr, BN: tl.constexpr, VIDEOS: tl.constexpr,
    OVERHEAD: tl.constexpr,
):
    """Combine the partial results of MERGE_ROWS rows of one head, after a split-K launch.

    Axis 0 of the grid is the (head, tile) pair, and axis 1 is the group of rows within the tile. A program recomputes
    the attention kernel's schedule, and returns at once if its head was not split. `plain.attention_kernel` describes
    the parameters.
    """
    q_lens = read_lengths(q_len_ptr, N, B, VIDEOS)
    kv_lens = read_lengths(kv_len_ptr, S, B, VIDEOS)
    tiles, splits = split_k_schedule(q_lens, kv_lens, H, resident_ctas, capacity, BM, BN, OVERHEAD)
    if tl.program_id(0) >= tiles * H:
        return
    tile = tl.program_id(0) % tiles
    head = tl.program_id(0) // tiles
    first, splits = head_parts(parts_ptr, head, splits)
    if splits == 1:
        return

    within = tl.program_id(1) * MERGE_ROWS + tl.arange(0, MERGE_ROWS)[:, None]
    video, rows, exists = find_rows(tile, within, q_lens, index_ptr, N, PACKED, BM, VIDEOS)
    columns = tl.arange(0, BD)[None, :]
    inside = in_head(exists, D, BD)

    row_max = tl.full((MERGE_ROWS, 1), float("-inf"), tl.float32)
    row_sum = tl.zeros((MERGE_ROWS, 1), tl.float32)
    acc = tl.zeros((MERGE_ROWS, BD), tl.float32)
    for split in loop(0, splits, num_stages=4):
        theirs = ((first + split) * tiles + tile) * BM + within
        part = tl.load(partial_ptr + theirs * D + columns, inside, 0.0)  # [MERGE_ROWS, BD]
        row_max, row_sum, acc = merge_step(part, tl.load(lse_ptr + theirs, exists, 0.0), row_max, row_sum, acc)
    store(at(out_ptr, out_stride, video, rows, head) + columns.to(tl.int64) * out_stride[3], acc / row_sum, inside)
    if out_lse_ptr is not None:
        store_lse(out_lse_ptr, out_lse_stride, video, head, rows, row_max + tl.log2(row_sum), exists)


@triton.jit(do_not_specialize=["N", "H"])
def merge_parts_kernel(
    part_ptrs, part_strides, lse_ptrs, lse_strides, out_ptr, out_stride, out_lse_ptr, out_lse_stride, N, H,
    PARTS: tl.constexpr, WIDTH: tl.constexpr, BLOCK: tl.constexpr, ROWS: tl.constexpr,
):
    """Combine PARTS partial results by their log-sum-exps, for ROWS rows of one head of one video.

    part_ptrs, out:     a tuple of PARTS tensors [B, N, H, WIDTH], and one such tensor
    lse_ptrs, out_lse:  their natural log-sum-exps, each float32 [B, H, N]
    """
    video_head, rows = my_rows(N, ROWS)
    video = video_head // H
    head = video_head % H
    columns = tl.arange(0, BLOCK).to(tl.int64)[None, :]
    inside = (rows < N) & (columns < WIDTH)

    row_max = tl.full((ROWS, 1), EMPTY_MAX, tl.float32)
    row_sum = tl.zeros((ROWS, 1), tl.float32)
    acc = tl.zeros((ROWS, BLOCK), tl.float32)
    for i in tl.static_range(PARTS):
        lse = tl.load(at(lse_ptrs[i], lse_strides[i], video, head, rows), rows < N, 0.0)
        part = tl.load(at(part_ptrs[i], part_strides[i], video, rows, head) + columns * part_strides[i][3], inside, 0.0)
        part = tl.where(lse == float("-inf"), 0.0, part.to(tl.float32))  # a part without keys may hold NaN
        row_max, row_sum, acc = merge_step(part, lse * LOG2_E, row_max, row_sum, acc)

    row_sum = tl.where(row_sum == 0, 1.0, row_sum)
    store(at(out_ptr, out_stride, video, rows, head) + columns * out_stride[3], acc / row_sum, inside)
    store_lse(out_lse_ptr, out_lse_stride, video, head, rows, row_max + tl.log2(row_sum), rows < N)


def merge_parts(parts: Sequence[Tensor], lses: Sequence[Tensor], out: Tensor | None = None) -> tuple[Tensor, Tensor]:
    """Combine partial results [B, N, H, D] by their natural log-sum-exps [B, H, N]. Return `(out, lse)`."""
    out = parts[0].new_empty(parts[0].shape) if out is None else out
    lse = lses[0].new_empty(lses[0].shape)
    if out.numel() == 0:
        return out, lse
    B, N, H, D = out.shape
    grid, options = row_launch(B * H, N, D)
    merge_parts_kernel[grid](
        tuple(parts), tuple(map(strides, parts)), tuple(lses), tuple(map(strides, lses)),
        out, strides(out), lse, strides(lse), N, H, PARTS=len(parts), **options,
    )
    return out, lse
