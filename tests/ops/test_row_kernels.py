import pytest
import torch
from support import DEVICE, DTYPES, assert_near, ints, randn, strided, thorough

from specforce import ops
from specforce.ops.testing import references

HEADS = [(3, 32), (5, 64), (12, 128), thorough(40, 128)]
LAYOUTS = [torch.clone, strided]


def agree(op, backend, written, layout=torch.clone, **arguments):
    """Run an op on arguments in a layout: it must match float64, and change only what it is meant to write."""
    expected = getattr(references, op)(**arguments)
    passed = {name: layout(x) if torch.is_tensor(x) else x for name, x in arguments.items()}
    returned = getattr(ops, op)(**passed, backend=backend)
    returned = [returned] if torch.is_tensor(returned) else returned or []
    for got, want in zip([*returned, *(passed[name] for name in written)], expected, strict=True):
        assert_near(got, want)
    for name, x in arguments.items():
        assert name in written or not torch.is_tensor(x) or torch.equal(passed[name], x)


def some_slots(B, N, S):
    slots = torch.stack([torch.randperm(S)[:N] for _ in range(B)]).to(DEVICE, torch.int32)
    slots[:, 2::3] = -1
    return slots


def write_arguments(N, H, D, dtype, S=11):
    rows = {name: randn(2, N, H, D, dtype=dtype) for name in ("k", "v")}
    caches = {name: randn(2, S, H, D, dtype=dtype) for name in ("k_cache", "v_cache")}
    return {**rows, **caches, "slots": some_slots(2, N, S)}


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("H, D", HEADS)
@pytest.mark.parametrize("dtype", DTYPES)
def test_the_kernels_of_a_block(backend, pretend_gpu, dtype, H, D, layout):
    pretend_gpu()
    N, width, caches = 5, H * D, ("k_cache", "v_cache")
    write, angles = write_arguments(N, H, D, dtype), randn(2, N, D // 2)
    agree("kv_write", backend, caches, layout, **write)
    rope = {"q": 3 * randn(2, N, H, D, dtype=dtype), "cos": angles.cos(), "sin": angles.sin()}
    weights = {"q_weight": randn(width, dtype=dtype), "k_weight": randn(width)}
    agree("qk_rope_kv_write", backend, caches, layout, **write, **rope, **weights)

    x, update = randn(2, N, width, dtype=dtype) + 1, randn(2, N, width, dtype=dtype)
    agree("rms_norm", backend, (), layout, x=x, weight=randn(width, dtype=dtype))
    tables = {"gate": randn(3, width), "weight": randn(3, width), "bias": randn(width, dtype=dtype)}
    agree("residual_norm", backend, (), layout, x=x, update=update, segments=some_slots(2, N, 9) % 3, **tables)


@pytest.mark.quick
@pytest.mark.parametrize("N", [0, 1, 7, 70])
def test_row_counts_and_optional_arguments(backend, pretend_gpu, N):
    pretend_gpu()
    angles, x = randn(2, N, 16), randn(2, N, 96)
    write = write_arguments(N, 3, 32, torch.float32, S=80)
    agree("kv_write", backend, ("k_cache", "v_cache"), **write)
    rope = {"q": randn(2, N, 3, 32), "cos": angles.cos(), "sin": angles.sin()}
    agree("qk_rope_kv_write", backend, ("k_cache", "v_cache"), **write, **rope)
    agree("rms_norm", backend, (), x=x, weight=randn(96))
    for update, gate in [(None, None), (randn(2, N, 96), None), (randn(2, N, 96), randn(96))]:
        agree("residual_norm", backend, (), x=x, update=update, gate=gate, weight=randn(96), bias=randn(1, 96))


def test_slots_out_of_range_write_nothing(backend):
    S, frame = 6, torch.full((2, 1, 12, 2, 32), 7.0, device=DEVICE)
    k, v = randn(2, 1, 5, 2, 32)
    ops.kv_write(k, v, *frame[:, :, 3:9], ints([[S - 1, S, -1, -2, 1 << 32]], torch.int64), backend=backend)
    expected = torch.full_like(frame, 7.0)
    expected[0, 0, 8], expected[1, 0, 8] = k[0, 0], v[0, 0]
    assert torch.equal(frame, expected)


def test_segments_out_of_range_take_the_nearest_entry(backend):
    x, weight, bias = randn(1, 2, 8), randn(2, 8), randn(2, 8)
    got = ops.residual_norm(x, None, None, weight, bias, segments=ints([[-5, 9]]), backend=backend)[1]
    assert_near(got, references.residual_norm(x, None, None, weight, bias, ints([[0, 1]]))[1])


@pytest.mark.parametrize("given", [(), ("update",), ("update", "gate")])
def test_the_two_segments_of_a_merged_pass(backend, given):
    optional = {"update": randn(1, 7, 96), "gate": randn(2, 96)}
    optional = {name: x if name in given else None for name, x in optional.items()}
    tables = {"weight": randn(2, 96), "bias": randn(96), "segments": ints([[1, 1, 1, 0, 0, 0, 0]])}
    agree("residual_norm", backend, (), strided, x=randn(1, 7, 96), **optional, **tables)


def test_statistics_survive_large_values(backend):
    agree("rms_norm", backend, (), x=1000 * randn(1, 2, 1536, dtype=torch.float16), weight=randn(1536))
    x, ones = 1000 + randn(1, 2, 1536), torch.ones(1536, device=DEVICE)
    got = ops.residual_norm(x, None, None, ones, ones, backend=backend)[1]
    assert_near(got, references.residual_norm(x, None, None, ones, ones)[1], 3e-4)


@pytest.mark.parametrize("axis", range(4))
def test_offsets_past_32_bits(backend, axis):
    """Strides that fit 32 bits, and their products that do not. Only the touched pages become real memory."""
    shape, steps = [3, 3, 3, 32], [288, 96, 32, 1]
    steps[axis] = (1 << 31) // (shape[axis] - 1) // 1024 * 1024 + 1024
    memory = torch.empty((1 << 31) + (1 << 17), dtype=torch.float16, device=DEVICE)
    k_cache, v_cache = memory.as_strided(shape, steps), randn(*shape, dtype=torch.float16)
    q, k, v = randn(3, *shape, dtype=torch.float16)
    ops.kv_write(k, v, k_cache, v_cache, ints([[0, 1, 2]] * 3), backend=backend)
    assert torch.equal(k_cache, k) and torch.equal(v_cache, v)
    assert_near(ops.active_attention(q, k_cache, v_cache, backend=backend), *references.active_attention(q, k, v))
    assert_near(ops.active_attention(k_cache, q, v, backend=backend), *references.active_attention(k, q, v))


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("M", [0, 1, 40])
def test_draft_update(backend, pretend_gpu, M, dtype, layout):
    pretend_gpu()
    dense = {name: randn(2, 50, 48, dtype=dtype) for name in ("x", "draft", "noise")}
    rows = {"flow": randn(2, M, 48, dtype=torch.bfloat16), "index": some_slots(2, M, 50)}
    agree("draft_update", backend, ("x", "draft"), layout, **dense, **rows, sigma=0.9, next_sigma=0.6)


def test_the_last_draft_update_leaves_x(backend):
    x, draft, flow = torch.ones(3, 1, 2, 4, device=DEVICE)
    ops.draft_update(x, draft, flow[:, :1], ints([[1]]), 0.25, backend=backend)
    assert x.eq(1).all() and draft[0, :, 0].tolist() == [1, 0.75]


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("size, frames, radius", [((2, 2), 3, 1), ((6, 10), 1, 1), ((8, 6), 3, 0), ((6, 4), 1, 7)])
def test_draft_scores(backend, pretend_gpu, size, frames, radius, dtype, layout):
    pretend_gpu()
    draft, reference = randn(2, 3, 3, *size, dtype=dtype), randn(2, 3, frames, *size, dtype=dtype)
    draft[1] *= 5
    agree("draft_scores", backend, (), layout, draft=draft, reference=reference, radius=radius)


def test_draft_scores_of_some_tokens(backend):
    draft, reference, active = randn(2, 4, 2, 6, 8), randn(2, 4, 2, 6, 8), randn(2, 2, 3, 4) > 0
    (scores,), out = (
        references.draft_scores(draft, reference),
        strided(torch.full_like(active, 7.0, dtype=torch.float32)),
    )
    assert ops.draft_scores(draft, reference, active=strided(active), out=out, backend=backend) is out
    assert_near(out, scores.where(active, 7.0))
    assert_near(ops.draft_scores(draft, reference, active=active, backend=backend), scores * active)


def test_draft_scores_of_flat_and_broken_drafts(backend):
    flat = torch.ones(1, 2, 1, 2, 8, device=DEVICE)
    assert not ops.draft_scores(flat, flat, backend=backend).any()
    reference = randn(1, 2, 1, 2, 8)
    reference[..., 2] = torch.nan
    scores = ops.draft_scores(randn(1, 2, 1, 2, 8), reference, radius=1, backend=backend)
    assert scores.isnan().flatten().tolist() == [True, True, True, False]


@pytest.mark.parametrize("D", [2, 32, 64, 128])
def test_rope_angles_stay_exact_at_late_frames(D):
    positions = ints([[[0, 0, 0], [5, 29, 51], [10_000_000, 3, 4]]])
    for got, want in zip(ops.rope_angles(strided(positions), D), references.rope_angles(positions, D), strict=True):
        assert got.dtype == torch.float32 and (got - want).abs().max() < 1e-7


@pytest.mark.parametrize("tail", [(), (5,), (2, 3, 4)])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.int64, torch.bool])
def test_padding_never_reaches_the_last_row(tail, dtype):
    x, rows = ((9 * randn(3, n, *tail)).clamp_min(0).to(dtype) for n in (6, 4))
    index = ints([[4, 0, -1, -1], [-1, -1, -1, -1], [-1, 5, -1, 2]])
    assert torch.equal(ops.gather_rows(strided(x), index).double(), *references.gather_rows(x, index))
    assert ops.gather_rows(x, index, fill=1)[index < 0].eq(1).all()
    out = strided(x)
    assert ops.scatter_rows(rows, index.where(index >= 0, ints([-1, 6, -7, 99])), out) is out
    assert torch.equal(out.double(), *references.scatter_rows(rows, index, x))
    assert ops.gather_rows(x, index[:, :0]).shape == (3, 0, *tail)
    assert not ops.gather_rows(x[:, :0], index).any()


@pytest.mark.parametrize("per_head", [False, True])
@pytest.mark.parametrize("kv_heads", [1, 2, 6])
def test_the_fused_write_with_grouped_heads_and_a_cache_index(backend, kv_heads, per_head):
    q, k, v = (randn(2, 3, heads, 12) for heads in (6, kv_heads, kv_heads))
    caches, angles = randn(2, 4, 7, kv_heads, 12), randn(2, 3, 6)
    given = {"q": q, "k": k, "v": v, "slots": ints([[6, -1, 0], [2, 7, 3]]), "cos": angles.cos(), "sin": angles.sin()}
    given |= {"q_weight": randn(12 if per_head else 72), "k_weight": randn(12 if per_head else 12 * kv_heads)}
    want_q, *written = references.qk_rope_kv_write(**given, k_cache=caches[0, [3, 1]], v_cache=caches[1, [3, 1]])
    want = caches.double()
    want[:, [3, 1]] = torch.stack(written)
    given |= {"k_cache": caches[0], "v_cache": caches[1], "backend": backend}
    assert_near(ops.qk_rope_kv_write(**given, cache_index=[3, 1]), want_q)
    assert_near(caches, want)
    with pytest.raises(ValueError, match="cache_index must be in"):
        ops.qk_rope_kv_write(**given, cache_index=[4, 1])


def test_a_sigma_for_each_video(backend):
    x, draft, noise = randn(3, 2, 5, 4).unbind()
    flow, index, sigmas = randn(2, 2, 4), ints([[4, 1], [0, -1]]), ints([0.9, 0.5], torch.float64)
    want = references.draft_update(x, draft, flow, index, sigmas[:, None, None], noise, 0.25)
    ops.draft_update(x, draft, flow, index, sigmas, noise=noise, next_sigma=sigmas[1] / 2, backend=backend)
    assert_near(torch.stack([x, draft]), torch.stack(want))
