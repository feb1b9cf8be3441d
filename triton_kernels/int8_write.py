"""RMS norm, rotation, rounding to 8 bits and the cache write, in one launch. See `specforce.ops.int8_cache`.

The first programs take whole rows of q and k. The others take tiles of the cache's values, which are stored channel by
channel. Each of those gathers the rows that go to its slots, so that it stores 16 bytes at a time whichever rows run.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from .common import at, at_heads, cdiv, dense, piece_launch, reciprocal, store, strides
from .fp8 import E4M3_MAX, e4m3_bytes, has_e4m3_cast
from .int8_scales import INT8_MAX
from .kv_cache import rotate

VALUE_SLOTS = 128  # the slots in a tile of values
VALUE_CHANNELS = 64


@triton.jit
def count_misfits(misfits, counts_ptr):
    """Add to the count of numbers that did not fit and are stored as zero. All finite ones fit, so this is rare."""
    total = tl.sum(misfits)
    tl.atomic_add(counts_ptr, total.to(tl.int64), total > 0, sem="relaxed")


@triton.jit
def quarters(x):
    """Split [4n] into four [n, 1]: the first of every four, the second, and so on."""
    evens, odds = tl.split(tl.reshape(x, (x.shape[0] // 4, 2, 2)))
    first, third = tl.split(evens)
    second, fourth = tl.split(odds)
    return first[:, None], second[:, None], third[:, None], fourth[:, None]


@triton.jit
def nearest_int8(x):
    """Round to even in one addition: from 1.5 * 2^23 on, a float32's last byte is the integer's."""
    return (x + 12582912.0).to(tl.int32, bitcast=True).to(tl.int8)


# fmt: off
@triton.jit
def load_normalised(
    ptr, stride, weight_ptr, eps, rows, exists, D: tl.constexpr, WIDTH: tl.constexpr, PIECE: tl.constexpr,
):
    """Load whole rows of q or k as a tuple of float32 pieces [ROWS, PIECE]. With a weight, RMS-norm them."""
    within = tl.broadcast_to(tl.arange(0, PIECE)[None, :], (rows.shape[0], PIECE))
    pieces = ()
    squares = tl.zeros(within.shape, tl.float32)
    for start in tl.static_range(0, WIDTH, PIECE):
        columns = within + start
        x = tl.load(at_heads(ptr, stride, 0, rows, columns, D), exists & (columns < WIDTH), 0.0).to(tl.float32)
        squares += x * x
        if weight_ptr is not None:
            x *= tl.load(weight_ptr + columns, columns < WIDTH, 0.0).to(tl.float32)
        pieces += (x,)
    if weight_ptr is None:
        return pieces
    else:
        inverse_rms = tl.rsqrt(tl.sum(squares, 1, keep_dims=True) / WIDTH + eps)
        normalised = ()
        for i in tl.static_range(len(pieces)):
            normalised += (pieces[i] * inverse_rms,)
        return normalised


@triton.jit(do_not_specialize=["N", "B", "S"])
def int8_write_kernel(
    q_ptr, q_stride, k_ptr, k_stride, v_ptr, v_stride, out_ptr,
    keys_ptr, keys_stride, value_words_ptr, scales_ptr, table_stride, counts_ptr,
    slots_ptr, row_of_slot_ptr, cos_ptr, cos_stride, sin_ptr, sin_stride, q_weight_ptr, k_weight_ptr, eps,
    N, B, S,
    D: tl.constexpr, WIDTH: tl.constexpr, PIECE: tl.constexpr, ROWS: tl.constexpr,
    SLOTS: tl.constexpr, CHANNELS: tl.constexpr, NATIVE: tl.constexpr,
):
    """Write N packed rows to an 8-bit cache of B videos with S slots each, and the rotated q to `out`.

    Each of the first cdiv(N, ROWS) programs norms and rotates ROWS rows of q and k, and quantises and stores the keys.
    Each later program quantises and stores one tile of values, of SLOTS slots by CHANNELS channels.

    slots:        [1, N], where video b's slot s is b * S + s
    value_words:  the cache's values as contiguous int32 [B, H, D, places / 4]
    scales:       the keys' centres, the keys' scales and the values' scales, `table_stride` apart
    counts:       int64 [2]: the numbers that did not fit, and all that have been written
    row_of_slot:  the inverse of `slots`. An entry counts only if `slots` agrees, so it is never cleared
    PIECE:        a row is held in pieces of this many columns
    NATIVE:       whether the GPU has a cast to e4m3
    """
    tile = tl.program_id(0) - tl.cdiv(N, ROWS)
    if tile >= 0:
        write_values(
            tile, v_ptr, v_stride, value_words_ptr, scales_ptr + 2 * table_stride, counts_ptr, slots_ptr,
            row_of_slot_ptr, N, S, D, WIDTH, SLOTS, CHANNELS, NATIVE,
        )
        return

    rows = (tl.program_id(0) * ROWS + tl.arange(0, ROWS)).to(tl.int64)[:, None]
    packed = tl.load(slots_ptr + rows, rows < N, -1)
    written = (packed >= 0) & (packed < B.to(tl.int64) * S)
    packed = tl.where(written, packed, 0).to(tl.int32)
    videos = packed // S
    slots = (packed - videos * S).to(tl.int64)
    q = load_normalised(q_ptr, q_stride, q_weight_ptr, eps, rows, rows < N, D, WIDTH, PIECE)
    k = load_normalised(k_ptr, k_stride, k_weight_ptr, eps, rows, rows < N, D, WIDTH, PIECE)

    misfits = tl.zeros((ROWS, PIECE), tl.int32)
    for i in tl.static_range(len(q)):
        columns = i * PIECE + tl.arange(0, PIECE)[None, :]
        if i == 0 or PIECE % D != 0:  # else every piece has the first one's angles
            pairs = (i * PIECE // 2 + tl.arange(0, PIECE // 2)[None, :]) % (D // 2)
            cos = tl.load(at(cos_ptr, cos_stride, 0, rows, pairs), rows < N, 0.0)
            sin = tl.load(at(sin_ptr, sin_stride, 0, rows, pairs), rows < N, 0.0)
        centre = tl.load(scales_ptr + videos * WIDTH + columns, columns < WIDTH, 0.0)
        scale = tl.load(scales_ptr + table_stride + videos * WIDTH + columns, columns < WIDTH, 1.0)
        store(out_ptr + rows * WIDTH + columns, rotate(q[i], cos, sin, ROWS, PIECE), (rows < N) & (columns < WIDTH))
        codes = (rotate(k[i], cos, sin, ROWS, PIECE) - centre) * reciprocal(scale)
        fits = tl.abs(codes) < INT8_MAX + 0.5
        misfits += (~fits & (columns < WIDTH)).to(tl.int32)
        key_ptrs = at_heads(keys_ptr, keys_stride, videos.to(tl.int64), slots, columns, D)
        tl.store(key_ptrs, nearest_int8(tl.where(fits, codes, 0.0)), written & (columns < WIDTH))
    count_misfits(tl.where(written, misfits, 0), counts_ptr)


@triton.jit
def write_values(
    tile, v_ptr, v_stride, value_words_ptr, value_scale_ptr, counts_ptr, slots_ptr, row_of_slot_ptr, N, S,
    D: tl.constexpr, WIDTH: tl.constexpr, SLOTS: tl.constexpr, CHANNELS: tl.constexpr, NATIVE: tl.constexpr,
):
    """Write the rows that go to one tile of the cache's values, and keep the bytes of its other slots."""
    across: tl.constexpr = (WIDTH + CHANNELS - 1) // CHANNELS
    video = tile // across // tl.cdiv(S, SLOTS)
    first_place = (tile // across - video * tl.cdiv(S, SLOTS)) * SLOTS
    places = first_place + tl.arange(0, SLOTS)
    own_slots = (places & ~14) | ((places & 12) >> 1) | ((places & 2) << 2)  # the inverse of `value_places`
    sources = tl.load(row_of_slot_ptr + video * S + own_slots, own_slots < S, -1)
    is_new = tl.load(slots_ptr + sources, (sources >= 0) & (sources < N), -1) == video * S + own_slots
    new_rows = tl.sum(is_new.to(tl.int32))
    if new_rows == 0:
        return
    if tile % across == 0:  # one tile in each row of tiles counts these rows' keys and values
        tl.atomic_add(counts_ptr + 1, new_rows.to(tl.int64) * 2 * WIDTH, sem="relaxed")

    # A word is four neighbouring places of one channel, and each of its bytes comes from another row.
    rows_by_byte = quarters(tl.where(is_new, sources, -1))
    words = first_place // 4 + tl.arange(0, SLOTS // 4)[:, None]
    channels = tl.broadcast_to(tile % across * CHANNELS + tl.arange(0, CHANNELS)[None, :], (SLOTS // 4, CHANNELS))
    value_scale = tl.load(value_scale_ptr + video * WIDTH + channels, channels < WIDTH, 1.0)
    codes = tl.zeros(channels.shape, tl.int32)
    misfits = tl.zeros(channels.shape, tl.int32)
    kept_bytes = tl.zeros(words.shape, tl.int32)
    for byte in tl.static_range(4):
        has_row = rows_by_byte[byte] >= 0
        v_ptrs = at_heads(v_ptr, v_stride, 0, rows_by_byte[byte].to(tl.int64), channels, D)
        v = tl.load(v_ptrs, has_row & (channels < WIDTH), 0.0).to(tl.float32) * reciprocal(value_scale)
        fits = tl.abs(v) <= E4M3_MAX * 1.01
        misfits += (~fits).to(tl.int32)
        codes |= e4m3_bytes(tl.where(fits, v, 0.0), NATIVE).to(tl.int32) << (8 * byte)
        kept_bytes |= tl.where(has_row, 0, 0xFF) << (8 * byte)
    count_misfits(misfits, counts_ptr)

    channel_words = tl.cdiv(S, 16) * 4
    word_ptrs = value_words_ptr + (video * WIDTH + channels).to(tl.int64) * channel_words + words
    in_cache = (channels < WIDTH) & (words < channel_words)
    old_codes = tl.load(word_ptrs, in_cache & (new_rows < SLOTS), 0)
    tl.store(word_ptrs, codes | (old_codes & kept_bytes), in_cache)


def int8_write(
    q: Tensor, k: Tensor, v: Tensor, keys: Tensor, values: Tensor, scales: Tensor, counts: Tensor,
    slots: Tensor, row_of_slot: Tensor, cos: Tensor, sin: Tensor,
    q_weight: Tensor | None, k_weight: Tensor | None, eps: float,
) -> Tensor:
    """Write the rows to an 8-bit cache, and return the rotated q. `row_of_slot` comes from `fit_int8_scales`."""
    _, N, H, D = q.shape
    B, S = keys.shape[:2]
    out = q.new_empty(q.shape)
    options = piece_launch(N, H * D)
    row_programs = cdiv(N, options["ROWS"])
    value_words = values.view(torch.uint8).permute(0, 2, 3, 1).view(torch.int32)
    value_programs = B * cdiv(S, VALUE_SLOTS) * cdiv(H * D, VALUE_CHANNELS)
    int8_write_kernel[(row_programs + value_programs,)](
        q, strides(q), k, strides(k), v, strides(v), out,
        keys, strides(keys), value_words, scales, scales.stride(0), counts,
        slots, row_of_slot, cos, strides(cos), sin, strides(sin), dense(q_weight), dense(k_weight), eps,
        N, B, S, D=D, SLOTS=VALUE_SLOTS, CHANNELS=VALUE_CHANNELS, NATIVE=has_e4m3_cast(), **options,
        maxnreg=255,  # left to itself, ptxas stops at 96 registers and spills
    )
    return out
