"""Refreshing committed tokens' keys and values, against the naive sampler with the same rule written out."""

import json
from dataclasses import replace

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from support import DEVICE, TINY, WORLD, assert_near, naive_sampler, randn, status
from support.tape import HOST_TRAFFIC, Tape

from specforce import Engine, KVRefresh, Schedule, Window, generate, methods, ops, stream, warm_up
from specforce.engine.auxiliary import model_identity, save_auxiliary
from specforce.learning import refresh as fitting
from specforce.models.families import random_model
from specforce.ops.testing import references
from specforce.sampling.refresh import FORMAT, RefreshMaps
from specforce.verifiers import FixedBudget, FixedDepths, Oracle, TrainingFree
from specforce.world import Camera, Scene, poses_from_actions

WINDOW = Window(2, 1, 5, relative=True)


def random_maps(model, path):
    maps = RefreshMaps(4, model.config.num_layers, model.config.dim, model.config.out_dim, 5).requires_grad_(False)
    for weight in maps.parameters():
        weight.copy_((torch.randn_like(weight) / 8).half())
    timesteps = " ".join(map(repr, Schedule.shifted().timesteps))
    sizes = {"num_layers": model.config.num_layers, "channels": model.config.out_dim, "rank": 5, "timesteps": timesteps}
    save_auxiliary(path, FORMAT, maps, model_identity(model, "tiny") | sizes)
    return maps.down.double() @ maps.up.double()


@pytest.mark.parametrize("backend", ["torch", "triton"])
@settings(max_examples=10)
@given(st.data())
def test_the_op_against_float64(backend, data):
    L, N, H, half, E, R = (data.draw(st.integers(1, most)) for most in (2, 140, 3, 20, 70, 20))
    torch.manual_seed(N)
    angles, width = randn(N, half), 4 * H * half
    caches = [randn(L, H, N + 3, 2 * half).transpose(1, 2) for _ in "kv"]
    index = (torch.randperm(N + 2, device=DEVICE) - 1)[data.draw(st.integers(0, N + 2)) :]
    slots = torch.randperm(N + 5, device=DEVICE)[:N] - 1
    maps = randn(N, E), randn(L, width + E, R) / 8, randn(L, R, width) / 4
    arguments = *caches, randn(L, N, width), index, randn(N) > 0, slots, angles.cos(), angles.sin(), *maps
    expected = references.kv_refresh(*arguments)
    ops.kv_refresh(*arguments, backend=backend)
    for got, want in zip(arguments, expected, strict=False):
        assert_near(got, want)


@pytest.mark.parametrize("config, fitted", [(TINY, False), (replace(TINY, num_layers=3), True), (WORLD, True)])
def test_a_batch_in_graphs_against_the_naive_sampler(taped, tmp_path, config, fitted):
    model, path = random_model(config, device=DEVICE), tmp_path / "maps.safetensors" if fitted else None
    maps = random_maps(model, path) if fitted else []
    prompt, noise, depths = randn(2, 3, 10), randn(4, 2, 3, 8, 4, 6), torch.randint(1, 5, (2, 8, 2, 3))
    scene = Scene(randn(1, 5, 8, 4, 6), Camera(poses_from_actions("forward 28"), chunk=2)) if config.camera else None
    options = {"conditioning": scene, "verifier": FixedDepths(depths), "refresh": KVRefresh(path)}
    latents = generate(model, prompt, noise=noise, window=WINDOW, **options).latents
    naive = model, prompt, noise, WINDOW, depths, None, scene and scene.inputs(0, 8)
    assert_near(latents, naive_sampler.sample(*naive, refresh=maps)[0], 2e-5)
    assert taped and not torch.allclose(latents.double(), naive_sampler.sample(*naive)[0], atol=1e-3)


def test_after_warm_up_it_captures_nothing_and_reads_nothing_back(taped, tmp_path):
    model = random_model(TINY, device=DEVICE)
    random_maps(model, path := tmp_path / "maps.safetensors")
    shape = {"size": (4, 6), "window": Window(2, 0, 2)}
    warm_up(model, refresh=KVRefresh(path), **shape)
    captured = len(taped)
    chunks = stream(model, randn(1, 3, 10), verifier=FixedBudget(TrainingFree()), refresh=KVRefresh(path), **shape)
    next(chunks)
    with Tape() as tape:
        next(chunks)
    assert len(taped) == captured and not set(tape.names) & set(HOST_TRAFFIC)
    assert DEVICE == "cuda" or tape.names.count("kv_refresh") == 3


def test_what_it_cannot_serve_is_refused(model, tmp_path):
    random_maps(model, path := tmp_path / "maps.safetensors")
    for options, message in [
        ({}, "refresh needs a verifier"),
        ({"verifier": Oracle()}, "refresh needs a verifier"),
        ({"method": methods.Reuse()}, "refresh needs a verifier"),
        ({"verifier": TrainingFree(), "schedule": Schedule.shifted([1, 0.5])}, "fitted on the timesteps"),
        ({"verifier": TrainingFree(), "refresh": str(path)}, "refresh must be None or a specforce.KVRefresh"),
    ]:
        with pytest.raises((ValueError, TypeError), match=message):
            stream(model, randn(1, 3, 10), **{"refresh": KVRefresh(path)} | options)
    deeper = random_model(replace(TINY, num_layers=3), device=DEVICE)
    with pytest.raises(ValueError, match="weights differ"):
        stream(deeper, randn(1, 3, 10), verifier=TrainingFree(), refresh=KVRefresh(path))


def test_the_solution_is_least_squares_cut_to_its_rank():
    x, true = randn(4000, 9), randn(9, 2) @ randn(2, 6)
    y = x @ true + 0.01 * randn(4000, 6)
    down, up = fitting.low_rank_ridge(x.T @ x, x.T @ y, 2)
    assert (down.shape, up.shape) == ((9, 2), (2, 6))
    assert_near(down @ up, true, 2e-3)


def test_fitting_helps_and_resumes(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    command = "fit-refresh --videos 3 --frames 9 --dtype float32 --json -o"
    assert status(command, "whole.safetensors") == 0
    errors = json.loads(capsys.readouterr().out)["held_out_error"]
    assert errors["fitted"] < errors["stale"]

    save, saved = fitting.Sums.save, []

    def save_and_stop(sums, path):
        save(sums, path)
        saved.append(sums.videos)
        if saved == [1, 2]:
            raise KeyboardInterrupt

    monkeypatch.setattr(fitting, "SAVE_EVERY", 0)
    monkeypatch.setattr(fitting.Sums, "save", save_and_stop)
    assert [status(command, "resumed.safetensors") for _ in range(2)] == [130, 0] and saved == [1, 2, 3]
    whole, resumed = (KVRefresh(f"{name}.safetensors").maps.network for name in ("whole", "resumed"))
    assert torch.equal(whole.down, resumed.down) and torch.equal(whole.up, resumed.up)


def test_without_a_clean_pass_a_video_does_not_follow_its_neighbour(model):
    prompts, noise = randn(2, 3, 10), randn(4, 2, 3, 6, 4, 4)
    depths = torch.randint(1, 5, (2, 6, 2, 2))
    depths[0].clamp_(max=2)

    def run(videos):
        options = {"verifier": FixedDepths(depths[:videos]), "refresh": KVRefresh(), "clean_pass": False}
        return generate(model, prompts[:videos], noise=noise[:, :videos], **options).latents[0]

    assert_near(run(2), run(1), 2e-5)


def test_an_engine_keeps_one_table_of_stale_keys_for_any_number_of_streams(demo):
    verifier = FixedBudget(demo.verifier)
    engine = Engine(demo.model, size=(4, 4), max_streams=3, verifier=verifier, refresh=KVRefresh(demo.refresh_maps))
    for _ in range(4):
        if len(engine.streams) < 3:
            engine.add(demo.encode_prompt("red"))
        engine.step()
    assert len(engine._batches.runner.workspace._kept) == 1
