"""What lies between two convolutions of a video VAE, and after its last. Channels are last, so a pixel is a row."""

import triton
import triton.language as tl
from torch import Tensor

from .common import my_rows, narrow, row_launch, store, strides


@triton.jit
def at_pixels(ptr, stride, video, frames, ys, xs, channels):
    """Pointers into [B, T, H, W, C]."""
    return ptr + video * stride[0] + frames * stride[1] + ys * stride[2] + xs * stride[3] + channels * stride[4]


@triton.jit
def my_pixels(T, H, W, ROWS: tl.constexpr):
    """This program's video, its pixels' frames, ys and xs [ROWS, 1], all 64-bit, and which of them exist."""
    video, rows = my_rows(T * H * W, ROWS)
    pixels = rows.to(tl.int32)  # a card divides in 32 bits far faster
    frames = pixels // (H * W)
    return video, frames.to(tl.int64), (pixels // W % H).to(tl.int64), (pixels % W).to(tl.int64), frames < T


# fmt: off
@triton.jit(do_not_specialize=["T", "H", "W"])
def norm_silu_kernel(
    x_ptr, x_stride, bias_ptr, residual_ptr, residual_stride, gain_ptr, total_ptr, total_stride, out_ptr, out_stride,
    T, H, W, UPSAMPLED: tl.constexpr, WIDTH: tl.constexpr, BLOCK: tl.constexpr, ROWS: tl.constexpr,
):
    video, frames, ys, xs, exists = my_pixels(T, H, W, ROWS)
    channels = tl.arange(0, BLOCK).to(tl.int64)[None, :]
    inside = exists & (channels < WIDTH)
    if UPSAMPLED:
        phase = 2 * (ys & 1) + (xs & 1)
        source = at_pixels(x_ptr, x_stride, video, frames, (ys + 1) >> 1, (xs + 1) >> 1, phase * WIDTH + channels)
    else:
        source = at_pixels(x_ptr, x_stride, video, frames, ys, xs, channels)
    x = tl.load(source, inside, 0.0).to(tl.float32)  # [ROWS, BLOCK]
    x += tl.load(bias_ptr + channels, channels < WIDTH, 0.0).to(tl.float32)
    if residual_ptr is not None:
        x += tl.load(at_pixels(residual_ptr, residual_stride, video, frames, ys, xs, channels), inside, 0.0)
    if total_ptr is not None:
        store(at_pixels(total_ptr, total_stride, video, frames, ys, xs, channels), x, inside)
    if gain_ptr is not None:
        x *= tl.rsqrt(tl.maximum(tl.sum(x * x, 1, keep_dims=True), 1e-24) / WIDTH)
        x *= tl.load(gain_ptr + channels, channels < WIDTH, 0.0).to(tl.float32)
        x *= tl.sigmoid(x)
    store(at_pixels(out_ptr, out_stride, video, frames, ys, xs, channels), x, inside)


@triton.jit(do_not_specialize=["T", "H", "W"])
def clamp_pixels_kernel(
    x_ptr, x_stride, bias_ptr, out_ptr, out_stride,
    T, H, W, WIDTH: tl.constexpr, BLOCK: tl.constexpr, ROWS: tl.constexpr,
):
    video, frames, ys, xs, exists = my_pixels(T, H, W, ROWS)
    channels = tl.arange(0, BLOCK).to(tl.int64)[None, :]
    inside = exists & (channels < WIDTH)
    x = tl.load(at_pixels(x_ptr, x_stride, video, frames, ys, xs, channels), inside, 0.0).to(tl.float32)
    x += tl.load(bias_ptr + channels, channels < WIDTH, 0.0).to(tl.float32)
    x = tl.where(x < -1.0, -1.0, tl.where(x > 1.0, 1.0, x))  # a NaN stays one
    if out_ptr.dtype.element_ty == tl.uint8:
        x = tl.floor(127.5 * (x + 1.0) + 0.5)
    out = narrow(x, out_ptr.dtype.element_ty)
    tl.store(at_pixels(out_ptr, out_stride, video, frames, ys, xs, channels), out, inside)


def norm_silu(
    x: Tensor, bias: Tensor, residual: Tensor | None, gain: Tensor | None, total: Tensor | None, out: Tensor,
    upsampled: bool,
) -> None:
    B, T, H, W, C = out.shape
    if out.numel():
        grid, options = row_launch(B, T * H * W, C)
        norm_silu_kernel[grid](
            x, strides(x), bias.contiguous(), residual, strides(residual), None if gain is None else gain.contiguous(),
            total, strides(total), out, strides(out), T, H, W, UPSAMPLED=upsampled, **options,
        )
# fmt: on


def clamp_pixels(x: Tensor, bias: Tensor, out: Tensor) -> None:
    B, T, H, W, C = out.shape
    if out.numel():
        grid, options = row_launch(B, T * H * W, C)
        clamp_pixels_kernel[grid](x, strides(x), bias.contiguous(), out, strides(out), T, H, W, **options)
