"""The engine against the naive dense sampler."""

from dataclasses import replace

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from support import DEVICE, TINY, assert_near, naive_sampler, randn, thorough
from torch.utils.flop_counter import FlopCounterMode

from specforce import Schedule, Window, generate
from specforce.models.families import random_model
from specforce.verifiers import FixedBudget, FixedDepths, TrainingFree


def noise_for(frames, B=1, size=(4, 6), steps=4):
    return randn(steps, B, 3, frames, *size)


def assert_same(result, expected):
    assert torch.equal(result.depths, expected[1])
    assert_near(result.latents, expected[0], 2e-5)


def random_rollout(data, model, backend, most_chunks):
    def number(least, most):
        return data.draw(st.integers(least, most))

    torch.manual_seed(number(0, 999))
    chunk, sink, B, grid = number(1, 3), number(0, 4), number(1, 3), (number(1, 3), number(1, 3))
    size = sink + chunk + number(0, 3) if number(0, 4) else None
    window = Window(chunk, sink, size, relative=size is not None and data.draw(st.booleans()))
    prefix_frames, frames = chunk * number(0, 2) + number(0, 1), chunk * number(1, most_chunks)
    noise = noise_for(frames, B, (2 * grid[0], 2 * grid[1]))
    initial = randn(B, 3, prefix_frames, *noise.shape[-2:]) if prefix_frames else None
    # Some chunks of some videos stop early as a whole, so that batches are ragged and videos drop out.
    limits = torch.randint(1, 6, (B, frames // chunk, 1, 1)).repeat_interleave(chunk, 1)
    depths = torch.randint(1, 5, (B, frames, *grid)).minimum(limits)
    frame = st.integers(0, prefix_frames + frames - chunk)
    switches = data.draw(st.lists(frame, max_size=2, unique_by=lambda f: (f - prefix_frames - 1) // chunk))
    prompts = {frame: randn(B, number(0, 6), 10) for frame in (*switches, 0)}
    keep_sink = data.draw(st.booleans())

    options = {
        "initial_latents": initial,
        "keep_sink": keep_sink,
        "merge": data.draw(st.booleans()),
        "backend": backend,
    }
    result = generate(model, prompts, noise=noise, window=window, verifier=FixedDepths(depths), **options)
    assert_same(result, naive_sampler.sample(model, prompts, noise, window, depths, initial, keep_sink=keep_sink))
    assert result.mean_steps == pytest.approx(depths.float().mean().item())


@pytest.mark.quick
@settings(max_examples=20)
@given(st.data())
def test_random_rollouts(model, data):
    random_rollout(data, model, "torch", most_chunks=7)


@settings(max_examples=3)
@given(st.data())
def test_random_rollouts_on_triton(model, data):
    random_rollout(data, model, "triton", most_chunks=2)


@pytest.mark.quick
@pytest.mark.parametrize("backend", ["torch", thorough("triton")])
def test_training_free(model, backend):
    prompt, noise, window = randn(2, 5, 10), noise_for(6, 2, (8, 12)), Window(2, 1, 4)
    result = generate(model, prompt, noise=noise, window=window, verifier=TrainingFree(0.97, 0.8), backend=backend)
    assert result.depths[:, :2].eq(4).all() and len(result.depths[:, 2:].unique()) == 4
    assert_same(result, naive_sampler.sample(model, prompt, noise, window, thresholds=(0.97, 0.8)))


@pytest.mark.parametrize(
    "verifier, prefix_frames, depths",
    [
        (TrainingFree(torch.inf, 0), 0, [4, 1]),
        (TrainingFree(0, torch.inf), 0, [4, 2]),
        (TrainingFree(-1, 0), 0, [4, 4]),
        (TrainingFree(9, 9, full_first_chunk=False), 0, [2, 1]),
        (TrainingFree(9, 9), 3, [0, 1]),
        (FixedDepths(3), 0, [3, 3]),
    ],
)
def test_the_first_chunk(model, verifier, prefix_frames, depths):
    initial = randn(1, 3, prefix_frames, 4, 6)
    result = generate(model, randn(1, 2, 10), frames=6, verifier=verifier, initial_latents=initial)
    assert result.depths.view(2, -1).tolist() == [[depth] * 18 for depth in depths]


def test_every_window_setting_matters(model):
    prompt, noise, seen = randn(1, 4, 10), noise_for(15), []
    for window in (Window(3, 3, 6), Window(3, 0, 6), Window(1, 1, 4), Window(3, 3, 9), Window(3, 3, 9, relative=True)):
        result = generate(model, prompt, noise=noise, window=window)
        assert_same(result, naive_sampler.sample(model, prompt, noise, window))
        assert not any(torch.allclose(result.latents, other, atol=1e-3) for other in seen)
        seen.append(result.latents)


@pytest.mark.parametrize("merge", [True, False])
@pytest.mark.parametrize("keep_sink", [True, False])
def test_late_switches(model, merge, keep_sink):
    prompts, noise = {21: randn(1, 2, 10), 0: randn(1, 4, 10), 15: randn(1, 7, 10)}, noise_for(27)
    for window in (Window(), Window(relative=True)):
        result = generate(model, prompts, noise=noise, window=window, merge=merge, keep_sink=keep_sink)
        assert_same(result, naive_sampler.sample(model, prompts, noise, window, keep_sink=keep_sink))


def test_a_switch_waits_for_the_next_chunk(model):
    a, b, c = randn(3, 1, 4, 10)

    def run(prompts):
        return generate(model, prompts, frames=12, size=(4, 6)).latents

    plain = run(a)
    for prompts, start in [({0: a, 6: b}, 6), ({6: b, 0: a}, 6), ({0: a, 7: b}, 9)]:
        changed = (run(prompts) - plain).abs().amax((0, 1, 3, 4)) > 1e-4
        assert changed.tolist() == [frame >= start for frame in range(12)]
    for prompts, message in (({0: a, 8: b, 7: c}, "7 and 8 fall on one chunk"), ({0: a, 10: b}, "10 comes after")):
        with pytest.raises(ValueError, match=message):
            run(prompts)


@pytest.mark.parametrize("rows", [0, 511, 512])
def test_prompts_of_every_length_and_with_their_own_padding(model, rows):
    prompt, noise = randn(2, rows, 10), noise_for(3, 2)
    prompt[1, 3:6] = prompt[1, 9:] = 0
    assert_same(generate(model, prompt, noise=noise), naive_sampler.sample(model, prompt, noise, Window()))


def test_a_schedule_has_three_columns(model):
    steps = [(999.0, 0.99, 1.0), (600.0, 0.7, 0.65), (100.0, 0.2, 0.3)]
    prompt, noise = randn(1, 4, 10), noise_for(6, steps=3)
    result = generate(model, prompt, noise=noise, schedule=Schedule(*zip(*steps, strict=True)))
    assert_same(result, naive_sampler.sample(model, prompt, noise, Window(), steps=steps))


def test_a_longer_schedule_for_the_first_chunk(model):
    prompt, noise = randn(1, 4, 10), noise_for(6)
    result = generate(model, prompt, noise=noise, schedule=Schedule.shifted([1], first_chunk=Schedule.shifted()))
    depths = torch.tensor([4, 4, 4, 1, 1, 1]).view(1, 6, 1, 1).expand(1, 6, 2, 3)
    assert_same(result, naive_sampler.sample(model, prompt, noise, Window(), depths))


def test_float16_and_a_model_of_one_layer(backend):
    model = random_model(replace(TINY, num_layers=1), device=DEVICE, dtype=torch.float16)
    prompt, noise = randn(1, 4, 10), noise_for(6)
    result = generate(model, prompt, noise=noise, backend=backend)
    assert_near(result.latents, naive_sampler.sample(model, prompt, noise, Window())[0], 2e-3)


@pytest.mark.parametrize("merge", [True, False])
def test_only_active_rows_and_needed_clean_work_are_computed(model, merge):
    depths = torch.randint(1, 5, (2, 9, 2, 3))
    with FlopCounterMode(display=False) as counter:
        options = {"size": (4, 6), "verifier": FixedDepths(depths), "merge": merge, "backend": "torch"}
        generate(model, randn(2, 4, 10), frames=9, **options)
    flops = {name: sum(counts.values()) for name, counts in counter.get_flop_counts().items()}
    steps, clean = int(depths.sum()), 2 * 6 * 6  # the last chunk has no clean pass
    assert flops["Wan.blocks.0.ffn_out"] == (steps + clean) * 2 * 96 * 80
    assert flops["Wan.blocks.1.ffn_out"] == steps * 2 * 96 * 80


@pytest.mark.parametrize("backend", ["torch", thorough("triton")])
def test_a_fixed_budget(model, backend):
    prompt, noise, window, keep = randn(2, 5, 10), noise_for(4, 2, (8, 10)), Window(2, 1, 4), (0.4, 0.2, 0.1)
    result = generate(
        model, prompt, noise=noise, window=window, verifier=FixedBudget(TrainingFree(), keep), backend=backend
    )
    assert [video[2:].flatten().bincount().tolist() for video in result.depths] == [[0, 24, 8, 4, 4]] * 2
    assert_same(result, naive_sampler.sample(model, prompt, noise, window, thresholds=(0.497, 0.327), budget=keep))


@pytest.mark.parametrize("verifier", [FixedDepths(1), TrainingFree(full_first_chunk=False)])
def test_a_budget_holds_under_tied_and_missing_scores(model, verifier):
    result = generate(model, randn(1, 2, 10), frames=6, size=(4, 4), verifier=FixedBudget(verifier, (0.5, 0.25, 0)))
    assert [chunk.bincount().tolist() for chunk in result.depths.view(2, -1)] == [[0, 6, 3, 3]] * 2
