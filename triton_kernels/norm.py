"""The norms of a block: gated residual, LayerNorm and modulation between two branches, and RMS norm."""

from functools import partial

import torch
import triton
import triton.language as tl
from torch import Tensor

from .common import at, my_rows, narrow, rms_normalise, row_launch, store, strides
from .fp8 import has_e4m3_cast, store_quantised


@triton.jit
def look_up(table_ptr, stride, segments, columns, WIDTH: tl.constexpr):
    """Load each row's entry of a table [T, WIDTH], as float32."""
    pointers = table_ptr + segments * stride[0] + columns.to(tl.int64) * stride[1]
    return tl.load(pointers, columns < WIDTH, 0.0).to(tl.float32)


# fmt: off
@triton.jit(do_not_specialize=["N", "T"])
def residual_norm_kernel(
    x_ptr, x_stride, update_ptr, update_stride, total_ptr, normed_ptr, out_stride, scale_ptr,
    gate_ptr, gate_stride, weight_ptr, weight_stride, bias_ptr, bias_stride,
    segments_ptr, segments_stride, eps,
    N, T,
    DTYPE: tl.constexpr, NATIVE: tl.constexpr, WIDTH: tl.constexpr, BLOCK: tl.constexpr, ROWS: tl.constexpr,
):
    """Write `total = x + gate * update` and its modulated layer norm, for ROWS rows.

    gate, weight, bias:  tables [T, WIDTH], in which `segments` [B, N] picks each row's entry
    scale:               float32 [B, N]. If it is given, `normed` is in e4m3, and this gets each row's scale
    DTYPE, NATIVE:       for e4m3: the dtype that the norm is rounded to first, and whether the GPU has the cast
    """
    video, rows = my_rows(N, ROWS)
    columns = tl.arange(0, BLOCK)[None, :]
    inside = (rows < N) & (columns < WIDTH)
    segments = 0
    if segments_ptr is not None:
        segments = tl.load(segments_ptr + video * segments_stride[0] + rows * segments_stride[1], rows < N, 0)
        segments = tl.minimum(tl.maximum(segments, 0), T - 1).to(tl.int64)

    x = tl.load(at(x_ptr, x_stride, video, rows, columns), inside, 0.0)
    if update_ptr is not None:
        update = tl.load(at(update_ptr, update_stride, video, rows, columns), inside, 0.0).to(tl.float32)
        if gate_ptr is not None:
            update *= look_up(gate_ptr, gate_stride, segments, columns, WIDTH)
        x = narrow(x.to(tl.float32) + update, x.dtype)
    tl.store(at(total_ptr, out_stride, video, rows, columns), x, inside)

    x = x.to(tl.float32)
    centred = tl.where(inside, x - tl.sum(x, 1, keep_dims=True) / WIDTH, 0.0)
    normed = centred * tl.rsqrt(tl.sum(centred * centred, 1, keep_dims=True) / WIDTH + eps)
    normed *= look_up(weight_ptr, weight_stride, segments, columns, WIDTH)
    normed += look_up(bias_ptr, bias_stride, segments, columns, WIDTH)
    out = at(normed_ptr, out_stride, video, rows, columns)
    if scale_ptr is None:
        store(out, normed, inside)
    else:
        rounded = narrow(normed, DTYPE).to(tl.float32)  # as if it had been stored first
        store_quantised(out, scale_ptr + video * N + rows, rounded, inside, rows < N, NATIVE)


def residual_norm(
    x: Tensor, update: Tensor | None, gate: Tensor | None, weight: Tensor, bias: Tensor, segments: Tensor | None,
    eps: float, fp8: bool = False,
) -> tuple[Tensor, ...]:
    """Return the total and its norm in the update's dtype. With `fp8`, return the norm in e4m3, and its row scales."""
    dtype = (x if update is None else update).dtype
    total = x.new_empty(x.shape)
    normed = x.new_empty(x.shape, dtype=torch.uint8 if fp8 else dtype)
    scales = x.new_empty((*x.shape[:2], 1), dtype=torch.float32) if fp8 else None
    if x.numel():
        tables = max(1 if table is None else table.shape[0] for table in (gate, weight, bias))
        grid, options = row_launch(*x.shape)
        residual_norm_kernel[grid](  # `strides` makes a table of one row serve every segment
            x, strides(x), update, strides(update), total, normed, strides(total), scales,
            gate, strides(gate), weight, strides(weight), bias, strides(bias),
            segments, strides(segments), eps,
            x.shape[1], tables, DTYPE=getattr(tl, str(dtype).removeprefix("torch.")), NATIVE=has_e4m3_cast(), **options,
        )
    return (total, normed) if scales is None else (total, normed.view(torch.float8_e4m3fn), scales)


residual_norm_fp8 = partial(residual_norm, fp8=True)


@triton.jit(do_not_specialize=["N"])
def rms_norm_kernel(
    x_ptr, x_stride, out_ptr, out_stride, weight_ptr, eps, N,
    WIDTH: tl.constexpr, BLOCK: tl.constexpr, ROWS: tl.constexpr,
):
    """RMS-norm ROWS rows of x [B, N, WIDTH], and scale them by `weight` [WIDTH]."""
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
