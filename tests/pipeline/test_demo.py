"""The shipped demo: its quality on seeds that training and calibration did not see, and its training code."""

import json
from dataclasses import replace

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from photographs import VIEW, PanScene
from PIL import Image
from scenes import Scene
from sprites import intact
from support import DEVICE, assert_near, status
from teacher_forcing import drafts, draw_clips
from train_demo import save_model, train, with_fewer_layers

from specforce import Pipeline, Schedule, generate, load_model
from specforce.engine.segments import to_latents
from specforce.evaluation.metrics import SameHistory, psnr
from specforce.methods import SDVG
from specforce.pipeline.demo import HILL_WORDS, PAN_WORDS, SHIPPED, sprite_match
from specforce.sampling.generate import as_method
from specforce.utils.codec_output import to_frames


def test_the_one_command(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    assert status("generate --json") == 0
    printed = capsys.readouterr()
    report = json.loads(printed.out)
    assert 1.4 < report["later_mean_steps"] < 2 and report["speed_up"] == pytest.approx(
        report["fps"] / report["dense_fps"]
    )
    with Image.open("specforce.gif") as gif:
        assert (gif.n_frames, gif.size) == (48, (728, 268)) and not printed.err
    assert all(sum(path.stat().st_size for path in folder.iterdir()) < 3e6 for folder in SHIPPED.iterdir())


@pytest.mark.thorough
def test_early_commitment_keeps_the_picture_better_than_its_baselines(demo):
    methods, figures = (
        {"free": as_method(demo.verifier), "head": as_method(demo.learned_verifier())},
        [],
    )
    for seed in range(6):
        demo(demo.prompts[seed], frames=9, seed=seed, method=(probe := SameHistory(methods, {"random": "free"}, seed)))
        figures.append({f"{name} {key}": x for name in (*methods, "random") for key, x in probe.figures(name).items()})
    mean = {key: np.mean([row[key] for row in figures]) for key in figures[0]}
    assert mean["free error"] < min(0.8 * mean["free uniform_error"], 0.7 * mean["random error"])
    assert mean["head error"] < 0.8 * mean["head uniform_error"]
    assert 1.5 < mean["free same_history_steps"] < 1.9 and 1.5 < mean["head same_history_steps"] < 1.9


@pytest.mark.thorough
def test_120_frames_stay_stable(demo):
    frames = demo(demo.prompts[5], frames=120, seed=5).frames[0]
    assert intact(frames, demo.prompts[5]).mean() >= 0.9
    early, late = (part.median(0, keepdim=True).values for part in (frames[:40], frames[-40:]))  # the background
    assert psnr(early, late) > 28


@pytest.mark.thorough
def test_the_same_video_on_triton(demo):
    ours, theirs = (demo(demo.prompts[0], frames=6, backend=backend) for backend in ("torch", "triton"))
    assert torch.equal(ours.depths, theirs.depths) and (ours.frames.int() - theirs.frames).abs().max() <= 1


def test_words_and_the_measures_of_a_sprite(demo):
    assert HILL_WORDS.parse("A WHITE box, bouncing.") == ["white", "box", "noon"] and len(set(demo.prompts)) == 24
    with pytest.raises(ValueError, match="one colour; got red and white"):
        Pipeline.from_pretrained("Demo").encode_prompt("red white")
    rng = np.random.default_rng(0)
    for scene in (Scene.random(rng, 48, 2) for _ in range(12)):
        whole, faint = (to_frames(scene.draw(slice(0, 2), opacity)[None])[0] for opacity in (1, 0.2))
        frames = torch.cat([whole, faint])
        assert intact(frames, scene.prompt).tolist() == [1, 1, 0, 0]
        assert sprite_match(whole, scene.prompt).min() > 0.75 and not sprite_match(faint, scene.prompt).any()
        assert not intact(torch.cat([whole, whole], 2), scene.prompt).any()


def test_training_runs_the_engines_model(tmp_path):
    model, clips = load_model(SHIPPED / "demo"), draw_clips(np.random.default_rng(0), 2, 4, 3)
    noise = torch.randn_like(clips.targets)
    taught = to_latents(drafts(model, clips, noise, torch.ones(2, 3))[:, 2].detach(), clips.grid)
    options = {
        "initial_latents": to_latents(clips.history.flatten(1, 2), clips.grid),
        "schedule": Schedule.shifted([1]),
    }
    rolled = generate(model, clips.prompts, noise=to_latents(noise[:, 2], clips.grid)[None], **options)
    assert_near(taught, rolled.latents[:, :, 6:], 1e-4)
    for stage in (1, 2):
        train(tmp_path, stage, seed=0, layers=1, length=0.0005, bfloat16=False)
    assert load_model(tmp_path).patch_out.weight.any()


def test_a_drafter_starts_from_its_targets_layers(tmp_path):
    target = load_model(SHIPPED / "demo-pan")
    save_model(with_fewer_layers(load_model(SHIPPED / "demo-pan"), 2), tmp_path)
    for ours, theirs in zip(load_model(tmp_path).blocks, (target.blocks[0], target.blocks[-1]), strict=True):
        assert torch.equal(ours.qkv.weight, theirs.qkv.weight)
    train(tmp_path, 2, seed=0, layers=2, length=0.0005, bfloat16=False, recipe="photographs")
    assert not torch.equal(load_model(tmp_path).blocks[0].qkv.weight, target.blocks[0].qkv.weight)


@pytest.fixture(scope="module")
def pan():
    return Pipeline.from_pretrained("demo-pan", device=DEVICE)


@pytest.mark.parametrize("number", range(3))
def test_demo_pan_draws_its_photograph_and_all_of_it_moves(pan, number):
    prompt = pan.prompts[number]
    frames = pan(prompt, frames=6, verifier=None, seed=number).frames[0]
    assert sprite_match(frames, prompt).mean() > 0.7
    change_of_token = F.avg_pool2d((frames[5].float() - frames[0]).abs().mean(2)[None], 4)
    assert (change_of_token > 3).float().mean() > 0.9

    opening = PanScene.random(np.random.default_rng(0), VIEW, 1, centred=True)
    views = {name: replace(opening, scene=name).background(slice(1)) for name in PAN_WORDS.scenes}
    closeness = {name: psnr(frames[:1], to_frames(2 * view[None] - 1)[0]) for name, view in views.items()}
    own = closeness.pop(PAN_WORDS.parse(prompt)[2])
    assert own > max(closeness.values()) + 3


def test_sdvg_keeps_some_of_the_pan_drafters_chunks(pan):
    drafter = Pipeline.from_pretrained("demo-pan-drafter", device=DEVICE).model
    result = pan(list(pan.prompts[:3]), frames=9, method=SDVG(drafter, sprite_match, 0.7))
    kept = result.depths[:, 3::3, 0, 0] == 0
    assert 0 < kept.sum() < kept.numel()
