"""The elementwise work between a video VAE's convolutions, and after its last. Channels are last: a pixel is a row."""

from collections.abc import Sequence

import triton
import triton.language as tl
from torch import Tensor

from .common import dense, my_rows, narrow, row_launch, sigmoid, store, strides

Matrix = tuple[tuple[float, ...], ...]


@triton.jit
def pixel_offsets(stride, video, ys, xs, channels):
    """Return offsets into the first frame of a tensor [B, T, H, W, C]."""
    return video * stride[0] + ys * stride[2] + xs * stride[3] + channels * stride[4]


@triton.jit
def my_pixels(H, W, ROWS: tl.constexpr):
    """Return this program's video, its pixels' ys and xs [ROWS, 1], all 64-bit, and which pixels exist."""
    video, rows = my_rows(H * W, ROWS)
    pixels = rows.to(tl.int32)  # a GPU divides in 32 bits far faster
    ys = pixels // W
    return video, ys.to(tl.int64), (pixels - ys * W).to(tl.int64), ys < H


@triton.jit
def load_frames(pointers, frame_stride, inside, COUNT: tl.constexpr):
    """Load a tuple of COUNT tiles, one from each frame."""
    frames = ()
    for _ in tl.static_range(COUNT):
        frames += (tl.load(pointers, inside, 0.0).to(tl.float32),)
        pointers += frame_stride
    return frames


@triton.jit
def store_frames(pointers, frame_stride, frames, inside):
    for t in tl.static_range(len(frames)):
        store(pointers, frames[t], inside)
        pointers += frame_stride


@triton.jit
def transform(planes, MATRIX: tl.constexpr):
    """Multiply a tuple of tiles by a constant matrix, whose zeros cost nothing."""
    results = ()
    for row in tl.static_range(len(MATRIX)):
        total = tl.zeros_like(planes[0])
        for column in tl.static_range(len(planes)):
            if MATRIX[row][column] != 0:
                total += planes[column] * MATRIX[row][column]
        results += (total,)
    return results


@triton.jit
def normalise_and_activate(x, gain, WIDTH: tl.constexpr):
    """Return SiLU(RMSNorm(x) * gain), for rows whose columns past WIDTH are zero."""
    mean_square = tl.maximum(tl.sum(x * x, 1, keep_dims=True), 1e-24) * (1.0 / WIDTH)
    x = x * tl.rsqrt(mean_square) * gain
    return x * sigmoid(x)


# fmt: off
@triton.jit(do_not_specialize=["H", "W"])
def norm_silu_kernel(
    input_ptrs, input_stride, bias_ptr, gain_ptr, residual_ptr, residual_stride, total_ptr, total_stride,
    history_ptr, history_stride, out_ptr, out_stride, H, W,
    UPSAMPLED: tl.constexpr, OUTPUT_TRANSFORM: tl.constexpr, INPUT_TRANSFORM: tl.constexpr,
    WIDTH: tl.constexpr, BLOCK: tl.constexpr, ROWS: tl.constexpr,
):
    """Turn one convolution's result into the next one's input. A program holds all frames of ROWS pixels.

    It computes `total = input + bias + residual` and `out = SiLU(RMSNorm(total) * gain)`, on [B, T, H, W, WIDTH].
    Without a gain, `out` is the total.

    input_ptrs:       a pointer for each frame; or with OUTPUT_TRANSFORM, for each product of a Winograd convolution
    history:          the two frames before these. They are put in front of the output, and replaced by its last two
    UPSAMPLED:        the input has 4 * WIDTH channels, one set for each phase of a 2x upsampling, to be interleaved
    INPUT_TRANSFORM:  a constant matrix that turns the output's frames into the planes of a Winograd convolution
    """
    video, ys, xs, exists = my_pixels(H, W, ROWS)
    channels = tl.arange(0, BLOCK).to(tl.int64)[None, :]
    inside = exists & (channels < WIDTH)
    if UPSAMPLED:
        phase = 2 * (ys & 1) + (xs & 1)
        source = pixel_offsets(input_stride, video, (ys + 1) >> 1, (xs + 1) >> 1, phase * WIDTH + channels)
    else:
        source = pixel_offsets(input_stride, video, ys, xs, channels)

    # Every load comes before the first store, so that all are in flight together.
    inputs = ()
    for i in tl.static_range(len(input_ptrs)):
        inputs += (tl.load(input_ptrs[i] + source, inside, 0.0).to(tl.float32),)  # [ROWS, BLOCK]
    if OUTPUT_TRANSFORM is not None:
        inputs = transform(inputs, OUTPUT_TRANSFORM)
    if residual_ptr is not None:
        residual_ptr += pixel_offsets(residual_stride, video, ys, xs, channels)
        residuals = load_frames(residual_ptr, residual_stride[1], inside, len(inputs))
    frames = ()
    if history_ptr is not None:
        history_ptr += pixel_offsets(history_stride, video, ys, xs, channels)
        frames = load_frames(history_ptr, history_stride[1], inside, 2)
    # Loaded in the tile's shape. Triton would otherwise move every frame into the layout of these single rows.
    each_row = tl.broadcast_to(channels, (ROWS, BLOCK))
    bias = tl.load(bias_ptr + each_row, each_row < WIDTH, 0.0).to(tl.float32)
    if gain_ptr is not None:
        gain = tl.load(gain_ptr + each_row, each_row < WIDTH, 0.0).to(tl.float32)

    totals = ()
    for t in tl.static_range(len(inputs)):
        x = inputs[t] + bias
        if residual_ptr is not None:
            x += residuals[t]
        totals += (x,)
        if gain_ptr is not None:
            x = normalise_and_activate(x, gain, WIDTH)
        # Rounded as the history stores it, so that an overflow there shows in this call's output too.
        frames += (narrow(x, out_ptr.dtype.element_ty).to(tl.float32),)

    if total_ptr is not None:
        store_frames(total_ptr + pixel_offsets(total_stride, video, ys, xs, channels), total_stride[1], totals, inside)
    if history_ptr is not None:
        store_frames(history_ptr, history_stride[1], (frames[len(frames) - 2], frames[len(frames) - 1]), inside)
    if INPUT_TRANSFORM is not None:
        frames = transform(frames, INPUT_TRANSFORM)
    store_frames(out_ptr + pixel_offsets(out_stride, video, ys, xs, channels), out_stride[1], frames, inside)


@triton.jit(do_not_specialize=["T", "H", "W"])
def clamp_pixels_kernel(
    x_ptr, x_stride, bias_ptr, out_ptr, out_stride,
    T, H, W, WIDTH: tl.constexpr, BLOCK: tl.constexpr, ROWS: tl.constexpr,
):
    """Add the bias to ROWS pixels of x [B, T, H, W, WIDTH] and clamp them to [-1, 1], which uint8 holds as 0 to 255."""
    video, lines, xs, exists = my_pixels(T * H, W, ROWS)
    frames = (lines.to(tl.int32) // H).to(tl.int64)
    ys = lines - frames * H
    channels = tl.arange(0, BLOCK).to(tl.int64)[None, :]
    inside = exists & (channels < WIDTH)
    x_ptr += frames * x_stride[1] + pixel_offsets(x_stride, video, ys, xs, channels)
    out_ptr += frames * out_stride[1] + pixel_offsets(out_stride, video, ys, xs, channels)
    x = tl.load(x_ptr, inside, 0.0).to(tl.float32)
    x += tl.load(bias_ptr + channels, channels < WIDTH, 0.0).to(tl.float32)
    x = tl.where(x < -1.0, -1.0, tl.where(x > 1.0, 1.0, x))  # NaN stays NaN
    if out_ptr.dtype.element_ty == tl.uint8:
        x = tl.floor(127.5 * (x + 1.0) + 0.5)
    store(out_ptr, x, inside)


def causal_norm_silu(
    inputs: Sequence[Tensor], bias: Tensor, residual: Tensor | None, gain: Tensor | None, total: Tensor | None,
    history: Tensor | None, out: Tensor, upsampled: bool,
    output_transform: Matrix | None, input_transform: Matrix | None,
) -> None:
    B, planes, H, W, C = out.shape
    if out.numel() == 0:
        return
    tile_scale = 0.5 if planes > 2 else 2  # a thread holds 8 values of each of many planes, or 32 of few
    grid, options = row_launch(B, H * W, C, tile_scale)
    norm_silu_kernel[grid](
        tuple(inputs), strides(inputs[0][:, None]), bias.contiguous(), dense(gain),
        residual, strides(residual), total, strides(total), history, strides(history), out, strides(out), H, W,
        UPSAMPLED=upsampled, OUTPUT_TRANSFORM=output_transform, INPUT_TRANSFORM=input_transform, **options,
    )


def norm_silu(
    x: Tensor, bias: Tensor, residual: Tensor | None, gain: Tensor | None, total: Tensor | None, out: Tensor,
    upsampled: bool,
) -> None:
    """Launch once for each video. Its frames are independent, so they run as a batch of single frames."""
    for b in range(len(out)):
        own_residual = None if residual is None else residual[b, :, None]
        own_total = None if total is None else total[b, :, None]
        causal_norm_silu([x[b]], bias, own_residual, gain, own_total, None, out[b, :, None], upsampled, None, None)
# fmt: on


def clamp_pixels(x: Tensor, bias: Tensor, out: Tensor) -> None:
    B, T, H, W, C = out.shape
    if out.numel():
        grid, options = row_launch(B, T * H * W, C)
        clamp_pixels_kernel[grid](x, strides(x), bias.contiguous(), out, strides(out), T, H, W, **options)
