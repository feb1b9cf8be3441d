"""Rounding to e4m3, and an FP8 layer's input rows. Kernels store bytes, as cards before sm_89 have no such type."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from . import target
from .common import LOG2_E, at, my_rows, narrow, row_launch, strides

E4M3_MAX = tl.constexpr(448.0)
MIN_AMAX = tl.constexpr(1e-12)  # of a row, so that one of zeros has a scale too


def has_e4m3_cast() -> bool:
    """The interpreter has one, but it loses the carry into the exponent."""
    return not target.INTERPRETED and target.current().arch >= 89


@triton.jit
def e4m3_bytes(x, NATIVE: tl.constexpr):
    """Round float32 to the nearest even e4m3. It saturates, and keeps NaN."""
    if NATIVE:
        return x.to(tl.float8e4nv).to(tl.uint8, bitcast=True)
    else:
        size = tl.minimum(tl.abs(x), E4M3_MAX)
        bits = size.to(tl.int32, bitcast=True)
        normal = ((bits + 0x7FFFF + ((bits >> 20) & 1)) >> 20) - (120 << 3)  # the exponents' biases differ by 120
        subnormal = (size + 16384.0).to(tl.int32, bitcast=True) & 0xF  # at 2^14, a float32's last bit is 2^-9
        code = tl.where(x == x, tl.where(size < 0.015625, subnormal, normal), 0x7F)
        return (code | ((x.to(tl.int32, bitcast=True) >> 24) & 0x80)).to(tl.uint8)


@triton.jit
def store_quantised(pointers, scale_pointers, x, inside, row_exists, NATIVE: tl.constexpr):
    """Store whole float32 rows as e4m3, each with the scale that takes its largest value to 448."""
    amax = tl.maximum(tl.max(tl.where(inside, tl.abs(x), 0.0), 1, keep_dims=True), MIN_AMAX)
    tl.store(pointers, e4m3_bytes(x * (E4M3_MAX / amax), NATIVE), inside)
    tl.store(scale_pointers, amax / E4M3_MAX, row_exists)


@triton.jit
def gelu(x):
    """The tanh form, since (1 + tanh u) / 2 is sigmoid(2u)."""
    twice_u = 1.5957691216057308 * (x + 0.044715 * x * x * x)
    return x / (1.0 + tl.exp2(-twice_u * LOG2_E))


# fmt: off
@triton.jit(do_not_specialize=["N"])
def quantise_rows_kernel(
    x_ptr, x_stride, out_ptr, out_stride, scale_ptr, N,
    GELU: tl.constexpr, NATIVE: tl.constexpr, WIDTH: tl.constexpr, BLOCK: tl.constexpr, ROWS: tl.constexpr,
):
    video, rows = my_rows(N, ROWS)
    columns = tl.arange(0, BLOCK)[None, :]
    inside = (rows < N) & (columns < WIDTH)
    x = tl.load(at(x_ptr, x_stride, video, rows, columns), inside, 0.0)
    if GELU:
        x = narrow(gelu(x.to(tl.float32)), x.dtype)
    out = at(out_ptr, out_stride, video, rows, columns)
    store_quantised(out, scale_ptr + video * N + rows, x.to(tl.float32), inside, rows < N, NATIVE)
# fmt: on


def quantise_rows(x: Tensor, with_gelu: bool) -> tuple[Tensor, Tensor]:
    out = x.new_empty(x.shape, dtype=torch.uint8)
    scales = x.new_empty((*x.shape[:2], 1), dtype=torch.float32)
    if x.numel():
        grid, options = row_launch(*x.shape)
        quantise_rows_kernel[grid](
            x, strides(x), out, strides(out), scales, x.shape[1], GELU=with_gelu, NATIVE=has_e4m3_cast(), **options
        )
    return out.view(torch.float8_e4m3fn), scales
