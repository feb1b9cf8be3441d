"""The merged pass's attention, in a full window whose new chunk evicts keys that the clean rows read."""

import pytest
import torch
from support import assert_near, ints, randn

from specforce import ops
from specforce.ops.testing import references


@pytest.fixture
def inputs():
    angles = randn(2, 8, 16)
    return {
        **{name: randn(2, 8, 2, 32) for name in "qkv"},
        **{name: randn(2, 12, 2, 32) for name in ("k_cache", "v_cache")},
        "slots": ints([[8, 9, 10, 11, 0, 1, 2, 3]] * 2),
        "cos": angles.cos(),
        "sin": angles.sin(),
        "clean_rows": 4,
    }


@pytest.mark.parametrize("lengths", [{}, {"clean_kv_len": 10, "kv_len": 11}])
def test_the_clean_rows_see_the_keys_that_the_new_chunk_evicts(inputs, backend, lengths):
    want, keys, values = references.merged_attention(**inputs, **lengths)
    assert_near(ops.merged_attention(**inputs, **lengths, backend=backend), want)
    assert_near(inputs["k_cache"], keys)
    assert_near(inputs["v_cache"], values)

    after_both_writes = ops.merged_attention(**inputs | {"clean_rows": 0}, backend=backend)
    assert (after_both_writes[:, :4] - want[:, :4]).abs().max() > 0.1


def test_padding_counts_from_the_first_new_row(inputs, backend):
    inputs["slots"][1, 5:] = -1
    want, _, _ = references.merged_attention(**inputs)
    want[1, 5:] = 0
    assert_near(ops.merged_attention(**inputs, q_len=ints([4, 1]), backend=backend), want)


@pytest.mark.parametrize("name, value", [("clean_rows", 9), ("clean_rows", -1), ("kv_len", 13), ("clean_kv_len", -1)])
def test_a_bad_count_leaves_the_cache_alone(inputs, name, value):
    before = inputs["k_cache"].clone()
    with pytest.raises(ValueError, match=f"^{name} must be in"):
        ops.merged_attention(**inputs | {name: value})
    assert torch.equal(inputs["k_cache"], before)
