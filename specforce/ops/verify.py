"""The acceptance rule of speculative text decoding."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from .backends import register
from .checks import FLOATS, INDICES, Arguments, check_int

MAX_DRAFT = 255
MAX_VOCABULARY = 1 << 30


def spec_verify(
    logits: Tensor, draft: Tensor, beta: int = 3, tau: float = 1.0, *, backend: str = "auto"
) -> tuple[Tensor, Tensor]:
    """Return how many drafted tokens to keep, and the target model's best token after them; both int64 [B].

    logits:  [B, k + 1, V], the target's logits for each drafted position and for the next
    draft:   integers [B, k]. One outside [0, V) fails, so -1 pads a shorter draft

    Tokens are kept for as long as each is among the best `beta` and at most `tau` below the best.
    """
    args = Arguments("B k", INDICES, draft=draft)
    args.sizes["k+1"] = draft.shape[1] + 1
    args.add("B k+1 V", FLOATS, logits=logits)
    if draft.shape[1] > MAX_DRAFT or not 1 <= logits.shape[2] <= MAX_VOCABULARY:
        raise ValueError(f"logits must have k <= {MAX_DRAFT} and V in 1..{MAX_VOCABULARY}; got {list(logits.shape)}")
    if not tau >= 0:
        raise ValueError(f"tau must be at least 0; got {tau}")
    return torch.ops.specforce.spec_verify(logits, draft, check_int("beta", beta, 1), tau, backend)


@register(lambda x, *_: tuple(x.new_empty(x.shape[:1], dtype=torch.int64) for _ in range(2)), kernel="spec_verify")
def spec_verify_torch(logits: Tensor, draft: Tensor, beta: int, tau: float) -> tuple[Tensor, Tensor]:
    """Compute `spec_verify` in PyTorch. A gap of log-probabilities equals the gap of their logits."""
    logits = logits.float().nan_to_num(math.inf, math.inf, -math.inf)
    drafted = draft.long()[..., None]
    best, tokens = logits.max(2)
    rows = logits[:, :-1]
    V = logits.shape[2]
    own = rows.gather(2, drafted.clamp(0, V - 1))
    rank = torch.where(torch.arange(V, device=logits.device) < drafted, rows >= own, rows > own).sum(2)
    near = (own[..., 0] == best[:, :-1]) | (own[..., 0] >= best[:, :-1] - tau)
    passes = (draft >= 0) & (draft < V) & (rank < min(beta, V)) & near
    kept = F.pad(passes, (0, 1)).byte().argmin(1)
    return kept, tokens.gather(1, kept[:, None])[:, 0]
