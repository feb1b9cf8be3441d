"""From scores to the list of tokens that stay active: smoothing, as in `ops.smooth_scores`, and compaction."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from .common import dense, loop, my_rows, row_launch


@triton.jit
def mirror(i, n):
    """Reflect i >= -4 into [0, n) without repeating the edge, as often as it takes."""
    period = tl.maximum(2 * n - 2, 1)
    i = tl.abs(i) % period
    return tl.where(i < n, i, period - i)


@triton.jit(do_not_specialize=["F", "H", "W"])
def smooth_kernel(scores_ptr, out_ptr, F, H, W, WIDTH: tl.constexpr, BLOCK: tl.constexpr, ROWS: tl.constexpr):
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
    out = scores.new_empty(scores.shape, dtype=torch.float32)
    if out.numel():
        B, F, H, W = scores.shape
        grid, options = row_launch(B * F, H * W, 81)
        smooth_kernel[grid](scores.contiguous(), out, F, H, W, **options)
    return out


@triton.jit(do_not_specialize=["N"])
def compact_kernel(active_ptr, scores_ptr, threshold, kept_ptr, index_ptr, count_ptr, N, BLOCK: tl.constexpr):
    video = tl.program_id(0)
    first = video.to(tl.int64) * N
    count = 0
    for start in loop(0, N, BLOCK):
        tokens = start + tl.arange(0, BLOCK)
        keep = tl.load(active_ptr + first + tokens, tokens < N, 0) != 0
        if scores_ptr is not None:
            scores = tl.load(scores_ptr + first + tokens, tokens < N, 0.0).to(tl.float32)
            keep &= (scores <= threshold) == 0  # not `>`: a NaN score stays active
        tl.store(kept_ptr + first + tokens, keep, tokens < N)
        ones = keep.to(tl.int32)
        tl.store(index_ptr + first + count + tl.cumsum(ones, 0) - 1, tokens, keep)
        count += tl.sum(ones)

    for start in loop(count, N, BLOCK):
        rest = start + tl.arange(0, BLOCK)
        tl.store(index_ptr + first + rest, -1, rest < N)
    tl.store(count_ptr + video, count)


def compact(active: Tensor, scores: Tensor | None = None, threshold: float = 0.0) -> tuple[Tensor, Tensor, Tensor]:
    """The mask [B, ...], index [B, N] and count [B] of the active tokens, less those that score at most `threshold`."""
    B = active.shape[0]
    N = active.shape[1:].numel()
    kept = active.new_empty(active.shape)
    index = active.new_empty((B, N), dtype=torch.int32)
    count = active.new_empty(B, dtype=torch.int32)
    if B:
        compact_kernel[(B,)](dense(active), dense(scores), threshold, kept, index, count, N, BLOCK=2048, num_warps=8)
    return kept, index, count
