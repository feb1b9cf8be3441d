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


@triton.jit
def load_ranks(active_ptr, scores_ptr, tokens, N, LARGEST: tl.constexpr):
    """Integers of 33 bits in the order of `commit_top_k`. An infinity counts as the LARGEST finite score."""
    scores = tl.load(scores_ptr + tokens, tokens < N, 0.0).to(tl.float32)
    size = tl.where(scores == scores, tl.minimum(tl.abs(scores), LARGEST), float("inf")).to(tl.int32, bitcast=True)
    is_active = tl.load(active_ptr + tokens, tokens < N, 0) != 0
    return (is_active.to(tl.int64) << 32) + (tl.where(scores < 0, -size, size).to(tl.int64) + 0x7FFFFFFF)


@triton.jit
def select(active_ptr, scores_ptr, count, N, LARGEST: tl.constexpr, BLOCK: tl.constexpr):
    """A radix select, a byte at a time: the least rank that is kept, and how many tokens of that rank are."""
    least = tl.zeros((), tl.int64)
    digits = tl.arange(0, 256)
    for byte in loop(0, 5):
        counts = tl.zeros((256,), tl.int32)
        for start in loop(0, N, BLOCK):
            tokens = start + tl.arange(0, BLOCK)
            head = load_ranks(active_ptr, scores_ptr, tokens, N, LARGEST) >> (32 - 8 * byte)
            counts += tl.histogram((head & 255).to(tl.int32), 256, (tokens < N) & (head >> 8 == least))
        digit = tl.max(tl.where(tl.sum(counts) - tl.cumsum(counts, 0) + counts >= count, digits, 0))
        count -= tl.sum(tl.where(digits > digit, counts, 0))
        least = least * 256 + digit
    return least, count


# fmt: off
@triton.jit(do_not_specialize=["limit", "N"])
def compact_kernel(
    active_ptr, scores_ptr, limit, limits_ptr, kept_ptr, index_ptr, count_ptr, N,
    TOP_K: tl.constexpr, LARGEST: tl.constexpr, BLOCK: tl.constexpr,
):
    video = tl.program_id(0)
    first = video.to(tl.int64) * N
    if limits_ptr is not None:
        limit = tl.load(limits_ptr + video)
    if TOP_K:
        wanted = tl.minimum(tl.maximum(limit, 0), N).to(tl.int32)
        least, ties = select(active_ptr + first, scores_ptr + first, wanted, N, LARGEST, BLOCK)
    count = 0
    for start in loop(0, N, BLOCK):
        tokens = start + tl.arange(0, BLOCK)
        keep = tl.load(active_ptr + first + tokens, tokens < N, 0) != 0
        if TOP_K:
            ranks = load_ranks(active_ptr + first, scores_ptr + first, tokens, N, LARGEST)
            tied = (ranks == least).to(tl.int32)
            keep = (tokens < N) & ((ranks > least) | ((tied == 1) & (tl.cumsum(tied, 0) <= ties)))
            ties -= tl.sum(tied)
        elif scores_ptr is not None:
            scores = tl.load(scores_ptr + first + tokens, tokens < N, 0.0).to(tl.float32)
            keep &= (scores <= limit) == 0  # not `>`: a NaN score stays active
        tl.store(kept_ptr + first + tokens, keep, tokens < N)
        ones = keep.to(tl.int32)
        tl.store(index_ptr + first + count + tl.cumsum(ones, 0) - 1, tokens, keep)
        count += tl.sum(ones)

    for start in loop(count, N, BLOCK):
        rest = start + tl.arange(0, BLOCK)
        tl.store(index_ptr + first + rest, -1, rest < N)
    tl.store(count_ptr + video, count)


def compact(
    active: Tensor, scores: Tensor | None = None, limit: float = 0.0, limits: Tensor | None = None, top_k: bool = False,
) -> tuple[Tensor, Tensor, Tensor]:
    """The fields of `Commit`. With scores, `limit` is the threshold or the `top_k` count, unless `limits` [B] are."""
    B = active.shape[0]
    N = active.shape[1:].numel()
    kept = active.new_empty(active.shape)
    index = active.new_empty((B, N), dtype=torch.int32)
    count = active.new_empty(B, dtype=torch.int32)
    if B:
        compact_kernel[(B,)](
            dense(active), dense(scores), limit, limits, kept, index, count, N,
            TOP_K=top_k, LARGEST=0.0 if scores is None else torch.finfo(scores.dtype).max, BLOCK=2048, num_warps=8,
        )
    return kept, index, count
