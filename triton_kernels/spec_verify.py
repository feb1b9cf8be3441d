"""Verification of drafted text: one read of the logits, with no sort and no softmax."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from .common import at, cdiv, loop, power_of_two, strides

BLOCK = 2048  # a row's vocabulary is split, or one sentence's few rows would leave most SMs idle
SPLITS = 16


@triton.jit
def load_logits(pointers, mask):
    x = tl.load(pointers, mask, float("-inf")).to(tl.float32)
    return tl.where(x == x, x, float("inf"))


# fmt: off
@triton.jit(do_not_specialize=["K", "draft_video_stride"])
def scan_logits_kernel(
    logits_ptr, logits_stride, draft_ptr, draft_video_stride, values_ptr, counts_ptr, K, V, span, BLOCK: tl.constexpr,
):
    """Scan one part of the vocabulary at one position. Axis 0 of the grid is the position, and axis 1 the part.

    logits, draft:  [B, K + 1, V], and the drafted tokens [B, K]
    span:           the tokens in a part, which are read BLOCK at a time
    values:         [B * (K + 1), parts, 2], which gets the part's best logit, and the drafted token's logit
    counts:         the same shape, which gets the part's best token, and how many of its tokens beat the drafted one
    """
    video = (tl.program_id(0) // (K + 1)).to(tl.int64)
    row = tl.program_id(0) % (K + 1)
    drafted = tl.load(draft_ptr + video * draft_video_stride + row, row < K, -1)
    known = (drafted >= 0) & (drafted < V)
    own = load_logits(at(logits_ptr, logits_stride, video, row, drafted), known)

    first = tl.program_id(1) * span
    within = tl.arange(0, BLOCK)
    best = tl.full([BLOCK], float("-inf"), tl.float32)
    tokens = first + within
    ahead = tl.zeros([BLOCK], tl.int32)
    for start in loop(0, span, BLOCK):
        columns = first + start + within
        x = load_logits(at(logits_ptr, logits_stride, video, row, columns), columns < V)
        tokens = tl.where(x > best, columns, tokens)
        best = tl.maximum(x, best)
        ahead += ((x > own) | ((x == own) & (columns < drafted))).to(tl.int32)

    top = tl.max(best)
    out = 2 * (tl.program_id(0).to(tl.int64) * tl.num_programs(1) + tl.program_id(1))
    tl.store(values_ptr + out, top)
    tl.store(values_ptr + out + 1, tl.where(known, own, float("nan")))
    tl.store(counts_ptr + out, tl.min(tl.where(best == top, tokens, V)))
    tl.store(counts_ptr + out + 1, tl.sum(ahead))


@triton.jit(do_not_specialize=["K", "beta", "splits"])
def first_failure_kernel(
    values_ptr, counts_ptr, kept_ptr, next_ptr, K, V, beta, tau, splits, ROWS: tl.constexpr, SPLITS: tl.constexpr,
):
    """Find how many of a sentence's K drafted tokens are accepted, and the token that follows them.

    values, counts:  the partial results of `scan_logits_kernel`, from `splits` parts of the vocabulary of V tokens
    kept, next:      [B], the two results
    beta, tau:       a token passes if its rank is below beta, and its logit within tau of the best
    ROWS, SPLITS:    powers of two that are at least K + 1 and `splits`
    """
    video = tl.program_id(0).to(tl.int64)
    rows = tl.arange(0, ROWS)
    parts = tl.arange(0, SPLITS)[None, :]
    starts = 2 * (video * (K + 1) + rows) * splits
    places = starts[:, None] + 2 * parts
    inside = (rows[:, None] <= K) & (parts < splits)
    tops = tl.load(values_ptr + places, inside, float("-inf"))
    best = tl.max(tops, 1)
    tokens = tl.min(tl.where(tops == best[:, None], tl.load(counts_ptr + places, inside, V), V), 1)
    own = tl.load(values_ptr + starts + 1, rows <= K, float("nan"))
    rank = tl.sum(tl.load(counts_ptr + places + 1, inside, 0), 1)
    passes = (rank < beta) & ((own == best) | (own >= best - tau))  # an unknown token's logit is NaN
    kept = tl.min(tl.where(passes, K, rows))
    tl.store(kept_ptr + video, kept)
    tl.store(next_ptr + video, tl.sum(tl.where(rows == kept, tokens, 0)))
# fmt: on


def spec_verify(logits: Tensor, draft: Tensor, beta: int, tau: float) -> tuple[Tensor, Tensor]:
    B, rows, V = logits.shape
    draft = draft.contiguous()
    kept, following = (logits.new_empty(B, dtype=torch.int64) for _ in range(2))
    span = BLOCK * cdiv(V, BLOCK * SPLITS)
    splits = cdiv(V, span)
    values, counts = (logits.new_empty((B * rows, splits, 2), dtype=dtype) for dtype in (torch.float32, torch.int32))
    if B:
        scan_logits_kernel[(B * rows, splits)](
            logits, strides(logits), draft, rows - 1, values, counts, rows - 1, V, span, BLOCK=BLOCK, num_warps=8
        )
        tile = {"ROWS": max(32, power_of_two(rows)), "SPLITS": SPLITS}
        first_failure_kernel[(B,)](values, counts, kept, following, rows - 1, V, min(beta, V), tau, splits, **tile)
    return kept, following
