"""The promises that docs/kernels.md makes about strides, dtypes, NaN and large arguments."""

import itertools

import pytest
import torch
from support import DEVICE, assert_near, ints, randn

from specforce import ops
from specforce.ops.testing import references

pytestmark = pytest.mark.quick


@pytest.mark.parametrize("keys", [1, 5, 15, 31, 32, 70])
@pytest.mark.parametrize("bias", [None, 1.0])
def test_nan_in_a_query_or_key_reaches_its_rows(backend, keys, bias):
    q, k, v = (randn(1, n, 2, 32) for n in (3, keys, keys))
    q[0, 1, 0, 7] = k[0, 0, 1, 3] = torch.nan
    out = ops.active_attention(q, k, v, last_key_bias=bias, backend=backend)
    assert out.isnan().all(3)[0].tolist() == [[False, True], [True, True], [False, True]]


def test_scores_of_latents_in_any_memory_order():
    draft, reference = randn(2, 2, 3, 2, 4, 6)
    (expected,) = references.draft_scores(draft, reference, 1)
    for order in itertools.permutations(range(5)):
        back = torch.tensor(order).argsort().tolist()
        stored = (x.permute(order).contiguous().permute(back) for x in (draft, reference))
        assert_near(ops.draft_scores(*stored, radius=1, backend="torch"), expected)


def test_a_radius_past_the_picture_searches_all_of_it(backend):
    draft, reference = randn(2, 1, 2, 1, 4, 6)
    got = ops.draft_scores(draft, reference, radius=10**9, backend=backend)
    assert_near(got, *references.draft_scores(draft, reference, 3))


@pytest.mark.parametrize(
    "dtype", [torch.float8_e4m3fn, torch.float8_e5m2, torch.uint16, torch.uint64, torch.bool, torch.complex128], ids=str
)
def test_rows_of_any_dtype(dtype):
    values = torch.arange(12.0, device=DEVICE).view(1, 4, 3) % 7
    x, index = values.to(dtype), ints([[2, -1, 0]])
    rows = ops.gather_rows(x, index, fill=1)
    assert rows.tolist() == torch.stack([values[:, 2], values[:, 0] * 0 + 1, values[:, 0]], 1).to(dtype).tolist()
    out = ops.scatter_rows(rows, index, torch.zeros_like(values).to(dtype))
    assert out.tolist() == (values * ints([1, 0, 1, 0])[:, None]).to(dtype).tolist()
