"""RMS norm, rotation, rounding to 8 bits and the cache write, in one launch. See `specforce.ops.int8_cache`.

The first programs take whole rows of q and k. The others take tiles of v, which is stored channel by channel: there
a warp's bytes are neighbours only if it holds many rows.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from .common import at, at_heads, cdiv, dense, rms_normalise, row_launch, store, strides
from .fp8 import E4M3_MAX, e4m3_bytes, has_e4m3_cast
from .kv_cache import rotate

VALUE_TILE = 64  # rows, and columns


@triton.jit
def find_slots(slots_ptr, rows, N, B, S):
    """The video and the slot of each row, and whether it is written."""
    packed = tl.load(slots_ptr + rows, rows < N, -1)
    written = (packed >= 0) & (packed < B.to(tl.int64) * S)
    packed = tl.where(written, packed, 0).to(tl.int32)
    return (packed // S).to(tl.int64), (packed % S).to(tl.int64), written


@triton.jit
def saturate(x, limit, written, counts_ptr):
    """Cut x to ±limit, make NaN zero, and count the values that this changes."""
    fits = tl.abs(x) <= limit
    saturated = tl.sum((written & ~fits).to(tl.int32))
    tl.atomic_add(counts_ptr, saturated.to(tl.int64), saturated > 0, sem="relaxed")
    return tl.where(fits, x, tl.where(x > 0, limit, tl.where(x < 0, -limit, 0.0)))


# fmt: off
@triton.jit(do_not_specialize=["N", "B", "S"])
def int8_write_kernel(
    q_ptr, q_stride, k_ptr, k_stride, v_ptr, v_stride, out_ptr,
    keys_ptr, keys_stride, values_ptr, values_stride, key_mean_ptr, key_scale_ptr, value_scale_ptr, counts_ptr,
    slots_ptr, cos_ptr, cos_stride, sin_ptr, sin_stride, q_weight_ptr, k_weight_ptr, eps,
    N, B, S,
    D: tl.constexpr, WIDTH: tl.constexpr, BLOCK: tl.constexpr, ROWS: tl.constexpr, TILE: tl.constexpr,
    NATIVE: tl.constexpr,
):
    tile = tl.program_id(0) - tl.cdiv(N, ROWS)
    if tile < 0:
        rows = (tl.program_id(0) * ROWS + tl.arange(0, ROWS)).to(tl.int64)[:, None]
        columns = tl.arange(0, BLOCK)[None, :]
        inside = (rows < N) & (columns < WIDTH)
        videos, slots, written = find_slots(slots_ptr, rows, N, B, S)
        q = tl.load(at_heads(q_ptr, q_stride, 0, rows, columns, D), inside, 0.0).to(tl.float32)
        k = tl.load(at_heads(k_ptr, k_stride, 0, rows, columns, D), inside, 0.0).to(tl.float32)
        pairs = tl.arange(0, BLOCK // 2)[None, :] % (D // 2)
        cos = tl.load(at(cos_ptr, cos_stride, 0, rows, pairs), rows < N, 0.0)
        sin = tl.load(at(sin_ptr, sin_stride, 0, rows, pairs), rows < N, 0.0)
        mean = tl.load(key_mean_ptr + videos * WIDTH + columns, inside, 0.0)
        scale = tl.load(key_scale_ptr + videos * WIDTH + columns, inside, 1.0)

        if q_weight_ptr is not None:
            q = rms_normalise(q, q_weight_ptr, columns, eps, WIDTH)
        if k_weight_ptr is not None:
            k = rms_normalise(k, k_weight_ptr, columns, eps, WIDTH)
        store(out_ptr + rows * WIDTH + columns, rotate(q, cos, sin, ROWS, BLOCK), inside)
        k = tl.floor((rotate(k, cos, sin, ROWS, BLOCK) - mean) / scale + 0.5)
        k = saturate(k, 127.0, inside & written, counts_ptr)
        tl.store(at_heads(keys_ptr, keys_stride, videos, slots, columns, D), k.to(tl.int8), inside & written)
        return

    across: tl.constexpr = (WIDTH + TILE - 1) // TILE
    rows = (tile // across * TILE + tl.arange(0, TILE)).to(tl.int64)[None, :]
    columns = (tile % across * TILE + tl.arange(0, TILE))[:, None]
    videos, slots, written = find_slots(slots_ptr, rows, N, B, S)
    if tile % across == 0:  # these rows' keys and values
        tl.atomic_add(counts_ptr + 1, tl.sum(written.to(tl.int64)) * 2 * WIDTH, sem="relaxed")
    inside = written & (columns < WIDTH)
    v = tl.load(at_heads(v_ptr, v_stride, 0, rows, columns, D), inside, 0.0).to(tl.float32)
    v /= tl.load(value_scale_ptr + videos * WIDTH + columns, inside, 1.0)
    codes = e4m3_bytes(saturate(v, E4M3_MAX, inside, counts_ptr), NATIVE)
    places = (slots & ~14) | ((slots & 6) << 1) | ((slots & 8) >> 2)
    tl.store(at_heads(values_ptr, values_stride, videos, places, columns, D), codes, inside)


def int8_write(
    q: Tensor, k: Tensor, v: Tensor, keys: Tensor, values: Tensor,
    key_mean: Tensor, key_scale: Tensor, value_scale: Tensor, counts: Tensor,
    slots: Tensor, cos: Tensor, sin: Tensor, q_weight: Tensor | None, k_weight: Tensor | None, eps: float,
) -> Tensor:
    """Returns the rotated q."""
    _, N, H, D = q.shape
    out = q.new_empty(q.shape)
    if q.numel() == 0:
        return out
    (row_programs,), options = row_launch(1, N, H * D)
    int8_write_kernel[(row_programs + cdiv(N, VALUE_TILE) * cdiv(H * D, VALUE_TILE),)](
        q, strides(q), k, strides(k), v, strides(v), out,
        keys, strides(keys), values.view(torch.uint8), strides(values), key_mean, key_scale, value_scale, counts,
        slots.contiguous(), cos, strides(cos), sin, strides(sin), dense(q_weight), dense(k_weight), eps,
        N, *keys.shape[:2], D=D, TILE=VALUE_TILE, NATIVE=has_e4m3_cast(), **options,
    )
    return out
