"""The oracle, and the signals and rules that the paper compares its verifiers with. The formulas are ours."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from .. import ops
from ..ops.draft import LEAST_SCALE
from .base import Draft, OneThreshold, Verifier, Wrapper, check_threshold


class TemporalDifference(OneThreshold):
    """A verifier that scores a token by its distance from the same token a frame earlier.

    The earlier frame is in the draft, or is the last clean frame.
    """

    reads_frame = False

    def score(self, draft: Draft) -> Tensor:
        """Return each token's distance from the same token a frame earlier, float32 [B, F, H/2, W/2]."""
        before = draft.latents[:, :, :1] * math.inf if draft.history is None else draft.history  # never commits
        earlier = torch.cat([before, draft.latents[:, :, :-1]], 2)
        return ops.draft_scores(draft.latents, earlier, patch=draft.patch, backend=draft.backend)


class ChannelVariance(OneThreshold):
    """A verifier that scores a token by its variance over the channels, as a share of the whole draft's variance."""

    reads_frame = False

    def score(self, draft: Draft) -> Tensor:
        """Return each token's relative variance, averaged over its patch: float32 [B, F, H/2, W/2]."""
        whole = draft.latents.var((1, 2, 3, 4)).clamp_min(LEAST_SCALE**2)
        return F.avg_pool2d(draft.latents.var(1, correction=0), draft.patch) / whole.view(-1, 1, 1, 1)


class ChunkWise(Wrapper):
    """A wrapper that commits a video's whole chunk at once, when the mean of its scores is at most the threshold.

    share:  commit it instead once this share of its tokens, in (0, 1], score at most the threshold
    """

    def __init__(self, verifier: Verifier, share: float | None = None) -> None:
        super().__init__(verifier)
        if type(verifier).commit is not Verifier.commit:
            raise ValueError(f"ChunkWise takes only scores, and would lose the rule by which {verifier!r} commits")
        if share is not None:
            check_threshold("share", share)
            if not 0 < share <= 1:
                raise ValueError(f"share must be above 0 and at most 1, such as 0.7; got {share}")
        self.share = share
        self.smooth = False

    def __repr__(self) -> str:
        share = "" if self.share is None else f", share={self.share}"
        return f"ChunkWise({self.verifier!r}{share})"

    def score(self, draft: Draft) -> Tensor:
        """Return the chunk's one score for each of its tokens: the mean, or the quantile at `share`."""
        scores = super().score(draft).flatten(1)
        if self.share is None:
            chunk_scores = scores.mean(1)
        else:
            needed = math.ceil(round(self.share * scores.shape[1], 6))
            chunk_scores = scores.sort(1).values[:, max(needed, 1) - 1]  # NaN sorts last
        return chunk_scores.view(-1, 1, 1, 1).expand_as(draft.active)


def gap(draft: Draft) -> Tensor:
    """Return each token's distance from the last step's draft, on that draft's scale."""
    assert draft.final is not None
    return ops.draft_scores(draft.final, draft.latents, patch=draft.patch, backend=draft.backend)


class Oracle(OneThreshold):
    """A verifier that commits a draft whose distance from the last step's draft is at most `epsilon`.

    Every step runs on every token first, so it saves no time.
    """

    reads_final = True
    reads_frame = False

    def score(self, draft: Draft) -> Tensor:
        """Return each token's distance from the last step's draft, float32 [B, F, H/2, W/2]."""
        return gap(draft)
