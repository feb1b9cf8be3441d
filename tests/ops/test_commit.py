import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from support import DEVICE, DTYPES, assert_near, randn, scipy_smooth, strided

from specforce import ops
from specforce.bench import references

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
