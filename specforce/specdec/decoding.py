"""The rounds of drafting and verifying."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ..ops.checks import INDICES, check_dtype, check_int, check_same, check_shape
from .copying import CopyDrafter
from .drafter import Source
from .generation_config import LogitsProcessors, special_tokens
from .target import CachedTarget, check_target
from .verifying import AdaptiveDrafts, WholeDrafts


class Decoded(NamedTuple):
    sequences: Tensor  # [B, 1 + longest], as transformers gives them: the start token first, padding after the end
    lengths: Tensor  # [B], each one's new tokens, its end token included
    rounds: Tensor  # [B], the target's passes that each took part in

    @property
    def tokens_per_round(self) -> float:
        return int(self.lengths.sum()) / int(self.rounds.sum())


@torch.no_grad()
def generate(
    target: Any,
    drafter: Any,
    input_ids: Tensor,
    attention_mask: Tensor | None = None,
    *,
    max_new_tokens: int = 128,
    beta: int = 1,
    tau: float = 1.0,
    backend: str = "auto",
    adaptive: bool | None = None,
) -> Decoded:
    """Decode a batch. The result is the target's greedy output, whatever the drafter, unless `beta` relaxes that.

    drafter:   a `CopyDrafter`, a `Drafter`, or any object whose `start(source)` returns a function from the unfinished
               rows' numbers [b], their tokens so far [b, T] (padded on the right) and their lengths [b] to their
               drafts [b, k], in which -1 is no token
    beta:      above 1, also keep a drafted token that is among the best `beta` and at most `tau` below the best
    adaptive:  verify only as much of each draft as is likely to save time. By default, only with a `CopyDrafter`
    """
    _check_inputs(target, drafter, input_ids, attention_mask)
    start, ends, pad = special_tokens(target.generation_config)
    limit = 1 + check_int("max_new_tokens", max_new_tokens, 1)
    process = LogitsProcessors(target, input_ids, limit)
    if adaptive is None:
        adaptive = isinstance(drafter, CopyDrafter)
    drafts = (AdaptiveDrafts if adaptive else WholeDrafts)(check_int("beta", beta, 1), tau, backend)

    mask = (input_ids != pad) | (pad in ends) if attention_mask is None else attention_mask.bool()
    cached_target = CachedTarget(target, input_ids, mask, pad)
    propose: Callable[[Tensor, Tensor, Tensor], Tensor] = drafter.start(Source(input_ids, mask, cached_target.states))

    rows = torch.arange(len(input_ids), device=input_ids.device)  # the unfinished ones
    tokens = rows.new_full((len(rows), 1), start)
    lengths = torch.ones_like(rows)
    rounds = torch.zeros_like(rows)
    end_tokens = rows.new_tensor(ends)
    while len(rows):
        row_lengths = lengths[rows]
        longest = int(row_lengths.max())
        proposal = propose(rows, tokens[rows, :longest], row_lengths).long()
        k = drafts.draft_length(proposal, room=max(0, min(limit - 1, cached_target.positions) - longest))
        tokens = F.pad(tokens, (0, max(0, longest + k + 1 - tokens.shape[1])), value=pad)

        positions = row_lengths[:, None] + torch.arange(k + 1, device=rows.device)
        with_draft = tokens[rows, : longest + k].scatter(1, positions[:, :-1], proposal[:, :k].clamp_min(0))
        logits = process(cached_target.logits(with_draft, positions), rows, with_draft, row_lengths)
        new, kept = drafts.verify(logits, proposal)

        ending = torch.isin(new, end_tokens)
        is_verified = positions <= (row_lengths + kept)[:, None]
        not_past_end = ending.cumsum(1) == ending.long()  # the first end token is kept
        added = is_verified & not_past_end
        tokens[rows[:, None], positions] = new.where(added, pad)
        lengths[rows] += added.sum(1)
        rounds[rows] += 1

        unfinished = (~(ending & added).any(1) & (lengths[rows] < limit)).nonzero()[:, 0]
        rows = rows[unfinished]
        if len(rows):
            cached_target.keep(unfinished, int(lengths[rows].min()) - 1)
    return Decoded(tokens[:, : int(lengths.max())], lengths - 1, rounds)


def _check_inputs(target: Any, drafter: Any, input_ids: Tensor, attention_mask: Tensor | None) -> None:
    check_target(target)
    if isinstance(drafter, type) or not hasattr(drafter, "start"):
        raise TypeError(f"drafter must be an instance with a start method, such as CopyDrafter(); got {drafter!r}")
    check_shape({}, "B L", input_ids=input_ids, attention_mask=attention_mask)
    check_dtype(INDICES, input_ids=input_ids)
    check_same("device", target=next(target.parameters()), input_ids=input_ids, attention_mask=attention_mask)
    if not input_ids.numel():
        raise ValueError(f"input_ids must hold tokens; got {list(input_ids.shape)}")
