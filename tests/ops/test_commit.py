import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from support import DEVICE, DTYPES, assert_near, ints, randn, scipy_smooth, strided

from specforce import ops
from specforce.ops.testing import references

pytestmark = pytest.mark.quick
GRIDS = [(1, 1, 1), (3, 1, 2), (2, 3, 4), (4, 5, 9), (3, 30, 52)]


@pytest.fixture(params=["torch", "triton", pytest.param("cuda", marks=pytest.mark.gpu)])
def any_backend(request):
    return request.param


def assert_lists(result, kept):
    assert (result.active.dtype, result.index.dtype, result.count.dtype) == (torch.bool, torch.int32, torch.int32)
    assert torch.equal(result.active, kept)
    for index, count, video in zip(result.index.tolist(), result.count.tolist(), kept.flatten(1).tolist(), strict=True):
        places = [place for place, keep in enumerate(video) if keep]
        assert count == len(places) and index == places + [-1] * (len(video) - count)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("grid", GRIDS)
def test_smoothing_matches_scipy(backend, grid, dtype):
    scores = randn(2, *grid, dtype=dtype)
    got = ops.smooth_scores(strided(scores), backend=backend)
    assert got.dtype == torch.float32
    assert_near(got, scipy_smooth(scores))
    assert_near(references.smooth_scores(scores)[0], scipy_smooth(scores), 1e-12)


@settings(max_examples=20)
@given(
    st.sampled_from([*GRIDS, (3, 45, 80)]), st.integers(1, 3), st.floats(-1, 1), st.booleans(), st.sampled_from(DTYPES)
)
def test_commit_matches_scipy(any_backend, grid, B, threshold, smooth, dtype):
    scores, active = randn(B, *grid, dtype=dtype), randn(B, *grid) > -1
    judged = scipy_smooth(scores) if smooth else scores.double()
    active &= (judged - threshold).abs() > 1e-5  # where float32 could not decide
    passed = strided(scores), strided(active)
    assert_lists(ops.commit(*passed, threshold, smooth=smooth, backend=any_backend), active & (judged > threshold))
    assert torch.equal(passed[0], scores) and torch.equal(passed[1], active)


def test_the_papers_example_and_a_score_on_the_threshold(any_backend):
    active = torch.ones(1, 1, 1, 5, dtype=torch.bool, device=DEVICE)
    for scores, left in [([0.15, 0.35, 0.08, 0.40, 0.2], [1, 3, -1, -1, -1]), ([9, 0.12, 9, 0.18, 9], [-1] * 5)]:
        scores = torch.tensor(scores, device=DEVICE).view_as(active)
        active, index, _ = ops.commit(scores, active, 0.2, smooth=False, backend=any_backend)
        assert index.tolist() == [left]


@pytest.mark.parametrize("threshold", [1.0, torch.inf])
def test_nan_blocks_exactly_the_tokens_that_it_is_smoothed_into(any_backend, threshold):
    scores = torch.zeros(2, 3, 14, 20, device=DEVICE)
    scores[1, 1, 2, 10] = torch.nan
    blocked = torch.zeros_like(scores, dtype=torch.bool)
    blocked[1, :2, :7, 6:15] = True
    assert_lists(ops.commit(scores, torch.ones_like(blocked), threshold, backend=any_backend), blocked)


@pytest.mark.parametrize("shape", [(0, 1, 2, 2), (2, 0, 2, 2), (2, 1, 2, 0)])
def test_empty_grids(any_backend, shape):
    active = randn(*shape) > 0
    assert_lists(ops.commit(randn(*shape), active, 0.0, backend=any_backend), active)


def sorted_top_k(scores, active, count):
    """Return the mask of the top `count` by a sort. `count` must not exceed the active tokens."""
    ranks = torch.where(active, scores.nan_to_num(torch.inf), -torch.inf).flatten(1)
    worst = ranks.argsort(dim=1, descending=True, stable=True)[:, :count]
    return torch.zeros_like(ranks, dtype=torch.bool).scatter_(1, worst, True).view_as(active)


@pytest.mark.parametrize("dtype", DTYPES)
def test_top_k_orders_ties_zeros_infinities_and_nan(backend, dtype):
    largest = torch.finfo(dtype).max
    values = ints([0.0, -0.0, 1, -1, 1e-39, 0.3, largest, -largest, torch.inf, -torch.inf, torch.nan], dtype)
    scores = values[torch.randint(len(values), (2, 1, 30, 70))]  # more than one block, with ties across them
    active = (torch.randperm(2100) < 1500).view(1, 1, 30, 70).expand(2, -1, -1, -1).to(DEVICE)
    for count in (0, 200, 900, 1500, 1800, 2100):
        kept = sorted_top_k(scores, active, count)
        if count > 1500:
            kept = active | sorted_top_k(scores, ~active, count - 1500)
        assert_lists(ops.commit_top_k(strided(scores), active, count, smooth=False, backend=backend), kept)


def test_top_k_with_counts_on_the_device(backend):
    scores, active = randn(4, 2, 5, 6), randn(4, 2, 5, 6) > 0
    got = ops.commit_top_k(scores, active, strided(ints([-4, 1, 45, 1 << 40], torch.int64)), backend=backend)
    assert all(map(torch.equal, got, references.commit_top_k(scores, active, ints([0, 1, 45, 60]))))
    assert ops.commit_top_k(scores, active, ints(7), backend=backend).count.tolist() == [7] * 4
    assert ops.commit_top_k(scores[:, :0], active[:, :0], 0, backend=backend).count.tolist() == [0] * 4
    for count, message in [(61, "the 60 tokens"), (-1, "from 0"), (2.0, "an integer"), (randn(4), "torch.int32")]:
        with pytest.raises((ValueError, TypeError), match=f"count must be .*{message}"):
            ops.commit_top_k(scores, active, count)


def test_thresholds_on_the_device(any_backend):
    scores, active = randn(2, 1, 4, 6), randn(2, 1, 4, 6) > -1
    for threshold in (ints(0.5, torch.float64), ints([-0.5, 0.25], torch.bfloat16), torch.tensor(0.5)):
        got = ops.commit(scores, active, threshold, smooth=False, backend=any_backend)
        assert_lists(got, active & (scores > threshold.to(DEVICE).view(-1, 1, 1, 1)))
