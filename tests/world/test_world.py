"""LingBot-World's conditioning, and camera paths."""

import copy
from dataclasses import replace
from itertools import pairwise

import numpy as np
import pytest
import torch
from support import DEVICE, WORLD, assert_near, naive_sampler, randn, thorough

from specforce import Window, generate, stream, warm_up
from specforce.models.families import family_of, random_model
from specforce.models.lingbot.family import latent_size
from specforce.models.lingbot.network import CameraBlock
from specforce.verifiers import FixedDepths
from specforce.world import Camera, Scene, poses_from_actions, random_actions

WINDOW = Window(2, 3, 7)  # the sink ends inside a chunk, as LingBot's does


@pytest.fixture
def world():
    return random_model(WORLD, device=DEVICE)


def scene_of(batch, frames=10, size=(4, 6)):
    return Scene(
        randn(batch, 5, frames, *size), Camera(poses_from_actions("forward 9, yaw-left 15 4, right 12"), chunk=2)
    )


@pytest.mark.parametrize(
    "merge, backend, graphs", [(True, "torch", False), (False, "torch", False), thorough(True, "triton", True)]
)
def test_depths_switches_and_prefix_frames_agree_with_the_naive_sampler(world, taped, merge, backend, graphs):
    scene, noise, initial, depths = (
        scene_of(2),
        randn(4, 2, 3, 8, 4, 6),
        randn(2, 3, 2, 4, 6),
        torch.randint(1, 5, (2, 8, 2, 3)),
    )
    prompts = {0: randn(2, 3, 10), 8: randn(2, 2, 10)}
    options = {"initial_latents": initial, "merge": merge, "backend": backend, "graphs": graphs, "conditioning": scene}
    result = generate(world, prompts, noise=noise, window=WINDOW, verifier=FixedDepths(depths), **options)
    assert bool(taped) == graphs
    assert_near(
        result.latents,
        naive_sampler.sample(world, prompts, noise, WINDOW, depths, initial, scene.inputs(0, 10))[0],
        2e-5,
    )


def test_the_camera_branch_runs_once_a_chunk(world, monkeypatch):
    calls, forward = [], CameraBlock.forward
    monkeypatch.setattr(CameraBlock, "forward", lambda *args: calls.append(1) or forward(*args))
    assert generate(world, randn(1, 3, 10), window=WINDOW, conditioning=scene_of(1)).latents.shape[2] == 10
    assert len(calls) == 5 * 2


def test_conditioning_must_fit(world, model):
    warm_up(world, size=(4, 6), window=WINDOW)
    for generator, options, message in [
        (world, {}, "needs an image and a camera path"),
        (model, {"conditioning": scene_of(1)}, "this one has no camera"),
        (world, {"conditioning": scene_of(1), "size": (4, 8)}, "size must be that of conditioning"),
        (world, {"conditioning": scene_of(1), "frames": 12}, "at most the 10"),
        (world, {"conditioning": scene_of(2), "seed": [1, 2, 3]}, "2 in conditioning"),
    ]:
        with pytest.raises(ValueError, match=message):
            stream(generator, randn(1, 3, 10), window=WINDOW, **options)


def test_actions_move_as_they_say():
    poses = poses_from_actions(" Forward 4 0.5;\r\nYAW_LEFT 45 2, forward 2 1, strafe right 3 1,stop 1,")
    assert len(poses) == 56 and np.allclose(poses[-1, :3, 3], (-2, 0, 5)) and np.allclose(poses[-1, :3, 2], (-1, 0, 0))
    for text in ("", "jump 3", "forward", "forward -2", "forward 2000000"):
        with pytest.raises(ValueError, match=r"yaw-left 50|at most"):
            poses_from_actions(text)


def test_random_paths_follow_the_paper():
    paths = [[part.split() for part in random_actions(seed).split(",")] for seed in range(40)]
    assert len({name for path in paths for name, *_ in path}) == 7
    for path in paths:
        assert [int(frames) for _, frames, _ in path] == [50, 50, 50, 50, 52]
        assert all(a[0] != b[0] for a, b in pairwise(path))
        assert all(0.6 <= float(speed) <= 2 if "yaw" in name else 0.2 <= float(speed) <= 1 for name, _, speed in path)


def test_lengths_sizes_and_units():
    poses = poses_from_actions(random_actions(1))
    assert (Camera(poses).frames, Camera(poses, video_frames=81).frames) == (64, 20)
    assert {latent_size(*shape) for shape in ((480, 832), (720, 1280), (768, 1376))} == {(58, 104)}
    larger = poses * np.where(np.arange(16).reshape(4, 4) % 4 == 3, 7, 1)
    larger[:, 3, 3] = 1
    assert torch.allclose(Camera(larger).motions(0, 64), Camera(poses).motions(0, 64))
    turning = poses_from_actions("yaw-left 20")
    turning[:, :3, 3] = 0.1, 0.7, 0.3
    assert not Camera(turning).motions(0, 4)[:, :3, 3].any()
    live = Camera(lambda frame: poses[4 * frame], divisor=Camera(poses).divisor)
    assert live.frames is None and torch.allclose(live.rays(3, 7, (2, 2)), Camera(poses).rays(3, 7, (2, 2)), atol=1e-6)


def test_bad_poses_are_refused(tmp_path):
    good = poses_from_actions("forward 20")
    np.save(tmp_path / "objects.npy", np.array([{}]), allow_pickle=True)
    for poses, message in [
        (good[:, :3], r"\[N, 4, 4\]"),
        (good[:12], "needs 13 poses"),
        (good.transpose(0, 2, 1), "pose 1 is not"),
        (good * np.nan, "finite"),
        (tmp_path / "objects.npy", "array of numbers"),
        (lambda frame: good[0], "needs one"),
    ]:
        with pytest.raises(ValueError, match=message):
            Camera(poses)


def test_the_residual_stream_stays_in_float32(monkeypatch):
    model = random_model(replace(WORLD, dim=32, num_heads=1, num_layers=30), device=DEVICE, dtype=torch.bfloat16)
    for weight in model.camera.blocks.parameters():
        weight /= 10  # a camera steers gently
    options = {"conditioning": family_of(model).random_scene(model, 2, (4, 4), 2), "window": Window(2, 0, 2)}
    prompt = randn(1, 3, 10)
    exact = generate(copy.deepcopy(model).float(), prompt, **options).latents
    wide = generate(model, prompt, **options).latents
    monkeypatch.setattr(model, "stream_dtype", None)
    assert 2 * (wide - exact).norm() < (generate(model, prompt, **options).latents - exact).norm()
