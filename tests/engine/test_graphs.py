"""Graphs recorded on one chunk and replayed on others. On a GPU they are real; elsewhere see tape.py."""

from collections import Counter
from dataclasses import replace
from functools import partial

import pytest
import torch
from support import DEVICE, TINY, WORLD, assert_near, naive_sampler, randn, thorough
from support.tape import HOST_TRAFFIC, Tape

from specforce import Schedule, Window, generate, open_video, stream, warm_up
from specforce.engine import layout
from specforce.engine.arguments import check_request
from specforce.methods import NaiveSteps, TaylorSeer
from specforce.models.families import random_model
from specforce.models.wan.network import Wan
from specforce.ops import tuning
from specforce.ops.linear import epilogue_is_tanh
from specforce.sampling.generate import prepare
from specforce.sampling.rollout import start_video
from specforce.sampling.warmup import warm_up_for
from specforce.verifiers import FixedBudget, FixedDepths, TrainingFree
from specforce.world import Camera, Scene, poses_from_actions

# A tape freezes the same arguments whichever backend is behind an operator, and the interpreter is slow.
QUICK = "triton" if DEVICE == "cuda" else "torch"


@pytest.fixture
def model():
    return random_model(TINY, device=DEVICE)


@pytest.fixture
def eager_passes(monkeypatch):
    """The rows of each pass that runs Python from now on, because it is eager or is being captured."""
    passes, forward = [], Wan.forward
    monkeypatch.setattr(Wan, "forward", lambda self, x, *rest: passes.append(x.shape[1]) or forward(self, x, *rest))
    return passes


@pytest.fixture
def eager_cudnn(as_a_gpu, monkeypatch):
    """cuDNN takes every shape that it may, in two splits."""
    monkeypatch.setattr(tuning, "Tuning", partial(tuning.Tuning, cudnn_min_tiles=1, cudnn_min_keys=1))
    monkeypatch.setattr("specforce.ops.attention.cudnn.rank_splits", lambda *_: [2])
    return as_a_gpu


@pytest.mark.parametrize("B", [1, 3])
def test_replays_serve_other_chunks_active_sets_prompts_and_schedules(model, taped, B):
    size, window, counts = (16, 48 // B), Window(2, 1, 5, relative=True), []  # 384 tokens a chunk
    for steps in (naive_sampler.FOUR_STEPS, [(900, 0.9, 1), (700, 0.6, 0.7), (300, 0.3, 0.4), (50, 0.1, 0.2)]):
        prompts, noise = {0: randn(B, 3 + len(taped), 10), 6: randn(B, 2, 10)}, randn(4, B, 3, 8, *size)
        depths = torch.randint(1, 5, (B, 8, 8, size[1] // 2))
        depths[0, 2:4], depths[:, 4:6], depths[-1, 4, 0, 0] = 1, 2, 4
        options = {"verifier": FixedDepths(depths), "schedule": Schedule(*zip(*steps, strict=True)), "graphs": True}
        result = generate(model, prompts, noise=noise, window=window, backend=QUICK, **options)
        assert_near(result.latents, naive_sampler.sample(model, prompts, noise, window, depths, steps=steps)[0], 2e-5)
        counts.append(len(taped))
    # Three sparse passes; a dense one, a clean one and the two merged; a dense and a merged one that rotate the sink.
    assert counts[0] == counts[1] <= 8


@pytest.mark.thorough
def test_replays_on_the_triton_kernels(model, taped):
    options = {"frames": 2, "size": (8, 36), "window": Window(1, 0, 2), "verifier": TrainingFree(0.97, 0.8)}
    prompts = randn(2, 3, 10)
    graphed, eager = (
        generate(model, prompts, backend="triton", **options),
        generate(model, prompts, backend="torch", graphs=False, **options),
    )
    assert taped and torch.equal(graphed.depths, eager.depths)
    assert_near(graphed.latents, eager.latents, 2e-5)


@torch.inference_mode()
def test_padding_rows_write_nothing(model, taped):
    video = start_video(model, check_request(model, randn(2, 3, 10), size=(8, 20), frames=3, backend=QUICK))
    cache = video.runner.workspace.cache
    video.set_prompt(randn(2, 3, 10))
    video.step(randn(2, 120, 12), 1000.0, video.all_tokens)
    before = torch.stack(cache.keys + cache.values)
    active = video.first_rows(5)
    active = active._replace(index=active.index.where(active.index < 0, active.index + 7))
    output = video.step(randn(2, 120, 12), 500.0, active)
    changed = (torch.stack(cache.keys + cache.values) != before).flatten(3).any(3).any(0)
    assert changed.nonzero().tolist() == [[0, slot] for slot in range(7, 12)]
    assert output.index.tolist() == [[7, 8, 9, 10, 11] + [-1] * 123]


@pytest.mark.thorough
def test_cudnn_gets_only_whole_chunks_and_buckets_of_a_full_window(eager_cudnn, taped):
    model = random_model(replace(TINY, num_layers=1, dim=64, num_heads=1), device=DEVICE, dtype=torch.float16)
    prompt, noise, depths = randn(1, 3, 10), randn(4, 1, 3, 4, 20, 28), torch.randint(1, 3, (1, 4, 10, 14))
    for window, shapes in [
        (Window(1, 0, 3), {(140, 140), (140, 280), (140, 420), (128, 420)}),
        (Window(1, 0, None), set()),
    ]:
        eager_cudnn.clear()
        depths[..., :2, :] = 2
        result = generate(model, prompt, noise=noise, window=window, verifier=FixedDepths(depths))
        assert {(rows, splits * keys) for splits, rows, keys in eager_cudnn} == shapes
        assert_near(result.latents, naive_sampler.sample(model, prompt, noise, window, depths)[0], 2e-3)


def test_a_merged_pass_copies_no_q_and_joins_nothing(eager_cudnn):
    def operators(layers):
        model = random_model(replace(TINY, num_layers=layers, dim=64, num_heads=1), device=DEVICE, dtype=torch.float16)
        with open_video(model, randn(1, 3, 10), size=(20, 28), window=Window(1, 0, 3), graphs=False) as video:
            x = randn(*video.shape)
            video.step(x, 1000)
            video.finish(x)
            with Tape() as tape:
                video.step(x, 1000)
        return Counter(tape.names)

    a_layer = operators(3) - operators(2)
    assert a_layer["segment_attention"] == a_layer["cross_attention"] == 2
    assert not {"cat", "copy_", "clone"} & set(a_layer)
    assert set(eager_cudnn) == {(2, 140, 70), (2, 140, 140)}  # q has its own rows, and the keys are split


@pytest.mark.parametrize(
    "config, batch, window",
    [
        (TINY, 1, Window(2, 0, 4)),
        thorough(TINY, 2, Window(2, 3, 5, relative=True)),
        thorough(TINY, 1, Window(2, 1, None)),
        (WORLD, 1, Window(2, 3, 7, relative=True)),
    ],
)
def test_after_warm_up_every_pass_is_a_replay(taped, eager_passes, config, batch, window):
    model, size, frames = random_model(config, device=DEVICE), (12, 24), 14
    warm_up(model, batch=batch, size=size, window=window, frames=frames, backend=QUICK)
    captured = len(taped)
    eager_passes.clear()

    prompt, scene, inputs = randn(batch, 3, 10), None, None
    if config.camera:
        scene = Scene(randn(1, 5, frames, *size), Camera(poses_from_actions("forward 30, yaw-left 22"), chunk=2))
        inputs = scene.inputs(0, frames)
    for prefix, merge in ((0, True), (0, False), (10, True)):
        noise, initial = randn(4, batch, 3, frames - prefix, *size), randn(batch, 3, prefix, *size)
        depths = torch.randint(1, 5, (batch, frames - prefix, 6, 12))
        depths[:, 2:4], depths[0, 2, 0, 0] = 4, 1
        options = {"window": window, "initial_latents": initial, "conditioning": scene, "merge": merge}
        result = generate(model, prompt, noise=noise, verifier=FixedDepths(depths), backend=QUICK, **options)
        expected, _ = naive_sampler.sample(model, prompt, noise, window, depths, initial, inputs)
        assert_near(result.latents, expected, 2e-5)
    assert eager_passes == [] and 0 < captured == len(taped)


def test_warm_up_covers_a_leading_frame(model, taped, eager_passes):
    shape = {"size": (4, 6), "window": Window(3, 1, 8, relative=True), "backend": QUICK}
    warm_up(model, leading_frame=True, **shape)
    eager_passes.clear()
    prompt, noise, image = randn(1, 3, 10), randn(4, 1, 3, 15, 4, 6), randn(1, 3, 1, 4, 6)
    result = generate(model, prompt, noise=noise, initial_latents=image, **shape)
    assert_near(result.latents, naive_sampler.sample(model, prompt, noise, shape["window"], None, image)[0], 2e-5)
    assert eager_passes == []


def test_only_a_prompt_switch_and_a_watching_method_stay_eager(model, taped, eager_passes):
    shape = {"size": (4, 6), "window": Window(2, 1, 5, relative=True), "backend": QUICK}
    warm_up(model, **shape)
    for keep_sink, rewritten_frames in ((True, 4), (False, 5)):
        eager_passes.clear()
        generate(model, {0: randn(1, 3, 10), 8: randn(1, 2, 10)}, frames=14, keep_sink=keep_sink, **shape)
        assert eager_passes == [6 * rewritten_frames]
    expected = generate(model, torch.ones(1, 3, 10, device=DEVICE), method=TaylorSeer(2), graphs=False, **shape)
    result = generate(model, torch.ones(1, 3, 10, device=DEVICE), method=TaylorSeer(2), **shape)
    assert_near(result.latents, expected.latents, 2e-5)


@pytest.mark.parametrize("batch, size", [(1, (2, 2)), (1, (60, 104)), (4, (60, 104)), (64, (90, 160))])
def test_row_buckets_are_few_and_close(model, batch, size):
    shape = check_request(model, randn(batch, 1, 10), size=size).layout
    shape = replace(shape, graphs=True)
    assert len(shape.row_buckets) <= 64 and shape.row_buckets[-1] == shape.chunk_tokens
    for rows in torch.randint(1, shape.chunk_tokens + 1, (200,)).tolist():
        assert rows <= shape.padded(rows) <= rows + 127 + 0.2 * rows * (rows > 4096)


def test_a_long_window_has_no_more_graphs_than_a_short_one(model, eager_cudnn):
    def planned_lengths(frames):
        shape = check_request(model, randn(1, 1, 10), size=(120, 208), window=Window(1, 0, frames)).layout
        return sum(shape.is_worth_a_plan(shape.live_slots(end), is_dense=True) for end in range(1, frames + 1))

    assert [planned_lengths(frames) for frames in (21, 22, 5000)] == [21, 1, 1]


def test_graphs_that_cannot_run_are_refused(model):
    assert (layout.graph_problem(check_request(model, randn(1, 3, 10)).layout) is None) == (DEVICE == "cuda")
    with pytest.raises(ValueError, match="graphs=True needs the Triton kernels on one CUDA device, but the"):
        generate(model, randn(1, 3, 10), backend="torch", graphs=True)


@torch.inference_mode()
def test_a_layer_is_12_operators(seeded_and_poisoned):
    seeded_and_poisoned.undo()  # it fills each new buffer

    def launches(layers):
        model = random_model(replace(TINY, num_layers=layers), device=DEVICE)
        video = start_video(model, check_request(model, randn(1, 3, 10), size=(4, 6), graphs=False))
        video.set_prompt(randn(1, 3, 10))
        video.step(randn(1, 18, 12), 1000.0, video.all_tokens)
        with Tape() as tape:
            video.step(randn(1, 18, 12), 1000.0, video.first_rows(5))
        return sum(not operator.is_view and operator._opname != "new_empty" for operator, *_ in tape.calls)

    assert launches(3) - launches(2) == 12


@pytest.mark.parametrize(
    "verifier, reads",
    [(None, 1), (TrainingFree(0, 0), 4), (FixedDepths(2), 2), (FixedBudget(TrainingFree()), 1),
     (FixedBudget(TrainingFree(), (0.5, 0, 0)), 1)],
)  # fmt: skip
@pytest.mark.parametrize("B", [1, 2])
def test_host_reads_a_chunk(model, monkeypatch, verifier, reads, B):
    """Count the host's reads outside the operators. dry_run.py checks the operators, on tensors without values."""
    chunks = stream(model, randn(B, 3, 10), size=(4, 6), verifier=verifier, graphs=False)
    next(chunks)
    tape, outside, tolist = Tape(), [], torch.Tensor.tolist

    def counted(x):  # a dispatch mode does not see it, and is off inside an operator
        outside.extend([x] * torch._C._len_torch_dispatch_stack())
        return tolist(x)

    monkeypatch.setattr(torch.Tensor, "tolist", counted)
    with tape:
        next(chunks)
    others = [operator for operator, *_ in tape.calls if operator._opname in HOST_TRAFFIC]
    assert (len(outside), others) == (reads, [])


def test_the_gelu_is_the_tanh_form_everywhere():
    layer, x = torch.nn.Linear(64, 96, device=DEVICE).requires_grad_(False), 4 * randn(1500, 64)
    z = x.double() @ layer.weight.double().T + layer.bias
    tanh = 0.5 * z * (1 + torch.tanh((2 / torch.pi) ** 0.5 * (z + 0.044715 * z**3)))
    out = randn(1500, 96)
    torch.ops.specforce.linear_gelu(x, layer.weight, layer.bias, out, "auto")
    assert_near(out, tanh, 2e-5)
    assert epilogue_is_tanh(torch.device(DEVICE)) == (DEVICE == "cuda")


@pytest.mark.parametrize("prompts", [(0,), (0, 4, 20)])
def test_a_warm_up_for_a_budget_captures_what_its_videos_use_and_no_more(taped, eager_passes, prompts):
    options = {"size": (24, 48), "window": Window(2, 1, 3, relative=True), "backend": QUICK}  # 576 tokens
    options |= {"frames": 24, "verifier": FixedBudget(TrainingFree(), (0.6, 0.3, 0.1))}
    prompts = {frame: randn(1, 3, 10) for frame in prompts}
    cold, warm = (random_model(replace(TINY, num_layers=1, dim=32, num_heads=1), device=DEVICE) for _ in range(2))
    generate(cold, prompts, **options)
    used = len(taped)
    warm_up_for(warm, *prepare(warm, prompts, None, dict(options)))
    eager_passes.clear()
    assert len(taped) == 2 * used
    generate(warm, prompts, **options)
    assert len(eager_passes) == len(prompts) - 1  # the switches


def test_a_warm_up_asks_for_the_trial_only_when_told_to(as_a_gpu, monkeypatch):
    model, asked = random_model(replace(TINY, num_layers=1), device=DEVICE, dtype=torch.float16), []
    monkeypatch.setattr("specforce.tuner.tune_once", lambda *arguments: asked.append(arguments[1:]))
    for options in ({}, {"tune": True, "backend": "torch"}, {"tune": True}):
        warm_up(model, size=(2, 4), frames=1, window=Window(1, 0, 2), method=NaiveSteps(1), **options)
    assert asked == [(torch.float16, 3, 32, 2, 2)]
