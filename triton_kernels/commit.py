"""Selection of the tokens that stay active, by a threshold or a top-k, and compaction of their positions."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from .common import dense, loop


@triton.jit
def load_ranks(active_ptr, scores_ptr, tokens, N, LARGEST: tl.constexpr):
    """Load 33-bit integer sort keys in the order of `commit_top_k`. An infinite score counts as +-LARGEST."""
    scores = tl.load(scores_ptr + tokens, tokens < N, 0.0).to(tl.float32)
    size = tl.where(scores == scores, tl.minimum(tl.abs(scores), LARGEST), float("inf")).to(tl.int32, bitcast=True)
    is_active = tl.load(active_ptr + tokens, tokens < N, 0) != 0
    return (is_active.to(tl.int64) << 32) + (tl.where(scores < 0, -size, size).to(tl.int64) + 0x7FFFFFFF)


@triton.jit
def select(active_ptr, scores_ptr, count, N, LARGEST: tl.constexpr, BLOCK: tl.constexpr):
    """Radix-select the top `count` tokens. Return the lowest rank that is kept, and how many of that rank are."""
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
@triton.jit(do_not_specialize=["limit", "N", "frame_tokens"])
def compact_kernel(
    active_ptr, scores_ptr, limit, limits_ptr, kept_ptr, index_ptr, count_ptr, N, frame_tokens,
    TOP_K: tl.constexpr, LARGEST: tl.constexpr, BLOCK: tl.constexpr,
):
    """Select the tokens of one video that stay active in the next step, and list their positions.

    active, scores, kept:  [B, N]. Without scores, the active tokens are kept
    limit, limits:         the threshold, or with TOP_K the count to keep. A tensor replaces the number: thresholds
                           [B, F] for frames of `frame_tokens` tokens, or counts [B]
    index, count:          [B, N], the kept positions and then -1; [B], how many there are
    LARGEST:               the score that an infinity counts as in a top-k
    """
    video = tl.program_id(0)
    first = video.to(tl.int64) * N
    if TOP_K:
        if limits_ptr is not None:
            limit = tl.load(limits_ptr + video)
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
            if limits_ptr is None:
                threshold = limit
            else:
                threshold = tl.load(limits_ptr + video * (N // frame_tokens) + tokens // frame_tokens, tokens < N, 0.0)
            keep &= (scores <= threshold) == 0  # not `>`: a NaN score stays active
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
    """Return the fields of `Commit`: the mask of kept tokens, their positions, and their count.

    With scores, `limit` is the threshold, or with `top_k` the count to keep. A tensor `limits` replaces it.
    """
    B = active.shape[0]
    N = active.shape[1:].numel()
    kept = active.new_empty(active.shape)
    index = active.new_empty((B, N), dtype=torch.int32)
    count = active.new_empty(B, dtype=torch.int32)
    if B:
        compact_kernel[(B,)](
            dense(active), dense(scores), limit, dense(limits), kept, index, count, N, active.shape[2:].numel(),
            TOP_K=top_k, LARGEST=0.0 if scores is None else torch.finfo(scores.dtype).max, BLOCK=2048, num_warps=8,
        )
    return kept, index, count
