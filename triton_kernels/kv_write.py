"""Keys and values into their cache slots."""

import triton
import triton.language as tl
from torch import Tensor

from .common import at_heads, my_rows, row_launch, strides


@triton.jit
def load_slots(slots_ptr, stride, video, rows, N, S):
    """The rows' slots, and which of them are to be written."""
    slots = tl.load(slots_ptr + video * stride[0] + rows * stride[1], rows < N, -1).to(tl.int64)
    return slots, (slots >= 0) & (slots < S)


# fmt: off
@triton.jit(do_not_specialize=["N", "S"])
def kv_write_kernel(
    k_ptr, k_stride, v_ptr, v_stride,
    k_cache_ptr, k_cache_stride, v_cache_ptr, v_cache_stride,
    slots_ptr, slots_stride,
    N, S,
    D: tl.constexpr, WIDTH: tl.constexpr, BLOCK: tl.constexpr, ROWS: tl.constexpr,
):
    video, rows = my_rows(N, ROWS)
    columns = tl.arange(0, BLOCK)[None, :]
    slots, written = load_slots(slots_ptr, slots_stride, video, rows, N, S)
    mask = written & (columns < WIDTH)

    k = tl.load(at_heads(k_ptr, k_stride, video, rows, columns, D), mask)
    v = tl.load(at_heads(v_ptr, v_stride, video, rows, columns, D), mask)
    tl.store(at_heads(k_cache_ptr, k_cache_stride, video, slots, columns, D), k, mask)
    tl.store(at_heads(v_cache_ptr, v_cache_stride, video, slots, columns, D), v, mask)


def kv_write(k: Tensor, v: Tensor, k_cache: Tensor, v_cache: Tensor, slots: Tensor) -> None:
    if k.numel() == 0:
        return
    B, N, H, D = k.shape
    grid, options = row_launch(B, N, H * D)
    kv_write_kernel[grid](
        k, strides(k), v, strides(v),
        k_cache, strides(k_cache), v_cache, strides(v_cache),
        slots, strides(slots),
        N, k_cache.shape[1], D=D, **options,
    )
