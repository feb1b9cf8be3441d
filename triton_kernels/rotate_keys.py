"""Moving cached keys to other positions, by one more RoPE rotation."""

import triton
import triton.language as tl
from torch import Tensor

from .common import at, at_heads, my_rows, row_launch, store, strides
from .kv_cache import rotate


# fmt: off
@triton.jit(do_not_specialize=["N"])
def rotate_keys_kernel(
    k_ptr, k_stride, cos_ptr, cos_stride, sin_ptr, sin_stride, out_ptr, out_stride, N,
    D: tl.constexpr, WIDTH: tl.constexpr, BLOCK: tl.constexpr, ROWS: tl.constexpr,
):
    """Rotate ROWS rows of k [B, N, H, D] by the angles [B, N, D/2]. WIDTH is H * D, and `out` may be k."""
    video, rows = my_rows(N, ROWS)
    columns = tl.arange(0, BLOCK)[None, :]
    inside = (rows < N) & (columns < WIDTH)
    pairs = tl.arange(0, BLOCK // 2)[None, :] % (D // 2)
    k = tl.load(at_heads(k_ptr, k_stride, video, rows, columns, D), inside, 0.0).to(tl.float32)
    cos = tl.load(at(cos_ptr, cos_stride, video, rows, pairs), rows < N, 0.0)
    sin = tl.load(at(sin_ptr, sin_stride, video, rows, pairs), rows < N, 0.0)
    rotated = rotate(k, cos, sin, ROWS, BLOCK)
    tl.debug_barrier()  # in place, another thread may have yet to read what this one writes
    store(at_heads(out_ptr, out_stride, video, rows, columns, D), rotated, inside)


def rotate_keys(k: Tensor, cos: Tensor, sin: Tensor, out: Tensor) -> None:
    if k.numel() == 0:
        return
    B, N, H, D = k.shape
    grid, options = row_launch(B, N, H * D)
    rotate_keys_kernel[grid](k, strides(k), cos, strides(cos), sin, strides(sin), out, strides(out), N, D=D, **options)
