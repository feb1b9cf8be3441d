"""Attention for other samplers: log-sum-exps, `out`, a cache index, grouped heads, any width, and packed rows."""

import itertools
import random
from contextlib import nullcontext

import pytest
import torch
from support import DEVICE, DTYPES, assert_near, ints, randn, strided, thorough
from torch.utils.flop_counter import FlopCounterMode

from specforce import ops
from specforce.ops.attention import operators
from specforce.ops.attention.registry import KERNELS
from specforce.ops.checks import check_apart, may_overlap_itself
from specforce.ops.testing import references


def inputs(B, N, S, H=4, kv_heads=2, D=16, caches=None, dtype=torch.float32):
    k, v = (randn(caches or B, S, kv_heads, D, dtype=dtype) for _ in "kv")
    return randn(B, N, H, D, dtype=dtype), k, v


def assert_results(got, want):
    assert_near(got[0], want[0])
    assert got[1].dtype == torch.float32
    torch.testing.assert_close(got[1].double(), want[1], rtol=0, atol=2e-5)


@pytest.fixture
def unread(monkeypatch):
    """Offsets and indices go unchecked, as they do on a GPU."""
    monkeypatch.setattr(operators, "on_host", lambda values: None)


@pytest.mark.parametrize("dtype, S", [*((dtype, 90) for dtype in DTYPES), (torch.bfloat16, 1400)])
def test_all_forms_at_once(backend, pretend_gpu, dtype, S):
    pretend_gpu(sms=12)  # it splits the 1,400 keys
    q, k, v = inputs(3, 5, S, H=2, kv_heads=1, D=24, caches=4, dtype=dtype)
    k[1] = v[1] = k[3, 7:] = v[3, 7:] = torch.nan
    arguments = q, k, v, ints([7, S, 0])
    options = {
        "q_len": ints([5, 3, 4]),
        "last_key_bias": randn(3) + 3,
        "softmax_scale": -0.2,
        "cache_index": strided(ints([3, 0, 2], torch.int64)),
        "return_lse": True,
    }
    out = strided(torch.full_like(q, torch.nan))
    got = ops.active_attention(*arguments, **options, out=out, backend=backend)
    assert got[0] is out
    assert_results(got, references.active_attention(*arguments, **options))
    assert got[1][2].isneginf().all() and got[1][1, :, 3:].isneginf().all()


@pytest.mark.parametrize("widths", [(8, 72, 256), thorough(range(8, 257, 8))], ids=["some", "all"])
@pytest.mark.parametrize("layout", ["dense heads", "strided"])
def test_head_widths_beside_nan(backend, widths, layout):
    def place(x):
        if layout == "strided":
            return strided(x)
        return torch.cat([x, torch.full_like(x, torch.nan)], 3)[..., :D]

    for D in widths:
        q, k, v = inputs(1, 5, 300, H=2, D=D, dtype=torch.bfloat16)
        frame = torch.zeros((1, 5, 2, D + 8), dtype=q.dtype, device=DEVICE)
        got = ops.active_attention(place(q), place(k), place(v), out=frame[..., :D], backend=backend)
        assert_near(got, *references.active_attention(q, k, v))
        assert not frame[..., D:].any()


@pytest.mark.parametrize("kv_heads", [1, 2, 3])
def test_grouped_heads_are_repeated_heads(backend, kv_heads):
    q, k, v = inputs(1, 3, 40, H=6, kv_heads=kv_heads)
    repeated = [x.repeat_interleave(6 // kv_heads, 2) for x in (k, v)]
    (want,) = references.active_attention(q, *repeated)
    assert_near(ops.active_attention(q, k, v, backend=backend), want)
    active = ints([[1, 0, 1]]).bool()
    assert_near(ops.masked_attention(q, k, v, active, backend=backend), want * active[..., None, None])


def test_a_host_length_with_a_list_of_batch_entries_that_repeat(backend):
    q, k, v = inputs(3, 2, 20, caches=2)
    got = ops.active_attention(q, k, v, 11, cache_index=[1, 1, 0], backend=backend)
    assert_near(got, *references.active_attention(q, k[[1, 1, 0]], v[[1, 1, 0]], 11))


@pytest.mark.parametrize("B, N, S", [(0, 3, 5), (2, 0, 5), (2, 3, 0)])
def test_nothing_to_attend_to(backend, B, N, S):
    q, k, v = inputs(B, N, S)
    out, lse = ops.active_attention(q, k, v, return_lse=True, backend=backend)
    assert lse.shape == (B, 4, N) and lse.isneginf().all() and not out.any()
    out, lse = ops.varlen_attention(
        q.flatten(0, 1), k, v, [N * b for b in range(B + 1)], backend=backend, return_lse=True
    )
    assert lse.shape == (4, B * N) and lse.isneginf().all() and not out.any()
    out, lse = ops.merge_attention([out, out], [lse, lse], backend=backend)
    assert lse.shape == (4, B * N) and lse.isneginf().all() and not out.any()


@pytest.mark.parametrize("cache_index", [None, [4, 0, 1, 1]])
def test_packed_rows(backend, pretend_gpu, cache_index):
    pretend_gpu()
    S = 200
    q, k, v = inputs(1, 140, S, H=2, kv_heads=1, caches=5 if cache_index else 4, dtype=torch.bfloat16)
    arguments = strided(q[0]), k, v, strided(ints([0, 3, 3, 135, 140])), ints([S, 5, 70, 0])
    options = {"return_lse": True, "softmax_scale": 0.3, "cache_index": cache_index and ints(cache_index)}
    out = strided(torch.full_like(q[0], torch.nan))
    got = ops.varlen_attention(*arguments, **options, out=out, backend=backend)
    assert got[0] is out
    assert_results(got, references.varlen_attention(*arguments, **options))


def test_packed_rows_and_out_on_the_hopper_kernel(on_hopper):
    on_hopper()
    q, k, v = inputs(1, 9, 140, H=1, kv_heads=1, D=32, caches=2, dtype=torch.bfloat16)
    arguments = q[0], k, v, ints([0, 2, 9]), ints([140, 6])
    got = ops.varlen_attention(*arguments, out=strided(q[0]), backend="hopper")
    assert_near(got, *references.varlen_attention(*arguments))


def test_values_on_a_gpu_are_cut_to_the_buffers(backend, unread):
    q, k, v = inputs(1, 9, 20, H=1, kv_heads=1, caches=4)
    offsets = ints([2, 6, -5, 1 << 40, 3], torch.int64)
    got = ops.varlen_attention(q[0], k, v, offsets, backend=backend)
    assert_near(got, *references.varlen_attention(q[0], k, v, ints([0, 6, 6, 9, 9])))

    q = randn(4, 2, 1, 16)
    entries = ints([-1, 3, 4, 1 << 32], torch.int64)
    got = ops.active_attention(q, k, v, cache_index=entries, return_lse=True, backend=backend)
    want = references.active_attention(q, k, v, ints([0, 20, 0, 0]), cache_index=ints([3] * 4), return_lse=True)
    assert_results(got, want)


@pytest.mark.parametrize("dtype", DTYPES)
def test_merged_parts_are_attention_to_all_keys(backend, dtype):
    q, k, v = inputs(2, 5, 60, D=24, dtype=dtype)
    q *= 60  # log-sum-exps whose exponentials overflow float32
    kv_len = ints([60, 30])
    outs, lses = [], []
    for start, stop in [(0, 0), (0, 41), (41, 60)]:
        caches = k[:, start:stop], v[:, start:stop]
        out, lse = ops.active_attention(q, *caches, kv_len - start, return_lse=True, backend="torch")
        outs.append(out.masked_fill(lse.isneginf().mT[..., None], torch.nan))
        lses.append(lse)
    outs[1], lses[2] = strided(outs[1]), strided(lses[2])
    want, want_lse = references.active_attention(q, k, v, kv_len, return_lse=True)
    out, lse = ops.merge_attention(outs, lses, backend=backend)
    assert out.dtype == dtype and out.is_contiguous() and lse.max() > 100
    assert_near(out, want)
    assert_near(lse, want_lse)
    packed = ops.merge_attention([x[1] for x in outs], [x[1] for x in lses], backend=backend)
    assert torch.equal(packed[0], out[1]) and torch.equal(packed[1], lse[1])


def test_nan_reaches_the_log_sum_exp_and_the_merge(backend):
    q, k, v = inputs(1, 2, 5, H=1, kv_heads=1)
    clean = ops.active_attention(q, k, v, return_lse=True, backend=backend)
    q[0, 1, 0, 3] = torch.nan
    out, lse = ops.active_attention(q, k, v, return_lse=True, backend=backend)
    out, lse = ops.merge_attention([clean[0], out], [clean[1], lse], backend=backend)
    assert lse.isnan().flatten().tolist() == out.isnan().all(3).flatten().tolist() == [False, True]


def test_out_may_interleave_with_an_input_but_not_overlap_it(backend):
    q, k, v = inputs(1, 4, 4, H=2)
    buffer = torch.stack([q, q], 2)
    got = ops.active_attention(buffer[:, :, 0], k, v, out=buffer[:, :, 1], backend=backend)
    assert_near(got, *references.active_attention(q, k, v))
    rows = randn(1, 5, 2, 16)
    before = rows.clone()
    for name in ("q", "k_cache", "v_cache"):
        arguments = {"q": q, "k_cache": k, "v_cache": v, name: rows[:, :4]}
        with pytest.raises(ValueError, match=f"out must share no memory with {name}"):
            ops.active_attention(**arguments, q_len=ints([1]), out=rows[:, 1:], backend=backend)
    with pytest.raises(ValueError, match="out must share no memory with q"):
        ops.varlen_attention(rows[0], k, v, [0, 5], out=rows[0], backend=backend)
    assert torch.equal(rows, before)


def test_overlap_agrees_with_marking_every_byte():
    draw = random.Random(0).randrange
    memory = torch.zeros(1024, dtype=torch.uint8)

    def view():
        typed = memory.view([torch.int16, torch.int32][draw(2)])
        return typed.as_strided([draw(1, 4) for _ in "xyz"], [draw(25) for _ in "xyz"], draw(30))

    answers = []
    for _ in range(500):
        a, b = view(), view()
        memory.zero_()
        a.fill_(-1)
        answers.append(bool(b.any()))
        with pytest.raises(ValueError, match="share no memory") if answers[-1] else nullcontext():
            check_apart("a", a, {"b": b})
        assert may_overlap_itself(a) or memory.count_nonzero() == a.nbytes
    assert 100 < sum(answers) < 400


@pytest.mark.parametrize(
    "change, message",
    [
        ({"k_cache": randn(2, 9, 3, 16), "v_cache": randn(2, 9, 3, 16)}, "k_cache must have a number of heads.*H=4"),
        ({"k_cache": randn(2, 9, 8, 16), "v_cache": randn(2, 9, 8, 16)}, "k_cache must have a number of heads"),
        ({"k_cache": randn(2, 9, 0, 16), "v_cache": randn(2, 9, 0, 16)}, "k_cache must have a number of heads"),
        ({"v_cache": randn(2, 9, 4, 16)}, "v_cache must be .*Hkv=2"),
        ({"cache_index": [0, 2]}, r"cache_index must be in \[0, C=2\).*got 2 at 1"),
        ({"cache_index": torch.tensor([-1, 0])}, "cache_index must (be in|have the device)"),
        ({"cache_index": [0]}, r"cache_index must be \[B=2\]"),
        ({"cache_index": [0, 1.0]}, "each of cache_index must be an integer"),
        ({"cache_index": randn(2)}, "cache_index must be torch.int32"),
        ({"cache_index": 1}, "cache_index must be a tensor or a list"),
        ({"out": lambda out: out[..., :8]}, "out must be .*D=16"),
        ({"out": lambda out: out.half()}, "out must have the dtype of q"),
        ({"out": lambda out: out.to("meta")}, "out must have the device of q"),
        ({"out": lambda out: out[:1].expand_as(out)}, "out is written in place"),
        ({"cu_seqlens_q": [1, 3, 6]}, "cu_seqlens_q must go from 0 to T=6.*got 1 to 6"),
        ({"cu_seqlens_q": torch.tensor([0, 3, 5])}, "cu_seqlens_q must (go from 0 to T=6|have the device)"),
        ({"cu_seqlens_q": [0, 7, 6]}, "cu_seqlens_q must never fall; got 6 after 7"),
        ({"cu_seqlens_q": [0, 6]}, "cu_seqlens_q must be .* the B=2 videos"),
        ({"cu_seqlens_q": [], "cache_index": []}, "cu_seqlens_q must be"),
        ({"cu_seqlens_q": None}, "cu_seqlens_q must be a tensor or a list"),
    ],
)
def test_mistakes_are_named_before_any_write(change, message):
    q, k, v = inputs(2, 3, 9)
    calls = [(ops.varlen_attention, {"q": q.flatten(0, 1), "cu_seqlens_q": [0, 3, 6]})]
    if "cu_seqlens_q" not in change:
        calls.append((ops.active_attention, {"q": q, "q_len": ints([1, 2])}))
    for op, arguments in calls:
        out = torch.ones_like(arguments["q"])
        arguments |= {"k_cache": k, "v_cache": v, "out": out} | change
        if "out" in change:
            arguments["out"] = change["out"](out)
        with pytest.raises((ValueError, TypeError), match=message):
            op(**arguments)
        assert (out == 1).all()


OUT = randn(1, 3, 2, 8)
LSE = randn(1, 2, 3)


@pytest.mark.parametrize(
    "outs, lses, message",
    [
        ([], [], "outs must have 1 to 32 parts; got 0"),
        ([OUT] * 33, [LSE] * 33, "outs must have 1 to 32 parts; got 33"),
        ([OUT, OUT], [LSE], "lses must have as many parts as outs"),
        (OUT, [LSE], "outs must be a list"),
        ([OUT, None], [LSE, LSE], r"outs\[1\] must be a tensor"),
        ([OUT, OUT[:, :2]], [LSE, LSE], r"outs\[1\] must be \[B=1, N=3"),
        ([OUT, OUT], [LSE, LSE.mT], r"lses\[1\] must be \[B=1, H=2, N=3\]"),
        ([OUT, OUT.half()], [LSE, LSE], r"outs\[1\] must have the dtype"),
        ([OUT], [LSE.half()], r"lses\[0\] must be torch.float32"),
        ([OUT, OUT], [LSE, LSE.to("meta")], r"lses\[1\] must have the device"),
    ],
)
def test_bad_parts_are_named(outs, lses, message):
    with pytest.raises((ValueError, TypeError), match=message):
        ops.merge_attention(outs, lses)


def test_other_kernels_refuse_what_they_lack_and_auto_avoids_them(as_a_gpu, monkeypatch):
    monkeypatch.setitem(KERNELS, "mine", None)  # so that the entry goes when the test ends
    ops.register_attention("mine", lambda q, k, v: q + 1)
    q, k, v = inputs(1, 1100, 2048, H=12, kv_heads=12, D=32, dtype=torch.bfloat16)
    usual = {"q": q, "k_cache": k, "v_cache": v}
    forms = {
        "return_lse": {"return_lse": True},
        "cache_index": {"cache_index": [0]},
        "key_ranges": {"key_ranges": [[[(0, 9)]]]},
        "a k_cache with fewer heads": {"k_cache": k[:, :, :3], "v_cache": v[:, :, :3]},
    }
    assert ops.attention_choice(**usual).backend == "cudnn"
    for (words, form), backend in itertools.product(forms.items(), ["cudnn", "mine"]):
        assert ops.attention_choice(**usual | form).backend == "triton"
        with pytest.raises(ValueError, match=f"backend='{backend}' does not take {words}"):
            ops.active_attention(**usual | form, backend=backend)
    for backend in ("cudnn", "mine"):
        with pytest.raises(ValueError, match=f"backend='{backend}' needs lengths on the host"):
            ops.varlen_attention(q[0], k, v, [0, 1100], backend=backend)

    q = q[:, :5]
    assert torch.equal(ops.active_attention(q, k, v, out=strided(q), backend="mine"), q + 1)
    assert_near(ops.active_attention(q, k, v, out=strided(q), backend="cudnn"), *references.active_attention(q, k, v))


def test_flops_count_query_heads_and_live_keys():
    def flops(op, *args, **kwargs):
        with FlopCounterMode(display=False) as counter:
            op(*args, **kwargs)
        return counter.get_total_flops()

    pair = 4 * 4 * 16
    q, k, v = inputs(2, 5, 40, caches=3)
    rows = q.flatten(0, 1)
    assert flops(ops.active_attention, q, k[:2], v[:2]) == 10 * 40 * pair
    assert flops(ops.active_attention, q, k, v, ints([9, 4]), cache_index=[2, 0], q_len=ints([1, 2])) == 17 * pair
    assert flops(ops.varlen_attention, rows, k, v, [0, 1, 3, 10], ints([40, 0, 2])) == 54 * pair
    assert flops(ops.varlen_attention, *(x.to("meta") for x in (rows, k, v)), [0, 1, 3, 10]) == 400 * pair
    assert flops(ops.merge_attention, [OUT] * 3, [LSE] * 3) == 2 * 3 * 48


@pytest.mark.parametrize("backend", ["torch", thorough("triton")])
def test_opcheck(seeded_and_poisoned, backend):
    seeded_and_poisoned.undo()
    q, k, v = inputs(2, 3, 9, H=2, kv_heads=1, D=24, caches=3)
    kv_len, cache_index = ints([9, 4]), ints([2, 0])
    into = q, k, v, kv_len, ints([3, 1]), None, cache_index, None, strided(q), randn(2, 2, 3), 0.2, backend
    varlen = q[0], k, v, ints([0, 1, 3]), kv_len, cache_index, strided(q[0]), randn(2, 3), 0.2, backend
    for name, arguments in [("active_attention", into), ("varlen_attention", varlen)]:
        results = torch.library.opcheck(getattr(torch.ops.specforce, name).default, arguments)
        assert set(results.values()) == {"SUCCESS"}


@pytest.mark.parametrize("compiler", ["aot_eager", thorough("inductor")])
def test_one_compiled_graph_serves_any_row_count(seeded_and_poisoned, compiler):
    def layer(q, k, v, cache_index, offsets, out):
        first = ops.active_attention(q, k, v, 4, cache_index=cache_index, return_lse=True, out=out[..., ::2])
        second = ops.varlen_attention(q[0], k[:, 4:], v[:, 4:], offsets, cache_index=[1], return_lse=True)
        return ops.merge_attention([first[0][0], second[0]], [first[1][0], second[1]])

    seeded_and_poisoned.undo()
    torch.compiler.reset()
    compiled = torch.compile(layer, fullgraph=True, dynamic=True, backend=compiler)
    for N, stance in [(3, "default"), (5, "fail_on_recompile")]:
        q, k, v = inputs(1, N, 11, H=6, caches=7)
        out = randn(1, N, 6, 32)
        with torch.compiler.set_stance(stance):
            got = compiled(q, k, v, ints([1]), ints([0, N]), out)
        assert_results(got, [x[0] for x in references.active_attention(q, k[1:], v[1:], return_lse=True)])
        assert_near(out[..., ::2], *references.active_attention(q, k[1:], v[1:], 4))
