"""Flash attention of a ragged set of query rows against a KV cache, with split-K so that few rows fill the GPU."""

from typing import TYPE_CHECKING, Any, NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from .. import target
from ..common import IN_INTERPRETER, LOG2_E, at, dot, find_cache, loop, narrow, store, strides
from .int8 import VALUE_GROUP, attend_int8, close_int8, open_int8
from .jobs import launch_jobs
from .merge import EMPTY_MAX, in_head, store_lse
from .plan import Tiles, find_rows, pick, read_lengths, split_k_schedule
from .ranges import count_parts, find_part, open_list, read_block

if TYPE_CHECKING:
    from specforce.ops.attention.call import AttentionCall


class Operands(NamedTuple):
    """The operands that stay the same over one program's loop."""

    q: Any  # [BM, BD]
    k_cache: Any  # from `open_cache`
    k_stride: Any
    v_cache: Any
    v_stride: Any
    scale: Any  # the softmax scale, in base 2


@triton.jit
def uniform(x):
    """Return the int32 `x`, which all threads of a warp hold, in a form that ptxas knows to be uniform.

    ptxas cannot infer that for the result of a sum, and would keep the loop's addresses in per-thread registers.
    """
    if IN_INTERPRETER:
        return x
    else:
        return tl.inline_asm_elementwise("shfl.sync.idx.b32 $0, $1, 0, 31, -1;", "=r,r", [x], tl.int32, False, 1)


@triton.jit
def in_eights(stride):
    """Mark strides as multiples of 8. Triton detects only multiples of 16, and would not vectorise the loads."""
    return stride[0] // 8 * 8, stride[1] // 8 * 8, stride[2] // 8 * 8, stride[3]


# fmt: off
@triton.jit
def open_cache(
    ptr, stride, kv_len, TMA: tl.constexpr, RANGED: tl.constexpr, BN: tl.constexpr, D: tl.constexpr, BD: tl.constexpr,
):
    """Return the pointer or TMA descriptor through which `load_keys` reads one head of one video.

    The descriptor reads zeros outside the valid keys, where the cache may hold NaN.
    """
    if not TMA:
        return ptr
    elif RANGED:  # a window of BN slots from each slot: a tile that begins before its window has zeros there
        return tl.make_tensor_descriptor(ptr, [tl.maximum(kv_len, 1), BN, D], [stride[1], stride[1], 1], [1, BN, BD])
    else:
        return tl.make_tensor_descriptor(ptr, [tl.maximum(kv_len, 1), D], [stride[1], 1], [BN, BD])


@triton.jit
def load_keys(cache, stride, corner, live, TMA: tl.constexpr, BN: tl.constexpr, D: tl.constexpr, BD: tl.constexpr):
    """Load the tile [BN, BD] of keys or values whose `corner` is (slot, 0), or (window, offset, 0) with ranges.

    `live` [BN] masks the keys, and is None if all are valid.
    """
    if TMA:
        return cache.load(corner).reshape(BN, BD)
    else:
        columns = tl.arange(0, BD)[None, :]
        within = tl.arange(0, BN)[:, None].to(tl.int64) * stride[1] + columns.to(tl.int64) * stride[3]
        pointers = cache + tl.cast(corner[0] + corner[1], tl.int64) * stride[1] + within
        if live is not None:
            return tl.load(pointers, in_head(live[:, None], D, BD), 0.0)
        elif D < BD:
            return tl.load(pointers, columns < D, 0.0)
        else:
            return tl.load(pointers)


@triton.jit
def attend(source, state, corner, live, bias, TMA: tl.constexpr, BN: tl.constexpr, D: tl.constexpr, BD: tl.constexpr):
    """Attend to one block of keys, in a cache of floats or of 8 bits."""
    if source.q.dtype == tl.int8:
        return attend_int8(source, state, corner[0] + corner[1], live, BN, D)
    else:
        return attend_floats(source, state, corner, live, bias, TMA, BN, D, BD)


@triton.jit
def attend_floats(
    source, state, corner, live, bias, TMA: tl.constexpr, BN: tl.constexpr, D: tl.constexpr, BD: tl.constexpr,
):
    """Run one step of the online softmax, in base 2. `state` is each row's maximum, sum and accumulator."""
    q, k_cache, k_stride, v_cache, v_stride, scale = source
    row_max, row_sum, acc = state
    qk = dot(q, load_keys(k_cache, k_stride, corner, live, TMA, BN, D, BD).T, None)  # [BM, BN]
    if bias is not None:
        qk = qk * scale + bias[None, :]
        scale = 1.0
    if live is not None:
        qk = tl.where(live[None, :], qk, float("-inf"))
    new_max = tl.maximum(row_max, tl.max(qk, 1) * scale)
    p = tl.exp2(qk * scale - new_max[:, None])  # [BM, BN]
    v = load_keys(v_cache, v_stride, corner, live, TMA, BN, D, BD)  # [BN, BD]
    rescale = tl.exp2(row_max - new_max)  # [BM]
    return new_max, row_sum * rescale + tl.sum(p, 1), dot(narrow(p, v.dtype), v, acc * rescale[:, None])


@triton.jit(do_not_specialize=["B", "N", "S", "H", "resident_ctas", "capacity", "cache_entries", "list_size"])
def attention_kernel(
    q_ptr, q_stride, k_ptr, k_stride, v_ptr, v_stride,
    bias_ptr, cache_index_ptr, cache_entries, lists_ptr, list_size, scale,
    out_ptr, out_stride, q_len_ptr, kv_len_ptr, index_ptr, partial_ptr, lse_ptr, out_lse_ptr, out_lse_stride,
    parts_ptr, B, N, S, H, resident_ctas, capacity, k_scale_ptr, v_scale_ptr,
    PACKED: tl.constexpr, TMA: tl.constexpr, NEGATE: tl.constexpr, GROUP: tl.constexpr, EIGHTS: tl.constexpr,
    D: tl.constexpr, BD: tl.constexpr, BM: tl.constexpr, BN: tl.constexpr, VIDEOS: tl.constexpr, OVERHEAD: tl.constexpr,
):
    """Compute one job: a tile of BM query rows of one head, against one split of the keys.

    The grid is an upper bound. Each program derives the split-K schedule from the lengths on the device, finds its own
    job, and returns at once if there is none.

    q, out:            [B, N, H, D]; if PACKED, [1, N, H, D] with the videos' rows one after another
    k, v:              [cache_entries, S, H / GROUP, D], where GROUP query heads share a KV head
    cache_index:       [B], each video's batch entry in the cache. Without it, video b reads entry b
    q_len, kv_len:     [B], each video's count of rows and of keys. Without a tensor, they are N and S
    index:             [B, N], the rows' places in q and out, if they are not the first `q_len`
    bias:              [B], added to the logit of each video's last key
    scale:             the softmax scale's magnitude times log2(e); NEGATE holds its sign
    lists:             with key ranges, [B, H, list_size, 2]: each head's blocks of keys, as slots [begin, end)
    parts:             with key ranges, each head's share of the splits. `ranges.py` describes both tables
    partial, lse:      scratch for split jobs, [capacity, BM, D] and [capacity, BM], for `attention_merge_kernel`
    out_lse:           [B, H, N], the result's log-sum-exp, if it is wanted
    resident_ctas:     the programs that fit on the GPU at once. The schedule tries to fill whole waves of them
    capacity:          the jobs that the scratch can hold, which limits the split-K factor; 0 forbids splitting
    k_scale, v_scale:  float32 [B, H, D], the scales of an 8-bit cache, which takes no bias
    TMA:               whether the caches are read by TMA
    EIGHTS:            whether all strides but the last are multiples of 8
    BN:                the keys in a tile
    BD, VIDEOS:        D and B, padded to powers of two
    OVERHEAD:          the cost of starting a job, in units of the time for one key
    """
    if EIGHTS:
        q_stride = in_eights(q_stride)
        k_stride = in_eights(k_stride)
        v_stride = in_eights(v_stride)
        out_stride = in_eights(out_stride)
    q_lens = read_lengths(q_len_ptr, N, B, VIDEOS)
    kv_lens = read_lengths(kv_len_ptr, S, B, VIDEOS)
    tiles, splits = split_k_schedule(q_lens, kv_lens, H, resident_ctas, capacity, BM, BN, OVERHEAD)
    tiles = uniform(tiles)
    splits = uniform(splits)
    job = tl.program_id(0)
    if job >= tiles * count_parts(parts_ptr, H, splits):
        return

    # Tiles vary fastest, so programs that run together read the same keys and share them in L2.
    tile = job % tiles
    head, split, splits = find_part(parts_ptr, job // tiles, H, splits)
    video, rows, exists = find_rows(tile, tl.arange(0, BM), q_lens, index_ptr, N, PACKED, BM, VIDEOS)
    cache_entry, kv_len = find_cache(cache_index_ptr, cache_entries, video, pick(kv_lens, video, VIDEOS))
    kv_len = uniform(kv_len)
    columns = tl.arange(0, BD).to(tl.int64)[None, :]
    inside = in_head(exists[:, None], D, BD)
    q = tl.load(at(q_ptr, q_stride, video, rows[:, None], head) + columns * q_stride[3], inside, 0.0)  # [BM, BD]
    if NEGATE:  # the running maximum needs a positive scale
        q = narrow(-q.to(tl.float32), q.dtype)
    k_ptr += cache_entry * k_stride[0] + head // GROUP * k_stride[2]
    v_ptr += cache_entry * v_stride[0] + head // GROUP * v_stride[2]
    if k_scale_ptr is None:
        k_cache = open_cache(k_ptr, k_stride, kv_len, TMA, lists_ptr is not None, BN, D, BD)
        v_cache = open_cache(v_ptr, v_stride, kv_len, TMA, lists_ptr is not None, BN, D, BD)
        source = Operands(q, k_cache, k_stride, v_cache, v_stride, scale)
        acc = tl.zeros((BM, BD), tl.float32)
    else:
        source = open_int8(q, scale, k_ptr, k_stride, k_scale_ptr + (video * H + head) * D, v_ptr, v_stride, kv_len)
        acc = (tl.zeros((BM, D // 2), tl.float32), tl.zeros((BM, D // 2), tl.float32))
    state = (tl.full((BM,), EMPTY_MAX, tl.float32), tl.zeros((BM,), tl.float32), acc)

    if lists_ptr is None:
        share = tl.cdiv(kv_len, BN * splits) * BN
        begin = split * share
        last = (tl.cdiv(kv_len, BN) - 1) * BN  # the only block that needs a mask or the bias stays out of the loop
        for start in loop(begin, tl.minimum(begin + share, last), BN):
            state = attend(source, state, (start, 0), None, None, TMA, BN, D, BD)
        if (begin <= last) & (last < begin + share):
            keys = last + tl.arange(0, BN)
            bias = None if bias_ptr is None else tl.where(keys == kv_len - 1, tl.load(bias_ptr + video) * LOG2_E, 0.0)
            state = attend(source, state, (last, 0), keys < kv_len, bias, TMA, BN, D, BD)
    else:
        entry_ptr, edges, steps = open_list(lists_ptr + (video * H + head) * 2 * list_size, split, splits)
        for step in loop(0, uniform(edges)):
            begin, end = read_block(entry_ptr, step, splits)
            keys = tl.arange(0, BN)
            is_last = keys == kv_len - 1 - (end - BN)
            bias = None if bias_ptr is None else tl.where(is_last, tl.load(bias_ptr + video) * LOG2_E, 0.0)
            if k_scale_ptr is None:
                gap = BN - (end - begin)
                live = keys >= gap
            else:  # the tile ends with a whole group of values
                gap = BN - (tl.cdiv(end, VALUE_GROUP) * VALUE_GROUP - begin)
                live = (keys >= gap) & (keys < gap + end - begin)
            state = attend(source, state, (begin, -gap, 0), live, bias, TMA, BN, D, BD)
        # Read a step ahead: Triton would otherwise spend one of its stages on this load, and not on the keys.
        stride = uniform(2 * splits)
        stop = uniform(steps * stride)
        start = tl.load(entry_ptr + edges * stride, edges < steps, 0)
        for following in loop(uniform(edges * stride) + stride, stop + stride, stride):
            state = attend(source, state, (start, 0, 0), None, None, TMA, BN, D, BD)
            start = tl.load(entry_ptr + following, following < stop, 0)

    row_max, row_sum, acc = state
    if v_scale_ptr is not None:
        acc = close_int8(acc, v_scale_ptr + (video * H + head) * D, BM, D)
    row_sum = tl.where(row_sum == 0, 1.0, row_sum)
    acc *= (1.0 / row_sum)[:, None]
    if splits == 1:
        store(at(out_ptr, out_stride, video, rows[:, None], head) + columns * out_stride[3], acc, inside)
        if out_lse_ptr is not None:
            store_lse(out_lse_ptr, out_lse_stride, video, head, rows, row_max + tl.log2(row_sum), exists)
    else:
        mine = job * BM + tl.arange(0, BM)
        tl.store(partial_ptr + mine[:, None] * D + tl.arange(0, BD)[None, :], acc, inside)
        tl.store(lse_ptr + mine, row_max + tl.log2(row_sum), exists)
# fmt: on


def plain_attention(call: "AttentionCall", tiles: Tiles) -> Tensor:
    """Launch the portable attention kernel with these tiles, and return the result."""
    out = call.new_out()
    steps = [step for x in (call.q, call.k_cache, call.v_cache, out) for step in x.stride()[:3]]
    eights = call.q.shape[3] % 16 == 8 and all(step % 8 == 0 for step in steps)
    by_tma = target.current().uses_tma and suits_tma(call.k_cache) and suits_tma(call.v_cache)
    # It mistakes a stride in elements for one in bytes.
    if target.INTERPRETED and triton.__version__.startswith("3.5."):
        by_tma &= (call.k_cache.stride(1) | call.v_cache.stride(1)) % 16 == 0
    own = {"k_scale_ptr": call.k_scale, "v_scale_ptr": call.v_scale, "TMA": by_tma, "EIGHTS": eights}
    return launch_jobs(attention_kernel, call, out, tiles, **own, num_stages=tiles.stages)


def suits_tma(cache: Tensor) -> bool:
    """Return whether TMA can address each head's [S, D] matrix, which needs contiguous, 16-byte aligned rows."""
    batch, slot, head, column = strides(cache) or ()
    aligned = (cache.data_ptr() | (batch | slot | head) * cache.element_size()) % 16 == 0
    return aligned and column == 1 and slot >= cache.shape[3] and cache.shape[1] > 0
