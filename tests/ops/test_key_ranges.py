"""Each head reads only its ranges of the cache."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from support import DEVICE, assert_near, ints, randn, strided, thorough
from support.hard_inputs import AWKWARD_RANGES, poison_outside
from torch.utils.flop_counter import FlopCounterMode

from specforce import ops
from specforce.ops.attention import operators
from specforce.ops.attention.operators import list_key_blocks
from specforce.ops.attention.registry import KERNELS
from specforce.ops.testing import references
from specforce.ops.testing.cases import relative_error
from specforce.triton_kernels.attention import jobs


def inputs(B, N, S, H=2, kv_heads=None, D=32, dtype=torch.bfloat16):
    return randn(B, N, H, D, dtype=dtype), *(randn(B, S, kv_heads or H, D, dtype=dtype) for _ in "kv")


def check(backend, *arguments, **options):
    out, lse = ops.active_attention(*arguments, **options, return_lse=True, backend=backend)
    want, want_lse = references.active_attention(*arguments, **options, return_lse=True)
    assert_near(out, want)
    torch.testing.assert_close(lse.double(), want_lse, rtol=0, atol=1e-4)


@pytest.fixture(params=["torch", "triton", "hopper"])
def kernel(request, on_hopper):
    if request.param == "hopper":
        on_hopper(sms=12)
    return request.param


@pytest.mark.quick
@pytest.mark.parametrize("sms", [1, 24], ids=["whole", "split"])
def test_awkward_ranges_beside_nan(kernel, pretend_gpu, sms):
    pretend_gpu(sms=sms)
    q, k, v = inputs(1, 5, 1500, H=4)
    ranges = ints(AWKWARD_RANGES)
    poison_outside(ranges, ints([1403]), k, v)
    check(kernel, q, k, v, ints([1403]), key_ranges=ranges, last_key_bias=randn(1) + 5)


@pytest.mark.skipif(DEVICE != "cpu", reason="pretends to be a small GPU")
def test_heads_get_splits_by_their_totals(pretend_gpu, monkeypatch):
    pretend_gpu(sms=5)  # ten programs at a time
    tables, kernel = [], jobs.list_blocks_kernel
    monkeypatch.setattr(kernel, "run", lambda *x, run=kernel.run, **y: tables.append(x[6][0]) or run(*x, **y))
    check("triton", *inputs(1, 2, 4096, H=3), key_ranges=ints([[[(0, 4096)], [(9, 400)], [(3584, 4096)]]]))
    assert tables[0][:4].diff().tolist() == [7, 1, 1]


def test_with_every_other_option(kernel):
    q, k, v = inputs(3, 4, 300, H=4, kv_heads=2)
    ranges = ints([[[[3, 9], [20 + 10 * b + h, 290]] for h in range(4)] for b in range(3)], torch.int64)
    options = {"q_len": ints([4, 0, 3]), "last_key_bias": randn(3), "cache_index": ints([2, 2, 0])}
    for scale in (-0.3, 0.0):
        check(kernel, q, k, v, ints([300, 9, 70]), key_ranges=strided(ranges), softmax_scale=scale, **options)


def test_on_a_gpu_without_tma(pretend_gpu):
    pretend_gpu(80)
    q, k, v = inputs(1, 5, 1500, H=4, D=24)
    poison_outside(ranges := ints(AWKWARD_RANGES), ints([700]), k, v)
    check("triton", q, k, v, 700, key_ranges=ranges)


@pytest.mark.parametrize("backend", ["torch", thorough("triton")])
@settings(max_examples=25)
@given(st.data())
def test_random_ranges(backend, data):
    B, H, R = (data.draw(st.integers(least, most)) for least, most in ((1, 2), (1, 2), (0, 16)))
    ranges = ints(torch.randint(-20, 720, (B, H, 2 * R)).sort()[0].tolist()).view(B, H, R, 2)
    q, k, v = inputs(2, 3, 700, dtype=torch.float32)
    kv_len = ints([700, data.draw(st.integers(0, 700))])
    poison_outside(ranges, kv_len, k, v)
    check(backend, q, k, v, kv_len, key_ranges=ranges)


def test_ranges_out_of_order_on_a_gpu_keep_the_last_keys_bias(kernel, monkeypatch):
    monkeypatch.setattr(operators, "on_host", lambda values: None)
    q, k, v = inputs(1, 2, 300, H=1)
    ranges, bias = ints([[[(0, 50), (100, 170), (200, 300)]]]), randn(1) + 5
    got = ops.active_attention(q, k, v, key_ranges=ranges.roll(1, 2), last_key_bias=bias, backend=kernel)
    assert_near(got, *references.active_attention(q, k, v, key_ranges=ranges, last_key_bias=bias))


def test_no_values_on_a_gpu_make_a_kernel_leave_its_buffers(kernel, monkeypatch):
    monkeypatch.setattr(operators, "on_host", lambda values: None)
    q, k, v = inputs(1, 2, 300, H=1)
    wild = [[-(1 << 62), 1 << 62]] * 14 + [[1 << 33, 5], [(1 << 32) + 7, (1 << 32) + 9]]
    assert ops.active_attention(q, k, v, key_ranges=ints([[wild]], torch.int64), backend=kernel).isfinite().all()


@pytest.mark.parametrize("sms", [1, 24], ids=["whole", "split"])
def test_8_bits(backend, with_int8_kernel, sms):
    if backend == "triton":
        with_int8_kernel(sms=sms)
    q, k, v = inputs(1, 9, 1500, H=4)
    ranges = ints(AWKWARD_RANGES)
    got = ops.int8_cached_attention(q, ops.Int8KV(k, v, backend="torch"), 1403, key_ranges=ranges, backend=backend)
    (want,) = references.active_attention(q, k, v, 1403, key_ranges=ranges)
    assert max(map(relative_error, got.unbind(2), want.unbind(2))) < 0.05


def test_the_engines_packed_rows(kernel):
    q, k, v = inputs(2, 7, 200, H=1)
    ranges, q_len = ints([[[[0, 9], [50, 999]]], [[[150, 151], [0, 0]]]]), ints([7, 3])
    (want,) = references.active_attention(q, k, v, key_ranges=ranges)
    arguments = q.flatten(0, 1)[None, :10], k, v, None, q_len, None, kernel, None, ranges, None
    with FlopCounterMode(display=False) as counter:
        assert_near(torch.ops.specforce.segment_attention(*arguments), want.flatten(0, 1)[None, :10])
    assert counter.get_total_flops() == 4 * 32 * (7 * 159 + 3)


@pytest.mark.parametrize("name", ["triton", "hopper"])
def test_one_launch_lists_the_blocks_of_every_layer(on_hopper, pretend_gpu, name):
    pretend_gpu(sms=16)
    if name == "hopper":
        on_hopper(sms=16)
    q, k, v = inputs(1, 7, 1500, H=4)
    q, k, v = q.half(), k.half(), v.half()
    kv_len = ints([1403])
    layers = torch.stack([ints(AWKWARD_RANGES).roll(layer, 1) for layer in range(3)])
    block_lists = list_key_blocks(KERNELS[name], q, k, kv_len, None, layers)
    for ranges, lists in zip(layers, block_lists, strict=True):
        unread = torch.zeros_like(ranges)  # so the lists alone can give the result
        got = torch.ops.specforce.segment_attention(q, k, v, kv_len, None, None, name, None, unread, lists)
        assert_near(got, *references.active_attention(q, k, v, kv_len, key_ranges=ranges))


def test_a_list_and_the_flops_of_each_head():
    q, k, v = inputs(2, 5, 40)
    ranges = [[[(0, 4), (30, 99)], [(7, 3), (10, 11)]]]
    with FlopCounterMode(display=False) as counter:
        got = ops.active_attention(q, k, v, 35, key_ranges=ranges)
    assert_near(got, *references.active_attention(q, k, v, 35, key_ranges=ints(ranges)))
    assert counter.get_total_flops() == 4 * 32 * 10 * (9 + 1)


@pytest.mark.parametrize(
    "ranges, message",
    [
        ([[[(5, 9), (0, 3)]]], "ascending and disjoint"),
        (torch.tensor([[[(0, 5), (4, 9)]]]), "(ascending and disjoint|have the device)"),
        ([(0, 5)], r"be \[1, H=2, R, 2\]; got \[1, 2\]"),
        ([[[(0, 5)]] * 3], r"be \[1, H=2, R, 2\]"),
        ([[[(0, 0)] * 17]], "at most 16 ranges"),
        ([[[(0, 2.5)]]], "torch.int32"),
        ([[[(0, 5)], [(0, 1), (2, 3)]]], "as many ranges for each head"),
        (5, "be a tensor"),
    ],
)
def test_mistakes_are_named(ranges, message):
    with pytest.raises((ValueError, TypeError), match=f"key_ranges must .*{message}"):
        ops.active_attention(*inputs(2, 3, 9), key_ranges=ranges)
