"""Rounding to e4m3. Kernels store its bytes, as cards before sm_89 have no such type."""

import triton
import triton.language as tl

from . import target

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
