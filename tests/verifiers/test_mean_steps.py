"""`mean_steps` is one step plan, at every entry point."""

import json
from pathlib import Path

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support import assert_near, randn, status

from specforce import Engine, Schedule, generate, stream
from specforce.methods import NaiveSteps
from specforce.verifiers import FixedBudget, Oracle, RisingPlan, TrainingFree


@pytest.mark.parametrize(
    "mean, steps, keep",
    [
        (2, 4, (0.25, 0.25, 0.5)),
        (2.5, 4, (0.375, 0.375, 0.75)),
        (3.5, 4, (0.75, 0.75, 1)),
        (4, 4, (1, 1, 1)),
        (1.6, 3, (0.2, 0.4)),
        (1.3, 2, (0.3,)),
        (1, 1, ()),
        (2.5, 6, (0.25, 0.25, 0.25, 0.25, 0.5)),
    ],
)
def test_the_shares(mean, steps, keep):
    assert RisingPlan(TrainingFree(), mean).for_steps(steps).keep == pytest.approx(keep)


@given(st.integers(1, 50), st.floats(0, 1))
def test_any_mean_fits_any_schedule(steps, part):
    mean = 1 + part * (steps - 1)
    keep = RisingPlan(TrainingFree(), mean).for_steps(steps).keep
    assert 1 + sum(keep) == pytest.approx(mean) and len(keep) == steps - 1


def test_every_entry_point_runs_the_same_plan(demo):
    options = {"size": demo.size, "window": demo.window}
    embeds = demo.encode_prompt("a red ball")
    expected = generate(
        demo.model, embeds, frames=6, verifier=FixedBudget(TrainingFree(), (0.25, 0.25, 0.5)), **options
    )

    def second_chunk(engine):
        stream_id = engine.add(embeds)
        engine.step()
        return engine.step()[stream_id]

    options["mean_steps"] = 2
    with Engine(demo.model, **options) as engine, demo.engine(mean_steps=2) as with_frames:
        chunks = [second_chunk(engine), second_chunk(with_frames)]
    chunks += [
        list(stream(demo.model, embeds, frames=6, **options))[1],
        list(demo.stream(embeds, frames=6, **options))[1],
    ]
    for chunk in chunks:
        assert torch.equal(chunk.depths, expected.depths[:, 3:])
    assert_near(generate(demo.model, embeds, frames=6, **options).latents, expected.latents, 1e-6)
    assert_near(demo("a red ball", frames=6, mean_steps=2).latents, expected.latents, 1e-6)
    assert demo("a red ball", frames=6, mean_steps=None).mean_steps == 4


def test_the_command_runs_it_too(tmp_path, monkeypatch, computed_rows, capsys):
    monkeypatch.chdir(tmp_path)
    assert status("generate ball --frames 6 --mean-steps 2 --json -o a.safetensors") == 0
    assert computed_rows[-4:] == [432, 108, 108, 216]
    assert json.loads(capsys.readouterr().out)["policy"] == "training-free:mean_steps=2.0"
    assert Path("a.safetensors").is_file()


def test_a_long_schedule_takes_a_larger_mean(model):
    schedule = Schedule.shifted([1, 0.9, 0.8, 0.6, 0.4, 0.2])
    result = generate(model, randn(1, 3, 10), frames=6, size=(4, 8), schedule=schedule, mean_steps=5)
    assert result.depths[:, 3:].double().mean() == 5


@pytest.mark.parametrize(
    "options, message",
    [
        ({"mean_steps": 4.5}, r"mean steps must be in \[1, 4\]"),
        ({"mean_steps": 0.5}, r"mean steps must be in \[1, 4\]"),
        ({"mean_steps": float("inf")}, "mean steps must be in"),
        ({"mean_steps": "2"}, "mean steps must be a number"),
        ({"mean_steps": 2, "method": NaiveSteps(2)}, "a method chooses its own steps"),
        ({"mean_steps": 2, "verifier": Oracle()}, "for_mean_steps"),
    ],
)
def test_mistakes_are_named(model, options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        generate(model, randn(1, 3, 10), size=(4, 6), **options)
