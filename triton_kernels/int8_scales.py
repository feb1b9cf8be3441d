"""Keep an 8-bit cache's scales wide enough for the rows that are about to be written, in two launches.

`specforce.ops.int8_scales` has the rule, and its reference implementation. The first launch widens each channel's
extremes. The second gives new scales to the channels that no longer fit, and rounds their stored codes again. In most
passes every channel fits, and its programs return at once.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from . import target
from .common import at, at_heads, cdiv, dense, loop, power_of_two, rms_normalise, strides
from .fp8 import E4M3_MAX, MIN_AMAX, e4m3_bytes, e4m3_values, has_e4m3_cast
from .kv_cache import rotate

INT8_MAX = tl.constexpr(127.0)
RESCALED_TILE = 32  # slots that a program rounds again at a time


@triton.jit
def finite_or(x, other):
    return tl.where(tl.abs(x) < float("inf"), x, other)


# fmt: off
@triton.jit(do_not_specialize=["N", "S", "rows_each"])
def int8_extremes_kernel(
    k_ptr, k_stride, v_ptr, v_stride, slots_ptr, cos_ptr, cos_stride, sin_ptr, sin_stride, k_weight_ptr, eps,
    extremes_ptr, scales_ptr, table_stride, old_scales_ptr, row_of_slot_ptr, N, S, rows_each,
    TURNING: tl.constexpr, D: tl.constexpr, WIDTH: tl.constexpr, BLOCK: tl.constexpr, ROWS: tl.constexpr,
):
    """Widen one video's per-channel extremes by its keys and values among `rows_each` rows. Axis 1 is the video.

    k, v, slots:       packed rows [1, N, H, D], and [1, N], where video b's slot s is b * S + s. The keys are normed
                       and rotated first, as they will be stored
    extremes, scales:  three tables [B, H, D] each, `table_stride` apart
    old_scales:        gets a copy of the scales, which the next launch reads while it replaces them
    row_of_slot:       gets the inverse of `slots`, for the write. The entries of other slots are left undefined
    TURNING:           how many of a head's first channels RoPE rotates by the frame. Their extreme is the length of
                       their pair
    """
    video = tl.program_id(1).to(tl.int64)
    columns = tl.arange(0, BLOCK)[None, :]
    channels = video * WIDTH + columns
    if tl.program_id(0) == 0:
        for table in tl.static_range(3):
            scales = tl.load(scales_ptr + table * table_stride + channels, columns < WIDTH)
            tl.store(old_scales_ptr + table * tl.num_programs(1) * WIDTH + channels, scales, columns < WIDTH)

    pairs = tl.arange(0, BLOCK // 2)[None, :] % (D // 2)
    low = tl.full((1, BLOCK), float("inf"), tl.float32)
    high = tl.full((1, BLOCK), float("-inf"), tl.float32)
    pair_peak = tl.zeros((1, BLOCK // 2), tl.float32)  # squared
    value_peak = tl.zeros((1, BLOCK), tl.float32)
    first = tl.program_id(0) * rows_each
    found = 0
    for start in loop(first, tl.minimum(first + rows_each, N), ROWS):
        rows = (start + tl.arange(0, ROWS)).to(tl.int64)[:, None]
        slots = tl.load(slots_ptr + rows, rows < N, -1).to(tl.int64)
        is_mine = (slots >= video * S) & (slots < video * S + S)
        last_mine = tl.max(tl.where(is_mine, rows, -1))
        if last_mine >= 0:
            found = 1
            tl.store(row_of_slot_ptr + slots, rows.to(tl.int32), is_mine)
            rows = tl.where(is_mine, rows, last_mine)  # a repeated row changes no extreme, and needs no mask
            k = tl.load(at_heads(k_ptr, k_stride, 0, rows, columns, D), columns < WIDTH, 0.0).to(tl.float32)
            v = tl.load(at_heads(v_ptr, v_stride, 0, rows, columns, D), columns < WIDTH, 0.0).to(tl.float32)
            cos = tl.load(at(cos_ptr, cos_stride, 0, rows, pairs))
            sin = tl.load(at(sin_ptr, sin_stride, 0, rows, pairs))
            if k_weight_ptr is not None:
                k = rms_normalise(k, k_weight_ptr, columns, eps, WIDTH)
            k = rotate(k, cos, sin, ROWS, BLOCK)
            even, odd = tl.split(tl.reshape(k, (ROWS, BLOCK // 2, 2)))
            pair_peak = tl.maximum(pair_peak, tl.max(even * even + odd * odd, 0, keep_dims=True))
            low = tl.minimum(low, tl.min(k, 0, keep_dims=True))
            high = tl.maximum(high, tl.max(k, 0, keep_dims=True))
            value_peak = tl.maximum(value_peak, tl.max(tl.abs(v), 0, keep_dims=True))

    if found == 1:
        lengths = tl.sqrt(tl.reshape(tl.join(pair_peak, pair_peak), (1, BLOCK)))
        is_turning = columns % D < TURNING
        low = finite_or(tl.where(is_turning, -lengths, low), float("inf"))
        high = finite_or(tl.where(is_turning, lengths, high), float("-inf"))
        tl.atomic_min(extremes_ptr + channels, low, columns < WIDTH, sem="relaxed")
        tl.atomic_max(extremes_ptr + table_stride + channels, high, columns < WIDTH, sem="relaxed")
        value_peak = finite_or(value_peak, 0.0)
        tl.atomic_max(extremes_ptr + 2 * table_stride + channels, value_peak, columns < WIDTH, sem="relaxed")


@triton.jit(do_not_specialize=["H", "key_slots", "value_slots"])
def int8_rescale_kernel(
    keys_ptr, keys_stride, values_ptr, values_stride, extremes_ptr, scales_ptr, table_stride, old_scales_ptr,
    key_headroom, value_headroom, H, key_slots, value_slots,
    D: tl.constexpr, BD: tl.constexpr, TILE: tl.constexpr, NATIVE: tl.constexpr,
):
    """Give new scales to the channels of one head of one video that no longer fit, and requantise their codes.

    Axis 0 of the grid is the (video, head) pair. The programs along axis 1 take tiles of TILE slots round-robin.

    keys, values:                  int8 [B, key_slots, H, D], and e4m3 bytes [B, value_slots, H, D]
    extremes, scales, old_scales:  the tables of `int8_extremes_kernel`
    key_headroom, value_headroom:  the factors by which later numbers may exceed those that set a scale
    NATIVE:                        whether the GPU has a cast to e4m3
    """
    video = (tl.program_id(0) // H).to(tl.int64)
    head = (tl.program_id(0) % H).to(tl.int64)
    columns = tl.arange(0, BD).to(tl.int64)[None, :]
    exists = columns < D
    channels = tl.program_id(0) * D + columns
    low = tl.load(extremes_ptr + channels, exists, 0.0)
    high = tl.load(extremes_ptr + table_stride + channels, exists, 0.0)
    value_peak = tl.load(extremes_ptr + 2 * table_stride + channels, exists, 0.0)
    old_stride = tl.num_programs(0) * D
    old_centre = tl.load(old_scales_ptr + channels, exists, 0.0)
    old_scale = tl.load(old_scales_ptr + old_stride + channels, exists, 1.0)
    old_value_scale = tl.load(old_scales_ptr + 2 * old_stride + channels, exists, 1.0)

    has_keys = exists & (low <= high)
    peaks = tl.maximum(tl.where(has_keys, (high - low) * 0.5, 0.0), MIN_AMAX)
    head_peak = tl.max(peaks)
    share = tl.minimum(tl.maximum(2 * peaks / head_peak, 1 / 64), 1.0)
    scale = head_peak * tl.sqrt(share) * (key_headroom / INT8_MAX)
    reach = tl.maximum(high - old_centre, old_centre - low)
    keys_change = has_keys & ((reach > old_scale * (INT8_MAX - 1)) | (scale > 2 * old_scale))
    centre = tl.where(keys_change, (low + high) * 0.5, old_centre)
    scale = tl.where(keys_change, scale, old_scale)

    values_change = value_peak > old_value_scale * E4M3_MAX
    exponent_bits = (value_peak * (value_headroom / E4M3_MAX)).to(tl.int32, bitcast=True) & 0x7F800000
    value_scale = tl.where(values_change, exponent_bits.to(tl.float32, bitcast=True), old_value_scale)
    if tl.program_id(1) == 0:
        tl.store(scales_ptr + channels, centre, exists)
        tl.store(scales_ptr + table_stride + channels, scale, exists)
        tl.store(scales_ptr + 2 * table_stride + channels, value_scale, exists)

    first = tl.program_id(1) * TILE
    step = tl.num_programs(1) * TILE
    if tl.max(keys_change.to(tl.int32)) > 0:
        key_ptrs = keys_ptr + video * keys_stride[0] + head * keys_stride[2] + columns * keys_stride[3]
        factor = tl.where(keys_change, old_scale / scale, 1.0)
        shift = (old_centre - centre) / scale
        for start in loop(first, key_slots, step):
            slots = (start + tl.arange(0, TILE)).to(tl.int64)[:, None]
            inside = (slots < key_slots) & exists
            codes = tl.load(key_ptrs + slots * keys_stride[1], inside, 0).to(tl.float32)
            codes = tl.minimum(tl.maximum(tl.floor(codes * factor + shift + 0.5), -INT8_MAX), INT8_MAX)
            tl.store(key_ptrs + slots * keys_stride[1], codes.to(tl.int8), inside)
    if tl.max(values_change.to(tl.int32)) > 0:
        value_ptrs = values_ptr + video * values_stride[0] + head * values_stride[2] + columns * values_stride[3]
        value_factor = tl.where(values_change, tl.div_rn(old_value_scale, value_scale), 1.0)
        for start in loop(first, value_slots, step):
            places = (start + tl.arange(0, TILE)).to(tl.int64)[:, None]
            inside = (places < value_slots // 16 * 16) & exists
            values = e4m3_values(tl.load(value_ptrs + places * values_stride[1], inside, 0))
            tl.store(value_ptrs + places * values_stride[1], e4m3_bytes(values * value_factor, NATIVE), inside)


def fit_int8_scales(
    k: Tensor, v: Tensor, keys: Tensor, values: Tensor, scales: Tensor, extremes: Tensor,
    slots: Tensor, cos: Tensor, sin: Tensor, k_weight: Tensor | None, eps: float,
    S: int, turning: int, key_headroom: float, value_headroom: float,
) -> Tensor:
    """Fit the cache's scales to the rows that are about to be written, and return the inverse of `slots`.

    The result is int32 [B * S]. It holds the row that goes to each of `slots`, and is undefined elsewhere. `scales` and
    `extremes` are [3, B, H, D] with equal strides, and contiguous but for their first axis.
    """
    _, N, H, D = k.shape
    B = len(keys)
    gpu = target.current()
    programs = 2 * gpu.sms  # enough to fill the GPU
    old_scales = scales.new_empty(scales.shape)
    row_of_slot = slots.new_empty(B * S, dtype=torch.int32)

    block = power_of_two(H * D)
    rows = max(1, min(2 * gpu.row_tile // block, 256))
    rows_each = cdiv(N, programs * rows) * rows
    int8_extremes_kernel[cdiv(N, rows_each), B](
        k, strides(k), v, strides(v), slots, cos, strides(cos), sin, strides(sin), dense(k_weight), eps,
        extremes, scales, scales.stride(0), old_scales, row_of_slot, N, S, rows_each,
        TURNING=turning, D=D, WIDTH=H * D, BLOCK=block, ROWS=rows, num_warps=8 if block <= 8192 else 16,
    )
    tile = 1024 if gpu is target.INTERPRETER else RESCALED_TILE
    int8_rescale_kernel[B * H, min(cdiv(2 * programs, B * H), cdiv(keys.shape[1], tile))](
        keys, strides(keys), values.view(torch.uint8), strides(values), extremes, scales, scales.stride(0), old_scales,
        key_headroom, value_headroom, H, keys.shape[1], values.shape[1],
        D=D, BD=power_of_two(D), TILE=tile, NATIVE=has_e4m3_cast(),
    )
    return row_of_slot
# fmt: on
