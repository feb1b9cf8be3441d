"""The warp-specialised kernel against float64: on a Hopper GPU, or on a CPU under `bash .ci/executed`."""

from dataclasses import replace
from functools import partial

import pytest
import torch
import triton
from support import DEVICE, TINY, assert_near, ints, naive_sampler, python, randn, strided

from specforce import Window, generate, ops
from specforce.models.families import random_model
from specforce.ops import tuning
from specforce.ops.attention import choice, hopper
from specforce.ops.testing import references
from specforce.triton_kernels.attention.plan import HopperTiles
from specforce.verifiers import FixedDepths


@pytest.fixture
def launches(on_hopper, monkeypatch):
    """The call and the tiles of each launch of the kernel."""
    on_hopper()
    seen = []
    launch = hopper.launcher()

    def watched(call, tiles):
        seen.append((call, tiles))
        return launch(call, tiles)

    monkeypatch.setattr(hopper, "launcher", lambda: watched)
    return seen


def inputs(lengths, N, S, H=1, D=128, dtype=torch.bfloat16):
    """Return q, k, v and kv_len. Slots past a video's length hold NaN."""
    q, k, v = (randn(len(lengths), n, H, D, dtype=dtype) for n in (N, S, S))
    for video, keys in enumerate(lengths):
        k[video, keys:] = v[video, keys:] = torch.nan
    return q, k, v, ints(lengths)


def check(*arguments, **options):
    got = ops.active_attention(*arguments, **options, backend="hopper")
    assert_near(got, *references.active_attention(*arguments, **options))
    return got


def test_long_and_empty_splits(on_hopper):
    """Two splits of five blocks, so that each parity recurs, and a video that leaves one of its splits empty."""
    on_hopper()
    check(*inputs([1250, 100], 70, 1400, D=32), last_key_bias=randn(2) + 4)


@pytest.mark.parametrize("dtype, D", [(torch.bfloat16, 128), (torch.float16, 64)])
@pytest.mark.parametrize("sms", [1, 32])
def test_lengths_at_every_edge(on_hopper, dtype, D, sms):
    on_hopper(sms=sms)
    check(*inputs([0, 1, 127, 128, 129, 900], 3, 900, D=D, dtype=dtype))


def test_ragged_and_packed_rows(on_hopper):
    on_hopper(sms=16)
    q, k, v, kv_len = inputs([1300, 50, 9, 257], 150, 1300, H=2, D=32)
    q_len = ints([150, 0, 128, 65])
    bias = 3 * randn(4)
    check(q, k, v, kv_len, q_len=q_len, last_key_bias=bias)
    (want,) = references.active_attention(q, k, v, kv_len, q_len)

    def pack(x):
        return torch.cat([rows[:n] for rows, n in zip(x, q_len.tolist(), strict=True)])[None]

    assert_near(
        torch.ops.specforce.segment_attention(pack(q), k, v, kv_len, q_len, None, "hopper", None, None, None),
        pack(want),
    )


@pytest.mark.parametrize("sms", [1, 16])
def test_masked_rows_with_any_strides(on_hopper, sms):
    on_hopper(sms=sms)
    q, k, v, kv_len = inputs([1500, 77], 200, 1500, D=32)
    active = torch.rand(2, 200, device=DEVICE) < ints([[0.8], [0.1]], torch.float32)
    q[~active] = torch.nan
    before = randn(*q.shape, dtype=q.dtype)
    out = ops.masked_attention(strided(q), k, v, active, kv_len, out=strided(before), backend="hopper")
    assert torch.equal(out[~active], before[~active])
    assert_near(out[active], references.masked_attention(q, k, v, active, before, kv_len)[0][active])


def test_host_lengths_scales_and_cut_lengths(on_hopper):
    on_hopper()
    q, k, v, _ = inputs([300, 300], 5, 300, D=32)
    for kv_len, scale in [(None, -0.3), (200, 0.0), (0, None)]:
        check(q, k, v, kv_len, softmax_scale=scale)
    check(q[:, :0], k, v)
    got = ops.active_attention(q, k, v, ints([1000, -3], torch.int64), q_len=ints([99, 2]), backend="hopper")
    assert_near(got, *references.active_attention(q, k, v, ints([300, 0])))


def test_what_it_cannot_take_is_named(on_hopper):
    on_hopper()
    q, k, v, _ = inputs([9], 5, 9, D=32)
    with pytest.raises(RuntimeError, match="backend='hopper' cannot run: it takes bfloat16 and float16"):
        check(q.float(), k.float(), v.float())
    with pytest.raises(RuntimeError, match="dense heads on 16-byte bounds"):
        check(q, k, strided(v))
    with pytest.raises(ValueError, match=r"head width D in \(32, 64, 128\); got 48"):
        check(*inputs([9], 5, 9, D=48))


@pytest.mark.skipif(DEVICE != "cpu", reason="needs a device without the kernel")
def test_other_devices_are_named(monkeypatch):
    with pytest.raises(RuntimeError, match=r"needs a Hopper GPU .* the tensors are on cpu"):
        check(*inputs([9], 5, 9))
    problem = hopper.device_problem.__wrapped__
    monkeypatch.setattr("specforce.ops.backends.triton_problem", lambda device: None)
    assert "unset TRITON_INTERPRET" in problem(torch.device("cuda"))
    monkeypatch.setattr("specforce.triton_kernels.INTERPRETED", False)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: (10, 0))
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda device: "B200")
    assert problem(torch.device("cuda")) == "it needs a Hopper GPU (sm_90), such as an H100; got B200"


@pytest.mark.skipif(not triton.__version__.startswith("3.5."), reason="needs Triton 3.5, as in .ci/floor")
def test_an_older_triton_refuses_it_by_name():
    script = "import torch, specforce.ops as o; o.active_attention(*torch.empty(3, 1, 1, 1, 32), backend='hopper')"
    setup = "import torch; from specforce.ops.attention import hopper as b; p = b.device_problem"
    result = python("-c", f"{setup}; b.device_problem = lambda _: p(torch.device('meta')); {script}")
    assert "backend='hopper' cannot run: it needs Triton 3.6 or later" in result.stderr


@pytest.mark.thorough
def test_gluon_is_imported_only_for_this_kernel():
    script = "import sys, specforce.triton_kernels; print([m for m in sys.modules if 'kernels.attention.hop' in m])"
    result = python("-c", script)
    assert result.stdout.strip() == "[]", result.stderr


def check_rollout(batch, **options):
    model = random_model(replace(TINY, num_layers=1, dim=32, num_heads=1), device=DEVICE, dtype=torch.float16)
    prompt, noise, depths = randn(batch, 3, 10), randn(4, batch, 3, 2, 20, 28), torch.randint(1, 3, (batch, 2, 10, 14))
    window = Window(1, 0, 2)
    result = generate(model, prompt, noise=noise, window=window, verifier=FixedDepths(depths), **options)
    assert_near(result.latents, naive_sampler.sample(model, prompt, noise, window, depths)[0], 2e-3)


def test_the_engine_replays_it_on_a_ragged_batch(launches, taped):
    check_rollout(2, attention="hopper")
    assert taped and {call.packed for call, _ in launches} == {False, True}


def test_auto_takes_it_only_from_a_record(launches, as_a_gpu, monkeypatch):
    q, k, v, kv_len = inputs([900], 140, 1000, D=32)
    assert ops.attention_choice(q, k, v, kv_len).backend == "triton"

    wins = {(dtype, 32): 130 for dtype in (torch.bfloat16, torch.float16)}
    record = partial(
        tuning.Tuning, hopper_min_rows=wins, hopper_tiles=HopperTiles(stages=3, turns=False, job_cost=9999)
    )
    monkeypatch.setattr(tuning, "Tuning", record)
    monkeypatch.setattr(tuning, "describe_gpu", lambda device: None)
    tuning.tuning_for.cache_clear()
    choice.choose.cache_clear()
    assert ops.attention_choice(q, k, v, kv_len).backend == "hopper"
    assert ops.attention_choice(q[:, :129], k, v, kv_len).backend == "triton"
    assert ops.attention_choice(q, strided(k), v, kv_len).backend == "triton"
    assert_near(ops.active_attention(q, k, v, kv_len), *references.active_attention(q, k, v, kv_len))
    assert [(tiles.stages, tiles.turns) for _, tiles in launches] == [(3, False)]

    launches.clear()
    check_rollout(1, graphs=False)
    assert len(launches) == 2  # each chunk's dense step, and not its sparse one


@pytest.mark.gpu
@pytest.mark.parametrize("rows", [1, 515, 4680])
def test_full_size_gives_the_same_bits_a_thousand_times(on_hopper, rows):
    on_hopper(sms=None)
    arguments = inputs([14040], rows, 18720, H=12)
    first = check(*arguments)
    assert all(torch.equal(first, ops.active_attention(*arguments, backend="hopper")) for _ in range(1000))
