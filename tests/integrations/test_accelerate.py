"""`accelerate` on a pipeline: its own loop runs, and gets what our loop would give."""

import json
from dataclasses import replace

import pytest
import torch
from from_longlive import faster_video
from safetensors import safe_open
from safetensors.torch import load_file
from support import DEVICE, TINY, assert_near, randn
from support.golden import GOLDEN
from their_pipelines import Pipeline, warped

from specforce import KVRefresh, Schedule, Window, accelerate, generate, load_model
from specforce.context import ForcingKV, Recent, ShortCleanPass
from specforce.engine import model_identity
from specforce.methods import NaiveSteps
from specforce.models.families import random_model
from specforce.utils.arithmetic import round_up
from specforce.verifiers import FixedBudget, FixedDepths, Oracle, TrainingFree


@pytest.fixture
def prompts():
    return {"a": randn(4, 10), "b": randn(4, 10)}


@pytest.fixture
def draws(monkeypatch):
    """Return a function that takes noise [steps, B, C, F, H, W], for `torch.randn_like` to deal out in order."""

    def deal(noise, steps_of_chunks):
        chunks = noise.transpose(2, 3).chunk(len(steps_of_chunks), 2)
        later = [x[step] for x, steps in zip(chunks, steps_of_chunks, strict=True) for step in range(1, steps)]
        monkeypatch.setattr(torch, "randn_like", lambda like: later.pop(0).flatten(0, 1))
        return noise[0].transpose(1, 2)

    return deal


def plan(*keep):
    return FixedBudget(TrainingFree(), keep)


@pytest.mark.parametrize(
    "name",
    [
        "self-forcing",
        "self-forcing-extend",
        "framewise",
        "longlive",
        "longlive-endless",
        "longlive-switch",
        "longlive-switch-new-sink",
    ],
)
def test_every_step_gives_the_originals_latents(name, draws, computed_rows):
    path = GOLDEN / "cases" / f"{name}.safetensors"
    case = {key: x.float() for key, x in load_file(path, DEVICE).items()}
    settings = json.loads(safe_open(path, "pt").metadata()["settings"])
    prompts = {key: x[0] for key, x in case.items() if key.startswith("prompt")}
    relative = settings.get("relative", False)
    window = settings["chunk"], settings["sink"], settings["size"] or -1, relative
    pipeline = Pipeline(load_model(GOLDEN, device=DEVICE), prompts, *window)
    pipeline.global_sink = settings.get("keep_sink", True)
    switches = {
        round_up(frame, settings["chunk"]): [f"prompt_embeds_{frame}"] for frame in settings.get("switch") or ()
    }
    given = case["initial_latents"].transpose(1, 2) if "initial_latents" in case else None
    noise = draws(case["noise"], [4] * (case["noise"].shape[3] // settings["chunk"]))

    assert accelerate(pipeline, mean_steps=None) is pipeline
    computed_rows.clear()
    assert_near(pipeline.inference(noise, ["prompt_embeds"], given, switches), case["latents"].transpose(1, 2), 1e-4)
    assert len(computed_rows) >= 5 * noise.shape[1] // settings["chunk"]


@pytest.mark.parametrize(
    "options, verifier",
    [
        ({}, plan(0.25, 0.25, 1)),
        ({"mean_steps": 2}, plan(0.25, 0.25, 0.5)),
        ({"verifier": plan(0, 0.5, 0)}, plan(0, 0.5, 0)),
        ({"verifier": TrainingFree(1.25, 0.9), "attention": "torch"}, TrainingFree(1.25, 0.9)),
        ({"verifier": FixedDepths(2)}, FixedDepths(2)),
        ({"mean_steps": 3, "refresh": KVRefresh()}, plan(0.5, 0.5, 1)),
        ({"mean_steps": None, "context": ShortCleanPass(0)}, None),
        ({"mean_steps": 2, "context": Recent(1, 2)}, plan(0.25, 0.25, 0.5)),
        ({"mean_steps": 2, "context": ForcingKV()}, plan(0.25, 0.25, 0.5)),
    ],
)
def test_their_loop_gives_what_ours_does(options, verifier, model, prompts, draws, computed_rows):
    pipeline = accelerate(Pipeline(model, prompts, 3, 3, 12), **options)
    noise = randn(4, 2, 3, 21, 8, 12)
    computed_rows.clear()
    latents = pipeline.inference(draws(noise, [4] * 7), ["a", "b"], switches={9: ["b", "a"]})
    rows = sum(computed_rows)

    others = {name: options[name] for name in ("refresh", "context") if name in options}
    embeds = torch.stack(list(prompts.values()))
    by_frame = {0: embeds, 9: embeds.flip(0)}
    expected = generate(model, by_frame, noise=noise, window=Window(3, 3, 12), verifier=verifier, **others)
    assert_near(latents, expected.latents.transpose(1, 2), 1e-4)
    clean_frames = 21 + 9  # every chunk, and the window at the switch
    assert rows == expected.depths.sum() + 2 * clean_frames * 24
    assert verifier is None or 1 < expected.mean_steps < 3.9


def test_a_first_chunk_with_steps_of_its_own_and_context_noise(model, prompts, draws):
    pipeline = Pipeline(model, prompts, chunk=1, levels=(1000, 500))
    pipeline.first_chunk_timesteps = warped((1000, 750, 500, 250))
    pipeline.args.context_noise = 300
    accelerate(pipeline, verifier=plan(0.5))
    noise = randn(4, 1, 3, 4, 4, 6)
    latents = pipeline.inference(draws(noise, [4, 2, 2, 2]), ["a"])

    schedule = replace(Schedule.shifted([1, 0.5]), first_chunk=Schedule.shifted(), context_timestep=300)
    options = {"noise": noise, "window": Window(1, 0, None), "schedule": schedule, "mean_steps": 1.5}
    assert_near(latents, generate(model, prompts["a"][None], **options).latents.transpose(1, 2), 1e-4)


def test_the_chunk_after_prefix_frames_skips_tokens(model, prompts, draws):
    noise, given = randn(4, 1, 3, 6, 4, 6), randn(1, 3, 1, 4, 6)
    pipeline = accelerate(Pipeline(model, prompts), mean_steps=2)
    latents = pipeline.inference(draws(noise, [4, 4]), ["a"], given.transpose(1, 2))
    options = {"noise": noise, "window": Window(3, 0, None), "initial_latents": given, "mean_steps": 2}
    assert_near(latents, generate(model, prompts["a"][None], **options).latents.transpose(1, 2), 1e-4)


def test_a_forks_own_inference_runs(model, prompts):
    class Fork(Pipeline):
        def denoise(self, x, start):
            return self.call(super().denoise(x, start) / 2, 100, start)

    pipeline, noise, videos = Fork(model, prompts), randn(1, 9, 3, 4, 6), []
    for _ in range(2):
        torch.manual_seed(0)
        videos.append(pipeline.inference(noise, ["a"]))
        accelerate(pipeline, mean_steps=None)
    assert_near(videos[1], videos[0], 1e-5)


def test_fp8_changes_the_result_a_little(prompts):
    model = random_model(replace(TINY, dim=128, num_heads=1), device=DEVICE)
    pipeline, videos = Pipeline(model, prompts), []
    for precision in ("native", "fp8"):
        accelerate(pipeline, precision=precision)
        torch.manual_seed(0)
        videos.append(pipeline.inference(randn(1, 3, 3, 4, 6), ["a"]))
    assert 1e-3 < (videos[0] - videos[1]).abs().max() < 0.3


def test_the_example_repeats_under_a_seed(model, prompts):
    videos = []
    for seed in (1, 1, 2):
        torch.manual_seed(seed)
        videos.append(faster_video(Pipeline(model, prompts), torch.ones(1, 3, 3, 4, 6, device=DEVICE), ["a"]))
    assert torch.equal(videos[0], videos[1]) and not torch.equal(videos[0], videos[2])


REFUSED = [
    ({"mean_steps": 5}, "mean steps must be in"),
    ({"precision": "fp4"}, "precision"),
    ({"attention": "quick"}, "attention"),
    ({"mean_steps": None, "refresh": KVRefresh()}, "verifier"),
    ({"verifier": Oracle()}, "reads the last step's draft"),
    ({"method": NaiveSteps(2)}, r"Pipeline.from_pretrained\(weights="),
]


@pytest.mark.parametrize("options, message", REFUSED)
def test_a_refusal_leaves_the_pipeline_as_it_was(options, message, model, prompts, computed_rows):
    pipeline, noise = Pipeline(model, prompts), randn(1, 6, 3, 4, 8)

    def rows_after_a_refusal():
        with pytest.raises((ValueError, TypeError), match=message):
            accelerate(pipeline, **options)
        computed_rows.clear()
        pipeline.inference(noise, ["a"])
        return computed_rows[5:]

    assert rows_after_a_refusal() == []
    assert {weight.device.type for weight in pipeline.generator.parameters()} == {torch.device(DEVICE).type}
    accelerate(pipeline, mean_steps=2)
    assert rows_after_a_refusal() == [24, 6, 6, 12, 24]


def test_a_second_call_changes_only_the_settings_that_it_may(model, prompts, computed_rows):
    pipeline = accelerate(Pipeline(model, prompts), mean_steps=2)

    def second_chunk():
        computed_rows.clear()
        pipeline.inference(randn(1, 6, 3, 4, 8), ["a"])
        return computed_rows[5:9]

    accelerate(pipeline.generator)
    accelerate(pipeline)
    with pytest.raises(ValueError, match="accelerated already, as part of a pipeline"):
        accelerate(pipeline.generator, mean_steps=3)
    assert second_chunk() == [24, 6, 6, 12]
    accelerate(pipeline, mean_steps=3)
    assert second_chunk() == [24, 12, 12, 24]
    assert {weight.device.type for weight in pipeline.generator.model.blocks.parameters()} == {"cpu"}


def test_another_kind_of_pipeline_is_refused(demo):
    with pytest.raises(TypeError, match="got Pipeline, which has no such generator"):
        accelerate(demo)


@pytest.mark.parametrize(
    "given, keep", [({}, (0, 0.25, 0.5)), ({"mean_steps": None}, (1, 1, 1)), ({"mean_steps": 3}, (0.5, 0.5, 1))]
)
def test_a_recipe_and_what_overrides_it(model, prompts, tmp_path, given, keep):
    content = {"format": "specforce-calibration", "version": 2, **model_identity(model, "tiny")}
    content |= {"name": "training-free", "options": {"keep": [0, 0.25, 0.5]}, "context": ["short-clean:0"]}
    (recipe := tmp_path / "recipe.json").write_text(json.dumps(content))
    spelt_out = {"verifier": plan(*keep), "context": ShortCleanPass(0)}
    noise, videos = randn(1, 9, 3, 4, 6), []
    for options in ({"recipe": recipe, **given}, spelt_out):
        pipeline = Pipeline(model, prompts)
        accelerate(pipeline.generator, **options)
        torch.manual_seed(0)
        videos.append(pipeline.inference(noise, ["a"]))
    assert_near(*videos, 1e-5)


@pytest.mark.parametrize("options", [{}, {"verifier": TrainingFree(1.25, 0.9)}])
def test_after_a_warm_up_nothing_is_captured(model, prompts, taped, options):
    noise = randn(1, 15, 3, 16, 24)
    pipeline = accelerate(Pipeline(model, prompts, 3, 3, 9), warm_up=noise.shape, **options)
    captured = len(taped)
    pipeline.inference(noise, ["a"])
    assert len(taped) == captured > 0


def test_a_warm_up_for_thresholds_runs_row_counts_that_its_own_video_did_not(model, prompts, taped, computed_rows):
    accelerate(Pipeline(model, prompts, 3, 3, 9), warm_up=(1, 15, 3, 16, 24), verifier=TrainingFree(0, 0))
    assert {1, 128, 256} <= set(computed_rows)  # such thresholds commit no token by themselves
