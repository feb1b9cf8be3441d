"""Rounding to e4m3, and quantising an FP8 layer's input. Kernels store bytes: GPUs before sm_89 lack the type."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from . import target
from .common import at, cdiv, my_rows, narrow, piece_launch, sigmoid, strides

E4M3_MAX = tl.constexpr(448.0)
MIN_AMAX = tl.constexpr(1e-12)  # the floor on a row's largest magnitude, so that a row of zeros has a scale too


def has_e4m3_cast() -> bool:
    """Return whether the target's own cast to e4m3 can be used. The interpreter's loses the carry into the exponent."""
    return not target.INTERPRETED and target.current().arch >= 89


@triton.jit
def e4m3_bytes(x, NATIVE: tl.constexpr):
    """Round float32 to e4m3 bytes, to nearest even. Saturate, and keep NaN. NATIVE uses the GPU's own cast."""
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
def e4m3_values(codes):
    """Return the float32 values of e4m3 bytes that are not NaN. Their bits are a float16's, with another bias."""
    bits = codes.to(tl.uint16)
    half = ((bits & 0x80) << 8) | ((bits & 0x7F) << 7)
    return half.to(tl.uint16).to(tl.float16, bitcast=True).to(tl.float32) * 256.0


@triton.jit
def store_quantised(pointers, scale_pointers, x, inside, row_exists, NATIVE: tl.constexpr):
    """Store whole float32 rows as e4m3, each with the scale that takes its largest value to 448."""
    amax = tl.maximum(tl.max(tl.where(inside, tl.abs(x), 0.0), 1, keep_dims=True), MIN_AMAX)
    tl.store(pointers, e4m3_bytes(x * (E4M3_MAX / amax), NATIVE), inside)
    tl.store(scale_pointers, amax / E4M3_MAX, row_exists)


@triton.jit
def gelu(x):
    """Compute the tanh form of GELU, using (1 + tanh u) / 2 = sigmoid(2u)."""
    twice_u = x * (x * x * (1.5957691216057308 * 0.044715) + 1.5957691216057308)
    return x * sigmoid(twice_u)


# fmt: off
@triton.jit(do_not_specialize=["N"])
def quantise_rows_kernel(
    x_ptr, x_stride, out_ptr, out_stride, scale_ptr, N,
    GELU: tl.constexpr, NATIVE: tl.constexpr, WIDTH: tl.constexpr, PIECE: tl.constexpr, ROWS: tl.constexpr,
):
    """Quantise ROWS rows of x [B, N, WIDTH] to e4m3, each with its own scale.

    out, scale:  uint8 [B, N, WIDTH], and contiguous float32 [B, N]
    GELU:        apply GELU first, and round it to the dtype of x
    NATIVE:      whether the GPU has a cast to e4m3
    PIECE:       a row is held in pieces of this many columns, so that WIDTH need not be padded to a power of two
    """
    video, rows = my_rows(N, ROWS)
    within = tl.arange(0, PIECE)[None, :]
    pieces = ()
    peaks = tl.zeros((ROWS, PIECE), tl.float32)
    for start in tl.static_range(0, WIDTH, PIECE):
        columns = within + start
        x = tl.load(at(x_ptr, x_stride, video, rows, columns), (rows < N) & (columns < WIDTH), 0.0)
        if GELU:
            x = narrow(gelu(x.to(tl.float32)), x.dtype)
        pieces += (x.to(tl.float32),)
        peaks = tl.maximum(peaks, tl.abs(x.to(tl.float32)))

    amax = tl.maximum(tl.max(peaks, 1, keep_dims=True), MIN_AMAX)
    for i in tl.static_range(len(pieces)):
        columns = within + i * PIECE
        codes = e4m3_bytes(pieces[i] * (E4M3_MAX / amax), NATIVE)
        tl.store(at(out_ptr, out_stride, video, rows, columns), codes, (rows < N) & (columns < WIDTH))
    tl.store(scale_ptr + video * N + rows, amax / E4M3_MAX, rows < N)


def quantise_rows(x: Tensor, with_gelu: bool) -> tuple[Tensor, Tensor]:
    B, N, width = x.shape
    out = x.new_empty(x.shape, dtype=torch.uint8)
    scales = x.new_empty((B, N, 1), dtype=torch.float32)
    if x.numel():
        options = piece_launch(N, width)
        quantise_rows_kernel[(B * cdiv(N, options["ROWS"]),)](
            x, strides(x), out, strides(out), scales, N, GELU=with_gelu, NATIVE=has_e4m3_cast(), **options,
        )
    return out.view(torch.float8_e4m3fn), scales
# fmt: on
