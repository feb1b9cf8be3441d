"""`accelerate`: the settings are read from the pipeline, and its call keeps its meaning."""

import inspect
import json
from dataclasses import replace

import pytest
import torch
from from_longlive import faster_video
from safetensors import safe_open
from safetensors.torch import load_file
from support import DEVICE, TINY, assert_near, randn
from support.golden import GOLDEN
from their_pipelines import CausalForcing, InteractiveLongLive, LongLive, SelfForcing

from specforce import KVRefresh, Schedule, Window, accelerate, generate, load_model
from specforce.context import ShortCleanPass
from specforce.engine import model_identity
from specforce.methods import NaiveSteps
from specforce.models.families import random_model
from specforce.verifiers import FixedBudget, TrainingFree

WINDOW = Window(3, 3, 9)


@pytest.fixture
def prompts():
    return {"a": randn(4, 10), "b": randn(4, 10)}


@pytest.fixture
def draws(monkeypatch):
    """Give it noise [steps, B, C, F, H, W], and `torch.randn_like` deals that out in the originals' order."""

    def deal(noise, steps_of_chunks):
        chunks = noise.transpose(2, 3).chunk(len(steps_of_chunks), 2)
        later = [x[step] for x, steps in zip(chunks, steps_of_chunks, strict=True) for step in range(1, steps)]
        monkeypatch.setattr(torch, "randn_like", lambda like: later.pop(0).flatten(0, 1))
        return noise[0].transpose(1, 2)

    return deal


@pytest.mark.parametrize(
    "name, kind",
    [
        ("self-forcing", SelfForcing),
        ("self-forcing-extend", SelfForcing),
        ("framewise", CausalForcing),
        ("longlive", LongLive),
        ("longlive-endless", LongLive),
        ("longlive-switch", InteractiveLongLive),
        ("longlive-switch-new-sink", InteractiveLongLive),
    ],
)
def test_every_step_gives_the_originals_latents(name, kind, draws):
    path = GOLDEN / "cases" / f"{name}.safetensors"
    case = {key: x.float() for key, x in load_file(path, DEVICE).items()}
    settings = json.loads(safe_open(path, "pt").metadata()["settings"])
    prompts = {key: x[0] for key, x in case.items() if key.startswith("prompt")}
    relative = settings.get("relative", False)
    pipeline = kind(load_model(GOLDEN), prompts, settings["chunk"], settings["sink"], settings["size"] or -1, relative)
    if switches := settings.get("switch"):
        pipeline.global_sink = settings["keep_sink"]
        texts = [["prompt_embeds"], *([f"prompt_embeds_{frame}"] for frame in switches)]
        arguments = {"text_prompts_list": texts, "switch_frame_indices": switches}
    else:
        arguments = {"text_prompts": ["prompt_embeds"]}
    if "initial_latents" in case:
        arguments["initial_latent"] = case["initial_latents"].transpose(1, 2)
    noise = draws(case["noise"], [4] * (case["noise"].shape[3] // settings["chunk"]))

    assert accelerate(pipeline, mean_steps=None) is pipeline
    video, latents = pipeline.inference(noise, **arguments, return_latents=True, low_memory=True)
    assert_near(latents.to(DEVICE), case["latents"].transpose(1, 2), 1e-4)
    assert_near(video, (latents.sin() if relative else latents.tanh()).to(DEVICE) / 2 + 0.5, 1e-6)


def test_the_timesteps_and_the_context_noise_are_the_pipelines(model, prompts, draws):
    pipeline = accelerate(CausalForcing(model, prompts, chunk=1, levels=(1000, 500)), mean_steps=None)
    pipeline.denoising_step_list_first_chunk = pipeline.warped((1000, 750, 500, 250))
    pipeline.args.context_noise = 300
    noise = randn(4, 2, 3, 3, 4, 6)
    _, latents = pipeline.inference(draws(noise, [4, 2, 2]), ["a", "b"], return_latents=True)

    def expected(context_timestep):
        schedule = replace(
            Schedule.shifted([1, 0.5]), first_chunk=Schedule.shifted(), context_timestep=context_timestep
        )
        embeds = torch.stack(list(prompts.values()))
        return generate(model, embeds, noise=noise, window=Window(1, 0, None), schedule=schedule).latents.transpose(
            1, 2
        )

    assert_near(latents, expected(300), 1e-4)
    assert (latents - expected(0)).abs().max() > 1e-3


@pytest.mark.parametrize(
    "options, verifier",
    [
        ({}, FixedBudget(TrainingFree(), (0.25, 0.25, 1))),
        ({"mean_steps": 2}, FixedBudget.for_mean_steps(TrainingFree(), 2)),
        ({"mean_steps": None, "context": ShortCleanPass(0)}, None),
        ({"method": NaiveSteps(2)}, FixedBudget(TrainingFree(), (0, 0, 1))),
        ({"mean_steps": 3, "refresh": KVRefresh()}, FixedBudget.for_mean_steps(TrainingFree(), 3)),
        ({"verifier": TrainingFree(9, 9), "attention": "torch"}, TrainingFree(9, 9)),
    ],
)
def test_the_options_reach_the_engine(options, verifier, model, prompts, draws):
    pipeline = accelerate(LongLive(model, prompts, 3, 3, 9), **options)
    noise = randn(4, 1, 3, 9, 4, 6)
    _, latents = pipeline.inference(draws(noise, [4, 4, 4]), ["a"], True)
    others = {name: options[name] for name in ("refresh", "context") if name in options}
    expected = generate(model, prompts["a"][None], noise=noise, window=WINDOW, verifier=verifier, **others)
    assert_near(latents, expected.latents.transpose(1, 2), 1e-4)


def test_fp8_changes_the_result_a_little(prompts):
    model = random_model(replace(TINY, dim=128, num_heads=1), device=DEVICE)
    videos = []
    for precision in ("native", "fp8"):
        pipeline = accelerate(LongLive(model, prompts), precision=precision)
        torch.manual_seed(0)
        videos.append(pipeline.inference(randn(1, 3, 3, 4, 6), ["a"]))
    assert 1e-3 < (videos[0] - videos[1]).abs().max() < 0.1


@pytest.mark.parametrize("kind", [SelfForcing, CausalForcing, LongLive, InteractiveLongLive])
def test_the_signature_stays_and_their_weights_leave_the_device(kind, model, prompts):
    pipeline = kind(model, prompts)
    signature = inspect.signature(pipeline.inference)
    accelerate(accelerate(pipeline))
    assert inspect.signature(pipeline.inference) == signature
    assert {weight.device.type for weight in pipeline.generator.model.blocks.parameters()} == {"cpu"}


def test_the_example_repeats_under_a_seed(model, prompts):
    videos = []
    for seed in (1, 1, 2):
        torch.manual_seed(seed)
        videos.append(faster_video(LongLive(model, prompts), torch.ones(1, 3, 3, 4, 6, device=DEVICE), ["a"]))
    assert torch.equal(videos[0], videos[1]) and not torch.equal(videos[0], videos[2])


def test_a_switch_waits_for_a_chunk_of_its_own(model, prompts):
    pipeline = accelerate(InteractiveLongLive(model, prompts, 3, 3, 9))
    noise, videos = randn(1, 12, 3, 4, 6), []
    for frames in ([4, 5], [6, 9], [3, 6]):
        torch.manual_seed(0)
        videos.append(pipeline.inference(noise, text_prompts_list=[["a"], ["b"], ["a"]], switch_frame_indices=frames))
    assert torch.equal(videos[0], videos[1]) and not torch.equal(videos[0], videos[2])


@pytest.mark.parametrize(
    "arguments, message",
    [
        ({"profile": True}, "cannot honour profile=True"),
        ({"rectified_tf": True}, "cannot honour rectified_tf=True"),
        ({"noise": torch.zeros(1, 4, 3, 4, 6)}, "noise must have whole chunks of 3"),
        ({"noise": torch.zeros(1, 3, 5, 4, 6)}, "noise must be"),
        ({"initial_latent": torch.zeros(1, 3, 3, 4, 8)}, "initial_latent must be"),
    ],
)
def test_a_call_that_cannot_be_honoured_is_refused_by_name(arguments, message, model, prompts):
    pipeline = accelerate(CausalForcing(model, prompts))
    with pytest.raises(ValueError, match=message):
        pipeline.inference(**{"noise": torch.zeros(1, 3, 3, 4, 6), "text_prompts": ["a"]} | arguments)


@pytest.mark.parametrize(
    "options, message",
    [
        ({"mean_steps": 5}, "mean steps must be in"),
        ({"precision": "fp4"}, "precision"),
        ({"attention": "quick"}, "attention"),
        ({"mean_steps": None, "refresh": KVRefresh()}, "verifier"),
    ],
)
def test_a_refusal_leaves_the_pipeline_as_it_was(options, message, model, prompts):
    pipeline = LongLive(model, prompts)
    with pytest.raises(ValueError, match=message):
        accelerate(pipeline, **options)
    assert pipeline.inference(None, None) == "theirs"
    assert {weight.device.type for weight in pipeline.generator.parameters()} == {torch.device(DEVICE).type}


def test_another_kind_of_pipeline_is_refused(demo):
    with pytest.raises(TypeError, match="got Pipeline, which lacks inference"):
        accelerate(demo)


@pytest.mark.parametrize("given, keep", [({}, (0, 0.25, 0.5)), ({"mean_steps": None}, (1, 1, 1))])
def test_a_recipe_and_what_overrides_it(model, prompts, tmp_path, given, keep):
    content = {"format": "specforce-calibration", "version": 2, **model_identity(model, "tiny")}
    content |= {"name": "training-free", "options": {"keep": [0, 0.25, 0.5]}, "context": ["short-clean:0"]}
    (recipe := tmp_path / "recipe.json").write_text(json.dumps(content))
    spelt_out = {"verifier": FixedBudget(TrainingFree(), keep), "context": ShortCleanPass(0)}
    noise, videos = randn(1, 9, 3, 4, 6), []
    for options in ({"recipe": recipe, **given}, spelt_out):
        pipeline = accelerate(LongLive(model, prompts), **options)
        torch.manual_seed(0)
        videos.append(pipeline.inference(noise, ["a"]))
    assert_near(*videos, 1e-5)
