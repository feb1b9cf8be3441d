"""Cross-attention to the prompt, with the query's norm, against float64."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from support import DEVICE, DTYPES, assert_near, ints, randn

from specforce import ops
from specforce.ops.testing import references


def inputs(lengths, rows, H, D, dtype=torch.float32):
    """The keys past each length hold NaN, as a reused cache may."""
    q = (randn(len(lengths), rows, H, D) * torch.arange(1, H + 1, device=DEVICE)[:, None]).to(dtype)
    k, v = randn(2, len(lengths), 300, H, D, dtype=dtype)
    for video, length in enumerate(lengths):
        k[video, length:] = v[video, length:] = torch.nan
    return q, 1 + randn(H * D, dtype=dtype) / 4, k, v, ints(lengths), 3 * randn(len(lengths))


@pytest.mark.quick
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("H, D, sms", [(5, 32, 4), (2, 72, 1), (3, 128, 132)])
def test_any_share_of_heads_for_a_program(backend, pretend_gpu, dtype, H, D, sms):
    pretend_gpu(sms=sms)
    arguments = inputs([1, 65], 40, H, D, dtype)
    assert_near(ops.cross_attention(*arguments, backend=backend), *references.cross_attention(*arguments))


@settings(max_examples=15)
@given(st.lists(st.tuples(st.integers(0, 300), st.integers(0, 40)), min_size=1, max_size=4))
def test_packed_videos(backend, videos):
    lengths, counts = zip(*videos, strict=True)
    q, *others = inputs(lengths, 40, 2, 16)

    def pack(x):
        return torch.cat([rows[:count] for rows, count in zip(x, counts, strict=True)])[None]

    (want,) = references.cross_attention(q, *others)
    assert_near(ops.cross_attention(pack(q), *others, q_len=ints(counts), backend=backend), pack(want))
