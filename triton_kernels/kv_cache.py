"""The in-place KV cache write: alone, or in one launch with the RMS norm and RoPE of q and k."""

from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from .common import at, at_heads, dense, find_cache, loop, my_rows, rms_normalise, row_launch, store, strides


@triton.jit
def load_slots(slots_ptr, stride, video, rows, N, S):
    """Return the rows' slots, and a mask of those in [0, S), which are to be written."""
    slots = tl.load(slots_ptr + video * stride[0] + rows * stride[1], rows < N, -1).to(tl.int64)
    return slots, (slots >= 0) & (slots < S)


@triton.jit
def rotate(x, cos, sin, ROWS: tl.constexpr, BLOCK: tl.constexpr):
    """Apply RoPE to x [ROWS, BLOCK]: rotate adjacent pairs by the angles [ROWS, BLOCK / 2]."""
    even, odd = tl.split(tl.reshape(x, (ROWS, BLOCK // 2, 2)))
    return tl.reshape(tl.join(even * cos - odd * sin, even * sin + odd * cos), (ROWS, BLOCK))


# fmt: off
@triton.jit(do_not_specialize=["N", "S", "cache_entries", "copies"])
def kv_write_kernel(
    q_ptr, q_stride, k_ptr, k_stride, v_ptr, v_stride, out_ptr, out_stride,
    k_cache_ptr, k_cache_stride, v_cache_ptr, v_cache_stride,
    slots_ptr, slots_stride, cos_ptr, cos_stride, sin_ptr, sin_stride,
    q_weight_ptr, k_weight_ptr, cache_index_ptr, eps,
    N, S, cache_entries, copies, copy_stride, PER_HEAD: tl.constexpr, KV_WIDTH: tl.constexpr,
    D: tl.constexpr, WIDTH: tl.constexpr, BLOCK: tl.constexpr, ROWS: tl.constexpr,
):
    """Store ROWS rows of k and v in the cache. With q, first norm and rotate q and k, and write q to `out`.

    slots:                [B, N]; a row whose slot is outside [0, S) writes nothing
    k_cache, v_cache:     [cache_entries, S, Hkv, D]
    cache_index:          [B], each video's batch entry in the cache. Without it, video b writes to entry b
    copies, copy_stride:  how often q is written, once for each of cuDNN's splits, and how far apart
    PER_HEAD:             each head is normed alone, by a program of its own along axis 1 of the grid
    WIDTH, KV_WIDTH:      the values of q that are normed together, and the Hkv * D values in a row of k
    """
    video, rows = my_rows(N, ROWS)
    within = tl.arange(0, BLOCK)[None, :]
    columns = within + tl.program_id(1) * D if PER_HEAD else within  # a program holds what is normed together
    cache_entry, S = find_cache(cache_index_ptr, cache_entries, video, S)
    slots, written = load_slots(slots_ptr, slots_stride, video, rows, N, S)
    inside = (rows < N) & (within < WIDTH)
    in_kv = inside & (columns < KV_WIDTH)

    # Every load comes before the first store, so that all are in flight together.
    k = tl.load(at_heads(k_ptr, k_stride, video, rows, columns, D), in_kv, 0.0)
    v = tl.load(at_heads(v_ptr, v_stride, video, rows, columns, D), in_kv)
    if q_ptr is not None:
        q = tl.load(at_heads(q_ptr, q_stride, video, rows, columns, D), inside, 0.0).to(tl.float32)
        pairs = tl.arange(0, BLOCK // 2)[None, :] % (D // 2)
        cos = tl.load(at(cos_ptr, cos_stride, video, rows, pairs), rows < N, 0.0)
        sin = tl.load(at(sin_ptr, sin_stride, video, rows, pairs), rows < N, 0.0)
        if q_weight_ptr is not None:
            q = rms_normalise(q, q_weight_ptr, within, eps, WIDTH)
        if k_weight_ptr is not None:
            k = rms_normalise(k.to(tl.float32), k_weight_ptr, within, eps, WIDTH if PER_HEAD else KV_WIDTH)
        q = rotate(q, cos, sin, ROWS, BLOCK)
        k = rotate(k.to(tl.float32), cos, sin, ROWS, BLOCK)

    store(at_heads(k_cache_ptr, k_cache_stride, cache_entry, slots, columns, D), k, in_kv & written)
    store(at_heads(v_cache_ptr, v_cache_stride, cache_entry, slots, columns, D), v, in_kv & written)
    if q_ptr is not None:
        q_pointers = at_heads(out_ptr, out_stride, video, rows, columns, D)
        for _ in loop(0, copies):
            store(q_pointers, q, inside)
            q_pointers += copy_stride


def kv_write(k: Tensor, v: Tensor, k_cache: Tensor, v_cache: Tensor, slots: Tensor) -> None:
    qk_rope_kv_write(None, k, v, k_cache, v_cache, slots, None, None, None, None, 0.0, None, 0)


def qk_rope_kv_write(
    q: Any, k: Tensor, v: Tensor, k_cache: Tensor, v_cache: Tensor, slots: Tensor, cos: Any, sin: Any,
    q_weight: Tensor | None, k_weight: Tensor | None, eps: float, cache_index: Tensor | None, copies: int,
) -> Tensor:
    """Write k and v to the cache, and return `copies` of the rotated q along the first axis, in the cache's dtype."""
    B, N, H, D = (k if q is None else q).shape
    out = k_cache.new_empty((copies * B, N, H, D))
    if k.numel() == 0:
        return out
    per_head = any(weight is not None and len(weight) < x.shape[2] * D for x, weight in ((q, q_weight), (k, k_weight)))
    (programs,), options = row_launch(B, N, D if per_head else H * D)
    kv_write_kernel[programs, H if per_head else 1](
        q, strides(q), k, strides(k), v, strides(v), out, strides(out[:B]),
        k_cache, strides(k_cache), v_cache, strides(v_cache),
        slots, strides(slots), cos, strides(cos), sin, strides(sin),
        dense(q_weight), dense(k_weight), dense(cache_index), eps,
        N, k_cache.shape[1], len(k_cache), copies, B * N * H * D,
        PER_HEAD=per_head, KV_WIDTH=k.shape[2] * D, D=D, **options,
    )
    return out
