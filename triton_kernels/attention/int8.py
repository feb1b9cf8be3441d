"""The inner loop of `plain.attention_kernel` on an 8-bit cache, for sm_89 and sm_120.

`ops/int8_cache.py` describes the cache. Q and K are int8, and P and V are e4m3. As in `hopper.py`, each block of keys
is scaled separately: its p is relative to its own maximum, or one large logit would round all later p to zero. Its
product with v is added in float32, because FP8 tensor cores keep only 13 bits of their sums.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

VALUE_GROUP = tl.constexpr(16)  # values are permuted within groups of this many slots
WEIGHT_BITS = tl.constexpr(8.0)  # e4m3 weights are at most 2 ** 8, which keeps small ones from rounding to zero
MAX_DROP = tl.constexpr(32.0)  # bits by which a row's maximum may fall in a step, while float32 has room for the sums
DROP_FACTOR = tl.constexpr(2.0**MAX_DROP.value)


class Int8Operands(NamedTuple):
    """The operands that stay the same over one program's loop on an 8-bit cache."""

    q: Any  # int8 [BM, D]
    scale: Any  # [BM]: from a row's integer products to its logits, in base 2
    k_ptr: Any  # of one head of one video, as is v_ptr
    k_stride: Any
    v_ptr: Any
    v_stride: Any
    v_len: Any  # the live slots, rounded up to whole groups


@triton.jit
def open_int8(q, scale, k_ptr, k_stride, k_scale_ptr, v_ptr, v_stride, kv_len):
    """Round q [BM, D] to int8 with a scale for each row, and return the loop's `Int8Operands`.

    The keys' scales are folded into q, so the loop needs none.
    """
    wide = q.to(tl.float32) * tl.load(k_scale_ptr + tl.arange(0, q.shape[1]))[None, :]
    unit = tl.maximum(tl.max(tl.abs(wide), 1), 1e-30) / 127
    codes = tl.floor(wide / unit[:, None] + 0.5).to(tl.int8)
    v_len = tl.cdiv(kv_len, VALUE_GROUP) * VALUE_GROUP
    return Int8Operands(codes, tl.maximum(unit * scale, 1e-37), k_ptr, k_stride, v_ptr, v_stride, v_len)


@triton.jit
def in_value_order(p, BM: tl.constexpr, BN: tl.constexpr):
    """Reorder p [BM, BN] as the values are stored: keys 0, 1, 8 and 9 of each 16 come first.

    A thread holds just those keys of the first product, and needs four neighbours for the second. So no value moves.
    """
    return p.reshape(BM, BN // VALUE_GROUP, 2, 4, 2).permute(0, 1, 3, 2, 4).reshape(BM, BN)


@triton.jit
def add_values(acc, rescale, weights, v_ptrs, exists):
    """Add one block's weighted values. The cache holds no NaN, so a group that holds a live slot is loaded whole."""
    v = tl.load(v_ptrs) if exists is None else tl.load(v_ptrs, exists, 0.0)
    return tl.fma(acc, rescale[:, None], tl.dot(weights, v))  # Triton would fold a plain sum into the product


@triton.jit
def attend_int8(source, state, start, live, BN: tl.constexpr, D: tl.constexpr):
    """Run one step of the online softmax on the BN slots from `start`, which is a multiple of 16.

    `live` [BN] masks the keys, and is None if all are valid. The accumulator is two halves [BM, D / 2], so that only
    half of a block's product needs registers at a time.
    """
    q, scale, k_ptr, k_stride, v_ptr, v_stride, v_len = source
    row_max, row_sum, acc = state
    start = start // VALUE_GROUP * VALUE_GROUP  # it changes nothing, but shows Triton that the loads are aligned
    within = tl.arange(0, BN)
    k_ptrs = k_ptr + tl.cast(start, tl.int64) * k_stride[1] + (within[:, None] * k_stride[1] + tl.arange(0, D)[None, :])
    v_ptrs = v_ptr + start + (within[:, None] + tl.arange(0, D // 2)[None, :] * v_stride[3])

    k = tl.load(k_ptrs) if live is None else tl.load(k_ptrs, live[:, None], 0)  # [BN, D]
    qk = tl.dot(q, k.T).to(tl.float32)  # [BM, BN]
    if live is not None:
        qk = tl.where(live[None, :], qk, float("-inf"))

    # Unlike flash-attention's running maximum, `new_max` may also fall to a block's own, as far as float32 allows.
    block_max = tl.max(qk, 1) * scale - WEIGHT_BITS
    lowest = tl.where(row_sum < DROP_FACTOR, row_max - MAX_DROP, row_max)
    new_max = tl.maximum(lowest, block_max)
    p = tl.exp2(qk * scale[:, None] - new_max[:, None])  # [BM, BN]
    rescale = tl.exp2(row_max - new_max)  # [BM]

    weights = in_value_order(p.to(tl.float8e4nv), q.shape[0], BN)
    places = start + within[:, None]
    exists = None if live is None else (places >= 0) & (places < v_len)
    low = add_values(acc[0], rescale, weights, v_ptrs, exists)
    high = add_values(acc[1], rescale, weights, v_ptrs + D // 2 * v_stride[3], exists)
    return new_max, row_sum * rescale + tl.sum(p, 1), (low, high)


@triton.jit
def close_int8(acc, v_scale_ptr, BM: tl.constexpr, D: tl.constexpr):
    """Join the accumulator's halves to [BM, D], and apply the values' scales."""
    whole = tl.join(acc[0], acc[1]).permute(0, 2, 1).reshape(BM, D)
    return whole * tl.load(v_scale_ptr + tl.arange(0, D))[None, :]
