"""Gaussian smoothing of a verifier's scores, with a standard deviation of one token and one frame."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from .common import loop, my_rows, row_launch


@triton.jit
def mirror(i, n):
    """Reflect i >= -4 into [0, n) without repeating the edge, as often as it takes."""
    period = tl.maximum(2 * n - 2, 1)
    i = tl.abs(i) % period
    return tl.where(i < n, i, period - i)


@triton.jit(do_not_specialize=["F", "H", "W"])
def smooth_kernel(scores_ptr, out_ptr, F, H, W, WIDTH: tl.constexpr, BLOCK: tl.constexpr, ROWS: tl.constexpr):
    """Smooth ROWS scores of one frame, each over its 9x9 neighbours in that frame and in every later one.

    scores, out:   contiguous [B, F, H, W]
    WIDTH, BLOCK:  the 81 taps of a frame, and that count padded to a power of two
    """
    plane, places = my_rows(H * W, ROWS)  # a plane is one frame of one video
    taps = tl.arange(0, BLOCK)[None, :]
    dy = taps // 9 - 4
    dx = taps % 9 - 4
    gaussian = tl.where(taps < WIDTH, tl.exp(-0.5 * (dy * dy + dx * dx).to(tl.float32)), 0.0)
    place = places.to(tl.int32)
    pointers = scores_ptr + plane * H * W + (mirror(place // W + dy, H) * W + mirror(place % W + dx, W))
    mask = (places < H * W) & (taps < WIDTH)

    total = tl.zeros((ROWS, BLOCK), tl.float32)
    weights = 0.0
    for ahead in loop(0, F - (plane % F).to(tl.int32)):
        weight = tl.exp(-0.5 * ahead * ahead + tl.zeros((), tl.float32))
        total += weight * tl.load(pointers, mask, 0.0).to(tl.float32)
        weights += weight
        pointers += H * W

    smoothed = tl.sum(total * gaussian, 1, keep_dims=True) / (weights * tl.sum(gaussian))
    tl.store(out_ptr + plane * H * W + places, smoothed, places < H * W)


def smooth(scores: Tensor) -> Tensor:
    """Return the smoothed scores [B, F, H, W], in float32."""
    out = scores.new_empty(scores.shape, dtype=torch.float32)
    if out.numel():
        B, F, H, W = scores.shape
        grid, options = row_launch(B * F, H * W, 81)
        smooth_kernel[grid](scores.contiguous(), out, F, H, W, **options)
    return out
