"""The baseline methods: against naive reference implementations, and the values that their study gives."""

import math
import sys
import types
from dataclasses import replace

import pytest
import torch
from support import DEVICE, TINY, WORLD, assert_near, naive_baselines, naive_sampler, randn, thorough

from specforce import Window, generate, methods
from specforce.engine.auxiliary import model_identity, save_auxiliary
from specforce.methods import ATC, SDVG, DisCa, FlowCache, MotionCache, NaiveSteps, Reuse, TaylorSeer, TeaCache
from specforce.methods.predictors import FORMAT, Predictor
from specforce.models.families import random_model
from specforce.verifiers import FixedDepths, TrainingFree
from specforce.world import Camera, Scene, poses_from_actions

ALL = Window(3, 0, None)
P = (0.9, -0.05)


def run(model, method, chunks=7, **options):
    prompt = torch.ones(1, 2, 10, device=DEVICE)
    return generate(model, prompt, frames=2 * chunks, size=(2, 4), window=Window(2, 2, 4), method=method, **options)


def predictor_file(model, kind, folder):
    sizes = {name: getattr(model.config, name) for name in ("ffn_dim", "num_heads", "num_layers")}
    save_auxiliary(
        path := folder / kind,
        FORMAT,
        Predictor(model.config, kind),
        {**model_identity(model, "tiny"), **sizes, "kind": kind},
    )
    return path


def accumulating(threshold, dims):
    return {"rule": naive_baselines.accumulating, "threshold": threshold, "polynomial": P, "dims": dims}


DEFINED = {
    "reuse": (Reuse("FRFR"), accumulating(math.inf, (0, 1, 2, 3))),
    "velocity": (methods.VelocityReuse("FFRR"), {"rule": naive_baselines.velocity}),
    "teacache": (TeaCache(1.0, P, schedule="Fxxx"), accumulating(1.0, (0, 1, 2, 3))),
    "flowcache": (FlowCache(1.0, P, schedule="Fxxx"), accumulating(1.0, (1, 2, 3))),
    "motioncache": (MotionCache(1.0, P, schedule="Fxxx"), accumulating(1.0, (3,))),
    "taylorseer": (TaylorSeer(2.5, schedule="FFxx"), {"rule": naive_baselines.taylor, "interval": 2.5}),
    "taylorseer, wide": (TaylorSeer(2.5, schedule="Fxxx"), {"rule": naive_baselines.taylor, "interval": 2.5}),
}


@pytest.mark.parametrize(
    "name, backend, world",
    [*((name, "torch", w) for name in DEFINED for w in (False, True)), thorough("motioncache", "triton", False)],
)
def test_a_batch_matches_the_reference_implementation(name, backend, world):
    (method, reference_options), model = DEFINED[name], random_model(WORLD if world else TINY, device=DEVICE)
    prompts, noise = randn(2, 3, 10), randn(4, 2, 3, 9, 4, 4)
    scene = Scene(randn(1, 5, 9, 4, 4), Camera(poses_from_actions("left 32"), chunk=3)) if world else None
    result = generate(
        model, prompts, noise=noise, window=ALL, method=method, backend=backend, conditioning=scene, merge=world
    )
    for b in range(2):
        inputs = scene and [x[0].double().cpu() for x in scene.inputs(0, 9)]
        latents, depths = naive_baselines.sample(
            model, prompts[b], noise[:, b], 3, method.schedule, scene=inputs, **reference_options
        )
        assert torch.equal(result.depths[b].cpu(), depths)
        assert_near(result.latents[b].cpu(), latents, 2e-5)
    assert 4 + 2 < result.full_passes < 12
    assert name not in ("flowcache", "motioncache") or world or len(result.depths[:, 3:].unique()) > 1


def test_naive_steps_euler_and_no_clean_pass(model):
    prompt, noise, steps = randn(1, 3, 10), randn(4, 1, 3, 6, 4, 4), naive_sampler.FOUR_STEPS
    for count, kept in ((1, [0]), (2, [0, 3]), (3, [0, 2, 3])):
        got = generate(model, prompt, noise=noise, method=NaiveSteps(count, full_first_chunk=False)).latents
        assert_near(got, naive_sampler.sample(model, prompt, noise[kept], ALL, steps=[steps[k] for k in kept])[0], 2e-5)

    network, x, cache, own = naive_sampler.Network(model), noise[0, 0, :, :3].double().cpu(), {}, range(3)
    for (timestep, sigma, _), following in zip(steps, [*(step[1] for step in steps[1:]), 0], strict=True):
        x = x + (following - sigma) * network.flow(
            x, timestep, prompt[0].double().cpu(), cache, own, {f: f for f in own}
        )
    assert_near(generate(model, prompt, noise=noise, method=methods.Euler()).latents[0, :, :3].cpu(), x, 2e-5)

    depths, initial = torch.randint(1, 5, (1, 6, 2, 2)), randn(1, 3, 3, 4, 4)
    got = generate(model, prompt, noise=noise, verifier=FixedDepths(depths), initial_latents=initial, clean_pass=False)
    assert_near(got.latents, naive_sampler.sample(model, prompt, noise, ALL, depths, initial, clean=False)[0], 2e-5)


@pytest.mark.parametrize(
    "schedule, chunks, first, fulls",
    [
        ("FxxF", 7, False, {2.08333: 21, 2.58333: 17, 2.75: 15, 2.91667: 14}),
        ("FxxF", 7, True, {2.08333: 22, 2.75: 17}),
        ("FFxx", 7, False, {1.8125: 22, 2.375: 18, 2.875: 14}),
        ("Fxxx", 7, False, {3.65: 9}),
        ("Fxxx", 7, True, {3.65: 12}),
        ("FxxF", 8, False, {1.83333: 25, 2.85: 17, 3: 16}),
        ("FxxF", 8, True, {2.85: 19, 3: 18}),
        ("Fxxx", 8, False, {3.65: 11}),
        ("Fxxx", 8, True, {3.9: 11}),
    ],
)
def test_taylorseers_counts(model, schedule, chunks, first, fulls):
    assert {
        i: run(model, TaylorSeer(i, schedule=schedule, full_first_chunk=first), chunks).full_passes for i in fulls
    } == fulls


@pytest.mark.parametrize("first, fulls", [(False, [21, 14, 7]), (True, [22, 16, 10])])
def test_the_baselines_counts(model, first, fulls):
    assert [run(model, NaiveSteps(n, full_first_chunk=first)).full_passes for n in (3, 2, 1)] == fulls
    assert [run(model, Reuse(s, full_first_chunk=first)).full_passes for s in ("FRFF", "frrf", "FRRR")] == fulls


def test_the_predictors_counts(model, tmp_path):
    path = predictor_file(model, "atc-chunk", tmp_path)
    results = [run(model, ATC(path, schedule=schedule)) for schedule in ("FPFF", "FPPF", "FPPP", "FPF")]
    assert [(r.full_passes, r.cheap_passes) for r in results] == [(22, 6), (16, 12), (10, 18), (16, 6)]
    with pytest.raises(ValueError, match=r"kind disca; .* is atc-chunk"):
        DisCa(path)


def test_limits_of_the_thresholds(model):
    dense, reused = run(model, None), run(model, Reuse("FRRF"))
    for method in (TeaCache, FlowCache, MotionCache):
        assert_near(run(model, method(math.inf)).latents, reused.latents, 1e-5)
        assert_near(run(model, method(-math.inf)).latents, dense.latents, 1e-5)
    assert_near(run(model, TaylorSeer(1)).latents, dense.latents, 1e-5)
    taylor = run(model, TaylorSeer(3))
    assert taylor.full_passes == reused.full_passes and (taylor.latents - reused.latents).abs().max() > 0.01
    whole, grouped = (run(model, method) for method in (TeaCache(2), FlowCache(2, group=2)))
    assert torch.equal(whole.latents, grouped.latents) and 16 < whole.full_passes < 28


@pytest.mark.parametrize(
    "schedule, threshold, ran",
    [("FxxF", 0.625, "FFxF"), ("FxxF", 0.9, "FxFF"), ("FxxF", 1.29, "FxxF"), ("Fxxx", 0.9, "FxFx")],
)
def test_teacaches_decisions(model, monkeypatch, schedule, threshold, ran):
    estimates = iter((0.63, 0.62, 0.47))
    monkeypatch.setattr(TeaCache, "estimate", lambda self, change, state: torch.full_like(change, next(estimates)))
    got = run(model, TeaCache(threshold, schedule=schedule), chunks=2)
    assert_near(got.latents, run(model, Reuse(ran.replace("x", "R")), chunks=2).latents, 1e-5)


def test_sdvg(model):
    drafter, seen = random_model(replace(TINY, num_layers=1), seed=1, device=DEVICE), []

    def reward(latents, prompt):
        seen.append(latents)
        return [0.0, 2.0]

    target = run(model, None)
    continued = run(drafter, None, initial_latents=target.latents[:, :, :2])
    never, always = (run(model, SDVG(drafter, reward, threshold)) for threshold in (math.inf, -math.inf))
    assert torch.equal(never.latents, target.latents) and (never.full_passes, never.cheap_passes) == (28, 24)
    assert_near(always.latents, continued.latents, 1e-5)
    assert (always.full_passes, always.mean_steps) == (4, 4 / 7) and torch.equal(seen[-1], always.latents[0, :, -2:])
    assert [run(model, SDVG(drafter, reward, 0.5, rule=rule)).full_passes for rule in ("worst", "mean")] == [28, 4]

    # A rejection after a kept draft: the target continues the video as it stands.
    scores = iter((1, -1))
    mixed = run(
        model, SDVG(drafter, lambda *_: [next(scores)], 0, verifier=FixedDepths(2), drafter_verifier=FixedDepths(3)), 3
    )
    assert_near(
        mixed.latents,
        run(model, None, 3, verifier=FixedDepths(2), initial_latents=mixed.latents[:, :, :4]).latents,
        1e-5,
    )
    assert (mixed.full_passes, mixed.cheap_passes) == (4, 6)


def test_surprise_forcing_skips_the_middle_of_calm_chunks(model):
    result = run(model, methods.SurpriseForcing(), 26)
    surprises = []
    for chunk in range(26):
        given = {"initial_latents": result.latents[:, :, : 2 * chunk]} if chunk else {}
        first = run(model, None, chunk + 1, verifier=FixedDepths(1), **given).latents[0, :, -2:]
        surprises.append(1 - float(torch.cosine_similarity(first[:, 0].flatten(), first[:, 1].flatten(), 0)))
    ranks = [sum(s < now for s in surprises[:i][-20:]) / min(i, 20) if i else 1 for i, now in enumerate(surprises)]
    assert result.depths[0, ::2, 0, 0].tolist() == [2 if rank < 0.4 else 4 for rank in ranks]
    assert_near(run(model, methods.SurpriseForcing(2)).latents, run(model, NaiveSteps(2)).latents, 1e-5)


NOT_METHODS = ("Entry", "ImageReward", "Method", "Sampler", "add_entry")


@pytest.mark.parametrize("name", [name for name in methods.__all__ if name not in NOT_METHODS])
@pytest.mark.thorough
def test_each_method_on_triton_and_in_a_batch(model, tmp_path, taped, name):
    make = {
        "DisCa": lambda: DisCa(predictor_file(model, "disca", tmp_path)),
        "ATC": lambda: ATC(predictor_file(model, "atc-last-frame", tmp_path)),
        "SDVG": lambda: SDVG(random_model(replace(TINY, num_layers=1), device=DEVICE), None, 0.5, rule="random"),
        "NaiveSteps": lambda: NaiveSteps(2),
        "TaylorSeer": lambda: TaylorSeer(2),
    }
    method = make.get(name, lambda: getattr(methods, name)(*[1.1] * name.endswith("Cache")))()
    both = run(model, method, 2, seed=[3, 4], backend="triton")
    for b in range(2):
        alone = run(model, method, 2, seed=3 + b, backend="torch", graphs=False)
        assert torch.equal(both.depths[b], alone.depths[0])
        assert_near(both.latents[b], alone.latents[0], 2e-5)


def test_bad_options_name_the_valid_forms(model):
    for make, message in [
        (lambda: Reuse("FxxF"), r"R \(reuse\).*such as FRRF"),
        (lambda: TeaCache(1, schedule="xFFF"), "starting with F"),
        (lambda: TeaCache(math.nan), "got NaN"),
        (lambda: NaiveSteps(5), "steps of 1 to 4"),
        (lambda: TaylorSeer(0.5), "at least 1"),
        (lambda: SDVG(model, None, 0, rule="best"), "worst, mean, random"),
        (lambda: run(model, Reuse("FRF")), "4 letters, one per step"),
        (lambda: run(model, Reuse(), verifier=TrainingFree()), "got both"),
        (
            lambda: run(model, SDVG(random_model(replace(TINY, text_dim=4), device=DEVICE), len, 0)),
            "text_dim, 10; got 4",
        ),
    ]:
        with pytest.raises(ValueError, match=message):
            make()


def test_the_image_reward_adapter(monkeypatch):
    scorer = types.SimpleNamespace(score=lambda prompt, image: len(prompt) + image.getpixel((2, 0))[1])
    monkeypatch.setitem(sys.modules, "ImageReward", types.SimpleNamespace(load=lambda name, device: scorer))
    assert methods.ImageReward()(torch.arange(18, dtype=torch.uint8).view(2, 1, 3, 3), "ab") == [9, 18]
