"""Step plans, in which a token that sat out a step may rejoin."""

import pytest
import torch
from support import DEVICE, assert_near, naive_sampler, randn, scipy_smooth

import specforce
from specforce import Engine, KVRefresh, Schedule, Window, generate, methods
from specforce.models.families import random_model, shapes
from specforce.ops.testing import references
from specforce.verifiers import FixedBudget, FixedDepths, Oracle, SafePlan, TrainingFree

RISING = (0.15, 0.25, 0.6)


def plain_plan(model, prompt, noise, keep, refresh):
    """Two chunks of one video in float64, of which the second follows a step plan that never falls."""
    network = naive_sampler.Network(model)
    network.recomputed_layers = int(refresh)
    cache, video, depths = {}, [], torch.zeros(6, 4, 5, dtype=torch.int64)
    for start, fresh in zip((0, 3), noise.double().cpu().split(3, 2), strict=True):
        where = prompt.double().cpu(), cache, range(start, start + 3), {f: f for f in range(start + 3)}
        draft, ranks = torch.zeros_like(fresh[0]), torch.zeros(3, 4, 5)
        for k, (timestep, sigma, _) in enumerate(naive_sampler.FOUR_STEPS):
            active = ranks < (round(keep[k - 1] * 60) if k and start else 60)
            if active.any():
                x = (1 - sigma) * draft + sigma * fresh[k]
                flow = network.flow(x, timestep, *where, active if k else None)
                draft = (x - sigma * flow).where(active.repeat_interleave(2, 1).repeat_interleave(2, 2), draft)
                depths[start : start + 3] += active
            if start and not k:
                scores = references.draft_scores(draft[None], video[0][None, :, -1:], 1)[0]
                ranks = scipy_smooth(scores).flatten().argsort(descending=True).argsort().view(3, 4, 5)
        network.flow(draft, 0.0, *where)
        video.append(draft)
    return torch.cat(video, 1), depths


@pytest.mark.quick
@pytest.mark.parametrize(
    "keep, refresh", [(RISING, False), (RISING, True), ((0, 0.3, 0.6), True), ((0, 0, 0.5), False)]
)
def test_a_rising_plan_is_the_plain_samplers(model, keep, refresh):
    prompts, noise = randn(2, 4, 10), randn(4, 2, 3, 6, 8, 10)
    options = {"verifier": FixedBudget(TrainingFree(), keep), "refresh": KVRefresh() if refresh else None}
    result = generate(model, prompts, noise=noise, **options)
    for b in range(2):
        latents, depths = plain_plan(model, prompts[b], noise[:, b], keep, refresh)
        assert torch.equal(result.depths[b].cpu(), depths)
        assert_near(result.latents[b].cpu(), latents, 1e-4)


@pytest.mark.parametrize("shape", ["small", "small-world", "small-worldplay"])
@pytest.mark.parametrize("keep, letters", [((0, 0, 1), "F--F"), ((1, 0, 1), "FF-F"), ((0, 1, 0), "F-F-")])
def test_whole_shares_are_a_uniform_schedule_in_every_family(shape, keep, letters):
    model = random_model(shapes()[shape], device=DEVICE)
    scene = specforce.models.family_of(model).random_scene(model, 8, (4, 4), 4)
    options = {"frames": 8, "size": (4, 4), "conditioning": scene}
    options |= {} if shape == "small-worldplay" else {"window": Window(4, 0, 8)}
    prompt = randn(1, 3, model.config.text_dim)
    plan = generate(model, prompt, verifier=FixedBudget(TrainingFree(), keep), **options)
    uniform = generate(model, prompt, method=methods.NaiveSteps(schedule=letters), **options)
    assert torch.equal(plan.depths, uniform.depths)
    assert_near(plan.latents, uniform.latents, 1e-5)


def test_a_token_that_sat_out_follows_its_flow_where_no_noise_is_drawn():
    model = random_model(shapes()["small-worldplay"], device=DEVICE)
    scene = specforce.models.family_of(model).random_scene(model, 8, (4, 4), 4)
    options = {"conditioning": scene, "prompt_embeds": randn(1, 3, model.config.text_dim)}
    some, none = (generate(model, verifier=FixedBudget(TrainingFree(), (x, x, 1)), **options) for x in (1 / 64, 0))
    rejoined = (some.depths == 2)[:, None].expand_as(some.latents)
    assert rejoined.any()
    assert_near(some.latents[rejoined], none.latents[rejoined], 1e-2)


@pytest.mark.parametrize("backend, plans", [("torch", 20), ("triton", 1)])
def test_any_plan_costs_what_it_says_and_our_kernels_read_back_once_a_chunk(model, monkeypatch, backend, plans):
    reads = []
    tolist = torch.Tensor.tolist
    monkeypatch.setattr(torch.Tensor, "tolist", lambda x: reads.append(x) or tolist(x))
    for _ in range(plans):
        counts = (torch.randint(0, 19, (3,)) * (torch.rand(3) > 0.3)).tolist()
        plan = FixedBudget(TrainingFree(), [count / 18 for count in counts])
        stream = specforce.stream(model, randn(1, 2, 10), size=(4, 6), verifier=plan, backend=backend)
        next(stream)
        reads.clear()
        assert int(next(stream).depths.sum()) == 18 + sum(counts)
        assert backend == "torch" or len(reads) == 1


def test_streams_of_an_engine_follow_the_plan_as_they_would_alone(model):
    prompts = randn(2, 1, 3, 10)
    options = {"verifier": FixedBudget(TrainingFree(), RISING), "refresh": KVRefresh(), "size": (8, 10)}
    with Engine(model, max_streams=2, **options) as engine:
        chunks = []
        for seed in range(3):
            if seed < 2:
                engine.add(prompts[seed], seed)
            chunks.append(engine.step())
    for id, chunk in chunks[-1].items():
        alone = generate(model, prompts[id], seed=id, frames=9 - 3 * id, **options)
        assert torch.equal(chunk.depths, alone.depths[:, -3:])
        assert_near(chunk.latents, alone.latents[:, :, -3:], 1e-4)


def test_a_falling_plan_only_commits(model):
    options = {"prompt_embeds": randn(1, 2, 10), "frames": 6, "size": (8, 10)}
    plan = generate(model, verifier=FixedBudget(TrainingFree(), (0.5, 0.3, 0.2)), **options)
    assert torch.equal(plan.latents, generate(model, verifier=FixedDepths(plan.depths), **options).latents)


@pytest.mark.parametrize("steps, mean", [(1, 1), (2, 2), (4, 2.5), (6, 3)])
def test_the_safe_plan_fits_any_schedule(model, steps, mean):
    schedule = Schedule.shifted([1 - i / steps for i in range(steps)])
    result = generate(
        model, randn(1, 2, 10), frames=6, size=(8, 8), verifier=SafePlan(TrainingFree()), schedule=schedule
    )
    assert result.depths[:, 3:].double().mean() == mean


def test_a_budget_takes_another_budgets_scores_and_not_its_shares():
    scorer = TrainingFree(0.1, 0.2)
    assert repr(FixedBudget.for_mean_steps(SafePlan(scorer), 2)) == repr(FixedBudget.for_mean_steps(scorer, 2))


def test_the_oracle_cannot_rejoin():
    with pytest.raises(ValueError, match="must never rise"):
        FixedBudget(Oracle(), RISING)
