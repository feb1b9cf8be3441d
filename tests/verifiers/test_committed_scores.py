"""Committed tokens keep scores for the smoothing, which follow the threshold."""

import pytest
import torch
from support import randn

from specforce import generate
from specforce.verifiers import Verifier


class Halving(Verifier):
    """The left half of each frame commits after step 1. The threshold halves with each step."""

    smooth = False
    full_first_chunk = False

    def __init__(self):
        self.seen = []

    def score(self, draft):
        scores = torch.full_like(draft.active, 9, dtype=torch.float32)
        scores[..., 0] = 0.8
        return scores

    def threshold(self, step):
        return 2 / 2**step

    def commit(self, scores, draft):
        self.seen.append(scores[0, 0, 0].tolist())
        return super().commit(scores, draft)


def test_a_committed_score_stays_in_proportion_to_the_threshold(model):
    verifier = Halving()
    generate(model, randn(1, 3, 10), frames=3, size=(4, 4), verifier=verifier)
    committed, active = zip(*verifier.seen, strict=True)
    assert committed == pytest.approx((0.8, 0.4, 0.2))
    assert active == (9, 9, 9)
