"""A low-rank correction of committed tokens' keys and values, in place, for every layer in one launch."""

import triton
import triton.language as tl
from torch import Tensor

from . import target
from .common import at, at_heads, cdiv, dot, loop, narrow, power_of_two, store, strides
from .kv_cache import rotate


@triton.jit
def load_angles(cos_ptr, sin_ptr, tokens, exists, start, D: tl.constexpr, BK: tl.constexpr):
    """Load the cosines and sines [BM, BK / 2] of the BK columns from `start`. Columns run over all heads."""
    places = tokens * (D // 2) + (start // 2 + tl.arange(0, BK // 2)[None, :]) % (D // 2)
    return tl.load(cos_ptr + places, exists, 0.0), tl.load(sin_ptr + places, exists, 0.0)


@triton.jit
def load_tile(ptr, stride, layer, rows, columns, inside):
    return tl.load(at(ptr, stride, layer, rows, columns), inside, 0.0)


# fmt: off
@triton.jit(do_not_specialize=["M", "N", "S"])
def kv_refresh_kernel(
    k_ptr, k_stride, v_ptr, v_stride, saved_ptr, saved_stride,
    index_ptr, is_new_ptr, slots_ptr, cos_ptr, sin_ptr, features_ptr, features_stride,
    down_ptr, down_stride, up_ptr, up_stride,
    M, N, S,
    D: tl.constexpr, WIDTH: tl.constexpr, FEATURES: tl.constexpr, RANK: tl.constexpr,
    BM: tl.constexpr, BK: tl.constexpr, BR: tl.constexpr,
):
    """Refresh BM committed tokens' keys and values in one layer, by a low-rank map. See `ops.kv_refresh`.

    k, v:           the caches [L, S, H, D], where WIDTH is H * D. Axis 1 of the grid is the layer
    index:          [M], the committed tokens
    is_new, slots:  [N], whether a token was committed at the last step, and its cache slot
    saved:          [L, N, 2 * WIDTH], each token's key without RoPE and its value, as they were when it was committed
    down, up:       the map, of rank RANK, whose inputs are a token's `saved` row and its FEATURES features
    BK, BR:         the columns of a tile, and RANK padded to a power of two
    """
    layer = tl.program_id(1).to(tl.int64)
    rows = tl.program_id(0) * BM + tl.arange(0, BM)[:, None]
    tokens = tl.load(index_ptr + rows, rows < M, -1).to(tl.int64)
    exists = (tokens >= 0) & (tokens < N)
    slots = tl.load(slots_ptr + tokens, exists, -1).to(tl.int64)
    exists &= (slots >= 0) & (slots < S)
    if tl.max(exists.to(tl.int32)) == 0:
        return
    is_new = tl.load(is_new_ptr + tokens, exists, 0) != 0
    within = tl.arange(0, BK)
    ranks = tl.arange(0, BR)
    dtype: tl.constexpr = k_ptr.dtype.element_ty

    # A token that has just been committed gives its key and value to `saved`. Every token's are projected down.
    low = tl.zeros((BM, BR), tl.float32)
    for start in loop(0, WIDTH, BK):
        columns = start + within[None, :]
        new = exists & is_new & (columns < WIDTH)
        old = exists & ~is_new & (columns < WIDTH)
        cos, sin = load_angles(cos_ptr, sin_ptr, tokens, exists, start, D, BK)
        k = tl.load(at_heads(k_ptr, k_stride, layer, slots, columns, D), new, 0.0).to(tl.float32)  # [BM, BK]
        k = narrow(rotate(k, cos, -sin, BM, BK), dtype)
        v = tl.load(at_heads(v_ptr, v_stride, layer, slots, columns, D), new, 0.0)
        k = tl.where(is_new, k, load_tile(saved_ptr, saved_stride, layer, tokens, columns, old))
        v = tl.where(is_new, v, load_tile(saved_ptr, saved_stride, layer, tokens, WIDTH + columns, old))
        tl.store(at(saved_ptr, saved_stride, layer, tokens, columns), k, new)
        tl.store(at(saved_ptr, saved_stride, layer, tokens, WIDTH + columns), v, new)
        inputs = start + within[:, None]
        inside = (inputs < WIDTH) & (ranks[None, :] < RANK)
        low = dot(k, load_tile(down_ptr, down_stride, layer, inputs, ranks[None, :], inside), low)
        low = dot(v, load_tile(down_ptr, down_stride, layer, WIDTH + inputs, ranks[None, :], inside), low)
    for start in loop(0, FEATURES, BK):
        columns = start + within[None, :]
        features = load_tile(features_ptr, features_stride, 0, tokens, columns, exists & (columns < FEATURES))
        inputs = start + within[:, None]
        inside = (inputs < FEATURES) & (ranks[None, :] < RANK)
        weights = load_tile(down_ptr, down_stride, layer, 2 * WIDTH + inputs, ranks[None, :], inside)
        low = dot(features, weights, low)
    low = narrow(low, dtype)
    tl.debug_barrier()  # other threads wrote the parts of `saved` that this one reads below

    for start in loop(0, WIDTH, BK):
        columns = start + within[None, :]
        live = exists & (columns < WIDTH)
        inside = (ranks[:, None] < RANK) & (columns < WIDTH)
        k = load_tile(saved_ptr, saved_stride, layer, tokens, columns, live).to(tl.float32)
        v = load_tile(saved_ptr, saved_stride, layer, tokens, WIDTH + columns, live).to(tl.float32)
        k = dot(low, load_tile(up_ptr, up_stride, layer, ranks[:, None], columns, inside), k)
        v = dot(low, load_tile(up_ptr, up_stride, layer, ranks[:, None], WIDTH + columns, inside), v)
        cos, sin = load_angles(cos_ptr, sin_ptr, tokens, exists, start, D, BK)
        store(at_heads(k_ptr, k_stride, layer, slots, columns, D), rotate(k, cos, sin, BM, BK), live)
        store(at_heads(v_ptr, v_stride, layer, slots, columns, D), v, live)


def kv_refresh(
    k_cache: Tensor, v_cache: Tensor, saved: Tensor, index: Tensor, is_new: Tensor, slots: Tensor,
    cos: Tensor, sin: Tensor, features: Tensor, down: Tensor, up: Tensor,
) -> None:
    L, S, H, D = k_cache.shape
    if L == 0 or index.numel() == 0:
        return
    rank = up.shape[1]
    if target.INTERPRETED:
        rows, columns = 128, 64
    else:  # float32 tiles must still fit the smallest GPU's shared memory
        rows, columns = (32, 16) if k_cache.element_size() == 4 else (32, 32)
    kv_refresh_kernel[(cdiv(len(index), rows), L)](
        k_cache, strides(k_cache), v_cache, strides(v_cache), saved, strides(saved),
        *(x.contiguous() for x in (index, is_new, slots, cos, sin)), features, strides(features[None]),
        down, strides(down), up, strides(up),
        len(index), len(slots), S,
        D=D, WIDTH=H * D, FEATURES=features.shape[1], RANK=rank,
        BM=rows, BK=columns, BR=max(16, power_of_two(rank)), num_warps=8, num_stages=2,
        maxnreg=255,  # left to itself, ptxas stops at 128 registers and spills
    )
