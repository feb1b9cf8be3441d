"""`open_video`: the model and its cache under a sampler of one's own."""

import pytest
import torch
from own_sampler import sample
from support import DEVICE, ROOT, assert_near, randn

from specforce import KVRefresh, Window, generate, open_video
from specforce.engine import runner
from specforce.verifiers import FixedBudget, Oracle, TrainingFree


def test_the_example_matches_the_engine_under_the_same_rule(demo):
    noise, verifier = randn(4, 1, 12, 9, *demo.size), TrainingFree(-1, 0.05, smooth=False)
    expected = demo(demo.prompts[0], noise=noise, verifier=verifier)
    assert expected.depths[:, 3:].unique().tolist() == [2, 3, 4]
    assert_near(sample(demo, demo.prompts[0], noise, 0.05), expected.latents, 1e-4)


def test_prefix_frames_a_switch_and_misuse(model):
    prompts, prefix, noise = {0: randn(2, 3, 10), 3: randn(2, 2, 10)}, randn(2, 3, 3, 4, 6), randn(4, 2, 3, 3, 4, 6)
    some = torch.rand(2, 3, 2, 3, device=DEVICE) < 0.5
    with open_video(model, prompts[0], size=(4, 6), frames=6) as video:
        video.finish(prefix)
        video.switch(prompts[3])
        with pytest.raises(ValueError, match="first step must run all"):
            video.step(noise[0], 1000, some)
        with pytest.raises(ValueError, match=r"latents must be \[B=2"):
            video.step(noise[0, :1], 1000)
        flow, hidden = video.step(noise[0], 1000)
        assert_near(video.step(noise[0], 1000, some)[1], hidden * some[..., None], 1e-5)
        assert not video.step(noise[0], 1000, some & False)[0].any()
        video.finish(noise[0])
        with pytest.raises(ValueError, match="all are finished"):
            video.step(noise[0], 1000)
    with pytest.raises(ValueError, match="closed"):
        video.finish(prefix)
    one_step = generate(model, prompts, noise=noise, initial_latents=prefix, verifier=TrainingFree(9, 9))
    assert_near(noise[0] - flow, one_step.latents[:, :, 3:], 1e-5)


def renoising_loop(pipe, noise, **options):
    """Returns the latents, and how often each token was computed."""
    chunks, depths = [], []
    embeds = pipe.encode_prompt(pipe.prompts[:2])
    with open_video(pipe.model, embeds, size=pipe.size, window=pipe.window, steps=4, **options) as video:
        for fresh in noise.split(3, 3):
            draft, depth = fresh[0], 0
            for step in pipe.schedule:
                x = torch.lerp(draft, fresh[step.number - 1], step.sigma)
                draft = x - step.sigma * video.step(x, step.timestep)[0]
                depth += video.active.long()
            video.finish(draft)
            chunks.append(draft)
            depths.append(depth)
    return torch.cat(chunks, 2), torch.cat(depths, 1)


@pytest.mark.parametrize("kind", ["mean steps", "a gap", "thresholds", "a head", "maps"])
def test_a_verifier_skips_the_tokens_that_our_loop_would(demo, kind):
    options = {
        "mean steps": {"mean_steps": 2, "verifier": demo.verifier},
        "a gap": {"verifier": FixedBudget(demo.verifier, (0.3, 0, 0.6))},
        "thresholds": {"verifier": demo.verifier},
        "a head": {"verifier": demo.learned_verifier()},
        "maps": {"verifier": demo.verifier, "mean_steps": 1.7, "refresh": KVRefresh(demo.refresh_maps)},
    }[kind]
    noise = randn(4, 2, 12, 9, *demo.size)
    expected = demo(demo.prompts[:2], noise=noise, **options)
    latents, depths = renoising_loop(demo, noise, **options)
    assert torch.equal(depths, expected.depths) and expected.mean_steps < 3.2
    assert_near(latents, expected.latents, 1e-4)


def test_the_example_with_a_multistep_solver(demo, computed_rows):
    pytest.importorskip("diffusers")
    from multistep_solver import sample

    noise = randn(1, 12, 6, *demo.size)
    every_step, all_planned, skipping = (sample(demo, "a red ball", noise, mean) for mean in (None, 4, 2))
    assert computed_rows[-4:] == [432, 108, 108, 216]
    assert_near(all_planned, every_step, 1e-5)
    assert 1e-3 < (skipping - every_step).norm() / every_step.norm() < 0.3


@pytest.mark.parametrize("graphs", [False, True])
def test_each_frame_has_its_own_timestep_and_sigma(model, taped, monkeypatch, graphs):
    """The first frame is clean, as in image-to-video. The flow is checked against a plain PyTorch network."""
    monkeypatch.syspath_prepend(ROOT / "tests" / "integrations")
    from their_network import Generator, SelfForcingNetwork, new_caches

    prompt, prefix = randn(2, 4, 10), randn(2, 3, 3, 4, 6)
    theirs = Generator(model, network=SelfForcingNetwork)
    state = new_caches(theirs, 2, 6, 6)

    def their_flow(x, timesteps, start):
        return theirs(x.transpose(1, 2), {"prompt_embeds": prompt}, timesteps, current_start=start, **state)[0]

    their_flow(prefix, torch.zeros(2, 3), 0)
    options = {"size": (4, 6), "window": Window(3, 0, 6), "graphs": graphs, "refresh": KVRefresh()}
    with open_video(model, prompt, steps=2, mean_steps=1.5, **options) as video:
        video.finish(prefix)
        first, second = randn(2, 2, 3, 3, 4, 6)
        timesteps = torch.tensor([[0, 900, 1000], [500, 900, 700]])
        flow, _ = video.step(first, timesteps)
        assert_near(flow, their_flow(first, timesteps, 18).transpose(1, 2), 1e-5)
        draft = first - (timesteps / 1000).to(DEVICE)[:, None, :, None, None] * flow

        sigmas = torch.tensor([0, 0.3, 0.4])
        later_flow, _ = video.step(second, 1000 * sigmas + 1, sigma=sigmas)
        is_committed = ~video.active.repeat_interleave(2, 2).repeat_interleave(2, 3)[:, None].expand_as(flow)
        is_kept = torch.isclose(second - sigmas.to(DEVICE)[:, None, None] * later_flow, draft, atol=1e-5)
        assert is_committed.sum() == flow.numel() / 2 and later_flow.isfinite().all()
        assert torch.equal(is_kept[:, :, 1:], is_committed[:, :, 1:])

        video.step(second, 100)  # past the planned steps
        assert video.active.all()


def test_ever_new_timesteps_keep_memory_flat(model, monkeypatch):
    monkeypatch.setattr(runner, "MAX_MODULATIONS", 3)
    with open_video(model, randn(1, 3, 10), size=(4, 6)) as video:
        x = randn(*video.shape)
        flows = [video.step(x, timestep)[0] for timestep in (1, 2, 3, 4, 5, 1)]
        assert len(video._video.runner._modulations) == 3 and torch.equal(flows[0], flows[-1])


@pytest.mark.parametrize(
    "options, step, message",
    [
        ({"mean_steps": 2}, {}, "need steps"),
        ({"mean_steps": 3, "steps": 2}, {}, r"mean steps must be in \[1, 2\]"),
        ({"verifier": FixedBudget(TrainingFree()), "steps": 3}, {}, "keep must have 2 shares"),
        ({"verifier": Oracle(), "steps": 4}, {}, "reads the last step's draft"),
        ({"refresh": KVRefresh()}, {}, "refresh needs a verifier"),
        ({"mean_steps": 2, "steps": 4}, {"active": torch.ones(1, 3, 2, 3, device=DEVICE) > 0}, "leave active out"),
        ({}, {"timestep": torch.zeros(2)}, r"timestep must be a number, \[F=3\] or \[B=1, F=3\]; got \[2\]"),
        ({}, {"timestep": torch.nan}, "timestep must be finite"),
        ({}, {"sigma": -1}, "sigma must be finite and at least 0"),
    ],
)
def test_mistakes_are_named(model, options, step, message):
    with pytest.raises(ValueError, match=message), open_video(model, randn(1, 3, 10), size=(4, 6), **options) as video:
        video.step(randn(*video.shape), **{"timestep": 500} | step)


def test_maps_for_other_timesteps_are_refused(demo):
    options = {"size": demo.size, "steps": 4, "mean_steps": 2, "refresh": KVRefresh(demo.refresh_maps)}
    with open_video(demo.model, demo.encode_prompt("a red ball"), **options) as video:
        x = randn(*video.shape)
        video.finish(x)
        video.step(x, 1000)
        with pytest.raises(ValueError, match=r"was fitted on the timesteps .* got 750 in step 2 of 4"):
            video.step(x, 750)


def test_a_backward_pass_through_a_step_raises(model):
    with open_video(model, randn(1, 3, 10), size=(4, 6)) as video:
        x = randn(*video.shape).requires_grad_()
        with pytest.raises(RuntimeError, match=r"video\.step is for inference"):
            (x - video.step(x, 500)[0]).sum().backward()
