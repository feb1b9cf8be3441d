"""Pieces that several kernels share, and the work-arounds that keep Triton's interpreter exact."""

import math
from collections.abc import Iterator
from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from . import target

IN_INTERPRETER = tl.constexpr(target.INTERPRETED)
LOG2_E = tl.constexpr(math.log2(math.e))
PIECE_VALUES = 1024  # 16 bytes for each thread of four warps


def _interpreted_range(start: Any, stop: Any, step: Any = 1, **_: Any) -> Iterator[Any]:
    while start < stop:
        yield start
        start = start + step


# A loop with run-time bounds. Triton 3.6 cannot interpret `range` over them with NumPy 2.4 or later.
loop = _interpreted_range if target.INTERPRETED else tl.range


def cdiv(a: int, b: int) -> int:
    """Divide and round up. `triton.cdiv` has microseconds of wrapping, which every launch would pay."""
    return -(-a // b)


def power_of_two(n: int) -> int:
    """Return the least power of two that is at least n."""
    return 1 << max(n - 1, 0).bit_length()


def strides(x: Tensor | None) -> tuple[int, ...] | None:
    """Return a tensor's strides. In a batch of one the unused batch stride is zeroed, to avoid a recompilation."""
    if x is None:
        return None
    return (0, *x.stride()[1:]) if x.shape[0] == 1 else x.stride()


def dense(x: Tensor | None) -> Tensor | None:
    return None if x is None else x.contiguous()


def row_launch(B: int, N: int, width: int, tile_scale: float = 1) -> tuple[tuple[int], dict[str, int]]:
    """Return the grid and options of a kernel that holds whole rows of `width` values and finds them with `my_rows`.

    tile_scale:  a power of two, for a kernel that should hold more or fewer rows than usual
    """
    gpu = target.current()
    block = power_of_two(width)
    rows = max(1, int(gpu.row_tile * tile_scale) // block)
    if gpu is target.INTERPRETER:  # it compiles nothing, so its tiles may follow the row count
        rows = min(rows, power_of_two(N))
    warps = min(16, max(4, block // 512))
    return (B * cdiv(N, rows),), {"WIDTH": width, "BLOCK": block, "ROWS": rows, "num_warps": warps}


def piece_launch(N: int, width: int) -> dict[str, int]:
    """Return the options of a kernel that holds ROWS rows of `width` values in a tuple of pieces [ROWS, PIECE].

    A block must be a power of two wide, so a single one would be 45 % idle on 8,960 values, and 25 % on 1,536.
    """
    if target.current() is target.INTERPRETER:
        piece = min(power_of_two(width), 4 * PIECE_VALUES)
        return {"WIDTH": width, "PIECE": piece, "ROWS": min(power_of_two(N), 128)}
    piece = PIECE_VALUES if width > 2 * PIECE_VALUES else min(PIECE_VALUES // 2, power_of_two(width))
    warps = 4 if width <= 12 * PIECE_VALUES else 8
    return {"WIDTH": width, "PIECE": piece, "ROWS": PIECE_VALUES // piece, "num_warps": warps}


@triton.jit
def my_rows(N, ROWS: tl.constexpr):
    """Return this program's video and its rows [ROWS, 1], both 64-bit."""
    tiles = tl.cdiv(N, ROWS)
    video = tl.program_id(0) // tiles
    rows = tl.program_id(0) % tiles * ROWS + tl.arange(0, ROWS)
    return video.to(tl.int64), rows.to(tl.int64)[:, None]


@triton.jit
def at(ptr, stride, video, rows, columns):
    """Return pointers into a tensor [B, N, width]."""
    return ptr + video * stride[0] + rows.to(tl.int64) * stride[1] + columns.to(tl.int64) * stride[2]


@triton.jit
def at_heads(ptr, stride, video, rows, columns, D: tl.constexpr):
    """Return pointers into a tensor [B, N, H, D], for `columns` that run over all H * D values of a row."""
    within = (columns // D).to(tl.int64) * stride[2] + (columns % D).to(tl.int64) * stride[3]
    return ptr + video * stride[0] + rows * stride[1] + within


@triton.jit
def find_cache(cache_index_ptr, cache_entries, video, slots):
    """Return a video's batch entry in the cache, and its count of slots, which is 0 if the entry does not exist."""
    if cache_index_ptr is None:
        return video, slots
    else:
        entry = tl.load(cache_index_ptr + video).to(tl.int64)
        exists = (entry >= 0) & (entry < cache_entries)
        return tl.where(exists, entry, 0), tl.where(exists, slots, 0)


@triton.jit
def narrow(x, dtype: tl.constexpr):
    """Round floats to the nearest `dtype`. The interpreter would truncate to bfloat16, so there it rounds by hand."""
    if IN_INTERPRETER and dtype == tl.bfloat16 and x.dtype != dtype:
        bits = x.to(tl.float32).to(tl.uint32, bitcast=True)
        rounded = (bits + 0x7FFF + ((bits >> 16) & 1)) >> 16
        return tl.where(x == x, rounded, 0x7FC0).to(tl.uint16).to(tl.bfloat16, bitcast=True)
    else:
        return x if x.dtype == dtype else x.to(tl.float32).to(dtype)


@triton.jit
def reciprocal(x):
    """Return 1 / x in float32, in one instruction and within 1 ulp. A division takes about eight instructions."""
    if IN_INTERPRETER:
        return 1.0 / x
    else:
        return tl.inline_asm_elementwise("rcp.approx.ftz.f32 $0, $1;", "=f,f", [x], tl.float32, True, 1)


@triton.jit
def sigmoid(x):
    """Compute the sigmoid in two SFU instructions. `tanh.approx` would take one, but is only as exact as float16."""
    return reciprocal(1.0 + tl.exp2(x * -LOG2_E))


@triton.jit
def dot(a, b, acc):
    if IN_INTERPRETER:  # the interpreter's bfloat16 product is silently wrong
        return tl.dot(a.to(tl.float32), b.to(tl.float32), acc)
    elif a.dtype == tl.float32:  # three TF32 products keep float32's accuracy on tensor cores
        return tl.dot(a, b, acc, input_precision="tf32x3")
    else:
        return tl.dot(a, b, acc)


@triton.jit
def store(pointers, x, mask):
    """Store floats in the pointers' dtype."""
    tl.store(pointers, narrow(x, pointers.dtype.element_ty), mask)


@triton.jit
def rms_normalise(x, weight_ptr, columns, eps, WIDTH: tl.constexpr):
    """RMS-norm float32 rows, whose columns past WIDTH are zero."""
    weight = tl.load(weight_ptr + columns, columns < WIDTH, 0.0).to(tl.float32)
    return x * tl.rsqrt(tl.sum(x * x, 1, keep_dims=True) / WIDTH + eps) * weight
