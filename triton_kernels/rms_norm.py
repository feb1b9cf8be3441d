"""RMS norm over the whole width."""

import triton
import triton.language as tl
from torch import Tensor

from .common import at, my_rows, rms_normalise, row_launch, store, strides


# fmt: off
@triton.jit(do_not_specialize=["N"])
def rms_norm_kernel(
    x_ptr, x_stride, out_ptr, out_stride, weight_ptr, eps, N,
    WIDTH: tl.constexpr, BLOCK: tl.constexpr, ROWS: tl.constexpr,
):
    video, rows = my_rows(N, ROWS)
    columns = tl.arange(0, BLOCK)[None, :]
    inside = (rows < N) & (columns < WIDTH)
    x = tl.load(at(x_ptr, x_stride, video, rows, columns), inside, 0.0).to(tl.float32)
    store(at(out_ptr, out_stride, video, rows, columns), rms_normalise(x, weight_ptr, columns, eps, WIDTH), inside)
# fmt: on


def rms_norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    out = x.new_empty(x.shape)
    if x.numel():
        grid, options = row_launch(*x.shape)
        rms_norm_kernel[grid](x, strides(x), out, strides(out), weight.contiguous(), eps, x.shape[1], **options)
    return out
