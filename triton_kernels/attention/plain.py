"""Flash attention of a ragged set of rows against a cache, with the keys split so that few rows fill the card."""

from typing import TYPE_CHECKING, Any, NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from .. import target
from ..common import IN_INTERPRETER, LOG2_E, at, dot, find_cache, loop, narrow, store, strides
from .int8 import VALUE_GROUP, attend_int8, close_int8, open_int8
from .jobs import launch_jobs
from .merge import EMPTY_MAX, in_head, store_lse
from .plan import Tiles, find_rows, pick, plan, read_lengths
from .ranges import count_parts, find_part, open_list, read_block

if TYPE_CHECKING:
    from specforce.ops.attention.call import AttentionCall


class Operands(NamedTuple):
    """What stays the same over one program's loop."""

    q: Any  # [BM, BD]
    k_cache: Any  # from `open_cache`
    k_stride: Any
    v_cache: Any
    v_stride: Any
    scale: Any  # the softmax scale, in base 2


@triton.jit
def uniform(x):
    """An int32 that all lanes hold. ptxas cannot tell that of a sum, and would keep the loop's addresses per lane."""
    if IN_INTERPRETER:
        return x
    else:
        return tl.inline_asm_elementwise("shfl.sync.idx.b32 $0, $1, 0, 31, -1;", "=r,r", [x], tl.int32, False, 1)


@triton.jit
def in_eights(stride):
    """The same strides, known to be multiples of 8. Triton notes only multiples of 16, and would load single values."""
    return stride[0] // 8 * 8, stride[1] // 8 * 8, stride[2] // 8 * 8, stride[3]


# fmt: off
@triton.jit
def open_cache(
    ptr, stride, kv_len, TMA: tl.constexpr, RANGED: tl.constexpr, BN: tl.constexpr, D: tl.constexpr, BD: tl.constexpr,
):
    """What `load_keys` reads one head of one video through. TMA reads zeros where the cache may hold NaN."""
    if not TMA:
        return ptr
    elif RANGED:  # a window of BN slots from each slot: a tile that begins before its window has zeros there
        return tl.make_tensor_descriptor(ptr, [tl.maximum(kv_len, 1), BN, D], [stride[1], stride[1], 1], [1, BN, BD])
    else:
        return tl.make_tensor_descriptor(ptr, [tl.maximum(kv_len, 1), D], [stride[1], 1], [BN, BD])


@triton.jit
def load_keys(cache, stride, corner, live, TMA: tl.constexpr, BN: tl.constexpr, D: tl.constexpr, BD: tl.constexpr):
    """The tile [BN, BD] at (slot, 0), or at (window, offset, 0). `live` [BN] is None if all its keys are."""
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
    """One step of the online softmax, in base 2. Its state is each row's maximum, sum and accumulator."""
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


@triton.jit(do_not_specialize=["B", "N", "S", "H", "lanes", "capacity", "caches", "room"])
def attention_kernel(
    q_ptr, q_stride, k_ptr, k_stride, v_ptr, v_stride, bias_ptr, cache_index_ptr, caches, lists_ptr, room, scale,
    out_ptr, out_stride, q_len_ptr, kv_len_ptr, index_ptr, partial_ptr, lse_ptr, out_lse_ptr, out_lse_stride,
    parts_ptr, B, N, S, H, lanes, capacity, k_scale_ptr, v_scale_ptr,
    PACKED: tl.constexpr, TMA: tl.constexpr, NEGATE: tl.constexpr, GROUP: tl.constexpr, EIGHTS: tl.constexpr,
    D: tl.constexpr, BD: tl.constexpr, BM: tl.constexpr, BN: tl.constexpr, VIDEOS: tl.constexpr, OVERHEAD: tl.constexpr,
):
    """Compute one job: a tile of BM rows of one head, against one split of the keys.

    q, out:         [B, N, H, D]; if PACKED, [1, N, H, D] with the videos' rows one after another
    k, v:           [caches, S, H / GROUP, D]; `cache_index` [B] picks each video's entry
    q_len, kv_len:  [B], the rows and the keys that exist. Without a tensor, all do
    index:          [B, N], the rows' places in q and out, if they are not the first `q_len`
    bias:           [B], added to the logit of each video's last key
    scale:          the softmax scale's magnitude times log2(e); NEGATE holds its sign
    lists, room:    with key ranges, each head's blocks of keys, and the entries that a list has room for
    parts:          with key ranges, each head's share of the splits. `ranges.py` describes both tables
    partial, lse:   scratch for split jobs, [capacity, BM, D] and [capacity, BM], which the merge kernel combines
    out_lse:        [B, H, N], the result's log-sum-exp, if it is wanted
    lanes:          the CTAs that are resident at once, which the split-K schedule tries to fill
    capacity:       the most jobs that a split launch may have
    k_scale:        float32 [B, H, D], as is v_scale: the scales of an 8-bit cache, which takes no bias
    TMA, EIGHTS:    whether the caches are read by TMA; whether all strides are multiples of 8
    BN, BD, VIDEOS: the keys of a tile; D and B, padded to powers of two
    OVERHEAD:       the cost of starting a job, in keys
    """
    if EIGHTS:
        q_stride = in_eights(q_stride)
        k_stride = in_eights(k_stride)
        v_stride = in_eights(v_stride)
        out_stride = in_eights(out_stride)
    q_lens = read_lengths(q_len_ptr, N, B, VIDEOS)
    kv_lens = read_lengths(kv_len_ptr, S, B, VIDEOS)
    tiles, splits = plan(q_lens, kv_lens, H, lanes, capacity, BM, BN, OVERHEAD)
    tiles = uniform(tiles)
    splits = uniform(splits)
    job = tl.program_id(0)
    if job >= tiles * count_parts(parts_ptr, H, splits):
        return

    # Tiles vary fastest, so programs that run together read the same keys and share them in L2.
    tile = job % tiles
    head, split, splits = find_part(parts_ptr, job // tiles, H, splits)
    video, rows, exists = find_rows(tile, tl.arange(0, BM), q_lens, index_ptr, N, PACKED, BM, VIDEOS)
    cache_row, kv_len = find_cache(cache_index_ptr, caches, video, pick(kv_lens, video, VIDEOS))
    kv_len = uniform(kv_len)
    columns = tl.arange(0, BD).to(tl.int64)[None, :]
    inside = in_head(exists[:, None], D, BD)
    q = tl.load(at(q_ptr, q_stride, video, rows[:, None], head) + columns * q_stride[3], inside, 0.0)  # [BM, BD]
    if NEGATE:  # the running maximum needs a positive scale
        q = narrow(-q.to(tl.float32), q.dtype)
    k_ptr += cache_row * k_stride[0] + head // GROUP * k_stride[2]
    v_ptr += cache_row * v_stride[0] + head // GROUP * v_stride[2]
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
        entry_ptr, edges, steps = open_list(lists_ptr + (video * H + head) * 2 * room, split, splits)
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
    out = call.new_out()
    steps = [step for x in (call.q, call.k_cache, call.v_cache, out) for step in x.stride()[:3]]
    eights = call.q.shape[3] % 16 == 8 and all(step % 8 == 0 for step in steps)
    by_tma = target.current().uses_tma and suits_tma(call.k_cache) and suits_tma(call.v_cache)
    if target.INTERPRETED and triton.__version__.startswith("3.5."):  # it takes a stride's elements for its bytes
        by_tma &= (call.k_cache.stride(1) | call.v_cache.stride(1)) % 16 == 0
    own = {"k_scale_ptr": call.k_scale, "v_scale_ptr": call.v_scale, "TMA": by_tma, "EIGHTS": eights}
    return launch_jobs(attention_kernel, call, out, tiles, **own, num_stages=tiles.stages)


def suits_tma(cache: Tensor) -> bool:
    """Whether every head's [S, D] matrix is one that the copy engine can address: dense rows on 16-byte bounds."""
    batch, slot, head, column = strides(cache) or ()
    aligned = (cache.data_ptr() | (batch | slot | head) * cache.element_size()) % 16 == 0
    return aligned and column == 1 and slot >= cache.shape[3] and cache.shape[1] > 0
