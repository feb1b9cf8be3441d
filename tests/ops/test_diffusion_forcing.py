"""The ops' forms for samplers whose frames are at different noise levels, as in Rolling Forcing."""

import pytest
import torch
import torch.nn.functional as F
from support import DEVICE, DTYPES, assert_near, ints, randn, strided

from specforce import ops
from specforce.ops.testing import references


@pytest.mark.parametrize("videos", [1, 2])
@pytest.mark.parametrize("euler", [False, True])
def test_a_sigma_for_each_token(backend, videos, euler):
    x, draft, noise = randn(3, 2, 9, 12)
    flow, index = randn(2, 4, 12), ints([[7, 0, 3, -1], [2, 8, -1, -1]])
    sigma, next_sigma = (strided(torch.rand(videos, 9, device=DEVICE)) for _ in range(2))
    want_x, want_draft = x.double(), draft.double()
    for b, row in (index >= 0).nonzero().tolist():
        token = int(index[b, row])
        now, then = sigma[b % videos, token], next_sigma[b % videos, token]
        want_draft[b, token] = clean = want_x[b, token] - now * flow[b, row]
        want_x[b, token] = clean + then * (flow[b, row] if euler else noise[b, token] - clean)

    options = {"euler": True} if euler else {"noise": noise}
    ops.draft_update(x, draft, flow, index, sigma, next_sigma=next_sigma, **options, backend=backend)
    assert_near(x, want_x)
    assert_near(draft, want_draft)


@pytest.mark.parametrize("videos", [1, 2])
def test_a_threshold_for_each_frame(backend, videos):
    scores, active = randn(2, 3, 5, 7), randn(2, 3, 5, 7) > -1
    thresholds = strided(ints([[-0.1, torch.inf, 0.1], [-torch.inf, 0.05, 0]], torch.float32)[:videos])
    got = ops.commit(scores, active, thresholds, backend=backend)
    for ours, want in zip(got, references.commit(scores, active, thresholds[..., None, None]), strict=True):
        assert torch.equal(ours, want.to(ours.dtype))


def test_fractional_positions():
    positions = 50 * torch.rand(1, 6, 3, dtype=torch.float64, device=DEVICE) - 10
    cos, sin = ops.rope_angles(positions, 24)
    frequencies = 10000 ** -(torch.arange(4, device=DEVICE) / 4).double()
    angles = (positions[..., None] * frequencies).flatten(2)
    assert_near(cos, angles.cos())
    assert_near(sin, angles.sin())


@pytest.mark.parametrize("dtype", DTYPES)
def test_rotated_keys_are_those_written_at_the_new_positions(backend, dtype):
    k = randn(2, 5, 3, 24, dtype=dtype)
    positions = torch.randint(40, (2, 5, 3), device=DEVICE).float()
    shift = ints([[[2.5, 0, 0]]], torch.float32)
    cache = randn(2, 9, 3, 24, dtype=dtype)
    cache[:, 2:7] = ops.rotate_keys(strided(k), *ops.rope_angles(positions, 24), backend=backend)
    before = cache.clone()
    sink = cache[:, 2:7]
    assert ops.rotate_keys(sink, *ops.rope_angles(shift, 24), out=sink, backend=backend) is sink
    assert_near(sink, *references.rotate_keys(k, *ops.rope_angles(positions + shift, 24)))
    assert torch.equal(cache[:, :2], before[:, :2]) and torch.equal(cache[:, 7:], before[:, 7:])


@pytest.mark.parametrize("shape", [(2, 2500), (2, 3, 4, 5), (0, 4), (1, 0)])
def test_a_masks_tokens_are_listed(backend, shape):
    mask = randn(*shape) > 0
    listed = ops.compact(strided(mask), backend=backend)
    assert torch.equal(listed.active, mask)
    for own, index, count in zip(mask.flatten(1), listed.index, listed.count, strict=True):
        assert index.tolist() == own.nonzero()[:, 0].tolist() + [-1] * (len(own) - int(count))


@pytest.mark.parametrize("kernel", ["torch", "triton", "hopper"])
def test_block_causal_attention(on_hopper, kernel):
    """Each block of rows is a video of its own, and all of them read one entry of the cache."""
    if kernel == "hopper":
        on_hopper()
    q, k, v = (randn(1, n, 2, 32, dtype=torch.bfloat16) for n in (150, 290, 290))
    offsets, prefixes = ints([0, 10, 80, 150]), ints([150, 220, 290])
    got = ops.varlen_attention(q[0], k, v, offsets, prefixes, cache_index=ints([0, 0, 0]), backend=kernel)

    mask = torch.arange(290, device=DEVICE) < prefixes.repeat_interleave(offsets.diff())[:, None]
    want = F.scaled_dot_product_attention(*(x.cpu().double().transpose(1, 2) for x in (q, k, v)), mask.cpu())
    assert_near(got, want[0].transpose(0, 1).to(DEVICE))


def test_mistakes_are_named():
    k = randn(2, 5, 3, 8)
    cos = randn(2, 5, 4)
    for call, message in [
        (lambda: ops.rotate_keys(k, cos[:, :2], cos[:, :2]), r"cos must be \[B=2, N=5, D/2=4\]"),
        (lambda: ops.rotate_keys(k[:, 1:], cos[:, 1:], cos[:, 1:], out=k[:, :4]), "out"),
        (lambda: ops.rotate_keys(k[..., :7], cos, cos), "even head width"),
        (lambda: ops.compact(cos), "active must be"),
        (lambda: ops.commit(k, k > 0, cos[:, :3, 0]), r"threshold must be \[B=2, F=5\]"),
        (
            lambda: ops.draft_update(cos, cos + 1, cos + 2, ints([[0] * 5] * 2), cos[:, 0]),
            r"sigma must be \[B=2, N=5\]",
        ),
    ]:
        with pytest.raises((ValueError, TypeError), match=message):
            call()
