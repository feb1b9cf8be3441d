import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from support import DEVICE, DTYPES, assert_near, ints, randn, strided, thorough

from specforce import ops
from specforce.ops.testing import references
from specforce.triton_kernels.attention.plan import best_splits
from specforce.utils.arithmetic import cdiv, round_up


def inputs(B, N, S, H=2, D=32, dtype=torch.float32):
    return randn(B, N, H, D, dtype=dtype), randn(B, S, H, D, dtype=dtype), randn(B, S, H, D, dtype=dtype)


def check(backend, q, k, v, kv_len=None, **options):
    got = ops.active_attention(q, k, v, kv_len, backend=backend, **options)
    assert got.dtype == q.dtype and got.is_contiguous()
    assert_near(got, *references.active_attention(q, k, v, kv_len, **options))
    return got


def poison(kv_len, *caches):
    for cache in caches:
        for video, keys in zip(cache, kv_len.tolist(), strict=True):
            video[keys::2], video[keys + 1 :: 2] = torch.nan, torch.inf


@pytest.mark.quick
@pytest.mark.parametrize("D", [32, 64, 128])
@pytest.mark.parametrize("dtype", DTYPES)
def test_dtypes_and_heads_with_poison_past_the_length(backend, dtype, D):
    q, k, v = inputs(2, 70, 700, D=D, dtype=dtype)
    kv_len = ints([1, 667])
    poison(kv_len, k, v)
    check(backend, q, k, v, kv_len)


@pytest.mark.parametrize("arch", [80, 90])
@pytest.mark.parametrize("N", [thorough(1), 7, 65, thorough(200)])
def test_a_gpus_own_tiles_and_splits(pretend_gpu, arch, N):
    pretend_gpu(arch)
    q, k, v = inputs(2, N, 2100, H=1, D=64, dtype=torch.bfloat16)
    kv_len = ints([2049, 130])
    poison(kv_len, k, v)
    check("triton", q, k, v, kv_len, q_len=ints([N, N // 2]), last_key_bias=randn(2) + 6)


@settings(max_examples=25)
@given(st.data())
def test_ragged_batches(backend, data):
    B, N, S = data.draw(st.integers(1, 5)), data.draw(st.integers(0, 40)), data.draw(st.sampled_from([0, 1, 256, 1300]))
    kv_len, q_len = (ints(data.draw(st.lists(st.integers(0, n), min_size=B, max_size=B))) for n in (S, N))
    q, k, v = inputs(B, N, S, H=1)
    poison(kv_len, k, v)
    poison(q_len, q)
    bias = 3 * randn(B)
    check(backend, q, k, v, kv_len, q_len=q_len, last_key_bias=bias)
    (want,) = references.active_attention(q, k, v, kv_len, q_len)

    def pack(x):
        return torch.cat([rows[:n] for rows, n in zip(x, q_len.tolist(), strict=True)])[None]

    assert_near(
        torch.ops.specforce.segment_attention(pack(q), k, v, kv_len, q_len, None, backend, None, None, None), pack(want)
    )


def test_empty_splits(backend, pretend_gpu):
    pretend_gpu(sms=32)
    q, k, v = inputs(2, 3, 4096, H=1, dtype=torch.bfloat16)
    out = check(backend, q, k, v, ints([1, 0]))
    assert torch.equal(out[0], v[0, :1].expand(3, -1, -1)) and not out[1].any()
    check(backend, *inputs(3, 3, 4096, H=1, dtype=torch.bfloat16), ints([4096, 1, 0]))


def test_lengths_in_every_form_agree_and_repeat(backend):
    q, k, v = inputs(1, 9, 8192, dtype=torch.bfloat16)
    for S, kv_len in [(300, None), (300, 300), (8192, 300), (8192, ints([300])), (8192, ints([300], torch.int64))]:
        first = check(backend, q, k[:, :S], v[:, :S], kv_len)
        assert torch.equal(first, ops.active_attention(q, k[:, :S], v[:, :S], kv_len, backend=backend))


def test_device_lengths_are_cut_to_the_buffers(backend):
    q, k, v = inputs(2, 5, 40)
    got = ops.active_attention(q, k, v, ints([1000, -3]), q_len=ints([99, 2]), backend=backend)
    assert_near(got, *references.active_attention(q, k, v, ints([40, 0])))


def test_the_bias_counts_a_key_many_times(backend):
    q, k, v = inputs(1, 4, 6)
    repeated = [torch.cat([x, x[:, -1:].expand(-1, 99, -1, -1)], 1) for x in (k, v)]
    got = ops.active_attention(q, k, v, last_key_bias=torch.tensor(100.0).log().item(), backend=backend)
    assert_near(got, *references.active_attention(q, *repeated))


@pytest.mark.parametrize("scale", [0.0, -0.3, 4.0])
def test_scales(backend, scale):
    check(backend, *inputs(1, 5, 600), softmax_scale=scale)


@pytest.mark.parametrize("layout", [strided, lambda x: x[:1].expand_as(x), lambda x: x[:, :, :1].expand_as(x)])
def test_any_strides(backend, layout):
    q, k, v = map(layout, inputs(2, 9, 300, dtype=torch.float16))
    check(backend, q, k, v, strided(ints([300, 41])), last_key_bias=strided(randn(2)))


@pytest.mark.parametrize("share", [0, 0.1, 1])
@pytest.mark.parametrize("layout", [torch.clone, strided])
def test_masked_rows_keep_out_or_are_zero(backend, pretend_gpu, share, layout):
    pretend_gpu()
    q, k, v = inputs(2, 140, 1500, H=1, dtype=torch.bfloat16)
    active, kv_len = torch.rand(2, 140, device=DEVICE) < share, ints([1500, 77])
    active[1, 20:] = False
    q[~active] = torch.nan
    poison(kv_len, k, v)
    before = randn(*q.shape, dtype=q.dtype)
    out = layout(before)
    assert ops.masked_attention(layout(q), k, v, layout(active), kv_len, out=out, backend=backend) is out
    assert torch.equal(out[~active], before[~active])
    assert_near(out[active], references.masked_attention(q, k, v, active, before, kv_len)[0][active])
    fresh = ops.masked_attention(q, k, v, active, kv_len, backend=backend)
    assert torch.equal(fresh[active], out[active]) and not fresh[~active].any()


@pytest.mark.parametrize("B, N", [(1, 0), (0, 4)])
def test_nothing_to_do(backend, B, N):
    q, k, v = inputs(B, N, 8)
    assert ops.active_attention(q, k, v, backend=backend).shape == q.shape
    assert ops.masked_attention(q, k, v, q[..., 0, 0] > 0, backend=backend).shape == q.shape


def test_other_head_widths_run_on_torch_only():
    q, k, v = inputs(1, 3, 8, D=44)
    check("auto", q, k, v)
    with pytest.raises(ValueError, match=r"head width D in \(8, 16, \.\.\., 256\); got 44"):
        ops.active_attention(q, k, v, backend="triton")


@pytest.mark.parametrize("rows", [1, 128, 300, 1000, 2000, 4680])
def test_splits_fill_an_h100(rows):
    units = 12 * cdiv(rows, 128)
    jobs = units * best_splits(units, 18720, 128, 132)
    assert jobs / (round_up(jobs, 132)) > 0.9
