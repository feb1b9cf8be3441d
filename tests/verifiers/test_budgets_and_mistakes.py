"""Verifiers on other schedules, inside one another, and with mistakes in them."""

import pytest
import torch
from support import randn

from specforce import Schedule, generate, methods
from specforce.verifiers import ChunkWise, FixedBudget, FixedDepths, Learned, Oracle, TrainingFree, Verifier


def schedule(steps, first=None):
    return Schedule.shifted([1 - i / steps for i in range(steps)], first_chunk=first and schedule(first))


@pytest.mark.parametrize("steps, first", [(2, 4), (2, None), (3, 2), (4, None), (6, 4)])
@pytest.mark.parametrize("scorer", [TrainingFree, Oracle])
def test_a_mean_of_steps_holds_on_any_schedule(model, steps, first, scorer):
    verifier = FixedBudget.for_mean_steps(scorer(full_first_chunk=False), 1.5)
    result = generate(
        model, randn(1, 2, 10), frames=6, size=(12, 12), verifier=verifier, schedule=schedule(steps, first)
    )
    assert result.depths.view(2, -1).float().mean(1).tolist() == pytest.approx([1.5, 1.5], abs=0.02)


def test_a_mean_that_the_schedule_cannot_reach_is_refused(model):
    with pytest.raises(ValueError, match=r"mean steps must be in \[1, 2\]; got 3"):
        generate(
            model, randn(1, 2, 10), verifier=FixedBudget.for_mean_steps(TrainingFree(), 3), schedule=schedule(2, 4)
        )


def test_a_wrapper_that_would_lose_a_rule_is_refused():
    class OwnRule(TrainingFree):
        def commit(self, scores, draft):
            return super().commit(-scores, draft)

    budget = FixedBudget(TrainingFree())
    for wrapper, inner, message in [
        (ChunkWise, budget, "would lose the budget"),
        (ChunkWise, OwnRule(), "would lose the rule"),
        (FixedBudget, ChunkWise(TrainingFree()), "chooses single tokens"),
    ]:
        with pytest.raises(ValueError, match=message):
            wrapper(inner)


@pytest.mark.parametrize("wrap", [lambda verifier: verifier, ChunkWise, FixedBudget])
def test_scores_of_the_wrong_shape_name_the_verifier(model, wrap):
    class Mine(Verifier):
        def score(self, draft):
            return draft.latents.mean(1)

        def threshold(self, step):
            return 0

    with pytest.raises(ValueError, match=r"Mine.score must return .* \[1, 3, 2, 3\]; got \[1, 3, 4, 6\]"):
        generate(model, randn(1, 2, 10), frames=6, size=(4, 6), verifier=wrap(Mine()))


def test_one_score_may_serve_a_whole_video(model):
    class Whole(FixedDepths):
        def score(self, draft):
            return super().score(draft)[:, :1, :1, :1]

    assert torch.all(generate(model, randn(1, 2, 10), frames=3, size=(4, 6), verifier=Whole(2)).depths == 2)


@pytest.mark.parametrize("share, depths", [(0.25, [1, 2]), (0.5, [2, 2]), (0.7, [3, 4]), (1, [4, 4])])
def test_a_chunk_stops_once_a_share_of_it_has_converged(model, share, depths):
    settles = torch.tensor([[1, 2, 3, 4], [2, 2, 4, 4]]).view(2, 1, 2, 2).repeat(1, 3, 1, 1)
    result = generate(model, randn(2, 2, 10), frames=3, size=(4, 4), verifier=ChunkWise(FixedDepths(settles), share))
    assert [video.unique().tolist() for video in result.depths] == [[depth] for depth in depths]
    with pytest.raises(ValueError, match="share must be above 0 and at most 1"):
        ChunkWise(TrainingFree(), 100 * share)


def test_the_documented_signatures(demo):
    documented = Learned(demo.head, 0.1, 2)
    assert (documented.threshold(1), documented.threshold(2), documented.smooth) == (0.1, 0.2, True)
    assert methods.FlowCache(0.5, (1, 0), 2).group == 2
    assert methods.SDVG(demo.model, print, 0.5, "mean").rule == "mean"
