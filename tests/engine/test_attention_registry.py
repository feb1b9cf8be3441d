"""`attention=`, and a user's function in the registry."""

from dataclasses import replace

import pytest
import torch
from support import DEVICE, TINY, assert_near, ints, naive_sampler, randn

from specforce import Window, generate, open_video, ops, stream, warm_up
from specforce.engine import workspace
from specforce.models.families import random_model
from specforce.ops import tuning
from specforce.ops.attention import registry
from specforce.ops.testing import references
from specforce.triton_kernels.attention.plan import Tiles
from specforce.verifiers import FixedDepths

WINDOW = Window(2, 1, 5, relative=True)


@pytest.fixture
def mine():
    """Registers attention in float64 as "mine", and yields the shapes and dtypes of its calls."""
    calls = []

    def attention(q, k, v):
        calls.append((*q.shape[:2], k.shape[1], k.dtype))
        weights = torch.einsum("bnhd,bshd->bhns", q.double(), k.double()).mul(q.shape[3] ** -0.5).softmax(-1)
        return torch.einsum("bhns,bshd->bnhd", weights, v.double()).to(q.dtype)

    ops.register_attention("mine", attention)
    ops.register_attention("mine-half", attention, dtype=torch.float16)
    yield calls
    del registry.KERNELS["mine"], registry.KERNELS["mine-half"]


def error_within(model, tolerance, batch=2, steps=4, **options):
    """Assert that a rollout is near the naive sampler's. Fewer `steps` spare the interpreter."""
    prompts, noise = {0: randn(batch, 3, 10), 6: randn(batch, 2, 10)}, randn(4, batch, 3, 8, 4, 6)
    depths = torch.randint(1, steps + 1, (batch, 8, 2, 3))
    depths[0, 2:4] = 1  # a video without rows
    result = generate(model, prompts, noise=noise, window=WINDOW, verifier=FixedDepths(depths), **options)
    assert_near(result.latents, naive_sampler.sample(model, prompts, noise, WINDOW, depths)[0], tolerance)


@pytest.mark.parametrize("batch", [1, 2])
def test_a_registered_function_gets_the_active_rows_and_the_live_keys(model, mine, batch):
    error_within(model, 2e-5, batch, attention="mine")
    assert {keys for _, _, keys, _ in mine} == {12, 24, 30}
    assert all(rows > 0 for _, rows, _, _ in mine) and min(rows for _, rows, _, _ in mine) < 12


def test_the_cache_takes_the_functions_dtype(mine, backend):
    model = random_model(replace(TINY, num_layers=1), device=DEVICE)
    error_within(model, 2e-3, 1, 2, attention="mine-half", backend=backend)
    assert {call[3] for call in mine} == {torch.float16} == {workspace._idle[model][0].cache.keys[0].dtype}


def test_a_registered_function_is_captured_only_when_asked(model, mine, taped):
    error_within(model, 2e-5, 1, attention="mine")
    assert not taped
    error_within(model, 2e-5, 1, attention="mine", graphs=True)
    assert taped
    with pytest.raises(ValueError, match="'mine' needs each video's rows on the host"):
        error_within(model, 2e-5, 2, attention="mine", graphs=True)


def test_cudnn_by_name_takes_every_pass(as_a_gpu):
    model = random_model(replace(TINY, num_layers=1), device=DEVICE, dtype=torch.float16)
    error_within(model, 2e-3, steps=2, attention="cudnn")
    assert {keys for _, _, keys in as_a_gpu} == {12, 24, 30}


def test_attention_is_chosen_apart_from_the_other_kernels_on_heads_of_24():
    model = random_model(replace(TINY, dim=24, num_heads=1, num_layers=1), device=DEVICE)
    error_within(model, 2e-5, 1, 2, attention="triton", backend="torch")


def test_a_name_that_cannot_run_is_refused_by_the_call(model):
    prompt, small = randn(1, 3, 10), {"size": (4, 6)}
    with pytest.raises(ValueError, match=r"attention must be one of auto, triton, torch, cudnn.*; got 'flash'"):
        stream(model, prompt, attention="flash", **small)
    with pytest.raises(RuntimeError, match="attention='cudnn' cannot run"):
        warm_up(model, attention="cudnn", **small)
    narrow = random_model(replace(TINY, num_heads=8), device=DEVICE)
    with pytest.raises(ValueError, match="head width"), open_video(narrow, prompt, attention="triton", **small):
        pass


def test_a_registered_function_behind_the_op(mine):
    q, k, v = (randn(2, n, 3, 8) for n in (5, 9, 9))
    got = ops.active_attention(q, k, v, 7, softmax_scale=0.5, backend="mine")
    assert_near(got, *references.active_attention(q, k, v, 7, softmax_scale=0.5))
    assert mine == [(2, 5, 7, torch.float32)]
    with pytest.raises(ValueError, match="needs lengths on the host"):
        ops.active_attention(q, k, v, ints([3, 4]), backend="mine")
    with pytest.raises(RuntimeError, match=r"it takes torch\.float16; got torch\.float32"):
        ops.active_attention(q, k, v, backend="mine-half")


def test_bad_functions_are_named(model, mine):
    for name, function, dtype in (("auto", print, None), ("torch", print, None), ("x", 3, None), ("x", print, int)):
        with pytest.raises((ValueError, TypeError), match="must be"):
            ops.register_attention(name, function, dtype=dtype)
    ops.register_attention("mine", lambda q, k, v: q.transpose(1, 2))
    with pytest.raises(ValueError, match=r"'mine' must return a tensor like q, .*\[1, 18, 3, 32\].*\[1, 3, 18, 32\]"):
        generate(model, randn(1, 3, 10), size=(4, 6), attention="mine")


def test_the_tuning_record_sets_the_kernels_tiles(monkeypatch):
    from specforce import triton_kernels

    record = tuning.Tuning(few_row_tiles=Tiles(64, 32, 4, 2, 1, job_cost=0))
    seen, launch = [], triton_kernels.plain_attention
    monkeypatch.setattr("specforce.ops.attention.plain.tuning_for", lambda device: record)

    def watched(call, tiles):
        seen.append(tiles)
        return launch(call, tiles)

    monkeypatch.setattr(triton_kernels, "plain_attention", watched)
    q, k, v = (randn(1, n, 1, 32, dtype=torch.float16) for n in (5, 200, 200))
    assert_near(ops.active_attention(q, k, v, backend="triton"), *references.active_attention(q, k, v))
    assert seen == [record.few_row_tiles]


def test_a_function_that_changes_the_cache_is_refused_and_the_cache_is_kept(mine):
    ops.register_attention("mine", lambda q, k, v: ops.active_attention(q, k.sub_(k.mean(1, keepdim=True)), v))
    q, k, v = randn(3, 1, 5, 2, 8)
    ops.active_attention(q, torch.zeros_like(k), v, backend="mine")  # it proves nothing
    before = k.clone()
    with pytest.raises(ValueError, match="'mine' changes k or v"):
        ops.active_attention(q, k, v, backend="mine")
    assert torch.equal(k, before)


@pytest.mark.skipif(DEVICE != "cpu", reason="NumPy stands in for a launch that a graph lacks")
def test_a_function_whose_launch_a_graph_would_lack_is_refused(model, mine, taped):
    def elsewhere(q, k, v):
        out = torch.zeros(q.shape)  # a tape replays `empty` too, whose memory may still hold the right result
        out.numpy()[:] = ops.active_attention(q, k, v).numpy()
        return out

    ops.register_attention("mine", elsewhere)
    with pytest.raises(ValueError, match="'mine' gives another result when it is replayed"):
        generate(model, randn(1, 3, 10), frames=3, size=(2, 2), attention="mine", graphs=True)
