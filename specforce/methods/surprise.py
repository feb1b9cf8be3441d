"""Surprise Forcing: spend the middle steps only on chunks that change more than usual."""

from collections import deque
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from .. import ops
from ..engine import Video, to_tokens
from ..verifiers.base import check_threshold
from .catalogue import Entry, add_entry
from .step_pattern import PATTERN_OPTIONS, State, Step, StepPatternMethod, full_pass

REMEMBERED = 20  # chunks


@dataclass(frozen=True, eq=False)
class SurpriseForcing(StepPatternMethod):
    """Skip a chunk's x steps if fewer than the share `rank` of the last 20 chunks were less surprising.

    A chunk's surprise is the largest cosine distance between adjacent frames of its first draft.
    """

    NEEDS_WAN = False
    SELECTS_TOKENS = True
    rank: float = 0.4

    def __post_init__(self) -> None:
        super().__post_init__()
        check_threshold("rank", self.rank)

    def flow(self, video: Video, step: Step, state: State) -> tuple[Tensor, Tensor | bool]:
        """Return the step's flow and the tokens that were computed. An unsurprising chunk keeps its draft."""
        computed: Tensor | bool = True
        if step.letter == "F":
            flow = full_pass(video, step)[0]
        else:
            flow = (step.x - state.draft) / step.sigma  # this flow keeps the draft
            computed = state.surprised.mask
            if state.surprised.total:
                output = video.step(step.x, step.timestep, state.surprised)
                ops.scatter_rows(output.flow.float(), output.index, flow.flatten(0, 1)[None])
        state.draft = step.x - step.sigma * flow
        if step.k == 0:
            state.surprised = video.select(self._decide(video, state.draft).view(-1, 1, 1, 1) & video.all_tokens.mask)
        return flow, computed

    def _decide(self, video: Video, draft: Tensor) -> Tensor:
        frames = draft.view(video.batch, video.window.chunk, -1)
        if video.window.chunk == 1:  # its only neighbour is in the history
            last = video.last_frame
            before = frames if last is None else to_tokens(last, video.layout.traits.patch).view_as(frames)
            frames = torch.cat([before, frames], 1)
        surprise = (1 - F.cosine_similarity(frames[:, 1:], frames[:, :-1], 2)).amax(1)
        past = video.memory.setdefault(self, deque(maxlen=REMEMBERED))
        ranks = (torch.stack(list(past)) < surprise).float().mean(0) if past else torch.full_like(surprise, torch.inf)
        past.append(surprise)
        return ranks >= self.rank


OPTIONS = {"rank": float, **PATTERN_OPTIONS}
add_entry(Entry("surprise", SurpriseForcing, OPTIONS, ("rank",), defaults=lambda _: {"rank": SurpriseForcing.rank}))
