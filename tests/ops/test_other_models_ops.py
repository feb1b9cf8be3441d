"""The forms of the ops that Wan does not need: other patches and angles, a norm for each head, and the camera's."""

import pytest
import torch
from support import DEVICE, DTYPES, assert_near, ints, randn, strided
from test_row_kernels import agree, write_arguments

from specforce import ops
from specforce.ops.testing import references

CACHES = ("k_cache", "v_cache")


def rope_arguments(N, H, D, dtype):
    angles = randn(2, N, D // 2)
    weights = {"q_weight": randn(D, dtype=dtype), "k_weight": randn(D)}
    rope = {"q": 3 * randn(2, N, H, D, dtype=dtype), "cos": angles.cos(), "sin": angles.sin()}
    return write_arguments(N, H, D, dtype) | rope | weights


@pytest.mark.parametrize("N, H, D, layout", [(5, 3, 32, strided), (9, 2, 128, torch.clone), (2, 5, 12, torch.clone)])
@pytest.mark.parametrize("dtype", DTYPES)
def test_a_norm_for_each_head_and_the_cameras_heads(backend, pretend_gpu, dtype, N, H, D, layout):
    pretend_gpu()
    arguments = rope_arguments(N, H, D, dtype)
    agree("qk_rope_kv_write", backend, CACHES, layout, **arguments)
    arguments |= {name: randn(2, 11, 2 * H, D, dtype=dtype) for name in CACHES}
    arguments |= {"matrices": randn(2, N, 4, 4), "inverses": randn(2, N, 4, 4)}
    agree("prope_kv_write", backend, CACHES, layout, **arguments)
    agree("project_heads", backend, ("x",), layout, x=arguments["q"], matrices=arguments["matrices"])


def test_weights_of_both_kinds_at_once_are_refused():
    with pytest.raises(ValueError, match=r"k_weight must be \[D=32\]; got \[96\]"):
        ops.qk_rope_kv_write(**rope_arguments(2, 3, 32, torch.float32) | {"k_weight": randn(96)})


@pytest.mark.parametrize("patch", [1, 3])
def test_scores_of_other_patches(backend, patch):
    draft, reference = randn(2, 2, 5, 2, 3 * patch, 5 * patch)
    agree("draft_scores", backend, (), draft=draft, reference=reference, radius=1, patch=patch)


def test_an_euler_step(backend):
    x, draft, flow = randn(1, 5, 6), randn(1, 5, 6), randn(1, 3, 6)
    want_x, want_draft = x.double(), draft.double()
    want_draft[:, [4, 1]] = want_x[:, [4, 1]] - 0.9 * flow[:, [0, 2]]
    want_x[:, [4, 1]] += (0.6 - 0.9) * flow[:, [0, 2]]
    ops.draft_update(x, draft, flow, ints([[4, -1, 1]]), 0.9, next_sigma=0.6, euler=True, backend=backend)
    assert_near(x, want_x)
    assert_near(draft, want_draft)
    with pytest.raises(ValueError, match="draws no noise"):
        ops.draft_update(x, draft, flow, ints([[4, -1, 1]]), 0.9, noise=x, next_sigma=0.6, euler=True)


def test_another_base_and_split():
    positions = torch.randint(60, (2, 7, 3), device=DEVICE)
    options = {"base": 256, "split": (16, 56, 56)}
    expected = references.rope_angles(positions, 128, **options)
    for got, want in zip(ops.rope_angles(positions, 128, **options), expected, strict=True):
        assert_near(got, want)
    for split in ((16, 56, 54), (15, 57, 56), (64, 64), 128):
        with pytest.raises(ValueError, match="split must be three even widths that add up to a head's 128"):
            ops.rope_angles(positions, 128, split=split)
