"""Each kernel at heads of 128 in bfloat16, against float64."""

import sys

import pytest
import torch
import torch.nn.functional as F
from support import assert_near, ints, randn, thorough
from support.hard_inputs import AWKWARD_RANGES, HARD_INPUTS, filled_store, hard_inputs, int8_call, poison_outside

from specforce import ops, triton_kernels
from specforce.bench import kernel_cases
from specforce.ops.attention import hopper
from specforce.ops.attention.call import AttentionCall
from specforce.ops.int8_cache import Int8Store
from specforce.ops.testing import references
from specforce.ops.testing.cases import relative_error
from specforce.ops.testing.works import example_ranges
from specforce.triton_kernels import target
from specforce.triton_kernels.attention.plan import FOR_FEW, FOR_HOPPER, FOR_MANY

OPS = torch.ops.specforce
LENGTHS, ROWS = [0, 1, 67, 300, 1030], [3, 130, 0, 65, 129]
WIDE = kernel_cases("small", keys=400, heads=12, head_dim=128, chunk=(2, 4, 9))
WIDE_CASES = [case for case in WIDE if case.id.endswith("/100") and "triton" in case.backends]
ELSEWHERE = ("varlen", "segment", "int8", "quantise", "residual_norm_fp8")  # other tests here run their kernels


@pytest.fixture
def sms(monkeypatch, request):
    """A GPU of one SM splits no keys, so that small inputs make long loops."""
    gpu = target.current()._replace(sms=getattr(request, "param", 1))
    monkeypatch.setattr(target, "current", lambda: gpu)


whole_and_split = pytest.mark.parametrize("sms", [1, 132], ids=["whole", "split"], indirect=True)


def ragged_inputs():
    q, k, v = (randn(len(LENGTHS), n, 1, 128, dtype=torch.bfloat16) for n in (max(ROWS), 1100, 1100))
    return q, k, v, ints(LENGTHS), ints(ROWS)


def worst_video(got, want):
    """Return the worst video's error. One with a single key has a large result and no error, and would hide others."""
    return max(map(relative_error, got, want))


@whole_and_split
@pytest.mark.parametrize("backend, rows", [("triton", 130), ("triton", 37), ("hopper", 130)])
def test_attention(under_two_schedules, sms, backend, rows):
    q, k, v, kv_len, q_len = ragged_inputs()
    for video, keys in enumerate(LENGTHS):
        k[video, keys:] = v[video, keys:] = torch.nan
    arguments, options = (q[:, :rows], k, v, kv_len), {"q_len": q_len.clamp(max=rows), "last_key_bias": randn(5) + 3}
    got = under_two_schedules(lambda: ops.active_attention(*arguments, **options, backend=backend))
    assert worst_video(got, *references.active_attention(*arguments, **options)) < 3e-3


@pytest.mark.parametrize(
    "tiles", [FOR_HOPPER[1], *map(thorough, dict.fromkeys(FOR_HOPPER[2:] + FOR_MANY + FOR_FEW))], ids=str
)
def test_the_tiles_that_tuning_may_choose(under_two_schedules, sms, tiles):
    q, k, v, kv_len, q_len = ragged_inputs()
    launch = hopper.launcher() if tiles in FOR_HOPPER else triton_kernels.plain_attention
    got = under_two_schedules(lambda: launch(AttentionCall(q, k, v, 128**-0.5, kv_len, q_len), tiles))
    assert worst_video(got, *references.active_attention(q, k, v, kv_len, q_len=q_len)) < 3e-3


@pytest.mark.any_gpu
@whole_and_split
def test_8_bits_on_a_ragged_batch(under_two_schedules, sms):
    q, k, v, kv_len, q_len = ragged_inputs()

    def pack(x):
        return torch.cat([rows[:n] for rows, n in zip(x, ROWS, strict=True)])[None]

    got = under_two_schedules(lambda: filled_store(k, v, "triton").attention(0, pack(q), kv_len, q_len, None, "triton"))
    want = pack(*references.active_attention(q, k, v, kv_len, q_len=q_len)).flatten(2)
    assert worst_video(got.split(ROWS, 1), want.split(ROWS, 1)) < 0.045


def attend_to_ranges(kernel, q, k, v, ranges, **options):
    kv_len = ints([options.pop("keys", k.shape[1])])
    if kernel == "int8":
        cache = filled_store(k, v, "triton")
        return lambda: ops.int8_cached_attention(q, cache, kv_len, key_ranges=ranges, backend="triton")
    if ranges is not None:
        poison_outside(ranges, kv_len, k, v)
    return lambda: ops.active_attention(q, k, v, kv_len, key_ranges=ranges, **options, backend=kernel)


@pytest.mark.parametrize("sms", [thorough(1), 12], ids=["whole", "split"], indirect=True)
@pytest.mark.parametrize("order", ["in order", "reversed"])
@pytest.mark.parametrize("kernel", ["triton", "hopper", pytest.param("int8", marks=pytest.mark.any_gpu)])
def test_key_ranges_on_bounds_that_no_tile_divides(under_two_schedules, sms, kernel, order):
    q, k, v = (randn(1, n, 4, 128, dtype=torch.bfloat16) for n in (70, 1500, 1500))
    ranges, options = ints(AWKWARD_RANGES), {"last_key_bias": randn(1) + 4, "return_lse": True}
    want = references.active_attention(q, k, v, 1403, key_ranges=ranges, **{} if kernel == "int8" else options)
    ranges = ranges.flip(2) if order == "reversed" else ranges
    got = under_two_schedules(attend_to_ranges(kernel, q, k, v, ranges, keys=1403, **options))
    if kernel != "int8":
        got, lse = got
        torch.testing.assert_close(lse.double(), want[1], rtol=0, atol=1e-4)
    assert worst_video(got.unbind(2), want[0].unbind(2)) < (0.05 if kernel == "int8" else 3e-3)


@pytest.mark.thorough
@pytest.mark.parametrize("kernel", ["triton", "hopper", "int8"])
def test_ranges_cost_what_as_many_keys_in_a_row_do(sms, kernel):
    """Compare executed instructions, on Forcing-KV's ranges of a full window with no two strips adjacent."""
    counts = getattr(sys.modules.get("ptx_run"), "counts", None)
    if counts is None:
        pytest.skip("only the executor counts instructions")

    def instructions(keys, ranges):
        q, k, v = (randn(1, n, 2, 128, dtype=torch.bfloat16) for n in (256, keys, keys))
        call = attend_to_ranges(kernel, q, k, v, ranges)
        counts.clear()
        call()
        return sum(kernel["instructions"] for kernel in counts.values())

    ranges = example_ranges(18720, 2)
    ratio = instructions(18720, ranges.cuda()) / instructions(int(ranges.diff().sum()) // 2, None)
    print(f"{kernel}: {ratio:.3f}")
    assert 1 < ratio < 1.1


@pytest.mark.parametrize("heads, head_dim", [(12, 128), (3, 24)])
def test_8_bit_scales_follow_dense_and_sparse_writes(under_two_schedules, heads, head_dim):
    """Two videos whose frames end inside a group of values. The last rows are larger, and lie far from the first."""
    S, width = 150, heads * head_dim
    slots = [torch.arange(2 * S), torch.randperm(2 * S)[:41], torch.arange(8, 80)]
    slots[1][5] = -1
    weight = 1 + randn(width, dtype=torch.bfloat16) / 4
    writes = []
    for number, own in enumerate(slots):
        qkv = randn(1, len(own), 3, heads, head_dim)
        qkv[:, :, 1:, :, -3:] += 2 * number
        qkv[:, :, 2, 0] *= 30**number
        angles = ops.rope_angles(torch.randint(50, (1, len(own), 3)).cuda(), head_dim)
        writes.append((qkv.bfloat16().unbind(2), (own[None].cuda(), *angles), (weight, weight, 1e-6)))

    def call():
        cache = Int8Store(1, (2, S, heads, head_dim), torch.float32, torch.device("cuda"))
        cache.begin_video()
        queries = [cache.store(0, *write, "triton") for write in writes]
        return queries, cache.read(0, S), cache.counts

    queries, (keys, values), counts = under_two_schedules(call)
    want = torch.zeros(2, 1, 2 * S, heads, head_dim, dtype=torch.float64, device="cuda")
    for ((q, k, v), (own, cos, sin), _), got_q in zip(writes, queries, strict=True):
        write = {"v": v, "k_cache": want[0], "v_cache": want[1], "slots": own}
        want_q, *want = references.qk_rope_kv_write(q, k, cos, sin, weight, weight, **write)
        assert_near(got_q, want_q)
    assert counts.tolist() == [0, 2 * width * (2 * S + 40 + 72)]
    assert worst_video(keys.flatten(0, 1), want[0][0]) < 0.04
    assert worst_video(values.flatten(0, 1), want[1][0]) < 0.07


@whole_and_split
def test_cross_attention_on_packed_videos(under_two_schedules, sms):
    lengths, counts = [61, 1, 300], [70, 3, 33]
    q, k, v = (randn(3, n, 12, 128, dtype=torch.bfloat16) for n in (70, 512, 512))
    q[..., 3::64] += 20
    for video, keys in enumerate(lengths):
        k[video, keys:] = v[video, keys:] = torch.nan
    others = 1 + randn(1536, dtype=torch.bfloat16) / 4, k, v + 1, ints(lengths), randn(3) + 4

    def pack(x):
        return torch.cat([rows[:n] for rows, n in zip(x, counts, strict=True)])[None]

    got = under_two_schedules(lambda: ops.cross_attention(pack(q), *others, q_len=ints(counts)))
    want = pack(*references.cross_attention(q, *others))
    assert worst_video(got.split(counts, 1), want.split(counts, 1)) < 4e-3


def test_keys_are_rotated_in_place(under_two_schedules):
    cache = randn(1, 12, 50, 128, dtype=torch.bfloat16).transpose(1, 2)
    cache[..., 3::64] += 20
    angles = ops.rope_angles(ints([[[7.5, 0, 0]]], torch.float32), 128)

    def call():
        sink = cache.clone()[:, 3:40]
        return ops.rotate_keys(sink, *angles, out=sink)

    assert_near(under_two_schedules(call), *references.rotate_keys(cache[:, 3:40], *angles))


def test_a_sigma_for_each_token(under_two_schedules):
    x, draft, noise = randn(3, 1, 200, 64)
    flow, index = randn(1, 70, 64, dtype=torch.bfloat16), torch.randperm(200)[None, :70].cuda()
    sigma = torch.rand(1, 200).cuda()

    def call():
        written = x.clone(), draft.clone()
        ops.draft_update(*written, flow, index, sigma, noise=noise, next_sigma=sigma / 2)
        return written

    of_rows = sigma.gather(1, index)[..., None].double()
    want = references.draft_update(x, draft, flow, index, of_rows, noise, of_rows / 2)
    for got, expected in zip(under_two_schedules(call), want, strict=True):
        assert_near(got, expected)


def test_top_k_on_a_full_chunk_with_ties(under_two_schedules):
    scores, active = (4 * randn(2, 3, 30, 52)).round(), randn(2, 3, 30, 52) > 0
    scores[:, 0, 0, :9] = torch.nan
    arguments = scores, active, ints([1170, 4000])
    got = under_two_schedules(lambda: tuple(ops.commit_top_k(*arguments, smooth=False, backend="triton")))
    want = ops.commit_top_k(*(x.cpu() for x in arguments), smooth=False, backend="torch")
    assert all(torch.equal(ours.cpu(), theirs) for ours, theirs in zip(got, want, strict=True))


@pytest.mark.parametrize(
    "kind", [thorough(kind, unless=kind in ("an offset in v", "a sink last")) for kind in HARD_INPUTS]
)
@pytest.mark.any_gpu
def test_a_full_window(under_two_schedules, sms, kind):
    q, k, v = hard_inputs(kind, rows=64, keys=18720)
    (want,) = references.active_attention(q, k, v)
    exact = ["triton"] if hopper.device_problem(q.device) else ["triton", "hopper"]
    errors = [relative_error(ops.active_attention(q, k, v, backend=name), want) for name in exact]
    error = relative_error(under_two_schedules(int8_call(q, k, v, "triton")), want)
    print(f"{kind}: {max(errors):.4f} in bfloat16, {error:.4f} in 8 bits")
    assert max(errors) < 3e-3
    if "sink" in kind:  # how that one key rounds decides the error, and the reference rounds it alike
        assert error < 1.1 * relative_error(int8_call(q, k, v, "torch")(), want) < 0.1
    else:
        assert error < HARD_INPUTS[kind]


@pytest.mark.parametrize(
    "case",
    [thorough(case, unless=not case.form and not case.op.startswith(ELSEWHERE)) for case in WIDE_CASES],
    ids=lambda x: x.id,
)
def test_every_op(under_two_schedules, case):
    expected = case.reference(case.inputs("cuda"))
    case.check(under_two_schedules(lambda: case.run(case.inputs("cuda"), "triton")), expected)


@pytest.mark.parametrize("width, gelu", [(1536, False), (8960, True)])
def test_fp8_rows_with_outlier_channels(under_two_schedules, width, gelu):
    x = randn(1, 19, width, dtype=torch.bfloat16)
    x[..., :4] += 100

    def call():
        values, scales = OPS.quantise_rows(x, gelu, "triton")
        return values.double() * scales

    want = F.gelu(x.double(), approximate="tanh") if gelu else x.double()
    assert relative_error(under_two_schedules(call)[..., 4:], want[..., 4:]) < 0.03


def test_the_fp8_norm_with_an_offset(under_two_schedules):
    arguments = *(randn(2, 1, 19, 1536) + 30).bfloat16(), *randn(3, 1, 1536)

    def call():
        total, values, scales = OPS.residual_norm_fp8(*arguments, None, 1e-6, "triton")
        return total, values.double() * scales

    total, normed = under_two_schedules(call)
    assert_near(total, references.residual_norm(*arguments)[0])
    assert relative_error(normed, references.residual_norm(total, None, None, *arguments[3:])[1]) < 0.03


def test_merging_the_splits_of_cudnn(under_two_schedules):
    parts, lse = randn(3, 12, 37, 128, dtype=torch.bfloat16), 3 * randn(3, 12, 37)
    want = (parts * lse.double().softmax(0)[..., None]).sum(0).transpose(0, 1)[None]
    assert_near(
        under_two_schedules(lambda: triton_kernels.merge_parts(parts.transpose(1, 2).split(1), lse.split(1))[0]), want
    )
