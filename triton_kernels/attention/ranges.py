"""Key ranges: a small launch lists each head's blocks of keys, and gives heads with more blocks more splits.

A range is cut into blocks from its end, and a block is listed as its slots [begin, end). An edge is a block that needs
a mask or the bias. A head's list holds its edges before the entry EDGES and its whole blocks from there on, so the
attention kernels' main loops need no mask. Entry 0 has the list's own bounds, and the last key's block comes first.

A part is one split of one head. The table `parts` holds each head's first part, the count of all parts, and then each
part's head.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from ..common import find_cache, loop
from .plan import MAX_SPLITS, pick, quickest, read_lengths

RANGES = tl.constexpr(16)
EDGES = tl.constexpr(1 + 2 * RANGES.value)


class KeyRanges(NamedTuple):
    """One layer's ranges [B, H, R, 2]."""

    ptr: Any
    stride: Any
    R: Any
    H: Any


@triton.jit
def count_parts(parts_ptr, H, splits):
    return H * splits if parts_ptr is None else tl.load(parts_ptr + H)


@triton.jit
def head_parts(parts_ptr, head, splits):
    """Return a head's first part and its count of splits. Without ranges, every head has `splits`."""
    if parts_ptr is None:
        return head * splits, splits
    else:
        first = tl.load(parts_ptr + head)
        return first, tl.load(parts_ptr + head + 1) - first


@triton.jit
def find_part(parts_ptr, part, H, splits):
    """Return a part's head, its number among that head's splits, and the head's count of splits."""
    head = part // splits if parts_ptr is None else tl.load(parts_ptr + H + 1 + part)
    first, splits = head_parts(parts_ptr, head, splits)
    return head.to(tl.int64), part - first, splits


@triton.jit
def open_list(list_ptr, split, splits):
    """Return a pointer to a split's first entry in a head's list, its count of edges, and its count of all blocks.

    The splits of a head take the list's entries round-robin.
    """
    first = tl.load(list_ptr) + split
    round_up = splits - 1 - first
    return list_ptr + 2 * first, (round_up + EDGES) // splits, (round_up + tl.load(list_ptr + 1)) // splits


@triton.jit
def read_block(entry_ptr, step, splits):
    entry_ptr += 2 * splits * step
    return tl.load(entry_ptr), tl.load(entry_ptr + 1)


@triton.jit
def cut_ranges(source, video, heads, kv_len, BN: tl.constexpr, ALIGN: tl.constexpr):
    """Load the key ranges of these heads, clamped to `kv_len`.

    Return four tensors [heads, RANGES]: the starts, the stops, the stops rounded up to ALIGN, and the counts of blocks.
    """
    ranges_ptr, stride, R, H = source
    numbers = tl.arange(0, RANGES)[None, :]
    pointers = ranges_ptr + video.to(tl.int64) * stride[0] + heads * stride[1] + numbers * stride[2]
    exists = (heads < H) & (numbers < R)
    starts = tl.minimum(tl.maximum(tl.load(pointers, exists, 0), 0), kv_len).to(tl.int32)
    stops = tl.minimum(tl.maximum(tl.load(pointers + stride[3], exists, 0), 0), kv_len).to(tl.int32)
    tops = tl.cdiv(stops, ALIGN) * ALIGN
    return starts, stops, tops, tl.where(starts < stops, tl.cdiv(tops - starts, BN), 0)


# fmt: off
@triton.jit(
    do_not_specialize=[
        "layer_stride", "R", "list_size", "layer_words", "cache_entries",
        "B", "N", "S", "H", "resident_ctas", "capacity",
    ]
)
def list_blocks_kernel(
    ranges_ptr, layer_stride, ranges_stride, R, lists_ptr, list_size, parts_ptr, layer_words,
    q_len_ptr, kv_len_ptr, cache_index_ptr, cache_entries,
    B, N, S, H, resident_ctas, capacity, ALIGN: tl.constexpr, HEADS: tl.constexpr,
    BM: tl.constexpr, BN: tl.constexpr, VIDEOS: tl.constexpr, OVERHEAD: tl.constexpr,
):
    """List the blocks of keys that one head of one video reads in one layer.

    Axis 0 of the grid has B * H such programs, and one more that fills `parts`. Axis 1 is the layer.

    ranges:        [layers, B, H, R, 2], slots [start, stop). `ranges_stride` has the strides within a layer
    lists, parts:  the outputs, which the module's docstring describes. A layer's lists are [B, H, list_size, 2]
    layer_words:   the int32 words from one layer's lists and parts to the next layer's
    ALIGN:         tiles end on multiples of this many slots: 16 for an 8-bit cache, and otherwise 1
    HEADS:         H + 1, padded to a power of two

    The other parameters must equal those of the attention launch, and `plain.attention_kernel` describes them.
    """
    layer = tl.program_id(1).to(tl.int64)
    lists_ptr += layer * layer_words
    parts_ptr += layer * layer_words
    source = KeyRanges(ranges_ptr + layer * layer_stride, ranges_stride, R, H)
    kv_lens = read_lengths(kv_len_ptr, S, B, VIDEOS)
    if tl.program_id(0) == B * H:  # the last program gives each head splits of about one size
        heads = tl.arange(0, HEADS)[:, None]
        blocks = tl.zeros((HEADS, 1), tl.int32)
        for b in loop(0, B):
            own = cut_ranges(source, tl.cast(b, tl.int32), heads, pick(kv_lens, b, VIDEOS), BN, ALIGN)[3]
            blocks = tl.maximum(blocks, tl.sum(own, 1, keep_dims=True))
        blocks = tl.where(heads < H, tl.maximum(blocks, 1), 0)
        numbers = tl.arange(0, MAX_SPLITS)
        shares = tl.cdiv(tl.max(blocks), 1 + numbers)
        jobs = tl.sum(tl.cdiv(read_lengths(q_len_ptr, N, B, VIDEOS), BM)) * tl.sum(tl.cdiv(blocks, shares[None, :]), 0)
        most = quickest(1 + numbers, jobs, shares * BN, resident_ctas, capacity, OVERHEAD)
        splits = tl.cdiv(blocks, tl.cdiv(tl.max(blocks), most))
        firsts = tl.cumsum(splits, 0) - splits
        tl.store(parts_ptr + heads, firsts, heads <= H)
        tl.store(parts_ptr + H + 1 + firsts + numbers[None, :], heads, numbers[None, :] < splits)
        return

    video = tl.program_id(0) // H
    _, kv_len = find_cache(cache_index_ptr, cache_entries, video, pick(kv_lens, video, VIDEOS))
    head = tl.zeros((1, 1), tl.int32) + tl.program_id(0) % H
    starts, stops, tops, counts = cut_ranges(source, video, head, kv_len, BN, ALIGN)
    list_ptr = lists_ptr + tl.program_id(0).to(tl.int64) * 2 * list_size
    first = tl.full((), EDGES, tl.int32)
    stop = first

    # Ranges are listed by their starts, in whatever order they were given: the Hopper kernel adds the bias only to
    # the block that comes first in the list, which is the last one to be written.
    numbers = tl.arange(0, RANGES)[None, :]
    is_earlier = (starts.T < starts) | ((starts.T == starts) & (numbers.T <= numbers))  # [RANGES, RANGES]
    blocks_through = tl.sum(tl.where(is_earlier, counts.T, 0), 0, keep_dims=True)
    for done in loop(0, tl.sum(counts), 64):
        later = blocks_through - 1 - (done + tl.arange(0, 64)[:, None])  # blocks of each range after this one
        is_mine = (later >= 0) & (later < counts)
        begins = tl.sum(tl.where(is_mine, tl.maximum(tops - later * BN - BN, starts), 0), 1)
        ends = tl.sum(tl.where(is_mine, tl.minimum(tops - later * BN, stops), 0), 1)
        wholes = ((ends - begins == BN) & (ends < kv_len)).to(tl.int32)
        edges = (ends > 0).to(tl.int32) - wholes
        places = tl.where(edges == 1, first - tl.cumsum(edges, 0), stop + tl.cumsum(wholes, 0) - 1)
        fits = (ends > 0) & (places < list_size)  # only ranges that overlap can run out of room
        tl.store(list_ptr + 2 * places, begins, fits)
        tl.store(list_ptr + 2 * places + 1, ends, fits)
        first -= tl.sum(edges)
        stop += tl.sum(wholes)
    tl.store(list_ptr, first)
    tl.store(list_ptr + 1, tl.minimum(stop, list_size))
