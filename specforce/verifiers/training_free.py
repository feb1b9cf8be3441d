"""The verifier that needs no weights."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from .. import ops
from .base import Draft, Verifier, check_threshold


@dataclass(frozen=True)
class TrainingFree(Verifier):
    """A verifier that commits a first draft that is like the clean history, or a later one that has stopped changing.

    redundancy:        step 1's threshold, on the least distance to the 3x3 tokens around it in the last clean frame
    stability:         later steps' threshold, on the distance from the draft before
    smooth:            smooth the scores before each threshold
    full_first_chunk:  give a video's first chunk every step; if False, it can commit from step 2

    The defaults are the paper's for 5 s of LongLive. The distances are our reading of it, so they are starting points.
    """

    reads_frame = False

    redundancy: float = 0.497
    stability: float = 0.327
    smooth: bool = True
    full_first_chunk: bool = True

    def __post_init__(self) -> None:
        check_threshold("redundancy", self.redundancy)
        check_threshold("stability", self.stability)

    def score(self, draft: Draft) -> Tensor:
        """Return each token's distance from the last clean frame after step 1, and from its previous draft later."""
        reference, radius = (draft.history, 1) if draft.previous is None else (draft.previous, 0)
        if reference is None:
            return torch.full_like(draft.active, math.nan, dtype=torch.float32)  # never commits
        return ops.draft_scores(
            draft.latents, reference, radius=radius, active=draft.active, patch=draft.patch, backend=draft.backend
        )

    def threshold(self, step: int) -> float:
        """Return `redundancy` after the first step, and `stability` after later ones."""
        return float(self.redundancy if step == 1 else self.stability)
